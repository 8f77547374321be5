"""The bus's background tasks."""

from __future__ import annotations

import contextvars
import sys
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from statebus._state.subscribers import logger, name_of
from statebus.errors import MisuseError
from statebus.stores._common import on_asyncio
from statebus.stores._latch import Latch, latch_maker

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")

#: How long a cancelled caller still waits for tidying up that must finish anyway.
TIDY_GRACE = 10.0
_SLICE = 0.005
_TASK_LOCALS: list[tuple[contextvars.ContextVar[Any], Any]] = []


class Job:
    """A task that only its own scope cancels, so that the bus decides the order of shutdown."""

    __slots__ = ("done", "error", "finished", "orphaned", "result", "scope", "started", "vital")

    def __init__(self) -> None:
        self.scope = anyio.CancelScope(shield=True)
        self.done = anyio.Event()
        self.orphaned = True
        self.started = self.finished = False
        #: Whether it is to run even if its task is cancelled from outside before its first step.
        self.vital = True
        self.result: Any = None
        self.error: Exception | None = None


class Tasks:
    """All of a bus's jobs, from `open` to `join_all`."""

    def __init__(self) -> None:
        self.jobs: set[Job] = set()
        self.stopped = False

    async def open(self) -> None:
        self._context = contextvars.copy_context()
        self.latch = latch_maker()
        self._loop: Any = sys.modules["asyncio"].get_running_loop() if on_asyncio() else None
        self._group: TaskGroup = anyio.create_task_group()
        await self._group.__aenter__()

    async def join_all(self) -> None:
        """Wait for every job to end. The task that called `open` must call this."""
        await self._group.__aexit__(None, None, None)

    def start(
        self, fn: Callable[..., Awaitable[object]], *args: object, inherit: bool = False
    ) -> Job:
        """Start a job, in the context that the bus was opened in or else the caller's."""
        if self.stopped:
            raise MisuseError("the bus is closed")
        job = Job()
        context = contextvars.copy_context() if inherit else self._context.copy()
        context.run(self._launch, job, fn, args)
        self.jobs.add(job)
        return job

    async def finish(self, fn: Callable[..., Awaitable[T]], *args: object) -> T:
        """Call ``fn`` so that it runs to its end even if the caller is cancelled."""
        result: T = await join(self.start(fn, *args, inherit=True))
        return result

    def later(self, seconds: float, fn: Callable[..., object], *args: object) -> None:
        """Call a plain function after that long, or as soon as the wait is cancelled."""

        async def wait() -> None:
            try:
                await anyio.sleep(seconds)
            finally:
                fn(*args)

        if self.stopped:
            fn(*args)
        else:
            self.start(wait)

    def _launch(self, job: Job, fn: Callable[..., Awaitable[object]], args: Any) -> None:
        self._group.start_soon(self._run, job, fn, args)
        if self._loop is not None:
            self._loop.call_soon(self._check_started, job, fn, args)

    def _check_started(self, job: Job, fn: Callable[..., Awaitable[object]], args: Any) -> None:
        """asyncio runs none of a task that is cancelled before its first step, not even `finally`.

        A program that exits cancels every task, and someone may be waiting for this one.
        """
        if not job.started:
            # anyio starts tasks only from a task. This one ends in its first step.
            self._loop.create_task(self._launch_again(job, fn, args))

    async def _launch_again(
        self, job: Job, fn: Callable[..., Awaitable[object]], args: Any
    ) -> None:
        if self.stopped:
            self.jobs.discard(job)
            job.done.set()
            return
        if not job.vital:
            job.scope.cancel()
        self._launch(job, fn, args)

    async def _run(self, job: Job, fn: Callable[..., Awaitable[object]], args: Any) -> None:
        if job.started:
            return
        job.started = True
        try:
            with job.scope:
                job.result = await fn(*args)
                job.finished = True
        except Exception as error:
            job.error = error
            if job.orphaned:
                logger.exception("%s failed", name_of(fn))
        finally:
            self.jobs.discard(job)
            job.done.set()

    async def stop(self, patience: float) -> None:
        """Cancel every job, and wait that long for them to end."""
        self.stopped = True
        await cancel_jobs(self.jobs, patience)


async def wait_for_jobs(jobs: Iterable[Job]) -> None:
    """Wait for those that are among ``jobs`` now to end, however they do."""
    for job in list(jobs):
        await job.done.wait()


async def cancel_jobs(jobs: Collection[Job], patience: float) -> None:
    for job in jobs:
        job.scope.cancel()
    with anyio.move_on_after(patience):
        await wait_for_jobs(jobs)


async def join(job: Job) -> Any:
    """Return a job's result, or raise its error."""
    job.orphaned = False
    try:
        await job.done.wait()
    except anyio.get_cancelled_exc_class():
        await linger(job.done, TIDY_GRACE)
        raise
    finally:
        job.orphaned = True
    if job.error is not None:
        raise job.error
    if not job.finished:
        raise MisuseError("the bus closed while this call was under way")
    return job.result


async def linger(done: Latch | anyio.Event, grace: float) -> None:
    """Having been cancelled, give an event ``grace`` seconds more.

    Shielding the first wait would not do: asyncio's own cancellation goes straight through that.
    """
    with anyio.move_on_after(grace, shield=True):
        await done.wait()


async def for_each(items: Iterable[T], fn: Callable[[T], object]) -> None:
    """Call a plain function on each item, and let other tasks run every few milliseconds."""
    pause_at = time.monotonic() + _SLICE
    for item in items:
        fn(item)
        if time.monotonic() > pause_at:
            await anyio.lowlevel.checkpoint()
            pause_at = time.monotonic() + _SLICE


def task_local(name: str, default: T) -> contextvars.ContextVar[T]:
    """Return a context variable that describes a block of code, which spawned work is not in."""
    variable = contextvars.ContextVar(name, default=default)
    _TASK_LOCALS.append((variable, default))
    return variable


def clear_task_locals() -> None:
    for variable, default in _TASK_LOCALS:
        variable.set(default)
