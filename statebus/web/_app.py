"""The routes."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statebus import Session, StateBus
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    NotFoundError,
    StateBusError,
)
from statebus.plugins import Catalog
from statebus.web._agui import run_agent
from statebus.web._ai_sdk import ai_sdk_routes
from statebus.web._attachments import download, upload
from statebus.web._copilotkit import copilotkit_routes
from statebus.web._dispatch import Dispatcher, IfBusy, OnMessage, OnResume
from statebus.web._events import event_stream
from statebus.web._http import (
    Authorize,
    Gate,
    check_flag,
    check_function,
    check_positive,
    check_show,
    error_response,
    json_response,
    number,
)
from statebus.web._index import LogIndexes
from statebus.web._listing import list_sessions, page_limit, watch_sessions
from statebus.web._posts import POSTS
from statebus.web._routing import route, session_id_of
from statebus.web._search import search
from statebus.web._settings import ListWhere, NewMetadata, Settings
from statebus.web._show import Show, names_or_flag
from statebus.web._sse import HEARTBEAT, SEND_TIMEOUT
from statebus.web._view import view

#: Release 1.0 reads these as the end of an id, so they are verbs only in a POST.
_NEWER_VERBS = ("withdraw", "edit", "regenerate", "switch", "result")


def create_app(
    bus: StateBus,
    authorize: Authorize,
    *,
    inbox: bool = False,
    on_message: OnMessage | None = None,
    on_resume: OnResume | None = None,
    if_busy: IfBusy = "wait",
    show: Show | None = None,
    list_where: ListWhere | None = None,
    new_metadata: NewMetadata | None = None,
    catalog: Catalog | None = None,
    client_tools: bool | Iterable[str] = True,
    client_variables: bool | Iterable[str] = False,
    recover: bool = True,
    reauthorize: bool = True,
    origins: Iterable[str] = (),
    max_body: int = 4 * 2**20,
    max_history: int = 64 * 2**20,
    max_upload: int | None = None,
    heartbeat: float = HEARTBEAT,
    send_timeout: float = SEND_TIMEOUT,
) -> Starlette:
    """Return an ASGI app that serves the bus's sessions. Mount it, or run it alone.

    ``authorize(request, session_id, action)``, plain or async, decides every request for data.
    With ``inbox``, a message goes to the session's inbox, for a `Worker` in any process. Otherwise
    ``on_message(turn, message, request)`` answers a message, in a turn that has stored it and that
    outlives the request; ``if_busy`` is that turn's. ``on_resume(turn, request)`` goes on, in a
    new turn, when a call is approved or denied and the turn that asked is gone.

    ``list_where(request)`` gives the metadata that listed sessions must have, and
    ``new_metadata(request, message)`` what a session gets with its first message. ``catalog``
    serves searches. A client may give the results of the submitted ``client_tools``, and set the
    ``client_variables``. With ``recover``, a stream ends the turns of dead processes, and with
    ``reauthorize`` it asks ``authorize`` again every ``heartbeat`` seconds.

    ``origins`` are the other sites whose pages may post. A body holds ``max_body`` bytes, or
    ``max_history`` with the conversation that some clients post each time. With ``max_upload``,
    clients may upload files of up to that many bytes, and send them.
    """
    gate, show = Gate(authorize, origins, max_body, max_history), check_show(show)
    if not isinstance(catalog, Catalog | None):
        raise InvalidValueError(f"catalog: expected a Catalog, got {catalog!r:.80}", "catalog")
    app = Settings(
        bus=bus,
        gate=gate,
        dispatcher=Dispatcher(bus, gate, on_message, on_resume, if_busy, inbox, show),
        show=show,
        list_where=list_where,
        new_metadata=check_function(new_metadata, "new_metadata"),
        catalog=catalog,
        client_tools=names_or_flag(client_tools, "client_tools"),
        client_variables=names_or_flag(client_variables, "client_variables"),
        recover=check_flag(recover, "recover"),
        reauthorize=check_flag(reauthorize, "reauthorize"),
        heartbeat=check_positive(heartbeat, "heartbeat"),
        send_timeout=check_positive(send_timeout, "send_timeout"),
        max_upload=None if max_upload is None else check_positive(max_upload, "max_upload"),
        indexes=LogIndexes(show),
    )
    return Starlette(
        routes=[
            Route("/sessions", partial(list_sessions, app)),
            route("/watch/sessions", partial(watch_sessions, app), "GET"),
            route("/sessions/{rest:path}", partial(_session, app), "GET", "HEAD", "POST"),
            Route("/search", partial(search, app)),
            Route("/attachments", partial(upload, app), methods=["POST"]),
            Route("/attachments/{id}", partial(download, app)),
            Route("/ag-ui", partial(run_agent, app), methods=["POST"]),
            *copilotkit_routes(app),
            *ai_sdk_routes(app),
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
    is_verb = verb in ("events", *POSTS) and raw.partition(b"?")[0].endswith(f"/{verb}".encode())
    if verb in _NEWER_VERBS and request.method != "POST":
        is_verb = False
    if not (session_id and is_verb):
        session_id, verb = rest, ""
    return session_id_of(request, session_id), verb


@asynccontextmanager
async def _lifespan(app: Settings, starlette: Starlette) -> AsyncIterator[None]:
    """Only an app that runs alone has a lifespan. It opens the bus if nobody else has."""
    async with AsyncExitStack() as stack:
        try:
            app.bus.stats()
        except MisuseError:
            await stack.enter_async_context(app.bus)
        yield


async def _session(app: Settings, request: Request) -> Response:
    session_id, verb = _address(request)
    method = "POST" if verb in POSTS else "GET"
    if request.method != method:
        raise HTTPException(405, f"use {method} here", {"allow": method})
    session = app.bus.session(session_id)
    if method == "POST":
        request, body = await app.gate.read_post(request)
        return await POSTS[verb](app, request, session, body)
    await app.gate.require(request, session_id, "read")
    if not verb:
        return await _state(app, request, session)
    return event_stream(
        request,
        app.bus,
        session_id,
        show=app.show,
        recover=app.recover,
        heartbeat=app.heartbeat,
        send_timeout=app.send_timeout,
        is_allowed=app.recheck(request, session_id),
    )


async def _state(app: Settings, request: Request, session: Session) -> Response:
    before, limit, seq = number(request, "before"), page_limit(request), number(request, "seq")
    state = await session.snapshot(seq)
    if not state.seq and await session.info() is None:
        raise NotFoundError(f"there is no session {session.id!r}")
    shown = view(state, app.show, before, limit)
    if seq is None and state.status == "running":
        info = await session.info()
        if info is not None and info.abandoned and info.cursor == state.cursor:
            shown["abandoned"] = True
    return json_response(shown)
