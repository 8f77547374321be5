"""psycopg, as the pool sees it."""

import asyncio
import random
import secrets
import selectors
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import anyio
import psycopg
from psycopg.abc import ConnDict
from psycopg.adapt import Dumper
from psycopg.conninfo import conninfo_attempts_async, conninfo_to_dict

from statebus.errors import SetupError, StoreError, StoreUnavailableError
from statebus.stores._pool import Link, Server
from statebus.stores._remote import RECORDS_AT_ONCE
from statebus.stores._url import ServerUrl
from statebus.stores.postgres._sql import READ_COMMITTED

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

_CANCEL_SECONDS = 2
_CANCEL = """
SELECT pg_cancel_backend(pid) FROM pg_stat_activity
WHERE state = 'active' AND starts_with(query, %s)
"""

_BYTEA = psycopg.postgres.types["bytea"]
_LENGTH = struct.Struct("!i").pack


class Blobs(NamedTuple):
    """A ``bytea[]`` argument. psycopg's own way with a long list would stall the event loop."""

    packed: bytes

    @classmethod
    async def of(cls, items: Sequence[bytes]) -> Self:
        # The header: one dimension, no nulls, the items' type, how many, and the first index.
        chunks = [struct.pack("!5i", 1, 0, _BYTEA.oid, len(items), 1)]
        for start in range(0, len(items), RECORDS_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            some = items[start : start + RECORDS_AT_ONCE]
            parts = [b""] * (2 * len(some))
            parts[::2], parts[1::2] = map(_LENGTH, map(len, some)), some
            chunks.append(b"".join(parts))
        return cls(b"".join(chunks))


class _BlobsDumper(Dumper):
    format = psycopg.pq.Format.BINARY
    oid = _BYTEA.array_oid

    def dump(self, obj: Blobs) -> bytes:
        return obj.packed


class PostgresLink(Link):
    """One connection.

    A backend that is waiting does not notice a closed socket, and would keep its place on the
    server. So a request that is abandoned is also cancelled. A server is sent the protocol's own
    message for that. A pooler is not, because PgBouncer 1.18 exits if the sender of one hangs up
    before it is answered. There each statement starts with a tag, by which a second connection
    finds its backend.
    """

    def __init__(
        self, connection: psycopg.AsyncConnection[Row], server: "PostgresServer", attempt: ConnDict
    ) -> None:
        self._connection = connection
        self._server = server
        self._attempt = attempt
        self._tag = f"/* {secrets.token_hex(8)} */ "
        self._cancelling: asyncio.Task[None] | None = None
        self._cancel_scope = anyio.CancelScope()
        self._canceller: PostgresLink | None = None
        self._unreplicated = False
        connection.adapters.register_dumper(Blobs, _BlobsDumper)
        connection.add_notice_handler(self._on_notice)

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.source_function == "SyncRepWaitForLSN":
            self._unreplicated = True

    async def fetch(self, sql: str, params: Sequence[object] | None = None) -> list[Row]:
        """Run a statement, as its own transaction if none is open. With no ``params``, several."""
        # To repeat a statement of an open transaction would hide that it has been rolled back.
        is_alone = self._connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
        for _ in range(30 if is_alone else 0):
            # This happens only where the database's default isolation is above read committed.
            with suppress(psycopg.errors.SerializationFailure):
                return await self._fetch(sql, params)
            await asyncio.sleep(random.uniform(0, 0.005))
        return await self._fetch(sql, params)

    async def fetch_unless_locked(
        self, sql: str, params: Sequence[object] | None
    ) -> list[Row] | None:
        """Like `fetch`, but return None if the statement was undone by a lock timeout."""
        with suppress(psycopg.errors.LockNotAvailable):
            return await self.fetch(sql, params)
        return None

    async def _fetch(self, sql: str, params: Sequence[object] | None) -> list[Row]:
        query = (sql if self._server.takes_cancel_requests else self._tag + sql).encode()
        if sql.startswith(READ_COMMITTED):
            # Two statements share a round trip only if psycopg quotes the values into them.
            cursor: psycopg.AsyncCursor[Row] = psycopg.AsyncClientCursor(self._connection)
            (await cursor.execute(query, params)).nextset()
        else:
            cursor = await self._connection.execute(query, params, binary=params is not None)
        if self._unreplicated:
            raise ConnectionError("the wait for a synchronous standby was cancelled")
        return await cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    async def detect_pooler(self) -> None:
        """Find out how requests are to be cancelled. A pooler gives each client a made-up pid."""
        [(pid,)] = await self.fetch("SELECT pg_backend_pid()")
        # Before libpq 17, the message needs a thread, which a silent server could hold for ever.
        self._server.takes_cancel_requests = (
            pid == self._connection.info.backend_pid and psycopg.capabilities.has_cancel_safe()
        )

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
        running = self._connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE
        if running and self._cancelling is None:
            self._cancelling = asyncio.create_task(self._cancel())
            return
        self._cancel_scope.cancel()
        self._shut_down()
        if self._canceller is not None:
            self._canceller._shut_down()

    async def _cancel(self) -> None:
        loop = asyncio.get_running_loop()
        loop.call_soon(self._shut_down)  # Only an open connection can begin a cancellation.
        timer = loop.call_later(min(self._server.timeout / 2, _CANCEL_SECONDS), self.sever)
        try:
            with suppress(psycopg.Error):
                with self._cancel_scope:
                    if self._server.takes_cancel_requests:
                        await self._connection.cancel_safe()
                    else:
                        self._canceller = await self._server.connect_to(self._attempt)
                if self._canceller is not None and not self._cancel_scope.cancel_called:
                    await self._canceller.fetch(_CANCEL, [self._tag])
        finally:
            timer.cancel()
            if self._canceller is not None:
                await self._canceller.close()

    def _shut_down(self) -> None:
        # Cancelling the request's task instead would have psycopg wait for a silent server. The
        # socket is borrowed and not duplicated, because on Windows it is no file descriptor.
        with suppress(OSError, psycopg.Error):
            borrowed = socket.socket(fileno=self._connection.fileno())
            try:
                borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()

    async def close(self) -> None:
        await self._connection.close()
        if self._cancelling is not None:
            await self._cancelling


class PostgresServer(Server[PostgresLink]):
    """The hosts of one URL."""

    def __init__(self, url: ServerUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        #: The addresses that did not answer when they were last tried. They are now tried last.
        self._silent: set[str] = set()
        self.takes_cancel_requests = False

    def check_options(self) -> None:
        with suppress(psycopg.Error):
            conninfo_to_dict(self.url.for_driver())
            return
        raise SetupError(
            f"The URL for {self.url} has an option that is not known. Give libpq's options, or "
            "schema, timeout, pool_size and poll_interval."
        )

    async def connect(self) -> PostgresLink:
        """Try each address of each host, with an equal share of the time that is left."""
        deadline = anyio.current_time() + self.timeout
        attempts = await conninfo_attempts_async(conninfo_to_dict(self.url.for_driver()))
        attempts.sort(key=lambda attempt: _address(attempt) in self._silent)
        failures = []
        for tried, attempt in enumerate(attempts):
            share = (deadline - anyio.current_time()) / (len(attempts) - tried)
            address = _address(attempt)
            try:
                with anyio.fail_after(share):
                    link = await self.connect_to(attempt)
            except (TimeoutError, psycopg.errors.ConnectionTimeout):
                self._silent.add(address)
                failures.append(f"no answer in time from {address} (timeout={self.timeout:g})")
            except psycopg.OperationalError as error:
                failures.append(str(error))
            else:
                self._silent.discard(address)
                return link
        raise psycopg.OperationalError("; ".join(failures))

    async def connect_to(self, attempt: ConnDict) -> PostgresLink:
        options: dict[str, Any] = {"fallback_application_name": "statebus", **attempt}
        options["client_encoding"] = "UTF8"
        try:
            # A prepared statement would not survive PgBouncer.
            connection = await psycopg.AsyncConnection.connect(
                autocommit=True, prepare_threshold=None, **options
            )
        except psycopg.InterfaceError as error:
            if "ProactorEventLoop" not in str(error):
                raise
            raise SetupError(
                "psycopg cannot run on ProactorEventLoop, the default event loop on Windows. Call "
                "asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy()) first, or "
                "pass loop_factory=asyncio.SelectorEventLoop to asyncio.run."
            ) from None
        return PostgresLink(connection, self, attempt)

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


def _address(attempt: ConnDict) -> str:
    host = attempt.get("hostaddr") or attempt.get("host") or "the default host"
    return f"{host}:{attempt['port']}" if attempt.get("port") else str(host)
