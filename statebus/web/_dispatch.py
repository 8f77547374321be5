"""Having a message answered, and going on after a call was answered.

A message goes to the session's inbox, where a worker finds it, or else to the app's own handler.
For a handler, the message's id is also its turn's. The log refuses a turn id that it has seen, so
a request that is repeated, even to another process, runs nothing twice.
"""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, cast, get_args

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from statebus import AppState, ImmutableState, Message, Session, Snapshot, StateBus, Turn
from statebus.errors import (
    DuplicateMessageError,
    DuplicateTurnError,
    InvalidValueError,
    SessionBusyError,
    SessionDeleted,
    StateBusError,
)
from statebus.events import (
    CancelRequested,
    ContentErased,
    Event,
    MessageQueued,
    ReplyStarted,
    StateReset,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)
from statebus.web._cuts import Cut, has_message
from statebus.web._http import Gate, check_flag
from statebus.web._server import until_shutdown
from statebus.web._show import Show

OnMessage = Callable[[Turn, Message, Request], Awaitable[object]]
OnResume = Callable[[Turn, Request], Awaitable[object]]
IfBusy = Literal["wait", "reject", "interrupt"]
Mode = Literal["queue", "steer", "interrupt"]

_MODES = get_args(Mode)
_SIGNS_OF_LIFE = (ToolStarted, ReplyStarted, TurnStarted, CancelRequested, StateReset)
#: Seconds for a turn that another request has just begun to store its message.
_TWIN = 5.0
#: Seconds between checks that the process which holds a silent turn is alive.
_PULSE = 1.0


class Delivery(NamedTuple):
    """Messages to answer, what to cut first, and the metadata for a session that lacks it."""

    messages: Sequence[Message]
    mode: Mode
    cut: Cut | None = None
    metadata: Mapping[str, Any] | None = None

    def prepare(self, state: AppState, show: Show) -> Message | None:
        """Return the user's message if that is to be answered again."""
        if self.metadata is not None:
            state.set_metadata({k: v for k, v in self.metadata.items() if k not in state.metadata})
        return None if self.cut is None else self.cut.apply(state, show)


class Delivered(NamedTuple):
    """The first state that holds a delivery, what is to be answered, and whether it is new."""

    state: ImmutableState
    message_id: str | None
    is_new: bool


def _is_same(known: Message, message: Message) -> bool:
    """An erased message has no content to compare, so any message with its id is a repeat."""
    return known.erased or (known.role, known.content) == (message.role, message.content)


