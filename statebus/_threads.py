"""Calling a user's plain function off the event loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")


async def call_in_thread(fn: Callable[[], T]) -> T:
    """Run ``fn`` in a thread, which a cancelled caller leaves behind."""

    def call() -> list[T]:
        try:
            return [fn()]  # trio refuses a bare coroutine as a result.
        except StopIteration as error:  # A future cannot carry one.
            raise RuntimeError("the function raised StopIteration") from error

    # A limiter of its own, so that functions which hang cannot use up the app's threads.
    limiter = anyio.CapacityLimiter(1)
    return (await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter))[0]
