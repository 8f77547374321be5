"""A store that lasts as long as the object does."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import anyio

from statebus.stores._base import PAGE_BYTES, Append, Head, Listing, Page, Store, listing_of
from statebus.stores._common import parse_position
from statebus.stores._content import Rewrite
from statebus.stores._memory_files import MemoryFiles
from statebus.stores._memory_subscribers import MemorySubscribers
from statebus.stores._subscribers import expiry_grace


class _Log:
    __slots__ = (
        "checkpoint",
        "commits",
        "created_at",
        "id",
        "labels",
        "metadata",
        "records",
        "reserved",
        "status",
        "tick",
        "updated_at",
        "writers",
    )

    def __init__(self, log_id: str, created_at: float) -> None:
        self.id = log_id
        self.records: list[Any] = []
        #: The commit id of each record, and the writer of each append by what it expected.
        self.commits: list[int] = []
        self.writers: dict[int, int] = {}
        #: The writer that the session is reserved for, and until when.
        self.reserved: tuple[int, float] | None = None
        self.created_at = self.updated_at = created_at
        self.tick = 0
        self.status: str | None = None
        self.metadata: bytes | None = None
        self.labels: Collection[str] = ()
        self.checkpoint: bytes | None = None


class MemoryStore(MemorySubscribers, MemoryFiles, Store):
    """Keeps sessions in this process. Buses on the same event loop may share one.

    Events are frozen, so a bus hands them over as they are, in place of encoded records.
    """

    def __init__(self) -> None:
        MemorySubscribers.__init__(self)
        MemoryFiles.__init__(self)
        self._logs: dict[str, _Log] = {}
        self._leases: dict[str, tuple[str, float]] = {}
        self._listeners: list[Callable[[str | None], None]] = []
        self._ticks = itertools.count(1)

    def _extend(
        self,
        session_id: str,
        log_id: str,
        expected: int,
        commit_before: int | None,
        records: Sequence[Any],
        commit_id: int,
    ) -> _Log | None:
        """Add to a log that exists, if it ends where it should, and return it.

        A bus calls this directly, and then sets the log's status if that may have changed.
        """
        log = self._logs.get(session_id)
        if log is None or log.id != log_id or len(log.records) != expected:
            return None
        if expected and log.commits[-1] != commit_before and commit_before is not None:
            return None
        log.records += records
        log.commits += [commit_id] * len(records)
        log.tick = next(self._ticks)
        log.updated_at = time.time()
        for moved in self._listeners:
            moved(session_id)
        return log

    def _append(self, append: Append) -> bool | None:
        session_id, log_id, expected, records, writer, commit_id, created_at, metadata, _ = append
        log = self._logs.get(session_id)
        if log is None and not expected:
            log = self._logs[session_id] = _Log(log_id, created_at)
        if log is None or log.id != log_id:
            return False
        if len(log.records) != expected:
            return _is_repeat(log, append)
        if log.reserved and log.reserved[0] != writer and log.reserved[1] > time.monotonic():
            return None
        if not self._extend(session_id, log_id, expected, append.commit_before, records, commit_id):
            return False
        log.reserved, log.writers[expected], log.status = None, writer, append.status
        if metadata is not None:
            log.metadata, log.labels = metadata, frozenset(append.labels)
        return True

    async def append(self, appends: Sequence[Append]) -> Sequence[bool | None]:
        return [self._append(append) for append in appends]

    @property
    def can_rewrite(self) -> bool:
        return True

    def _rewrite(self, append: Append, changes: Rewrite) -> bool | None:
        if (log := self._logs.get(append.session_id)) is None:
            return False
        is_new, place = len(log.records) == append.expected, (log.tick, log.updated_at)
        if (stored := self._append(append)) and is_new:
            for seq, record in changes.records:
                log.records[seq - 1] = record
            self._unlink(append.session_id, changes.files)
            if changes.quiet:
                log.tick, log.updated_at = place
        return stored

    async def rewrite(self, append: Append, changes: Rewrite) -> bool | None:
        return self._rewrite(append, changes)

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        await anyio.lowlevel.checkpoint()
        log = self._logs.get(session_id)
        if log is None:
            return None
        records, size = [], 0
        for seq, record in enumerate(log.records[after : after + limit], after + 1):
            records.append((seq, record))
            if type(record) is bytes and (size := size + len(record)) >= PAGE_BYTES:
                break
        page = Page(log.id, len(log.records), records)
        if 0 < after <= page.seq:
            page.commit_before = log.commits[after - 1]
        if records:
            page.commit_last = log.commits[after + len(records) - 1]
        return page

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        logs = ((id, self._logs.get(id)) for id in session_ids)
        return {id: Head(log.id, len(log.records)) for id, log in logs if log}

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        self._listeners.append(moved)
        try:
            moved(None)
            await anyio.sleep_forever()
        finally:
            self._listeners.remove(moved)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        log = self._logs.get(session_id)
        return log.checkpoint if log else None

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        log = self._logs.get(session_id)
        if log and log.id == log_id:
            log.checkpoint = data

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        now = time.monotonic()
        holder, until = self._leases.get(session_id, (owner, now))
        if holder != owner and until > now:
            return False
        self._leases[session_id] = (owner, now + seconds)
        return True

    async def release(self, session_id: str, owner: str) -> None:
        if session_id in self._leases and self._leases[session_id][0] == owner:
            del self._leases[session_id]

    async def leased(self, session_ids: Collection[str]) -> set[str]:
        now = time.monotonic()
        return {id for id in session_ids if id in self._leases and self._leases[id][1] > now}

    async def describe(self, session_id: str) -> Listing | None:
        log = self._logs.get(session_id)
        return _listing(session_id, log) if log else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        return self._list(None, limit, after, labels)

    @property
    def keeps_status(self) -> bool:
        return True

    async def sessions_by_status(
        self, status: str, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        return self._list(status, limit, after, labels)

    async def record_status(self, statuses: Sequence[tuple[str, Head, str]]) -> None:
        for session_id, head, status in statuses:
            log = self._logs.get(session_id)
            if log and log.status is None and (log.id, len(log.records)) == head:
                log.status = status

    def _list(
        self, status: str | None, limit: int, after: str | None, labels: Collection[str]
    ) -> list[Listing]:
        before = parse_position(after)
        found = [
            (log.tick, id)
            for id, log in self._logs.items()
            if log.tick < before
            and (status is None or log.status in (status, None))
            and all(label in log.labels for label in labels)
        ]
        return [_listing(id, self._logs[id]) for _, id in sorted(found, reverse=True)[:limit]]

    async def delete(self, session_id: str) -> bool:
        return self._remove(session_id, "deleted")

    async def expire(self, idle: float, limit: int) -> list[str]:
        now, cutoff = time.monotonic(), time.time() - idle
        self._leases = {id: lease for id, lease in self._leases.items() if lease[1] > now}
        old = [
            id
            for id, log in self._logs.items()
            if id not in self._leases
            and log.updated_at <= cutoff
            and (log.updated_at <= cutoff - expiry_grace(idle) or not self._is_awaited(id, log))
        ]
        return [id for id in old[:limit] if self._remove(id, "expired")]

    def _remove(self, session_id: str, reason: str) -> bool:
        self._leases.pop(session_id, None)
        self._unlink(session_id, self._links.get(session_id, ()))
        if (log := self._logs.pop(session_id, None)) is not None:
            self._note_removal(session_id, log, reason)
        for moved in self._listeners:
            moved(session_id)
        return log is not None


def _is_repeat(log: _Log, append: Append) -> bool:
    """Judge an append that expects another length, and reserve the session if it lost a race."""
    if append.expected > len(log.records):
        return False
    if (log.writers.get(append.expected), log.commits[append.expected]) == (
        append.writer,
        append.commit_id,
    ):
        return True
    now = time.monotonic()
    if append.reserve and (log.reserved is None or log.reserved[1] <= now):
        log.reserved = (append.writer, now + append.reserve)
    return False


def _listing(session_id: str, log: _Log) -> Listing:
    size, times = len(log.records), (log.created_at, log.updated_at)
    return listing_of(session_id, log.id, size, *times, log.metadata, str(log.tick), log.status)
