"""The inspector's routes: `create_app` under /api, and the past and forks under /inspect."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from statebus import Message, Session, StateBus, Turn
from statebus.errors import StateBusError, StoreError
from statebus.web._app import create_app
from statebus.web._http import Action, Gate, error_response, json_response, number, required
from statebus.web._inspector._guard import Guard
from statebus.web._inspector._history import Histories
from statebus.web._inspector._outline import outline
from statebus.web._show import Show
from statebus.web._view import view

_FOLDER = Path(__file__).parent
# Not `mimetypes`, which on Windows can take .js for plain text.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_TYPES[".svg"] = "image/svg+xml"
_LOG_PAGE = 200
_MAX_BODY = 2**16


class Chat(NamedTuple):
    """A box to write in, for new sessions and those with ``mark`` in their metadata."""

    answer: Callable[[Turn], Awaitable[object]]
    mark: str
    suggestions: Sequence[str]


def inspector_app(bus: StateBus, token: str, chat: Chat | None) -> ASGIApp:
    routes = _Routes(bus, chat)
    api = create_app(
        bus,
        routes.authorize,
        on_message=routes.answer,
        on_resume=routes.resume,
        if_busy="interrupt",
        show=Show.everything(),
    )
    app = Starlette(
        routes=[
            _file("/", _FOLDER / "index.html"),
            *(_file(f"/static/{path.name}", path) for path in (_FOLDER / "static").iterdir()),
            Route("/inspect/options", routes.options),
            Route("/inspect/chart", routes.chart),
            Route("/inspect/state", routes.state),
            Route("/inspect/log", routes.log),
            Route("/inspect/fork", routes.fork, methods=["POST"]),
            Mount("/api", api),
        ],
        exception_handlers={HTTPException: _refuse, StateBusError: _refuse},
    )
    return Guard(app, token)


def _file(url: str, path: Path) -> Route:
    async def serve(request: Request) -> Response:
        return Response(path.read_bytes(), media_type=_TYPES.get(path.suffix))

    return Route(url, serve)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreError):  # Whoever has the token owns the store, and needs the cause.
        return json_response({"error": str(error)}, 500)
    return error_response(error)


class _Routes:
    """`Guard` has checked the token before any of these runs."""

    def __init__(self, bus: StateBus, chat: Chat | None) -> None:
        self._bus = bus
        self._chat = chat
        self._histories = Histories()
        self._gate = Gate(self.authorize, (), _MAX_BODY)

    async def authorize(self, request: Request, session_id: str, action: Action) -> bool:
        if action not in ("send", "resume"):
            return True
        if self._chat is None:
            return False
        info = await self._bus.session(session_id).info()
        return info is None or self._chat.mark in info.metadata

    async def answer(self, turn: Turn, message: Message, request: Request) -> None:
        await self.resume(turn, request)

    async def resume(self, turn: Turn, request: Request) -> None:
        if self._chat is not None:
            await self._chat.answer(turn)

    async def options(self, request: Request) -> Response:
        chat = self._chat
        shown = chat and {"mark": chat.mark, "suggestions": list(chat.suggestions)}
        return json_response({"chat": shown})

    async def chart(self, request: Request) -> Response:
        history = await self._histories.of(self._session(request))
        damage = history.damage and str(history.damage)
        return json_response({"seq": history.seq, "points": history.chart(), "damage": damage})

    async def state(self, request: Request) -> Response:
        """The view at a seq, and the event that led to it."""
        session, seq = self._session(request), number(request, "seq") or 0
        state = await (await self._histories.of(session)).state_at(seq)
        events = await session.history(seq - 1, 1) if seq else []
        shown = view(state, Show.everything(), number(request, "before"))
        return json_response(shown | {"event": events[0].to_dict() if events else None})

    async def log(self, request: Request) -> Response:
        """A page of the log around a seq, which ends at ``head`` at the latest."""
        seq, head = number(request, "seq") or 0, number(request, "head") or 0
        after = max(min(seq + _LOG_PAGE // 2, head) - _LOG_PAGE, 0)
        events = await self._session(request).history(after, min(_LOG_PAGE, head))
        return json_response({"events": [outline(event) for event in events]})

    async def fork(self, request: Request) -> Response:
        request, body = await self._gate.read_post(request)
        new_id = required(body, "new_id", str)
        fork = await self._session(request).fork(new_id, number(request, "seq"))
        return json_response({"id": fork.id}, 201)

    def _session(self, request: Request) -> Session:
        return self._bus.session(request.query_params.get("id", ""))
