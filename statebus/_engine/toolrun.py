"""Running a tool so that its call ends with exactly one result.

The tool runs in a job of the bus, which stores what it returns. A turn that is cancelled a moment
later therefore cannot lose a finished result, and one that arrives too late is still logged.
"""

import functools
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from statebus._engine.calling import call_user, describe
from statebus._engine.files import Path
from statebus._engine.handle import files_of
from statebus._engine.mailbox import pass_on_cancellation
from statebus._engine.tasks import join
from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.message import Message
from statebus._model.values import check_function, thaw
from statebus._state import permissions, tools
from statebus._state.buckets import Root, ToolCall
from statebus._state.state import AppState, ImmutableState, frozen
from statebus._state.subscribers import is_async, logger
from statebus._state.turns import close_call
from statebus.errors import MisuseError, NotFoundError, TurnLostError
from statebus.events import LateToolResult

if TYPE_CHECKING:
    from statebus._engine.turn import Turn

T = TypeVar("T")
Tool = Callable[..., object]

#: How long a cancelled async tool gets to tidy up before the turn moves on without it.
_TIDY = 0.5


class RunningTool:
    """What a tool can reach while it runs: its ``call``, its ``turn`` and its ``session``."""

    def __init__(self, turn: "Turn", call: ToolUseBlock) -> None:
        self.call = call
        self.turn = turn
        self.session = turn.session
        self._returned = False
        self._outer: RunningTool | None = RUNNING.get()
        self._files = files_of(turn._core, turn._live)

    @property
    def state(self) -> ImmutableState:
        """The latest state that this process knows. It needs no await, so threads can read it."""
        root = self.turn._live.root or Root(self.session.id)
        return frozen(root, self.turn._core.options.count_tokens)

    @property
    def variables(self) -> Mapping[str, Any]:
        return self.state.variables

    def read_file(self, path: Path, encoding: str | None = None) -> str:
        """The blocking form of ``session.read_file``, for a plain tool."""
        return self._files.read(self.state._root, path, encoding)

    def run(self, write: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """From a plain tool's thread, await a write: ``tool.run(tool.turn.set_variable, k, v)``."""
        return anyio.from_thread.run(write, *args)


RUNNING: ContextVar[RunningTool | None] = ContextVar("statebus tool", default=None)


def current_tool() -> RunningTool:
    """Return the context of the tool that ``turn.run_tool`` is running here."""
    tool = RUNNING.get()
    if tool is None:
        raise MisuseError("current_tool() works only inside a tool that run_tool() called")
    return tool


async def admit(turn: "Turn", call: ToolUseBlock | str, action: str) -> ToolCall:
    """Return the call once it is running or submitted, or has been closed instead."""
    started: ToolCall | None = None

    def advance(state: AppState) -> ToolCall | None:
        nonlocal started
        started = None
        if state._root.turns.cancelling:
            return None
        key = tools.find(state._root, call).call.key
        permissions.admit(state, key, action)
        record = tools.find(state._root, key)
        started = record if record.status in ("running", "submitted") else None
        return record

    while True:
        try:
            record = await turn._write(advance)
        except anyio.get_cancelled_exc_class():
            if started is not None:
                await turn._core.tasks.finish(_take_back, turn, started)
            raise
        if record is None:
            await turn._heed_cancel()
            raise MisuseError(f"turn {turn.id!r} is being cancelled, so it starts no more tools")
        if record.status != "asking":
            return record
        call = record.call.key
        await turn._wait_until(functools.partial(_is_decided, record))


async def _take_back(turn: "Turn", started: ToolCall) -> None:
    """Close a call whose start may have been stored just as its caller was cancelled."""

    def close(state: AppState) -> None:
        if state.tool_calls.get(started.call.key) == started:
            close_call(state, started.call, "not_run")

    with suppress(TurnLostError):
        await turn._store(close)


def _is_decided(record: ToolCall, root: Root) -> bool:
    row = root.tools.calls.get(record.call.key)
    if row is None or row[1].status != "asking":
        return True
    return permissions.decide(root.permissions, record.call) == "deny"


async def wait_for_result(
    turn: "Turn", call: ToolUseBlock | str, timeout: float | None
) -> ToolResultBlock:
    key = (await turn._write(lambda state: tools.find(state._root, call))).call.key
    with anyio.move_on_after(timeout):
        await turn._wait_until(lambda root: tools.find(root, key).result)
    return await turn._write(_close, key, "timeout", _too_slow(timeout))


async def run_tool(
    turn: "Turn", call: ToolUseBlock | str, fn: Tool | Mapping[str, Tool], timeout: float | None
) -> ToolResultBlock:
    if isinstance(fn, Mapping):
        call = (await turn._write(lambda state: tools.find(state._root, call))).call
        if call.name not in fn:
            problem = f"There is no tool called {call.name!r}. There are: {', '.join(fn)}."
            return await turn._write(_close, call.key, "unknown_tool", problem)
        fn = fn[call.name]
    check_function(fn, "fn", "for the tool")
    record = await admit(turn, call, "run")
    return record.result or await _Execution(turn, record.call, fn).run(timeout)


class _Execution:
    def __init__(self, turn: "Turn", call: ToolUseBlock, fn: Callable[..., object]) -> None:
        self._turn = turn
        self._call = call
        self._fn = fn
        self._scope = anyio.CancelScope()
        self._returned = anyio.Event()
        self._given_up = False

    async def run(self, timeout: float | None) -> ToolResultBlock:
        tasks = self._turn._core.tasks
        self._job = tasks.start(self._execute, inherit=True)
        self._job.orphaned = False
        try:
            with anyio.move_on_after(timeout):
                await self._returned.wait()
        except BaseException:
            await tasks.finish(self._interrupt)
            raise
        result = await tasks.finish(self._settle, "timeout", _too_slow(timeout))
        if result is None:
            raise self._turn._lost()
        return result

    async def _interrupt(self) -> None:
        try:
            await self._settle("interrupted", None)
        except (TurnLostError, NotFoundError):
            pass
        except Exception:
            logger.exception("the result of call %r could not be stored", self._call.key)

    async def _settle(self, error_type: str, text: str | None) -> ToolResultBlock | None:
        """Return the tool's own result if it has returned, and otherwise give up on it."""
        if self._returned.is_set():
            result: ToolResultBlock | None = await join(self._job)
            return result
        self._given_up = self._job.orphaned = True
        if is_async(self._fn):
            self._scope.cancel()
        closed = await self._turn._store(_close, self._call.key, error_type, text)
        if self._scope.cancel_called:
            with anyio.move_on_after(_TIDY):
                await self._job.done.wait()
        return closed

    async def _execute(self) -> ToolResultBlock | None:
        tool = RunningTool(self._turn, self._call)
        RUNNING.set(tool)
        message = None
        try:
            with self._scope:
                message = await self._answer()
        finally:
            tool._returned = True
            self._returned.set()
        core = self._turn._core
        if message is None or not core.open:
            return None
        return await core.write(self._turn.session.id, self._record, message, self._given_up)

    async def _answer(self) -> Message:
        try:
            value = await call_user(self._fn, **thaw(self._call.input))
            return Message.tool_result(self._call, value)
        except BaseException as error:
            await pass_on_cancellation(error)
            logger.debug("tool %r failed", self._call.name, exc_info=True)
            text = describe(error, 20_000)
            return Message.tool_result(self._call, text, is_error=True, error_type="error")

    def _record(self, state: AppState, message: Message, late: bool) -> ToolResultBlock | None:
        root, turn = state._root, self._turn
        row = None if turn._is_lost(root) else root.tools.calls.get(self._call.key)
        if row and row[1].result is None and not late:
            state.add_message(message)
            return message.tool_results[0]
        if turn._start is not None and root.log_id == turn._start[0]:
            state._emit(LateToolResult, self._call, message.content[0])
        if turn._is_lost(root):
            return None
        return row[1].result if row else message.tool_results[0]


def _close(state: AppState, key: str, error_type: str, text: str | None) -> ToolResultBlock:
    """Close a call unless it has a result, and return the one that it then has."""
    record = tools.find(state._root, key)
    if record.result is None:
        close_call(state, record.call, error_type, text)
    result = tools.find(state._root, key).result
    assert result is not None
    return result


def _too_slow(timeout: float | None) -> str:
    return f"The tool gave no result within {timeout or 0:g} seconds. It may still take effect."
