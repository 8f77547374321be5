"""The inspector's routes: `create_app` under /api, and all that only it needs under /inspect."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from statebus import ImmutableState, Session, StateBus
from statebus.errors import StateBusError, StoreError, ToolStateError
from statebus.plugins._catalog import Finder
from statebus.web._answers import refuse_if_run_ended
from statebus.web._app import create_app
from statebus.web._http import Action, Gate, error_response, json_response, number, required
from statebus.web._inspector._finding import Finding
from statebus.web._inspector._guard import Guard
from statebus.web._inspector._history import Histories, History
from statebus.web._inspector._outline import outline
from statebus.web._listing import page_limit
from statebus.web._routing import route
from statebus.web._show import Json, Show
from statebus.web._view import view

_FOLDER = Path(__file__).parent
# Not `mimetypes`, which on Windows can take .js for plain text.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_TYPES[".svg"] = "image/svg+xml"
_LOG_PAGE = 200
_MAX_BODY = 2**16
_MOST_FILES = _MOST_PARKED = 100
_ALLOWED = ("list", "read", "approve", "edit_input", "deny", "cancel")


class Chat(NamedTuple):
    """A box to write in, for new sessions and those with ``mark`` in their metadata.

    Its messages go to the inbox, for a `Worker` with ``where={mark: True}``.
    """

    mark: str
    suggestions: Sequence[str]


def inspector_app(bus: StateBus, finder: Finder, token: str, chat: Chat | None) -> ASGIApp:
    routes, finding = _Routes(bus, chat), Finding(bus, finder)
    api = create_app(
        bus,
        routes.authorize,
        inbox=True,
        if_busy="interrupt",
        recover=False,  # Looking at a session must not change it.
        show=Show.everything(),
    )
    app = Starlette(
        routes=[
            _file("/", _FOLDER / "index.html"),
            *(_file(f"/static/{path.name}", path) for path in (_FOLDER / "static").iterdir()),
            Route("/inspect/options", routes.options),
            route("/inspect/watch/sessions", finding.watch, "GET"),
            Route("/inspect/previews", finding.previews),
            Route("/inspect/named", finding.named),
            Route("/inspect/search", finding.search),
            Route("/inspect/subscribers", routes.subscribers),
            Route("/inspect/approvable", routes.approvable),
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


def _totals(history: History, seq: int, state: ImmutableState) -> Json:
    """What a page cannot work out, since it holds only the end of a transcript."""
    files = {file.id: file for message in state.messages for file in message.attachments}
    return {
        "cost": history.cost_at(seq)._asdict(),
        "files": [file.to_dict() for file in list(files.values())[-_MOST_FILES:]],
        "file_count": len(files),
    }


class _Routes:
    """`Guard` has checked the token before any of these runs."""

    def __init__(self, bus: StateBus, chat: Chat | None) -> None:
        self._bus = bus
        self._chat = chat
        self._histories = Histories()
        self._gate = Gate(self.authorize, (), _MAX_BODY)

    async def authorize(self, request: Request, session_id: str, action: Action) -> bool:
        if action not in ("send", "withdraw"):
            return action in _ALLOWED
        if self._chat is None:
            return False
        session = self._bus.session(session_id)
        info = await session.info()
        if info is None and action == "send":  # The worker takes only a session that has the mark.
            await session.set_metadata(**{self._chat.mark: True})
        return info is None or self._chat.mark in info.metadata

    async def options(self, request: Request) -> Response:
        chat = self._chat
        shown = chat and {"mark": chat.mark, "suggestions": list(chat.suggestions)}
        return json_response({"chat": shown})

    async def subscribers(self, request: Request) -> Response:
        rows = [
            info._asdict()
            | {"parked": [event._asdict() for event in info.parked[:_MOST_PARKED]]}
            | {"parked_count": len(info.parked)}
            for info in await self._bus.subscribers()
        ]
        return json_response({"subscribers": rows})

    async def approvable(self, request: Request) -> Response:
        """The keys of the calls for which an approval would be taken."""
        session, keys = self._session(request), []
        for record in (await session.snapshot()).open_calls:
            if record.status == "asking":
                with suppress(ToolStateError):
                    await refuse_if_run_ended(session, record.call.key)
                    keys.append(record.call.key)
        return json_response({"keys": keys})

    async def chart(self, request: Request) -> Response:
        history = await self._histories.of(self._session(request))
        damage = history.damage and str(history.damage)
        chart = {"seq": history.seq, "points": history.chart(), "damage": damage}
        return json_response(chart | _totals(history, history.seq, history.latest))

    async def state(self, request: Request) -> Response:
        """The view at a seq, and the event that led to it.

        With ``branch``, it is the view that a switch to that message would give. Nothing is stored.
        """
        session, seq = self._session(request), number(request, "seq") or 0
        history = await self._histories.of(session)
        state = await history.state_at(seq)
        events = await session.history(seq - 1, 1) if seq else []
        more: Json = {"seq": seq, "event": events[0].to_dict() if events else None}
        if (branch := request.query_params.get("branch")) is not None:
            state = state.evolve(lambda copy: copy.switch_to(branch))
            more["branch"] = {"index": state.index_of(branch), "is_cut_off": state.seq > seq}
        shown = view(state, Show.everything(), number(request, "before"), page_limit(request))
        return json_response(shown | more | _totals(history, seq, state))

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
