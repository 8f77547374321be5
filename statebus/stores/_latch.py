"""An event with one waiter. Each write waits on three, and asyncio's own is slow to make."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import anyio

from statebus.stores._common import on_asyncio


class Latch(Protocol):
    def set(self) -> None: ...
    async def wait(self) -> None: ...


class _AsyncioLatch:
    __slots__ = ("_is_set", "_new_future", "_waiter")

    def __init__(self, new_future: Callable[[], Any]) -> None:
        self._new_future = new_future
        self._is_set = False
        self._waiter: Any = None

    def set(self) -> None:
        self._is_set = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        if not self._is_set:
            self._waiter = self._new_future()
            await self._waiter


def latch_maker() -> Callable[[], Latch]:
    """Return a function that makes latches for the running event loop."""
    if not on_asyncio():
        return anyio.Event
    import asyncio

    return partial(_AsyncioLatch, asyncio.get_running_loop().create_future)
