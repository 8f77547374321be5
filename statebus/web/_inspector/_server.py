"""Serving the inspector on loopback, inside an event loop that has other work."""

import contextlib
import errno
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

import anyio
import uvicorn
from starlette.types import ASGIApp

from statebus import StateBus
from statebus.errors import SetupError
from statebus.plugins._catalog import finder_of
from statebus.web._inspector._app import Chat, inspector_app

_HOST = "127.0.0.1"
_DEFAULT_PORT = 8765


@contextlib.asynccontextmanager
async def serve(
    bus: StateBus, port: int | None = None, chat: Chat | None = None
) -> AsyncIterator[str]:
    """Serve the page during the block, and give its URL, which holds a new token.

    With no ``port`` it takes the default one, or a free one if that is in use. It needs asyncio.
    """
    token = secrets.token_urlsafe(24)
    with _listen(port) as listener:
        async with finder_of(bus) as finder, anyio.create_task_group() as tasks:
            server = _Server(_config(inspector_app(bus, finder, token, chat)))
            tasks.start_soon(server.serve_until_stopped, listener)
            try:
                yield f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}"
            finally:
                server.should_exit = True


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )


class _Server(uvicorn.Server):
    async def serve_until_stopped(self, listener: socket.socket) -> None:
        with anyio.CancelScope(shield=True):
            await self.serve([listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command, which has a bus to close too."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first: an event stream never ends by itself, and uvicorn would wait for it."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno or errno.EADDRNOTAVAIL)
        raise SetupError(
            f"cannot listen on port {port}: {reason}; give another --port, or 0 for any free one"
        ) from None
