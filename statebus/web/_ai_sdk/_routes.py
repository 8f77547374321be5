"""The three routes: a chat's requests, its history, and the stream of its last reply."""

from functools import partial
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statebus import ImmutableState, Session
from statebus.web._ai_sdk._intent import Reader
from statebus.web._ai_sdk._messages import REPLY, START, Renderer, answer_to, questions
from statebus.web._ai_sdk._stream import Reply, stream
from statebus.web._attachments import Addresses
from statebus.web._cuts import is_busy, is_queued
from statebus.web._http import PRIVATE, json_response, required
from statebus.web._routing import route, session_id_of
from statebus.web._settings import Settings
from statebus.web._submission import submit


def ai_sdk_routes(app: Settings) -> list[Route]:
    return [
        route("/ai-sdk", partial(_post, app), "POST"),
        route("/ai-sdk/{id:path}/messages", partial(_messages, app), "GET", "HEAD"),
        route("/ai-sdk/{id:path}/stream", partial(_resume, app), "GET"),
    ]


async def _post(app: Settings, request: Request) -> Response:
    request, body = await app.gate.read_post(request, history="messages")
    session, renderer, state = await _open(app, request, required(body, "id", str))
    intent = await Reader(renderer, session, state, body).intent()
    outcome = await submit(app, request, session, intent.submission)
    question = outcome.message_id if intent.question is None else intent.question
    assert question is not None
    parts = intent.reply.parts if intent.reply else ()
    reply = Reply(renderer, outcome.state, question, parts, rejoins=intent.reply is not None)
    return stream(app, request, session, reply)


async def _messages(app: Settings, request: Request) -> Response:
    _, renderer, state = await _open(app, request, _session_id(request))
    if (before := request.query_params.get("before")) is None:
        due = quote(_due_question(app, state) + REPLY, safe="")
        return json_response(renderer.page(state)[0], headers={"statebus-reply": due})
    question = before.removesuffix(REPLY)
    if question == START:
        return json_response([])
    place = len(state.messages) if is_queued(state, question) else state.index_of(question)
    # Pages hold whole exchanges, so go back to the question of the one that the message is in.
    if place < len(state.messages):
        question = next(questions(state, app.show, place + 1))
        if question == START:
            return json_response([])
        place = state.index_of(question)
    return json_response(renderer.page(state, place)[0])


async def _resume(app: Settings, request: Request) -> Response:
    """Stream the last reply even if it has ended, since the client may have lost its end.

    A client may name the reply that was due when it loaded, because whole turns can pass between
    its two requests. That reply then ends by telling it to load the rest.
    """
    session, renderer, state = await _open(app, request, _session_id(request))
    question = due = _due_question(app, state)
    if named := request.query_params.get("reply"):
        question = named.removesuffix(REPLY)
    is_settled = not (state.inbox or is_busy(state) or state.status == "error")
    if question == due and is_settled:
        places = answer_to(state, question, app.show)
        if not renderer.stored_parts(state, places):
            return Response(status_code=204, headers=PRIVATE)
    return stream(app, request, session, Reply(renderer, state, question, rejoins=True))


def _due_question(app: Settings, state: ImmutableState) -> str:
    """Return the question that is being answered or is about to be, or else the last one."""
    if state.run_id is not None and is_queued(state, state.run_id):
        return state.run_id
    if state.inbox and not is_busy(state):
        return state.inbox[0].id
    return next(questions(state, app.show))


def _session_id(request: Request) -> str:
    return session_id_of(request, request.path_params["id"])


async def _open(
    app: Settings, request: Request, session_id: str
) -> tuple[Session, Renderer, ImmutableState]:
    session = app.bus.session(session_id)
    await app.gate.require(request, session.id, "read")
    root = request.base_url.replace(path=quote(request.scope.get("root_path", "")))
    addresses = Addresses(str(root).rstrip("/"), session.id)
    return session, Renderer(app, addresses), await session.snapshot()
