"""One blocking INSERT and one commit for each message: what the disk allows a lone writer."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from benchmarks._logs import Log

NAME = "sqlite3, a commit each"


@asynccontextmanager
async def sqlite(path: Path) -> AsyncIterator[Log]:
    async def append(session: str, text: str) -> None:
        db.execute("INSERT INTO log VALUES (?, ?)", (session, text))

    async def read(session: str) -> list[str]:
        return [text for (text,) in db.execute("SELECT text FROM log WHERE id = ?", (session,))]

    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE IF NOT EXISTS log (id TEXT, text TEXT)"
        )
        yield Log(append, read)
