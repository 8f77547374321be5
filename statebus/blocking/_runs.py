"""Plain agents and plain tools, which the bus calls in threads of their own."""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import statebus
from statebus import ImmutableState, plugins
from statebus.blocking._bridge import LOOP, Zone
from statebus.blocking._bus import StateBus
from statebus.blocking._delivery import check_plain
from statebus.blocking._session import HELD, Session, Turn
from statebus.errors import InvalidValueError, MisuseError


class WorkerOptions(TypedDict, total=False):
    concurrency: int
    where: Mapping[str, Any] | None
    drain: float
    retries: int
    backoff: float


class Worker(plugins.Worker):
    """A `statebus.plugins.Worker` for a blocking bus, which calls ``agent(turn)`` in a thread.

    When the turn is stopped, waits for a person or is handed over, the agent's next call on it
    raises `Cancelled`.
    """

    def __init__(self, agent: Callable[[Turn], object], **options: Unpack[WorkerOptions]) -> None:
        async def run(turn: statebus.Turn) -> None:
            zone = Zone(self._host._loop, turn)
            await zone.host(lambda: _call(agent, Turn(self._host._wrap(turn.session), turn, zone)))

        run.__qualname__ = check_plain(agent)
        super().__init__(run, **options)

    async def start(self) -> None:
        loop = LOOP.get(None)
        if loop is None or loop.thread is not threading.current_thread():
            raise MisuseError("on an async bus, use statebus.plugins.Worker with an async agent")
        await super().start()
        self._host: StateBus = loop.owner


def _call(agent: Callable[[Turn], object], turn: Turn) -> None:
    holder = turn.session._holder()
    HELD.add(holder)
    try:
        result = agent(turn)
    finally:
        HELD.discard(holder)
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidValueError("agent: it returned a coroutine; use statebus.plugins.Worker")


class RunningTool:
    """What a plain tool can reach, as `statebus.RunningTool` describes it."""

    def __init__(self, inner: statebus.RunningTool, bus: StateBus) -> None:
        self._inner = inner
        self._bus = bus
        self.call = inner.call
        self.session = bus._wrap(inner.session)
        # Not the turn's own zone, whose `Cancelled` could be stored as the tool's result.
        self.turn = Turn(self.session, inner.turn, bus._zone)
        self.read_file = inner.read_file

    @property
    def state(self) -> ImmutableState:
        return self._inner.state

    @property
    def variables(self) -> Mapping[str, Any]:
        return self._inner.variables

    def progress(self, text: str) -> None:
        """Tell viewers how far the tool is, in ``state.tool_progress``."""
        self._bus.call(self._inner.progress, text)

    def child_session(self, metadata: Mapping[str, Any] | None = None) -> Session:
        """Return this call's own session, for a sub-agent. A retried call gets the same one."""
        # The context ties the tool to the child's log, so that no write revives a deleted child.
        child = self._bus._zone.call_sharing_context(lambda: self._inner.child_session(metadata))
        return self._bus._wrap(child)


def current_tool() -> RunningTool:
    """Return the context of the plain tool that a blocking bus is running here."""
    inner, loop = statebus.current_tool(), LOOP.get(None)
    if loop is None:
        raise MisuseError("this tool was called by an async bus; use statebus.current_tool()")
    return RunningTool(inner, loop.owner)
