"""The list of the sessions that a request may read: once, or live."""

import time
from collections.abc import AsyncIterator
from functools import partial

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.responses import Response

from statebus import SessionInfo
from statebus.errors import InvalidValueError
from statebus.web._http import json_response, number
from statebus.web._settings import Settings, Where
from statebus.web._show import Json, shown_values
from statebus.web._sse import RETRY, Stream, Write, frame
from statebus.web._view import PAGE

_MAX_PAGE = 1000


def page_limit(request: Request) -> int:
    limit = number(request, "limit")
    return PAGE if limit is None else min(limit, _MAX_PAGE)


async def list_sessions(app: Settings, request: Request) -> Response:
    limit, where, status = await _asked_for(app, request)
    after = request.query_params.get("after") or None
    sessions = app.bus.sessions(max(limit + 1, PAGE), after=after, where=where, status=status)
    return json_response(await _page(app, request, sessions, limit))


async def watch_sessions(app: Settings, request: Request) -> Response:
    asked = await _asked_for(app, request)
    if request.query_params.get("after"):
        raise InvalidValueError("after: only the first page can be watched; raise limit", "after")
    is_allowed = partial(_is_still_allowed, app, request, asked[1]) if app.reauthorize else None
    produce = partial(_watch, app, request, *asked)
    return Stream(produce, app.heartbeat, app.send_timeout, is_allowed=is_allowed)


async def _watch(
    app: Settings, request: Request, limit: int, where: Where, status: str | None, write: Write
) -> None:
    """Send the page whenever it differs. Each one is authorised anew, as a listing would be."""
    sent, size = None, limit + 1
    while True:
        watch = app.bus.watch_sessions(size, where=where, status=status, recover=app.recover)
        async with watch as changes:
            async for sessions in changes:
                began = time.monotonic()
                if sent is not None and not await _is_still_allowed(app, request, where):
                    return  # The client connects again, and is then refused or narrowed.
                page = await _page(app, request, _each(sessions), limit)
                if page["next"] is None and len(sessions) == size:
                    break
                spent = time.monotonic() - began
                if page != sent:
                    await write((RETRY if sent is None else b"") + frame(page))
                    sent = page
                await anyio.sleep(4 * spent)  # A slow `authorize` gets a fifth of the time at most.
            else:
                return
        size = max(4 * size, PAGE)  # Refused sessions took up the room, so watch further down.


async def _asked_for(app: Settings, request: Request) -> tuple[int, Where, str | None]:
    await app.gate.require(request, None, "list")
    if not (limit := page_limit(request)):
        raise InvalidValueError("limit: expected 1 or more", "limit")
    return limit, await app.where(request), request.query_params.get("status") or None


async def _is_still_allowed(app: Settings, request: Request, where: Where) -> bool:
    return await app.gate.allows(request, None, "list") and await app.where(request) == where


async def _each(sessions: list[SessionInfo]) -> AsyncIterator[SessionInfo]:
    for info in sessions:
        yield info


async def _page(
    app: Settings, request: Request, sessions: AsyncIterator[SessionInfo], limit: int
) -> Json:
    found: list[SessionInfo] = []
    position = None
    async for info in sessions:
        await anyio.lowlevel.checkpoint()
        if await app.gate.allows(request, info.id, "read"):
            if len(found) == limit:
                position = found[-1].position  # A refused session's would give it away.
                break
            found.append(info)
    return {"sessions": [_listed(app, info) for info in found], "next": position}


def _listed(app: Settings, info: SessionInfo) -> Json:
    return {
        "id": info.id,
        "seq": info.seq,
        "cursor": info.cursor,
        "status": info.status,
        "abandoned": info.abandoned,
        "created_at": info.created_at.isoformat(),
        "updated_at": info.updated_at.isoformat(),
        "metadata": shown_values(info.metadata, app.show.metadata),
    }
