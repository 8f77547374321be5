"""The write path of an open bus: lock, check and apply, store, publish, unlock.

A write works on a draft of the session's last known state, and the store accepts its events only
if the log is still where that state left it. A failed write is a dropped draft. Once a commit has
been handed to the committer it finishes there, and if its writer has gone by then, so does the
unlocking.
"""

import itertools
import os
from collections.abc import Callable
from types import CoroutineType
from typing import Any, TypeVar

import anyio

from statebus._engine.causes import CAUSE, Cause, Outstanding
from statebus._engine.checkpointer import Checkpointer
from statebus._engine.committer import Commit, Committer
from statebus._engine.listing import stored_metadata
from statebus._engine.live import Live, Lives
from statebus._engine.log import ABSENT, Log
from statebus._engine.loops import HomeLoop
from statebus._engine.options import Options
from statebus._engine.tails import Tails
from statebus._engine.tasks import Tasks, linger, patiently
from statebus._engine.transaction import conflict, refuse_deadlock, waiting_for
from statebus._model.records import encode
from statebus._model.values import new_id
from statebus._state.buckets import Root
from statebus._state.state import AppState, draft_of, refuse_async_change
from statebus._state.subscribers import Cascade, Subscribers, logger
from statebus.errors import MisuseError
from statebus.stores import Append, Head, MemoryStore, Store

T = TypeVar("T")

#: How long a cancelled writer waits for its commit, so that what it reads next is settled.
_COMMIT_GRACE = 0.5
_WRITES_BETWEEN_YIELDS = 64


