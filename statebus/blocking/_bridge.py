"""Running a thread's calls and ``with`` blocks on the bus's event loop.

Each call is a task in a `Zone`. A `Block` is a task that stays inside an ``async with`` until the
thread leaves its ``with``, and it opens a zone there. The calls of a turn therefore run inside the
real turn, whose own cancellation stops them; the thread hears of that as `Cancelled`.
"""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from statebus._threads import call_in_thread
from statebus.errors import MisuseError, ReentrantError

T = TypeVar("T")
U = TypeVar("U")
Changes = list[tuple[contextvars.ContextVar[Any], Any]]

#: Waits wake this often, because Windows lets no Ctrl-C into a wait on a lock.
_WAKE = 0.1
#: Set in all that runs on a loop, and so in the threads of its agents and tools.
LOOP: contextvars.ContextVar["Loop"] = contextvars.ContextVar("statebus loop")


class Cancelled(BaseException):
    """Unwinds the body of a cancelled turn, whose ``with`` block then ends normally.

    Like asyncio's, it is no `Exception`, so that a retry loop does not catch it.
    """


class Ended(MisuseError):
    """The block or the bus that a call belonged to is over."""

    def __init__(self, message: str = "the bus is closed; make a new StateBus") -> None:
        super().__init__(message)


class Loop:
    """An event loop on a daemon thread, which ends when ``main`` does. ``owner`` is its bus."""

    def __init__(self, main: Callable[[], Awaitable[None]], owner: Any) -> None:
        self._main = main
        self.owner = owner
        self.pid = os.getpid()
        self.thread = threading.Thread(target=anyio.run, args=[self._run], name="statebus")
        self.thread.daemon = True
        self._loop: asyncio.AbstractEventLoop | None = None

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        LOOP.set(self)
        await self._main()

    def soon(self, fn: Callable[[], object]) -> None:
        """Call ``fn`` on the loop in a copy of this thread's context, unless the loop has ended."""
        context = contextvars.copy_context()
        context.run(LOOP.set, self)
        if sniffio := sys.modules.get("sniffio"):  # It cannot tell the loop from a callback.
            context.run(sniffio.current_async_library_cvar.set, "asyncio")
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(fn, context=context)

    def refuse_own_thread(self) -> None:
        if threading.current_thread() is self.thread:
            raise ReentrantError(
                "a blocking call on the bus's own thread would wait on itself; make it from a "
                "handler given to bus.subscribe(), or outside the function given to update()"
            )

    def wait(self, future: "Future[T]", check: Callable[[], None] | None = None) -> T:
        while not wait([future], _WAKE).done:
            if not self.thread.is_alive() and not future.done():
                raise Ended
            if check is not None:
                check()
        return future.result()


class Zone:
    """Where calls run. Inside a ``turn``, a call that is cut off raises `Cancelled`."""

    def __init__(self, loop: Loop, turn: object = None) -> None:
        self.loop = loop
        self.turn = turn
        self.group: TaskGroup | None = None
        self.left = False
        self._leave = asyncio.Event()

    async def serve(self, ready: Callable[[], object]) -> None:
        async with anyio.create_task_group() as group:
            self.group = group
            try:
                ready()
                await self._leave.wait()
            finally:
                self.group = None
            group.cancel_scope.cancel()

    async def host(self, fn: Callable[[], object]) -> None:
        """Serve the calls of a plain function until it returns. A cancel leaves its thread."""
        errors: list[BaseException] = []

        async def run() -> None:
            try:
                await call_in_thread(fn)
            except asyncio.CancelledError:
                await anyio.lowlevel.checkpoint_if_cancelled()
                errors.append(RuntimeError("the function raised CancelledError"))
            except BaseException as error:  # The task group would raise it inside a group.
                errors.append(error)
            self.leave()

        await self.serve(lambda: self.group and self.group.start_soon(run))
        if errors:
            raise errors[0]

    def leave(self) -> None:
        self.left = True
        self.loop.soon(self._leave.set)

    def refusal(self) -> BaseException:
        if self.turn is None:
            return Ended()
        return (
            Ended("the `with` block ended during this call") if self.left else Cancelled(self.turn)
        )

    def call(self, fn: Callable[[], Awaitable[T]]) -> T:
        return Call(self, fn).result()

    def call_plain(self, fn: Callable[[], T]) -> T:
        async def call() -> T:
            return fn()

        return self.call(call)

    def call_sharing_context(self, fn: Callable[[], Awaitable[T]]) -> T:
        """Call, and set in this thread the context variables that the call has set."""

        async def call() -> tuple[T, Changes]:
            before = contextvars.copy_context()
            return await fn(), _changes_since(before)

        value, changed = self.call(call)
        for variable, setting in changed:
            variable.set(setting)
        return value


