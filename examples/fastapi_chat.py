"""A chat page that survives a reload, a second tab and a restart of the server.

    uvicorn examples.fastapi_chat:app

The model is a script, so no key is needed. Ask it to "save" something to see a tool approval.
"""

import os
import secrets
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse

from statebus import Message, Reply, StateBus, Turn, current_tool
from statebus.plugins import Worker
from statebus.web import create_app


async def save_note(text: str) -> str:
    await current_tool().turn.set_variable("note", text)
    return "Saved."


async def agent(turn: Turn) -> None:
    await turn.set_permissions(mode="ask")
    async for window in turn.steps({"save_note": save_note}):
        async with turn.reply() as reply:
            await model(window, reply)


async def model(window: list[Message], reply: Reply) -> None:
    """Stands in for a provider."""
    if window[-1].tool_results:
        await reply.text("Anything else?")
        return
    said = [message for message in window if message.source.kind == "user"][-1]
    text = said.text or f"{len(said.attachments)} file(s)"
    for word in f"You said: {text}. Reload the page now, and this reply goes on growing.".split():
        await anyio.sleep(0.1)
        await reply.text(f"{word} ")
    if "save" in text:
        await reply.tool_call("save_note", {"text": text})


bus = StateBus(os.environ.get("STATEBUS_STORE", "chat.db"), plugins=[Worker(agent)])


def authorize(request: Request, session_id: str | None, action: str) -> bool:
    """Each browser has one session, whose id is a secret in its cookie."""
    return session_id is not None and session_id == request.cookies.get("chat")


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with bus:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/chat", create_app(bus, authorize=authorize, inbox=True, max_upload=20 * 2**20))


@app.get("/")
def page(request: Request) -> FileResponse:
    # A page from the browser's cache would come without the cookie.
    response = FileResponse(
        Path(__file__).with_suffix(".html"), headers={"cache-control": "no-store"}
    )
    session_id = request.cookies.get("chat") or secrets.token_urlsafe()
    response.set_cookie("chat", session_id, max_age=365 * 24 * 3600)
    return response
