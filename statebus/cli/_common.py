"""What every command shares: the store option, the event loop and text that is safe to print.

A command fails by raising a `StateBusError`, an `OSError` or a `click.ClickException`, which is
printed as one line. Ctrl-C and a closed pipe are handled in `_app` too.
"""

import logging
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import anyio
import click
from rich.console import Console

from statebus import Session, StateBus
from statebus.errors import NotFoundError
from statebus.events import Event
from statebus.stores import store_for
from statebus.values import dump_json

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Args = TypeVarTuple("Args")

# C0 and C1 controls, line separators, lone surrogates and the marks that reorder a line.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_BLOCK = re.compile(f"[{_CONTROLS}]")
_IN_LINE = re.compile(rf"[\t\n{_CONTROLS}]")
# A URL can reach a message as a misplaced argument, which no store has had the chance to clean.
_PASSWORD = re.compile(r"(:/{1,2}[^/:@\s]*:)\S+(?=@)|(password=)[^&\s]+", re.IGNORECASE)

#: How many events are read at once.
PAGE = 500
#: How many sessions a command that passes over many keeps in memory.
IDLE_SESSIONS = 64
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


def run(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Run a command's async body. An error from a task group comes out as itself."""
    try:
        return anyio.run(fn, *args)
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def existing_bus(store: str) -> StateBus:
    """Return a bus that refuses to open, rather than create a database."""
    return StateBus(store_for(store, create=False), max_idle_sessions=IDLE_SESSIONS)


async def existing_session(bus: StateBus, session_id: str) -> Session:
    session = bus.session(session_id)
    await _length(bus, session)
    return session


async def chosen_sessions(bus: StateBus, only: Sequence[str]) -> dict[str, int]:
    """Return the length of each of these logs, or with none named of every log, by session id."""
    if only:
        return {session_id: await _length(bus, bus.session(session_id)) for session_id in only}
    # The store is asked, because the bus would read the logs that have no status yet.
    lengths: dict[str, int] = {}
    page = await bus.store.sessions(PAGE)
    while page:
        lengths |= {listing.session_id: listing.seq for listing in page}
        page = await bus.store.sessions(PAGE, page[-1].position)
    return lengths


async def _length(bus: StateBus, session: Session) -> int:
    listing = await bus.store.describe(session.id)
    if listing is None:
        raise NotFoundError(f"there is no session {session.id!r}; `statebus ls` lists them")
    return listing.seq


async def with_descendants(bus: StateBus, session_ids: Iterable[str]) -> list[str]:
    """Return these ids, and then those of the sessions that their tools started, at any depth."""
    found = list(dict.fromkeys(session_ids))
    seen = set(found)
    for parent in found:
        async for info in bus.sessions(PAGE, where={"parent_session": parent}):
            # A fork of a child has its metadata, but is no child.
            if info.id not in seen and "forked_from" not in info.metadata:
                seen.add(info.id)
                found.append(info.id)
    return found


async def pages(session: Session, after: int | str = 0) -> AsyncIterator[list[Event]]:
    """Read a log to its end, a page at a time."""
    while page := await session.history(after, PAGE):
        yield page
        if len(page) < PAGE:
            return
        after = page[-1].cursor


@contextmanager
def logging_to(logger: logging.Logger, path: Path) -> Iterator[None]:
    """Send what an `EventLogger` logs to a file, for the length of the block."""
    with closing(logging.FileHandler(path, encoding="utf-8")) as handler:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def safe(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, as in ``\\x1b``. With ``lines``, newlines and tabs stay."""
    if lines:
        return _IN_BLOCK.sub(_spelled, text.replace("\r\n", "\n"))
    return _IN_LINE.sub(_spelled, text)


def _spelled(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def say(text: str, *, lines: bool = False) -> None:
    """Print to standard output, safely and at once."""
    print(safe(text, lines=lines), flush=True)


def warn(problem: object) -> None:
    """Print one safe line, with no password, to standard error."""
    text = _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", str(problem))
    print(f"statebus: {safe(text)}", file=sys.stderr, flush=True)


def json_line(value: Any) -> bytes:
    """Return UTF-8 JSON and a newline, with the controls that JSON allows raw escaped too."""
    text = _IN_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", dump_json(value))
    return text.encode() + b"\n"


def say_json(value: Any) -> None:
    sys.stdout.buffer.write(json_line(value))
    sys.stdout.buffer.flush()


def console(*, stderr: bool = False) -> Console:
    """Return a rich console that reads no markup in users' text. Pass that through `safe`."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
