"""An app with a worker in its lifespan, whose tool and reply tests can hold still."""

import os
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.routing import Mount

from statebus import StateBus, current_tool
from statebus.plugins import Worker
from statebus.web import create_app
from tests.engine.support import reached
from tests.web.support import anyone


async def work():
    tool = current_tool()
    await tool.progress("Working")
    await reached(tool.session, lambda state: "go" in state.variables)
    return f"Done by {os.getpid()}"


async def agent(turn):
    """Say "Half" and go on once the variable "go" is set, or else call `work` if asked to."""
    async for window in turn.steps({"work": work}):
        async with turn.reply() as reply:
            if window[-1].tool_results:
                await reply.text(f"Answered by {os.getpid()}")
            elif window[-1].text == "A tool":
                await reply.tool_call("work")
            else:
                await reply.text("Half")
                await reached(turn.session, lambda state: "go" in state.variables)
                await reply.text(f" and the rest by {os.getpid()}")


bus = StateBus(os.environ["STATEBUS_STORE"], plugins=[Worker(agent)], lease=600)


@asynccontextmanager
async def lifespan(app):
    async with bus:
        yield


alone = create_app(bus, anyone, inbox=True)
mounted = Starlette(routes=[Mount("/", alone)], lifespan=lifespan)
