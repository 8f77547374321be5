"""The handles that users hold: a session, a turn of it, and a tool that the turn runs.

Each leads to the others, so they share a module. The work is done in the packages below.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import anyio

from statebus._cursors import parse_cursor
from statebus._engine import copying, erasure
from statebus._engine.attachments import in_log
from statebus._engine.core import Core
from statebus._engine.feed import Feed, Watch
from statebus._engine.files import Path
from statebus._engine.handle import Args, Handle
from statebus._engine.listing import SessionInfo, infos_of
from statebus._engine.rewriting import check_can_rewrite
from statebus._engine.runtime.tasks import task_local
from statebus._engine.storage.reader import PAGE, Position
from statebus._engine.transaction import Transaction
from statebus._engine.turn import children, tools
from statebus._engine.turn.lease import recover_if_dead
from statebus._engine.turn.progress import Progress
from statebus._engine.turn.reply import Reply
from statebus._engine.turn.steps import Steps, Toolbox
from statebus._engine.turn.tools import Tool
from statebus._engine.turn.turn import IfBusy, TurnRun, is_inside_turn
from statebus._engine.turn.writer import TurnWriter
from statebus._model.blocks import FileBlock, ToolResultBlock, ToolUseBlock
from statebus._model.message import Message, in_utc
from statebus._model.usage import Usage
from statebus._model.values import (
    check_choice,
    check_count,
    check_flag,
    check_name,
    check_seconds,
    clean_text,
    freeze_mapping,
    new_id,
)
from statebus._state import inbox, turns
from statebus._state.activity import MAX_PROGRESS
from statebus._state.buckets import Root
from statebus._state.state import AppState, ImmutableState
from statebus._state.window.select import MessageWindow
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    NotFoundError,
    ReentrantError,
    StoreError,
)
from statebus.events import Event

T = TypeVar("T")

#: The turns whose blocks the code at hand is in, or was started from.
_TURNS: ContextVar[tuple["weakref.ref[Turn]", ...]] = task_local("statebus turns", ())


class Session(Handle):
    """One conversation. Nothing exists until its first write, and every write returns stored."""

    __slots__ = ()

    def __init__(self, core: Core, session_id: str) -> None:
        self._core = core
        self._session_id = check_name(session_id, "session_id")

    @property
    def id(self) -> str:
        return self._session_id

    async def info(self) -> SessionInfo | None:
        """Return the session as it is listed, without loading it. None if there is none."""
        self._core.lifetime.check()
        listing = await self._core.lister.describe(self.id)
        return None if listing is None else (await infos_of(self._core, [listing]))[0]

    async def history(self, after: int | str = 0, limit: int | None = None) -> list[Event]:
        """Return the stored events after a seq or a cursor."""
        self._core.lifetime.check()
        log_id, seq = parse_cursor(after) if isinstance(after, str) else ("", after)
        at = Position(log_id, check_count(seq, "after"))
        last = 2**62 if limit is None else at.seq + check_count(limit, "limit")
        if last == at.seq:
            return []
        events, at, head = await self._core.reader.read(self.id, at, min(PAGE, last - at.seq))
        await self._core.reader.scan(self.id, at, min(head, last), events.extend)
        return events

    def follow(self, after: str | int | None = None, *, recover: bool = False) -> Feed:
        """Replay the events after a cursor or a seq, then deliver new ones from any process.

        With no position, or one that the log cannot serve, the first item is a `Snapshot`. With
        ``recover``, a turn whose process has died is ended while the feed is open.
        """
        return Feed(self._core, self.id, after, recover)

    def watch(self, select: Callable[[ImmutableState], T]) -> Watch[T]:
        """Deliver ``select(state)`` now, and again whenever an event changes it."""
        return Watch(self.follow(), select)

    def turn(self, if_busy: IfBusy = "wait", id: str | None = None) -> "Turn":
        """Hold the session for one run of an agent loop. Turns run one at a time, everywhere."""
        return Turn(self, if_busy, id)

    async def send(self, message: Message, mode: inbox.Mode = "queue") -> bool:
        """Store a user's message in the inbox, for a `Worker`. Returns whether its id was new.

        A queued message waits for the runs before it. One that steers joins the present run at its
        next step, and one that interrupts stops that run and goes first.
        """
        if mode != "interrupt":
            return await self._write(inbox.send, (message, mode))
        return await self._stop(inbox.send, message, mode)

    async def withdraw(self, message_id: str) -> bool:
        """Take a message out of the inbox. Returns False if it is not there, or no longer."""
        return await self._write(inbox.withdraw, (message_id,))

    async def answered(self) -> ImmutableState:
        """Wait until the inbox is empty and no run or turn is left, and return that state."""
        if (cached := self._core.cache.all.get(self.id)) and is_inside_turn(cached):
            raise ReentrantError(
                f"answered() in a turn of session {self.id!r} would wait on itself"
            )
        async with self.watch(lambda state: state) as states:
            async for state in states:
                if not (state.inbox or state.run_id or state.turn_id):
                    return state
        raise MisuseError(f"the bus closed before session {self.id!r} was answered")

    async def cancel(self, turn_id: str | None = None) -> bool:
        """Stop the running turn, or exactly that one, with its run and its child sessions.

        Returns whether there was a turn or a run. Queued messages stay, but not those of children.
        """
        return await self._stop(turns.request_cancel, turn_id, anyway=turn_id is None)

    async def _stop(self, change: Callable[..., bool], *args: object, anyway: bool = False) -> bool:
        """Make a write that may stop a turn. The children follow if it did, or ``anyway``."""
        stopped, has_children = await self._write(lambda s: (change(s, *args), bool(s.children)))
        if has_children and (stopped or anyway):
            await self._core.tasks.finish(children.stop_children, self._core, self.id)
        if stopped:
            await self.recover()
        return stopped

    async def recover(self) -> bool:
        """End a turn whose holder's lease has run out, as the next turn would, and say if so."""
        return await recover_if_dead(self._core, self.id)

    async def delete(self) -> bool:
        """Remove the session, its whole log and its children. Returns whether there was one.

        Durable subscribers first get up to the bus's ``catch_up_timeout`` to hear its last events.
        """
        self._core.lifetime.check()
        await self._core.remover.check_bound(self.id)
        await self._delete_children()  # First, so that a crash leaves a parent to delete again.
        await self._bill_reply()
        await self._core.durables.let_finish(self.id)
        existed = await self._core.tasks.finish(self._core.remover.delete, self.id)
        await self._delete_children()  # A tool may have made one meanwhile.
        return existed

    async def _bill_reply(self) -> None:
        """End a reply that has reported usage, so that subscribers hear of that before it goes."""

        def end(state: AppState) -> None:
            if (draft := state._root.draft) and draft.usage is not None:
                inbox.withdraw_all(state)
                turns.end_turn(state, "cancelled")

        with suppress(StoreError):  # A damaged log can be deleted too.
            listing = await self._core.store.describe(self.id)
            if listing is not None and listing.status in ("running", "waiting"):
                await self._write(end)

    async def _delete_children(self) -> None:
        for child_id in await children.children_of(self._core, self.id):
            await Session(self._core, child_id).delete()

    async def erase(self, message_id: str | None = None, *, before: datetime | None = None) -> int:
        """Remove the content of a message, or of all from before a time, from the whole log.

        That reaches the session's forks and children, and waits for their running turns. Returns
        how many of this session's messages and summaries lost something.
        """
        core = self._core
        core.lifetime.check()
        if (message_id is None) == (before is None):
            raise InvalidValueError("erase() takes either a message's id or before=")
        check_can_rewrite(core.store)
        if (cached := core.cache.all.get(self.id)) and is_inside_turn(cached):
            raise ReentrantError(f"erase() in a turn of session {self.id!r} would wait on itself")
        await core.remover.check_bound(self.id)
        if message_id is None:
            return await erasure.erase_before(core, self.id, in_utc(before, "before"))
        await self.withdraw(message_id)  # No model gets it while this waits for a turn.
        return await erasure.erase_message(core, self.id, message_id)

    async def purge_records(self) -> None:
        """Rewrite the log without the records that were deleted or overwritten, between turns."""
        self._core.lifetime.check()
        await self._core.remover.check_bound(self.id)
        await erasure.erase_log(self._core, self.id, lambda *_: False, purge=True)

    async def attachments(self) -> list[FileBlock]:
        """Return every file that the log refers to, in its past too."""
        self._core.lifetime.check()
        return list((await in_log(self._core, self.id)).values())

    async def total_usage(self) -> Usage:
        """Return the usage of the session and of all its descendants."""
        total = (await self.snapshot()).usage
        for child_id in await children.children_of(self._core, self.id):
            total += await Session(self._core, child_id).total_usage()
        return total

    async def fork(self, new_id: str, seq: int | None = None) -> "Session":
        """Copy the log, up to ``seq``, into a new session with ``forked_from`` in its metadata.

        A turn that was running at that point is ended in the copy, as after a crash, and a call
        that was approved but had not started must be approved again.
        """
        fork = Session(self._core, new_id)
        now = await self.snapshot()
        state = now if seq is None else await self.snapshot(seq)
        if not state.seq and await self.info() is None:
            raise NotFoundError(f"there is no session {self.id!r} to fork")
        await copying.fork(self._core, state._root, fork.id, now._root)
        return fork

    async def restore(self, events: Iterable[Event], *, partial: bool = False) -> int:
        """Append events from a copy of a log, keeping their cursors. Returns how many were new.

        They must start the session, or continue its log. Those that it has already are skipped.
        ``partial`` says that more will follow, and keeps workers off the session until then.
        """
        return await copying.restore(self._core, self.id, events, check_flag(partial, "partial"))

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"


