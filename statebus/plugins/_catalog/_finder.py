"""Searching any store again and again, with no set-up and without writing to it.

The store's own catalog is used if it has one. Each log in which that is behind, or with no catalog
every log, is read into a temporary one. That is done a little at a time, the newest logs first.
"""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from heapq import nlargest
from itertools import islice, product
from typing import NamedTuple

import anyio

from statebus import StateBus
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError
from statebus.plugins._catalog import _schema, _search
from statebus.plugins._catalog._feeder import Feeder
from statebus.plugins._catalog._fold import ROLES
from statebus.plugins._catalog._search import SearchHit
from statebus.plugins._catalog._sql import Scratch, Sql, database_of
from statebus.plugins._catalog._writer import Key

_LOGS_A_STEP = 64
#: Seconds after which `Finder.read_on` begins no further step.
_PATIENCE = 0.5


class Coverage(NamedTuple):
    """How many logs are still to be read, and why one could not be."""

    unread: int
    damage: str | None


class Finder:
    def __init__(self, bus: StateBus, temporary: Sql, stored: Sql | None) -> None:
        self._bus, self._temporary, self._stored = bus, temporary, stored
        self._feeder = Feeder(temporary, bus)
        self._lock = anyio.Lock()
        self._tables: list[Sql] = []
        self._unread: dict[Key, int] = {}
        self._damage: str | None = None

    async def read_on(self) -> Coverage:
        """Take in more logs. With none unread, all that was written before this call is in."""
        async with self._lock:
            deadline = time.monotonic() + _PATIENCE
            await self._read_until(deadline)
            if not self._unread:
                await self._plan()
                await self._read_until(deadline)
            return Coverage(len(self._unread), self._damage)

    async def search(self, query: str, tool: str | None, *, limit: int) -> list[SearchHit]:
        """As `Catalog.search`, in what has been read, but with system messages last.

        Most sessions share a system prompt, whose words would otherwise crowd out all else.
        """
        hits: dict[tuple[str, str], SearchHit] = {}
        find = partial(_search.search, where=None, tool=tool, since=None, until=None, limit=limit)
        for sql, role in product(self._tables, ROLES):
            found = await find(sql, self._bus, query, role=role)
            hits |= {(hit.session_id, hit.message_id): hit for hit in found}
        return nlargest(limit, hits.values(), lambda hit: (hit.role != "system", hit.at, hit.seq))

    async def _plan(self) -> None:
        if not self._tables:
            await _schema.create_temporary(self._temporary)
        behind, gone = await self._feeder.differences()
        await self._feeder.bring_up_to_date({}, gone)
        tables = [self._temporary]
        with suppress(NewerFormatError):
            if self._stored is not None and await _schema.exists(self._stored):
                lacking, _ = await Feeder(self._stored, self._bus).differences()
                behind = {key: seq for key, seq in behind.items() if key in lacking}
                tables.append(self._stored)
        self._tables, self._unread, self._damage = tables, behind, None

    async def _read_until(self, deadline: float) -> None:
        while step := dict(islice(self._unread.items(), _LOGS_A_STEP)):
            try:
                await self._feeder.bring_up_to_date(step, ())
            except (CorruptLogError, InvalidValueError, NewerFormatError) as error:
                self._damage = str(error)
            for key in step:
                del self._unread[key]
            if time.monotonic() > deadline:
                return


@asynccontextmanager
async def finder_of(bus: StateBus) -> AsyncIterator[Finder]:
    async with AsyncExitStack() as stack:
        temporary = Sql(await stack.enter_async_context(Scratch("")))
        database = database_of(bus.store)
        stored = None if database is None else Sql(await stack.enter_async_context(database))
        yield Finder(bus, temporary, stored)
