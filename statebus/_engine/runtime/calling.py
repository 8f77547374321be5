"""Calling a user's function, whichever kind it is."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import anyio

from statebus._state.subscribers import is_async, is_interrupt
from statebus._threads import call_in_thread
from statebus.stores._common import on_asyncio


async def call_user(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread that a cancel leaves behind."""
    call = functools.partial(fn, *args, **kwargs)
    if is_async(fn):
        return await call()
    result = await call_in_thread(call)
    return await result if inspect.isawaitable(result) else result


async def pass_on_cancellation(error: BaseException) -> None:
    """Raise if this task is being cancelled or interrupted, rather than the user's code failing.

    That code may raise `SystemExit`, or a `CancelledError` from awaiting some other task.
    """
    if isinstance(error, GeneratorExit) or is_interrupt(error):
        raise error
    if not isinstance(error, Exception):
        await anyio.lowlevel.checkpoint_if_cancelled()
        if on_asyncio() and sys.modules["asyncio"].current_task().cancelling():
            raise error


def describe(error: BaseException, limit: int) -> str:
    """Name an exception in a line that can be stored."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        text = str(error)[:limit]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
