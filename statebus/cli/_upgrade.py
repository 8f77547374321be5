"""``statebus upgrade``."""

import click

from statebus.cli._options import store_option
from statebus.cli._output import say
from statebus.cli._running import run
from statebus.errors import SetupError
from statebus.stores import store_for


@click.command()
@store_option()
def upgrade(store: str) -> None:
    """Bring a store to this release's format. Stop the workers of earlier releases first.

    No record is rewritten, so it is quick at any size. A store that is up to date is left alone.
    """
    run(_upgrade, store)


async def _upgrade(target: str) -> None:
    found = await _format_after_opening(target, create=False)
    now = await _format_after_opening(target, create=True)
    if now == found:
        say(f"The store is in format {now}, which is up to date. Nothing was changed.")
    else:
        say(f"The store was in format {found}, and is now in format {now}.")


async def _format_after_opening(target: str, *, create: bool) -> int:
    async with store_for(target, create=create) as store:
        if store._format is None:
            raise SetupError("Memory holds no store to upgrade. Give a SQLite file or a URL.")
        return store._format
