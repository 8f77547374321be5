"""The optional part of the store interface that durable subscribers need."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from statebus.errors import SetupError


class Progress(NamedTuple):
    """How far a subscriber is in one log: it has handled ``seq`` of its ``head`` records.

    ``parked`` is the error that stopped it at the next one. If the log is gone, ``removed`` says
    deleted or expired, and ``removal`` numbers that among the subscriber's removals, from 1.
    """

    session_id: str
    log_id: str
    seq: int
    head: int
    parked: str | None = None
    removed: str = ""
    removal: int = 0


class Roster(NamedTuple):
    """A subscriber's live ``workers``, and the seconds since one last attended or it was added."""

    workers: Sequence[str]
    idle: float
    revision: int


def expiry_grace(idle: float) -> float:
    """Return how much longer a session that a subscriber has not finished is spared by expiry."""
    return min(max(idle, 5.0), 3600.0)


class SubscriberStore:
    """Keeps each named subscriber's place in each log, if ``keeps_subscribers`` is true.

    A log in which a subscriber has no place counts as one at seq 0, so an append does nothing for
    subscribers. But in the same commit as they remove a log, ``delete`` and ``expire`` turn every
    subscriber's place in it into a removal, which is not parked. ``expire`` also spares, for
    `expiry_grace` seconds more, a session in which a subscriber is behind.

    Names are like session ids. For a name that has not been added, reads find nothing, and writes
    do nothing.
    """

    @property
    def keeps_subscribers(self) -> bool:
        """Whether the open store has the methods of this class."""
        return False

    async def add_subscriber(self, name: str, skip_past: bool) -> None:
        """Add a name unless it is there. With ``skip_past`` a new one starts at every head."""
        raise self._lacks("add_subscriber")

    async def remove_subscriber(self, name: str) -> bool:
        """Remove a name with its places, removals and workers, and say whether it was there."""
        raise self._lacks("remove_subscriber")

    async def subscribers(self) -> dict[str, Roster]:
        """Return every name."""
        raise self._lacks("subscribers")

    async def attend(self, name: str, worker: str, seconds: float) -> Roster | None:
        """Count a worker as live for that long by the store's clock, or with 0 no longer."""
        raise self._lacks("attend")

    async def progress(self, name: str, session_ids: Collection[str]) -> list[Progress]:
        """Return, as of one instant, the removals and the present log of each of these sessions."""
        raise self._lacks("progress")

    async def backlog(
        self, name: str, after: str | None, limit: int
    ) -> tuple[list[Progress], str | None]:
        """Look at about ``limit`` sessions, and return those in which the subscriber is behind.

        The second item is the ``after`` that goes on, or None at the end. A whole scan misses no
        session that exists throughout, however it is written to, but may return one twice.
        """
        raise self._lacks("backlog")

    async def removals(self, name: str, after: int, limit: int) -> list[Progress]:
        """Return, in order, the removals whose number is above ``after``.

        A lower number may appear later, for another session, so each search must start from 0.
        """
        raise self._lacks("removals")

    async def advance(
        self, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool = False
    ) -> list[bool]:
        """Make each ``(old, new)`` change if ``old`` still holds, and say for each if it did.

        It holds if the log, or the removal, is still there with the same ``seq`` and ``parked``.
        Only those two are taken from ``new``, and None ends a removal. With ``revise`` the name's
        revision rises, which tells its workers to look again. A crash may lose this call's commit.
        """
        raise self._lacks("advance")

    def _lacks(self, method: str) -> SetupError:
        return SetupError(
            f"Durable subscribers need the store method {method}(), which {self!r} lacks. If it "
            "is a built-in store in format 1, run `statebus upgrade`."
        )
