"""Noticing that a log has moved, once for all who wait on it.

A tail is a hint and a cache. Its head may be stale, so readers keep their own position and let the
store settle any doubt.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import anyio

from statebus._engine.delivery.listener import StoreListener
from statebus._engine.runtime.retry import retry_while_unavailable
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Tasks
from statebus._engine.storage.cache import CachedSession
from statebus._engine.storage.reader import (
    ABSENT,
    LogReader,
    LostWritesError,
    Position,
    position_of,
)
from statebus._state.buckets import Root
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StoreError
from statebus.events import ContentErased, Event, ReplyDelta
from statebus.stores._latch import Latch

RECENT = 128
#: Seconds between checks of every head, in case the store's notice was lost.
RECHECK = 2.0
_VERIFIED_AT_ONCE = 32
_PIECES = {ReplyDelta}
_UNREADABLE = Position("?", 0)


class Tail:
    """The end of one followed log: its head, and its most recent events.

    The ``followers`` that wait are woken by every event, and ``changed`` is notified of all but the
    pieces of a reply. ``ours`` says that the latest events came from this bus's own commit. Once
    the log proves to have ``lost`` writes that the tail has seen, the tail is of no more use.
    """

    __slots__ = (
        "changed",
        "commits",
        "erasures",
        "followers",
        "head",
        "lost",
        "ours",
        "recent",
        "refreshing",
        "session_id",
        "stale",
        "users",
        "wakings",
    )

    def __init__(self, session_id: str, head: Position) -> None:
        self.session_id = session_id
        self.head = head
        self.lost: LostWritesError | None = None
        self.recent: list[Event] = []
        #: The commit of each record that a batch of recent events follows, by its seq.
        self.commits: dict[int, int | None] = {}
        self.followers: dict[Latch, None] = {}
        self.changed = Notifier()
        self.users = 0
        #: Tells a follower that was reading whether it missed one. The head may be as it was.
        self.wakings = 0
        #: Tells a follower whether what it has read ahead may have been erased since.
        self.erasures = 0
        self.stale = self.refreshing = self.ours = False

    def after(self, at: Position) -> list[Event]:
        """Return the recent events that follow straight on from ``at``.

        A reader that was ahead of the tail may have seen a write that the store has lost since.
        """
        if at.commit is not None and at.commit != self.commits.get(at.seq):
            return []
        recent = self.recent
        if recent and recent[0].log_id == at.log_id and recent[0].seq <= at.seq + 1:
            return recent[at.seq + 1 - recent[0].seq :]
        return []

    def has_nothing_after(self, at: Position) -> bool:
        return self.head.log_id == at.log_id and self.head.seq <= at.seq

    def position_after(self, event: Event) -> Position:
        head = self.head
        is_head = event.seq == head.seq and event.log_id == head.log_id
        return head if is_head else Position(event.log_id, event.seq)

    def push(
        self, events: Sequence[Event], commit_before: int | None, commit: int | None, *, ours: bool
    ) -> bool:
        """Take in stored events, unless they do not follow on from the head."""
        first, (log_id, seq, last_commit) = events[0], self.head
        if follows := first.log_id == log_id:
            if first.seq > seq + 1:
                return False
            if first.seq <= seq:
                events = events[seq + 1 - first.seq :]
            elif commit_before != last_commit and None not in (commit_before, last_commit):
                return False
        if not events:
            return True
        first, last, recent = events[0], events[-1], self.recent
        kinds = set(map(type, events))
        is_next = recent and recent[-1].seq + 1 == first.seq and recent[-1].log_id == first.log_id
        if ContentErased in kinds:
            self.erasures += 1
            is_next = False
        if not is_next:
            recent = self.recent = []
            self.commits = {}
        recent += events
        self.commits[first.seq - 1] = last_commit if follows else commit_before
        if len(recent) > 2 * RECENT:
            del recent[:-RECENT]
            self.commits = {n: c for n, c in self.commits.items() if n >= recent[0].seq - 1}
        self.head, self.ours = Position(last.log_id, last.seq, commit), ours
        self.wake()
        if not follows or kinds != _PIECES:
            self.changed.notify()
        return True

    def wake(self) -> None:
        self.wakings += 1
        for latch in self.followers:
            latch.set()

    def move(self, head: Position) -> None:
        self.head, self.recent = head, []  # What lies between may be an erasure.
        self.wake()
        self.changed.notify()


class HeadWatcher:
    """Keeps a tail for each session that someone follows, and listens to the store for them."""

    def __init__(self, reader: LogReader, listener: StoreListener, tasks: Tasks) -> None:
        self.tails: dict[str, Tail] = {}
        self._reader = reader
        self._listener = listener
        self._tasks = tasks
        self._watching = False
        self._doubt = anyio.Event()
        self._doubted: set[str | None] = set()

    @contextmanager
    def hold(self, session_id: str, at: Position) -> Iterator[Tail]:
        """Follow a session. A new tail starts from ``at`` if that is exact, or else at the head."""
        tail = self.tails.get(session_id)
        if tail is None:
            tail = self.tails[session_id] = Tail(session_id, ABSENT if at.commit is None else at)
            self.moved(session_id)
        tail.users += 1
        try:
            if not self._watching:
                self._watching = True
                self._tasks.start(self._watch)
            yield tail
        finally:
            tail.users -= 1
            if not tail.users and tail.lost is None:
                del self.tails[session_id]

    async def next_move(self, tail: Tail) -> None:
        latch = self._tasks.latch()
        tail.followers[latch] = None
        try:
            await latch.wait()
        finally:
            del tail.followers[latch]

    async def until(self, session: CachedSession, test: Callable[[Root], object]) -> Root:
        """Wait until the state of a held session passes the test, whoever changes it."""
        while True:
            start = position_of(session, session.root) if session.root else ABSENT
            with self.hold(session.id, start) as tail:
                while tail.lost is None:
                    changed, root = tail.changed.next(), session.root
                    if root is None or not tail.has_nothing_after(position_of(session, root)):
                        root = await retry_while_unavailable(self._reader.current, session)
                    if test(root):
                        return root
                    await changed.wait()
            await retry_while_unavailable(self._reader.current, session)

    def push(self, events: Sequence[Event], commit_before: int | None, commit: int) -> None:
        """Take in this bus's own commit."""
        tail = self.tails.get(events[0].session_id)
        if tail is not None and not tail.push(events, commit_before, commit, ours=True):
            self.moved(tail.session_id)

    def lost_writes(self, session_id: str, error: LostWritesError) -> None:
        """Retire a session's tail. Its followers raise the error, and new ones start afresh."""
        if tail := self.tails.pop(session_id, None):
            tail.lost = error
            tail.move(_UNREADABLE)

    def deleted(self, session_id: str) -> None:
        if tail := self.tails.get(session_id):
            tail.move(ABSENT)

    def moved(self, session_id: str) -> None:
        """Look at a session in the store."""
        if (tail := self.tails.get(session_id)) and not self._tasks.stopped:
            tail.stale = True
            if not tail.refreshing:
                tail.refreshing = True
                self._tasks.start(self._refresh, tail)

    def _notified(self, session_id: str | None) -> None:
        if session_id is not None:
            tail = self.tails.get(session_id)
            if tail is None or not tail.ours:
                self.moved(session_id)
                return
        # Mostly these are echoes of our own commits, which one look at the heads dismisses.
        self._doubted.add(session_id)
        self._doubt.set()

    async def _refresh(self, tail: Tail) -> None:
        try:
            while tail.stale and tail.users and tail.lost is None:
                tail.stale = False
                try:
                    await retry_while_unavailable(self._read_on, tail)
                except LostWritesError as error:
                    if tail.lost is None:
                        self.lost_writes(tail.session_id, error)
                except StoreError:
                    tail.move(_UNREADABLE)  # Each reader now asks the store, and gets the error.
        finally:
            tail.refreshing = False

    async def _read_on(self, tail: Tail) -> None:
        known, session_id = tail.head, tail.session_id
        if known.seq:
            try:
                events, end, head = await self._reader.read(session_id, known, RECENT)
            except SessionDeleted:
                pass
            else:
                if events and tail.head.log_id == known.log_id:
                    tail.push(events, known.commit, end.commit, ours=False)
                elif tail.head is known:
                    tail.head = end
                tail.stale |= head > tail.head.seq
                return
        found = (await self._reader.store.heads([session_id])).get(session_id, ABSENT)
        if tail.head is not known:
            tail.stale = True
        elif found[:2] != known[:2]:
            tail.move(Position(found.log_id, found.seq))
            tail.stale |= bool(found.seq)  # Only a read tells which commit that is.

    async def _watch(self) -> None:
        try:
            with self._listener.hear(self._notified):
                self._notified(None)  # The listener may have begun long ago.
                await self._check_doubts()
        finally:
            self._watching = False

    async def _check_doubts(self) -> None:
        """Go on until nobody has followed anything for a while."""
        recheck = anyio.current_time() + RECHECK
        while True:
            with anyio.CancelScope(deadline=recheck):
                await self._doubt.wait()
            doubted, self._doubted, self._doubt = self._doubted, set(), anyio.Event()
            if anyio.current_time() >= recheck:
                if not self.tails:
                    return
                recheck = anyio.current_time() + RECHECK
                doubted.add(None)
                self._verify_some()
            tails = [
                self.tails[id]
                for id in (self.tails if None in doubted else doubted)
                if id in self.tails
            ]
            if tails:
                await self._compare_heads(tails)

    def _verify_some(self) -> None:
        """Read on from a few tails in turn. Heads cannot show a log that was lost and grew back."""
        for session_id in list(itertools.islice(self.tails, _VERIFIED_AT_ONCE)):
            self.tails[session_id] = self.tails.pop(session_id)
            self.moved(session_id)

    async def _compare_heads(self, tails: list[Tail]) -> None:
        known = [tail.head for tail in tails]
        try:
            heads = await self._reader.store.heads([tail.session_id for tail in tails])
        except StoreError as error:
            logger.debug("cannot check the followed sessions: %s", error)
            return
        for tail, then in zip(tails, known, strict=True):
            head = heads.get(tail.session_id, ABSENT)
            if head.log_id != tail.head.log_id or not then.seq <= head.seq <= tail.head.seq:
                self.moved(tail.session_id)
