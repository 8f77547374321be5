"""The result of work that was handed to a bus's loop from any thread."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

from statebus._engine.core import Core
from statebus._engine.runtime.lifetime import Lifetime
from statebus._state.subscribers import logger
from statebus._threads import call_in_thread
from statebus.errors import MisuseError, ReentrantError, TurnLostError
from statebus.stores._common import on_asyncio

T = TypeVar("T")

#: Waits wake this often, because Windows lets no Ctrl-C into a wait on a lock.
_WAKE = 0.1


class Pending(Generic[T]):
    """Work that has been handed over. Await it, block on `result`, or leave it.

    Cancelling a wait does not cancel the work. A failure that nobody asks for is logged.
    """

    def __init__(self) -> None:
        self._future: Future[T] = Future()
        self._future.set_running_or_notify_cancel()
        self._lifetime: Lifetime | None = None
        self._is_wanted = False

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> T:
        """Block until the work is done, and return its result or raise its error."""
        self._is_wanted = True
        if not self.done() and self._lifetime is not None and self._lifetime.is_own_thread():
            raise ReentrantError(
                "a blocking call on the bus's own event loop would wait on itself; use the async "
                "call, or give the adapter the store's path or URL instead of this bus"
            )
        while not wait([self._future], _WAKE).done:
            pass
        return self._future.result()

    def __await__(self) -> Generator[Any, None, T]:
        self._is_wanted = True
        if on_asyncio():
            return asyncio.wrap_future(self._future).__await__()
        return call_in_thread(self._future.result).__await__()

    def _succeed(self, value: T) -> None:
        self._future.set_result(value)

    def _fail(self, error: BaseException) -> None:
        if not self.done():
            self._future.set_exception(error)

    async def _fulfil(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            self._succeed(await work())
        except Exception as error:
            self._fail(error)

    def __del__(self) -> None:
        error = self._future.exception() if self.done() and not self._is_wanted else None
        if error is not None and not isinstance(error, TurnLostError):
            logger.warning("a call that nobody waited for has failed: %s", error)


def hand_over(
    opened: "Future[Core]", work: Callable[[Core], Awaitable[T]], *others: Pending[Any]
) -> Pending[T]:
    """Run ``work`` as a job of a bus once that is open, in a copy of the caller's context.

    ``others`` are results that wait on the same loop.
    """
    pending, context = Pending[T](), contextvars.copy_context()

    async def fulfil(core: Core) -> None:
        try:
            await pending._fulfil(lambda: work(core))
        finally:
            pending._fail(MisuseError("the bus closed while this call was under way"))

    async def start(core: Core) -> None:
        try:
            core.lifetime.check()
            core.tasks.start(fulfil, core, inherit=True)
        except MisuseError as error:
            pending._fail(error)

    def send(opened: "Future[Core]") -> None:
        try:
            core = opened.result()
            for one in (pending, *others):
                one._lifetime = core.lifetime
            core.lifetime.start_soon(lambda: start(core), context)
        except Exception as error:
            pending._fail(error)

    opened.add_done_callback(send)
    return pending
