"""The Redis store."""

import asyncio
import math
import re
import secrets
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

from statebus.errors import CorruptLogError, SetupError, StoreError
from statebus.stores._base import PAGE_BYTES, Append, Head, Listing, Page
from statebus.stores._common import HIGHEST, parse_position
from statebus.stores._content import Rewrite
from statebus.stores._damage import checked_listing, damaged_head
from statebus.stores._gather import Claim, Range
from statebus.stores._packs import Pack
from statebus.stores._pool import Pool
from statebus.stores._remote import RECORDS_AT_ONCE, SESSIONS_AT_ONCE
from statebus.stores._remote_packs import Layout, NewPack, Outcome
from statebus.stores._subscribers import expiry_grace
from statebus.stores._url import ServerUrl
from statebus.stores.redis import _listing_scripts, _pack_scripts, _scripts
from statebus.stores.redis._content import RedisContent, as_arguments, listing_with
from statebus.stores.redis._link import Argument, RedisLink, RedisServer
from statebus.stores.redis._lua import Script

_PREFIX = re.compile(r"(?=.{1,100}\Z)[\w.:/-]*(\{[\w.:/-]+\}[\w.:/-]*)?")
#: A first commit with more records than this, or more than a page of bytes, is sent in parts.
_PART_RECORDS = 2000
#: The same for the packs of a rewrite.
_PART_PACKS = 500
_OUTCOMES = dict[int, Outcome](zip(b"10?ps", (True, False, None, "packed", "stale"), strict=True))
_RECORD_HEADER = struct.Struct(">dI")


