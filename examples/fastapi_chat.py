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

from statebus import Message, StateBus, Turn
from statebus.web import create_app

bus = StateBus(os.environ.get("STATEBUS_STORE", "chat.db"))


async def model(text: str):
    """Stands in for a provider's stream."""
    for word in f"You said: {text}. Reload the page now, and this reply goes on growing.".split():
        await anyio.sleep(0.1)
        yield f"{word} "


async def answer(turn: Turn, message: Message, request: Request) -> None:
    async with turn.reply() as reply:
        async for piece in model(message.text):
            await reply.text(piece)
        if "save" in message.text:
            await reply.tool_call("save_note", {"text": message.text})
    await run_tools(turn, request)


async def run_tools(turn: Turn, request: Request) -> None:
    """Also runs when a call is approved after a restart, or after Stop."""

    async def save_note(text: str) -> str:
        await turn.set_variable("note", text)
        return "Saved."

    for call in (await turn.snapshot()).pending_calls:
        await turn.set_permissions(mode="ask")
        await turn.run_tool(call, save_note)


def authorize(request: Request, session_id: str | None, action: str) -> bool:
    """Each browser has one session, whose id is a secret in its cookie."""
    return session_id is not None and session_id == request.cookies.get("chat")


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with bus:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/chat", create_app(bus, authorize=authorize, on_message=answer, on_resume=run_tools))


@app.get("/")
def page(request: Request) -> FileResponse:
    response = FileResponse(Path(__file__).with_suffix(".html"))
    response.set_cookie("chat", request.cookies.get("chat") or secrets.token_urlsafe())
    return response
