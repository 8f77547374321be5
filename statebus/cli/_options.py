"""The options that several commands share."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
encoding_option = click.option(
    "--encoding", metavar="NAME", help="For text that is not UTF-8, -16 or -32."
)


def store_option(*, required: bool = True) -> Callable[[F], F]:
    """Add ``--store``, passed as ``store``. Where it is optional, None stands for memory."""
    return click.option(
        "--store",
        envvar="STATEBUS_STORE",
        show_envvar=True,
        required=required,
        metavar="PATH|URL",
        help="A SQLite file, or a postgresql:// or redis:// URL."
        + ("" if required else " Without it, nothing is kept."),
    )


def metadata_filter(pairs: Sequence[str]) -> dict[str, str]:
    """Read the values of ``--where``."""
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("--where takes KEY=TEXT.", click.get_current_context())
    wanted = dict(pair.split("=", 1) for pair in pairs)
    if len(wanted) < len(set(pairs)):
        raise click.UsageError("--where takes one TEXT for a KEY.", click.get_current_context())
    return wanted


def moment(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    """Read an option's day or time, which is in UTC if it has no zone."""
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r:.60} is not like 2026-01-31 or 2026-01-31T09:00+01:00."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
