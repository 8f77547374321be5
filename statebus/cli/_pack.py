"""``statebus pack``."""

import re
from contextlib import suppress
from typing import Any

import click

from statebus.cli._options import store_option
from statebus.cli._output import counted, say
from statebus.cli._running import run
from statebus.cli._store import chosen_sessions, existing_bus
from statebus.cli._text import size
from statebus.errors import SetupError, StoreError
from statebus.plugins._catalog._erasure import drop_deleted_words
from statebus.stores import store_for

_AT_ONCE = 64
_IN_SQLITE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_IN_POSTGRES = """
SELECT coalesce(sum(pg_total_relation_size(c.oid)), 0) FROM pg_class AS c
JOIN pg_namespace AS n ON n.oid = c.relnamespace WHERE n.nspname = %s AND c.relkind = 'r'
"""


@click.command()
@store_option()
def pack(store: str) -> None:
    """Compress every log now, and give back the space that is free.

    Nothing is lost, and workers may be running, but the last step can make their writes wait.
    """
    run(_pack, store)


async def _pack(target: str) -> None:
    async with existing_bus(target) as bus:
        if not bus.store.keeps_status:
            raise SetupError("this store is in format 1; run `statebus upgrade` first")
        # A session that is written to meanwhile is due again, so a busy store is never done.
        most, packed = 2 * len(await chosen_sessions(bus, ())), 0
    async with store_for(target) as store:  # A store opened with create=False does not pack.
        what, before = await _space(store)
        while packed <= most and (count := await store.pack(0, _AT_ONCE)):
            packed += count
        await drop_deleted_words(store)
        await store.reclaim()
        _, after = await _space(store)
    change = f" {what} took {size(before)}, and now takes {size(after)}." if before else ""
    say(f"Packed {counted(packed, 'session')}.{change}")


async def _space(store: Any) -> tuple[str, int]:
    """Return what is measured, and its bytes, or 0 if that cannot be known."""
    if hasattr(store, "sql_database"):
        async with store.sql_database() as database:
            query = (_IN_POSTGRES, [database.schema]) if database.schema else (_IN_SQLITE, [])
            [(space,)] = await database.read(*query)
        return "The store", int(space)
    if store.can_pack:
        with suppress(StoreError):  # Redis may deny this user the command.
            info = await store._pool().run(lambda link: link.command("INFO", "memory"))
            if found := re.search(rb"used_memory:(\d+)", info):
                return "All that the server holds", int(found[1])
    return "", 0
