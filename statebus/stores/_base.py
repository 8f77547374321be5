"""The store interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from statebus.errors import SetupError
from statebus.stores._content import ContentStore
from statebus.stores._subscribers import SubscriberStore

T = TypeVar("T")

#: The version of the stored format. A store refuses data of a higher one, and leaves it untouched.
FORMAT_VERSION = 2
#: A read of the built-in stores ends with the record that takes it to this many bytes.
PAGE_BYTES = 4 * 2**20


class _AppendFields(NamedTuple):
    session_id: str
    log_id: str
    expected: int
    records: Sequence[bytes]
    writer: int
    commit_id: int
    created_at: float
    metadata: bytes | None = None
    labels: Sequence[str] = ()


class Append(_AppendFields):
    """Records to add to one session, all or none.

    It succeeds if the session's log is ``log_id`` and holds ``expected`` records, or if there is
    no such session and ``expected`` is 0, which creates it. It also succeeds, storing nothing, if
    record ``expected + 1`` of that log came from the same ``writer`` and ``commit_id``.

    ``metadata``, unless it is None, replaces the session's, and ``labels`` replace its labels.
    ``created_at`` (seconds since 1970) is used only if the append creates the session.

    A store may also heed three attributes, which are not items of the tuple:

    - ``commit_before``, unless it is None, is the ``commit_id`` that record ``expected`` must have.
      Another one is a conflict: the log has lost the writer's past, and has grown again since.
    - ``reserve`` comes from a writer that keeps losing races. If its append conflicts with a longer
      log of the same id, and no reservation is in force, the session is reserved for that
      ``writer`` until it next succeeds, or for that many seconds. Other writers find it busy.
    - ``status`` replaces the session's when the records are stored. None makes it unknown.
    """

    commit_before: int | None = None
    reserve: float = 0.0
    status: str | None = None

    def _replace(self, /, **fields: Any) -> Self:
        return _with_attributes(super()._replace(**fields), self)


class Head(NamedTuple):
    """Which log a session has, and the seq of its last record."""

    log_id: str
    seq: int


class _PageFields(NamedTuple):
    log_id: str
    seq: int
    records: Sequence[tuple[int, bytes]]


class Page(_PageFields):
    """A head and some ``(seq, record)`` pairs, read at one instant.

    A store that heeds ``Append.commit_before`` also sets two attributes, which are not items of the
    tuple. ``commit_before`` is the ``commit_id`` of the record that the read began after, and
    ``commit_last`` that of the last record here. Each is None if there is no such record.
    """

    commit_before: int | None = None
    commit_last: int | None = None

    def _replace(self, /, **fields: Any) -> Self:
        return _with_attributes(super()._replace(**fields), self)


def _with_attributes(new: T, old: T) -> T:
    vars(new).update(vars(old))
    return new


class _ListingFields(NamedTuple):
    session_id: str
    log_id: str
    seq: int
    created_at: float
    updated_at: float
    metadata: bytes | None
    position: str


class Listing(_ListingFields):
    """A session as it is listed. Times are seconds since 1970; ``position`` continues a listing.

    A store that heeds ``Append.status`` also sets ``status``, which is not an item of the tuple.
    It is None where it is unknown.
    """

    status: str | None = None

    def _replace(self, /, **fields: Any) -> Self:
        return _with_attributes(super()._replace(**fields), self)


def listing_of(*values: Any) -> Listing:
    """Return a listing from its items, followed by its status."""
    listing = Listing(*values[:-1])
    listing.status = values[-1]
    return listing


class Store(SubscriberStore, ContentStore, ABC):
    """Keeps one log of opaque records for each session.

    Methods are called from many tasks of one event loop, and any of them may be cancelled. They
    raise only statebus errors: `StoreUnavailableError` when trying later may help, else
    `StoreError`. Session ids are any text of 1 to 256 characters with no NUL. Log ids, labels and
    statuses are short and alphanumeric. ``writer`` and ``commit_id`` lie between 0 and 2**47.
    """

    #: Whether a bus may call `append` with small writes while a large one is under way.
    parallel_appends: ClassVar[bool] = False
    #: The format that a built-in store was in once it had opened, for ``statebus upgrade``.
    _format: int | None = None

    async def open(self) -> None:
        """Connect, and create or check the schema."""

    async def close(self) -> None:
        """Release every connection and thread. Closing twice is harmless."""

    @abstractmethod
    async def append(self, appends: Sequence[Append]) -> Sequence[bool | None]:
        """Store appends to different sessions in one commit, and say for each if it succeeded.

        False is a conflict. None says that the session is busy, because it is locked or reserved:
        this call stored nothing for it, and the bus repeats that append. Neither fails another one.

        Raises `CommitUnknownError` if the commit may have happened, and the bus then repeats its
        appends. Any other error means that it did not.
        """

    @abstractmethod
    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        """Return the records from ``after + 1`` to ``after + limit``, or None with no session.

        To bound its size, a page may end early, but not before its first record.
        """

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

    async def leased(self, session_ids: Collection[str]) -> set[str]:
        """Return those of the ids whose lease is unexpired.

        This default finds out by taking each free lease for a moment. Override it to only read.
        """
        owner, held = os.urandom(8).hex(), set()
        for session_id in session_ids:
            if await self.lease(session_id, owner, 1):
                await self.release(session_id, owner)
            else:
                held.add(session_id)
        return held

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

    @property
    def keeps_status(self) -> bool:
        """Whether the open store heeds ``Append.status``, and has the next two methods."""
        return False

    async def sessions_by_status(
        self, status: str, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        """Like `sessions`, and with its positions, for those whose status is this or unknown."""
        raise self._keeps_no_status("sessions_by_status")

    async def record_status(self, statuses: Sequence[tuple[str, Head, str]]) -> None:
        """Set each ``(session_id, head, status)`` if it is unknown and the head is still that.

        Nothing else changes, so a session keeps its place in the listing. A store that was opened
        with ``create=False`` records nothing. A crash may lose this call's commit.
        """
        raise self._keeps_no_status("record_status")

    def _keeps_no_status(self, method: str) -> SetupError:
        return SetupError(f"{self!r} keeps no statuses, so it lacks {method}().")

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
