"""The routes."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio.lowlevel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statebus import Message, Session, SessionInfo, StateBus
from statebus.errors import InvalidValueError, MisuseError, NotFoundError, StateBusError
from statebus.web._agui import run_agent
from statebus.web._events import event_stream
from statebus.web._http import (
    Action,
    Authorize,
    Gate,
    check_positive,
    check_show,
    error_response,
    json_response,
    number,
    optional,
    required,
    resolved,
)
from statebus.web._inbox import IfBusy, Inbox, OnMessage, OnResume
from statebus.web._settings import ListWhere, Settings
from statebus.web._show import Json, Show, shown_values
from statebus.web._sse import HEARTBEAT, SEND_TIMEOUT
from statebus.web._view import PAGE, view

_MAX_PAGE = 1000
_POSTS: dict[str, Action] = {
    "messages": "send",
    "approve": "approve",
    "deny": "deny",
    "cancel": "cancel",
}


def create_app(
    bus: StateBus,
    authorize: Authorize,
    *,
    on_message: OnMessage | None = None,
    on_resume: OnResume | None = None,
    if_busy: IfBusy = "wait",
    show: Show | None = None,
    list_where: ListWhere | None = None,
    origins: Iterable[str] = (),
    max_body: int = 4 * 2**20,
    heartbeat: float = HEARTBEAT,
    send_timeout: float = SEND_TIMEOUT,
) -> Starlette:
    """Return an ASGI app that serves the bus's sessions. Mount it, or run it alone.

    ``authorize(request, session_id, action)``, plain or async, decides every request for data.
    ``on_message(turn, message, request)`` answers a message, in a turn that has stored it and that
    outlives the request; ``if_busy`` is that turn's. ``on_resume(turn, request)`` goes on, in a
    new turn, when a call is approved or denied and the turn that asked is gone.
    ``list_where(request)`` gives the metadata that listed sessions must have. ``origins`` are the
    other sites whose pages may post.
    """
    gate = Gate(authorize, origins, max_body)
    app = Settings(
        bus,
        gate,
        Inbox(bus, gate, on_message, on_resume, if_busy),
        check_show(show),
        list_where,
        check_positive(heartbeat, "heartbeat"),
        check_positive(send_timeout, "send_timeout"),
    )
    session = Route("/sessions/{rest:path}", partial(_session, app), methods=["GET", "POST"])
    session.path_regex = re.compile(session.path_regex.pattern, re.DOTALL)  # Ids can span lines.
    return Starlette(
        routes=[
            Route("/sessions", partial(_sessions, app)),
            session,
            Route("/ag-ui", partial(run_agent, app), methods=["POST"]),
            _file("client.js", "text/javascript"),
            _file("client.d.ts", "text/plain"),
        ],
        exception_handlers={HTTPException: _refuse, StateBusError: _refuse},
        lifespan=partial(_lifespan, app),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error)


def _file(name: str, media_type: str) -> Route:
    content = Path(__file__).with_name(name).read_bytes()

    async def serve(request: Request) -> Response:
        return Response(content, headers={"cache-control": "no-cache"}, media_type=media_type)

    return Route(f"/{name}", serve, name=name)


def _address(request: Request) -> tuple[str, str]:
    """Split a path into a session id and a verb. A slash that was sent as %2F is the id's."""
    rest: str = request.path_params["rest"]
    session_id, _, verb = rest.rpartition("/")
    raw = request.scope.get("raw_path") or rest.encode(errors="replace")
    is_verb = verb in ("events", *_POSTS) and raw.partition(b"?")[0].endswith(f"/{verb}".encode())
    if not (session_id and is_verb):
        session_id, verb = rest, ""
    if session_id == "-":  # For ids that a path cannot carry, such as "..".
        session_id = request.query_params.get("id", session_id)
    return session_id, verb


def _limit(request: Request) -> int:
    limit = number(request, "limit")
    return PAGE if limit is None else min(limit, _MAX_PAGE)


@asynccontextmanager
async def _lifespan(app: Settings, starlette: Starlette) -> AsyncIterator[None]:
    """Only an app that runs alone has a lifespan. It opens the bus if nobody else has."""
    async with AsyncExitStack() as stack:
        try:
            app.bus.stats()
        except MisuseError:
            await stack.enter_async_context(app.bus)
        yield


async def _sessions(app: Settings, request: Request) -> Response:
    await app.gate.require(request, None, "list")
    if not (limit := _limit(request)):
        raise InvalidValueError("limit: expected 1 or more", "limit")
    where = await resolved(app.list_where(request)) if app.list_where else None
    after = request.query_params.get("after") or None
    found: list[SessionInfo] = []
    position = None
    async for info in app.bus.sessions(max(limit + 1, PAGE), after=after, where=where):
        await anyio.lowlevel.checkpoint()
        if await app.gate.allows(request, info.id, "read"):
            if len(found) == limit:
                position = found[-1].position  # A refused session's would give it away.
                break
            found.append(info)
    return json_response({"sessions": [_listed(app, i) for i in found], "next": position})


def _listed(app: Settings, info: SessionInfo) -> Json:
    return {
        "id": info.id,
        "seq": info.seq,
        "cursor": info.cursor,
        "created_at": info.created_at.isoformat(),
        "updated_at": info.updated_at.isoformat(),
        "metadata": shown_values(info.metadata, app.show.metadata),
    }


async def _session(app: Settings, request: Request) -> Response:
    session_id, verb = _address(request)
    method = "POST" if verb in _POSTS else "GET"
    if request.method != method:
        raise HTTPException(405, f"use {method} here", {"allow": method})
    session = app.bus.session(session_id)
    if method == "POST":
        request, body = await app.gate.read_post(request)
        await app.gate.require(request, session_id, _POSTS[verb])
        return await _post(app, request, session, verb, body)
    await app.gate.require(request, session_id, "read")
    if not verb:
        return await _state(app, request, session)
    return event_stream(
        request,
        app.bus,
        session_id,
        show=app.show,
        heartbeat=app.heartbeat,
        send_timeout=app.send_timeout,
    )


async def _state(app: Settings, request: Request, session: Session) -> Response:
    before, limit = number(request, "before"), _limit(request)
    state = await session.snapshot(number(request, "seq"))
    if not state.seq and await session.info() is None:
        raise NotFoundError(f"there is no session {session.id!r}")
    return json_response(view(state, app.show, before, limit))


async def _post(
    app: Settings, request: Request, session: Session, verb: str, body: Json
) -> Response:
    if verb == "messages":
        text = required(body, "text", str)
        if not text.strip():
            raise InvalidValueError("text: the message is empty", "text")
        message = Message.user(text, id=optional(body, "id", str))
        _, is_new = await app.inbox.deliver(session, [message], request)
        return json_response({"id": message.id}, 202 if is_new else 200)
    if verb == "cancel":
        cancelled = await session.cancel(optional(body, "turn_id", str))
        return json_response({"cancelled": cancelled})
    key, remember = required(body, "key", str), bool(optional(body, "remember", bool))
    if verb == "approve":
        await session.approve(key, remember=remember)
    else:
        await session.deny(key, optional(body, "reason", str), remember=remember)
    await app.inbox.resume(session, request)
    return json_response({"key": key})
