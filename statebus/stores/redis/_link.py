"""redis-py, as the pool sees it."""

import asyncio
import re
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions
from redis.asyncio import ConnectionPool

from statebus.errors import SetupError, StoreError, StoreUnavailableError
from statebus.stores._pool import Link, Server
from statebus.stores.redis._lua import Script

Argument = str | bytes | int | float
_TEXTUAL = (str, int, float)

# The pool has the deadlines, and replies are read as RESP2 sends them.
_FIXED = {"protocol": 2, "decode_responses": False, "socket_timeout": None, "encoding": "utf-8"}
_ON_A_CLUSTER = (
    "On a cluster, give a prefix with a hash tag, such as {statebus}, and the address of the node "
    "that holds its slot."
)
_PASSING = (
    exceptions.BusyLoadingError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.TryAgainError,
)
_DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)
_DENIED_IN_SCRIPT = re.compile("The user executing the script|ACL failure in script")
_ELSEWHERE = (exceptions.AskError, exceptions.ClusterCrossSlotError)
# Where redis-py has no class for an error, which varies by version, its code stays in the text.
_PASSING_CODE = re.compile("BUSY|MISCONF|NOREPLICAS|MASTERDOWN|CLUSTERDOWN|TRYAGAIN")
_ELSEWHERE_CODE = re.compile("CROSSSLOT|MOVED|ASK")

#: A command is sent in chunks of about this many bytes, and other tasks run between them.
_CHUNK_BYTES = 2**17


class RedisLink(Link):
    """One connection."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._deadline: asyncio.Timeout | None = None
        self._subscribed = self._severed = False

    async def evaluate(self, script: Script, keys: Sequence[str], args: Sequence[Argument]) -> Any:
        with suppress(exceptions.NoScriptError):
            return await self.command("EVALSHA", script.sha, len(keys), *keys, *args)
        return await self.command("EVAL", script.text, len(keys), *keys, *args)

    async def command(self, *words: Argument) -> Any:
        await self._severably(self._send(words))
        return await self._severably(self._connection.read_response())

    async def _send(self, words: Sequence[Argument]) -> None:
        # redis-py's health check is a PING that must come between commands, and must be answered
        # with PONG, which a subscribed connection never says.
        for n, chunk in enumerate(_pack(words)):
            if n:
                await asyncio.sleep(0)
            check = not n and not self._subscribed
            await self._connection.send_packed_command(chunk, check_health=check)

    async def subscribe(self, channel: str) -> None:
        await self.command("SUBSCRIBE", channel)
        self._subscribed = True

    async def message(self, seconds: float) -> Any:
        """Wait that long for the next thing that a subscriber is sent."""
        return await self._severably(self._connection.read_response(timeout=seconds))

    async def _severably(self, step: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(0 if self._severed else None) as self._deadline:
                return await step
        finally:
            self._deadline = None

    async def is_stale(self) -> bool:
        connection = self._connection
        can_read = getattr(connection, "can_read", None) or connection.can_read_destructive
        try:
            return not connection.is_connected or bool(await can_read())
        except (exceptions.RedisError, OSError):
            return True

    def sever(self) -> None:
        self._severed = True
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)


class RedisServer(Server[RedisLink]):
    """The server that a URL names."""

    def read_options(self) -> int:
        """Check the URL's options, and return the number of its database."""
        with suppress(ValueError, TypeError, exceptions.RedisError):
            self._factory = ConnectionPool.from_url(self.url.for_driver(), **_FIXED)
            options = self._factory.connection_kwargs
            options.update(_FIXED)
            # redis-py has a default of its own, which may be shorter than the store's timeout.
            options.setdefault("socket_connect_timeout", self.timeout)
            if self.url.scheme == "rediss":  # redis-py 5 does not check the name by default.
                options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
            database = int(self._new_connection().db)
            if re.fullmatch(r"/?[0-9]*/?", self.url.path):
                return database
        raise SetupError(
            f"The URL for {self.url} has a port, database number or option that is not valid. Give "
            "redis-py's options, or prefix, timeout and pool_size."
        )

    def _new_connection(self) -> Any:
        return self._factory.connection_class(**self._factory.connection_kwargs)

    async def connect(self) -> RedisLink:
        connection = self._new_connection()
        link = RedisLink(connection)
        try:
            await connection.connect()
        except BaseException:
            await link.close()
            raise
        return link

    def refusal(self, error: Exception) -> tuple[type[StoreError], str] | None:
        text = str(error)
        if isinstance(error, _DENIED) or _DENIED_IN_SCRIPT.search(text):
            return StoreError, "Check the user and the password in the URL, and their ACL."
        if isinstance(error, _PASSING) or _PASSING_CODE.match(text):
            return StoreUnavailableError, "Check that it is a healthy primary, then try again."
        if isinstance(error, _ELSEWHERE) or _ELSEWHERE_CODE.match(text):
            return StoreError, _ON_A_CLUSTER
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreError, "Raise maxmemory, or delete or expire some sessions."
        if isinstance(error, exceptions.ResponseError | exceptions.DataError):
            return StoreError, "Check the server, and that nothing else writes under the prefix."
        return None


def _pack(words: Sequence[Argument]) -> Iterator[bytes]:
    """Yield a command in chunks. redis-py packs it whole, which stalls the loop if it is long."""
    chunk = bytearray(b"*%d\r\n" % len(words))
    for word in words:
        data = str(word).encode() if isinstance(word, _TEXTUAL) else word
        if len(chunk) + len(data) < _CHUNK_BYTES:
            chunk += b"$%d\r\n%b\r\n" % (len(data), data)
            continue
        yield bytes(chunk) + b"$%d\r\n" % len(data)
        for start in range(0, len(data), _CHUNK_BYTES):
            yield bytes(data[start : start + _CHUNK_BYTES])
        chunk = bytearray(b"\r\n")
    yield bytes(chunk)
