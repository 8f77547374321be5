"""The threads that keep SQLite off the event loop. Each has its own connection.

A job's function takes the arguments of a run of such jobs and returns a result for each, so that a
thousand reads or leases need no more statements than one.
"""

import itertools
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from statebus.errors import StateBusError
from statebus.stores._common import on_asyncio
from statebus.stores._latch import Latch, latch_maker
from statebus.stores.sqlite._file import File, is_busy
from statebus.stores.sqlite._packing import move_start, take_step
from statebus.stores.sqlite._reads import Changes
from statebus.stores.sqlite._subscribers import advance, attend
from statebus.stores.sqlite._wal import Wal, fold, vacuum, wipe, wipe_any
from statebus.stores.sqlite._writes import record_status

T = TypeVar("T")

_MOST_READS = 64
#: Writes that are frequent, and harmless to lose in a power cut.
_MAY_BE_LOST = (advance, attend, record_status, take_step, move_start)
#: Jobs that make their own transactions.
_ALONE = (wipe, wipe_any, vacuum)


def _loop_caller() -> Callable[..., object]:
    """Return the running loop's own way to be called from another thread."""
    if on_asyncio():
        import asyncio

        return asyncio.get_running_loop().call_soon_threadsafe
    import trio

    return trio.lowlevel.current_trio_token().run_sync_soon