class Turn(Handle):
    """Has the session's write methods, each of which checks that the log still names this turn."""

    def __init__(self, session: Session, if_busy: IfBusy, id: str | None) -> None:
        check_choice(if_busy, "if_busy", ("wait", "reject", "interrupt"))
        self._core = session._core
        self._session_id = session.id
        self.session = session
        self.id = new_id() if id is None else check_name(id, "id")
        self._writer = TurnWriter(self._core, session.id, self.id)
        self._run = TurnRun(self._writer, if_busy, id_was_given=id is not None)

    @property
    def cancelled(self) -> bool:
        """True once the block has been left because of ``session.cancel()``."""
        return self._run.cancelled

    def reply(
        self,
        *,
        id: str | None = None,
        provider: str | None = None,
        model: str | None = None,
        buffered: bool = False,
    ) -> Reply:
        """Stream one model response into ``state.draft``, and store it when the block ends.

        If it is ``buffered``, calls, blocks and usage may return before they are stored, as text
        does, and so share its commits.
        """
        return Reply(self._writer, id, provider, model, buffered)

    def steps(
        self,
        tools: Mapping[str, Tool] | None = None,
        *,
        system: str | Message | None = None,
        window: MessageWindow | None = None,
        max_steps: int | None = 100,
        timeout: float | None = None,
        retry_safe: Collection[str] = (),
        outside: Collection[str] = (),
    ) -> AsyncIterator[list[Message]]:
        """Give a window each time that the model is due, until there is a finished answer.

        Before each one, the pending calls run in parallel, for ``timeout`` seconds at most, and
        steering messages are taken in. Calls of the tools named in ``outside`` are submitted, and
        wait for ``finish_tool``. Raises `StepLimitError` after ``max_steps`` replies.
        """
        toolbox = Toolbox(tools, retry_safe, outside, partial(self._run_tool, _timeout(timeout)))
        return Steps(self._writer, toolbox, system, window, max_steps)

    async def run_tool(
        self,
        call: ToolUseBlock | str,
        fn: Tool | Mapping[str, Tool],
        timeout: float | None = None,
        *,
        retry_safe: bool = False,
    ) -> ToolResultBlock:
        """Call ``fn(**call.input)`` once it is permitted, a plain function in a thread.

        An exception, a timeout or a denial gives an error result. A call that is finished gives
        the result that it has. The timeout starts when the tool does. ``fn`` may be a mapping of
        tools by name; a name that it lacks then gives an error result too. A ``retry_safe`` call
        that is cut off, other than by Stop, is pending again.
        """
        is_safe = check_flag(retry_safe, "retry_safe")
        result = await self._run_tool(_timeout(timeout), call, fn, is_safe, waits=True)
        assert result is not None
        return result

    async def _run_tool(
        self,
        timeout: float | None,
        call: ToolUseBlock | str,
        fn: Tool | Mapping[str, Tool],
        retry_safe: bool,
        waits: bool = False,
    ) -> ToolResultBlock | None:
        handle = partial(RunningTool, self)
        return await tools.run_tool(
            self._writer, call, fn, timeout, handle, retry_safe=retry_safe, waits=waits
        )

    async def submit_tool(self, call: ToolUseBlock | str) -> bool:
        """Mark a call as handed to an outside executor, which answers with ``finish_tool``.

        Waits for permission first. Returns False if the call is closed and must not be handed over.
        """
        return (await tools.start_call(self._writer, call, "submit")).result is None

    async def wait_tool(
        self, call: ToolUseBlock | str, timeout: float | None = None
    ) -> ToolResultBlock:
        """Wait for a call's result from any process. At the timeout, close it with an error."""
        return await tools.wait_for_result(self._writer, call, _timeout(timeout))

    async def snapshot(self, seq: int | None = None) -> ImmutableState:
        """As for a session. The next reply is taken to answer this state, not later messages."""
        state = await super().snapshot(seq)
        self._writer.seen = state.seq if seq is None and self._writer.stage == "running" else None
        return state

    def transaction(self) -> Transaction:
        self._writer.check_running()
        return Transaction(
            self._core, self._session_id, self._writer.fence, self._writer.note_change
        )

    async def __aenter__(self) -> Self:
        await self._run.enter()
        self._outer = _TURNS.get()
        _TURNS.set((*self._outer, weakref.ref(self)))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        _TURNS.set(self._outer)
        return await self._run.exit(kind, error, tb)

    def _write(self, change: Callable[..., T], args: Args = ()) -> Coroutine[Any, Any, T]:
        return self._writer.write(change, *args)

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of session {self._session_id!r}>"


