"""Searching the sessions that a request may read.

A catalog knows nothing of who asks or of what is shown, and it may be behind. So it only proposes
messages, and each is then judged by the present state of its session.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import anyio.lowlevel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Message, StateBus
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError, NotFoundError
from statebus.plugins import SearchHit
from statebus.values import dump_json, to_json_data
from statebus.web._http import json_response, logger, number
from statebus.web._settings import Settings, Where
from statebus.web._show import Json, Show, hides, hides_call, shown_values

_PAGE, _MAX_PAGE = 20, 200


class Propose(Protocol):
    def __call__(self, *, limit: int) -> Awaitable[Sequence[SearchHit]]: ...


class Match(NamedTuple):
    """A hit, and the state in whose transcript its message stands."""

    hit: SearchHit
    state: ImmutableState

    def to_json(self) -> Json:
        hit = self.hit
        names = "session_id", "message_id", "role", "snippet"
        return {name: getattr(hit, name) for name in names} | {"at": hit.at.isoformat()}


async def search(app: Settings, request: Request) -> Response:
    await app.gate.require(request, None, "list")
    if app.catalog is None:
        raise HTTPException(404, "this app has no search; give create_app() catalog=")
    query, tool = words_and_tool(request)
    if (limit := number(request, "limit")) == 0:
        raise InvalidValueError("limit: expected 1 or more", "limit")
    where = await app.where(request)
    role = request.query_params.get("role") or None

    async def readable(session_id: str) -> ImmutableState | None:
        if not await app.gate.allows(request, session_id, "read"):
            return None
        state = await state_of(app.bus, session_id)
        return state if state is not None and _has_metadata(state, where) else None

    propose = partial(app.catalog.search, query, where=where, role=role, tool=tool)
    found = await matches(propose, readable, app.show, tool, min(limit or _PAGE, _MAX_PAGE))
    hits = [
        match.to_json() | {"metadata": shown_values(match.state.metadata, app.show.metadata)}
        for match in found
    ]
    return json_response({"hits": hits})


def words_and_tool(request: Request) -> tuple[str, str | None]:
    """A call's text begins with the name of its tool, so that name alone finds its calls."""
    tool = request.query_params.get("tool") or None
    query = request.query_params.get("q")
    if query is None and tool is None:
        raise InvalidValueError("q: give the words to search for, or a tool", "q")
    return (query or "").strip() or tool or "", tool


async def state_of(bus: StateBus, session_id: str) -> ImmutableState | None:
    """One damaged log must not fail a search of all the others."""
    try:
        return await bus.session(session_id).snapshot()
    except (CorruptLogError, NewerFormatError) as error:
        logger.warning("a search left out a session: %s", error)
        return None


async def matches(
    propose: Propose,
    readable: Callable[[str], Awaitable[ImmutableState | None]],
    show: Show,
    tool: str | None,
    limit: int,
    per_session: float = math.inf,
) -> list[Match]:
    """Ask for more hits until ``limit`` may be shown. ``readable`` gives None to refuse."""
    states: dict[str, ImmutableState | None] = {}
    asked = limit
    while True:
        hits, found, taken = await propose(limit=asked), [], Counter[str]()
        for hit in hits:
            if hit.session_id not in states:
                await anyio.lowlevel.checkpoint()
                states[hit.session_id] = await readable(hit.session_id)
            state = states[hit.session_id]
            if state is None or taken[hit.session_id] >= per_session:
                continue
            if _is_shown(state, hit.message_id, show, tool):
                taken[hit.session_id] += 1
                found.append(Match(hit, state))
                if len(found) == limit:
                    return found
        if len(hits) < asked:
            return found
        asked *= 4


def _has_metadata(state: ImmutableState, where: Where) -> bool:
    """Compare as a listing does, which tells 1 from True."""
    return all(
        dump_json(to_json_data(state.metadata.get(key))) == dump_json(to_json_data(value))
        for key, value in (where or {}).items()
    )


def _is_shown(state: ImmutableState, message_id: str, show: Show, tool: str | None) -> bool:
    try:
        message = state.messages[state.index_of(message_id)]
    except NotFoundError:
        return False
    if message.erased or hides(message, show):
        return False
    return tool is None or _shows_tool(state, message, show, tool)


def _shows_tool(state: ImmutableState, message: Message, show: Show, tool: str) -> bool:
    """The result of a hidden call is shown, but not which tool gave it."""
    return any(call.name == tool for call in message.tool_calls) or any(
        record.result_message_id == message.id
        and record.call.name == tool
        and not hides_call(state, key, show)
        for key, record in state.tool_calls.items()
    )
