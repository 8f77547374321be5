"""The two ways to store a write's events: straight into memory, or by group commit."""

import copy
import itertools
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import anyio

from statebus._engine.runtime.retry import PATIENCE, backoff
from statebus._engine.runtime.tasks import Tasks, for_each
from statebus._engine.storage.labels import stored_metadata
from statebus._engine.write.status import status_after
from statebus._engine.write.write import Restored, Write
from statebus._model.records import encode
from statebus._state.buckets import NO_INBOX
from statebus._state.runs import need_of
from statebus.errors import CommitUnknownError, StateBusError, StoreError, StoreUnavailableError
from statebus.stores import Append, MemoryStore, Rewrite, Store
from statebus.stores._latch import Latch

MAX_APPENDS = 1000
MAX_BYTES = 16 * 2**20
#: A write of more events than this lets other tasks run while it is encoded and published.
MANY_EVENTS = 200
#: An append of this many bytes is kept apart from small ones, if the store can take both at once.
_LARGE = 2**18


def _random_id() -> int:
    return int.from_bytes(os.urandom(6)) >> 2


class Committer(ABC):
    """Stores writes. It gives each its outcome, and then passes it to ``settle``."""

    def __init__(self, settle: Callable[[Write], None]) -> None:
        self._settle = settle
        self._writer = _random_id()
        # A position names its record by commit id, so no two writers may count from the same start.
        self._commit_ids = itertools.count(_random_id())
        self.commits = self.largest = 0

    @property
    def queued(self) -> int:
        return 0

    async def prepare(self, write: Write) -> None:  # noqa: B027
        """Do the slow part of `submit` for a write of `MANY_EVENTS`, while other tasks run."""

    @abstractmethod
    def submit(self, write: Write) -> None:
        """Settle a write now, or mark it as pending. If this raises, nothing was stored."""

    @abstractmethod
    def submit_rewrite(self, write: Write, rewrite: Rewrite) -> None:
        """Do as `submit`, for a write that also replaces earlier records."""

    def _append_of(self, write: Write, records: Sequence[Any]) -> Append:
        base, root = write.base, write.state._root
        created_at = 0.0 if base.seq else write.state._events[0].at.timestamp()
        listed: tuple[bytes | None, Sequence[str]] = (None, ())
        if root.metadata is not base.metadata or not root.inbox is base.inbox is NO_INBOX:
            listed = _listed(write)
        place = (root.session_id, root.log_id, base.seq)
        stamp = (self._writer, next(self._commit_ids), created_at)
        append = tuple.__new__(Append, (*place, records, *stamp, *listed))  # Append(), but quicker.
        append.commit_before, append.status = write.commit_before, status_after(write)
        return append


class MemoryCommitter(Committer):
    """Memory cannot fail or wait, so each write is settled at once, with its events unencoded."""

    def __init__(self, store: MemoryStore, settle: Callable[[Write], None]) -> None:
        super().__init__(settle)
        self._store = store

    def submit(self, write: Write) -> None:
        base, root, events = write.base, write.state._root, write.state._events
        if base.seq and root.metadata is base.metadata and root.inbox is base.inbox is NO_INBOX:
            commit, before = next(self._commit_ids), write.commit_before
            log = self._store._extend(
                root.session_id, root.log_id, base.seq, before, events, commit
            )
            if log is not None:
                write.commit = commit
                if root.turns is not base.turns or root.tools is not base.tools:
                    log.status = status_after(write)
        elif self._store._append(append := self._append_of(write, events)):
            write.commit = append.commit_id
        self._settle(write)

    def submit_rewrite(self, write: Write, rewrite: Rewrite) -> None:
        if self._store._rewrite(append := self._append_of(write, write.state._events), rewrite):
            write.commit = append.commit_id
        self._settle(write)


class _Lane:
    """A queue of writes. ``work`` wakes the task that stores them, if that is running."""

    def __init__(self, most: int = MAX_APPENDS) -> None:
        self._most = most
        self.queue: deque[Write] = deque()
        self.work: Latch | None = None

    def take(self) -> list[Write]:
        batch: list[Write] = []
        size = 0
        while self.queue and len(batch) < self._most and size < MAX_BYTES:
            batch.append(self.queue.popleft())
            size += batch[-1].size
        return batch


