"""``statebus demo``."""

import contextlib
import logging
from pathlib import Path

import anyio
import anyio.abc
import click

from statebus import ImmutableState, Message, Plugin, StateBus
from statebus.cli._demo import _agent as agent
from statebus.cli._demo._screen import Screen
from statebus.cli._demo._script import SUGGESTIONS, opening_question
from statebus.cli._output import counted, logging_to, warn
from statebus.cli._running import first_error, run
from statebus.cli._serve import port_option, require_web_extra, until_signalled
from statebus.errors import SetupError, ToolStateError
from statebus.events import Event, ToolStatusChanged
from statebus.plugins import EventLogger, JsonlSink, TokenCounter, Worker

_SESSION = "demo"
_LOGS = Path("statebus-demo-logs")
#: A killed demo keeps the next one waiting for a little longer than these seconds.
_LEASE = 2.0


@click.command()
@click.option(
    "--store",
    envvar="STATEBUS_STORE",
    show_envvar=True,
    default="statebus-demo.db",
    show_default=True,
    metavar="PATH|URL",
    help="Where the session is kept.",
)
@port_option
@click.option("--once", is_flag=True, help="Play one exchange and exit, without the page.")
def demo(store: str, port: int | None, once: bool) -> None:
    """Run a scripted agent, in the terminal and in a page. It needs no key and no network."""
    try:
        if not once:
            require_web_extra()
    except SetupError as error:
        warn(f"playing one exchange only, since {error}")
        once = True
    if run(until_signalled, _run, store, port, once) and once:
        raise click.Abort


async def _run(store: str, port: int | None, once: bool) -> None:
    claim, counter, logger = _Claim(), TokenCounter(), logging.getLogger("statebus.demo")
    # With no time to drain, Ctrl-C ends the demo at once. The next one finishes the answer.
    worker = Worker(agent.answer, where={agent.MARK: True}, drain=0)
    plugins = [counter, EventLogger(logger), JsonlSink(_LOGS, backfill=False), claim, worker]
    bus = StateBus(store, plugins=plugins, on_error=_failed, lease=_LEASE, close_timeout=0.7)
    _LOGS.mkdir(exist_ok=True)
    with logging_to(logger, _LOGS / "events.log"):
        async with bus, anyio.create_task_group() as tasks:
            show = _Show(bus, claim.state, Screen(counter), tasks)
            show.screen.note("statebus demo: a real agent loop with a scripted model", "bold")
            await (show.once() if once else show.with_page(port))
            tasks.cancel_scope.cancel()


def _failed(error: BaseException, event: Event | None) -> None:
    error = first_error(error)
    warn(str(error) or repr(error))


class _Claim(Plugin):
    """Marks the demo's session, and keeps the ``state`` that it had before the worker began."""

    async def start(self) -> None:
        session = self.bus.session(_SESSION)
        info = await session.info()
        if info is not None and agent.MARK not in info.metadata:
            raise SetupError(
                f"the store has a session {_SESSION!r} of its own; give another --store"
            )
        await session.set_metadata(**{agent.MARK: True})
        self.state = await session.snapshot()


def _is_unfinished(state: ImmutableState) -> bool:
    return state.run_id is not None or bool(state.inbox)


class _Show:
    def __init__(
        self, bus: StateBus, start: ImmutableState, screen: Screen, tasks: anyio.abc.TaskGroup
    ) -> None:
        self.screen = screen
        self._bus = bus
        self._session = bus.session(_SESSION)
        self._tasks = tasks
        self._url: str | None = None
        self._start = start
        self._shown = start.seq
        self._moved = anyio.Event()

    async def once(self) -> None:
        await self._opening_exchange()
        self.screen.note("All of it is stored. Run the demo again and the session goes on.", "bold")

    async def with_page(self, port: int | None) -> None:
        from statebus.web import _inspector as inspector

        chat = inspector.Chat(agent.MARK, list(SUGGESTIONS))
        async with inspector.serve(self._bus, port, chat) as self._url:
            self.screen.note(f"Inspector: {self._url}", "bold")
            await self._opening_exchange()
            self.screen.note(f"Chat on at {self._url} or press Ctrl-C to stop.", "bold")
            await anyio.sleep_forever()

    async def _opening_exchange(self) -> None:
        state = self._start
        self._introduce(state)
        self._tasks.start_soon(self._show_events, state)
        if not _is_unfinished(state):
            await self._session.send(Message.user(opening_question(state.current_turn)))
        for record in state.open_calls if state.run_id else ():
            if record.status == "asking":
                await self._ask(record.call.key)
        end = (await self._session.answered()).seq
        while self._shown < end:
            await self._moved.wait()

    def _introduce(self, state: ImmutableState) -> None:
        note = self.screen.note
        note(f"Plugins: TokenCounter, EventLogger and JsonlSink. Logs go to {_LOGS}/", "dim")
        if state.messages:
            note(f"Resuming session {_SESSION!r}, with {counted(len(state.messages), 'message')}.")
        if state.turn_id is not None:
            note("The last demo never ended its turn. This one takes over when its lease runs out.")
        elif _is_unfinished(state):
            note("The last exchange was left unfinished. The worker finishes it.")

    async def _show_events(self, start: ImmutableState) -> None:
        async with self._session.follow(start.cursor) as feed:
            async for event in feed:
                if isinstance(event, Event):
                    await self.screen.show(event)
                if isinstance(event, ToolStatusChanged) and event.status == "asking":
                    await self._ask(event.call.key)
                self._shown = event.seq
                self._moved.set()
                self._moved = anyio.Event()

    async def _ask(self, call_key: str) -> None:
        if self._url is not None:
            self.screen.note(f"Approve or deny it at {self._url}", "bold yellow")
            return
        self.screen.note("This approval is scripted. With the page, it is yours to give.", "yellow")
        # Another process may have answered first.
        with contextlib.suppress(ToolStateError):
            await self._session.approve(call_key)
