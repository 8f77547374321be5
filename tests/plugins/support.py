from contextlib import asynccontextmanager

import anyio

from statebus import StateBus


@asynccontextmanager
async def running(target, *plugins, **options):
    """A bus with plugins, on which a message costs a token a character. No handler may fail."""
    failures = []
    options.setdefault("count_tokens", lambda message: len(message.text))
    async with StateBus(
        target, plugins=plugins, on_error=lambda error, _: failures.append(error), **options
    ) as bus:
        yield bus
    assert not failures, failures


async def until(test):
    with anyio.fail_after(30):
        while not test():
            await anyio.sleep(0.005)
