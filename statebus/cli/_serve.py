"""``statebus serve``, and what the demo shares with it."""

import asyncio
import importlib.util
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import anyio
import click

from statebus.cli._options import store_option
from statebus.cli._output import say
from statebus.cli._running import run
from statebus.cli._store import existing_bus
from statebus.errors import SetupError

Args = TypeVarTuple("Args")

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="The page's port on 127.0.0.1; 0 takes a free one.  [default: 8765, or a free one]",
)


@click.command()
@store_option()
@port_option
def serve(store: str, port: int | None) -> None:
    """Serve the inspector: a live page of the sessions in a store that already exists."""
    require_web_extra()
    run(until_signalled, _serve, store, port)


async def _serve(store: str, port: int | None) -> None:
    from statebus.web import _inspector as inspector

    async with existing_bus(store) as bus, inspector.serve(bus, port) as url:
        say(f"Inspector: {url}")
        say("Anyone on this machine with that link can read and steer sessions. Ctrl-C stops it.")
        await anyio.sleep_forever()


def require_web_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("starlette", "uvicorn")):
        raise SetupError(
            "the page needs the web extra; install statebus again from its path or git URL with "
            "[web], or run: pip install starlette uvicorn"
        )


async def until_signalled(body: Callable[[*Args], Awaitable[object]], *args: *Args) -> bool:
    """Run ``body``, cancel it on Ctrl-C or SIGTERM, and return whether that happened."""
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:
        # Not anyio's signal receiver, which Windows lacks.
        handlers = {
            number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(scope.cancel))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            await body(*args)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return scope.cancel_called
