"""Searching and adding up a store without writing to it, whether or not it has a catalog."""

from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from statebus import StateBus
from statebus.errors import CorruptLogError, NotFoundError, StoreError
from statebus.plugins._catalog import _schema
from statebus.plugins._catalog._feeder import Feeder
from statebus.plugins._catalog._sql import Scratch, Sql, database_at, database_of


class Tables(NamedTuple):
    """Tables to query, and how they fall short of the store."""

    sql: Sql
    #: The bus that may have erased what the tables hold, or None if they were made just now.
    bus: StateBus | None = None
    #: The sessions with events that the tables lack, and those that the store no longer has.
    behind: Collection[str] = ()
    gone: Collection[str] = ()
    #: Why a log could not be read to its end.
    damage: CorruptLogError | None = None


@asynccontextmanager
async def tables_of(bus: StateBus, target: str | None, from_log: bool) -> AsyncIterator[Tables]:
    """Yield the catalog at ``target`` or in the store, or else a temporary one from the logs."""
    database = database_of(bus.store) if target is None else database_at(target, create=False)
    if database is not None and not from_log:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(database)
            except StoreError as error:
                if "no statebus store" not in str(error):
                    raise
                raise NotFoundError(f"there is no catalog in {database!r}") from None
            sql = Sql(database)
            if await _schema.exists(sql):
                behind, gone = await Feeder(sql, bus).differences()
                yield Tables(sql, bus, {id for id, _ in behind}, {id for id, _ in gone})
                return
        if target is not None:
            raise NotFoundError(f"there is no catalog in {database!r}")
    async with Scratch("") as database:
        sql, damage = Sql(database), None
        await _schema.create_temporary(sql)
        try:
            await Feeder(sql, bus).catch_up()
        except CorruptLogError as error:
            damage = error
        yield Tables(sql, damage=damage)
