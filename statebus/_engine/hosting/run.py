"""A turn that one callback opens and another closes, and what a framework reports in it."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio

from statebus._engine.core import Core
from statebus._engine.hosting.holder import GRACE, Holder, Order
from statebus._engine.hosting.pending import Pending, hand_over
from statebus._engine.hosting.replies import Then
from statebus._engine.runtime.tasks import task_local
from statebus._engine.session import Session, Turn
from statebus._engine.turn.tools import enclosing_turns
from statebus._engine.turn.turn import IfBusy
from statebus._model.agent import listed
from statebus._model.message import Message, Source
from statebus._model.values import check_choice, check_function, check_name, new_id, wrong_type
from statebus._state import calls, reporting, tools
from statebus._state.buckets import Root, ToolCall
from statebus._state.state import AppState, ImmutableState
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, StateBusError

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: The runs whose ``with`` blocks the code at hand is in, the innermost last.
_RUNS: ContextVar[tuple["Run", ...]] = task_local("statebus runs", ())
#: Names the `Run.call` that the code at hand is in.
_CALL: ContextVar[object] = task_local("statebus run call", None)


class Run:
    """One run of a framework's agent, as a turn of a session. Any thread or loop may call it.

    Its calls are carried out in the order in which they were made. ``on_stop()`` is called once, on
    the bus's thread, at Stop, if the turn is lost, or if the bus closes. The run then keeps its
    turn until it is closed, for five seconds at most. Tools are named by the provider's call id,
    and one that the transcript lacks gives None.
    """

    def __init__(
        self,
        link: object,
        opened: Callable[[], "Future[Core]"],
        session_id: str,
        on_stop: Callable[[], object] | None,
        if_busy: IfBusy,
        joins: Turn | None,
    ) -> None:
        self.session_id = check_name(session_id, "session_id")
        check_choice(if_busy, "if_busy", ("wait", "reject", "interrupt"))
        if on_stop is not None:
            check_function(on_stop, "on_stop", "of no arguments")
        self._link = link
        self._bus_opened = opened
        self._if_busy = if_busy
        self._joins = joins
        self._holder = Holder(on_stop)
        self._ended: Pending[None] | None = None
        self._running_call: object = None
        outer = [run for run in _RUNS.get() if not run._holder.closing]
        is_nested = any((run._link, run.session_id) == (link, session_id) for run in outer)
        if is_nested or (joins is not None and joins._writer in enclosing_turns()):
            raise ReentrantError(
                f"a run of session {session_id!r} inside another would wait on it; give the inner "
                "agent a session of its own"
            )

    @property
    def stopped(self) -> bool:
        return self._holder.stopped

    @property
    def joined(self) -> bool:
        """Whether it uses a turn of the app's own, which it does not end."""
        return self._joins is not None

    def open(self) -> Pending[ImmutableState]:
        """Wait for the session's turn, and return the state. Always follow it with `close`."""
        holder = self._holder
        if self._ended is not None or holder.closing:
            raise MisuseError("a run opens once; call link.run() again")
        ended = self._ended = hand_over(self._bus_opened(), self._serve, holder.opened)
        ended._future.add_done_callback(lambda future: holder.refuse_rest(future.exception()))
        return holder.opened

    async def _serve(self, core: Core) -> None:
        holder = self._holder
        try:
            if self._joins is None:
                await holder.hold(Session(core, self.session_id).turn(self._if_busy))
            else:
                await core.current(self.session_id)
                await holder.serve(self._joins)
        except Exception as error:
            if holder.opened.done():
                raise
            holder.refuse_rest(error)  # It comes out of `open`, and need not come again.

    def close(self, error: BaseException | None = None) -> Pending[None]:
        """End the turn after the calls so far, as failed if there is an ``error``."""
        self._holder.close(error)
        if self._ended is None:
            self._ended = Pending()
            self._ended._succeed(None)
            self._holder.refuse_rest(None)
        self._holder.opened._is_wanted = True
        return self._ended

    def update(self, change: Callable[[AppState], T]) -> Pending[T]:
        """As ``turn.update``, but it works after Stop too."""
        check_function(change, "change", "of the state")
        return self._order(lambda: self._holder.turn._writer.store(change))

    def call(self, fn: Callable[[Turn, *Args], Awaitable[T]], *args: *Args) -> Pending[T]:
        """Run ``await fn(turn, *args)`` on the bus's loop. Later calls wait for it."""

        async def call() -> T:
            self._running_call = name = object()
            _CALL.set(name)
            try:
                return await fn(self._holder.turn, *args)
            finally:
                self._running_call = None

        return self._order(call)

    def reply(
        self, *, id: str | None = None, provider: str | None = None, model: str | None = None
    ) -> "RunReply":
        """Begin a reply. Several may be open: the oldest streams, and the others follow it."""
        source = Source("model", provider=provider, model=model)
        return RunReply(self, new_id() if id is None else check_name(id, "id"), source)

    def start_tool(
        self,
        call_id: str,
        *,
        approved: bool = False,
        name: str | None = None,
        input: Mapping[str, Any] | None = None,
    ) -> Pending[ToolCall | None]:
        """Report that a tool is about to run, and wait if a rule asks for an approval first.

        Do not run it if the outcome is denied, or the run is stopped. ``approved`` says that the
        framework has an approval of its own for it.

        ``name`` and ``input`` are what will really run, if the framework may have changed the call.
        The rules apply to that too: one that denies it raises `RefusedError`, and one that asks
        about it puts it in the transcript in place of the model's call.
        """
        return self._permitted(reporting.start, call_id, approved, name, input)

    def check_tool(self, call_id: str) -> Pending[ToolCall | None]:
        """Apply the rules as `start_tool` does, for a framework that must know before the start."""
        return self._permitted(reporting.check, call_id)

    def _permitted(self, step: Callable[..., ToolCall | None], *args: object) -> Pending[Any]:
        holder = self._holder

        async def start() -> ToolCall | None:
            return await holder.turn._writer.store(step, *args)

        async def until_decided(record: ToolCall | None) -> ToolCall | None:
            while record is not None and record.status == "asking":
                if not await holder.wait_until(partial(calls.is_decided, call=record.call)):
                    break
                record = await start()
                if holder.root.turns.cancelling:
                    break
            return record

        return self._order(start, until_decided)

    def ask_tool(self, call_id: str, *, outside: bool = False) -> Pending[ToolCall | None]:
        """Report that a call waits for an approval, or for an ``outside`` executor's result."""

        async def ask() -> ToolCall | None:
            writer = self._holder.turn._writer
            writer.has_submitted = True  # A worker goes on, even if the answer comes at once.
            return await writer.store(reporting.ask, call_id, outside)

        return self._order(ask)

    def finish_tool(
        self, call_id: str, result: object, *, is_error: bool = False
    ) -> Pending[Message | None]:
        """Report a call's result, and return its message. One that comes again replaces it."""

        async def finish() -> Message | None:
            writer = self._holder.turn._writer

            def keep(state: AppState) -> list[Message | None]:
                if writer.is_lost(state._root):
                    return []
                return [writer.fenced(state, reporting.finish, call_id, result, is_error)]

            if not (stored := await writer.keep(keep)):
                raise writer.lost()
            return stored[0]

        return self._order(finish)

    def wait_tools(self, call_ids: Iterable[str]) -> Pending[list[ToolCall]]:
        """Return the calls once none waits for an answer, or the run is stopped."""
        holder, ids = self._holder, listed(call_ids, "call_ids")

        def records(root: Root) -> list[ToolCall]:
            state = holder.turn._core.frozen(root)
            return [found for id in ids if (found := reporting.find_call(state, id))]

        def are_answered(root: Root) -> bool:
            return all(record.status not in tools.AWAITING for record in records(root))

        async def wait(_: object) -> list[ToolCall]:
            await holder.wait_until(are_answered)
            return records(await holder.turn._core.current(self.session_id))

        return self._order(anyio.lowlevel.checkpoint, wait)

    def _order(
        self,
        work: Callable[[], Awaitable[Any]],
        rest: Callable[[Any], Awaitable[Any]] | None = None,
    ) -> Pending[Any]:
        if self._ended is None:
            raise MisuseError("open the run first")
        if self._running_call is not None and self._running_call is _CALL.get():
            raise ReentrantError(
                "a run's calls wait for the run.call() that this one is in; use its turn instead"
            )
        pending = Pending[Any]()
        self._holder.order(Order(work, pending, rest))
        return pending

    def __enter__(self) -> Self:
        opened = self.open()
        try:
            opened.result()
        except BaseException as error:
            self.close(error)._is_wanted = True
            raise
        _RUNS.set((*_RUNS.get(), self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        self._unmark()
        with suppress(*([StateBusError] if error else [])):
            self.close(error).result()

    async def __aenter__(self) -> Self:
        opened = self.open()
        try:
            await opened
        except BaseException as error:
            self.close(error)._is_wanted = True
            raise
        _RUNS.set((*_RUNS.get(), self))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        self._unmark()
        closed = self.close(error)
        if error is None:
            await closed
            return
        with anyio.move_on_after(GRACE, shield=True), suppress(StateBusError):
            await closed

    def _unmark(self) -> None:
        _RUNS.set(tuple(run for run in _RUNS.get() if run is not self))

    def __repr__(self) -> str:
        return f"<Run of session {self.session_id!r}>"


class RunReply:
    """One response of the model. Its pieces neither wait nor fail; ``part`` is as for `Reply`."""

    def __init__(self, run: Run, id: str, source: Source) -> None:
        self.id = id
        self._run = run
        self._ended: Pending[Message | None] | None = None
        self._holder = holder = run._holder
        holder.order(Order(lambda: holder.replies.begin(self, id, source.provider, source.model)))

    def text(self, piece: str, part: Hashable = None) -> None:
        self._put("text", piece, part)

    def thinking(self, piece: str, part: Hashable = None) -> None:
        self._put("thinking", piece, part)

    def start_call(self, name: str, id: str | None = None, part: Hashable = None) -> None:
        self._put("call", name, part, id)

    def arguments(self, piece: str, part: Hashable = None) -> None:
        self._put("arguments", piece, part)

    def _put(self, kind: str, piece: str, part: Hashable, call_id: str | None = None) -> None:
        hash(part)

        async def put() -> None:
            if reply := self._holder.replies.open.get(self):
                await reply.put(kind, piece, part, call_id)

        self._holder.order(Order(put))

    def end(
        self, message: Message | None = None, *, then: Then | None = None
    ) -> Pending[Message | None]:
        """Store the whole ``message`` under this reply's id, or else the pieces as cut off.

        ``then(state, stored)`` adds to the same commit. The result is the message as stored, or
        None if it was empty. A guard's refusal raises `RefusedError`. Only the first call counts.
        """
        if message is not None and type(message) is not Message:
            raise wrong_type("message", "a Message", message)
        if message is not None and message.role != "assistant":
            raise InvalidValueError(
                f"a reply ends with an assistant message, not a {message.role} one; "
                "use put_message()"
            )
        if self._ended is None:
            self._ended = self._run._order(lambda: self._holder.replies.end(self, message, then))
        return self._ended
