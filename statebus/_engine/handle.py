"""What a session and a turn have in common: reading the state, and every one-line write."""

import functools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio

from statebus._engine.compaction import Summarize, store_summary, summarise
from statebus._engine.core import Core
from statebus._engine.files import FileCache, Path, resolve
from statebus._engine.live import Live
from statebus._engine.transaction import Transaction
from statebus._model.agent import listed
from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.message import Message
from statebus._model.values import (
    check_count,
    check_function,
    check_name,
    check_seconds,
)
from statebus._state import tools
from statebus._state.state import AppState, ImmutableState, frozen
from statebus._state.window.backlog import Backlog
from statebus.errors import NotFoundError
from statebus.events import LateToolResult
from statebus.stores import Head

P = ParamSpec("P")
T = TypeVar("T")


def _stored(
    command: Callable[Concatenate[AppState, P], T],
) -> Callable[Concatenate["Handle", P], Coroutine[Any, Any, T]]:
    """Turn a command of `AppState` into a write that returns once it is stored."""

    @functools.wraps(command)
    async def write(self: "Handle", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if len(args) == 1 and not kwargs:  # The commonest form, and much quicker to pass on.
            return await self._write(command, args[0])
        return await self._write(functools.partial(command, **kwargs), *args)

    return write


class Handle:
    __slots__ = ("_core", "_session_id")
    _core: Core
    _session_id: str

    def _write(self, change: Callable[..., T], *args: Any) -> Coroutine[Any, Any, T]:
        return self._core.write(self._session_id, change, *args)

    add_message = _stored(AppState.add_message)
    replace_message = _stored(AppState.replace_message)
    remove_message = _stored(AppState.remove_message)
    pin_message = _stored(AppState.pin_message)
    rewind = _stored(AppState.rewind)
    record_usage = _stored(AppState.record_usage)
    set_variable = _stored(AppState.set_variable)
    delete_variable = _stored(AppState.delete_variable)
    set_bucket = _stored(AppState.set_bucket)
    set_metadata = _stored(AppState.set_metadata)
    set_tool_context = _stored(AppState.set_tool_context)
    approve = _stored(AppState.approve)
    deny = _stored(AppState.deny)
    add_task = _stored(AppState.add_task)
    update_task = _stored(AppState.update_task)
    remove_task = _stored(AppState.remove_task)
    set_permissions = _stored(AppState.set_permissions)
    emit = _stored(AppState.emit)
    reset = _stored(AppState.reset)

    async def update(self, change: Callable[[AppState], T]) -> T:
        """Call a plain function on the state, store its changes as one, and return its result.

        It runs again if another process wrote first, so it must have no side effects.
        """
        return await self._write(check_function(change, "change", "of the state"))

    def transaction(self) -> Transaction:
        """Hold the session's lock for a block, and store its changes as one when it ends.

        Raises `ConflictError` then if another process wrote in the meantime.
        """
        return Transaction(self._core, self._session_id)

    async def snapshot(self, seq: int | None = None) -> ImmutableState:
        """Return the committed state: the current one, or the one just after event ``seq``."""
        core = self._core
        root = await core.current(self._session_id)
        if seq is not None and check_count(seq, "seq") != root.seq:
            if seq > root.seq:
                raise NotFoundError(
                    f"session {root.session_id!r} ends at seq {root.seq}, not {seq}"
                )
            root = await core.log.past(root.session_id, Head(root.log_id, seq))
        return frozen(root, core.options.count_tokens)

    async def finish_tool(
        self, call: str | ToolUseBlock, result: object, *, is_error: bool = False
    ) -> ToolResultBlock:
        """Give a call the result that an outside executor got, and return the one it now has.

        If it was closed already, the new result is only logged, as a `LateToolResult`.
        """
        return await self._write(_finish_tool, call, result, is_error)

    async def compact(
        self,
        summarize: Summarize,
        keep: int = 10,
        *,
        max_tokens: int = 50_000,
        timeout: float | None = 300,
        keep_files: Iterable[Path] = (),
    ) -> Message | None:
        """Have a summary stand, in windows, for all but at least the newest ``keep`` messages.

        ``summarize(messages)``, plain or async, returns text or a `Message`. It is given at most
        ``max_tokens`` and ``timeout`` seconds at a time, with the summary so far first. The file
        cache is cleared but for ``keep_files``. Returns the summary, or None if there was nothing
        to summarise or the history was edited, rewound or reset meanwhile.
        """
        check_function(summarize, "summarize", "of a list of messages")
        limit = check_count(max_tokens, "max_tokens", 1)
        timeout = None if timeout is None else check_seconds(timeout, "timeout")
        basis = await self.snapshot()
        paths = [resolve(basis._root, path) for path in listed(keep_files, "keep_files")]
        files = tuple(check_name(path, "keep_files", 32_768) for path in paths)
        backlog = Backlog(basis, check_count(keep, "keep"))
        summary = await summarise(basis, backlog, summarize, limit, timeout)
        if summary is None:
            return None
        return await self._write(store_summary, basis, summary, backlog.through, files)

    async def read_file(self, path: Path, encoding: str | None = None) -> str:
        """Read text, relative to the tools' ``cwd``, from the cache if the file has not changed."""
        core = self._core
        core.check()
        live = core.lives.hold(self._session_id)
        try:
            root = await core.log.current(live)
            return await anyio.to_thread.run_sync(files_of(core, live).read, root, path, encoding)
        finally:
            core.lives.drop(live)

    async def cached_files(self) -> list[str]:
        """Return the paths in this process's file cache, the least recently read first."""
        root = await self._core.current(self._session_id)
        live = self._core.lives.all.get(self._session_id)
        return live.files.paths(root) if live and live.files else []


def files_of(core: Core, live: Live) -> FileCache:
    if live.files is None:
        live.files = FileCache(core.options.max_cached_files, core.options.max_cached_bytes)
    return live.files


def _finish_tool(
    state: AppState, call: str | ToolUseBlock, result: object, is_error: bool
) -> ToolResultBlock:
    record = tools.find(state._root, call)
    message = Message.tool_result(record.call, result, is_error)
    if record.result is None:
        state.add_message(message)
    elif record.result != message.content[0]:
        state._emit(LateToolResult, record.call, message.content[0])
    return record.result or message.tool_results[0]
