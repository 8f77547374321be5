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
from statebus.events import Event, ReplyDelta
from statebus.stores import Head

RECENT = 128
#: Seconds between checks of every head, in case the store's notice was lost.
RECHECK = 2.0
_UNREADABLE = Head("?", 0)


class Tail:
    """``moved`` rings for every event, and ``changed`` for all but the pieces of a reply.

    ``ours`` says that the latest events came from this bus's own commit.
    """

    __slots__ = (
        "changed",
        "head",
        "moved",
        "ours",
        "recent",
        "refreshing",
        "session_id",
        "stale",
        "users",
    )

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.head = ABSENT
        self.recent: list[Event] = []
        self.moved = Bell()
        self.changed = Bell()
        self.users = 0
        self.stale = self.refreshing = self.ours = False

    def after(self, at: Head) -> list[Event]:
        """Return the recent events that follow straight on from ``at``."""
        recent = self.recent
        if recent and recent[0].log_id == at.log_id and recent[0].seq <= at.seq + 1:
            return recent[at.seq + 1 - recent[0].seq :]
        return []

    def has_nothing_after(self, at: Head) -> bool:
        return self.head.log_id == at.log_id and self.head.seq <= at.seq

    def push(self, events: Sequence[Event], *, ours: bool) -> bool:
        """Take in stored events, unless some before them are missing."""
        first, last = events[0], events[-1]
        if follows := first.log_id == self.head.log_id:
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
            self.head, self.ours = Head(last.log_id, last.seq), ours
            self.moved.ring()
            if not follows or any(type(event) is not ReplyDelta for event in events):
                self.changed.ring()
        return True

    def move(self, head: Head) -> None:
        self.head = head
        self.moved.ring()
        self.changed.ring()


class Tails:
    def __init__(self, log: Log, tasks: Tasks) -> None:
        self.all: dict[str, Tail] = {}
        self._log = log
        self._tasks = tasks
        self._watching = False
        self._doubt = anyio.Event()
        self._doubted: set[str | None] = set()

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

    def moved(self, session_id: str) -> None:
        """Look at a session in the store."""
        if (tail := self.all.get(session_id)) and not self._tasks.stopped:
            tail.stale = True
            if not tail.refreshing:
                tail.refreshing = True
                self._tasks.start(self._refresh, tail)

    def _notified(self, session_id: str | None) -> None:
        if session_id is not None:
            tail = self.all.get(session_id)
            if tail is None or not tail.ours:
                self.moved(session_id)
                return
        # Mostly these are echoes of our own commits, which one look at the heads dismisses.
        self._doubted.add(session_id)
        self._doubt.set()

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
                    tail.push(events, ours=False)
                tail.stale |= head.seq > tail.head.seq
                return
        head = (await self._log.store.heads([session_id])).get(session_id, ABSENT)
        if tail.head is not known:
            tail.stale = True
        elif head != known:
            tail.move(head)

    async def _watch(self, listener: Job) -> None:
        """Listen to the store until nobody has followed anything for a while."""
        recheck = anyio.current_time() + RECHECK
        try:
            while True:
                with anyio.CancelScope(deadline=recheck):
                    await self._doubt.wait()
                doubted, self._doubted, self._doubt = self._doubted, set(), anyio.Event()
                if anyio.current_time() >= recheck:
                    if not self.all:
                        return
                    recheck = anyio.current_time() + RECHECK
                    doubted.add(None)
                tails = [
                    self.all[id]
                    for id in (self.all if None in doubted else doubted)
                    if id in self.all
                ]
                if tails:
                    await self._compare_heads(tails)
        finally:
            self._watching = False
            listener.scope.cancel()

    async def _compare_heads(self, tails: list[Tail]) -> None:
        known = [tail.head for tail in tails]
        try:
            heads = await self._log.store.heads([tail.session_id for tail in tails])
        except StoreError as error:
            logger.debug("cannot check the followed sessions: %s", error)
            return
        for tail, then in zip(tails, known, strict=True):
            head = heads.get(tail.session_id, ABSENT)
            if head.log_id != tail.head.log_id or not then.seq <= head.seq <= tail.head.seq:
                self.moved(tail.session_id)

    async def _listen(self) -> None:
        while True:
            try:
                await self._log.store.listen(self._notified)
            except StoreUnavailableError as error:
                logger.debug("lost the store's notifications: %s", error)
            except StoreError as error:
                logger.warning("cannot listen to the store, so followers lag: %s", error)
                await anyio.sleep(RECHECK * 5)
            await anyio.sleep(0.2)
