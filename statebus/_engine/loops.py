"""Telling whether a call comes from the event loop that a bus was opened on."""

import os
import sys
import weakref
from collections.abc import Callable
from threading import get_ident

from statebus.stores._common import on_asyncio


class HomeLoop:
    """Asking asyncio for the running loop is a system call on Python 3.11, so threads go first."""

    def __init__(self) -> None:
        self._current: Callable[[], object]
        if on_asyncio():
            import asyncio

            self._current = asyncio.get_running_loop
            self._is_running = asyncio.get_running_loop().is_running
        else:
            self._current = sys.modules["trio"].lowlevel.current_trio_token
            self._is_running = lambda: True
        self._loop = self._current()
        self.thread: int | None = get_ident()
        _homes.add(self)

    def is_current(self) -> bool:
        if get_ident() == self.thread and self._is_running():
            return True
        try:
            return self._current() is self._loop
        except RuntimeError:
            return False


def _forget_threads() -> None:
    for home in _homes:
        home.thread = None


_homes: weakref.WeakSet[HomeLoop] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
