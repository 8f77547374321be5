"""``statebus replay``."""

import logging
import sys
import tempfile
from collections import Counter, deque
from contextlib import ExitStack
from pathlib import Path

import anyio
import click
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from statebus import StateBus
from statebus.cli._options import FILE, encoding_option, store_option
from statebus.cli._output import console, counted, logging_to, safe, say, warn
from statebus.cli._running import run
from statebus.cli._text import summary
from statebus.events import ContentErased, Event, MessageAdded
from statebus.plugins import EventLogger, JsonlSink, TokenCounter

_ROLES = ("system", "user", "assistant")
_ROWS = 8
_DELAY_ON_A_TERMINAL = 0.08


@click.command()
@click.argument("file", type=FILE)
@store_option(required=False)
@click.option(
    "--delay",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help=f"Between messages: {_DELAY_ON_A_TERMINAL} on a terminal, otherwise 0.",
)
@click.option(
    "--logs",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where the plugins write: STORE.logs for a file, otherwise a temporary folder.",
)
@encoding_option
def replay(
    file: str, store: str | None, delay: float | None, logs: Path | None, encoding: str | None
) -> None:
    """Play recorded conversations through the bus, showing events and token totals.

    They run side by side, with the plugins TokenCounter, EventLogger and JsonlSink.
    """
    if delay is None:
        delay = _DELAY_ON_A_TERMINAL if sys.stdout.isatty() else 0
    if logs is None and store and ":/" not in store and "=" not in store and store != ":memory:":
        logs = Path(f"{store}.logs")
    with ExitStack() as stack:
        folder = logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run(_replay, file, encoding, store, delay, folder, logs is not None)


async def _replay(
    file: str, encoding: str | None, store: str | None, delay: float, logs: Path, kept: bool
) -> None:
    from statebus.formats.files import import_file  # Here, so that other commands start sooner.

    counter, logger = TokenCounter(), logging.getLogger("statebus.replay")
    view = _View(counter, live=sys.stdout.isatty())
    failures: list[BaseException] = []
    playing = anyio.CancelScope()

    def stop(error: BaseException, event: Event | None) -> None:
        failures.append(error)
        playing.cancel()

    plugins = [counter, EventLogger(logger), _PassingSink(logs, backfill=False)]
    async with StateBus(store, plugins=plugins, on_error=stop) as bus:
        bus.subscribe(view.note, Event, ContentErased)
        with logging_to(logger, logs / "events.log"), playing:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(view.draw)
                report = await import_file(
                    bus, file, encoding=encoding, delay=delay, on_problem=warn
                )
                await bus.drain()
                tasks.cancel_scope.cancel()
        if failures:
            raise failures[0]
        for session_id in report.sessions:
            totals = await counter.totals(session_id)
            roles = ", ".join(f"{role} {totals.by_role[role]:,}" for role in _ROLES)
            say(f"{session_id}: {counted(totals.total, 'token')} ({roles})")
    if kept:
        say(f"The plugins wrote to {logs}")
    say(f"Replayed {counted(len(report.sessions), 'session')}: {view.counts()}")


class _PassingSink(JsonlSink):
    """A replay does not come back, so it leaves no durable subscriber in the store."""

    async def _subscribe(self) -> None:
        pass


class _View:
    """A panel that is redrawn on a terminal, and elsewhere one plain line for each event."""

    def __init__(self, counter: TokenCounter, *, live: bool) -> None:
        self._counter = counter
        self._live = live
        self._by_type: Counter[str] = Counter()
        self._tokens = 0
        self._recent: deque[str] = deque(maxlen=_ROWS)
        self._active: dict[str, None] = {}

    def note(self, event: Event) -> None:
        self._by_type[event.type] += 1
        self._tokens += event.tokens if isinstance(event, MessageAdded) else 0
        line = f"{event.session_id} #{event.seq} {event.type} {summary(event)}"
        if not self._live:
            say(f"[{self._tokens:>7,} tokens] {line}")
            return
        self._recent.append(line)
        self._active.pop(event.session_id, None)
        self._active[event.session_id] = None
        if len(self._active) > _ROWS:
            del self._active[next(iter(self._active))]

    def counts(self) -> str:
        counts = (f"{count} {name}" for name, count in self._by_type.most_common())
        return ", ".join(counts) or "no events, as the store holds all of it already"

    async def draw(self) -> None:
        if not self._live:
            return
        with Live(console=console(), transient=True, auto_refresh=False) as live:
            while True:
                await anyio.sleep(0.1)
                if self._by_type:
                    live.update(await self._panel(), refresh=True)

    async def _panel(self) -> Group:
        table = Table("session", box=None, pad_edge=False)
        for heading in (*_ROLES, "tokens"):
            table.add_column(heading, justify="right")
        for session_id in sorted(self._active):
            totals = await self._counter.totals(session_id)
            numbers = [*(totals.by_role[role] for role in _ROLES), totals.total]
            table.add_row(Text(safe(session_id)[:40]), *(f"{number:,}" for number in numbers))
        lines = [Text(safe(line), no_wrap=True, overflow="ellipsis") for line in self._recent]
        total = Text(safe(f"{self.counts()}; {counted(self._tokens, 'token')}"), style="bold")
        return Group(*lines, Text(), table, Text(), total)
