"""Streaming one run to a client, in whichever protocol: when it ends, and the response."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Protocol

from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Session, Snapshot, ToolCall, events
from statebus.events import ContentErased, Event
from statebus.web._cuts import is_busy, is_queued
from statebus.web._settings import Settings
from statebus.web._show import Json
from statebus.web._sse import Stream, Write, frames


class Ending(NamedTuple):
    """A waiting run has the ``calls`` that a client can answer, and a failed one has a ``code``."""

    kind: Literal["finished", "waiting", "cancelled", "failed"]
    calls: Sequence[ToolCall] = ()
    code: str | None = None


class RunWatch:
    """Tells when the turn or the run that holds a state has ended, or needs the client.

    If the message ``awaited`` is in the inbox, this watches all that comes before it, and then its
    run. One that ``overtakes`` has stopped the run before it, whose calls no longer need an answer.
    ``is_clients`` says whether this client runs a submitted call.
    """

    def __init__(
        self,
        state: ImmutableState,
        awaited: str | None = None,
        overtakes: bool = False,
        is_clients: Callable[[ToolCall], bool] = lambda record: False,
    ) -> None:
        self._awaited = awaited if is_queued(state, awaited) else None
        self._overtakes = overtakes
        self._is_clients = is_clients

    def ending(self, state: ImmutableState, event: Event | None) -> Ending | None:
        """``state`` is the one after ``event``, which is None at the start."""
        calls = [
            record
            for record in state.open_calls
            if record.status == "asking"
            or (record.status == "submitted" and self._is_clients(record))
        ]
        if isinstance(event, events.StateReset) or (
            isinstance(event, events.MessageWithdrawn) and event.message_id == self._awaited
        ):
            return Ending("cancelled")
        if is_queued(state, self._awaited):
            # A run that is about to start closes the calls that an earlier one left asking.
            is_behind = state.run_id is not None and not is_queued(state, state.run_id)
            return Ending("waiting", calls) if is_behind and calls and not self._overtakes else None
        if is_busy(state):
            return Ending("waiting", calls) if calls else None
        outcome = event.outcome if isinstance(event, events.TurnEnded | events.RunEnded) else None
        if outcome in (None, "completed"):
            return Ending("finished")
        return Ending("cancelled") if outcome == "cancelled" else Ending("failed", code=outcome)


class Translation(Protocol):
    """A log as one protocol's chunks. ``state`` is as far as it has got."""

    state: ImmutableState
    finished: bool

    def begin(self) -> Iterable[Json]: ...

    def advance(self, event: Event) -> Iterable[Json]: ...

    def start_again(self, state: ImmutableState) -> Iterable[Json]:
        """Go on from the state after an erasure."""

    def cut_off(self) -> bytes:
        """Return the last frames of a stream that ends before its run does."""


def follow(app: Settings, request: Request, session: Session, translation: Translation) -> Response:
    """Stream a translation to a client that may read the session, for as long as it may."""
    produce = partial(relay, session, translation, app.recover)
    is_allowed = app.recheck(request, session.id)
    return Stream(produce, app.heartbeat, app.send_timeout, translation.cut_off, is_allowed)


async def relay(session: Session, translation: Translation, recover: bool, write: Write) -> None:
    """Write a translation's chunks until it has finished, or the log is no longer the same one."""

    async def send(chunks: Iterable[Json]) -> None:
        if data := frames(chunks):
            await write(data)

    await write(b"")  # A queued message may have nothing to send yet but its status.
    await send(translation.begin())
    if translation.finished:
        return
    async with session.follow(translation.state.cursor, recover=recover) as feed:
        erased_at = None
        async for item in feed:
            if isinstance(item, ContentErased):
                erased_at = item.cursor
            elif not isinstance(item, Snapshot):
                await send(translation.advance(item))
            elif item.cursor == erased_at:
                await send(translation.start_again(item.state))
            else:
                break
            if translation.finished:
                return
    await write(translation.cut_off())
