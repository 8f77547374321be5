"""The life of a turn: waiting for the session, hearing of a cancel, and ending."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from types import TracebackType
from typing import Literal

import anyio

from statebus._engine.core import Core
from statebus._engine.runtime.calling import describe
from statebus._engine.runtime.retry import retry_briefly
from statebus._engine.runtime.tasks import Job, join
from statebus._engine.storage.bindings import BINDINGS, bind, binding_of
from statebus._engine.storage.cache import CachedSession
from statebus._engine.storage.reader import deleted
from statebus._engine.turn.lease import Lease
from statebus._engine.turn.tools import enclosing_turns
from statebus._engine.turn.writer import TurnWriter
from statebus._engine.write.locks import refuse_deadlock
from statebus._model.values import clean_text
from statebus._state import turns
from statebus._state.buckets import Root
from statebus._state.state import AppState
from statebus._state.subscribers import logger
from statebus.errors import MisuseError, ReentrantError, SessionBusyError, StoreError

IfBusy = Literal["wait", "reject", "interrupt"]

#: How long "reject" waits on a holder that the log does not name, which is starting or ending.
_HANDOVER = 1.0
_RETRY = 0.5
_LOOK = 0.02


class TurnRun:
    """Starts and ends one turn. ``cancelled`` says that its body was stopped."""

    def __init__(self, writer: TurnWriter, if_busy: IfBusy, id_was_given: bool) -> None:
        self._writer = writer
        self._core = writer.core
        self._if_busy = if_busy
        self._id_was_given = id_was_given
        self._watcher: Job | None = None
        self._ending: Job | None = None
        self.was_interrupted = False
        #: How often the session had been deleted when this turn began to wait for it.
        self._deletions: int | None = None
        self.cancelled = False

    async def enter(self) -> None:
        core, writer = self._core, self._writer
        core.lifetime.check()
        if writer.stage != "new":
            raise MisuseError("a turn runs once; call session.turn() again")
        self.was_interrupted = not core.takes_turns
        self._check_still_wanted()
        writer.stage = "starting"
        writer.session = core.cache.hold(writer.session_id)
        self._lease = Lease(core, writer.session)
        self.released = anyio.Event()
        core.open_turns.add(self)
        try:
            await self._start()
            self._check_still_wanted()
        except BaseException:
            await self._leave(None, "interrupted")
            raise
        assert writer.start is not None
        writer.stage = "running"
        writer.session.turns.owner = (writer, anyio.get_current_task().id)
        self._outer_bindings = BINDINGS.get()
        bind(core.reader, writer.session_id, writer.start[0])
        writer.scope = anyio.CancelScope()
        self._watcher = core.tasks.start(self._watch)
        writer.scope.__enter__()

    async def exit(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        BINDINGS.set(self._outer_bindings)
        self.cancelled = self._writer.scope.cancel_called
        try:
            swallowed = bool(self._writer.scope.__exit__(kind, error, tb))
        except BaseException as rest:
            await self._leave(rest, "interrupted")
            raise
        outcome = "interrupted" if error or self.cancelled else "completed"
        await self._leave(None if swallowed else error, outcome)
        if self.was_interrupted and (swallowed or error is None):
            raise MisuseError("the bus closed during the turn, which was interrupted")
        return swallowed

    def interrupt(self) -> None:
        """Stop the turn's body, or its wait for the session, because the bus is closing."""
        if self._writer.stage == "starting":
            self.was_interrupted = True
        elif self._writer.stage == "running" and not self._writer.scope.cancel_called:
            self.was_interrupted = True
            self._writer.scope.cancel()

    def end(self, outcome: str = "interrupted", error: str | None = None) -> Job:
        """Begin to end the turn, whatever its body is doing. Only the first call counts."""
        if self._ending is None:
            self._ending = self._core.tasks.start(self._end, outcome, error, inherit=True)
            self._writer.stage = "ended"
            self._disown()
        return self._ending

    async def _leave(self, error: BaseException | None, outcome: str) -> None:
        text = None
        if isinstance(error, Exception):
            outcome, text = "error", clean_text(describe(error, 1000), "error")
        try:
            await join(self.end(outcome, text))
        except Exception as failure:
            if error is None:
                raise
            turn_id = self._writer.turn_id
            error.add_note(f"The end of turn {turn_id!r} could not be stored: {failure}")

    async def _start(self) -> None:
        await self._take_lease()
        await self._core.pipeline.write(self._writer.session_id, self._begin)

    async def _take_lease(self) -> None:
        core, session, lease = self._core, self._writer.session, self._lease
        refuse_deadlock(session)
        if self._id_was_given:
            turns.check_unused(await self._current(), self._writer.turn_id)
        if is_inside_turn(session) and self._if_busy != "reject":
            raise ReentrantError(f"this task is already in a turn of session {session.id!r}")
        deadline, pause = anyio.current_time() + _HANDOVER, 0.005
        while not await lease.try_take():
            if self._deletions is None or (session.root and not session.root.seq):
                # A deletion is noticed only of a log that has been seen.
                await self._current()
                self._deletions = session.deletions if self._deletions is None else self._deletions
            if self._if_busy == "interrupt":
                await core.pipeline.write(session.id, self._interrupt_holder)
            elif self._if_busy == "reject":
                active = (await self._current()).turns.active
                if active is not None or anyio.current_time() > deadline:
                    raise SessionBusyError(
                        f"session {session.id!r} is in another turn; wait, or cancel() it"
                    )
            if lease.is_first:
                await anyio.sleep(pause)
            else:
                with anyio.move_on_after(None if self._if_busy == "wait" else pause):
                    await lease.reach_front()
            self._check_still_wanted()
            pause = min(pause * 1.5, 0.1)

    async def _current(self) -> Root:
        return await retry_briefly(self._core.reader.current, self._writer.session)

    def _check_still_wanted(self) -> None:
        if self.was_interrupted:
            raise MisuseError("the bus closed before the turn could start")
        if self._deletions is not None and self._deletions != self._writer.session.deletions:
            raise deleted(self._writer.session_id, " while this turn was waiting for it")

    def _interrupt_holder(self, state: AppState) -> None:
        self._check_still_wanted()
        turns.check_unused(state._root, self._writer.turn_id)
        turns.request_cancel(state, None)
        self._check_binding(state)

    def _begin(self, state: AppState) -> None:
        self._check_still_wanted()
        self._writer.begin(state)
        self._check_binding(state)

    def _check_binding(self, state: AppState) -> None:
        if binding := binding_of(self._core.reader, self._writer.session_id):
            binding.check(state)

    async def _watch(self) -> None:
        writer = self._writer
        root = await self.notice(lambda root: root.turns.cancelling or writer.is_lost(root))
        if not writer.is_lost(root):
            writer.scope.cancel()
            await self.notice(writer.is_lost)
        if writer.is_worker:
            writer.scope.cancel()  # Its run has ended or moved, and no caller waits for an error.
        # The next turn need not wait for a body that can no longer write.
        self._watcher = None
        await self._let_go()

    async def notice(self, test: Callable[[Root], object]) -> Root:
        while True:
            try:
                return await self._core.heads.until(self._writer.session, test)
            except StoreError as error:
                logger.warning("turn %r cannot check for a cancel: %s", self._writer.turn_id, error)
                await anyio.sleep(_RETRY)

    async def _end(self, outcome: str, error: str | None) -> None:
        if self._watcher is not None:
            self._watcher.scope.cancel()
        try:
            if self._writer.start is not None:
                await self._writer.keep_last(partial(self._conclude, outcome, error))
        finally:
            if self._writer.has_debts and not self._core.tasks.stopped:
                # The lease keeps the next turn from declaring this one dead in the meantime.
                self._core.tasks.start(self._release)
            else:
                await self._release()

    def _conclude(self, outcome: str, error: str | None, state: AppState) -> None:
        if self._writer.is_named(state._root):
            if state._root.turns.cancelling and outcome != "error":
                outcome, self.cancelled = "cancelled", True
            turns.end_turn(state, outcome, error)

    async def _release(self) -> None:
        try:
            await self._writer.debts_paid()
            await self._let_go()
        finally:
            self._core.cache.drop(self._writer.session)
            self._core.open_turns.discard(self)
            self.released.set()

    async def _let_go(self) -> None:
        self._disown()
        await self._lease.release()

    def _disown(self) -> None:
        """From here on, a turn that this one's task starts is not nested in it."""
        if self._lease.held:
            self._writer.session.turns.owner = None


@asynccontextmanager
async def between_turns(core: Core, session_id: str, patience: float | None) -> AsyncIterator[None]:
    """Hold a session as a turn would, without starting one."""
    session = core.cache.hold(session_id)
    lease = Lease(core, session)
    try:
        refuse_deadlock(session)
        if is_inside_turn(session):
            raise ReentrantError(f"this would wait for its own turn of session {session_id!r}")
        with anyio.move_on_after(patience) as wait:
            await lease.reach_front()
            while not await lease.try_take():
                await anyio.sleep(_LOOK)
                core.lifetime.check()
        if wait.cancelled_caught:
            raise SessionBusyError(f"session {session_id!r} is in a turn")
        await core.pipeline.write(session_id, turns.recover)
        yield
    finally:
        try:
            await core.tasks.finish(lease.release)
        finally:
            core.cache.drop(session)


def is_inside_turn(session: CachedSession) -> bool:
    """Whether the turn that holds the session is waiting for this task, or for this tool."""
    holder, task = session.turns.owner or (None, None)
    return task == anyio.get_current_task().id or holder in enclosing_turns()
