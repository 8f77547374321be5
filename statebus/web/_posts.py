"""What a client may post to ``/sessions/{id}/``."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from statebus import Session, TextBlock, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.web._answers import Answer, edited_input
from statebus.web._cuts import Cut, Kind
from statebus.web._http import json_response, optional, optional_ids, refuse_fields, required
from statebus.web._settings import Settings
from statebus.web._show import Json, hides
from statebus.web._submission import FileId, Result, Said, Submission, submit

#: A cancel that ignored one of these would stop whatever is running.
_OTHER_TARGETS = ("turnId", "run_id", "message_id", "id", "key")
_MESSAGE_FIELDS = ("text", "id", "mode", "attachments")


async def _send(
    app: Settings, request: Request, session: Session, body: Json, cut: Cut | None = None
) -> Response:
    if app.dispatcher.uses_inbox:
        if app.max_upload is None:
            refuse_fields(body, ["attachments"], "give create_app() max_upload=")
        read = (*_MESSAGE_FIELDS, "replaces", "last_seen", "seen") if cut else _MESSAGE_FIELDS
        unread = [name for name in body if name not in read]
        refuse_fields(body, unread, "a worker gets only the message")
    # With uploads off, a field of that name is the handler's own.
    ids = (app.max_upload and optional_ids(body, "attachments")) or []
    text = optional(body, "text", str) or "" if ids else required(body, "text", str)
    if not (ids or text.strip()):
        raise InvalidValueError("text: the message is empty", "text")
    words = [TextBlock(text)] if text.strip() else []
    said = Said(optional(body, "id", str), [*words, *map(FileId, ids)])
    asked = Submission(said=[said], mode=body.get("mode"), cut=cut, repeats=False)
    outcome = await submit(app, request, session, asked)
    return json_response({"id": outcome.message_id}, 202 if outcome.is_new else 200)


def _cut(kind: Kind, message_id: str | None, body: Json) -> Cut:
    seen = optional_ids(body, "seen")
    return Cut(
        kind, message_id, optional(body, "last_seen", str), None if seen is None else {*seen}
    )


async def _edit(app: Settings, request: Request, session: Session, body: Json) -> Response:
    cut = _cut("edit", required(body, "replaces", str), body)
    return await _send(app, request, session, body, cut)


async def _regenerate(app: Settings, request: Request, session: Session, body: Json) -> Response:
    refuse_fields(body, ["message_id", "messageId"], "name the message as 'id'")
    cut = _cut("regenerate", optional(body, "id", str), body)
    outcome = await submit(app, request, session, Submission(cut=cut, repeats=False))
    return json_response({"id": outcome.message_id}, 202)


async def _switch(app: Settings, request: Request, session: Session, body: Json) -> Response:
    cut = _cut("switch", required(body, "id", str), body)
    await submit(app, request, session, Submission(cut=cut, repeats=False))
    return json_response({"id": cut.message_id})


async def _result(app: Settings, request: Request, session: Session, body: Json) -> Response:
    if "result" not in body:
        raise InvalidValueError("result: expected text or JSON data", "result")
    refuse_fields(body, ["error", "isError"], "say that the tool failed with 'is_error'")
    is_error = bool(optional(body, "is_error", bool))
    result = Result(required(body, "key", str), body["result"], is_error)
    await submit(app, request, session, Submission(results=[result], repeats=False))
    return json_response({"key": result.key})


async def _withdraw(app: Settings, request: Request, session: Session, body: Json) -> Response:
    await app.gate.require(request, session.id, "withdraw")
    if not app.dispatcher.uses_inbox:
        raise HTTPException(404, "this app has no inbox; give create_app() inbox=True")
    id, state = required(body, "id", str), await session.snapshot()
    is_shown = any(message.id == id and not hides(message, app.show) for message in state.inbox)
    return json_response({"withdrawn": is_shown and await session.withdraw(id)})


async def _cancel(app: Settings, request: Request, session: Session, body: Json) -> Response:
    await app.gate.require(request, session.id, "cancel")
    refuse_fields(body, _OTHER_TARGETS, "name the turn or the run to stop as 'turn_id'")
    return json_response({"cancelled": await session.cancel(optional(body, "turn_id", str))})


async def _answer(
    approved: bool, app: Settings, request: Request, session: Session, body: Json
) -> Response:
    if body.get("approved") not in (None, approved):
        raise InvalidValueError("approved: the route decides; post to approve or deny", "approved")
    edited = edited_input(body, "input", approved)
    if edited is not None:  # Read it as a view writes it, where a long number is tagged.
        edited = ToolUseBlock.from_dict({"type": "tool_use", "name": "edit", "input": edited}).input
    answer = Answer(
        required(body, "key", str),
        approved,
        None if approved else optional(body, "reason", str),
        edited,
        bool(optional(body, "remember", bool)),
    )
    await submit(app, request, session, Submission(answers=[answer], repeats=False))
    return json_response({"key": answer.key})


POSTS: dict[str, Callable[[Settings, Request, Session, Json], Awaitable[Response]]] = {
    "messages": _send,
    "withdraw": _withdraw,
    "edit": _edit,
    "regenerate": _regenerate,
    "switch": _switch,
    "result": _result,
    "approve": partial(_answer, True),
    "deny": partial(_answer, False),
    "cancel": _cancel,
}
