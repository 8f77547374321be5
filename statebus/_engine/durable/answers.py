"""Telling which writes of durable handlers a drain has to wait for.

On a busy store handlers never stop writing, since new events keep coming. A drain follows only the
writes that go back to the events that it found.
"""

from collections.abc import Sequence

from statebus._engine.delivery.causes import Cause
from statebus._state.subscribers import Cascade, Subscribers
from statebus.events import Event


class Call(Cascade):
    """All that follows from one call of a durable handler."""

    __slots__ = ("seqs", "session_id")

    def __init__(self, generation: int, events: Sequence[Event]) -> None:
        super().__init__(generation)
        self.session_id = events[0].session_id
        self.seqs = range(events[0].seq, events[-1].seq + 1)


def call_of(cause: Cause | None) -> Call | None:
    """Return the call of a durable handler that some work goes back to, if there is one."""
    return cause.cascade if cause is not None and isinstance(cause.cascade, Call) else None


class Answers:
    """The writes that one drain follows. `note` is to be a plain subscriber while it lasts.

    The first round may cover a backlog of any size, so its writes are not kept. The second round
    therefore follows every write, and later ones only the answers to those.
    """

    def __init__(self, subscribers: Subscribers) -> None:
        self._subscribers = subscribers
        self._round = 1
        self._followed: set[tuple[str, int]] = set()
        self._is_due = False

    def note(self, event: Event) -> None:
        if (call := call_of(self._subscribers.origin.cause)) is None:
            return
        if self._round <= 2 or any((call.session_id, seq) in self._followed for seq in call.seqs):
            self._is_due = True
            if self._round > 1:
                self._followed.add((event.session_id, event.seq))

    def next_round(self) -> bool:
        """Return whether the round that has ended left writes to follow."""
        is_due, self._is_due = self._is_due, False
        self._round += 1
        return is_due
