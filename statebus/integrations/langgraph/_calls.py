"""Which tool calls a Send or an interrupt is about."""

from typing import Any

from langgraph.types import Interrupt, Send

from statebus import ToolCall
from statebus.integrations.kit import find_call
from statebus.integrations.langgraph._threads import State


def is_batch(request: Any) -> bool:
    """Whether this is what HumanInTheLoopMiddleware asks about all the calls of a reply."""
    return isinstance(request, dict) and request.keys() >= {"action_requests", "review_configs"}


def is_single(request: Any) -> bool:
    """Whether this is what HumanInTheLoopMiddleware asks in its ``per_call`` mode."""
    return isinstance(request, dict) and request.get("type") == "tool_approval"


def calls_in(state: State, value: Any) -> list[ToolCall] | None:
    """Return the transcript's calls that a value consists of, or None if it has anything else."""
    if isinstance(value, Send | Interrupt):
        return calls_in(state, value.arg if isinstance(value, Send) else value.value)
    if isinstance(value, list | tuple):
        found = [calls_in(state, item) for item in value]
        return [call for calls in found for call in calls or ()] if all(found) else None
    if is_batch(value):
        return _match(state, value["action_requests"])
    if not isinstance(value, dict):
        return None
    if "tool_call" in value:
        return calls_in(state, value["tool_call"])
    id = value.get("id") if value.get("type") == "tool_call" else None
    id = value.get("tool_call_id") if is_single(value) else id
    call = find_call(state, id) if isinstance(id, str) else None
    return [call] if call else None


def _match(state: State, actions: list[dict[str, Any]]) -> list[ToolCall] | None:
    """The requests have no ids. They are in the order of the calls, which may have been edited."""
    replies = (message for message in reversed(state.messages) if message.tool_calls)
    for reply in replies:
        left, found = reply.tool_calls, []
        for action in actions:
            named = [call for call in left if call.name == action.get("name")]
            if named:
                call = next((c for c in named if c.input == action.get("args")), named[0])
                left.remove(call)
                found.append(find_call(state, call.id))
        if len(found) == len(actions):
            return [call for call in found if call]
    return None


def messages_behind(state: State, value: Any) -> list[str] | None:
    """Return the ids of the messages that a value repeats, or None if it may repeat any."""
    calls = calls_in(state, value)
    return sorted({call.message_id for call in calls}) if calls else None
