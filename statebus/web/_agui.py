"""The AG-UI endpoint. The thread is the session, whose transcript and variables are the truth."""

import contextlib
import functools
from collections.abc import Iterable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from statebus import (
    AppState,
    Block,
    ImageBlock,
    ImmutableState,
    Message,
    Session,
    Snapshot,
    TextBlock,
)
from statebus.errors import InvalidValueError, NotFoundError, ToolStateError
from statebus.web._agui_events import Run
from statebus.web._http import optional, required
from statebus.web._inbox import has_message
from statebus.web._settings import Settings
from statebus.web._show import Json
from statebus.web._sse import Stream, Write, frame

_CUT_OFF = frame({"type": "RUN_ERROR", "message": "The stream was cut off.", "code": "cut_off"})


class _Decision(NamedTuple):
    key: str
    approved: bool
    reason: str | None


async def run_agent(app: Settings, request: Request) -> Response:
    """Apply the run's answers to interrupts and its new message, then stream the turn."""
    request, body = await app.gate.read_post(request)
    session = app.bus.session(required(body, "threadId", str))
    await app.gate.require(request, session.id, "read")
    run_id = required(body, "runId", str)
    decisions = [_decision(entry) for entry in _objects(body, "resume")]
    state = await session.snapshot()
    history = _objects(body, "messages")
    messages = _new_messages(history, state)
    for approved in {decision.approved for decision in decisions}:
        await app.gate.require(request, session.id, "approve" if approved else "deny")
    if messages:
        await app.gate.require(request, session.id, "send")

    if decisions:
        state, decided = await session.update(functools.partial(_decide, decisions))
        if decided and not messages:
            state = await app.inbox.resume(session, request) or state
    if messages:
        state, _ = await app.inbox.deliver(session, messages, request)
    known = [item.get("id") for item in history]
    produce = functools.partial(_stream, session, Run(state, app.show, run_id), known)
    return Stream(produce, app.heartbeat, app.send_timeout, if_cut_off=_CUT_OFF)


def _decide(decisions: list[_Decision], state: AppState) -> tuple[ImmutableState, bool]:
    decided = False
    for key, approved, reason in decisions:
        # The client must answer every interrupt, even one that was settled in another tab.
        with contextlib.suppress(ToolStateError, NotFoundError):
            if approved:
                state.approve(key)
            else:
                state.deny(key, reason)
            decided = True
    return state.snapshot(), decided


async def _stream(session: Session, run: Run, known: list[object], write: Write) -> None:
    async def send(events: Iterable[Json]) -> None:
        if data := b"".join(map(frame, events)):
            await write(data)

    await send(run.begin(known))
    if run.finished:
        return
    async with session.follow(run.state.cursor) as feed:
        async for event in feed:
            if isinstance(event, Snapshot):
                break
            await send(run.advance(event))
            if run.finished:
                return
    await write(_CUT_OFF)


def _objects(body: Json, name: str) -> list[Json]:
    items = optional(body, name, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise InvalidValueError(f"{name}: expected a list of objects", name)
    return items


def _decision(entry: Json) -> _Decision:
    key = required(entry, "interruptId", str)
    if entry.get("status") == "cancelled":
        return _Decision(key, False, None)
    payload = required(entry, "payload", dict)
    return _Decision(key, required(payload, "approved", bool), optional(payload, "reason", str))


def _new_messages(history: list[Json], state: ImmutableState) -> list[Message]:
    """Take only the user's newest words. A browser may not write the model's or the system's."""
    messages = []
    for item in reversed(history):
        if item.get("role") != "user" or has_message(state, id := required(item, "id", str)):
            break
        content = item.get("content")
        if not content or (isinstance(content, str) and content.isspace()):
            raise InvalidValueError("content: the message is empty", "content")
        if not isinstance(content, str):
            content = [_block(part) for part in _objects(item, "content")]
        messages.append(Message.user(content, id=id))
    return messages[::-1]


def _block(part: Json) -> Block:
    if part.get("type") == "text":
        return TextBlock(required(part, "text", str))
    source = optional(part, "source", dict) or {}
    if part.get("type") != "image" or source.get("type") not in ("url", "data"):
        raise InvalidValueError("content: only text, and images by URL or as data, are taken")
    value = required(source, "value", str)
    if source["type"] == "url":
        return ImageBlock(value)
    return ImageBlock(data=value, media_type=required(source, "mimeType", str))
