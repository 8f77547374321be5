"""A store that lasts as long as the object does."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import anyio

from statebus.errors import InvalidValueError
from statebus.stores._base import Append, Head, Listing, Page, Store


class _Log:
    __slots__ = (
        "checkpoint",
        "commits",
        "created_at",
        "id",
        "labels",
        "metadata",
        "records",
        "tick",
        "updated_at",
    )

    def __init__(self, log_id: str, created_at: float) -> None:
        self.id = log_id
        self.records: list[Any] = []
        self.commits: dict[int, tuple[int, int]] = {}
        self.created_at = self.updated_at = created_at
        self.tick = 0
        self.metadata: bytes | None = None
        self.labels: Collection[str] = ()
        self.checkpoint: bytes | None = None


class MemoryStore(Store):
    """Keeps sessions in this process. Buses on the same event loop may share one.

    Events are frozen, so a bus hands them over as they are, in place of encoded records.
    """

    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}
        self._leases: dict[str, tuple[str, float]] = {}
        self._listeners: list[Callable[[str | None], None]] = []
        self._ticks = itertools.count(1)

    def _extend(self, session_id: str, log_id: str, expected: int, records: Sequence[Any]) -> bool:
        """The conditional append itself. It cannot fail halfway, so a bus calls it directly."""
        log = self._logs.get(session_id)
        if log is None:
            if expected:
                return False
            log = self._logs[session_id] = _Log(log_id, time.time())
        elif len(log.records) != expected or log.id != log_id:
            return False
        log.records += records
        log.tick = next(self._ticks)
        log.updated_at = time.time()
        for moved in self._listeners:
            moved(session_id)
        return True

    def _append(self, append: Append) -> bool:
        commit = (append.writer, append.commit_id)
        stored = self._extend(append.session_id, append.log_id, append.expected, append.records)
        log = self._logs.get(append.session_id)
        if log is None or log.id != append.log_id:
            return False
        if not stored:
            return log.commits.get(append.expected) == commit
        log.commits[append.expected] = commit
        if not append.expected:
            log.created_at = append.created_at
        if append.metadata is not None:
            log.metadata, log.labels = append.metadata, frozenset(append.labels)
        return True

    async def append(self, appends: Sequence[Append]) -> list[bool]:
        return [self._append(append) for append in appends]

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        await anyio.lowlevel.checkpoint()
        log = self._logs.get(session_id)
        if log is None:
            return None
        records = list(enumerate(log.records[after : after + limit], after + 1))
        return Page(log.id, len(log.records), records)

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

    async def describe(self, session_id: str) -> Listing | None:
        log = self._logs.get(session_id)
        return _listing(session_id, log) if log else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        if after is not None and not (after.isascii() and after.isdigit() and len(after) < 20):
            raise InvalidValueError(f"after: {after!r:.80} is not a position in a listing")
        before = float("inf") if after is None else int(after)
        found = [
            (log.tick, id)
            for id, log in self._logs.items()
            if log.tick < before and all(label in log.labels for label in labels)
        ]
        return [_listing(id, self._logs[id]) for _, id in sorted(found, reverse=True)[:limit]]

    async def delete(self, session_id: str) -> bool:
        self._leases.pop(session_id, None)
        existed = self._logs.pop(session_id, None) is not None
        for moved in self._listeners:
            moved(session_id)
        return existed

    async def expire(self, idle: float, limit: int) -> list[str]:
        now, cutoff = time.monotonic(), time.time() - idle
        self._leases = {id: lease for id, lease in self._leases.items() if lease[1] > now}
        old = [id for id, log in self._logs.items() if log.updated_at <= cutoff]
        return [
            id for id in [i for i in old if i not in self._leases][:limit] if await self.delete(id)
        ]


def _listing(session_id: str, log: _Log) -> Listing:
    size, times = len(log.records), (log.created_at, log.updated_at)
    return Listing(session_id, log.id, size, *times, log.metadata, str(log.tick))
