"""The Redis store."""

import math
import re
import struct
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from statebus.errors import CorruptLogError, SetupError
from statebus.stores._base import Append, Head, Listing, Page
from statebus.stores._common import check_format, no_store, not_open, parse_position
from statebus.stores._gather import Range
from statebus.stores._pool import Pool
from statebus.stores._remote import RemoteStore
from statebus.stores._url import ServerUrl
from statebus.stores.redis import _scripts
from statebus.stores.redis._link import Argument, RedisLink, RedisServer

_PREFIX = re.compile(r"(?=.{1,100}\Z)[\w.:/-]*(\{[\w.:/-]+\}[\w.:/-]*)?")
_RECORD_HEADER = struct.Struct(">dI")


class RedisStore(RemoteStore[RedisLink]):
    """Keeps each session in a Redis stream, on asyncio. It is as durable as its server.

    Each option but ``create`` may also be given in the URL's query. Keys start with ``prefix``,
    which is "statebus" unless given. ``timeout`` (10 seconds) bounds each connection attempt and
    request. ``pool_size`` (4) connections serve reads and leases, two more commit, and one listens.
    """

    def __init__(
        self,
        url: str,
        *,
        prefix: str | None = None,
        create: bool = True,
        timeout: float | None = None,
        pool_size: int | None = None,
    ) -> None:
        address = ServerUrl(url, ("redis", "rediss"))
        self._prefix = address.take("prefix", prefix, "statebus")
        if not _PREFIX.fullmatch(self._prefix):
            raise SetupError(
                "A prefix is 1 to 100 letters, digits and _ - . : /, with at most one {hash-tag}."
            )
        address.take("protocol", None, "")  # The link always speaks RESP2.
        server = RedisServer(address, address.take_number("timeout", timeout, 10))
        super().__init__(server, pool_size, create)
        # All databases share one set of channels.
        self._channel = f"{self._prefix}:moved:{server.read_options()}"
        self._keys = (f"{self._prefix}:format", f"{self._prefix}:recent")

    def __repr__(self) -> str:
        return f"RedisStore({str(self._server.url)!r}, prefix={self._prefix!r})"

    async def _run(
        self,
        script: _scripts.Script,
        *args: Argument,
        commits: bool = False,
        order: Hashable = None,
    ) -> Any:
        return await self._pool(commits).run(
            lambda link: link.evaluate(script, self._keys, (self._channel, *args)),
            commits=commits,
            order=order,
        )

    async def _fetch_ranges(self, link: RedisLink, ranges: Sequence[Range]) -> list[Any]:
        args = (self._channel, *(part for wanted in ranges for part in wanted))
        return list(await link.evaluate(_scripts.READ, self._keys, args))

    async def _prepare(self) -> None:
        where = f"{self._server.url} (prefix {self._prefix})"
        found = await self._run(_scripts.OPEN, int(self._create))
        if found is None:
            raise no_store(where)
        check_format(found.decode(errors="replace"), where)

    async def append(self, appends: Sequence[Append]) -> list[bool]:
        args: list[Argument] = []
        for one in appends:
            header = (
                f"{one.log_id} {one.expected} {len(one.records)} {one.writer:x}.{one.commit_id:x} "
                f"{one.created_at} {one.metadata is not None:d} {' '.join(one.labels)}"
            )
            args += (one.session_id, header, *one.records)
            if one.metadata is not None:
                args.append(one.metadata)
        return [flag == ord("1") for flag in await self._run(_scripts.APPEND, *args, commits=True)]

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        log_id, seq, length, packed = await self._read_range(session_id, after, limit)
        if log_id is None and not length:
            return None
        if log_id is None or seq is None:
            raise self._damaged(session_id, 1, "its head is missing")
        # A reader of records finds a gap by itself. One that is up to date would never look.
        if length != seq and (after >= seq or length > seq):
            missing = await self._run(_scripts.FIRST_MISSING, session_id)
            problem = f"it holds {length} of {seq} records, and lacks record {missing}"
            raise self._damaged(session_id, missing, problem)
        return Page(log_id.decode(), seq, list(_unpack(packed)))

    def _damaged(self, session_id: str, seq: int, problem: str) -> CorruptLogError:
        return CorruptLogError(
            f"Session {session_id!r} in {self._server.url} is damaged: {problem}. Set "
            "maxmemory-policy to noeviction, and restore a backup or delete the session.",
            session_id,
            seq,
        )

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        ids = list(session_ids)
        found = (await self._run(_scripts.HEADS, *ids)).decode().split(",")
        pairs = ((id, head.split(" ")) for id, head in zip(ids, found, strict=False) if head)
        return {id: Head(log_id, int(seq)) for id, (log_id, seq) in pairs}

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        if self._pools is None:
            raise not_open(self)
        own = Pool(self._server, 1, reconnect=False)
        try:
            await own.run(lambda link: link.command("SUBSCRIBE", self._channel))
            moved(None)
            while True:
                message = await own.run(lambda link: link.message(self._server.timeout / 2))
                if message is None:  # Silence may be a dead connection.
                    message = await own.run(lambda link: link.command("PING"))
                if message[0] == b"message":
                    for session_id in message[2].decode(errors="replace").split("\0"):
                        moved(session_id)
        finally:
            await own.close(grace=0)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        data: bytes | None = await self._run(_scripts.READ_CHECKPOINT, session_id)
        return data

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        await self._run(_scripts.WRITE_CHECKPOINT, session_id, log_id, data)

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        millis, order = max(0, math.ceil(seconds * 1000)), (session_id, owner)
        return bool(await self._run(_scripts.LEASE, session_id, owner, millis, order=order))

    async def release(self, session_id: str, owner: str) -> None:
        await self.lease(session_id, owner, 0)

    async def describe(self, session_id: str) -> Listing | None:
        row = await self._run(_scripts.DESCRIBE, session_id)
        return _listing(row) if row else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        rows = await self._run(_scripts.LIST, parse_position(after), limit, *labels)
        return [_listing(row) for row in rows]

    async def delete(self, session_id: str) -> bool:
        return bool(await self._run(_scripts.DELETE, session_id, commits=True))

    async def expire(self, idle: float, limit: int) -> list[str]:
        return [id.decode() for id in await self._run(_scripts.EXPIRE, idle, limit, commits=True)]


def _unpack(packed: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while end < len(packed):
        seq, size = _RECORD_HEADER.unpack_from(packed, end)
        end += _RECORD_HEADER.size + size
        yield int(seq), packed[end - size : end]


def _listing(row: list[Any]) -> Listing:
    session_id, log_id, seq, created_at, updated_at, metadata, tick = row
    times = float(created_at), float(updated_at)
    return Listing(session_id.decode(), log_id.decode(), int(seq), *times, metadata, tick.decode())
