"""One process's worker for one name: its life, and the scans that feed its queue."""

import time
from contextlib import suppress

import anyio

from statebus._engine.delivery.moves import MoveWatcher
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.durable.backlog import lag_of, visit_backlog, visit_removals
from statebus._engine.durable.queue import WorkQueue
from statebus._engine.durable.shares import share_of
from statebus._engine.durable.spec import Spec
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Tasks
from statebus._engine.storage.reader import LogReader
from statebus._state.subscribers import logger
from statebus.errors import NotFoundError, StoreError
from statebus.stores import Progress

#: A scan waits while this many sessions are due.
_MOST_DUE = 4096
#: Every session is compared at most once in this many seconds, for a 200th of the time at most.
_SCAN_EVERY = 60.0
_LOOK_EVERY = 1.0


class SubscriberWorker:
    """Runs from `run` until `stop`. Its name is in the store already."""

    def __init__(
        self,
        spec: Spec,
        reader: LogReader,
        publisher: Publisher,
        moves: MoveWatcher,
        tasks: Tasks,
        lease: float,
    ) -> None:
        self.spec = spec
        self.queue = WorkQueue(spec, reader, publisher, tasks, lease)
        self._store = reader.store
        self._moves = moves
        self._lease = lease
        self._tasks = tasks
        self._report = publisher.report
        self._attended = self._scanning = self._scan_all = self._scan_removals = False
        self._scan_wanted = Notifier()
        #: The lag in the sessions that a scan has counted, but has had no room for yet.
        self._beyond: int | None = None

    @property
    def lag(self) -> int:
        return self.queue.lag + max(self._beyond or 0, 0)

    def stop(self) -> None:
        """Begin no more calls of the handler. `run` returns once the present ones have."""
        self.queue.stop()

    def abort(self) -> None:
        """Cancel the calls of the handler. Their events will be delivered again."""
        for lane in self.queue.lanes:
            lane.scope.cancel()

    def rescan(self) -> None:
        self._scan_all = True
        self._scan_wanted.notify()
        for session_id in self.queue.parked:  # One that was skipped to its end is in no scan.
            self.queue.look_again(session_id)

    async def drain(self) -> None:
        """Wait until what is stored by now in this worker's share is heard, or has failed."""
        queue = self.queue
        # A worker that has died, or is handing over, holds its shares for a lease at most.
        with anyio.move_on_after(self._lease + 1):
            while not (queue.stopping or (self._attended and queue.shares.is_complete)):
                await queue.progressed.next().wait()
        self._heard(None)
        while not queue.stopping and (
            not self._attended or self._scanning or self._scan_all or self._scan_removals
        ):
            await queue.progressed.next().wait()
        await queue.drain()

    async def run(self) -> None:
        attending, scanning = self._tasks.start(self._attend), self._tasks.start(self._scan)
        try:
            with self._moves.hear(self._heard):
                await self.queue.run()
        finally:
            self.stop()
            scanning.scope.cancel()
            # Other workers get each share as soon as no call of the handler keeps it.
            self.queue.shares.retiring = True
            for lane in list(self.queue.lanes):
                while not lane.done.is_set():
                    with anyio.move_on_after(_LOOK_EVERY / 10):
                        await lane.done.wait()
                    await self._save()
            attending.scope.cancel()
            await attending.done.wait()
            await self._save()
            with suppress(StoreError):  # Its leases then run out by themselves.
                await self.queue.shares.leave()

    async def _save(self) -> None:
        try:
            while self.queue.has_unsaved:
                await self.queue.save()
        except StoreError as error:
            logger.warning("subscriber %r could not save its places: %s", self.spec.name, error)

    def _heard(self, session_id: str | None) -> None:
        if session_id is None:
            self._scan_removals = True
            self._scan_wanted.notify()
        else:
            self.queue.hint(session_id)

    async def _attend(self) -> None:
        while True:
            try:
                if await self.queue.shares.attend():
                    self.rescan()
                self._attended = True
                self.queue.progressed.notify()
            except NotFoundError as error:
                self.stop()
                self._report(error, None, self.spec.handler)
                return
            except StoreError as error:
                logger.warning("subscriber %r waits for the store: %s", self.spec.name, error)
            await anyio.sleep(self.queue.shares.pause)

    async def _scan(self) -> None:
        due = time.monotonic() + _SCAN_EVERY
        while True:
            if not (self._scan_all or self._scan_removals):
                with anyio.move_on_after(_LOOK_EVERY):
                    await self._scan_wanted.next().wait()
            began = time.monotonic()
            everything = self._scan_all or began >= due
            self._scanning, self._scan_all, self._scan_removals = True, False, False
            try:
                scan = visit_backlog if everything else visit_removals
                await scan(self._store, self.spec.name, self._queue_up)
                if everything:
                    spent = min(time.monotonic() - began, 5)
                    due = time.monotonic() + max(_SCAN_EVERY, 200 * spent)
            except StoreError as error:
                logger.debug("subscriber %r cannot scan the store: %s", self.spec.name, error)
                self._scan_all |= everything
                await anyio.sleep(_LOOK_EVERY)
            self._scanning, self._beyond = False, None
            self.queue.progressed.notify()

    async def _queue_up(self, rows: list[Progress]) -> None:
        queue = self.queue
        if len(queue.due) >= _MOST_DUE and self._beyond is None:
            await self._count_the_rest()
        while len(queue.due) >= _MOST_DUE:
            await queue.progressed.next().wait()
        for row in self._own(rows):
            if row.parked is None or row.session_id not in queue.parked:
                queue.hint(row.session_id, lag_of(row))
            if self._beyond is not None:
                self._beyond -= lag_of(row)
        await anyio.lowlevel.checkpoint()

    async def _count_the_rest(self) -> None:
        total = 0

        async def count(rows: list[Progress]) -> None:
            nonlocal total
            total += sum(map(lag_of, self._own(rows)))

        known = self.queue.lag
        await visit_backlog(self._store, self.spec.name, count)
        self._beyond = total - known

    def _own(self, rows: list[Progress]) -> list[Progress]:
        return [row for row in rows if self.queue.shares.has(share_of(row.session_id))]
