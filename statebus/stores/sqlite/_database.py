"""A plugin's connections to a SQLite file, which to other connections look like another store's."""

import os
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from statebus.errors import MisuseError
from statebus.stores._base import FORMAT_VERSION
from statebus.stores._database import Database, Statement
from statebus.stores.sqlite._batching import each
from statebus.stores.sqlite._file import File
from statebus.stores.sqlite._threads import Reader, Writer, stop
from statebus.stores.sqlite._wal import wipe_any


class _AnyFile(File):
    """A file that need not hold a store, and so has nothing to upgrade."""

    def stored_format(self, db: Connection) -> int:
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()  # See `Locks.hold_index`.
        return FORMAT_VERSION

    def connect_reader(self) -> Connection:
        db = self.connect()
        db.execute("PRAGMA query_only = ON")
        return db


class SQLiteDatabase(Database):
    def __init__(self, path: Path, timeout: float, create: bool) -> None:
        self._options = path, timeout, create
        self._open: tuple[File, Reader, Writer] | None = None
        self._pid = 0

    def __repr__(self) -> str:
        return f"<Database {str(self._options[0])!r}>"

    async def open(self) -> None:
        await self.close()
        file = _AnyFile(*self._options)
        self._open, self._pid = (file, Reader(file, file.connect_reader), Writer(file)), os.getpid()
        try:
            await self._open[2].connect()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        parts, self._open = self._open, None
        if parts is not None and self._pid == os.getpid():
            parts[0].closing.set()
            await stop(*parts[1:])

    async def read(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        return await self._parts()[1].call(_read, sql, params)

    async def write(self, statements: Sequence[Statement]) -> None:
        await self._parts()[2].call(_write, tuple(statements))

    async def wipe(self) -> bool:
        file, _, writer = self._parts()
        return await writer.call(wipe_any, file)

    def _parts(self) -> tuple[File, Reader, Writer]:
        if self._open is None or self._pid != os.getpid():
            raise MisuseError(f"{self!r} is not open in this process. Open it first.")
        return self._open


@each
def _read(db: Connection, sql: str, params: Sequence[object]) -> list[tuple[Any, ...]]:
    return db.execute(sql, params).fetchall()


@each
def _write(db: Connection, statements: Sequence[Statement]) -> None:
    for sql, params in statements:
        db.execute(sql, params).fetchall()
