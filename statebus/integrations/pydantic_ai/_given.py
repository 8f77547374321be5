"""Reconciling a run's ``message_history`` with the history that its session holds.

A browser sends back a lossy copy of the conversation, so the two are compared by what was said.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic_ai import messages as ai

from statebus import Message
from statebus.errors import MisuseError
from statebus.integrations.pydantic_ai._history import (
    History,
    last_response,
    unanswered,
)
from statebus.integrations.pydantic_ai._views import CUT_OFF, Piece, pieces_of, view_of

#: Returns a message as the guards would store it.
Guard = Callable[[Message], Message]
_ERASED = "[This message was erased.]"


def additions(
    given: Sequence[ai.ModelMessage], history: History, guard: Guard, session_id: str
) -> list[ai.ModelMessage]:
    """Return what ``given`` adds to the stored history, or refuse one that contradicts it."""
    stored = history.messages
    if not stored:
        return list(given)
    end = last_response(given) + 1
    start = _end_of_copy(given[:end], history, guard) if end else last_response(stored) + 1
    if start is None:
        raise MisuseError(
            f"message_history differs from the conversation in session {session_id!r}; pass only "
            "the new messages, rewind the session first, or use another conversation_id"
        )
    waiting = unanswered(stored)
    recent = [piece for message in stored[start:] for piece in pieces_of(message)]
    said = {_text(piece) for piece in recent if not isinstance(piece, ai.ToolReturnPart)}
    system = {p.content for m in stored for p in m.parts if isinstance(p, ai.SystemPromptPart)}

    def is_new(part: Piece) -> bool:
        match part:
            case ai.ToolReturnPart():
                return part.tool_call_id in waiting
            case ai.SystemPromptPart():
                return part.content not in system
            case ai.UserPromptPart() | ai.RetryFeedbackPart():
                return said.isdisjoint([_text(part), _text(part, guard)])
        return part not in recent

    requests = [message for message in given[end:] if isinstance(message, ai.ModelRequest)]
    added = [replace(request, parts=[*filter(is_new, request.parts)]) for request in requests]
    return [request for request in added if request.parts]


def _end_of_copy(given: Sequence[ai.ModelMessage], history: History, guard: Guard) -> int | None:
    """Return how many stored messages it covers, or None if it is stale or was edited."""
    stored = history.messages
    said = {"", *(view.message.text for view in history.views.values())}
    said |= {_text(piece) for message in stored for piece in pieces_of(message)}
    replies = [it.message for it in history.views.values() if it.message.role == "assistant"]

    def was_said(piece: Piece) -> bool:
        if not isinstance(piece, ai.UserPromptPart | ai.ModelResponse):
            return True
        if _text(piece) in said or _text(piece, guard) in said:
            return True
        texts = [_text(piece), _text(piece, guard)] if isinstance(piece, ai.ModelResponse) else []
        # A client may also split a reply, or have only the start of it.
        return any(
            text in reply.text or _is_copy(text, reply.text, reply.interrupted)
            for text in texts
            for reply in replies
        )

    if _ERASED not in said and not all(was_said(p) for m in given for p in pieces_of(m)):
        return None
    for place in reversed(range(len(stored))):
        if isinstance(response := stored[place], ai.ModelResponse):
            if isinstance(last := given[-1], ai.ModelResponse) and _is_same(last, response, guard):
                return place + 1
            if response.state not in CUT_OFF:  # A client may have lost one that was cut off.
                break
    return None


def _is_same(given: ai.ModelResponse, stored: ai.ModelResponse, guard: Guard) -> bool:
    if given.tool_calls:
        return given.tool_calls[-1].tool_call_id in [c.tool_call_id for c in stored.tool_calls]
    whole = _text(stored)
    if not whole:
        return not _text(given)
    texts = [_text(given), _text(given, guard)]
    return whole == _ERASED or any(_is_copy(it, whole, stored.state in CUT_OFF) for it in texts)


def _is_copy(text: str, reply: str, is_cut_off: bool) -> bool:
    """A client may join replies, and have less or more than was stored of a cut-off one."""
    if is_cut_off and (reply.startswith(text) or text.startswith(reply)):
        return bool(reply)
    return bool(reply) and text.endswith(reply)


def _text(piece: Piece, guard: Guard = lambda message: message) -> str:
    view = view_of(piece)
    return "" if view is None else guard(view).text
