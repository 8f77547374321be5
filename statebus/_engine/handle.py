"""What a session and a turn have in common: reading the state, and every one-line write."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio

from statebus._engine import attachments, kept
from statebus._engine.compaction import Compaction, Summarize
from statebus._engine.core import Core
from statebus._engine.files import Path, resolve
from statebus._engine.storage.bindings import BINDINGS, binding_of
from statebus._engine.storage.reader import Position
from statebus._engine.transaction import Transaction
from statebus._model.agent import listed
from statebus._model.blocks import FileBlock
from statebus._model.message import Message
from statebus._model.values import (
    check_count,
    check_function,
    check_name,
    check_seconds,
)
from statebus._state.state import AppState, ImmutableState
from statebus.errors import NotFoundError, StateBusError

P = ParamSpec("P")
T = TypeVar("T")
Args = tuple[object, ...]


def _stored(
    command: Callable[Concatenate[AppState, P], T],
) -> Callable[Concatenate["Handle", P], Coroutine[Any, Any, T]]:
    """Turn a command of `AppState` into a write that returns once it is stored."""

    @functools.wraps(command)
    async def write(self: "Handle", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._write(functools.partial(command, **kwargs) if kwargs else command, args)

    return write


class Handle:
    """The base of `Session` and `Turn`, which differ in how `_write` reaches the pipeline."""

    __slots__ = ("_core", "_session_id")
    _core: Core
    _session_id: str

    def _write(self, change: Callable[..., T], args: Args = ()) -> Coroutine[Any, Any, T]:
        if BINDINGS.get() and (binding := binding_of(self._core.reader, self._session_id)):
            change = binding.around(change)
        return self._core.pipeline.write(self._session_id, change, args)

    add_message = _stored(AppState.add_message)
    replace_message = _stored(AppState.replace_message)
    remove_message = _stored(AppState.remove_message)
    pin_message = _stored(AppState.pin_message)
    rewind = _stored(AppState.rewind)
    switch_to = _stored(AppState.switch_to)
    regenerate = _stored(AppState.regenerate)
    record_usage = _stored(AppState.record_usage)
    set_variable = _stored(AppState.set_variable)
    delete_variable = _stored(AppState.delete_variable)
    set_bucket = _stored(AppState.set_bucket)
    set_metadata = _stored(AppState.set_metadata)
    set_tool_context = _stored(AppState.set_tool_context)
    approve = _stored(AppState.approve)
    deny = _stored(AppState.deny)
    finish_tool = _stored(AppState.finish_tool)
    add_task = _stored(AppState.add_task)
    update_task = _stored(AppState.update_task)
    remove_task = _stored(AppState.remove_task)
    set_permissions = _stored(AppState.set_permissions)
    set_record = _stored(AppState.set_record)
    delete_records = _stored(AppState.delete_records)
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
        binding = binding_of(self._core.reader, self._session_id)
        return Transaction(self._core, self._session_id, after=binding.check if binding else None)

    async def snapshot(self, seq: int | None = None) -> ImmutableState:
        """Return the committed state: the current one, or the one just after event ``seq``."""
        core = self._core
        root = await core.current(self._session_id)
        if seq is not None and check_count(seq, "seq") != root.seq:
            if seq > root.seq:
                raise NotFoundError(
                    f"session {root.session_id!r} ends at seq {root.seq}, not {seq}"
                )
            root = await core.reader.past(root.session_id, Position(root.log_id, seq))
        return core.frozen(root)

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
        to summarise or the history was edited, rewound or reset meanwhile. Raises `RefusedError`
        if a guard refuses the summary.
        """
        check_function(summarize, "summarize", "of a list of messages")
        limit = check_count(max_tokens, "max_tokens", 1)
        timeout = None if timeout is None else check_seconds(timeout, "timeout")
        basis = self._core.frozen(await self._core.current(self._session_id))
        paths = [resolve(basis._root, path) for path in listed(keep_files, "keep_files")]
        files = tuple(check_name(path, "keep_files", 32_768) for path in paths)
        compaction = Compaction(basis, check_count(keep, "keep"), files)
        kept = None
        try:
            summary = await compaction.summarise(summarize, limit, timeout)
            kept = summary and await self._write(compaction.store, (summary,))
            return kept
        finally:
            if kept is None and compaction.spent is not None:
                write = self._core.pipeline.write
                with suppress(StateBusError):
                    await self._core.tasks.finish(write, self._session_id, compaction.store_usage)

    async def attach(
        self,
        content: attachments.Content,
        *,
        media_type: str | None = None,
        name: str | None = None,
        id: str | None = None,
    ) -> FileBlock:
        """Store bytes, a file at a path or an async stream of bytes, for a message to refer to.

        ``media_type`` is otherwise guessed from the name. ``id`` is for copying a file along with a
        log that names it.
        """
        return await attachments.attach(self._core, self._session_id, content, media_type, name, id)

    async def read_attachment(self, file: FileBlock | str) -> bytes:
        """Return the bytes of one of this session's attachments, given its block or its id."""
        return await attachments.read(self._core, self._session_id, file)

    def stream_attachment(self, file: FileBlock | str) -> AsyncIterator[bytes]:
        """Give those bytes a mebibyte at a time."""
        return attachments.Chunks(self._core, self._session_id, file)

    async def find_attachment(self, file_id: str) -> FileBlock:
        """Return the block of one of this session's attachments, or raise `NotFoundError`."""
        return await attachments.find(self._core, self._session_id, file_id)

    async def load_attachments(self, messages: Iterable[Message]) -> list[Message]:
        """Return a window in which each `FileBlock` has its ``data``, ready for a provider."""
        return await attachments.load(self._core, self._session_id, messages)

    async def read_records(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the values of those of the records that exist, as they were at one moment."""
        return await kept.read_records(self._core, self._session_id, keys)

    async def read_file(self, path: Path, encoding: str | None = None) -> str:
        """Read text, relative to the tools' ``cwd``, from the cache if the file has not changed."""
        core = self._core
        core.lifetime.check()
        session = core.cache.hold(self._session_id)
        try:
            root = await core.reader.current(session)
            return await anyio.to_thread.run_sync(core.files_of(session).read, root, path, encoding)
        finally:
            core.cache.drop(session)

    async def cached_files(self) -> list[str]:
        """Return the paths in this process's file cache, the least recently read first."""
        root = await self._core.current(self._session_id)
        session = self._core.cache.all.get(self._session_id)
        return session.files.paths(root) if session and session.files else []