class Dispatcher:
    def __init__(
        self,
        bus: StateBus,
        gate: Gate,
        on_message: OnMessage | None,
        on_resume: OnResume | None,
        if_busy: IfBusy,
        inbox: bool,
        show: Show,
    ) -> None:
        self.uses_inbox = check_flag(inbox, "inbox")
        for name, handler in (("on_message", on_message), ("on_resume", on_resume)):
            if handler is not None and not callable(handler):
                raise InvalidValueError(f"{name}: expected an async function", name)
            if handler is not None and inbox:
                raise InvalidValueError(
                    f"{name}: with inbox=True a Worker runs the agent; give only one of them", name
                )
        if if_busy not in ("wait", "reject", "interrupt"):
            raise InvalidValueError("if_busy: expected 'wait', 'reject' or 'interrupt'", "if_busy")
        if inbox and if_busy == "reject":
            raise InvalidValueError(
                "if_busy: an inbox takes messages while a run is busy; use 'wait' or 'interrupt'",
                "if_busy",
            )
        self._bus = bus
        self._gate = gate
        self._show = show
        self._on_message = on_message
        self._on_resume = on_resume
        self._if_busy = if_busy

    async def admit(self, session: Session, request: Request, mode: object = None) -> Mode:
        """Check that a request may send a message in the mode that it asks for, and return that.

        Any other ``mode`` than the inbox's three may be a field of the handler's own.
        """
        await self._gate.require(request, session.id, "send")
        default: Mode = "interrupt" if self._if_busy == "interrupt" else "queue"
        if not self.uses_inbox:
            if self._on_message is None:
                raise HTTPException(
                    404, "this app takes no messages; give create_app() on_message= or inbox=True"
                )
            if mode in _MODES:
                raise InvalidValueError("mode: this app has no inbox; leave it out", "mode")
            return default
        if mode is not None and mode not in _MODES:
            raise InvalidValueError("mode: expected 'queue', 'steer' or 'interrupt'", "mode")
        chosen = cast("Mode", mode or default)
        if chosen == "interrupt":
            await self._gate.require(request, session.id, "cancel")
        return chosen

    async def deliver(self, session: Session, delivery: Delivery, request: Request) -> Delivered:
        """Store what a request that `admit` has passed brings, and have it answered."""
        messages, cut = delivery.messages, delivery.cut
        if self._on_message is None:
            if messages and cut is None and delivery.metadata is None:
                return await _send(session, messages, delivery.mode)
            return await session.update(partial(self._queue, delivery))
        # A turn that waits for an approval would keep a cut waiting for ever.
        if_busy: IfBusy = "interrupt" if cut and self._if_busy == "wait" else self._if_busy
        if cut and cut.kind == "switch":
            state = await session.snapshot()
            if state.turn_id is None or has_message(state, cut.message_id):
                return await session.update(partial(self._queue, delivery))
            # In a turn of its own, so that the handler is cancelled and does not lose its turn.
            return await self._start(session.turn(if_busy), delivery, request, _say_nothing)
        if not messages:
            return await self._start(session.turn(if_busy), delivery, request, self._on_message)
        message = messages[-1]
        state = await session.snapshot()
        if not has_message(state, message.id):
            turn = session.turn(if_busy, message.id)
            try:
                return await self._start(turn, delivery, request, self._on_message)
            except DuplicateTurnError:
                state = await _stored_by_twin(session, message.id)
        known = state.messages[state.index_of(message.id)]
        if not (
            _is_same(known, message) or _is_same(known, self._bus.guarded(session.id, message))
        ):
            raise DuplicateMessageError(f"message {message.id!r} has other content; use a new id")
        return Delivered(state, message.id, False)

    def _queue(self, delivery: Delivery, state: AppState) -> Delivered:
        """Send first, so that a request that is repeated cuts nothing."""
        messages = delivery.messages
        stored = [message for message in messages if state.send(message, delivery.mode)]
        is_new = bool(stored) or not messages
        again = delivery.prepare(state, self._show) if is_new else None
        last = messages[-1] if messages else again
        return Delivered(state.snapshot(), last.id if last else None, is_new)

    async def resume(self, session: Session, request: Request) -> ImmutableState | None:
        """Go on after an answer to a call, unless a turn is there to hear it.

        Returns the first state of the turn that this began, if it began one at once.
        """
        if self._on_resume is None or not await self._gate.allows(request, session.id, "resume"):
            return None
        state = await session.snapshot()
        if state.run_id is not None:  # A worker goes on with that.
            return None
        if state.turn_id is None and (
            first := await self._resume(session, self._on_resume, request)
        ):
            return first
        self._bus.spawn(self._resume_if_unheard, session, state.cursor, self._on_resume, request)
        return None

    async def _resume(
        self, session: Session, on_resume: OnResume, request: Request
    ) -> ImmutableState | None:
        # The answer is stored, so its request succeeds even if another turn or a Stop comes first.
        with contextlib.suppress(SessionBusyError, HTTPException):
            turn, nothing = session.turn("reject"), Delivery((), "queue")
            return (await self._start(turn, nothing, request, on_resume)).state
        return None

    async def _resume_if_unheard(
        self, session: Session, cursor: str, on_resume: OnResume, request: Request
    ) -> None:
        """Resume once it is clear that the turn which the log names will not act on an answer.

        That turn's process may be dead. It is then recovered, here or by a viewer's stream, which
        holds the session for a moment to do so. Or the turn may have been about to return, as a
        framework's does once it has asked.
        """
        with contextlib.suppress(SessionDeleted):
            async with until_shutdown(request.scope):
                while not await _shows_life(session, cursor):
                    await session.recover()
                    if (await session.snapshot()).turn_id is not None:
                        continue
                    if any(map(_is_life, await session.history(cursor))):
                        break
                    if await self._resume(session, on_resume, request):
                        return
                if await _left_an_approval(session, cursor):
                    await self._resume(session, on_resume, request)

    async def _start(
        self,
        turn: Turn,
        delivery: Delivery,
        request: Request,
        handler: Callable[..., Awaitable[object]],
    ) -> Delivered:
        """Run the handler in the background, and return once it has begun.

        It is given the message that is to be answered, if any, as the guards left it.
        """
        settled = anyio.Event()
        result: Delivered | Exception = HTTPException(503, "the turn was stopped at its start")

        def add(state: AppState) -> Delivered:
            last = delivery.prepare(state, self._show)
            for last in delivery.messages:
                state.add_message(last)
            return Delivered(state.snapshot(), last.id if last else None, True)

        async def run() -> None:
            nonlocal result
            try:
                async with until_shutdown(request.scope), turn:
                    result = await turn.update(add)
                    settled.set()
                    state, id, _ = result
                    last = [] if id is None else [state.messages[state.index_of(id)]]
                    await handler(turn, *last, request)
            except StateBusError as error:
                if settled.is_set():
                    raise
                result = error
            finally:
                settled.set()

        # The bus names this function if it fails, or is still running at the close.
        run.__qualname__ = getattr(handler, "__qualname__", repr(handler))
        self._bus.spawn(run)
        await settled.wait()
        if isinstance(result, Exception):
            raise result
        return result


