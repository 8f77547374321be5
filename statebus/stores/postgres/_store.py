"""The PostgreSQL store."""

import asyncio
import hashlib
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from statebus.errors import SetupError, StoreError, StoreUnavailableError
from statebus.stores._base import Append, Head, Listing, Page
from statebus.stores._common import HIGHEST, parse_position
from statebus.stores._content import Rewrite
from statebus.stores._damage import checked_listing
from statebus.stores._database import Database
from statebus.stores._gather import Claim, Range
from statebus.stores._packs import Pack
from statebus.stores._remote_packs import Layout, NewPack, Outcome
from statebus.stores._rows import as_json
from statebus.stores._url import ServerUrl
from statebus.stores.postgres import _content_sql, _schema, _sql
from statebus.stores.postgres._content import PostgresContent, as_arguments
from statebus.stores.postgres._database import PostgresDatabase
from statebus.stores.postgres._functions import IN_A_PACK
from statebus.stores.postgres._link import Blobs, PostgresLink, PostgresServer, Row
from statebus.stores.postgres._listen import Listener

#: For this many seconds after a session was found locked, an append does not wait for it.
_REMEMBER_LOCKED = 2.0


class PostgresStore(PostgresContent):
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
        super().__init__(server, f"schema {self._schema}", pool_size, create)
        server.check_options()
        self._postgres = server
        self._channel = f"statebus_{hashlib.sha256(self._schema.encode()).hexdigest()[:16]}"
        #: When each session was last found locked.
        self._locked: dict[str, float] = {}

    def __repr__(self) -> str:
        return f"PostgresStore({str(self._server.url)!r}, schema={self._schema!r})"

    def sql_database(self) -> Database:
        """Return an unopened way into this database, for a plugin that keeps tables there."""
        return PostgresDatabase(self._postgres, self._schema)

    def _statement(self, template: str) -> str:
        return template.format(s=f'"{self._schema}"', name=self._schema, channel=self._channel)

    async def _fetch_ranges(self, link: PostgresLink, ranges: Sequence[Range]) -> list[Row]:
        if self._format == 1:
            return await link.fetch(self._statement(_sql.READ_FORMAT_1), ranges[0])
        return await link.fetch(self._statement(_sql.READ), [as_json(ranges)])

    async def _fetch_heads(
        self, link: PostgresLink, session_ids: list[str]
    ) -> dict[str, Sequence[Any]]:
        rows = await link.fetch(self._statement(_sql.HEADS), [as_json(session_ids)])
        return {row[0]: row[1:] for row in rows}

    async def _fetch_unless_locked(
        self, template: str, *params: object, commits: bool = False
    ) -> list[Row] | None:
        sql = self._statement(template)
        return await self._pool(commits).run(
            lambda link: link.fetch_unless_locked(sql, params or None), commits=commits
        )

    async def _fetch(self, template: str, *params: object, commits: bool = False) -> list[Row]:
        """Run a statement. If it meets a lock, wait without a connection, and try it again."""
        deadline, delay = time.monotonic() + self._server.timeout, 0.01
        while True:
            rows = await self._fetch_unless_locked(template, *params, commits=commits)
            if rows is not None:
                return rows
            if time.monotonic() + delay >= deadline:
                raise StoreUnavailableError(
                    f"Another transaction kept a row or a table of {self._where} locked "
                    f"(timeout={self._server.timeout:g}). Nothing was changed. Look for it in "
                    "pg_stat_activity, or try again later."
                )
            await asyncio.sleep(delay)
            delay = min(delay * 2, 0.5)

    async def _prepare(self) -> None:
        await self._pool().run(PostgresLink.detect_pooler)
        await super()._prepare()

    async def _stored_format(self) -> str | None:
        [(encoding, exists)] = await self._fetch(_sql.INSPECT)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"{self._server.url} is encoded in {encoding}, which cannot hold every session id. "
                "Use a database created with ENCODING 'UTF8'."
            )
        return str((await self._fetch(_sql.FORMAT))[0][0]) if exists else None

    async def _upgrade(self) -> None:
        await self._fetch(_schema.UPGRADE)

    async def _append(self, appends: Sequence[Append], judged: bool = False) -> list[Outcome]:
        batch, known, locked = await _batch(appends, judged), self._found_locked(appends), []
        if self._format == 1:
            [(refused,)] = await self._fetch(_sql.APPEND, *batch, commits=True)
        elif not known and (
            rows := await self._fetch_unless_locked(_sql.APPEND, *batch, commits=True)
        ):
            [(refused,)] = rows
        else:
            [(refused, locked)] = await self._fetch(_sql.APPEND_EACH, *batch, known, commits=True)
            for n in known:
                self._locked.pop(appends[n].session_id, None)
            for n in locked:
                self._locked[appends[n].session_id] = time.monotonic()
        return _outcomes(len(appends), [*refused, *(-1 - n for n in locked)])

    async def _rewrite(
        self, append: Append, changes: Rewrite, layout: Layout, packs: Sequence[NewPack]
    ) -> Outcome:
        loose = [pair for pair in changes.records if pair[0] > layout.packed]
        records = [record for _, record in loose]
        self._check_size(append.records, records, [pack.data for pack in packs])
        params = (
            *await _batch([append], judged=False),
            layout.version,
            *await as_arguments(packs),
            f"{{{','.join(str(seq) for seq, _ in loose)}}}",
            await Blobs.of(records),
            list(changes.files),
            bool(changes.quiet),
        )
        sql = self._statement(_content_sql.REWRITE)
        async with self._bulk():
            rows = await self._pool().run(
                lambda link: link.fetch_unless_locked(sql, params), commits=True
            )
        if rows is None:
            return None
        return "stale" if rows[0][0] is None else _outcomes(1, rows[0][0])[0]

    def _found_locked(self, appends: Sequence[Append]) -> list[int]:
        """Return the places of the appends whose sessions were locked a moment ago."""
        if not self._locked:
            return []
        since = time.monotonic() - _REMEMBER_LOCKED
        self._locked = {id: when for id, when in self._locked.items() if when > since}
        return [n for n, one in enumerate(appends) if one.session_id in self._locked]

    async def _read(
        self, session_id: str, after: int, limit: int
    ) -> tuple[Page | None, Sequence[Pack]]:
        row = await self._read_range(session_id, after, limit)
        log_id, seq, commit_before, commit_last, seqs, records, bounds, packs = row
        if log_id is None:
            return None, ()
        page = Page(log_id, seq, list(zip(seqs, records, strict=True)) if seqs else [])
        page.commit_before, page.commit_last = commit_before, commit_last
        if packs:
            return page, list(map(Pack, bounds[::2], bounds[1::2], packs))
        if self._format == 1 and after < seq and (not seqs or seqs[0] != after + 1):
            # Another process may have upgraded the store, and packed these records.
            self._format = await self._checked_format() or 1
            if self._format > 1:
                return await self._read(session_id, after, limit)
        return page, ()

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        await Listener(self._server, self._pool(), moved, self._poll_interval).run(self._channel)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        rows = await self._fetch(_sql.READ_CHECKPOINT, session_id)
        return rows[0][0] if rows else None

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        await self._fetch(_sql.WRITE_CHECKPOINT, data, session_id, log_id)

    async def _fetch_claims(self, link: PostgresLink, claims: Sequence[Claim]) -> list[bool | None]:
        """Answer None to a claim that meets a lock, or that is not the first for its session."""
        firsts = {claim[0]: claim for claim in reversed(claims)}
        params = [as_json(list(firsts.values()))]
        rows = await link.fetch_unless_locked(self._statement(_sql.CLAIM), params)
        granted = dict.fromkeys(firsts) if rows is None else dict(rows)
        return [granted.get(one[0], False) if firsts[one[0]] is one else None for one in claims]

    async def _claim(self, claim: Claim) -> bool:
        if (granted := await super()._claim(claim)) is not None:
            return bool(granted)
        if claim[2] is None:
            return bool(await self._fetch(_sql.RELEASE, *claim[:2]))
        return bool(await self._fetch(_sql.LEASE, *claim))

    async def leased(self, session_ids: Collection[str]) -> set[str]:
        return {id for (id,) in await self._fetch(_sql.LEASED, as_json(list(session_ids)))}

    async def describe(self, session_id: str) -> Listing | None:
        statement = _sql.DESCRIBE_FORMAT_1 if self._format == 1 else _sql.DESCRIBE
        rows = await self._fetch(statement, session_id)
        return checked_listing(*rows[0]) if rows else None

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        return await self._list(None, limit, after, labels)

    async def sessions_by_status(
        self, status: str, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        self._check_status("sessions_by_status")
        return await self._list(status, limit, after, labels)

    async def _list(
        self, status: str | None, limit: int, after: str | None, labels: Collection[str]
    ) -> list[Listing]:
        params = parse_position(after), min(limit, HIGHEST), list(labels)
        if self._format == 1:
            rows = await self._fetch(_sql.LIST_FORMAT_1, *params)
        else:
            rows = await self._fetch(_sql.LIST, *params, status)
        return [checked_listing(*row) for row in rows]

    async def record_status(self, statuses: Sequence[tuple[str, Head, str]]) -> None:
        self._check_status("record_status")
        if self._create and statuses:
            known = [
                {"id": id, "log_id": log_id, "seq": seq, "status": status}
                for id, (log_id, seq), status in statuses
            ]
            await self._fetch(_sql.RECORD_STATUS, as_json(known))

    async def delete(self, session_id: str) -> bool:
        statement = _sql.DELETE_FORMAT_1 if self._format == 1 else _sql.DELETE
        [(existed,)] = await self._fetch(statement, session_id, commits=True)
        return bool(existed)

    async def expire(self, idle: float, limit: int) -> list[str]:
        [(gone,)] = await self._fetch(_sql.EXPIRE, float(idle), min(limit, HIGHEST), commits=True)
        return list(gone)


def _outcomes(count: int, refused: Sequence[int]) -> list[Outcome]:
    outcomes = list[Outcome]([True] * count)
    for n in refused:
        if n < 0:
            outcomes[-1 - n] = None
        elif n >= IN_A_PACK:
            outcomes[n - IN_A_PACK] = "packed"
        else:
            outcomes[n] = False
    return outcomes


async def _batch(appends: Sequence[Append], judged: bool) -> tuple[str, Blobs]:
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
            "commit_before": one.commit_before,
            "reserve": one.reserve or 0,
            "status": one.status,
            "start": len(blobs),
            "size": len(one.records),
        }
        if not one.expected:
            entry["created_at"] = one.created_at
        if judged:
            entry["judged"] = True
        blobs += one.records
        if one.metadata is not None:
            blobs.append(one.metadata)
            entry.update(metadata=len(blobs), labels=list(one.labels))
        batch.append(entry)
    return as_json(batch), await Blobs.of(blobs)
