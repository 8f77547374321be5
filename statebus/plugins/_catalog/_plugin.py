"""The plugin: where its tables are, which name it subscribes under, and its public calls."""

import itertools
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import anyio

from statebus import Plugin
from statebus.errors import (
    CommitUnknownError,
    MisuseError,
    NotFoundError,
    SetupError,
    StoreError,
    StoreUnavailableError,
)
from statebus.events import ContentErased, Event, SessionRemoved
from statebus.plugins._catalog import _schema, _search, _usage
from statebus.plugins._catalog._feeder import Feeder
from statebus.plugins._catalog._search import SearchHit
from statebus.plugins._catalog._sql import Scratch, Sql, Target, database_at, database_of
from statebus.plugins._catalog._usage import UsageTotal
from statebus.plugins._catalog._values import check_names, wrong
from statebus.plugins._catalog._writer import LOGS_AT_ONCE, EmptiedError

KEEP = ("user", "user_id", "team", "tenant", "org", "project")
#: After this many failures in an outage, the pause stops growing and a warning is logged.
_WARN_AT = 6


class Catalog(Plugin):
    """Keeps SQL tables of all the store's sessions, messages, tool calls and usage.

    They are in the store's own database, or at ``target``: a SQLite path or a PostgreSQL URL. When
    a session is deleted its usage stays, with the metadata keys in ``keep_metadata``.
    """

    def __init__(
        self, target: Target | None = None, *, keep_metadata: Iterable[str] = KEEP
    ) -> None:
        if target is not None and not isinstance(target, str | os.PathLike):
            raise wrong("target", "a SQLite path or a PostgreSQL URL", type(target).__name__)
        self._given = None if target is None else database_at(target)
        self._keep = check_names(keep_metadata, "keep_metadata")
        self._open: Sql | None = None
        self._quiet_until = 0.0

    async def search(
        self,
        query: str,
        *,
        where: Mapping[str, Any] | None = None,
        role: str | None = None,
        tool: str | None = None,
        since: date | None = None,
        until: date | None = None,
        limit: int = 20,
    ) -> list[SearchHit]:
        """Return the newest messages that have every word of ``query``, which is never syntax.

        ``where`` gives metadata that their sessions must have. ``role`` is user, assistant, system
        or tool, and ``tool`` keeps the messages that call that tool or hold its result.
        """
        return await _search.search(
            self._sql,
            self.bus,
            query,
            where=where,
            role=role,
            tool=tool,
            since=since,
            until=until,
            limit=limit,
        )

    async def usage(
        self,
        by: Iterable[str] = (),
        *,
        since: date | None = None,
        until: date | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[UsageTotal]:
        """Add up the model calls from ``since`` to just before ``until``, in groups.

        ``by`` has day, month, model, provider, session or any key of the sessions' metadata.
        """
        return await _usage.usage(self._sql, by=by, since=since, until=until, where=where)

    async def rebuild(self) -> None:
        """Read every log again, and return once that is done. Deleted sessions' usage stays."""
        await self._sql.write(*_schema.start_over(self._sql))
        while True:
            await self._prepare()
            with suppress(EmptiedError):  # Another worker has begun a rebuild too.
                return await self._feeder.catch_up()

    async def start(self) -> None:
        store = self.bus.store
        if self._open is not None:
            raise MisuseError("this Catalog is in use; give each bus one of its own")
        if not store.keeps_subscribers:
            raise SetupError(
                f"a Catalog needs durable subscribers, which {store!r} does not keep. If it is a "
                "built-in store in format 1, run `statebus upgrade`."
            )
        database = self._given or database_of(store)
        if database is None:
            raise SetupError(
                f"{store!r} has no SQL database for a catalog; give it a SQLite path or a "
                'PostgreSQL URL, as in Catalog("catalog.db")'
            )
        await database.open()
        self._open, self._preparing = Sql(database), anyio.Lock()
        self._feeder = Feeder(self._open, self.bus, self._keep)
        # The name is kept with the tables, so two catalogs never share one, even with one path.
        is_in_store = self._given is None and not isinstance(database, Scratch)
        self._name = self.name if is_in_store else f"{self.name}.{os.urandom(6).hex()}"
        try:
            await self._prepare()
            self.bus.subscribe(
                self._hear,
                *(Event, ContentErased, SessionRemoved),
                durable=self._name,
                batch=True,
                concurrency=LOGS_AT_ONCE,
            )
        except BaseException:
            self._open = None
            await database.close()
            raise

    async def stop(self) -> None:
        database, self._open = self._sql.database, None
        await database.close()
        if isinstance(database, Scratch):
            with suppress(NotFoundError):
                await self.bus.subscriber(self._name).remove()

    @property
    def _sql(self) -> Sql:
        if self._open is None:
            raise MisuseError("use a Catalog while its bus is open: StateBus(plugins=[catalog])")
        return self._open

    async def _hear(self, events: Sequence[Event]) -> None:
        """Wait out an outage here. To the bus, it would be a reason to park every session."""
        for attempt in itertools.count():
            try:
                await self._take(events)
                return
            except (StoreUnavailableError, CommitUnknownError, EmptiedError) as error:
                if attempt >= _WARN_AT and time.monotonic() > self._quiet_until:
                    self._quiet_until = time.monotonic() + 60
                    logging.getLogger("statebus").warning("the catalog is waiting: %s", error)
            await anyio.sleep(0.05 * 2 ** min(attempt, _WARN_AT))

    async def _take(self, events: Sequence[Event]) -> None:
        try:
            await self._feeder.take(events)
        except StoreError as error:
            if isinstance(error, StoreUnavailableError | CommitUnknownError):
                raise
            if not isinstance(error, EmptiedError) and await _schema.exists(self._sql):
                raise
            await self._prepare(is_running=True)
            await self._feeder.take(events)

    async def _prepare(self, is_running: bool = False) -> None:
        """Make the tables if they are missing. If they are new or empty, go back to the start."""
        sql = self._sql
        async with self._preparing:
            if not await _schema.exists(sql):
                await _schema.create(sql)
            name, rewound = await _schema.register(sql, self._name)
            self._name = name
            if is_running and rewound:
                return
            is_known = name in await self.bus.store.subscribers()
            if is_known and (
                not rewound or not await sql.read("SELECT 1 FROM {t}sessions LIMIT 1")
            ):
                await self.bus.subscriber(name).rewind()
            if not rewound:
                await _schema.mark_rewound(sql)
            if not is_known:
                await self._feeder.drop_missing()