class GroupCommitter(Committer):
    """One task stores all the writes that have gathered, so no caller can cut a commit short.

    A write that meets an outage or a busy session steps aside, and joins the queue again after a
    pause. Repeating it is safe, because the store knows an append by its writer and commit id.
    """

    def __init__(self, store: Store, settle: Callable[[Write], None], tasks: Tasks) -> None:
        super().__init__(settle)
        self._store = store
        self._tasks = tasks
        self._small = _Lane()
        self._large = _Lane() if store.parallel_appends else self._small
        self._rewrites = _Lane(1)

    @property
    def queued(self) -> int:
        return sum(len(lane.queue) for lane in {self._small, self._large, self._rewrites})

    async def prepare(self, write: Write) -> None:
        records: list[bytes] = []
        await for_each(write.state._events, lambda event: records.append(encode(event)))
        write.records = records

    def submit_rewrite(self, write: Write, rewrite: Rewrite) -> None:
        self.submit(write, rewrite)

    def submit(self, write: Write, rewrite: Rewrite | None = None) -> None:
        prepared = len(write.state._events) > MANY_EVENTS
        records = write.records if prepared else list(map(encode, write.state._events))
        write.append, write.size = self._append_of(write, records), sum(map(len, records))
        if write.reserve:
            write.append.reserve = write.reserve
        write.records, write.failures, write.unknown, write.rewrite = (), 0, None, rewrite
        write.deadline = write.deadline or time.monotonic() + PATIENCE
        # Plain handlers run in their writer's context, as they do on memory.
        write.context, write.stage = copy_context(), "pending"
        self._enqueue(write)

    def _enqueue(self, write: Write) -> None:
        if self._tasks.stopped:
            self._fail(write, StoreError("the bus closed before the commit"))
            return
        lane = self._large if write.size >= _LARGE else self._small
        if write.rewrite is not None:
            lane = self._rewrites
        lane.queue.append(write)
        if lane.work is None:
            lane.work = self._tasks.latch()
            self._tasks.start(self._run, lane)
        lane.work.set()

    async def _run(self, lane: _Lane) -> None:
        try:
            while True:
                while not lane.queue:
                    lane.work = self._tasks.latch()
                    await lane.work.wait()
                await self._store_batch(lane)
                if lane.queue:
                    # The writers that were just woken may write again, and share the next sync.
                    await anyio.lowlevel.checkpoint()
        finally:
            # A program that exits cancels every task, this one too, before it closes the bus.
            waiting, lane.queue, lane.work = lane.queue, deque(), None
            for write in waiting:
                self._enqueue(write)

    async def _store_batch(self, lane: _Lane) -> None:
        batch = lane.take()
        try:
            outcomes: Sequence[bool | None]
            if (rewrite := batch[0].rewrite) is not None:
                outcomes = [await self._store.rewrite(batch[0].append, rewrite)]
            else:
                outcomes = await self._store.append([write.append for write in batch])
            if len(outcomes) != len(batch):
                raise ValueError(f"append() gave {len(outcomes)} results for {len(batch)} appends")
        except (StoreUnavailableError, CommitUnknownError) as error:
            self._repeat(batch, error)
            self._fail_overdue(lane, error)
        except Exception as error:
            for write in batch:
                self._fail(write, error if isinstance(error, StateBusError) else _wrapped(error))
        except BaseException:
            for write in batch:
                write.unknown = CommitUnknownError("the bus closed during the commit")
            lane.queue.extend(batch)
            raise
        else:
            self.commits += 1
            self.largest = max(self.largest, len(batch))
            for write, stored in zip(batch, outcomes, strict=True):
                if stored is None:
                    self._repeat([write], _busy(write))
                    continue
                if stored:
                    write.commit = write.append.commit_id
                write.context.run(self._settle, write)

    def _repeat(self, writes: list[Write], error: StoreError) -> None:
        again, now = [], time.monotonic()
        for write in writes:
            write.failures += 1
            # However late it is, one repeat may turn an unknown outcome into a known one.
            is_doubt = isinstance(error, CommitUnknownError) and write.unknown is None
            if isinstance(error, CommitUnknownError):
                write.unknown = error
            if now < write.deadline or is_doubt:
                again.append(write)
            else:
                self._fail(write, error)
        if again:
            pause = min(backoff(write.failures, write.deadline) for write in again)
            self._tasks.later(pause, self._enqueue_all, again)

    def _enqueue_all(self, writes: list[Write]) -> None:
        for write in writes:
            self._enqueue(write)

    def _fail_overdue(self, lane: _Lane, error: StoreError) -> None:
        """Writes that spent their patience behind a failing commit need not wait for their own."""
        waiting, lane.queue, now = lane.queue, deque(), time.monotonic()
        for write in waiting:
            if now < write.deadline or write.unknown is not None:
                lane.queue.append(write)
            else:
                self._fail(write, not_tried(error))

    def _fail(self, write: Write, error: StateBusError) -> None:
        # Each writer raises a copy, so that their tracebacks do not pile up on one object.
        write.error = copy.copy(write.unknown or error)
        write.error.__cause__ = error.__cause__ if write.unknown in (None, error) else error
        self._settle(write)


def _listed(write: Write) -> tuple[bytes | None, Sequence[str]]:
    """Return the session's metadata and labels, unless the store has them already."""
    base, root, events = write.base, write.state._root, write.state._events
    need = need_of(root)
    if type(events) is Restored:
        return stored_metadata(root.metadata, None if events.is_partial else need)
    if root.metadata is base.metadata and need == need_of(base):
        return None, ()
    return stored_metadata(root.metadata, need)


def not_tried(earlier: Exception) -> StoreUnavailableError:
    """Return the error for a write that was still waiting when the one before it gave up."""
    return StoreUnavailableError(f"nothing was stored, because the write ahead failed: {earlier}")


def _busy(write: Write) -> StoreUnavailableError:
    return StoreUnavailableError(
        f"session {write.session.id!r} stayed locked in the store for {PATIENCE:g} seconds, and "
        "nothing was stored; end the database transaction that holds it, and try again"
    )


def _wrapped(error: Exception) -> StoreError:
    failure = StoreError(f"the store failed: {error!r}")
    failure.__cause__ = error
    return failure
