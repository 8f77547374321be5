"""A bus's durable subscribers, and the waits that others do for them."""

import time
from collections.abc import Callable

import anyio

from statebus._engine.delivery.causes import CAUSE
from statebus._engine.delivery.moves import MoveWatcher
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.durable.answers import Answers
from statebus._engine.durable.shares import share_of
from statebus._engine.durable.spec import Spec
from statebus._engine.durable.worker import SubscriberWorker
from statebus._engine.options import Options
from statebus._engine.runtime.retry import retry_briefly, retry_while_unavailable
from statebus._engine.runtime.tasks import Job, Tasks, wait_for_jobs
from statebus._engine.storage.bindings import binding_of
from statebus._engine.storage.reader import LogReader
from statebus._engine.write.pipeline import Pipeline
from statebus._state.subscribers import Subscription, logger
from statebus.errors import InvalidValueError, MisuseError, StateBusError, StoreError
from statebus.events import ContentErased, Event, SessionRemoved

#: A name whose last worker left this many leases ago is no longer waited for.
_LEASES_UNTIL_ABANDONED = 4
#: A drain follows handlers' writes, and the writes that those cause, this far.
_MOST_ROUNDS = 100


class Registry:
    """Starts a `SubscriberWorker` for each durable subscription once the bus is open."""

    def __init__(
        self,
        reader: LogReader,
        publisher: Publisher,
        moves: MoveWatcher,
        pipeline: Pipeline,
        tasks: Tasks,
        options: Options,
    ) -> None:
        self._store = reader.store
        self._parts = reader, publisher, moves, tasks, options.lease
        self._publisher = publisher
        self._moves = moves
        self._pipeline = pipeline
        self._tasks = tasks
        self._options = options
        self._early: dict[str, Spec] | None = {}
        self._adding: set[Job] = set()
        self._failures: list[StateBusError] | None = []
        self.workers: dict[str, SubscriberWorker] = {}
        self._is_stopped = False
        self._running: dict[SubscriberWorker, Job] = {}

    def add(self, spec: Spec) -> Subscription:
        spec.check()
        if self._is_stopped:
            raise MisuseError("the bus is closing, and its durable subscribers have stopped")
        if spec.name in self.workers or spec.name in (self._early or ()):
            raise InvalidValueError(f"this bus has a durable subscriber {spec.name!r} already")
        if self._early is None:
            self._start(spec)
        else:
            self._early[spec.name] = spec

        def close() -> None:
            if self._early is not None:
                del self._early[spec.name]
            elif (worker := self.workers.get(spec.name)) and worker.spec is spec:
                self.workers.pop(spec.name).stop()

        return Subscription(close)

    def open(self) -> None:
        early, self._early = self._early or {}, None
        for spec in early.values():
            self._start(spec)

    async def opened(self) -> None:
        """Raise if a name could not be added while the bus opened. Later failures are reported."""
        await self.names_added()
        failures, self._failures = self._failures, None
        if failures:
            raise failures[0]

    def revised(self, name: str) -> None:
        """Tell this bus's worker at once that its places were changed. Others find out in time."""
        if worker := self.workers.get(name):
            worker.rescan()

    async def drain(self) -> None:
        """Wait for every subscriber, durable or not, and for what their handlers write."""
        outstanding, subscribers = self._publisher.outstanding, self._publisher.subscribers
        await outstanding.wait()
        if not self.workers:
            return
        answers = Answers(subscribers)
        with subscribers.add(answers.note, (Event, ContentErased, SessionRemoved)):
            for _ in range(_MOST_ROUNDS):
                await self.names_added()
                await retry_while_unavailable(self._moves.look)
                for worker in list(self.workers.values()):
                    await worker.drain()
                await outstanding.wait()
                if not answers.next_round():
                    return

    async def let_finish(self, session_id: str) -> None:
        """Give every process's subscribers a bounded time to hear a session that is to go."""
        if not self._store.keeps_subscribers:
            return
        await self.names_added()
        deadline = time.monotonic() + self._options.catch_up_timeout
        rosters = await retry_briefly(self._store.subscribers)
        abandoned = _LEASES_UNTIL_ABANDONED * self._options.lease
        names = {name for name, roster in rosters.items() if roster.idle < abandoned}
        names.discard(self._blocked_by_caller(session_id))
        for name in sorted(names):
            with anyio.move_on_after(deadline - time.monotonic()) as wait:
                await self._caught_up(name, session_id)
            if wait.cancelled_caught:
                logger.warning("deleting %r before subscriber %r has caught up", session_id, name)
                return

    def _blocked_by_caller(self, session_id: str) -> str:
        """Return the name that cannot hear the session until the calling handler returns."""
        cause = CAUSE.get()
        for name, worker in self.workers.items():
            if cause is not None and cause.active and worker.spec.handler is cause.handler:
                is_ours = worker.spec.concurrency == 1 and worker.queue.shares.has(
                    share_of(session_id)
                )
                return name if is_ours or binding_of(self._parts[0], session_id) else ""
        return ""

    def stop(self) -> None:
        """Begin no more calls of handlers. The rest stays in the store for their next workers."""
        self._is_stopped = True
        for worker in self.workers.values():
            worker.stop()

    async def stopped(self) -> None:
        """Wait until the handlers have returned, and their places and shares are in the store."""
        await self.names_added()
        await wait_for_jobs(self._running.values())

    def abort(self) -> None:
        for worker in self._running:
            worker.abort()

    async def _caught_up(self, name: str, session_id: str) -> None:
        target, pause = None, 0.002
        while True:
            if worker := self.workers.get(name):
                worker.queue.hint(session_id, 0)
                worker.queue.hurry()
            try:
                if self._is_stopped and not await self._runs_elsewhere(name):
                    return  # A closing bus has no time to wait for a worker to start.
                rows = await self._store.progress(name, [session_id])
            except StoreError:
                await anyio.sleep(0.1)
                continue
            row = next((row for row in rows if not row.removal), None)
            target = target or (row and row.head)
            if row is None or row.seq >= (target or 0) or any(row.parked for row in rows):
                return
            await anyio.sleep(pause := min(pause * 1.5, 0.05))

    async def _runs_elsewhere(self, name: str) -> bool:
        ours = {worker.queue.shares.worker_id for worker in self._running}
        roster = (await self._store.subscribers()).get(name)
        return roster is not None and not ours.issuperset(roster.workers)

    def _start(self, spec: Spec) -> None:
        if not self._store.keeps_subscribers:
            raise self._store._lacks("add_subscriber")
        worker = self.workers[spec.name] = SubscriberWorker(spec, *self._parts)
        # With start="now", a write that overtook the name would count as the past.
        resume = self._pipeline.pause_writes()
        self._adding.add(self._tasks.start(self._add_name, worker, resume))

    async def _add_name(self, worker: SubscriberWorker, resume: Callable[[], None]) -> None:
        spec = worker.spec
        try:
            await retry_briefly(self._store.add_subscriber, spec.name, spec.start == "now")
            self._running[worker] = self._tasks.start(self._run, worker)
        except StateBusError as error:
            self._ended(worker)
            if self._failures is not None:
                self._failures.append(error)
            else:
                self._publisher.report(error, None, spec.handler)
        finally:
            resume()

    async def names_added(self) -> None:
        """Wait until the store has the name of every subscription so far."""
        while self._adding:
            job = next(iter(self._adding))
            await job.done.wait()
            self._adding.discard(job)

    async def _run(self, worker: SubscriberWorker) -> None:
        try:
            await worker.run()
        finally:
            self._ended(worker)

    def _ended(self, worker: SubscriberWorker) -> None:
        worker.stop()
        self._running.pop(worker, None)
        if self.workers.get(worker.spec.name) is worker:
            del self.workers[worker.spec.name]
