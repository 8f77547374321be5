"""Group commit. One task stores the appends that have gathered, so no caller can cut one short."""

import copy
from collections import deque
from collections.abc import Callable

import anyio

from statebus._engine.causes import Cause
from statebus._engine.live import Live
from statebus._engine.tasks import Bell
from statebus._state.state import AppState
from statebus.errors import CommitUnknownError, StateBusError, StoreError, StoreUnavailableError
from statebus.stores import Append, Store
from statebus.stores._latch import Latch, latch_maker

MAX_APPENDS = 1000
MAX_BYTES = 16 * 2**20
#: Seconds for which a commit is repeated while the store is out of reach.
PATIENCE = 5.0


class Commit:
    """One session's append on its way to the store. ``abandoned`` says that its writer has left."""

    __slots__ = ("abandoned", "append", "cause", "done", "draft", "error", "live", "stored")

    def __init__(
        self, live: Live, draft: AppState, append: Append, cause: Cause | None, done: Latch
    ) -> None:
        self.live = live
        self.draft = draft
        self.append = append
        self.cause = cause
        self.done = done
        self.abandoned = self.stored = False
        self.error: StateBusError | None = None


class Committer:
    def __init__(self, store: Store, finish: Callable[[Commit], None]) -> None:
        self._store = store
        self._finish = finish
        self.latch = latch_maker()
        self._work = self.latch()
        self._rest = Bell()
        self._batch: list[Commit] = []
        self.queue: deque[Commit] = deque()
        self.commits = self.largest = 0

    def submit(self, commit: Commit) -> None:
        self.queue.append(commit)
        self._work.set()

    async def idle(self) -> None:
        while self.queue or self._batch:
            await self._rest.next().wait()

    async def run(self) -> None:
        try:
            while True:
                while not self.queue:
                    self._rest.ring()
                    self._work = self.latch()
                    await self._work.wait()
                self._take()
                await self._store_batch()
                self._finish_batch()
                if self.queue:
                    # The writers that were just woken may write again, and share the next sync.
                    await anyio.lowlevel.checkpoint()
        finally:
            self._fail(CommitUnknownError("the bus closed during the commit"))
            self._finish_batch()
            self._batch += self.queue
            self._fail(StoreError("the bus closed before the commit"))
            self._finish_batch()

    def _take(self) -> None:
        size = 0
        while self.queue and len(self._batch) < MAX_APPENDS and size < MAX_BYTES:
            commit = self.queue.popleft()
            self._batch.append(commit)
            for record in commit.append.records:
                size += len(record)

    async def _store_batch(self) -> None:
        try:
            outcomes = await self._append([commit.append for commit in self._batch])
            for commit, stored in zip(self._batch, outcomes, strict=True):
                commit.stored = stored
        except StateBusError as error:
            self._fail(error)
        except Exception as error:
            failure = StoreError(f"the store failed: {error!r}")
            failure.__cause__ = error
            self._fail(failure)
        else:
            self.commits += 1
            self.largest = max(self.largest, len(outcomes))

    async def _append(self, appends: list[Append]) -> list[bool]:
        """Repeating is safe, because the store knows an append by its writer and commit id."""
        unknown: CommitUnknownError | None = None
        deadline, delay = None, 0.01
        while True:
            try:
                return await self._store.append(appends)
            except Exception as error:
                unknown = error if isinstance(error, CommitUnknownError) else unknown
                deadline = deadline or anyio.current_time() + PATIENCE
                passing = isinstance(error, CommitUnknownError | StoreUnavailableError)
                if not passing or anyio.current_time() + delay > deadline:
                    if unknown is None or unknown is error:
                        raise
                    raise unknown from error
            await anyio.sleep(delay)
            delay = min(delay * 2, 0.5)

    def _fail(self, error: StateBusError) -> None:
        for commit in self._batch:
            # Each writer raises a copy, so that their tracebacks do not pile up on one object.
            commit.error = copy.copy(error)
            commit.error.__cause__ = error.__cause__

    def _finish_batch(self) -> None:
        batch, self._batch = self._batch, []
        for commit in batch:
            self._finish(commit)
