"""``statebus search`` and ``usage``."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

import attrs
import click
from rich.cells import cell_len

from statebus.cli._options import F, json_option, metadata_filter, moment, store_option
from statebus.cli._output import counted, safe, say, say_json, warn
from statebus.cli._running import run
from statebus.cli._store import existing_bus
from statebus.cli._text import local_time
from statebus.plugins import UsageTotal
from statebus.plugins._catalog import _search, _usage
from statebus.plugins._catalog._fold import COUNTS, ROLES
from statebus.plugins._catalog._reading import Tables, tables_of
from statebus.values import dump_json


def _shared_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        store_option(),
        click.option(
            "--catalog",
            envvar="STATEBUS_CATALOG",
            show_envvar=True,
            metavar="PATH|URL",
            help="Where the catalog is, if not in the store.",
        ),
        click.option("--from-log", is_flag=True, help="Read the logs instead of the catalog."),
        click.option(
            "--where", multiple=True, metavar="KEY=TEXT", help="Only sessions with this metadata."
        ),
        click.option(
            "--since",
            callback=moment,
            metavar="TIME",
            help="From this day or time (UTC by default).",
        ),
        click.option(
            "--until",
            callback=moment,
            metavar="TIME",
            help="Before this day or time (UTC by default).",
        ),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@asynccontextmanager
async def _tables(store: str, catalog: str | None, from_log: bool) -> AsyncIterator[Tables]:
    async with existing_bus(store) as bus, tables_of(bus, catalog, from_log) as tables:
        if stale := {*tables.behind, *tables.gone}:
            warn(
                f"the catalog is behind in {counted(len(stale), 'session')}, so this may be out of "
                "date; run a worker with the Catalog plugin, or add --from-log"
            )
        yield tables
        if tables.damage is not None:
            raise click.ClickException(f"the answer lacks what is damaged: {tables.damage}")


@click.command()
@click.argument("words", nargs=-1, required=True)
@_shared_options
@click.option("--role", type=click.Choice(ROLES), help="Only messages of this role.")
@click.option("--tool", metavar="NAME", help="Only this tool's calls and results.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**60),
    default=20,
    metavar="N",
    help="Show at most N messages (20).",
)
def search(
    words: tuple[str, ...],
    store: str,
    catalog: str | None,
    from_log: bool,
    where: tuple[str, ...],
    as_json: bool,
    **filters: Any,
) -> None:
    """Find the newest messages that have all these words."""
    filters["where"] = metadata_filter(where)

    async def find() -> None:
        async with _tables(store, catalog, from_log) as tables:
            for hit in await _search.search(tables.sql, tables.bus, " ".join(words), **filters):
                if as_json:
                    say_json(attrs.asdict(hit) | {"at": hit.at.isoformat()})
                else:
                    say(f"{local_time(hit.at)}  {hit.session_id}  {hit.role}: {hit.snippet}")

    run(find)


@click.command()
@_shared_options
@click.option(
    "--by",
    multiple=True,
    metavar="NAME,...",
    help="Group by day, month, model, provider, session or a metadata key.",
)
def usage(
    store: str,
    catalog: str | None,
    from_log: bool,
    where: tuple[str, ...],
    by: tuple[str, ...],
    as_json: bool,
    **filters: Any,
) -> None:
    """Add up the tokens and dollars of model calls."""
    filters["where"] = metadata_filter(where)
    names = [name.strip() for some in by for name in some.split(",")]
    if not all(names):
        raise click.UsageError("--by has an empty name.", click.get_current_context())

    async def add_up() -> None:
        async with _tables(store, catalog, from_log) as tables:
            totals = await _usage.usage(tables.sql, by=names, **filters)
            (_print_json if as_json else _print_table)(totals)
            if any(total.unpriced_calls for total in totals) and not find_spec("genai_prices"):
                warn("dollars need the prices extra of statebus-engine")

    run(add_up)


def _print_json(totals: list[UsageTotal]) -> None:
    for total in totals:
        cost = {
            "dollars": None if total.dollars is None else float(total.dollars),
            "unpriced_calls": total.unpriced_calls,
            "priced_dollars": float(total.priced_dollars),
        }
        counts = {name: getattr(total.usage, name) for name in COUNTS}
        say_json({"group": total.group, "calls": total.calls} | counts | cost)


def _print_table(totals: list[UsageTotal]) -> None:
    if not totals:
        return
    names = [safe(name.upper()) for name in totals[0].group]
    rows = [[*names, "CALLS", "INPUT", "CACHED", "OUTPUT", "DOLLARS"], *map(_cells, totals)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row, total in zip(rows, [None, *totals], strict=True):
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            cell + pad if place < len(names) else pad + cell
            for place, (cell, pad) in enumerate(zip(row, pads, strict=True))
        ]
        if total and 0 < total.unpriced_calls < total.calls:
            unpriced = counted(total.unpriced_calls, "call")
            cells.append(f"({_dollars(total.priced_dollars)}, and {unpriced} with no price)")
        say("  ".join(cells))


def _cells(total: UsageTotal) -> list[str]:
    group = [
        "-" if value is None else safe(value if isinstance(value, str) else dump_json(value))
        for value in total.group.values()
    ]
    used = total.usage
    counts = total.calls, used.input_tokens, used.cache_read_tokens, used.output_tokens
    return [*group, *(f"{count:,}" for count in counts), _dollars(total.dollars)]


def _dollars(amount: Decimal | None) -> str:
    if amount is None:
        return "unknown"
    return "<0.0001" if 0 < amount < Decimal("0.0001") else f"{amount:,.4f}"