class Core:
    def __init__(
        self, bus: object, store: Store, options: Options, subscribers: Subscribers, tasks: Tasks
    ) -> None:
        self.bus = bus
        self.store = store
        self.options = options
        self._count = options.count_tokens
        self.subscribers = subscribers
        self.tasks = tasks
        self.log = Log(store)
        self.tails = Tails(self.log, tasks)
        self._checkpointer = Checkpointer(self.log, tasks)
        self.outstanding = Outstanding()
        self.committer = Committer(store, self._finish)
        self.events = self.appends = 0
        self.open = True
        self.closing = False
        #: What to call, when closing begins, to end each wait for a person.
        self.on_closing: set[Callable[[], None]] = set()
        # Memory cannot fail or wait, so it needs no encoding and no committer. A subclass might.
        self._memory = store if type(store) is MemoryStore else None
        self.lives = Lives(None if self._memory else options.max_idle_sessions)
        self._at_home = HomeLoop().is_current
        self._writer = int.from_bytes(os.urandom(6)) >> 1
        self._commit_ids = itertools.count(1)
        self._until_yield = _WRITES_BETWEEN_YIELDS
        self._cause: Cause | None = None
        self._origin: tuple[Cascade, int] | None = None

    def check(self) -> None:
        """Refuse a call on a closed bus, or from another event loop."""
        if self.open and self._at_home():
            return
        if not self.open:
            raise MisuseError("the bus is closed; use it inside `async with StateBus(...)`")
        raise MisuseError(
            "this bus belongs to another event loop; threads use statebus.blocking, or a bus each"
        )

    def admit(self) -> Cause | None:
        """Check that a write may begin, and return the handling that it is part of."""
        self.check()
        cause = CAUSE.get()
        if cause is not None:
            cause.count()
        return cause

    async def write(self, session_id: str, change: Callable[..., T], *args: Any) -> T:
        """Run ``change(state, *args)`` and commit its events, again after a conflict."""
        self.check()
        cause = CAUSE.get() and self.admit()
        self._until_yield -= 1
        if self._until_yield <= 0:
            # Writes to memory never wait, and a loop of them must not starve other tasks.
            self._until_yield = _WRITES_BETWEEN_YIELDS
            await anyio.lowlevel.checkpoint()
        live = self.lives.hold(session_id)
        if live.lock.held:
            await self.wait_for_lock(live)
        live.lock.held = True
        try:
            base, confirmed, stuck = live.root, False, 0
            if base is None:
                base, confirmed = await self.log.current(live), True
            while True:
                draft = draft_of(base, self._count) if base.seq else self.draft(base)
                try:
                    result = change(draft, *args)
                except Exception:
                    if confirmed or (newer := await self.log.current(live)) is base:
                        raise
                    base, confirmed = newer, True
                    continue
                finally:
                    draft._stage = "closed"
                if type(result) is CoroutineType:
                    refuse_async_change(result)
                if not draft._events:
                    if confirmed or (newer := await self.log.current(live)) is base:
                        return result
                elif (
                    self._commit_in_memory(self._memory, live, base, draft, cause)
                    if self._memory
                    else await self.commit(live, base, draft, cause)
                ):
                    return result
                elif (newer := await self.log.current(live)) is base and (stuck := stuck + 1) > 9:
                    raise conflict(session_id)
                base, confirmed = newer, True
        finally:
            self.unlock(live)

    async def wait_for_lock(self, live: Live) -> None:
        """Take the lock of a session that the caller holds, or else let go of the session."""
        try:
            refuse_deadlock(live)
            with waiting_for(live):
                await live.lock.acquire()
        except BaseException:
            self.lives.drop(live)
            raise

    def unlock(self, live: Live) -> None:
        if live.commit is not None:
            live.commit.abandoned = True
        else:
            live.lock.leave()
            self.lives.drop(live)

    def draft(self, base: Root) -> AppState:
        draft = draft_of(base, self._count)
        if not base.seq:
            draft._root.log_id = new_id()[:16]
        return draft

    def _commit_in_memory(
        self, memory: MemoryStore, live: Live, base: Root, draft: AppState, cause: Cause | None
    ) -> bool:
        root = draft._root
        if base.seq and root.metadata is base.metadata:
            stored = memory._extend(root.session_id, root.log_id, base.seq, draft._events)
        else:
            stored = memory._append(self._append(base, draft, draft._events))
        if stored:
            self._publish(live, draft, cause)
        return stored

    async def commit(self, live: Live, base: Root, draft: AppState, cause: Cause | None) -> bool:
        """Store and publish a draft's events. Returns False on a conflict."""
        if self._memory is not None:
            return self._commit_in_memory(self._memory, live, base, draft, cause)
        self.check()
        append = self._append(base, draft, list(map(encode, draft._events)))
        commit = live.commit = Commit(live, draft, append, cause, self.committer.latch())
        self.committer.submit(commit)
        try:
            await commit.done.wait()
        except anyio.get_cancelled_exc_class():
            await linger(commit.done, _COMMIT_GRACE)
            raise
        if commit.error is not None:
            raise commit.error
        return commit.stored

    def _append(self, base: Root, draft: AppState, records: list[Any]) -> Append:
        root = draft._root
        created_at = 0.0 if base.seq else draft._events[0].at.timestamp()
        metadata, labels = (
            (None, ()) if root.metadata is base.metadata else stored_metadata(root.metadata)
        )
        return Append(
            root.session_id,
            root.log_id,
            base.seq,
            records,
            self._writer,
            next(self._commit_ids),
            created_at,
            metadata,
            labels,
        )

    def _finish(self, commit: Commit) -> None:
        live, root = commit.live, commit.draft._root
        try:
            if commit.stored:
                self._publish(live, commit.draft, commit.cause)
                if root.seq >> 7 != commit.append.expected >> 7:
                    self._checkpointer.consider(live, root)
        finally:
            live.commit = None
            commit.done.set()
            if commit.abandoned:
                self.unlock(live)
                if commit.error is not None:
                    logger.error(
                        "a cancelled write to %r failed: %s", live.session_id, commit.error
                    )

    def _publish(self, live: Live, draft: AppState, cause: Cause | None) -> None:
        events = draft._events
        known, root = live.root, draft._root
        # A reader may have caught up past this commit before its acknowledgement came.
        if known is None or known.seq < root.seq or known.log_id != root.log_id:
            live.root = root
        self.appends += 1
        self.events += len(events)
        tail = self.tails.all.get(live.session_id)
        if tail is not None and not tail.push(events, ours=True):
            self.tails.moved(live.session_id)
        self._cause, self._origin = cause, None
        for event in events:
            self.subscribers.dispatch(event, self.bus)
            if draft._subscribers is not None:
                draft._subscribers.dispatch(event, None)

    def origin(self) -> tuple[Cascade, int]:
        """Return the cascade and the depth of those who handle the events being published."""
        if self._origin is None:
            if self._cause is None:
                self._origin = Cascade(self.outstanding.generation), 1
            else:
                self._origin = self._cause.cascade, self._cause.depth + 1
        return self._origin

    async def current(self, session_id: str) -> Root:
        self.check()
        live = self.lives.hold(session_id)
        try:
            return await self.log.current(live)
        finally:
            self.lives.drop(live)

    async def until(self, live: Live, test: Callable[[Root], object]) -> Root:
        """Wait until the state of a held session passes the test, whoever changes it."""
        with self.tails.hold(live.session_id) as tail:
            while True:
                changed, root = tail.changed.next(), live.root
                if root is None or not tail.has_nothing_after(Head(root.log_id, root.seq)):
                    root = await patiently(self.log.current, live)
                if test(root):
                    return root
                await changed.wait()

    async def delete(self, session_id: str) -> bool:
        live = self.lives.hold(session_id)
        await self.wait_for_lock(live)
        try:
            existed = await self.store.delete(session_id)
            self.forget(session_id)
            return existed
        finally:
            self.unlock(live)

    def forget(self, session_id: str) -> None:
        self.lives.forget(session_id)
        if tail := self.tails.all.get(session_id):
            tail.move(ABSENT)
