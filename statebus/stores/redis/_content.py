"""Files and packs in Redis."""

import secrets
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from statebus.stores._common import HIGHEST
from statebus.stores._damage import GARBLED, damaged_head
from statebus.stores._packs import MANY_RECORDS, Entry
from statebus.stores._remote import SESSIONS_AT_ONCE
from statebus.stores._remote_packs import Layout, NewPack, RemotePacks, Run
from statebus.stores.redis import _file_scripts, _pack_scripts, _scripts
from statebus.stores.redis._link import Argument, RedisLink
from statebus.stores.redis._lua import Script
from statebus.stores.redis._pack_scripts import LISTED
from statebus.stores.redis._subscribers import RedisSubscribers

_ENTRY_HEADER = struct.Struct(">dII")


class RedisContent(RedisSubscribers, RemotePacks[RedisLink]):
    """The part of `RedisStore` that keeps files and packs."""

    async def _run_bulk(self, script: Script, *args: Argument) -> Any:
        async with self._bulk():
            return await self._run(script, *args)

    async def write_chunk(self, session_id: str, file_id: str, index: int, data: bytes) -> None:
        self._check_content("Attaching a file", "write_chunk")
        await self._run_bulk(_file_scripts.WRITE_CHUNK, session_id, file_id, index, data)

    async def read_chunk(self, session_id: str, file_id: str, index: int) -> bytes | None:
        self._check_content("Reading an attachment", "read_chunk")
        args = session_id, file_id, index
        data: bytes | None = await self._run_bulk(_file_scripts.READ_CHUNK, *args)
        return data

    async def link_files(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        self._check_content("Attaching a file", "link_files")
        return {id.decode() for id in await self._run(_file_scripts.LINK, session_id, *file_ids)}

    async def loose_links(self, age: float, limit: int) -> list[tuple[str, str]]:
        self._check_content("Attaching a file", "loose_links")
        if not self._create:
            return []
        args = age, min(limit, HIGHEST), SESSIONS_AT_ONCE
        found = await self._run(_file_scripts.LOOSE_LINKS, *args)
        return [(id, file_id) for file_id, id in (one.decode().split("\0") for one in found)]

    async def settle_links(
        self, session_id: str, kept: Collection[str], dropped: Collection[str], age: float
    ) -> None:
        self._check_content("Attaching a file", "settle_links")
        await self._run(_file_scripts.SETTLE, session_id, age, " ".join(kept), " ".join(dropped))

    async def reclaim(self) -> None:
        """Memory is free as soon as a key goes, and the server rewrites its own files."""
        self._check_can_pack()

    async def _due(self, idle: float, after: int) -> tuple[list[str], int | None]:
        ids, cursor = await self._run(
            _pack_scripts.DUE, idle, MANY_RECORDS, after, SESSIONS_AT_ONCE
        )
        return [id.decode() for id in ids], int(cursor) if cursor else None

    async def _layout(self, session_id: str) -> Layout | None:
        row = await self._run(_pack_scripts.LAYOUT, session_id, secrets.token_hex(8))
        if row is None:
            return None
        log_id, seq, packed, version, listed = row
        try:
            head = log_id.decode(), int(seq), int(packed), version.decode()
            return Layout(session_id, *head, runs_of(listed))
        except GARBLED:
            raise damaged_head(session_id) from None

    async def _read_loose(self, session_id: str, first: int, last: int) -> list[tuple[int, Entry]]:
        found = await self._run_bulk(_scripts.READ_LOOSE, session_id, first, last)
        return list(_entries(found if isinstance(found, bytes) else b"".join(found)))

    async def _store_packs(self, layout: Layout, packs: Sequence[NewPack], done_at: int) -> bool:
        args = layout.session_id, layout.version, done_at, listing_with(layout, packs)
        return bool(await self._run_bulk(_pack_scripts.PACK, *args, *as_arguments(packs)))


def runs_of(listed: bytes) -> list[Run]:
    whole = listed[: len(listed) - len(listed) % LISTED.size]
    return [Run(*map(int, fields)) for fields in LISTED.iter_unpack(whole)]


def listing_with(layout: Layout, packs: Sequence[NewPack]) -> bytes:
    """Return a head's `packs` field once these packs have replaced or joined the layout's."""
    runs = {run.first: run for run in (*layout.runs, *(pack.run for pack in packs))}
    return b"".join(LISTED.pack(*run) for run in sorted(runs.values()))


def as_arguments(packs: Sequence[NewPack]) -> list[Argument]:
    return [part for pack in packs for part in (pack.run.name, pack.data)]


def _entries(found: bytes) -> Iterator[tuple[int, Entry]]:
    """Yield the loose records in a reply, up to the first whose commit is damaged."""
    end = 0
    while end < len(found):
        seq, size, commit_size = _ENTRY_HEADER.unpack_from(found, end)
        start = end + _ENTRY_HEADER.size + commit_size
        try:
            writer, commit = (int(n, 16) for n in found[start - commit_size : start].split(b"."))
        except ValueError:
            return
        end = start + size
        yield int(seq), (writer, commit, found[start:end])
