"""The job that holds a run's turn, and carries out the run's orders one after another.

Stop does not cancel it. The framework is told instead, and gets a moment to store what it has.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import anyio

from statebus._engine.core import Core
from statebus._engine.hosting.pending import Pending
from statebus._engine.hosting.replies import Replies
from statebus._engine.runtime.calling import describe
from statebus._engine.session import Turn
from statebus._model.values import clean_text
from statebus._state.buckets import Root
from statebus._state.state import ImmutableState
from statebus._state.subscribers import logger
from statebus.errors import ReentrantError, TurnLostError

T = TypeVar("T")

#: Seconds for which a stopped run keeps its turn, and for which it does if the bus is closing.
GRACE, _CLOSING_GRACE = 5.0, 0.5


class Order(NamedTuple):
    """``rest`` goes on with the result of ``work``, and does not hold up later orders."""

    work: Callable[[], Awaitable[Any]]
    pending: Pending[Any] | None = None
    rest: Callable[[Any], Awaitable[Any]] | None = None


class Holder:
    """`order` and `close` take calls from any thread. All else runs on the bus's loop."""

    turn: Turn
    replies: Replies

    def __init__(self, on_stop: Callable[[], object] | None) -> None:
        self.opened = Pending[ImmutableState]()
        self.stopped = self.closing = False
        self._on_stop = on_stop
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._orders: deque[Order] = deque()
        self._under_way: set[Pending[Any]] = set()
        #: What to call for the next order while the job is waiting, and why none is taken any more.
        self._wake: Callable[[], None] | None = None
        self._refusal: BaseException | None = None
        self._waits: set[anyio.CancelScope] = set()

    def order(self, order: Order) -> None:
        with self._lock:
            refusal, wake = self._refusal, None
            if refusal is None and self.closing:
                refusal = TurnLostError("the run has been closed; start another")
            elif refusal is None:
                self._orders.append(order)
                wake, self._wake = self._wake, None
        if order.pending is not None:
            order.pending._lifetime = self.opened._lifetime
            if refusal is not None:
                order.pending._fail(refusal)
        if wake is not None:
            wake()

    def close(self, error: BaseException | None) -> None:
        with self._lock:
            if self.closing:
                return
            self.closing, self._error = True, error
            wake, self._wake = self._wake, None
        if wake is not None:
            wake()

    def refuse_rest(self, error: BaseException | None) -> None:
        refusal = error or TurnLostError("the run has ended; start another")
        with self._lock:
            self._refusal, self._wake = refusal, None
            orders, self._orders = self._orders, deque()
        for pending in (self.opened, *(order.pending for order in orders)):
            if pending is not None:
                pending._fail(refusal)

    async def hold(self, turn: Turn) -> None:
        """Take a new turn, and end it after the last order."""
        is_open = False

        async def give_up_if_closed(core: Core, waiting: anyio.CancelScope) -> None:
            while not (self.closing or is_open):
                await self._next_order(core, lambda: self.closing or is_open)
            if not is_open:
                waiting.cancel()

        with anyio.CancelScope() as waiting:
            lookout = turn._core.tasks.start(give_up_if_closed, turn._core, waiting)
            try:
                async with turn:
                    is_open = True
                    lookout.scope.cancel()
                    await self.serve(turn)
                    turn._run.end(*self._outcome())
            finally:
                lookout.scope.cancel()

    def _outcome(self) -> tuple[str, str | None]:
        if self.stopped or not isinstance(self._error, Exception | None):
            return "interrupted", None
        if self._error is None:
            return "completed", None
        return "error", clean_text(describe(self._error, 1000), "error")

    async def serve(self, turn: Turn) -> None:
        """Carry out the orders in a running turn, until the run is closed."""
        writer = turn._writer
        if writer.is_hosting:
            raise ReentrantError(f"a run is using the turn of session {turn.session.id!r} already")
        self.turn, self.replies, writer.is_hosting = turn, Replies(writer), True
        self._grace = anyio.CancelScope(shield=True)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch)
                with self._grace:
                    self.opened._succeed(turn._core.frozen(self.root))
                    try:
                        await self._obey()
                    finally:
                        for pending in self._under_way:
                            pending._fail(TurnLostError("the run ended in the middle of this call"))
                self.closing = True
                with anyio.move_on_after(GRACE, shield=True):
                    await self.replies.end_all()
                tasks.cancel_scope.cancel()
        finally:
            writer.is_hosting = False

    @property
    def root(self) -> Root:
        return self.turn._writer.session.root or Root(self.turn.session.id)

    async def _obey(self) -> None:
        async with anyio.create_task_group() as tasks:
            while not self.closing or self._orders:  # No order comes once it is closing.
                if not self._orders:
                    await self._next_order(self.turn._core, lambda: self._orders or self.closing)
                    continue
                work, pending, rest = self._orders.popleft()
                if pending is None:
                    await work()
                    continue
                self._under_way.add(pending)
                if rest is None:
                    await self._finish(pending, work)
                else:
                    first = Pending[Any]()
                    await first._fulfil(work)
                    tasks.start_soon(self._finish, pending, _going_on(first, rest))
            self._end_waits()

    async def _finish(self, pending: Pending[T], work: Callable[[], Awaitable[T]]) -> None:
        await pending._fulfil(work)
        self._under_way.remove(pending)

    async def _next_order(self, core: Core, has_come: Callable[[], object]) -> None:
        woken = anyio.Event()
        with self._lock:
            if has_come():
                return
            self._wake = lambda: core.lifetime.call_soon(woken.set)
        await woken.wait()

    async def wait_until(self, test: Callable[[Root], object]) -> bool:
        """Wait on a person. Returns False if the run is stopped or closed first."""
        with anyio.CancelScope() as scope, suppress(TurnLostError):
            self._waits.add(scope)
            try:
                if not (self.stopped or (self.closing and not self._orders)):
                    await self.turn._writer.wait_until(test)
                    return True
            finally:
                self._waits.discard(scope)
        return False

    def _end_waits(self) -> None:
        for scope in self._waits:
            scope.cancel()

    async def _watch(self) -> None:
        """The turn's own scope cancels this too, as when the bus closes."""
        writer = self.turn._writer
        try:
            await self.turn._run.notice(lambda root: root.turns.cancelling or writer.is_lost(root))
        except Exception as error:
            logger.warning("a run of %r stops: %s", writer.session_id, error)
        finally:
            is_closing = writer.core.lifetime.closing
            self._grace.deadline = anyio.current_time() + (_CLOSING_GRACE if is_closing else GRACE)
            if not self.closing:
                self._stop()

    def _stop(self) -> None:
        self.stopped = True
        try:
            if self._on_stop is not None:
                self._on_stop()
        except Exception:
            logger.exception("on_stop failed for session %r", self.turn.session.id)
        self._end_waits()


def _going_on(
    first: Pending[Any], rest: Callable[[Any], Awaitable[T]]
) -> Callable[[], Awaitable[T]]:
    return lambda: rest(first.result())
