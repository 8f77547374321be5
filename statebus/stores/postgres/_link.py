"""psycopg, as the pool sees it."""

import os
import random
import selectors
import socket
from asyncio import sleep
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from statebus.errors import SetupError, StoreError, StoreUnavailableError
from statebus.stores._pool import Link, Server

Row = tuple[Any, ...]

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

# A failure to connect has no SQLSTATE, only the server's or PgBouncer's words.
_LOGIN_FAILURES = (
    "authentication failed",
    "no password supplied",
    "does not exist",
    "no such database",
    "no such user",
    "no pg_hba.conf entry",
    "permission denied for database",
    "not permitted to log in",
)


class PostgresLink(Link):
    def __init__(self, connection: psycopg.AsyncConnection[Row]) -> None:
        self._connection = connection

    async def fetch(self, sql: str, params: Sequence[object] | None = None) -> list[Row]:
        """Run a statement as its own transaction. Without ``params`` it may be several."""
        for _ in range(30):
            # This happens only where the database's default isolation is above read committed.
            with suppress(psycopg.errors.SerializationFailure):
                return await self._fetch(sql, params)
            await sleep(random.uniform(0, 0.005))
        return await self._fetch(sql, params)

    async def _fetch(self, sql: str, params: Sequence[object] | None) -> list[Row]:
        cursor = await self._connection.execute(sql.encode(), params, binary=params is not None)
        return await cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    async def notices(self, seconds: float) -> list[str]:
        """Wait that long for notifications, and return the payloads of the first to arrive."""
        arriving = self._connection.notifies(timeout=seconds, stop_after=1)
        return [notice.payload async for notice in arriving]

    async def is_stale(self) -> bool:
        # An idle server says nothing but goodbye.
        if self._connection.closed:
            return True
        with _Selector() as selector:
            selector.register(self._connection.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))

    def sever(self) -> None:
        # Cancelling the task instead would have psycopg wait for the silent server to cancel too.
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        await self._connection.close()


class PostgresServer(Server[PostgresLink]):
    def check_options(self) -> None:
        with suppress(psycopg.Error):
            conninfo_to_dict(self.url.for_driver())
            return
        raise SetupError(
            f"The URL for {self.url} has an option that is not known. Give libpq's options, or "
            "schema, timeout, pool_size and poll_interval."
        )

    async def connect(self) -> PostgresLink:
        connection = await psycopg.AsyncConnection.connect(
            self.url.for_driver(),
            autocommit=True,
            prepare_threshold=None,  # A prepared statement would not survive PgBouncer.
            client_encoding="UTF8",
            fallback_application_name="statebus",
        )
        return PostgresLink(connection)

    def refusal(self, error: Exception) -> tuple[type[StoreError], str] | None:
        if not isinstance(error, psycopg.Error):
            return None
        state = error.sqlstate or ""
        if state.startswith("28") or (not state and any(w in str(error) for w in _LOGIN_FAILURES)):
            return StoreError, "Check the user, the password and the database in the URL."
        if not state and not isinstance(error, psycopg.OperationalError | psycopg.InterfaceError):
            return StoreError, "Check the URL's options and the values that were passed."
        # Only an ERROR proves a rollback. A connection can be ended just after its commit.
        if error.diag.severity_nonlocalized != "ERROR" or state.startswith("08"):
            return None
        if state == "53100":
            return StoreError, "Free some space on the server's disk and try again."
        if state.startswith(("40", "53", "55", "57")) or state == "25006":
            return StoreUnavailableError, "Check that it is a healthy primary, then try again."
        return StoreError, "Check the schema and the user's privileges on it."
