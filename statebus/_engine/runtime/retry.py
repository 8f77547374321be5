"""Trying again while the store is out of reach."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from statebus._state.subscribers import logger
from statebus.errors import StoreUnavailableError

T = TypeVar("T")

#: Seconds for which a write is tried again before it raises.
PATIENCE = 5.0


def backoff(failures: int, deadline: float) -> float:
    """Return the seconds to wait before the next try, which is no later than the deadline."""
    return max(min(0.002 * 2.0 ** min(failures, 8), deadline - time.monotonic()), 0)


async def retry_while_unavailable(
    fn: Callable[..., Awaitable[T]], *args: object, deadline: float = math.inf
) -> T:
    """Call ``fn`` until the store can be reached, or until that `time.monotonic`."""
    failures = 0
    while True:
        try:
            return await fn(*args)
        except StoreUnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            logger.debug("waiting for the store: %s", error)
        failures += 1
        await anyio.sleep(backoff(failures, deadline))


def retry_briefly(fn: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
    """Call ``fn`` until the store can be reached, for as long as a write would."""
    return retry_while_unavailable(fn, *args, deadline=time.monotonic() + PATIENCE)