class Job:
    """A call for a thread to make. It is made even if its caller has stopped waiting."""

    __slots__ = ("args", "done", "error", "function", "result", "since")

    def __init__(self, done: Latch, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = function
        self.args = args
        self.done = done
        self.result: Any = None
        self.error: StateBusError | None = None
        self.since = time.monotonic()


def _apply(db: sqlite3.Connection, jobs: Sequence[Job]) -> None:
    if len(jobs) == 1:
        [jobs[0].result] = jobs[0].function(db, [jobs[0].args])
        return
    results = jobs[0].function(db, [job.args for job in jobs])
    for job, result in zip(jobs, results, strict=True):
        job.result = result


def _wake(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job.done.set()


class Worker:
    """A thread that connects on its first job, and takes together all the jobs that wait."""

    def __init__(self, file: File, connect: Callable[[], sqlite3.Connection]) -> None:
        self._file = file
        self._link = file.link(connect)
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._call_soon = _loop_caller()
        self._latch = latch_maker()
        self._stopping = threading.Event()
        self._stopped = anyio.Event()
        name = f"statebus-sqlite-{type(self).__name__.lower()}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    async def call(self, function: Callable[..., list[T]], *args: object) -> T:
        job = Job(self._latch(), function, args)
        self._jobs.put(job)
        await job.done.wait()
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    def stop(self) -> None:
        """Finish the jobs that wait, then disconnect."""
        self._stopping.set()
        self._jobs.put(None)

    async def stopped(self) -> None:
        await self._stopped.wait()
        self._thread.join()  # Waking us was its last act.

    def _serve(self) -> None:
        while self._serve_waiting():
            pass
        self._disconnect()
        self._tell_loop(self._stopped.set)

    def _disconnect(self) -> None:
        self._link.close()

    def _serve_waiting(self) -> bool:
        """Run the jobs that wait, and say whether to go on."""
        jobs = []
        while (job := self._jobs.get()) is not None:
            jobs.append(job)
            if self._jobs.empty():
                break
        if jobs:
            self._run(jobs)
        return job is not None

    def _tell_loop(self, function: Callable[..., object], *args: object) -> None:
        try:  # noqa: SIM105  This runs for every commit, and `suppress` is slow.
            self._call_soon(function, *args)
        except RuntimeError:  # The loop has ended, so nobody is waiting.
            pass

    def _run(self, jobs: list[Job]) -> None:
        raise NotImplementedError


async def stop(*workers: Worker) -> None:
    """Stop threads one by one: the last connection folds the WAL into the file only if alone."""
    waiting = list(workers)
    try:
        with anyio.CancelScope(shield=True):
            while waiting:
                worker = waiting.pop(0)
                worker.stop()
                await worker.stopped()
    finally:
        for worker in waiting:  # asyncio's own cancellation gets through the shield.
            worker.stop()


class Reader(Worker):
    """Runs jobs that change nothing, and so may be repeated."""

    def _run(self, jobs: list[Job]) -> None:
        for _, group in itertools.groupby(jobs, lambda job: job.function):
            while run := list(itertools.islice(group, _MOST_READS)):
                self._read(run)
                self._tell_loop(_wake, run)

    def _read(self, jobs: list[Job]) -> None:
        try:
            self._file.patiently(jobs[0].since, self._link, _apply, jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = self._file.explain(error)
                return
            for job in jobs:  # Find the one at fault, so that it fails no other.
                self._read([job])


class Writer(Worker):
    """Runs the jobs that wait in one transaction."""

    def __init__(self, file: File) -> None:
        self._wal = Wal(file)
        self._last_commit = 0.0
        super().__init__(file, file.connect_writer)

    async def connect(self) -> None:
        await self.call(_nothing)

    def _run(self, jobs: list[Job]) -> None:
        if len(jobs) > 1 and (alone := [job for job in jobs if job.function in _ALONE]):
            self._run([job for job in jobs if job.function not in _ALONE])
            for job in alone:
                self._run([job])
            return
        while jobs:
            jobs = self._write(jobs)

    def _write(self, jobs: list[Job]) -> list[Job]:
        """Settle the jobs, but for those that may wait longer for the lock, which are returned."""
        file, later, is_long = self._file, [], False
        try:
            file.patiently(self._waiting_since(jobs[0]), self._link, self._transact, jobs)
        except _JobFailed:
            for job in jobs:  # Find the one at fault, so that it fails no other.
                self._run([job])
            return []
        except Exception as error:
            if is_busy(error):
                due = sum(file.is_overdue(self._waiting_since(job)) for job in jobs)
                jobs, later = jobs[:due], jobs[due:]
            for job in jobs:
                job.error = file.explain(error)
        else:
            self._last_commit = time.monotonic()
            # Asked first, because once the loop is awake this thread would take the GIL from it.
            is_long = self._wal.is_long()
        self._tell_loop(_wake, jobs)
        if is_long:
            # A failure loses nothing: the log stays as it is, and the next commit tries again.
            with suppress(sqlite3.Error, OSError, StateBusError):
                file.patiently(self._last_commit, self._link, fold, file)
        return later

    def _waiting_since(self, job: Job) -> float:
        """Time in the queue counts against the timeout, unless our own commits took it."""
        return max(job.since, self._last_commit)

    def _transact(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        if jobs[0].function is _nothing:
            return
        change = _apply if len(jobs) == 1 else _apply_all
        if jobs[0].function in _ALONE:
            _apply(db, jobs)
        elif jobs[0].function in _MAY_BE_LOST and all(job.function in _MAY_BE_LOST for job in jobs):
            self._file.write_unsynced(db, change, jobs)
        else:
            self._file.write(db, change, jobs)

    def _disconnect(self) -> None:
        if self._file.format:
            with suppress(sqlite3.Error, OSError, StateBusError):
                self._link.use(lambda _, locks: locks.hand_back(), self._file.locks)
        super()._disconnect()
        self._file.locks.close()


class _JobFailed(Exception):
    """One of several jobs in a transaction has failed."""


def _apply_all(db: sqlite3.Connection, jobs: list[Job]) -> None:
    try:
        for _, group in itertools.groupby(jobs, lambda job: job.function):
            _apply(db, list(group))
    except Exception as error:
        raise _JobFailed from error


class Watcher(Worker):
    """Polls for commits, and wakes the loop only when there is one."""

    def __init__(self, file: File, interval: float) -> None:
        self._interval = min(interval, threading.TIMEOUT_MAX)
        self._pause = 0.0
        self._changes = Changes()
        super().__init__(file, file.connect)

    async def moved(self) -> list[str | None]:
        """Wait until sessions have moved, and return their ids, or just None if any may have."""
        result: list[str | None] = await self.call(_nothing)
        return result

    def _run(self, jobs: list[Job]) -> None:
        [job] = jobs
        job.result = []
        try:
            while not job.result and not self._stopping.wait(self._pause):
                self._pause = self._interval
                job.result = self._file.patiently(
                    time.monotonic(), self._link, _poll, self._changes
                )
        except Exception as error:
            job.error = self._file.explain(error)
        self._tell_loop(_wake, jobs)


def _poll(db: sqlite3.Connection, changes: Changes) -> list[str | None]:
    return changes.poll(db)


def _nothing() -> Any:
    """Marks a job that its thread knows how to do: connecting, or polling."""
