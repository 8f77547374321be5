"""The rounds of an agent loop: run the calls, take in steering, and give the model a window.

Each round decides from the state alone, so a loop goes on from wherever an earlier turn stopped.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Self

import anyio
from anyio.abc import TaskGroup

from statebus._engine import attachments
from statebus._engine.turn.tools import Tool, start_call
from statebus._engine.turn.writer import TurnWriter
from statebus._model.agent import listed
from statebus._model.message import Message
from statebus._model.values import check_count, check_function, check_name, wrong_type
from statebus._state import inbox, runs, tools, turns
from statebus._state.buckets import Root
from statebus._state.state import AppState
from statebus._state.window.continuing import select_for_step
from statebus._state.window.select import MessageWindow
from statebus.errors import InvalidValueError, MisuseError, StepLimitError

RunTool = Callable[[str, Mapping[str, Tool], bool], Awaitable[object]]


class Toolbox:
    """The tools of a loop. ``run(key, tools, retry_safe)`` runs one, unless it must be asked."""

    def __init__(
        self,
        tools: Mapping[str, Tool] | None,
        retry_safe: Collection[str],
        outside: Collection[str],
        run: RunTool,
    ) -> None:
        if not isinstance(tools, Mapping | None):
            raise wrong_type("tools", "a dict of functions, by the names of the tools", tools)
        self._tools = dict(tools or {})
        for name, tool in self._tools.items():
            check_function(tool, f"tools[{check_name(name, 'tools')!r}]", "for the tool")
        self._retry_safe = _names(retry_safe, "retry_safe")
        self._outside = _names(outside, "outside")
        if unknown := self._retry_safe - self._tools.keys():
            raise InvalidValueError(f"retry_safe: there is no tool {min(unknown)!r}", "retry_safe")
        if both := self._outside & self._tools.keys():
            raise InvalidValueError(f"outside: {min(both)!r} is in tools too", "outside")
        self._run = run

    async def advance(self, writer: TurnWriter, key: str, name: str) -> None:
        if name in self._outside:
            await start_call(writer, key, "submit", waits=False)
        else:
            await self._run(key, self._tools, name in self._retry_safe)


def _names(names: object, path: str) -> frozenset[str]:
    return frozenset(check_name(name, path) for name in listed(names, path))


class _Calls:
    """Takes every open call as far as it can go, in parallel.

    A call that fails to be stored does not cancel the others, whose results may yet be kept.
    """

    def __init__(self, writer: TurnWriter, toolbox: Toolbox) -> None:
        self._writer = writer
        self._toolbox = toolbox
        self._running: set[str] = set()
        self._error: Exception | None = None
        self._wait = anyio.CancelScope()

    async def run(self, root: Root) -> None:
        writer = self._writer
        async with anyio.create_task_group() as tasks:
            while self._start_all(tasks, root):
                # A call may be approved while another runs.
                with anyio.CancelScope() as self._wait:
                    try:
                        await writer.core.heads.until(writer.session, self._startable)
                    except Exception as error:
                        self._error = self._error or error
                        break
                root = writer.session.root or root
        if self._error is not None:
            raise self._error

    def _startable(self, root: Root) -> list[str]:
        if self._error or self._writer.is_leaving or self._writer.is_lost(root):
            return []
        return [key for key in runs.startable(root) if key not in self._running]

    def _start_all(self, tasks: TaskGroup, root: Root) -> bool:
        for key in self._startable(root):
            self._running.add(key)
            tasks.start_soon(self._advance, key, tools.find(root, key).call.name)
        return bool(self._running)

    async def _advance(self, key: str, name: str) -> None:
        try:
            await self._toolbox.advance(self._writer, key, name)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._running.remove(key)
            self._wait.cancel()


class Steps:
    """An async iterator of windows. No task or scope outlives a round, so ``break`` is safe."""

    def __init__(
        self,
        writer: TurnWriter,
        toolbox: Toolbox,
        system: str | Message | None,
        window: MessageWindow | None,
        max_steps: int | None,
    ) -> None:
        if not isinstance(window, MessageWindow | None):
            raise wrong_type("window", "a MessageWindow", window)
        self._writer = writer
        self._toolbox = toolbox
        self._system = system
        self._window = window or MessageWindow()
        self._max_steps = None if max_steps is None else check_count(max_steps, "max_steps", 1)
        self._taken: int | None = None
        self._shown = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Message]:
        writer = self._writer
        if writer.replying:
            raise MisuseError("end the reply before the next step")
        root, steered = await self._settle()
        if self._taken is None or steered:
            self._taken = runs.steps_taken(root)
        elif writer.said_nothing and not runs.added_since(root, self._shown):
            raise StopAsyncIteration  # That is an answer too, though it leaves no message.
        if not runs.is_model_due(root):
            raise StopAsyncIteration
        if writer.is_leaving:
            await writer.suspend("interrupted")
        if self._max_steps is not None and self._taken >= self._max_steps:
            raise StepLimitError(
                f"session {writer.session_id!r} has no answer after max_steps={self._max_steps}"
            )
        self._taken += 1
        writer.seen = self._shown = root.seq
        writer.said_nothing = False
        window = select_for_step(self._window, writer.core.frozen(root), self._system)
        return await attachments.load(writer.core, writer.session_id, window)

    async def _settle(self) -> tuple[Root, bool]:
        """Return a state in which no call is left to wait for, and whether it was steered."""
        writer = self._writer
        while True:
            root, steered = await writer.write(_steer_if_settled)
            if not _has_work(root):
                return root, steered
            if runs.startable(root):
                if writer.is_leaving:
                    await writer.suspend("interrupted")
                await _Calls(writer, self._toolbox).run(root)
            elif writer.is_worker and not _is_running_tools(root):
                await writer.suspend("completed")
            else:
                await writer.wait_until(lambda root: runs.startable(root) or not _has_work(root))


def _is_running_tools(root: Root) -> bool:
    """The loop's own have returned by now, but the app may have started others."""
    return bool(tools.open_calls(root, ("running",)))


def _has_work(root: Root) -> bool:
    return bool(runs.startable(root)) or runs.awaits_answer(root) or _is_running_tools(root)


def _steer_if_settled(state: AppState) -> tuple[Root, bool]:
    root = state._root
    messages = [] if root.turns.cancelling or _has_work(root) else inbox.steering(root)
    for message in messages:
        turns.add_in_turn(state, message, must_keep=True)
    return root.copy(), bool(messages)
