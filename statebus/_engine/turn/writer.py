"""The one way in which a turn, its replies and its tools write."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from statebus._engine.core import Core
from statebus._engine.runtime.retry import backoff
from statebus._engine.runtime.tasks import TIDY_GRACE, Job, linger
from statebus._engine.storage.cache import CachedSession
from statebus._engine.storage.reader import LostWritesError
from statebus._engine.write.pipeline import Then
from statebus._model.values import new_id
from statebus._state import tools, turns
from statebus._state.buckets import Conversation, Root
from statebus._state.state import AppState
from statebus._state.subscribers import logger
from statebus.errors import (
    CorruptLogError,
    MisuseError,
    NewerFormatError,
    StateBusError,
    StoreError,
    StoreUnavailableError,
    TurnLostError,
)

T = TypeVar("T")


class _Refused(Exception):
    def __init__(self, error: StoreError) -> None:
        self.error = error


class TurnWriter:
    """Fences each write: it goes ahead only if the log still names this turn.

    ``stage`` is new, starting, running or ended. From its start the turn holds ``session``, and
    while it runs ``scope`` cancels its body.

    Finished work must outlast an outage: a tool's result, the end of a reply, the end of the turn.
    Such a change, if it fails, becomes a debt. Each later write applies the debts first, and a job
    keeps trying until they are stored.
    """

    session: CachedSession
    scope: anyio.CancelScope

    def __init__(self, core: Core, session_id: str, turn_id: str) -> None:
        self.core = core
        self.session_id = session_id
        self.turn_id = turn_id
        self.stage = "new"
        #: The log id and the seq of the event that started the turn.
        self.start: tuple[str, int] | None = None
        #: The seq of the turn's latest snapshot, until the turn itself changes the transcript.
        self.seen: int | None = None
        self.replying = False
        #: The job that stores the end of the latest reply.
        self.reply_end: Job | None = None
        #: Whether a framework's run is reporting to this turn.
        self.is_hosting = False
        #: Whether the latest reply was whole and empty, and whether a call was left to others.
        self.said_nothing = self.has_submitted = False
        #: A worker's turn ends instead of waiting for an answer, and between steps once it leaves.
        self.is_worker = self.is_leaving = False
        #: The outcome of a turn that has ended itself so that a later one goes on.
        self.suspended: str | None = None
        self._waits = 0
        #: The id of each child session that a tool of this turn has opened, by its call's key.
        self.children: dict[str, str] = {}
        self._losses = 0
        self._transcript: Conversation | None = None
        self._debts: list[Callable[[AppState], object]] = []
        self._payer: Job | None = None

    def begin(self, state: AppState) -> None:
        turns.start_turn(state, self.turn_id)
        self.start, self._losses = (state._root.log_id, state.seq), self.session.losses

    def is_named(self, root: Root) -> bool:
        """Whether the log says that this turn holds the session."""
        return root.turns.active == self.turn_id and (root.log_id, root.turns.since) == self.start

    def is_lost(self, root: Root) -> bool:
        """Whether the turn may no longer write. It may not build on writes that were lost."""
        return not self.is_named(root) or self.session.losses != self._losses

    def lost(self) -> TurnLostError:
        return TurnLostError(
            f"turn {self.turn_id!r} no longer holds session {self.session_id!r}: it ended, its "
            "lease ran out, the store lost writes, or the session was reset, rewound or deleted; "
            "start a new turn"
        )

    def fence(self, state: AppState) -> None:
        if self.is_lost(state._root):
            raise self.lost()
        state._stage, self._transcript = "turn", state._root.conversation

    def note_change(self, state: AppState) -> None:
        """The turn may show the model what it wrote itself, so an earlier snapshot says nothing."""
        if state._root.conversation is not self._transcript:
            self.seen = None
        self._transcript = None

    def fenced(self, state: AppState, change: Callable[..., T], *args: Any) -> T:
        self.fence(state)
        result = change(state, *args)
        self.note_change(state)
        return result

    def check_running(self) -> None:
        if self.stage == "ended":
            raise self.lost()
        if self.stage != "running":
            raise MisuseError("enter the turn first, in the `with` block of session.turn()")

    def is_cancelling(self) -> bool:
        root = self.session.root
        return root is not None and root.turns.cancelling and not self.is_lost(root)

    async def heed_cancel(self) -> None:
        """Stop here if a cancel is known, rather than after one more write."""
        self.core.lifetime.check()
        self.check_running()
        if self.is_cancelling():
            self.scope.cancel()
            await anyio.lowlevel.checkpoint()

    async def suspend(self, outcome: str) -> None:
        """Leave the turn's body as a cancel would, so that no code after its loop runs."""
        self.suspended = outcome
        self.scope.cancel()
        await anyio.lowlevel.checkpoint()
        raise MisuseError("a worker's turn must be able to end between steps; do not shield them")

    def leave(self) -> None:
        """End after the present step. One that waits for a person would have no end."""
        self.is_leaving = True
        if self._waits and not tools.open_calls(self.session.root or Root(""), ("running",)):
            self.scope.cancel()

    async def write(self, change: Callable[..., T], *args: Any) -> T:
        """A fenced write for the turn's body, which a known cancel stops."""
        await self.heed_cancel()
        return await self.store(change, *args)

    async def store(self, change: Callable[..., T], *args: Any) -> T:
        """A fenced write that goes ahead during a cancel, to keep partial work."""
        return await self._write_after_debts(lambda state: self.fenced(state, change, *args))

    def store_behind(self, change: Callable[[AppState, T], object], what: T, then: Then) -> None:
        """Try `store` with no task to wait for it. See `Pipeline.write_behind`."""
        if self._debts:
            then(False, None)
        else:
            self.core.pipeline.write_behind(
                self.session, lambda state: self.fenced(state, change, what), then
            )

    async def keep(self, change: Callable[[AppState], T]) -> T:
        """Store finished work, or else raise and owe it.

        ``change`` fences itself, and does nothing if it has been stored already.
        """
        try:
            return await self._insist(change)
        except _Refused as refused:
            raise refused.error from refused.error.__cause__
        except StateBusError as error:
            if may_pass(error):
                self.owe(change)
                error.add_note("The bus keeps trying to store this for as long as it is open.")
            raise
        except anyio.get_cancelled_exc_class():
            self.owe(change)  # A program that exits cancels every task before it closes the bus.
            raise

    async def keep_last(self, change: Callable[[AppState], object]) -> None:
        """`keep` the turn's end. A second cancel can leave a reply's block before it is stored."""
        if (job := self.reply_end) is not None and not job.done.is_set():
            try:
                await job.done.wait()
            except anyio.get_cancelled_exc_class():
                try:
                    await linger(job.done, TIDY_GRACE)
                finally:
                    self.owe(change)
                raise
        await self.keep(change)

    def owe(self, change: Callable[[AppState], object]) -> None:
        self._debts.append(change)
        if self._payer is None and not self.core.tasks.stopped:
            self._payer = self.core.tasks.start(self._pay)

    @property
    def has_debts(self) -> bool:
        return bool(self._debts)

    async def debts_paid(self) -> None:
        while self._payer is not None:
            await self._payer.done.wait()

    async def wait_until(self, test: Callable[[Root], object]) -> Root:
        """Wait on a person or an outside executor. Closing the bus ends the turn instead."""
        lifetime = self.core.lifetime

        def stop() -> None:
            self.scope.cancel()

        lifetime.on_closing.add(stop)
        self._waits += 1
        try:
            if lifetime.closing:
                stop()
            elif self.is_leaving:
                self.leave()
            root = await self.core.heads.until(
                self.session, lambda root: self.is_lost(root) or test(root)
            )
        finally:
            self._waits -= 1
            lifetime.on_closing.discard(stop)
        if self.is_lost(root):
            raise self.lost()
        return root

    async def _write_after_debts(self, change: Callable[[AppState], T]) -> T:
        paid: list[Callable[[AppState], object]] = []

        def pay_first(state: AppState) -> T:
            paid[:] = self._debts
            for debt in paid:
                debt(state)
            return change(state)

        result = await self.core.pipeline.write(self.session_id, pay_first)
        if paid:
            self._debts = [debt for debt in self._debts if debt not in paid]
        return result

    async def _insist(self, change: Callable[[AppState], T]) -> T:
        """Write, and raise `_Refused` if the store twice fails this while it takes other writes.

        Such a change, a result that is too large for the server perhaps, must not become a debt:
        it would keep the turn from ever ending.
        """
        is_last = False
        while True:
            try:
                return await self._write_after_debts(change)
            except StoreError as error:
                is_outage = isinstance(error, StoreUnavailableError)
                if is_outage or not may_pass(error) or not await self._store_takes_writes():
                    raise
                if is_last:
                    raise _Refused(error) from None
                is_last = True

    async def _store_takes_writes(self) -> bool:
        name = new_id()
        try:
            await self.core.store.lease(name, name, 1)
            await self.core.store.release(name, name)
        except StoreError:
            return False
        return True

    async def _pay(self) -> None:
        failures = 0
        try:
            while self._debts:
                try:
                    await self._insist(lambda state: None)
                except _Refused as refused:
                    logger.error("turn %r gives up some work: %s", self.turn_id, refused.error)
                    del self._debts[:1]
                except StateBusError as error:
                    if not may_pass(error):
                        break
                    failures += 1
                    await anyio.sleep(backoff(failures, math.inf))
        finally:
            if self._debts:
                logger.error("turn %r could not store its last work", self.turn_id)
            self._debts, self._payer = [], None


def may_pass(error: Exception) -> bool:
    """Whether a write that ended with this might succeed later."""
    if isinstance(error, CorruptLogError | NewerFormatError):
        return isinstance(error, LostWritesError)
    return isinstance(error, StoreError)
