"""The eventsourcing library. It blocks, and is called on the loop, which spares it a thread hop."""

import functools
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from benchmarks._logs import Log

NAME = "eventsourcing"


class Chat(Aggregate):
    def __init__(self, name: str) -> None:
        self.messages: list[dict[str, str]] = []

    @staticmethod
    def create_id(name: str) -> uuid.UUID:
        return uuid.uuid5(uuid.NAMESPACE_OID, name)

    @event("Added")
    def add(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})


@asynccontextmanager
async def sqlite(path: Path) -> AsyncIterator[Log]:
    chat_for = functools.cache(Chat)

    async def append(session: str, text: str) -> None:
        chat = chat_for(session)
        chat.add("user", text)
        app.save(chat)

    async def read(session: str) -> list[str]:
        chat = app.repository.get(Chat.create_id(session))
        return [message["content"] for message in chat.messages]

    env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)}
    with closing(Application(env=env)) as app:
        yield Log(append, read)
