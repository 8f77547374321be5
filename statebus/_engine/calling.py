"""Calling a user's function, whichever kind it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import anyio

from statebus._state.subscribers import is_async


async def call_user(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread that a cancel leaves behind."""
    call = functools.partial(fn, *args, **kwargs)
    if is_async(fn):
        return await call()
    # A limiter of its own, so that functions which hang cannot use up the app's threads.
    limiter = anyio.CapacityLimiter(1)
    result = await anyio.to_thread.run_sync(
        _in_thread, call, abandon_on_cancel=True, limiter=limiter
    )
    return await result if inspect.isawaitable(result) else result


def _in_thread(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except StopIteration as error:
        raise RuntimeError("the function raised StopIteration") from error


def describe(error: BaseException, limit: int) -> str:
    """Name an exception in a line that can be stored."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        text = str(error)[:limit]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
