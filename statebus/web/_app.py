"""The routes."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio.lowlevel
import attrs
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statebus import Message, Session, SessionInfo, StateBus
from statebus.errors import InvalidValueError, MisuseError, NotFoundError, StateBusError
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
from statebus.web._inbox import IfBusy, Inbox, OnMessage
from statebus.web._show import Json, Show, shown_values
from statebus.web._sse import HEARTBEAT, SEND_TIMEOUT
from statebus.web._view import PAGE, view

Where = Mapping[str, Any] | None
ListWhere = Callable[[Request], Where | Awaitable[Where]]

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
    outlives the request; ``if_busy`` is that turn's. ``list_where(request)`` gives the metadata
    that listed sessions must have. ``origins`` are the other sites whose pages may post.
    """
    routes = _Routes(
        bus,
        Gate(authorize, origins, max_body),
        Inbox(bus, on_message, if_busy),
        check_show(show),
        list_where,
        check_positive(heartbeat, "heartbeat"),
        check_positive(send_timeout, "send_timeout"),
    )
    session = Route("/sessions/{rest:path}", routes.session, methods=["GET", "POST"])
    session.path_regex = re.compile(session.path_regex.pattern, re.DOTALL)  # Ids can span lines.
    return Starlette(
        routes=[
            Route("/sessions", routes.sessions),
            session,
            _file("client.js", "text/javascript"),
            _file("client.d.ts", "text/plain"),
        ],
        exception_handlers={HTTPException: _refuse, StateBusError: _refuse},
        lifespan=routes.lifespan,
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


@attrs.frozen
class _Routes:
    bus: StateBus
    gate: Gate
    inbox: Inbox
    show: Show
    list_where: ListWhere | None
    heartbeat: float
    send_timeout: float

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        """Only an app that runs alone has a lifespan. It opens the bus if nobody else has."""
        async with AsyncExitStack() as stack:
            try:
                self.bus.stats()
            except MisuseError:
                await stack.enter_async_context(self.bus)
            yield

    async def sessions(self, request: Request) -> Response:
        await self.gate.require(request, None, "list")
        if not (limit := _limit(request)):
            raise InvalidValueError("limit: expected 1 or more", "limit")
        where = await resolved(self.list_where(request)) if self.list_where else None
        after = request.query_params.get("after") or None
        found: list[SessionInfo] = []
        position = None
        async for info in self.bus.sessions(max(limit + 1, PAGE), after=after, where=where):
            await anyio.lowlevel.checkpoint()
            if await self.gate.allows(request, info.id, "read"):
                if len(found) == limit:
                    position = found[-1].position  # A refused session's would give it away.
                    break
                found.append(info)
        return json_response({"sessions": [self._listed(i) for i in found], "next": position})

    def _listed(self, info: SessionInfo) -> Json:
        return {
            "id": info.id,
            "seq": info.seq,
            "cursor": info.cursor,
            "created_at": info.created_at.isoformat(),
            "updated_at": info.updated_at.isoformat(),
            "metadata": shown_values(info.metadata, self.show.metadata),
        }

    async def session(self, request: Request) -> Response:
        session_id, verb = _address(request)
        method = "POST" if verb in _POSTS else "GET"
        if request.method != method:
            raise HTTPException(405, f"use {method} here", {"allow": method})
        session = self.bus.session(session_id)
        if method == "POST":
            request, body = await self.gate.read_post(request)
            await self.gate.require(request, session_id, _POSTS[verb])
            return await self._post(request, session, verb, body)
        await self.gate.require(request, session_id, "read")
        if not verb:
            return await self._state(request, session)
        return event_stream(
            request,
            self.bus,
            session_id,
            show=self.show,
            heartbeat=self.heartbeat,
            send_timeout=self.send_timeout,
        )

    async def _state(self, request: Request, session: Session) -> Response:
        before, limit = number(request, "before"), _limit(request)
        state = await session.snapshot(number(request, "seq"))
        if not state.seq and await session.info() is None:
            raise NotFoundError(f"there is no session {session.id!r}")
        return json_response(view(state, self.show, before, limit))

    async def _post(self, request: Request, session: Session, verb: str, body: Json) -> Response:
        if verb == "messages":
            text = required(body, "text", str)
            if not text.strip():
                raise InvalidValueError("text: the message is empty", "text")
            message = Message.user(text, id=optional(body, "id", str))
            _, is_new = await self.inbox.deliver(session, message, request)
            return json_response({"id": message.id}, 202 if is_new else 200)
        if verb == "cancel":
            cancelled = await session.cancel(optional(body, "turn_id", str))
            return json_response({"cancelled": cancelled})
        key, remember = required(body, "key", str), bool(optional(body, "remember", bool))
        if verb == "approve":
            await session.approve(key, remember=remember)
        else:
            await session.deny(key, optional(body, "reason", str), remember=remember)
        return json_response({"key": key})
