"""Whether a bus is open, and whether a call comes from the event loop that it was opened on."""

import os
import sys
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from threading import get_ident
from typing import Any

from statebus.errors import MisuseError
from statebus.stores._common import on_asyncio


class Lifetime:
    """A bus's stage. While it is ``closing`` it is still ``open``, so that work can finish."""

    def __init__(self) -> None:
        self.begun = self.open = self.closing = False
        #: What to call, when closing begins, to end each wait for a person.
        self.on_closing: set[Callable[[], None]] = set()
        self._thread: int | None = None

    def begin(self) -> None:
        """Open, and make the running event loop the bus's own."""
        self._current_loop: Callable[[], Any]
        self._is_asyncio = on_asyncio()
        if self._is_asyncio:
            import asyncio

            self._current_loop = asyncio.get_running_loop
            self._is_running = asyncio.get_running_loop().is_running
        else:
            self._current_loop = sys.modules["trio"].lowlevel.current_trio_token
            self._is_running = lambda: True
        self._loop: Any = self._current_loop()
        self._thread = get_ident()
        self.begun = self.open = True
        _lifetimes.add(self)

    def check(self) -> None:
        """Refuse a call on a closed bus, or from another event loop."""
        # Asking asyncio for the running loop is a system call on Python 3.11, so threads go first.
        if self.open and get_ident() == self._thread and self._is_running():
            return
        if not self.open:
            stage = "closed" if self.begun else "not open"
            raise MisuseError(f"the bus is {stage}; use it inside `async with StateBus(...)`")
        if not self._is_own_loop():
            raise MisuseError(
                "this bus belongs to another event loop; threads use statebus.blocking, or a bus "
                "each"
            )

    def is_own_thread(self) -> bool:
        return get_ident() == self._thread

    def call_soon(self, fn: Callable[[], object]) -> None:
        """From any thread, have the bus's loop call a plain function, unless it has ended."""
        with suppress(RuntimeError):
            (self._loop.call_soon_threadsafe if self._is_asyncio else self._loop.run_sync_soon)(fn)

    def start_soon(self, fn: Callable[[], Coroutine[Any, Any, None]], context: Context) -> None:
        """From any thread, have the bus's loop run an async function that never waits."""
        if not self.open or self._thread is None:
            raise MisuseError("the bus is closed, or belongs to the process that forked this one")
        if sniffio := sys.modules.get("sniffio"):  # The caller's loop may be of the other kind.
            library = "asyncio" if self._is_asyncio else "trio"
            context.run(sniffio.current_async_library_cvar.set, library)
        if self._is_asyncio:
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(fn(), context=context))
        else:
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            self._loop.run_sync_soon(lambda: spawn(fn, context=context))

    def _is_own_loop(self) -> bool:
        try:
            return self._current_loop() is self._loop
        except RuntimeError:
            return False


def _forget_threads() -> None:
    for lifetime in _lifetimes:
        lifetime._thread = None


_lifetimes: weakref.WeakSet[Lifetime] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