class RunningTool:
    """What a tool can reach while it runs: its ``call``, its ``turn`` and its ``session``."""

    def __init__(self, turn: Turn, call: ToolUseBlock, progress: Progress | None = None) -> None:
        self.call = call
        self._progress = progress or Progress(turn._writer, call)
        self.turn = turn
        self.session = turn.session
        self._cached = turn._writer.session
        self._files = turn._core.files_of(self._cached)

    @property
    def state(self) -> ImmutableState:
        """The latest state that this process knows. It needs no await, so threads can read it."""
        return self.turn._core.frozen(self._cached.root or Root(self.session.id))

    @property
    def variables(self) -> Mapping[str, Any]:
        return self.state.variables

    async def progress(self, text: str) -> None:
        """Tell viewers how far the tool is, in ``state.tool_progress``. It does not wait."""
        self.turn._core.lifetime.check()
        self.turn._core.pipeline.need_format_2("progress()")
        if len(text := clean_text(text, "text")) > MAX_PROGRESS:
            raise InvalidValueError(f"text: over the limit of {MAX_PROGRESS:,} characters", "text")
        self._progress.report(text)
        await anyio.lowlevel.checkpoint()

    async def child_session(self, metadata: Mapping[str, Any] | None = None) -> Session:
        """Return this call's own session, for a sub-agent. A retried call gets the same one.

        It starts with the parent's rules, tool context and metadata, with ``metadata`` merged in.
        """
        own = freeze_mapping(metadata, "metadata")
        return Session(
            self.turn._core, await children.open_child(self.turn._writer, self.call, own)
        )

    def read_file(self, path: Path, encoding: str | None = None) -> str:
        """The blocking form of ``session.read_file``, for a plain tool."""
        return self._files.read(self.state._root, path, encoding)

    def run(self, write: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """From a plain tool's thread, await a write: ``tool.run(tool.turn.set_variable, k, v)``."""
        return anyio.from_thread.run(write, *args)


def current_tool() -> RunningTool:
    """Return the context of the tool that ``turn.run_tool`` is running here."""
    scope = tools.RUNNING.get()
    if scope is None:
        raise MisuseError("current_tool() works only inside a tool that run_tool() called")
    tool: RunningTool = scope.handle
    return tool


def enclosing_turn(fits: Callable[[Turn], bool]) -> Turn | None:
    turns = filter(None, (reference() for reference in _TURNS.get()))
    return next((turn for turn in turns if turn._writer.stage == "running" and fits(turn)), None)


def _timeout(timeout: float | None) -> float | None:
    return None if timeout is None else check_seconds(timeout, "timeout")
