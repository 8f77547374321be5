"""Running the app's handlers: for a message that a browser sent, or a call that it answered.

The message's id is also its turn's. The log refuses a turn id that it has seen, so a request that
is repeated, even to another worker, runs nothing twice.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from statebus import AppState, ImmutableState, Message, Session, Snapshot, StateBus, Turn
from statebus.errors import (
    DuplicateMessageError,
    DuplicateTurnError,
    InvalidValueError,
    NotFoundError,
    SessionBusyError,
    SessionDeleted,
    StateBusError,
)
from statebus.events import ReplyStarted, ToolStarted, TurnEnded
from statebus.web._http import Gate
from statebus.web._server import until_shutdown

OnMessage = Callable[[Turn, Message, Request], Awaitable[object]]
OnResume = Callable[[Turn, Request], Awaitable[object]]
IfBusy = Literal["wait", "reject", "interrupt"]

#: Seconds for a turn that another request has just begun to store its message.
_TWIN = 5.0
#: Seconds between checks that the process which holds a silent turn is alive.
_PULSE = 1.0


def has_message(state: ImmutableState, message_id: str) -> bool:
    try:
        state.index_of(message_id)
    except NotFoundError:
        return False
    return True


class Inbox:
    def __init__(
        self,
        bus: StateBus,
        gate: Gate,
        on_message: OnMessage | None,
        on_resume: OnResume | None,
        if_busy: IfBusy,
    ) -> None:
        for name, handler in (("on_message", on_message), ("on_resume", on_resume)):
            if handler is not None and not callable(handler):
                raise InvalidValueError(f"{name}: expected an async function", name)
        if if_busy not in ("wait", "reject", "interrupt"):
            raise InvalidValueError("if_busy: expected 'wait', 'reject' or 'interrupt'", "if_busy")
        self._bus = bus
        self._gate = gate
        self._on_message = on_message
        self._on_resume = on_resume
        self._if_busy = if_busy

    async def deliver(
        self, session: Session, messages: Sequence[Message], request: Request
    ) -> tuple[ImmutableState, bool]:
        """Store messages and have the last one answered.

        Returns a state that holds them, and whether this call is what stored them.
        """
        message = messages[-1]
        if self._on_message is None:
            raise HTTPException(404, "this app takes no messages; give create_app() on_message=")
        state = await session.snapshot()
        if not has_message(state, message.id):
            turn = session.turn(self._if_busy, message.id)
            try:
                return await self._start(turn, messages, self._on_message, message, request), True
            except DuplicateTurnError:
                state = await _stored_by_twin(session, message.id)
        known = state.messages[state.index_of(message.id)]
        if (known.role, known.content) != (message.role, message.content):
            raise DuplicateMessageError(f"message {message.id!r} has other content; use a new id")
        return state, False

    async def resume(self, session: Session, request: Request) -> ImmutableState | None:
        """Go on after an answer to a call, unless a turn is there to hear it.

        Returns the first state of the turn that this began, if it began one at once.
        """
        if self._on_resume is None or not await self._gate.allows(request, session.id, "resume"):
            return None
        state = await session.snapshot()
        if state.turn_id is None:
            return await self._resume(session, self._on_resume, request)
        self._bus.spawn(self._resume_if_dead, session, state.cursor, self._on_resume, request)
        return None

    async def _resume(
        self, session: Session, on_resume: OnResume, request: Request
    ) -> ImmutableState | None:
        # The answer is stored, so its request succeeds even if another turn or a Stop comes first.
        with contextlib.suppress(SessionBusyError, HTTPException):
            return await self._start(session.turn("reject"), (), on_resume, request)
        return None

    async def _resume_if_dead(
        self, session: Session, cursor: str, on_resume: OnResume, request: Request
    ) -> None:
        """The log still names the turn of a process that was killed, until it is recovered."""
        with contextlib.suppress(SessionDeleted):
            async with until_shutdown():
                while not await _shows_life(session, cursor):
                    if await session.recover():
                        await self._resume(session, on_resume, request)
                        return

    async def _start(
        self,
        turn: Turn,
        messages: Sequence[Message],
        handler: Callable[..., Awaitable[object]],
        *args: object,
    ) -> ImmutableState:
        """Run ``handler(turn, *args)`` in the background, and return once the turn has begun."""
        settled = anyio.Event()
        result: ImmutableState | Exception = HTTPException(503, "the turn was stopped at its start")

        def add(state: AppState) -> ImmutableState:
            for message in messages:
                state.add_message(message)
            return state.snapshot()

        async def run() -> None:
            nonlocal result
            try:
                async with until_shutdown(), turn:
                    result = await turn.update(add)
                    settled.set()
                    await handler(turn, *args)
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


async def _shows_life(session: Session, cursor: str) -> bool:
    """Wait a moment for a sign that the running turn has gone on, or ended, since ``cursor``."""
    with anyio.move_on_after(_PULSE):
        async with session.follow(cursor) as feed:
            async for event in feed:
                if isinstance(event, ToolStarted | ReplyStarted | TurnEnded | Snapshot):
                    return True
    return (await session.snapshot()).turn_id is None  # A reset or a rewind ends it too.


async def _stored_by_twin(session: Session, message_id: str) -> ImmutableState:
    with anyio.move_on_after(_TWIN):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if has_message(state, message_id):
                    return state
                if state.turn_id != message_id:
                    break
    raise DuplicateTurnError(f"the id {message_id!r} has been used; send the message with a new id")
