"""The steps of every write: begin, change, commit, publish, end.

Once a committer has a write, the commit and the publishing finish there. If the writer has gone by
then, so does the unlocking.
"""

import time
from collections.abc import Callable, Collection, Sequence
from types import CoroutineType
from typing import Any, TypeVar

import anyio
import attrs

from statebus._cursors import CopiedLogId, new_log_id
from statebus._engine.delivery.causes import CAUSE
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.runtime.lifetime import Lifetime
from statebus._engine.runtime.retry import PATIENCE, retry_briefly, retry_while_unavailable
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Tasks, for_each, linger
from statebus._engine.storage.cache import CachedSession, SessionCache
from statebus._engine.storage.checkpoints import Checkpointer
from statebus._engine.storage.reader import LogReader
from statebus._engine.write import locks
from statebus._engine.write.committers import (
    MANY_EVENTS,
    Committer,
    GroupCommitter,
    MemoryCommitter,
    not_tried,
)
from statebus._engine.write.write import Restored, Write
from statebus._model.values import new_id
from statebus._state.buckets import Root
from statebus._state.policy import Policy
from statebus._state.state import AppState, refuse_async_change, working_copy
from statebus._state.subscribers import logger
from statebus.errors import (
    CommitUnknownError,
    ConflictError,
    InvalidValueError,
    StateBusError,
    StoreUnavailableError,
)
from statebus.events import Event
from statebus.stores import MemoryStore, Rewrite

T = TypeVar("T")
Then = Callable[[bool, Exception | None], None]

#: How long a cancelled writer waits for its commit, so that what it reads next is settled.
_COMMIT_GRACE = 0.5
_WRITES_BETWEEN_YIELDS = 64
#: The least and the most seconds for which a writer that keeps losing races reserves a session.
_RESERVE = (0.1, 2.0)


