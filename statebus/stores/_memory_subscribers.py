"""Durable subscribers' places in the memory store."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Protocol

from statebus.stores._subscribers import Progress, Roster, SubscriberStore


class _Log(Protocol):
    id: str

    @property
    def records(self) -> Sized: ...


class _Subscriber:
    def __init__(self) -> None:
        #: For each session, the seq that was handled and the error that parked it.
        self.places: dict[str, tuple[int, str | None]] = {}
        self.removals: dict[int, Progress] = {}
        self.numbers = itertools.count(1)
        self.workers: dict[str, float] = {}
        self.seen = time.monotonic()
        self.revision = 0

    def roster(self) -> Roster:
        now = time.monotonic()
        self.workers = {worker: until for worker, until in self.workers.items() if until > now}
        return Roster(sorted(self.workers), now - self.seen, self.revision)

    def progress(self, session_id: str, log: _Log) -> Progress:
        seq, parked = self.places.get(session_id, (0, None))
        return Progress(session_id, log.id, seq, len(log.records), parked)


class MemorySubscribers(SubscriberStore):
    """The part of `MemoryStore` that keeps subscribers."""

    _logs: Mapping[str, _Log]

    def __init__(self) -> None:
        self._subscribers: dict[str, _Subscriber] = {}

    @property
    def keeps_subscribers(self) -> bool:
        return True

    async def add_subscriber(self, name: str, skip_past: bool) -> None:
        if name not in self._subscribers:
            added = self._subscribers[name] = _Subscriber()
            if skip_past:
                added.places = {id: (len(log.records), None) for id, log in self._logs.items()}

    async def remove_subscriber(self, name: str) -> bool:
        return self._subscribers.pop(name, None) is not None

    async def subscribers(self) -> dict[str, Roster]:
        return {name: subscriber.roster() for name, subscriber in self._subscribers.items()}

    async def attend(self, name: str, worker: str, seconds: float) -> Roster | None:
        if (subscriber := self._subscribers.get(name)) is None:
            return None
        subscriber.seen = time.monotonic()
        subscriber.workers[worker] = subscriber.seen + seconds
        return subscriber.roster()

    async def progress(self, name: str, session_ids: Collection[str]) -> list[Progress]:
        if (subscriber := self._subscribers.get(name)) is None:
            return []
        ids = set(session_ids)
        removed = [row for row in subscriber.removals.values() if row.session_id in ids]
        return removed + [subscriber.progress(id, self._logs[id]) for id in ids & self._logs.keys()]

    async def backlog(
        self, name: str, after: str | None, limit: int
    ) -> tuple[list[Progress], str | None]:
        if (subscriber := self._subscribers.get(name)) is None:
            return [], None
        rows = (
            subscriber.progress(id, log) for id, log in self._logs.items() if id > (after or "")
        )
        behind = sorted(row for row in rows if row.seq < row.head)
        return behind[:limit], behind[limit - 1].session_id if len(behind) > limit else None

    async def removals(self, name: str, after: int, limit: int) -> list[Progress]:
        rows = self._subscribers[name].removals.values() if name in self._subscribers else ()
        return list(itertools.islice((row for row in rows if row.removal > after), limit))

    async def advance(
        self, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool = False
    ) -> list[bool]:
        if (subscriber := self._subscribers.get(name)) is None:
            return [False] * len(changes)
        subscriber.revision += revise
        return [self._advance(subscriber, old, new) for old, new in changes]

    def _advance(self, subscriber: _Subscriber, old: Progress, new: Progress | None) -> bool:
        log = self._logs.get(old.session_id)
        if old.removal:
            now = subscriber.removals.get(old.removal)
        else:
            now = subscriber.progress(old.session_id, log) if log else None
        if now is None or (now.log_id, now.seq, now.parked) != (old.log_id, old.seq, old.parked):
            return False
        if new is None:
            subscriber.removals.pop(old.removal, None)
        elif old.removal:
            subscriber.removals[old.removal] = now._replace(seq=new.seq, parked=new.parked)
        else:
            subscriber.places[old.session_id] = new.seq, new.parked
        return True

    def _note_removal(self, session_id: str, log: _Log, reason: str) -> None:
        for subscriber in self._subscribers.values():
            row, number = subscriber.progress(session_id, log), next(subscriber.numbers)
            subscriber.removals[number] = row._replace(parked=None, removed=reason, removal=number)
            subscriber.places.pop(session_id, None)

    def _is_awaited(self, session_id: str, log: _Log) -> bool:
        rows = (each.progress(session_id, log) for each in self._subscribers.values())
        return any(row.seq < row.head for row in rows)
