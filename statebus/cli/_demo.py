"""``statebus demo``."""

import contextlib
import logging
from pathlib import Path

import anyio
import anyio.abc
import click

from statebus import ImmutableState, Message, Session, StateBus, Turn
from statebus.cli import _demo_agent as agent
from statebus.cli._common import counted, logging_to, run, warn
from statebus.cli._demo_screen import Screen
from statebus.cli._demo_script import SUGGESTIONS, opening_question
from statebus.cli._serve import port_option, require_web_extra, until_signalled
from statebus.errors import SetupError, ToolStateError
from statebus.events import Event, ToolStatusChanged
from statebus.plugins import EventLogger, JsonlSink, TokenCounter

_SESSION = "demo"
_LOGS = Path("statebus-demo-logs")
#: Seconds for which a killed demo keeps the next one waiting.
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
    counter, logger = TokenCounter(), logging.getLogger("statebus.demo")
    plugins = [counter, EventLogger(logger), JsonlSink(_LOGS, backfill=False)]
    bus = StateBus(store, plugins=plugins, on_error=_failed, lease=_LEASE, close_timeout=0.7)
    async with bus:
        await _claim(bus.session(_SESSION))
        with logging_to(logger, _LOGS / "events.log"):
            async with anyio.create_task_group() as tasks:
                show = _Show(bus, Screen(counter), tasks)
                show.screen.note("statebus demo: a real agent loop with a scripted model", "bold")
                await (show.once() if once else show.with_page(port))
                tasks.cancel_scope.cancel()


def _failed(error: BaseException, event: Event | None) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    warn(str(error) or repr(error))


async def _claim(session: Session) -> None:
    info = await session.info()
    if info is not None and agent.MARK not in info.metadata:
        raise SetupError(f"the store has a session {session.id!r} of its own; give another --store")
    await session.set_metadata(**{agent.MARK: True})


class _Show:
    def __init__(self, bus: StateBus, screen: Screen, tasks: anyio.abc.TaskGroup) -> None:
        self.screen = screen
        self._bus = bus
        self._session = bus.session(_SESSION)
        self._tasks = tasks
        self._url: str | None = None
        self._turns: set[Turn] = set()
        self._shown = 0
        self._moved = anyio.Event()

    async def once(self) -> None:
        await self._opening_exchange()
        self.screen.note("All of it is stored. Run the demo again and the session goes on.", "bold")

    async def with_page(self, port: int | None) -> None:
        from statebus.web import _inspector as inspector

        chat = inspector.Chat(self._answer, agent.MARK, list(SUGGESTIONS))
        try:
            async with inspector.serve(self._bus, port, chat) as self._url:
                self.screen.note(f"Inspector: {self._url}", "bold")
                await self._opening_exchange()
                self.screen.note(f"Chat on at {self._url} or press Ctrl-C to stop.", "bold")
                await anyio.sleep_forever()
        finally:
            # The bus would wait for the page's turns to end.
            with anyio.move_on_after(0.5, shield=True):
                for turn in list(self._turns):
                    await turn.session.cancel(turn.id)

    async def _opening_exchange(self) -> None:
        state = await self._session.snapshot()
        self._introduce(state)
        self._tasks.start_soon(self._show_events, state)
        for record in state.open_calls:
            if record.status == "asking":
                await self._ask(record.call.key)
        async with self._session.turn() as turn:
            state = await turn.snapshot()
            if not agent.is_unfinished(state):
                await turn.add_message(Message.user(opening_question(state.current_turn)))
            await agent.answer(turn)
        end = (await self._session.snapshot()).seq
        while self._shown < end:
            await self._moved.wait()

    def _introduce(self, state: ImmutableState) -> None:
        note = self.screen.note
        note(f"Plugins: TokenCounter, EventLogger and JsonlSink. Logs go to {_LOGS}/", "dim")
        if state.messages:
            note(f"Resuming session {_SESSION!r}, with {counted(len(state.messages), 'message')}.")
        if state.turn_id is not None:
            note("The last run never ended its turn. This one takes over when its lease runs out.")
        elif agent.is_unfinished(state):
            note("The last exchange was left unfinished. This run finishes it.")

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

    async def _answer(self, turn: Turn) -> None:
        self._turns.add(turn)
        try:
            await agent.answer(turn)
        finally:
            self._turns.remove(turn)
