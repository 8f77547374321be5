"""The store interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from types import TracebackType
from typing import NamedTuple, Self

#: The version of the stored format. A store refuses data of a higher one, and leaves it untouched.
FORMAT_VERSION = 1


class Append(NamedTuple):
    """Records to add to one session, all or none.

    It succeeds if the session's log is ``log_id`` and holds ``expected`` records, or if there is
    no such session and ``expected`` is 0, which creates it. It also succeeds, storing nothing, if
    record ``expected + 1`` of that log came from the same ``writer`` and ``commit_id``.

    ``metadata``, unless it is None, replaces the session's, and ``labels`` replace its labels.
    ``created_at`` (seconds since 1970) is used only if the append creates the session.
    """

    session_id: str
    log_id: str
    expected: int
    records: Sequence[bytes]
    writer: int
    commit_id: int
    created_at: float
    metadata: bytes | None = None
    labels: Sequence[str] = ()


class Head(NamedTuple):
    """Which log a session has, and the seq of its last record."""

    log_id: str
    seq: int


class Page(NamedTuple):
    """A head and some ``(seq, record)`` pairs, read at one instant."""

    log_id: str
    seq: int
    records: Sequence[tuple[int, bytes]]


class Listing(NamedTuple):
    """A session as it is listed. Times are seconds since 1970; ``position`` continues a listing."""

    session_id: str
    log_id: str
    seq: int
    created_at: float
    updated_at: float
    metadata: bytes | None
    position: str


class Store(ABC):
    """Keeps one log of opaque records for each session.

    Methods are called from many tasks of one event loop, and any of them may be cancelled. They
    raise only statebus errors: `StoreUnavailableError` when trying later may help, else
    `StoreError`. Session ids are any text of 1 to 256 characters with no NUL. Log ids and labels
    are short and alphanumeric. ``writer`` and ``commit_id`` lie between 0 and 2**47.
    """

    async def open(self) -> None:  # noqa: B027
        """Connect, and create or check the schema."""

    async def close(self) -> None:  # noqa: B027
        """Release every connection and thread. Closing twice is harmless."""

    @abstractmethod
    async def append(self, appends: Sequence[Append]) -> list[bool]:
        """Store appends to different sessions in one commit, and say for each if it succeeded.

        False is a conflict, which fails no other append. Raises `CommitUnknownError` if the commit
        may have happened, and the bus then repeats the call. Any other error means it did not.
        """

    @abstractmethod
    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        """Return the records from ``after + 1`` to ``after + limit``, or None with no session."""

    @abstractmethod
    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        """Return the heads of those sessions that exist."""

    @abstractmethod
    async def listen(self, moved: Callable[[str | None], None]) -> None:
        """Until cancelled, call ``moved(session_id)`` when one may have grown or been deleted.

        ``moved(None)`` means that any may have; call it first, once listening has begun. A false
        alarm is harmless, and a lost one costs time: the bus also checks `heads` now and then, and
        calls this again if it raises.
        """

    @abstractmethod
    async def read_checkpoint(self, session_id: str) -> bytes | None:
        """Return the session's checkpoint, if it has one."""

    @abstractmethod
    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        """Replace the session's checkpoint, unless its log is no longer ``log_id``."""

    @abstractmethod
    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        """Take or renew a lease, unless another owner's is unexpired by the store's clock.

        A lease does not need its session to exist, and does not create it.
        """

    @abstractmethod
    async def release(self, session_id: str, owner: str) -> None:
        """End the lease, if ``owner`` has it."""

    @abstractmethod
    async def describe(self, session_id: str) -> Listing | None:
        """Return one session's listing."""

    @abstractmethod
    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        """List the sessions that have all these labels, the most recently appended to first.

        ``after`` is the ``position`` of an earlier listing. Raises `InvalidValueError` if it is
        garbled.
        """

    @abstractmethod
    async def delete(self, session_id: str) -> bool:
        """Remove all trace of a session, its lease too, and say whether it existed."""

    @abstractmethod
    async def expire(self, idle: float, limit: int) -> list[str]:
        """Delete, and name, up to ``limit`` sessions idle that long which hold no live lease.

        Leases that have run out are removed too.
        """

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self.close()
