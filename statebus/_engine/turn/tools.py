"""Running a tool so that its call ends with exactly one result.

The tool runs in a job of the bus, which stores what it returns. A turn that is cancelled a moment
later therefore cannot lose a finished result, and one that arrives too late is still logged.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import anyio

from statebus._engine.runtime.calling import call_user, describe, pass_on_cancellation
from statebus._engine.runtime.tasks import join, task_local
from statebus._engine.turn.children import stop_if_orphaned
from statebus._engine.turn.progress import Progress
from statebus._engine.turn.writer import TurnWriter
from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.message import Message
from statebus._model.values import check_function, thaw
from statebus._state import calls, tools
from statebus._state.buckets import ToolCall
from statebus._state.state import AppState
from statebus._state.subscribers import is_async, logger
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    NotFoundError,
    StateBusError,
    TurnLostError,
)

Tool = Callable[..., object]

#: How long a cancelled async tool gets to tidy up before the turn moves on without it.
_TIDY = 0.5


class ToolScope:
    """Marks the code that a tool runs. ``handle`` is what ``current_tool()`` returns there."""

    def __init__(self, writer: TurnWriter, handle: Any) -> None:
        self.writer = writer
        self.handle = handle
        self.outer: ToolScope | None = RUNNING.get()
        self.returned = False


RUNNING: ContextVar[ToolScope | None] = task_local("statebus tool", None)


def enclosing_turns() -> list[TurnWriter]:
    """Return the turns that are waiting for this code, because it is part of their tools."""
    scope, writers = RUNNING.get(), []
    while scope is not None and not scope.returned:
        writers.append(scope.writer)
        scope = scope.outer
    return writers


async def start_call(
    writer: TurnWriter,
    call: ToolUseBlock | str,
    action: str,
    *,
    retry_safe: bool = False,
    waits: bool = True,
) -> ToolCall:
    """Return the call once it is running, submitted or closed, or without ``waits`` asking."""
    started: ToolCall | None = None

    def advance(state: AppState) -> ToolCall | None:
        nonlocal started
        started = None
        if state._root.turns.cancelling:
            return None
        record = calls.advance(state, call, action, retry_safe)
        started = record if record.status in ("running", "submitted") else None
        return record

    while True:
        try:
            record = await writer.write(advance)
        except anyio.get_cancelled_exc_class():
            if started is not None:
                await writer.core.tasks.finish(_take_back, writer, started)
            raise
        if record is None:
            await writer.heed_cancel()
            raise MisuseError(
                f"turn {writer.turn_id!r} is being cancelled, so it starts no more tools"
            )
        writer.has_submitted |= record.status == "submitted"
        if record.status != "asking" or not waits:
            return record
        call = record.call.key
        await writer.wait_until(functools.partial(calls.is_decided, call=record.call))


async def _take_back(writer: TurnWriter, started: ToolCall) -> None:
    """Close a call whose start may have been stored just as its caller was cancelled."""
    with suppress(TurnLostError):
        await writer.store(calls.take_back, started)


async def wait_for_result(
    writer: TurnWriter, call: ToolUseBlock | str, timeout: float | None
) -> ToolResultBlock:
    key = (await writer.write(lambda state: tools.find(state._root, call))).call.key
    with anyio.move_on_after(timeout):
        await writer.wait_until(lambda root: tools.find(root, key).result)
    return await writer.write(calls.close_if_open, key, "timeout", _too_slow(timeout))


async def run_tool(
    writer: TurnWriter,
    call: ToolUseBlock | str,
    fn: Tool | Mapping[str, Tool],
    timeout: float | None,
    handle_for: Callable[[ToolUseBlock, Progress], object],
    *,
    retry_safe: bool,
    waits: bool,
) -> ToolResultBlock | None:
    """Return the call's result, or None if it must be approved and ``waits`` is off."""
    if isinstance(fn, Mapping):
        call = (await writer.write(lambda state: tools.find(state._root, call))).call
        if call.name not in fn:
            problem = f"There is no tool called {call.name!r}. There are: {', '.join(fn)}."
            return await writer.write(calls.close_if_open, call.key, "unknown_tool", problem)
        fn = fn[call.name]
    check_function(fn, "fn", "for the tool")
    record = await start_call(writer, call, "run", retry_safe=retry_safe, waits=waits)
    if record.status != "running":
        return record.result
    progress = Progress(writer, record.call)
    handle = handle_for(record.call, progress)
    return await _Execution(writer, record.call, fn, handle, progress).run(timeout)