async def _say_nothing(turn: Turn, request: Request) -> None:
    pass


async def _send(session: Session, messages: Sequence[Message], mode: Mode) -> Delivered:
    state = await session.snapshot()
    stored = [message.id for message in messages if await session.send(message, mode)]
    if not stored:
        return Delivered(await session.snapshot(), messages[-1].id, False)
    # A worker may have answered already, and a protocol must be able to stream all of that.
    for event in await session.history(state.cursor):
        is_stale = isinstance(event, ContentErased)
        state = await session.snapshot(event.seq) if is_stale else state.apply(event)
        if isinstance(event, MessageQueued) and event.message.id == stored[-1]:
            break
    return Delivered(state, messages[-1].id, True)


def _is_life(event: Event) -> bool:
    """Whether a turn has gone on, or was ended by anything but its process's death."""
    if isinstance(event, TurnEnded):
        return event.outcome != "abandoned"
    return isinstance(event, _SIGNS_OF_LIFE)


async def _shows_life(session: Session, cursor: str) -> bool:
    """Wait a moment for an event after ``cursor`` that passes `_is_life`."""
    with anyio.move_on_after(_PULSE):
        async with session.follow(cursor) as feed:
            erased_at = None
            async for item in feed:
                if isinstance(item, ContentErased):
                    erased_at = item.cursor
                elif item.cursor != erased_at and (isinstance(item, Snapshot) or _is_life(item)):
                    return True  # Any snapshot but an erasure's is of another log.
    return False


async def _left_an_approval(session: Session, cursor: str) -> bool:
    """Whether all that a turn has done since ``cursor`` is to return, with a call approved."""
    if all(record.status != "allowed" for record in (await session.snapshot()).open_calls):
        return False
    signs = filter(_is_life, await session.history(cursor))
    return [isinstance(sign, TurnEnded) and sign.outcome for sign in signs] == ["completed"]


async def _stored_by_twin(session: Session, message_id: str) -> ImmutableState:
    with anyio.move_on_after(_TWIN):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if has_message(state, message_id):
                    return state
                if state.turn_id != message_id:
                    break
    raise DuplicateTurnError(f"the id {message_id!r} has been used; send the message with a new id")