class Pipeline:
    """Takes changes into the store. ``appends`` and ``events`` count what it has stored."""

    def __init__(
        self,
        reader: LogReader,
        cache: SessionCache,
        publisher: Publisher,
        tasks: Tasks,
        lifetime: Lifetime,
        policy: Policy,
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._publisher = publisher
        self._heads = publisher.heads
        self._tasks = tasks
        self._lifetime = lifetime
        self._policy = policy
        self._checkpointer = None if cache.is_memory else Checkpointer(reader, tasks)
        self.committer: Committer
        if cache.is_memory and isinstance(reader.store, MemoryStore):
            self.committer = MemoryCommitter(reader.store, self._settle)
        else:
            self.committer = GroupCommitter(reader.store, self._settle, tasks)
        self.appends = self.events = 0
        self._awaited = 0
        self._pauses: list[anyio.Event] = []
        self._settled = Notifier()
        self._until_yield = _WRITES_BETWEEN_YIELDS

    def opened(self) -> None:
        """Note what the store has turned out to be."""
        self._policy = attrs.evolve(self._policy, format_1=self._reader.store._format == 1)

    def need_format_2(self, feature: str) -> None:
        self._policy.need_format_2(feature)

    async def write(self, session_id: str, change: Callable[..., T], args: Sequence[Any] = ()) -> T:
        """Run ``change(state, *args)`` and commit its events, again after a conflict.

        The first try is on the cached state. What that gives without a commit, a result or an
        error, stands only once the store has confirmed that the state was the latest.
        """
        write = self._new_write(session_id)
        if write.stage == "waiting":
            await self._lock(write)
        try:
            base, confirmed, stuck = write.session.root, False, 0
            if base is None:
                base, confirmed = await self.latest(write), True
            while True:
                state = self.start_change(write, base)
                try:
                    result = change(state, args[0]) if len(args) == 1 else change(state, *args)
                except Exception:
                    if confirmed or (newer := await self.latest(write)) is base:
                        raise
                    base, confirmed = newer, True
                    continue
                finally:
                    state._stage = "closed"
                if type(result) is CoroutineType:
                    refuse_async_change(result)
                if 0 < len(state._events) <= MANY_EVENTS and not state._files:
                    self.committer.submit(write)  # As `commit` does, with no await for memory.
                    is_over = write.stage == "open" and write.commit is not None
                    if is_over or await self._outcome(write):
                        return result
                elif not state._events:
                    if confirmed or (newer := await self.latest(write)) is base:
                        return result
                    base, confirmed = newer, True
                    continue
                elif await self.commit(write):
                    return result
                base, confirmed = await self._after_conflict(write), True
                if base is write.base and (stuck := stuck + 1) > 9:
                    raise conflict(session_id)
        finally:
            self.end(write)

    def write_behind(
        self, session: CachedSession, change: Callable[[AppState], object], then: Then
    ) -> None:
        """Try a small write once, with no task to wait for it, and call ``then(stored, error)``.

        With neither, something stood in its way and nothing was done: use `write`.
        """
        if session.lock.held or self._pauses or session.root is None:
            then(False, None)
            return
        try:
            write = self._new_write(session.id)
        except StateBusError as error:
            then(False, error)
            return
        write.stage, session.lock.held = "open", True
        outcome = _Outcome(self, write, then)
        try:
            state = self.start_change(write, session.root)
            change(state)
            state._stage = "closed"
            if 0 < len(state._events) <= MANY_EVENTS and not state._files:
                self.committer.submit(write)
        except Exception:
            pass  # It counts only once the state is known to be the latest, which `write` sees to.
        finally:
            if write.stage == "pending":
                write.done = outcome
                self._awaited += 1
            else:
                outcome.set()

    async def begin(self, session_id: str) -> Write:
        """Take the session's lock. The caller must `end` the write."""
        write = self._new_write(session_id)
        if write.stage == "waiting":
            await self._lock(write)
        return write

    async def latest(self, write: Write) -> Root:
        """Read the session's state from the store, waiting out a short outage."""
        deadline = write.deadline or time.monotonic() + PATIENCE
        try:
            root = await retry_while_unavailable(
                self._reader.current, write.session, deadline=deadline
            )
        except StoreUnavailableError as error:
            write.error = error
            raise
        self._lifetime.check()
        return root

    def start_change(self, write: Write, base: Root) -> AppState:
        """Return the working copy whose events `commit` will store."""
        session, write.base = write.session, base
        # No commit has the id 0, so a base that the cache has moved on from meets a conflict.
        write.commit_before = session.commit if session.root is base else 0
        state = write.state = working_copy(base, self._policy)
        if not base.seq:
            state._root.log_id, write.commit_before = new_log_id(new_id()), None
        return state

    async def commit(self, write: Write, rewrite: Rewrite | None = None) -> bool:
        """Store and publish the working copy's events. Returns False on a conflict."""
        if missing := await self.link(write.session.id, write.state._files):
            raise InvalidValueError(
                f"there is no attachment {min(missing)!r}: it was erased, or went unused for too "
                "long; attach the file again"
            )
        if len(write.state._events) > MANY_EVENTS:
            await self.committer.prepare(write)
        self._lifetime.check()
        if rewrite is None:
            self.committer.submit(write)
        else:
            self.committer.submit_rewrite(write, rewrite)
        return await self._outcome(write)

    async def link(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        """Keep files for as long as the session refers to them. Returns those that are gone."""
        if not (wanted := set(file_ids)):
            return wanted
        return wanted - await retry_briefly(self._reader.store.link_files, session_id, wanted)

    async def rewrite(self, root: Root, change: Callable[[AppState], object], new: Rewrite) -> bool:
        """Replace records, after which the state is ``root``, and add the events of ``change``.

        Returns False if the log does not end where that state does.
        """
        write = await self.begin(root.session_id)
        try:
            base = await self.latest(write)
            if (base.log_id, base.seq) != (root.log_id, root.seq):
                return False
            state = self.start_change(write, base)
            state._root = root.copy()
            change(state)
            state._stage = "closed"
            return await self.commit(write, new)
        finally:
            self._reader.rewrites += 1
            self.end(write)

    def end(self, write: Write) -> None:
        """Release the session's lock, or have that done once the commit is over."""
        if write.stage == "pending":
            write.stage = "abandoned"
        else:
            lock = write.session.lock
            lock.failure = write.error
            lock.leave()
            self._cache.drop(write.session)

    async def idle(self) -> None:
        """Wait until no commit is under way."""
        while self._awaited:
            await self._settled.next().wait()

    def pause_writes(self) -> Callable[[], None]:
        """Make new writes wait until the function that this returns is called."""
        resumed = anyio.Event()
        self._pauses.append(resumed)
        self._until_yield = 0

        def resume() -> None:
            self._pauses.remove(resumed)
            resumed.set()

        return resume

    def _new_write(self, session_id: str) -> Write:
        """Hold the session, and lock it too if there is no need to wait."""
        write = object.__new__(Write)
        self._lifetime.check()
        if (cause := CAUSE.get()) is not None:
            cause.count()
        write.cause = cause
        session = write.session = self._cache.hold(session_id)
        self._until_yield -= 1
        write.done = write.commit = write.error = None
        write.deadline = write.reserve = 0.0
        if session.lock.held or self._until_yield <= 0:
            write.stage = "waiting"
        else:
            write.stage, session.lock.held = "open", True
        return write

    async def _lock(self, write: Write) -> None:
        session, deadline = write.session, time.monotonic() + PATIENCE
        try:
            while self._pauses:
                await self._pauses[0].wait()
            if self._until_yield <= 0:
                # Writes to memory never wait, and a loop of them must not starve other tasks.
                self._until_yield = _WRITES_BETWEEN_YIELDS
                await anyio.lowlevel.checkpoint()
            waits = session.lock.held
            await locks.acquire(session)
        except BaseException:
            self._cache.drop(session)
            raise
        write.stage, failure = "open", session.lock.failure
        try:
            self._lifetime.check()
            if waits and isinstance(failure, StoreUnavailableError | CommitUnknownError):
                # Time spent behind a write that met an outage counts, so that waits do not add up.
                write.deadline = deadline
                if time.monotonic() >= deadline:
                    write.error = failure
                    raise not_tried(failure)
        except BaseException:
            self.end(write)
            raise

    async def _after_conflict(self, write: Write) -> Root:
        """Read what came first, and have the next try reserve the session if it loses too.

        A distant worker would otherwise lose every race to a streaming reply. The reservation must
        last for a read, the change and an append, with a margin.
        """
        now = time.monotonic()
        last_try, write.lost_at = now - write.lost_at if write.reserve else 0.0, now
        root = await self.latest(write)
        needed = max(2 * last_try, 6 * (time.monotonic() - now))
        write.reserve = min(max(needed, _RESERVE[0]), _RESERVE[1])
        return root

    async def _outcome(self, write: Write) -> bool:
        if write.stage == "pending":
            self._awaited += 1
            done = write.done = self._tasks.latch()
            try:
                await done.wait()
            except anyio.get_cancelled_exc_class():
                await linger(done, _COMMIT_GRACE)
                raise
        if write.error is not None:
            raise write.error
        return write.commit is not None

    def _settle(self, write: Write) -> None:
        if write.commit is None:
            self._finish(write)
            return
        session, root, events = write.session, write.state._root, write.state._events
        known = session.root
        # A reader may have caught up past this commit before its acknowledgement came.
        if known is None or known.seq < root.seq or known.log_id != root.log_id:
            session.root, session.commit = root, write.commit
        self.appends += 1
        self.events += len(events)
        if self._heads.tails:
            self._heads.push(events, write.commit_before, write.commit)
        if self._checkpointer and root.seq >> 7 != write.base.seq >> 7:
            self._checkpointer.consider(session, root)
        if (len(events) > MANY_EVENTS or type(events) is Restored) and not self._tasks.stopped:
            write.stage = "pending" if write.stage == "open" else write.stage
            self._tasks.start(self._publish_slowly, write, inherit=True)
            return
        try:
            self._publisher.publish(events, write)
        finally:
            if write.stage != "open":
                self._finish(write)

    async def _publish_slowly(self, write: Write) -> None:
        def publish(event: Event) -> None:
            if type(write.state._events) is Restored:
                event = event.replace(log_id=CopiedLogId(event.log_id))
            self._publisher.publish([event], write)

        try:
            await for_each(write.state._events, publish)
        finally:
            self._finish(write)

    def _finish(self, write: Write) -> None:
        stage, write.stage = write.stage, "open"
        if write.done is None:
            return
        write.done.set()
        write.done, write.deadline = None, 0.0
        self._awaited -= 1
        if not self._awaited:
            self._settled.notify()
        if stage == "abandoned":
            self.end(write)
            if write.error is not None:
                logger.error("a cancelled write to %r failed: %s", write.session.id, write.error)


class _Outcome:
    """Stands in for the task that would have waited for a write."""

    __slots__ = ("_pipeline", "_then", "_write")

    def __init__(self, pipeline: Pipeline, write: Write, then: Then) -> None:
        self._pipeline = pipeline
        self._write = write
        self._then = then

    def set(self) -> None:
        write = self._write
        self._pipeline.end(write)
        self._then(write.commit is not None, write.error)


def conflict(session_id: str) -> ConflictError:
    return ConflictError(
        f"another writer changed session {session_id!r} first, and nothing was stored; "
        "try again, or use session.update(), which does so by itself"
    )
