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
from statebus.stores.sqlite._file import File
from statebus.stores.sqlite._reads import Changes
from statebus.stores.sqlite._wal import Wal

T = TypeVar("T")

_MOST_READS = 64


def _loop_caller() -> Callable[..., object]:
    """Return the running loop's own way to be called from another thread."""
    if on_asyncio():
        import asyncio

        return asyncio.get_running_loop().call_soon_threadsafe
    import trio

    return trio.lowlevel.current_trio_token().run_sync_soon


class Job:
    """A call for a thread to make. It is made even if its caller has stopped waiting."""

    __slots__ = ("args", "done", "error", "function", "result")

    def __init__(self, done: Latch, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = function
        self.args = args
        self.done = done
        self.result: Any = None
        self.error: StateBusError | None = None


def _apply(db: sqlite3.Connection, jobs: Sequence[Job]) -> None:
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
        self._connect = connect
        self._db: sqlite3.Connection | None = None
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._call_soon = _loop_caller()
        self._latch = latch_maker()
        self._stopping = False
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
        self._stopping = True
        self._jobs.put(None)

    async def stopped(self) -> None:
        await self._stopped.wait()
        self._thread.join()  # Waking us was its last act.

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db = self._connect()
        return self._db

    def _serve(self) -> None:
        while self._serve_waiting():
            pass
        self._disconnect()
        self._tell_loop(self._stopped.set)

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()

    def _serve_waiting(self) -> bool:
        waiting = [self._jobs.get()]
        waiting += [self._jobs.get() for _ in range(self._jobs.qsize())]
        jobs = [job for job in waiting if job is not None]
        if jobs:
            self._run(jobs)
        return len(jobs) == len(waiting)

    def _tell_loop(self, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # The loop has ended, so nobody is waiting.
            self._call_soon(function, *args)

    def _run(self, jobs: list[Job]) -> None:
        raise NotImplementedError


class Reader(Worker):
    """Runs jobs that change nothing, and so may be repeated."""

    def _run(self, jobs: list[Job]) -> None:
        for _, group in itertools.groupby(jobs, lambda job: job.function):
            while run := list(itertools.islice(group, _MOST_READS)):
                self._read(run)
                self._tell_loop(_wake, run)

    def _read(self, jobs: list[Job]) -> None:
        try:
            self._file.patiently(lambda: _apply(self._connection(), jobs))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = self._file.explain(error)
                return
            for job in jobs:  # Find the one at fault, so that it fails no other.
                self._read([job])


class Writer(Worker):
    """Runs the jobs that wait in one transaction."""

    def __init__(self, file: File, create: bool) -> None:
        self._wal = Wal(file)
        super().__init__(file, lambda: file.connect_writer(create))

    async def connect(self) -> None:
        await self.call(_nothing)

    def _run(self, jobs: list[Job]) -> None:
        try:
            db = self._connection()
            if jobs[0].function is not _nothing:
                self._transact(db, jobs)
        except Exception as error:
            for job in jobs:
                job.error = self._file.explain(error)
        # Asked first, because once the loop is awake this thread would take the GIL from it.
        long = self._db is not None and self._wal.is_long()
        self._tell_loop(_wake, jobs)
        if long:
            self._wal.fold(self._connection())

    def _disconnect(self) -> None:
        self._wal.close()
        super()._disconnect()

    def _transact(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        self._file.patiently(lambda: db.execute("BEGIN IMMEDIATE"))
        try:
            for _, group in itertools.groupby(jobs, lambda job: job.function):
                _apply(db, list(group))
        except Exception:
            db.rollback()
            if len(jobs) == 1:
                raise
            self._transact_each(db, jobs)
            return
        try:
            self._file.commit(db)
        finally:
            if db.in_transaction:
                db.rollback()

    def _transact_each(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        """Find the job at fault, so that it fails no other."""
        for job in jobs:
            try:
                self._transact(db, [job])
            except Exception as error:
                job.error = self._file.explain(error)


class Watcher(Worker):
    """Polls for commits, and wakes the loop only when there is one."""

    def __init__(self, file: File, interval: float) -> None:
        self._interval = interval
        self._changes = Changes()
        super().__init__(file, file.connect)

    async def moved(self) -> list[str | None]:
        """Wait until sessions have moved, and return their ids, or just None if any may have."""
        result: list[str | None] = await self.call(_nothing)
        return result

    def _run(self, jobs: list[Job]) -> None:
        [job] = jobs
        try:
            while not job.result and not self._stopping:
                time.sleep(0 if self._db is None else self._interval)
                job.result = self._file.patiently(lambda: self._changes.poll(self._connection()))
        except Exception as error:
            job.error = self._file.explain(error)
        self._tell_loop(_wake, jobs)


def _nothing() -> Any:
    """Marks a job that its thread knows how to do: connecting, or polling."""
