"""A turn: one run of an agent loop, which holds its session until it ends."""

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import anyio

from statebus._engine.calling import describe
from statebus._engine.handle import Handle
from statebus._engine.lease import Lease
from statebus._engine.reply import Reply
from statebus._engine.tasks import Job
from statebus._engine.toolrun import RUNNING, Tool, admit, run_tool, wait_for_result
from statebus._engine.transaction import Transaction, refuse_deadlock
from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.values import check_choice, check_name, check_seconds, clean_text, new_id
from statebus._state import turns
from statebus._state.buckets import Root
from statebus._state.state import AppState, ImmutableState
from statebus._state.subscribers import logger
from statebus.errors import MisuseError, ReentrantError, SessionBusyError, StoreError, TurnLostError

if TYPE_CHECKING:
    from statebus._engine.session import Session

T = TypeVar("T")
IfBusy = Literal["wait", "reject", "interrupt"]

#: How long "reject" waits on a holder that the log does not name, which is starting or ending.
_HANDOVER = 1.0
_RETRY = 0.5


class Turn(Handle):
    """Has the session's write methods, each of which checks that the log still names this turn.

    ``cancelled`` is true once the block has been left because of ``session.cancel()``.
    """

    def __init__(self, session: "Session", if_busy: IfBusy, id: str | None) -> None:
        self._core = session._core
        self._session_id = session.id
        self._if_busy = check_choice(if_busy, "if_busy", ("wait", "reject", "interrupt"))
        self._id_was_given = id is not None
        self._start: tuple[str, int] | None = None
        self._stage = "new"
        self._watcher: Job | None = None
        self._replying = False
        #: The seq of the latest snapshot, until the turn writes again.
        self._seen: int | None = None
        self.session = session
        self.id = new_id() if id is None else check_name(id, "id")
        self.cancelled = False

    def reply(
        self, *, id: str | None = None, provider: str | None = None, model: str | None = None
    ) -> Reply:
        """Stream one model response into ``state.draft``, and store it when the block ends."""
        return Reply(self, id, provider, model)

    async def run_tool(
        self, call: ToolUseBlock | str, fn: Tool | Mapping[str, Tool], timeout: float | None = None
    ) -> ToolResultBlock:
        """Call ``fn(**call.input)`` once it is permitted, a plain function in a thread.

        An exception, a timeout or a denial gives an error result. A call that is finished gives
        the result that it has. The timeout starts when the tool does. ``fn`` may be a mapping of
        tools by name; a name that it lacks then gives an error result too.
        """
        return await run_tool(self, call, fn, _timeout(timeout))

    async def submit_tool(self, call: ToolUseBlock | str) -> bool:
        """Mark a call as handed to an outside executor, which answers with ``finish_tool``.

        Waits for permission first. Returns False if the call is closed and must not be handed over.
        """
        return (await admit(self, call, "submit")).result is None

    async def wait_tool(
        self, call: ToolUseBlock | str, timeout: float | None = None
    ) -> ToolResultBlock:
        """Wait for a call's result from any process. At the timeout, close it with an error."""
        return await wait_for_result(self, call, _timeout(timeout))

    async def snapshot(self, seq: int | None = None) -> ImmutableState:
        """As for a session. The next reply is taken to answer this state, not later messages."""
        state = await super().snapshot(seq)
        self._seen = state.seq if seq is None and self._stage == "running" else None
        return state

    def transaction(self) -> Transaction:
        self._check_running()
        return Transaction(self._core, self._session_id, self._fence)

    async def __aenter__(self) -> Self:
        core = self._core
        core.admit()
        if self._stage != "new":
            raise MisuseError("a turn runs once; call session.turn() again")
        self._stage = "starting"
        self._live = core.lives.hold(self._session_id)
        self._lease = Lease(core, self._live)
        try:
            await self._take_lease()
            await core.write(self._session_id, self._begin)
        except BaseException:
            await core.tasks.finish(self._end, "interrupted", None)
            raise
        self._stage = "running"
        self._live.turn_task = anyio.get_current_task().id
        self._scope = anyio.CancelScope()
        self._watcher = core.tasks.start(self._watch)
        self._scope.__enter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        try:
            swallowed = bool(self._scope.__exit__(kind, error, tb))
        except BaseException as rest:
            await self._leave(rest)
            raise
        await self._leave(None if swallowed else error)
        return swallowed

    async def _leave(self, error: BaseException | None) -> None:
        self.cancelled = self._scope.cancel_called
        if isinstance(error, Exception):
            outcome, text = "error", clean_text(describe(error, 1000), "error")
        else:
            outcome, text = "interrupted" if error or self.cancelled else "completed", None
        try:
            await self._core.tasks.finish(self._end, outcome, text)
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"The end of turn {self.id!r} could not be stored: {failure}")

    async def _take_lease(self) -> None:
        core, live, lease = self._core, self._live, self._lease
        refuse_deadlock(live)
        if self._id_was_given:
            turns.check_unused(await core.log.current(live), self.id)
        if self._is_nested() and self._if_busy != "reject":
            raise ReentrantError(f"this task is already in a turn of session {self._session_id!r}")
        deadline, pause = anyio.current_time() + _HANDOVER, 0.005
        while not await lease.try_take():
            if self._if_busy == "interrupt":
                await core.write(self._session_id, self._interrupt)
            elif self._if_busy == "reject":
                active = (await core.log.current(live)).turns.active
                if active is not None or anyio.current_time() > deadline:
                    raise SessionBusyError(
                        f"session {self._session_id!r} is in another turn; wait, or cancel() it"
                    )
            if lease.is_first:
                await anyio.sleep(pause)
            else:
                with anyio.move_on_after(None if self._if_busy == "wait" else pause):
                    await lease.reach_front()
            pause = min(pause * 1.5, 0.1)

    def _is_nested(self) -> bool:
        """Whether the turn that holds the session is waiting for this task, or for this tool."""
        tool = RUNNING.get()
        while tool is not None and not tool._returned:
            if tool.turn._live is self._live and tool.turn._lease.held:
                return True
            tool = tool._outer
        return self._live.turn_task == anyio.get_current_task().id

    def _interrupt(self, state: AppState) -> None:
        turns.check_unused(state._root, self.id)
        turns.request_cancel(state, None)

    def _begin(self, state: AppState) -> None:
        turns.start_turn(state, self.id)
        self._start = (state._root.log_id, state.seq)

    async def _watch(self) -> None:
        root = await self._notice(lambda root: root.turns.cancelling or self._is_lost(root))
        if not self._is_lost(root):
            self._scope.cancel()
            await self._notice(self._is_lost)
        # The next turn need not wait for a body that can no longer write.
        self._watcher = None
        await self._let_go()

    async def _notice(self, test: Callable[[Root], object]) -> Root:
        while True:
            try:
                return await self._core.until(self._live, test)
            except StoreError as error:
                logger.warning("turn %r cannot check for a cancel: %s", self.id, error)
                await anyio.sleep(_RETRY)

    async def _end(self, outcome: str, error: str | None) -> None:
        self._stage = "ended"
        if self._watcher is not None:
            self._watcher.scope.cancel()
        try:
            if self._start is not None:
                await self._core.write(self._session_id, self._conclude, outcome, error)
        finally:
            await self._let_go()
            self._core.lives.drop(self._live)

    def _conclude(self, state: AppState, outcome: str, error: str | None) -> None:
        if not self._is_lost(state._root):
            if state._root.turns.cancelling and outcome != "error":
                outcome, self.cancelled = "cancelled", True
            turns.end_turn(state, outcome, error)

    async def _let_go(self) -> None:
        if self._lease.held:
            self._live.turn_task = None
        await self._lease.release()

    def _is_lost(self, root: Root) -> bool:
        return root.turns.active != self.id or (root.log_id, root.turns.since) != self._start

    def _lost(self) -> TurnLostError:
        return TurnLostError(
            f"turn {self.id!r} no longer holds session {self._session_id!r}: it ended, its lease "
            "ran out, or the session was reset, rewound or deleted; start a new turn"
        )

    def _fence(self, state: AppState) -> None:
        if self._is_lost(state._root):
            raise self._lost()
        state._stage, self._seen = "turn", None

    def _check_running(self) -> None:
        if self._stage == "ended":
            raise self._lost()
        if self._stage != "running":
            raise MisuseError("enter the turn first, in the `with` block of session.turn()")

    def _is_cancelling(self) -> bool:
        root = self._live.root
        return root is not None and root.turns.cancelling and not self._is_lost(root)

    async def _heed_cancel(self) -> None:
        """Stop here if a cancel is known, rather than after one more write."""
        self._core.check()
        self._check_running()
        if self._is_cancelling():
            self._scope.cancel()
            await anyio.lowlevel.checkpoint()

    async def _write(self, change: Callable[..., T], *args: Any) -> T:
        await self._heed_cancel()
        return await self._store(change, *args)

    async def _store(self, change: Callable[..., T], *args: Any) -> T:
        """A fenced write that goes ahead during a cancel, to keep partial work."""

        def fenced(state: AppState) -> T:
            self._fence(state)
            return change(state, *args)

        return await self._core.write(self._session_id, fenced)

    async def _wait_until(self, test: Callable[[Root], object]) -> Root:
        """Wait on a person or an outside executor. Closing the bus ends the turn instead."""
        core = self._core

        def stop() -> None:
            self._scope.cancel()

        core.on_closing.add(stop)
        try:
            if core.closing:
                stop()
            root = await core.until(self._live, lambda root: self._is_lost(root) or test(root))
        finally:
            core.on_closing.discard(stop)
        if self._is_lost(root):
            raise self._lost()
        return root

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of session {self._session_id!r}>"


def _timeout(timeout: float | None) -> float | None:
    return None if timeout is None else check_seconds(timeout, "timeout")
