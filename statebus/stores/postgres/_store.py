"""The PostgreSQL store."""

import hashlib
import re
from collections.abc import Callable, Collection, Hashable, Sequence

from statebus.errors import SetupError, StoreError
from statebus.stores._base import Append, Head, Listing, Page
from statebus.stores._common import HIGHEST, check_format, no_store, parse_position
from statebus.stores._gather import Range
from statebus.stores._remote import RemoteStore
from statebus.stores._rows import as_json, joined_page
from statebus.stores._url import ServerUrl
from statebus.stores.postgres import _sql
from statebus.stores.postgres._link import PostgresLink, PostgresServer, Row
from statebus.stores.postgres._listen import Listener


class PostgresStore(RemoteStore[PostgresLink]):
    """Keeps sessions in a PostgreSQL schema, directly or behind PgBouncer, on asyncio.

    Each option but ``create`` may also be given in the URL's query. ``schema`` is "statebus" unless
    given. ``timeout`` (10 seconds) bounds each connection attempt and request. ``pool_size`` (4)
    connections serve reads and leases, two more commit, and one listens. Where notifications do not
    arrive, followed sessions are checked every ``poll_interval`` (0.05 seconds).
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        create: bool = True,
        timeout: float | None = None,
        pool_size: int | None = None,
        poll_interval: float | None = None,
    ) -> None:
        address = ServerUrl(url, ("postgresql", "postgres"))
        self._schema = address.take("schema", schema, "statebus")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,63}", self._schema):
            raise SetupError("A schema is named by 1 to 63 ASCII letters, digits, _ and -.")
        self._poll_interval = address.take_number("poll_interval", poll_interval, 0.05)
        server = PostgresServer(address, address.take_number("timeout", timeout, 10))
        super().__init__(server, pool_size, create)
        server.check_options()
        self._channel = f"statebus_{hashlib.sha256(self._schema.encode()).hexdigest()[:16]}"

    def __repr__(self) -> str:
        return f"PostgresStore({str(self._server.url)!r}, schema={self._schema!r})"

    def _statement(self, template: str) -> str:
        return template.format(s=f'"{self._schema}"', name=self._schema, channel=self._channel)

    async def _fetch_ranges(self, link: PostgresLink, ranges: Sequence[Range]) -> list[list[Row]]:
        found: list[list[Row]] = [[] for _ in ranges]
        for row in await link.fetch(self._statement(_sql.READ), [as_json(ranges)]):
            found[row[0] - 1].append(row[1:])
        return found

    async def _fetch(
        self, template: str, *params: object, commits: bool = False, order: Hashable = None
    ) -> list[Row]:
        sql = self._statement(template)
        return await self._pool(commits).run(
            lambda link: link.fetch(sql, params or None), commits=commits, order=order
        )

    async def _prepare(self) -> None:
        where = f"{self._server.url} (schema {self._schema})"
        [(encoding, exists)] = await self._fetch(_sql.INSPECT)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"{self._server.url} is encoded in {encoding}, which cannot hold every session id. "
                "Use a database created with ENCODING 'UTF8'."
            )
        if not exists:
            if not self._create:
                raise no_store(where)
            await self._fetch(_sql.CREATE)
        [(found,)] = await self._fetch(_sql.FORMAT)
        check_format(found, where)

    async def append(self, appends: Sequence[Append]) -> list[bool]:
        [(conflicts,)] = await self._fetch(_sql.APPEND, *_pack(appends), commits=True)
        refused = set(conflicts)
        return [n not in refused for n in range(len(appends))]

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        return joined_page(await self._read_range(session_id, after, limit))

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        rows = await self._fetch(_sql.HEADS, as_json(list(session_ids)))
        return {session_id: Head(log_id, seq) for session_id, log_id, seq in rows}

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        await Listener(self._server, self._pool(), moved, self._poll_interval).run(self._channel)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        rows = await self._fetch(_sql.READ_CHECKPOINT, session_id)
        return rows[0][0] if rows else None

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        await self._fetch(_sql.WRITE_CHECKPOINT, data, session_id, log_id)

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        order = (session_id, owner)
        return bool(await self._fetch(_sql.LEASE, session_id, owner, float(seconds), order=order))

    async def release(self, session_id: str, owner: str) -> None:
        await self._fetch(_sql.RELEASE, session_id, owner, order=(session_id, owner))

    async def describe(self, session_id: str) -> Listing | None:
        rows = await self._fetch(_sql.DESCRIBE, session_id)
        return Listing(*rows[0]) if rows else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        before = parse_position(after)
        rows = await self._fetch(_sql.LIST, before, min(limit, HIGHEST), list(labels))
        return [Listing(*row) for row in rows]

    async def delete(self, session_id: str) -> bool:
        [(gone,)] = await self._fetch(_sql.DELETE, session_id, session_id, commits=True)
        return bool(gone)

    async def expire(self, idle: float, limit: int) -> list[str]:
        [(gone,)] = await self._fetch(_sql.EXPIRE, float(idle), min(limit, HIGHEST), commits=True)
        return list(gone)


def _pack(appends: Sequence[Append]) -> tuple[str, list[bytes]]:
    """Return a batch as JSON, and the blobs that it points into, counting from 1."""
    batch: list[dict[str, object]] = []
    blobs: list[bytes] = []
    for n, one in enumerate(appends):
        entry: dict[str, object] = {
            "n": n,
            "id": one.session_id,
            "log_id": one.log_id,
            "expected": one.expected,
            "writer": one.writer,
            "commit_id": one.commit_id,
            "created_at": one.created_at,
            "start": len(blobs),
            "size": len(one.records),
        }
        blobs += one.records
        if one.metadata is not None:
            blobs.append(one.metadata)
            entry.update(metadata=len(blobs), labels=list(one.labels))
        batch.append(entry)
    return as_json(batch), blobs
