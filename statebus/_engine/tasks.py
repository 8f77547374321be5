"""The bus's background tasks, and the small tools that they wait with."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from statebus._state.subscribers import logger, name_of
from statebus.errors import MisuseError, StoreUnavailableError

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

    from statebus.stores._latch import Latch

T = TypeVar("T")

#: How long a cancelled caller still waits for tidying up that must finish anyway.
TIDY_GRACE = 10.0


class Job:
    """A task that only its own scope cancels, so that the bus decides the order of shutdown."""

    __slots__ = ("done", "error", "orphaned", "result", "scope")

    def __init__(self) -> None:
        self.scope = anyio.CancelScope(shield=True)
        self.done = anyio.Event()
        self.orphaned = True
        self.result: Any = None
        self.error: Exception | None = None


class Tasks:
    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._context = contextvars.copy_context()
        self.jobs: set[Job] = set()
        self.stopped = False

    def start(
        self, fn: Callable[..., Awaitable[object]], *args: object, inherit: bool = False
    ) -> Job:
        """Start a job, in the context that the bus was opened in or else the caller's."""
        if self.stopped:
            raise MisuseError("the bus is closed")
        job = Job()
        context = contextvars.copy_context() if inherit else self._context.copy()
        context.run(self._group.start_soon, self._run, job, fn, args)
        self.jobs.add(job)
        return job

    async def finish(self, fn: Callable[..., Awaitable[T]], *args: object) -> T:
        """Call ``fn`` so that it runs to its end even if the caller is cancelled."""
        result: T = await join(self.start(fn, *args, inherit=True))
        return result

    async def _run(self, job: Job, fn: Callable[..., Awaitable[object]], args: Any) -> None:
        try:
            with job.scope:
                job.result = await fn(*args)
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
        for job in self.jobs:
            job.scope.cancel()
        with anyio.move_on_after(patience):
            for job in list(self.jobs):
                await job.done.wait()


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
    if job.scope.cancelled_caught:
        raise MisuseError("the bus closed while this call was under way")
    return job.result


async def linger(done: Latch | anyio.Event, grace: float) -> None:
    """Having been cancelled, give an event ``grace`` seconds more.

    Shielding the first wait would not do: asyncio's own cancellation goes straight through that.
    """
    with anyio.move_on_after(grace, shield=True):
        await done.wait()


async def patiently(fn: Callable[..., Awaitable[T]], *args: object) -> T:
    """Call ``fn`` until the store can be reached."""
    delay = 0.02
    while True:
        try:
            return await fn(*args)
        except StoreUnavailableError as error:
            logger.debug("waiting for the store: %s", error)
        await anyio.sleep(delay)
        delay = min(delay * 2, 1.0)


class Bell:
    """Wakes whoever is waiting now, and costs nothing when nobody is."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def next(self) -> anyio.Event:
        if self._event is None:
            self._event = anyio.Event()
        return self._event

    def ring(self) -> None:
        if self._event is not None:
            event, self._event = self._event, None
            event.set()


class Line:
    """A first come, first served lock that any task may release, and that is free to take."""

    __slots__ = ("_waiting", "held")

    def __init__(self) -> None:
        self.held = False
        self._waiting: deque[anyio.Event] | None = None

    def join(self) -> anyio.Event | None:
        """Take the lock and return None, or return a ticket that is set once it is yours."""
        if not self.held:
            self.held = True
            return None
        if self._waiting is None:
            self._waiting = deque()
        self._waiting.append(anyio.Event())
        return self._waiting[-1]

    def leave(self, ticket: anyio.Event | None = None) -> None:
        """Release the lock, or give up waiting for it."""
        if self._waiting and ticket is not None and not ticket.is_set():
            self._waiting.remove(ticket)
        elif self._waiting:
            self._waiting.popleft().set()
        else:
            self.held, self._waiting = False, None

    async def acquire(self) -> None:
        if (ticket := self.join()) is not None:
            try:
                await ticket.wait()
            except BaseException:
                self.leave(ticket)
                raise
