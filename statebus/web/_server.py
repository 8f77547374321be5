"""Two things that ASGI has no word for: the server is stopping, and hang up on this client.

uvicorn waits for open responses before it tells the app of a shutdown, and for a client to read
what was written before it lets go of the socket. A stream would hold it up for ever in both ways.
Under another server these functions find nothing, and that server's own deadlines apply.
"""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import RunVar
from starlette.types import Receive, Scope

_TICK = 0.1
_GROUPS: RunVar[dict[TaskGroup, None]] = RunVar("statebus work that ends at shutdown")


def _server() -> Any:
    """uvicorn handles signals with a method of its server."""
    for number in (signal.SIGTERM, signal.SIGINT):
        owner = getattr(signal.getsignal(number), "__self__", None)
        if hasattr(owner, "should_exit"):
            return owner
    return None


def is_stopping() -> bool:
    return bool(getattr(_server(), "should_exit", False))


@asynccontextmanager
async def until_shutdown() -> AsyncIterator[TaskGroup]:
    """Give a task group that is cancelled when its block ends or the server begins to stop.

    The oldest group of an event loop keeps watch for all, and hands that on when it leaves.
    """
    groups = _GROUPS.get(None)
    if groups is None:
        _GROUPS.set(groups := {})
    failure = None
    try:
        async with anyio.create_task_group() as group:
            groups[group] = None
            if len(groups) == 1 or is_stopping():
                group.start_soon(_keep_watch, groups)
            try:
                yield group
            finally:
                group.cancel_scope.cancel()
                was_oldest = next(iter(groups)) is group
                del groups[group]
                if was_oldest and groups:
                    next(iter(groups)).start_soon(_keep_watch, groups)
    except ExceptionGroup as failures:
        failure = failures.exceptions[0] if len(failures.exceptions) == 1 else failures
    if failure is not None:
        raise failure


async def _keep_watch(groups: dict[TaskGroup, None]) -> None:
    while not is_stopping():
        await anyio.sleep(_TICK)
    for group in groups:
        group.cancel_scope.cancel()


def _transport(scope: Scope, receive: Receive) -> Any:
    if transport := getattr(getattr(receive, "__self__", None), "transport", None):
        return transport
    # Middleware has wrapped `receive`, so look among the server's connections.
    for connection in getattr(getattr(_server(), "server_state", None), "connections", ()):
        same_peer = scope.get("client") and scope["client"] == getattr(connection, "client", None)
        if same_peer or getattr(connection, "scope", None) is scope:
            return connection.transport
    return None


async def hang_up_if_stuck(scope: Scope, receive: Receive) -> None:
    """Close the connection now if it holds data that the client is not taking."""
    transport = _transport(scope, receive)
    if hasattr(transport, "abort") and transport.get_write_buffer_size():
        transport.abort()
        await anyio.sleep(0.01)  # For the server to notice, or it logs an unfinished response.