def _changes_since(before: contextvars.Context) -> Changes:
    return [(k, v) for k, v in contextvars.copy_context().items() if before.get(k) is not v]


class Call(Generic[T]):
    def __init__(self, zone: Zone, fn: Callable[[], Awaitable[T]]) -> None:
        zone.loop.refuse_own_thread()
        if zone.loop.pid != os.getpid():
            raise Ended("this bus was made before this process was forked; make another here")
        if not zone.loop.thread.is_alive():
            raise zone.refusal()
        self.future: Future[T] = Future()
        self._zone = zone
        self._fn = fn
        self._scope: anyio.CancelScope | None = None
        zone.loop.soon(self._start)

    def result(self, check: Callable[[], None] | None = None) -> T:
        """Wait for the end. Ctrl-C cancels the call, as does an error from ``check``."""
        return self._wait(self.future, check)

    def reach(self, milestone: "Future[U]") -> U:
        """Wait for a future that the call sets on its way, or raise what ended it before that."""

        def fail(ended: "Future[T]") -> None:
            if not milestone.done():
                milestone.set_exception(ended.exception() or self._zone.refusal())

        self.future.add_done_callback(fail)
        return self._wait(milestone, None)

    def _wait(self, future: "Future[U]", check: Callable[[], None] | None) -> U:
        try:
            return self._zone.loop.wait(future, check)
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._zone.loop.soon(lambda: self._scope.cancel() if self._scope else None)

    def _start(self) -> None:
        if self._zone.group is None:
            self.future.set_exception(self._zone.refusal())
        else:
            self._scope = anyio.CancelScope()
            self._zone.group.start_soon(self._run, self._scope)

    async def _run(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                self.future.set_result(await self._fn())
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.future.set_exception(error)
        finally:
            if not self.future.done():
                self.future.set_exception(self._zone.refusal())


class Block(Generic[T]):
    """An ``async with`` block that a thread enters and leaves."""

    def __init__(
        self,
        parent: Zone,
        make: Callable[[], AbstractAsyncContextManager[T]],
        *,
        turn: object = None,
    ) -> None:
        self._parent = parent
        self._make = make
        self._zone: Zone | None = None
        self._turn = turn or parent.turn
        self._error: BaseException | None = None

    @property
    def zone(self) -> Zone:
        """Outside the block it is the parent's, where the async object refuses misuse itself."""
        return self._parent if self._zone is None or self._zone.left else self._zone

    def enter(self) -> T:
        if self._zone is not None:
            raise MisuseError("this `with` block has been entered already; ask for a new one")
        zone = Zone(self._parent.loop, self._turn)
        entered: Future[tuple[T, Changes]] = Future()
        self._call = Call(self._parent, lambda: self._hold(zone, entered))
        value, changed = self._call.reach(entered)
        self._zone = zone
        # Entering may set context variables, such as the one that refuses a write in a transaction.
        self._tokens = [variable.set(setting) for variable, setting in changed]
        return value

    def exit(self, error: BaseException | None) -> None:
        if self._zone is None or self._zone.left:
            return
        self._parent.loop.refuse_own_thread()
        self._error = error
        self._zone.leave()
        for token in self._tokens:
            with suppress(ValueError):  # Another thread may close what this one opened.
                token.var.reset(token)
        try:
            self._call.result()
        except (Cancelled, Ended):
            if error is None:
                raise

    async def _hold(self, zone: Zone, entered: "Future[tuple[T, Changes]]") -> None:
        manager, before = self._make(), contextvars.copy_context()
        value = await manager.__aenter__()
        changed = _changes_since(before)
        try:
            await zone.serve(lambda: entered.set_result((value, changed)))
        except BaseException as cancel:
            if not await manager.__aexit__(type(cancel), cancel, cancel.__traceback__):
                raise
        else:
            error, self._error = self._error, None
            await manager.__aexit__(None if error is None else type(error), error, None)
