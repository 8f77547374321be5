"""One face for everything that stores conversations, so that each does the same work."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks._measure import database, expect, now
from statebus import Message, StateBus


class Log(NamedTuple):
    """``append(session, text)`` builds a user message and returns once that is stored.

    ``read(session)`` returns the text of every message.
    """

    append: Callable[[str, str], Awaitable[object]]
    read: Callable[[str], Awaitable[list[str]]]


#: Opens the log at a path or a URL.
Opener = Callable[[Any], AbstractAsyncContextManager[Log]]


@asynccontextmanager
async def statebus(target: Any) -> AsyncIterator[Log]:
    async def append(session: str, text: str) -> None:
        await bus.session(session).add_message(Message.user(text))

    async def read(session: str) -> list[str]:
        return [message.text for message in (await bus.session(session).snapshot()).messages]

    async with StateBus(target) as bus:
        yield Log(append, read)


async def write(log: Log, sessions: Sequence[str], lines: Sequence[str]) -> None:
    """Append the lines to all sessions at once, and to each one at a time."""

    async def one(session: str) -> None:
        for line in lines:
            await log.append(session, line)

    await asyncio.gather(*map(one, sessions))


async def append_rate(
    log: Log, sessions: Sequence[str], lines: list[str], warm_up: int = 1
) -> float:
    """Return appends a second. The first lines, which create and connect, are not timed."""
    await write(log, sessions, lines[:warm_up])
    start = now()
    await write(log, sessions, lines[warm_up:])
    seconds = now() - start
    expect("the stored texts", await log.read(sessions[-1]), lines)
    return len(sessions) * (len(lines) - warm_up) / seconds


async def check_durability(name: str, opener: Opener) -> None:
    """Ask each SQLite connection that wrote, as it closes, how it was set."""
    settings = set()
    connect = sqlite3.connect

    class Audited(sqlite3.Connection):
        def close(self) -> None:
            if self.total_changes:
                asked = (self.execute(f"PRAGMA {key}") for key in ("journal_mode", "synchronous"))
                settings.add(tuple(cursor.fetchall()[0][0] for cursor in asked))
            super().close()

    def audited(*args: Any, **options: Any) -> sqlite3.Connection:
        return connect(*args, **options, factory=Audited)

    with patch("sqlite3.connect", audited), database() as path:
        async with opener(path) as log:
            await log.append("audit", "text")
    expect(f"journal_mode and synchronous (2 is FULL) of {name}", settings, {("wal", 2)})
