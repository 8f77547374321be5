"""Noticing that a log has moved, once for all who wait on it.

A tail is a hint and a cache. Its head may be stale, so readers keep their own position and let the
store settle any doubt.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from statebus._engine.log import ABSENT, Log
from statebus._engine.tasks import Bell, Job, Tasks, patiently
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StoreError, StoreUnavailableError
from statebus.events import Event
from statebus.stores import Head

RECENT = 128
#: Seconds between checks of every head, in case the store's notice was lost.
RECHECK = 2.0
_UNREADABLE = Head("?", 0)


class Tail:
    __slots__ = ("head", "moved", "recent", "refreshing", "session_id", "stale", "users")

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.head = ABSENT
        self.recent: list[Event] = []
        self.moved = Bell()
        self.users = 0
        self.stale = self.refreshing = False

    def after(self, at: Head) -> list[Event]:
        """Return the recent events that follow straight on from ``at``."""
        recent = self.recent
        if recent and recent[0].log_id == at.log_id and recent[0].seq <= at.seq + 1:
            return recent[at.seq + 1 - recent[0].seq :]
        return []

    def has_nothing_after(self, at: Head) -> bool:
        return self.head.log_id == at.log_id and self.head.seq <= at.seq

    def push(self, events: Sequence[Event]) -> bool:
        """Take in stored events, unless some before them are missing."""
        first, last = events[0], events[-1]
        if first.log_id == self.head.log_id:
            if first.seq > self.head.seq + 1:
                return False
            events = events[self.head.seq + 1 - first.seq :]
        if events:
            end = self.recent[-1] if self.recent else None
            if end is None or (end.log_id, end.seq + 1) != (first.log_id, events[0].seq):
                self.recent = []
            self.recent += events
            if len(self.recent) > 2 * RECENT:
                del self.recent[:-RECENT]
            self.move(Head(last.log_id, last.seq))
        return True

    def move(self, head: Head) -> None:
        self.head = head
        self.moved.ring()


class Tails:
    def __init__(self, log: Log, tasks: Tasks) -> None:
        self.all: dict[str, Tail] = {}
        self._log = log
        self._tasks = tasks
        self._watching = False
        self._doubt = anyio.Event()

    @contextmanager
    def hold(self, session_id: str) -> Iterator[Tail]:
        tail = self.all.get(session_id)
        if tail is None:
            tail = self.all[session_id] = Tail(session_id)
            self.moved(session_id)
        tail.users += 1
        try:
            if not self._watching:
                self._watching = True
                self._tasks.start(self._watch, self._tasks.start(self._listen))
            yield tail
        finally:
            tail.users -= 1
            if not tail.users:
                del self.all[session_id]

    def moved(self, session_id: str | None) -> None:
        """Look at a session in the store, or at all that are followed."""
        if session_id is None:
            self._doubt.set()
        elif (tail := self.all.get(session_id)) and not self._tasks.stopped:
            tail.stale = True
            if not tail.refreshing:
                tail.refreshing = True
                self._tasks.start(self._refresh, tail)

    async def _refresh(self, tail: Tail) -> None:
        try:
            while tail.stale and tail.users:
                tail.stale = False
                try:
                    await patiently(self._read_on, tail)
                except StoreError:
                    tail.move(_UNREADABLE)  # Each reader now asks the store, and gets the error.
        finally:
            tail.refreshing = False

    async def _read_on(self, tail: Tail) -> None:
        known, session_id = tail.head, tail.session_id
        if known.seq:
            try:
                head, events = await self._log.read(session_id, known, RECENT)
            except SessionDeleted:
                pass
            else:
                if events and tail.head.log_id == known.log_id:
                    tail.push(events)
                tail.stale |= head.seq > tail.head.seq
                return
        head = (await self._log.store.heads([session_id])).get(session_id, ABSENT)
        if tail.head is not known:
            tail.stale = True
        elif head != known:
            tail.move(head)

    async def _watch(self, listener: Job) -> None:
        """Listen to the store until nobody has followed anything for a while."""
        try:
            while True:
                with anyio.move_on_after(RECHECK) as quiet:
                    await self._doubt.wait()
                self._doubt = anyio.Event()
                if self.all:
                    await self._compare_heads()
                elif quiet.cancelled_caught:
                    return
        finally:
            self._watching = False
            listener.scope.cancel()

    async def _compare_heads(self) -> None:
        tails = list(self.all.values())
        try:
            heads = await self._log.store.heads([tail.session_id for tail in tails])
        except StoreError as error:
            logger.debug("cannot check the followed sessions: %s", error)
            return
        for tail in tails:
            if heads.get(tail.session_id, ABSENT) != tail.head:
                self.moved(tail.session_id)

    async def _listen(self) -> None:
        while True:
            try:
                await self._log.store.listen(self.moved)
            except StoreUnavailableError as error:
                logger.debug("lost the store's notifications: %s", error)
            except StoreError as error:
                logger.warning("cannot listen to the store, so followers lag: %s", error)
                await anyio.sleep(RECHECK * 5)
            await anyio.sleep(0.2)
