"""An event with one waiter. Each write waits on three, and anyio's own is slow on asyncio."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import anyio

from statebus.stores._common import on_asyncio


class Latch(Protocol):
    def set(self) -> None: ...

    async def wait(self, timeout: float | None = None) -> None:
        """Return once it is set, or after that many seconds."""


class _AsyncioLatch:
    __slots__ = ("_is_set", "_loop", "_waiter")

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._is_set = False
        self._waiter: Any = None

    def set(self) -> None:
        self._is_set = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        if self._is_set:
            return
        self._waiter = self._loop.create_future()
        timer = None if timeout is None else self._loop.call_later(timeout, self._wake)
        try:
            await self._waiter
        finally:
            if timer is not None:
                timer.cancel()


class _PortableLatch:
    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = anyio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout: float | None = None) -> None:
        with anyio.move_on_after(timeout):
            await self._event.wait()


def latch_maker() -> Callable[[], Latch]:
    """Return a function that makes latches for the running event loop."""
    if not on_asyncio():
        return _PortableLatch
    import asyncio

    return partial(_AsyncioLatch, asyncio.get_running_loop())
