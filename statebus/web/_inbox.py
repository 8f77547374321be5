"""Running the app's handler for a message that a browser sent.

The message's id is also its turn's. The log refuses a turn id that it has seen, so a request that
is repeated, even to another worker, runs nothing twice.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from statebus import AppState, ImmutableState, Message, Session, StateBus, Turn
from statebus.errors import (
    DuplicateMessageError,
    DuplicateTurnError,
    InvalidValueError,
    NotFoundError,
    StateBusError,
)
from statebus.web._server import until_shutdown

OnMessage = Callable[[Turn, Message, Request], Awaitable[object]]
IfBusy = Literal["wait", "reject", "interrupt"]

#: Seconds for a turn that another request has just begun to store its message.
_TWIN = 5.0


def has_message(state: ImmutableState, message_id: str) -> bool:
    try:
        state.index_of(message_id)
    except NotFoundError:
        return False
    return True


class Inbox:
    def __init__(self, bus: StateBus, on_message: OnMessage | None, if_busy: IfBusy) -> None:
        if on_message is not None and not callable(on_message):
            raise InvalidValueError(
                "on_message: expected an async function of (turn, message, request)", "on_message"
            )
        if if_busy not in ("wait", "reject", "interrupt"):
            raise InvalidValueError("if_busy: expected 'wait', 'reject' or 'interrupt'", "if_busy")
        self._bus = bus
        self._on_message = on_message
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
            delivery = _Delivery(session.turn(self._if_busy, message.id), messages)
            self._bus.spawn(delivery.run, self._on_message, request)
            try:
                return await delivery.stored(), True
            except DuplicateTurnError:
                state = await _stored_by_twin(session, message.id)
        known = state.messages[state.index_of(message.id)]
        if (known.role, known.content) != (message.role, message.content):
            raise DuplicateMessageError(f"message {message.id!r} has other content; use a new id")
        return state, False


class _Delivery:
    def __init__(self, turn: Turn, messages: Sequence[Message]) -> None:
        self._turn = turn
        self._messages = messages
        self._settled = anyio.Event()
        self._state: ImmutableState | None = None
        self._error: Exception = HTTPException(503, "the turn was stopped before it began")

    async def stored(self) -> ImmutableState:
        await self._settled.wait()
        if self._state is None:
            raise self._error
        return self._state

    async def run(self, on_message: OnMessage, request: Request) -> None:
        try:
            async with until_shutdown(), self._turn as turn:
                self._state = await turn.update(self._add)
                self._settled.set()
                await on_message(turn, self._messages[-1], request)
        except StateBusError as error:
            if self._settled.is_set():
                raise
            self._error = error
        finally:
            self._settled.set()

    def _add(self, state: AppState) -> ImmutableState:
        for message in self._messages:
            state.add_message(message)
        return state.snapshot()


async def _stored_by_twin(session: Session, message_id: str) -> ImmutableState:
    with anyio.move_on_after(_TWIN):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if has_message(state, message_id):
                    return state
                if state.turn_id != message_id:
                    break
    raise DuplicateTurnError(f"the id {message_id!r} has been used; send the message with a new id")
