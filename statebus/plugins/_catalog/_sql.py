"""One way to write SQL for both databases, and finding the one that a catalog is in.

A template marks its parameters with ``?``, and has the names of `_SQLITE` and `_POSTGRES` in
braces. Many rows travel as one JSON parameter: a statement for each would cost PostgreSQL a round
trip, and would have SQLite wait for the GIL while it holds the write lock.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import anyio.to_thread

from statebus.errors import MisuseError, SetupError, StoreError
from statebus.stores import Database, MemoryStore, Store, store_for
from statebus.values import dump_json

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")
Row = Sequence[Any]
Statement = tuple[str, Sequence[object]]
Target = str | os.PathLike[str]

_SQLITE = {"int": "INTEGER", "real": "REAL", "bool": "BOOLEAN", "time": "TEXT", "date": "TEXT"}
_POSTGRES = {
    "int": "bigint",
    "real": "float8",
    "bool": "boolean",
    "time": "timestamptz",
    "date": "date",
}


class Sql:
    """A database, and its dialect. ``{t}`` in a template is the start of each table's name."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.is_postgres = database.schema is not None
        self._names = dict(_POSTGRES if self.is_postgres else _SQLITE)
        self._names["t"] = f'"{database.schema}".' * self.is_postgres + "statebus_catalog_"
        # Threads of its own, so that a catalog that is catching up cannot use up the app's.
        self._threads = anyio.CapacityLimiter(4)

    def statement(self, template: str, *params: object) -> Statement:
        sql = template.format_map(self._names)
        return sql.replace("?", "%s") if self.is_postgres else sql, params

    def with_rows(self, template: str, columns: str, rows: Sequence[Row]) -> Statement:
        """Let ``{rows}`` be a table ``r``. A column is ``name`` for text, or ``name:type``."""
        picked = []
        for place, column in enumerate(columns.split()):
            name, _, kind = column.partition(":")
            if self.is_postgres:
                picked.append(f"(value ->> {place})::{_POSTGRES.get(kind, 'text')} AS {name}")
            else:
                picked.append(f"json_extract(value, '$[{place}]') AS {name}")
        source = "jsonb_array_elements(?::jsonb)" if self.is_postgres else "json_each(?)"
        table = f"(SELECT {', '.join(picked)} FROM {source}) AS r"
        return self.statement(template.replace("{rows}", table), dump_json(rows))

    async def read(self, template: str, *params: object) -> Sequence[Row]:
        return await self.database.read(*self.statement(template, *params))

    async def look_up(self, template: str, columns: str, rows: Sequence[Row]) -> Sequence[Row]:
        return await self.database.read(*self.with_rows(template, columns, rows)) if rows else []

    async def write(self, *templates: str) -> None:
        await self.database.write([self.statement(template) for template in templates])

    async def compute(self, work: Callable[..., T], *args: object) -> T:
        """Do plain Python work off the event loop."""
        return await anyio.to_thread.run_sync(work, *args, limiter=self._threads)


class Scratch(Database):
    """A SQLite database that goes when it is closed: in memory, or with "" in a nameless file."""

    def __init__(self, name: str = ":memory:") -> None:
        self._name = name
        self._db: Connection | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return "<Database in memory>"

    async def open(self) -> None:
        import sqlite3

        self._thread = anyio.CapacityLimiter(1)
        self._db = sqlite3.connect(self._name, isolation_level=None, check_same_thread=False)

    async def close(self) -> None:
        if self._db is not None:
            with anyio.CancelScope(shield=True):
                await self._call(lambda db: db.close())
            self._db = None

    async def read(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        return await self._call(lambda db: db.execute(sql, params).fetchall())

    async def write(self, statements: Sequence[Statement]) -> None:
        def transact(db: "Connection") -> None:
            with db:
                for sql, params in [("BEGIN", ()), *statements]:
                    db.execute(sql, params)

        await self._call(transact)

    async def _call(self, work: Callable[["Connection"], T]) -> T:
        return await anyio.to_thread.run_sync(partial(self._use, work), limiter=self._thread)

    def _use(self, work: Callable[["Connection"], T]) -> T:
        import sqlite3

        with self._lock:  # asyncio's own cancellation leaves a thread running.
            if self._db is None:
                raise MisuseError("the catalog is closed; use it while its bus is open")
            try:
                return work(self._db)
            except sqlite3.Error as error:
                raise StoreError(f"the temporary catalog failed: {error}") from error


def database_of(store: Store) -> Database | None:
    """Return the unopened database that holds a store, if there is one."""
    if isinstance(store, MemoryStore):
        return Scratch()
    make = getattr(store, "sql_database", None)
    return make() if make else None


def database_at(target: Target, *, create: bool = True) -> Database:
    store = store_for(target, create=create)
    if (database := database_of(store)) is None:
        raise SetupError(f"a catalog cannot be in {store!r}; give a SQLite path or PostgreSQL URL")
    return database
