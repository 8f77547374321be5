"""Files and packs in PostgreSQL."""

from abc import abstractmethod
from collections.abc import Collection, Sequence

from statebus.errors import StoreError
from statebus.stores._common import HIGHEST
from statebus.stores._packs import MANY_RECORDS, Entry
from statebus.stores._remote import SESSIONS_AT_ONCE
from statebus.stores._remote_packs import Layout, NewPack, RemotePacks, Run
from statebus.stores._rows import as_json
from statebus.stores.postgres import _content_sql as sql
from statebus.stores.postgres._link import Blobs, PostgresLink, Row
from statebus.stores.postgres._subscribers import PostgresSubscribers


class PostgresContent(PostgresSubscribers, RemotePacks[PostgresLink]):
    """The part of `PostgresStore` that keeps files and packs."""

    @abstractmethod
    async def _fetch_unless_locked(self, template: str, *params: object) -> list[Row] | None: ...

    async def _fetch_bulk(self, template: str, *params: object) -> list[Row]:
        async with self._bulk():
            return await self._fetch(template, *params)

    async def write_chunk(self, session_id: str, file_id: str, index: int, data: bytes) -> None:
        self._check_content("Attaching a file", "write_chunk")
        await self._fetch_bulk(sql.WRITE_CHUNK, session_id, file_id, index, data)

    async def read_chunk(self, session_id: str, file_id: str, index: int) -> bytes | None:
        self._check_content("Reading an attachment", "read_chunk")
        rows = await self._fetch_bulk(sql.READ_CHUNK, session_id, file_id, index)
        return rows[0][0] if rows else None

    async def link_files(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        self._check_content("Attaching a file", "link_files")
        return {id for (id,) in await self._fetch(sql.LINK, session_id, list(file_ids))}

    async def loose_links(self, age: float, limit: int) -> list[tuple[str, str]]:
        self._check_content("Attaching a file", "loose_links")
        if not self._create:
            return []
        return await self._fetch(sql.LOOSE_LINKS, float(age), min(limit, HIGHEST))

    async def settle_links(
        self, session_id: str, kept: Collection[str], dropped: Collection[str], age: float
    ) -> None:
        self._check_content("Attaching a file", "settle_links")
        await self._fetch_bulk(sql.SETTLE, session_id, list(kept), list(dropped), float(age))

    async def reclaim(self) -> None:
        self._check_can_pack()
        [(may,)] = await self._fetch(sql.MAY_VACUUM)
        if not may:
            raise StoreError(
                f"Only the owner of the tables in {self._where} can give their free space back. "
                "Connect as that user, or leave the space to be used again."
            )
        for table in sql.RECLAIMED:
            await self._fetch(f"VACUUM FULL {{s}}.statebus_{table}")

    async def _due(self, idle: float, after: int) -> tuple[list[str], int | None]:
        rows = await self._fetch(sql.DUE, float(idle), MANY_RECORDS, after, SESSIONS_AT_ONCE)
        due = [id for _, id in rows if id is not None]
        return due, rows[-1][0] if len(rows) == SESSIONS_AT_ONCE else None

    async def _layout(self, session_id: str) -> Layout | None:
        for *head, runs in await self._fetch(sql.LAYOUT, session_id):
            return Layout._make((session_id, *head, [Run(*run) for run in runs]))
        return None

    async def _read_loose(self, session_id: str, first: int, last: int) -> list[tuple[int, Entry]]:
        rows = await self._fetch_bulk(sql.READ_LOOSE, session_id, first, last)
        return [(row[0], row[1:]) for row in rows]

    async def _store_packs(self, layout: Layout, packs: Sequence[NewPack], done_at: int) -> bool:
        params = layout.session_id, layout.version, *await as_arguments(packs), done_at
        async with self._bulk():
            rows = await self._fetch_unless_locked(sql.PACK, *params)
        return bool(rows and rows[0][0])


async def as_arguments(packs: Sequence[NewPack]) -> tuple[str, Blobs]:
    return as_json([pack.run for pack in packs]), await Blobs.of([pack.data for pack in packs])
