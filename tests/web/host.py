"""An app for worker processes: the example's page over an agent that tests can hold still."""

import os
from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI
from fastapi.responses import FileResponse

from statebus import StateBus
from statebus.web import Show, create_app
from tests.conftest import ROOT
from tests.web.support import anyone

FIRST, SECOND = "Otters hold hands 🦦 ", "while they sleep.\nReally."


async def answer(turn, message, request):
    """Say FIRST, wait until the variable "go" is set, say SECOND, and call a tool if asked to."""
    async with turn.reply() as reply:
        await reply.thinking("Hm.")
        for piece in FIRST:
            await reply.text(piece)
        async with turn.session.watch(lambda state: "go" in state.variables) as values:
            async for go in values:
                if go:
                    break
        for piece in SECOND:
            await reply.text(piece)
            await anyio.sleep(0.003)
        if "tool" in message.text:
            await reply.tool_call("add", {"a": 2, "b": 3}, id="call_0")
    if "fail" in message.text:
        raise RuntimeError("the key sk-123 is wrong")
    for call in reply.tool_calls:
        await turn.run_tool(call, lambda a, b: str(a + b))
        await turn.set_variable("a/sum~", {"n": 5})


bus = StateBus(os.environ.get("STATEBUS_STORE"))
alone = create_app(
    bus, authorize=anyone, on_message=answer, show=Show(variables=True), max_upload=2**30
)


@asynccontextmanager
async def lifespan(app):
    async with bus:
        yield


def page():
    response = FileResponse(ROOT / "examples" / "fastapi_chat.html")
    response.set_cookie("chat", "s")
    return response


async def pass_on(request, call_next):
    return await call_next(request)


mounted, wrapped = FastAPI(lifespan=lifespan), FastAPI(lifespan=lifespan)
wrapped.middleware("http")(pass_on)
for host in (mounted, wrapped):
    host.mount("/chat", alone)
    host.get("/")(page)
