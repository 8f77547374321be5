"""The server: who is signed in, what each user may reach, and the page."""

import os
import secrets
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from examples.assistant.agent import PERMISSIONS, agent
from statebus import Message, Session, StateBus
from statebus.plugins import Catalog, Worker
from statebus.web import Show, create_app

catalog = Catalog()
store = os.environ.get("STATEBUS_STORE", "assistant.db")
bus = StateBus(store, plugins=[Worker(agent, retries=2), catalog], permissions=PERMISSIONS, lease=6)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with bus:
        yield


app = FastAPI(lifespan=lifespan)


def login(token: str) -> Session:
    """A sign-in is kept in the store, so that every process hears of a sign-out."""
    return bus.session(f"login:{sha256(token.encode()).hexdigest()}")


@app.put("/user")
async def sign_in(user: Annotated[Literal["alice", "bob"], Body(embed=True)], response: Response):
    """A stand-in for your own sign-in: it asks for no password."""
    await login(token := secrets.token_urlsafe()).set_metadata(signed_in=user)
    response.set_cookie("token", token, max_age=30 * 86400, httponly=True)


@app.delete("/user")
async def sign_out(request: Request) -> None:
    await login(request.cookies.get("token", "")).delete()


@app.get("/user")
async def user_of(request: Request) -> str | None:
    info = await login(request.cookies.get("token", "")).info()
    return info and info.metadata["signed_in"]


async def authorize(request: Request, session_id: str | None, action: str) -> bool:
    """A chat's id begins with its owner's name, and a sub-agent's id with its chat's."""
    user = await user_of(request)
    return user is not None and (action == "list" or session_id.startswith(f"{user}."))


async def own_chats(request: Request) -> dict:
    return {"user": await user_of(request), "agent": "assistant"}


async def new_chat(request: Request, message: Message) -> dict:
    return {**await own_chats(request), "title": " ".join(message.text.split())[:80] or "Files"}


chat = create_app(
    bus,
    authorize,
    inbox=True,
    catalog=catalog,
    list_where=own_chats,
    new_metadata=new_chat,
    show=Show(metadata=["title"], errors=True),
    max_upload=10 * 2**20,
    heartbeat=2,  # Open streams are authorised again this often, so a sign-out ends them.
)
app.mount("/chat", chat)
app.mount("/", StaticFiles(directory=Path(__file__).with_name("dist"), html=True))