class RedisStore(RedisContent):
    """Keeps each session in a Redis stream, on asyncio. It is as durable as its server.

    Each option but ``create`` may also be given in the URL's query. Keys start with ``prefix``,
    which is "statebus" unless given. ``timeout`` (10 seconds) bounds each connection attempt and
    request. ``pool_size`` (4) connections serve reads and leases, two more commit, and one listens.
    """

    _rewrites_loose = False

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
        super().__init__(server, f"prefix {self._prefix}", pool_size, create)
        # All databases share one set of channels.
        self._channel = f"{self._prefix}:moved:{server.read_options()}"
        self._keys = (f"{self._prefix}:format", f"{self._prefix}:recent")

    def __repr__(self) -> str:
        return f"RedisStore({str(self._server.url)!r}, prefix={self._prefix!r})"

    async def _run(self, script: Script, *args: Argument, commits: bool = False) -> Any:
        return await self._pool(commits).run(
            lambda link: link.evaluate(script, self._keys, (self._channel, *args)), commits=commits
        )

    async def _fetch_ranges(self, link: RedisLink, ranges: Sequence[Range]) -> list[Any]:
        args = (self._channel, int(self._create), *(part for wanted in ranges for part in wanted))
        found = await link.evaluate(_scripts.READ, self._keys, args)
        return list(zip(found[::3], found[1::3], found[2::3], strict=True))

    async def _fetch_heads(
        self, link: RedisLink, session_ids: list[str]
    ) -> dict[str, Sequence[Any]]:
        found = await link.evaluate(_scripts.HEADS, self._keys, (self._channel, *session_ids))
        heads = zip(session_ids, found.decode(errors="replace").split(","), strict=False)
        return {id: head.split(" ") for id, head in heads if head}

    async def _stored_format(self) -> str | None:
        found: bytes | None = await self._run(_scripts.FORMAT)
        return None if found is None else found.decode(errors="replace")

    async def _upgrade(self) -> None:
        await self._run(_scripts.UPGRADE)

    async def _append(self, appends: Sequence[Append], judged: bool = False) -> list[Outcome]:
        args: list[Argument] = [self._format, int(judged)]
        staged: list[tuple[str, str]] = []
        try:
            for one in appends:
                token = None
                if not one.expected and self._format > 1 and _needs_parts(one.records):
                    token = secrets.token_hex(8)
                    staged.append((one.session_id, token))
                    await self._stage(one, token)
                args += _arguments(one, token)
            flags = await self._run(_scripts.APPEND, *args, commits=True)
        except StoreError as error:
            # The server refused, perhaps because the parts filled it. After an outage they expire.
            if type(error) is StoreError:
                for names in staged:
                    await self._run(_scripts.UNSTAGE, *names)
            raise
        return [_OUTCOMES[flag] for flag in flags]

    async def _stage(self, append: Append, token: str) -> None:
        """Send a large first commit ahead in parts, so that no script holds up the server."""
        names = append.session_id, token, _commit(append)
        millis, start = math.ceil(1000 * (60 + 4 * self._server.timeout)), 0
        while start < len(append.records):
            end = _part_end(append.records, start, _PART_RECORDS)
            await self._run(_scripts.STAGE, *names, start, millis, *append.records[start:end])
            start = end

    async def _rewrite(
        self, append: Append, changes: Rewrite, layout: Layout, packs: Sequence[NewPack]
    ) -> Outcome:
        self._check_size(append.records)
        names, blobs, start = (append.session_id, layout.version), [one.data for one in packs], 0
        try:
            # All but the last part go ahead, so that no script holds up the server.
            while (end := _part_end(blobs, start, _PART_PACKS)) < len(packs):
                part = as_arguments(packs[start:end])
                if not await self._run_bulk(_pack_scripts.STAGE, *names, *part):
                    return "stale"
                start = end
            args = (
                *(self._channel, self._format, 0, layout.version),
                listing_with(layout, packs) if packs else b"",
                *(" ".join(changes.files), int(changes.quiet), len(packs) - start),
                *as_arguments(packs[start:]),
                *_arguments(append, None),
            )
            async with self._bulk():
                flag = await self._pool().run(
                    lambda link: link.evaluate(_scripts.REWRITE, self._keys, args), commits=True
                )
        except StoreError as error:
            if type(error) is StoreError and start:
                await self._run(_pack_scripts.UNSTAGE, *names, *(one.run.name for one in packs))
            raise
        return _OUTCOMES[flag[0]]

    async def _read(
        self, session_id: str, after: int, limit: int
    ) -> tuple[Page | None, Sequence[Pack]]:
        head, loose, packs = await self._read_range(session_id, after, limit)
        log_id, last_seq, stored, before, last = head.decode(errors="replace").split(" ", 4)
        if not stored.isdecimal():
            raise damaged_head(session_id)
        length = int(stored)
        if log_id == "-" and not length:
            return None, ()
        if log_id == "-" or not last_seq.isdecimal():
            raise self._damaged(session_id, 1, "its head is missing")
        seq = int(last_seq)
        # A reader of records finds a gap by itself. One that is up to date would never look.
        if length != seq and (after >= seq or length > seq):
            missing = await self._run(_scripts.FIRST_MISSING, session_id)
            problem = f"it holds {length} of {seq} records, and lacks record {missing}"
            raise self._damaged(session_id, missing, problem)
        page = Page(log_id, seq, await _parse(loose))
        page.commit_before, page.commit_last = _commit_id(before), _commit_id(last)
        return page, [Pack(*one) for one in packs or ()]

    def _damaged(self, session_id: str, seq: int, problem: str) -> CorruptLogError:
        return CorruptLogError(
            f"Session {session_id!r} in {self._server.url} is damaged: {problem}. Set "
            "maxmemory-policy to noeviction, and restore a backup or delete the session.",
            session_id,
            seq,
        )

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        self._check_open()
        own = Pool(self._server, 1, reconnect=False)
        try:
            await own.run(lambda link: link.subscribe(self._channel))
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

    async def release(self, session_id: str, owner: str) -> None:
        await self.lease(session_id, owner, 0)  # A subclass's own lease() may count on this.

    def _lease_length(self, seconds: float) -> float:
        return max(0, math.ceil(seconds * 1000))

    async def _fetch_claims(self, link: RedisLink, claims: Sequence[Claim]) -> list[Any]:
        args: list[Argument] = [self._channel]
        for session_id, owner, millis in claims:
            args += session_id, owner, millis or 0
        return list(await link.evaluate(_scripts.CLAIM, self._keys, args))

    async def leased(self, session_ids: Collection[str]) -> set[str]:
        return {id.decode() for id in await self._run(_scripts.LEASED, *session_ids)}

    async def describe(self, session_id: str) -> Listing | None:
        row = await self._run(_listing_scripts.DESCRIBE, session_id)
        return _listing(row) if row else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        rows = await self._run(_listing_scripts.LIST, parse_position(after), limit, *labels)
        return [_listing(row) for row in rows]

    async def sessions_by_status(
        self, status: str, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        self._check_status("sessions_by_status")
        found: list[Listing] = []
        below = parse_position(after)
        while below > 1 and len(found) < limit:
            args = status, below, limit - len(found), SESSIONS_AT_ONCE, int(self._create)
            rows, below = await self._run(_listing_scripts.LIST_BY_STATUS, *args, *labels)
            found += map(_listing, rows)
        return found

    async def record_status(self, statuses: Sequence[tuple[str, Head, str]]) -> None:
        self._check_status("record_status")
        if self._create and statuses:
            args = (part for id, head, status in statuses for part in (id, *head, status))
            await self._run(_listing_scripts.RECORD_STATUS, *args)

    async def delete(self, session_id: str) -> bool:
        return bool(await self._run(_scripts.DELETE, session_id, commits=True))

    async def expire(self, idle: float, limit: int) -> list[str]:
        expired: list[str] = []
        tick, limit = b"0", min(limit, HIGHEST)
        while tick and limit > 0:
            args = idle, expiry_grace(idle), limit, tick, SESSIONS_AT_ONCE
            gone, limit, tick = await self._run(_scripts.EXPIRE, *args, commits=True)
            expired += (id.decode() for id in gone)
        return expired


def _arguments(append: Append, token: str | None) -> list[Argument]:
    metadata = () if append.metadata is None else (append.metadata,)
    return [
        append.session_id,
        _header(append, token),
        *(() if token else append.records),
        *metadata,
    ]


def _header(append: Append, token: str | None) -> str:
    """Describe an append to the script. ``token`` names its records if they were sent ahead."""
    before = "-" if append.commit_before is None else f".{append.commit_before:x}"
    created_at = 0 if append.expected else append.created_at
    return (
        f"{append.log_id} {append.expected} {len(append.records)} {token or '-'} {_commit(append)} "
        f"{before} {append.reserve or 0} {created_at} {append.status or ''} "
        f"{append.metadata is not None:d} {' '.join(append.labels)}"
    )


def _needs_parts(records: Sequence[bytes]) -> bool:
    return _part_end(records, 0, _PART_RECORDS) < len(records)


def _part_end(records: Sequence[bytes], start: int, most: int) -> int:
    """Return the index at which the part that begins at ``start`` ends."""
    size, end = 0, start
    while end < len(records) and end - start < most and size < PAGE_BYTES:
        size += len(records[end])
        end += 1
    return end


def _commit(append: Append) -> str:
    return f"{append.writer:x}.{append.commit_id:x}"


def _commit_id(commit: str) -> int | None:
    """Return the second half of ``writer.commit_id``, or None if it is missing or damaged."""
    try:
        return int(commit.partition(".")[2], 16) if commit else None
    except ValueError:
        return None


async def _parse(pieces: bytes | list[bytes]) -> list[tuple[int, bytes]]:
    packed = pieces if isinstance(pieces, bytes) else b"".join(pieces)
    records: list[tuple[int, bytes]] = []
    end = 0
    while end < len(packed):
        seq, size = _RECORD_HEADER.unpack_from(packed, end)
        end += _RECORD_HEADER.size + size
        records.append((int(seq), packed[end - size : end]))
        if not len(records) % RECORDS_AT_ONCE:
            await asyncio.sleep(0)
    return records


def _listing(row: list[Any]) -> Listing:
    session_id, log_id, seq, created_at, updated_at, metadata, tick, status = row
    id, log_id, tick, status = (
        (text or b"").decode(errors="replace") for text in (session_id, log_id, tick, status)
    )
    return checked_listing(id, log_id, seq, created_at, updated_at, metadata, tick, status or None)