class _Execution:
    """One run of a tool's function, in a job of its own."""

    def __init__(
        self, writer: TurnWriter, call: ToolUseBlock, fn: Tool, handle: object, progress: Progress
    ) -> None:
        self._writer = writer
        self._call = call
        self._fn = fn
        self._handle = handle
        self._progress = progress
        self._scope = anyio.CancelScope()
        self._returned = anyio.Event()
        self._given_up = False

    async def run(self, timeout: float | None) -> ToolResultBlock:
        tasks = self._writer.core.tasks
        self._job = tasks.start(self._execute, inherit=True)
        self._job.orphaned = False
        try:
            with anyio.move_on_after(timeout):
                await self._returned.wait()
        except BaseException:
            await tasks.finish(self._interrupt)
            raise
        result = await tasks.finish(
            self._settle, calls.close_if_open, self._call.key, "timeout", _too_slow(timeout)
        )
        if result is None:
            raise self._writer.lost()
        return result

    async def _interrupt(self) -> None:
        try:
            await self._settle(calls.cut_off, self._call)
        except (TurnLostError, NotFoundError):
            pass
        except Exception as error:
            # The writer owes a result that an outage held up, and the turn's end closes the rest.
            logger.warning("the result of call %r is not stored: %s", self._call.key, error)

    async def _settle(
        self, give_up: Callable[..., ToolResultBlock | None], *args: object
    ) -> ToolResultBlock | None:
        """Return the tool's own result if it has returned, and otherwise give up on it."""
        if self._returned.is_set():
            result: ToolResultBlock | None = await join(self._job)
            return result
        self._given_up = self._job.orphaned = True
        if is_async(self._fn):
            self._scope.cancel()
        try:
            return await self._writer.store(give_up, *args)
        finally:
            if self._scope.cancel_called:
                with anyio.move_on_after(_TIDY):
                    await self._job.done.wait()
            with suppress(StateBusError):  # The write above has met the same error.
                await stop_if_orphaned(self._writer, self._call.key)

    async def _execute(self) -> ToolResultBlock | None:
        scope = ToolScope(self._writer, self._handle)
        RUNNING.set(scope)
        message = None
        try:
            with self._scope:
                message = await self._answer()
        finally:
            scope.returned = True
            self._returned.set()
        if message is None or not self._writer.core.lifetime.open:
            return None
        try:
            return await self._keep(message)
        except InvalidValueError as error:
            return await self._keep(self._failure(error))

    async def _keep(self, message: Message) -> ToolResultBlock | None:
        return await self._writer.keep(functools.partial(self._record, message, self._given_up))

    async def _answer(self) -> Message:
        try:
            value = await call_user(self._fn, **thaw(self._call.input))
            return Message.tool_result(self._call, value)
        except BaseException as error:
            await pass_on_cancellation(error)
            logger.debug("tool %r failed", self._call.name, exc_info=True)
            return self._failure(error)

    def _failure(self, error: BaseException) -> Message:
        text = describe(error, 20_000)
        return Message.tool_result(self._call, text, is_error=True, error_type="error")

    def _record(self, message: Message, late: bool, state: AppState) -> ToolResultBlock | None:
        root, writer = state._root, self._writer
        if stored := root.conversation.entries.get(message.id):
            return stored.message.tool_results[0]
        if not writer.is_lost(root):
            self._progress.emit(state)
            return writer.fenced(state, calls.record_result, self._call, message, late)
        if writer.start is not None and root.log_id == writer.start[0]:
            calls.log_late_result(state, self._call, message)
        return None


def _too_slow(timeout: float | None) -> str:
    return f"The tool gave no result within {timeout or 0:g} seconds. It may still take effect."
