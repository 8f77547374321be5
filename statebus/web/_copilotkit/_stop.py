"""Stop. It names at most the client's own id for its run, and may come to any process."""

from contextlib import aclosing

import attrs
from starlette.requests import Request

from statebus import ImmutableState, Session, events
from statebus.web._agui._marks import digest
from statebus.web._cuts import is_busy, is_queued
from statebus.web._index import newest_first
from statebus.web._settings import Settings
from statebus.web._show import hides


@attrs.frozen
class RunQueued(events.Event):
    """A client's run waits for a queued message. ``run`` is a digest of its id, of any length."""

    type = "copilotkit.run_queued"
    run: str
    message_id: str


async def note_queued(session: Session, run_id: str, message_id: str) -> None:
    await session.emit(RunQueued(digest(run_id), message_id))


async def stop_run(app: Settings, request: Request, session: Session, run_id: str | None) -> bool:
    """Withdraw the client's message if it is still queued, and otherwise stop what is running."""
    await app.gate.require(request, session.id, "cancel")
    state = await session.snapshot()
    queued = await _queued_by(session, state, run_id) if run_id is not None else None
    if run_id is None and not is_busy(state):
        # A page that has only connected is watching for the next run to start.
        queued = next((m.id for m in state.inbox[:1] if not hides(m, app.show)), None)
    if queued is not None:
        await app.gate.require(request, session.id, "withdraw")
        if await session.withdraw(queued):
            return True
    return await session.cancel()


async def _queued_by(session: Session, state: ImmutableState, run_id: str) -> str | None:
    """Read back no further than where the messages of the inbox were queued."""
    run, ahead = digest(run_id), {message.id for message in state.inbox}
    if not ahead:
        return None
    async with aclosing(newest_first(session, state)) as log:
        async for event in log:
            if isinstance(event, RunQueued) and event.run == run:
                return event.message_id if is_queued(state, event.message_id) else None
            if isinstance(event, events.MessageQueued):
                ahead.discard(event.message.id)
                if not ahead:
                    break
    return None
