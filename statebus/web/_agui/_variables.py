"""Which values of the state that a page posts are its own changes, and which are old copies."""

from contextlib import aclosing

from starlette.exceptions import HTTPException

from statebus import ImmutableState, Session, events
from statebus.values import to_json_data
from statebus.web._agui._input import RunInput
from statebus.web._agui._marks import Mark, digest
from statebus.web._cuts import has_message
from statebus.web._index import newest_first
from statebus.web._settings import Settings
from statebus.web._show import Json, allows


async def set_by_page(
    app: Settings, session: Session, state: ImmutableState, asked: RunInput
) -> Json:
    offers = {"client_tools": asked.offered_tools, "client_context": asked.context}
    values = {name: read() for name, read in offers.items() if allows(app.client_variables, name)}
    posted = {
        key: value
        for key, value in asked.state.items()
        if key not in offers and allows(app.client_variables, key)
    }
    # A page is never sent a hidden variable, so it has no old copy of one.
    shown = {key: digest(posted[key]) for key in posted if allows(app.show.variables, key)}
    changed = {key: new for key, new in shown.items() if new != _digest_in(state, key)}
    if changed and (mark := Mark.read(asked.history)):
        changed = _since_mark(state, changed, mark)
    elif changed:
        changed = await _never_held(session, state, changed, asked)
    return values | {key: posted[key] for key in posted if key in changed or key not in shown}


def _digest_in(state: ImmutableState, key: str) -> str | None:
    return digest(to_json_data(state.variables[key])) if key in state.variables else None


def _since_mark(state: ImmutableState, posted: dict[str, str], mark: Mark) -> dict[str, str]:
    changed = {key: new for key, new in posted.items() if new != mark.variables.get(key)}
    for key in changed:
        if mark.variables.get(key) != _digest_in(state, key):
            raise HTTPException(
                409, f"state: {key!r:.80} has changed since this page saw it; load it again"
            )
    return changed


async def _never_held(
    session: Session, state: ImmutableState, posted: dict[str, str], asked: RunInput
) -> dict[str, str]:
    """With no mark, any value held since the page's newest message may be an old copy."""
    newest = next((id for id in reversed(asked.known) if has_message(state, id)), None)
    held: set[tuple[str, str | None]] = set()
    async with aclosing(newest_first(session, state)) as log:
        async for event in log:
            if (
                isinstance(event, events.VariableChanged)
                and event.key in posted
                and not event.deleted
            ):
                held.add((event.key, digest(to_json_data(event.value))))
            elif isinstance(event, events.MessageAdded) and event.message.id == newest:
                then = await session.snapshot(event.seq)
                held.update((key, _digest_in(then, key)) for key in posted)
                break
    return {key: new for key, new in posted.items() if (key, new) not in held}
