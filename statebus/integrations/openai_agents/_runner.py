"""The runner's three calls, on a session."""

import asyncio
import inspect
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import anyio
from agents import Agent, RunResultStreaming, StreamEvent
from agents.lifecycle import RunHooksBase

from statebus.errors import InvalidValueError, MisuseError
from statebus.integrations.kit import Link
from statebus.integrations.openai_agents._errors import RunStoppedError
from statebus.integrations.openai_agents._turn import AgentTurn, Input, Result

_OTHER_HISTORIES = (
    "session",
    "conversation_id",
    "previous_response_id",
    "auto_previous_response_id",
)
#: Seconds for which a caller that is cancelled waits for its run to end.
_GRACE = 5


class LiveRunner:
    """Takes the arguments of the SDK's ``Runner``, with ``session_id`` in place of ``session``.

    With None as the input, a run goes on from what the session holds.
    """

    def __init__(self, runner: Any, link: Link, stream: bool) -> None:
        if not (hasattr(runner, "run") and hasattr(runner, "run_streamed")):
            raise InvalidValueError(
                f"runner: expected agents.Runner, got {type(runner).__name__}", "runner"
            )
        self._runner, self._link, self._stream = runner, link, stream

    async def run(
        self, starting_agent: Agent[Any], input: Input = None, *, session_id: str, **options: Any
    ) -> Result:
        """Run the agent in a turn of the session. Raises `RunStoppedError` after Stop."""
        turn = self._starter(starting_agent, input, session_id, options)(stream=self._stream)
        await _wait_for(turn)
        if turn.stopped or turn.task.cancelled() or turn.result is None:
            raise RunStoppedError(f"the run of session {session_id!r} was stopped")
        return turn.result

    def run_sync(
        self, starting_agent: Agent[Any], input: Input = None, *, session_id: str, **options: Any
    ) -> Result:
        """As `run`, on the thread's default event loop, which the SDK's clients are bound to."""
        loop = _idle_loop()
        task = loop.create_task(self.run(starting_agent, input, session_id=session_id, **options))
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():
                with suppress(asyncio.CancelledError):
                    loop.run_until_complete(task)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Input = None, *, session_id: str, **options: Any
    ) -> "LiveStream":
        """Start a run, which goes on whether or not its events are read."""
        return LiveStream(self._starter(starting_agent, input, session_id, options))

    def close(self) -> None:
        """Close the bus, unless the app opened it. A path or a URL opens again when it is used."""
        self._link.close()

    def _starter(
        self, agent: Agent[Any], input: Input, session_id: str, options: dict[str, Any]
    ) -> Callable[..., AgentTurn]:
        for name in _OTHER_HISTORIES:
            if options.get(name) not in (None, False):
                raise InvalidValueError(
                    f"{name}: the history is in session {session_id!r}, so leave this out", name
                )
        if not isinstance(options.get("hooks"), RunHooksBase | None):
            raise TypeError(f"hooks: expected RunHooks, got {type(options['hooks']).__name__}")
        # A wrong name must fail before the prompt is stored.
        inspect.signature(self._runner.run).bind(agent, input, **options)
        return partial(AgentTurn, self._runner, self._link, session_id, agent, input, options)


class LiveStream:
    """Stands for the SDK's ``RunResultStreaming``, which exists once the run has its turn.

    After Stop the events end, as they do after `cancel`, and ``stopped`` is true.
    """

    def __init__(self, start: Callable[..., AgentTurn]) -> None:
        self._events: asyncio.Queue[StreamEvent | None] = asyncio.Queue()
        self._readers = 0
        self._caught_up = asyncio.Event()
        self._turn = start(stream=True, on_event=self._put)
        self._turn.task.add_done_callback(lambda _: self._events.put_nowait(None))

    @property
    def is_complete(self) -> bool:
        return self._turn.task.done()

    @property
    def stopped(self) -> bool:
        return self._turn.stopped

    @property
    def final_output(self) -> Any:
        return None if self._turn.result is None else self._turn.result.final_output

    @property
    def run_loop_exception(self) -> BaseException | None:
        return self._turn.error

    def cancel(self, mode: Literal["immediate", "after_turn"] = "immediate") -> None:
        """End the run at once, or when the model's response and its tools have finished."""
        if mode == "immediate":
            self._turn.task.cancel()
            while not (self.is_complete or self._events.empty()):
                self._events.get_nowait()
        else:
            self._turn.ends_after_step = True
        if isinstance(self._turn.result, RunResultStreaming):
            self._turn.result.cancel(mode)

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        """Give the SDK's events, and then raise the run's error if it had one."""
        self._readers += 1
        try:
            while not (self.is_complete and self._events.empty()):
                if self._events.empty():
                    self._caught_up.set()
                if (event := await self._next()) is not None:
                    yield event
        finally:
            self._readers -= 1
            self._caught_up.set()
        await _wait_for(self._turn)

    async def _next(self) -> StreamEvent | None:
        try:
            return await self._events.get()
        except asyncio.CancelledError:
            await _cancel(self._turn)
            raise

    async def _put(self, event: StreamEvent) -> None:
        self._events.put_nowait(event)
        if self._readers and getattr(event, "name", "") in ("tool_output", "handoff_occured"):
            # As in the SDK, a reader gets the chance to cancel before the next step begins.
            self._caught_up.clear()
            await self._caught_up.wait()

    def __getattr__(self, name: str) -> Any:
        if name == "_turn":
            raise AttributeError(name)
        if self._turn.result is not None:
            return getattr(self._turn.result, name)
        if name in ("interruptions", "new_items", "raw_responses"):
            return []
        raise AttributeError(f"the run has not started, so it has no {name!r} yet")


async def _wait_for(turn: AgentTurn) -> None:
    try:
        await asyncio.wait([turn.task])
    except asyncio.CancelledError:
        await _cancel(turn)
        raise
    if turn.error is not None:
        raise turn.error


async def _cancel(turn: AgentTurn) -> None:
    if not turn.task.cancelling():
        turn.task.cancel()
    with anyio.move_on_after(_GRACE, shield=True):
        await asyncio.wait([turn.task])


def _idle_loop() -> asyncio.AbstractEventLoop:
    loop = None
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        loop = asyncio.get_event_loop()
    if loop is not None and loop.is_running():
        raise MisuseError("run_sync() cannot be called on a running event loop; await run()")
    if loop is None or loop.is_closed():
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
