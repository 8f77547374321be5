"""Two things that ASGI has no word for: the server is stopping, and hang up on this client.

uvicorn waits for open responses before it tells the app of a shutdown, and for a client to read
what was written before it lets go of the socket. A stream would hold it up for ever in both ways.
Under another server these functions find nothing, and that server's own deadlines apply.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import RunVar
from starlette.types import Receive, Scope

_TICK = 0.1
_SERVERS: RunVar[dict[str, "_Server"]] = RunVar("statebus servers, by their address")


class _Server:
    """A uvicorn server, or None for any other, and the work that must end when it stops."""

    def __init__(self, uvicorn: Any = None, serving: Any = None) -> None:
        self.groups: dict[TaskGroup, None] = {}
        self._uvicorn = uvicorn
        self._serving = serving

    @property
    def connections(self) -> Any:
        return self._uvicorn.server_state.connections if self._uvicorn else ()

    def is_gone(self) -> bool:
        return self._serving is not None and self._serving.cr_frame is None

    def is_stopping(self) -> bool:
        """Every way of shutting down closes the listeners just before it waits for responses.

        ``should_exit`` would not do: a request limit never sets it, and a lame duck serves on.
        """
        listeners = getattr(self._uvicorn, "servers", ())
        return bool(listeners) and not any(listener.is_serving() for listener in listeners)

    async def keep_watch(self) -> None:
        while not self.is_stopping():
            await anyio.sleep(_TICK)
        for group in self.groups:
            group.cancel_scope.cancel()


def _running_servers() -> Iterator[_Server]:
    """uvicorn gives an app no handle on its server, so find the task that is running it."""
    try:
        tasks = asyncio.all_tasks()
    except RuntimeError:  # The loop is trio's, which uvicorn does not run on.
        return
    for task in tasks:
        coroutine: Any = task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            if frame.f_code.co_name in ("serve", "main_loop", "shutdown"):
                owner = frame.f_locals.get("self")
                if hasattr(owner, "server_state") and hasattr(owner, "should_exit"):
                    yield _Server(owner, coroutine)
                    break
            coroutine = coroutine.cr_await


def _server_of(scope: Scope) -> _Server:
    """Return the server that took a request. It is looked for once for each address."""
    known = _SERVERS.get(None)
    if known is None:
        _SERVERS.set(known := {})
    address = scope.get("server")
    server = known.get(str(address))
    if server is None or server.is_gone():
        running = list(_running_servers())
        fitting = (s for s in running for c in s.connections if getattr(c, "server", 0) == address)
        server = known[str(address)] = next(fitting, running[0] if running else _Server())
    return server


@asynccontextmanager
async def until_shutdown(scope: Scope) -> AsyncIterator[TaskGroup]:
    """Give a task group that is cancelled when its block ends or the request's server stops.

    A server's oldest group keeps watch for all, and hands that on when it leaves.
    """
    server = _server_of(scope)
    groups, failure = server.groups, None
    try:
        async with anyio.create_task_group() as group:
            groups[group] = None
            if len(groups) == 1 or server.is_stopping():
                group.start_soon(server.keep_watch)
            try:
                yield group
            finally:
                group.cancel_scope.cancel()
                was_oldest = next(iter(groups)) is group
                del groups[group]
                if was_oldest and groups:
                    next(iter(groups)).start_soon(server.keep_watch)
    except ExceptionGroup as failures:
        failure = failures.exceptions[0] if len(failures.exceptions) == 1 else failures
    if failure is not None:
        raise failure


def _transport(scope: Scope, receive: Receive) -> Any:
    if transport := getattr(getattr(receive, "__self__", None), "transport", None):
        return transport
    # Middleware has wrapped `receive`, so look among the server's connections.
    for connection in _server_of(scope).connections:
        same_peer = scope.get("client") and scope["client"] == getattr(connection, "client", None)
        if same_peer or getattr(connection, "scope", None) is scope:
            return connection.transport
    return None


async def hang_up(scope: Scope, receive: Receive, only_if_stuck: bool) -> None:
    """Close the connection now. It is stuck if it holds data that the client is not taking."""
    transport = _transport(scope, receive)
    if hasattr(transport, "abort") and (not only_if_stuck or transport.get_write_buffer_size()):
        transport.abort()
        await anyio.sleep(0.01)  # For the server to notice, or it logs an unfinished response.
