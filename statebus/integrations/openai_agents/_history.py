"""The transcript as the SDK's history. Nothing here imports the SDK."""

from collections.abc import Sequence
from typing import Any

from statebus import AppState, Message, Session
from statebus.errors import ToolStateError
from statebus.formats.openai_responses import from_item, to_items, with_marks

Item = dict[str, Any]

#: As much as a window takes by default.
MAX_BYTES = 14_000_000

# These are keys of a message's ``extra``.
#: The name of the agent that wrote a reply.
AGENT = "openai_agents_agent"
#: The ids of some results in the SDK's order, when their tools finished in another.
ORDER = "openai_agents_order"
#: Marks a call that only lets a person answer an approval, such as one inside a sub-agent.
STAND_IN = "openai_agents_stand_in"


def readable(messages: Sequence[Message]) -> list[Message]:
    """Return the messages that a model may see, in the SDK's order, with marks for erased ones."""
    given = list(messages)
    noted = [m for m in given if ORDER in m.extra or STAND_IN in m.extra]
    if hidden := {call.key for m in noted if STAND_IN in m.extra for call in m.tool_calls}:
        given = [
            message
            for message in given
            if STAND_IN not in message.extra
            and not any(result.call_key in hidden for result in message.tool_results)
        ]
    places = {message.id: place for place, message in enumerate(given)} if noted else {}
    for message in noted:
        ids = [id for id in message.extra.get(ORDER, ()) if id in places]
        moved = [given[places[id]] for id in ids]
        for place, result in zip(sorted(places[id] for id in ids), moved, strict=True):
            given[place], places[result.id] = result, place
    return with_marks(given)


async def load_items(
    session: Session, messages: Sequence[Message], limit: int | None, max_bytes: int | None
) -> list[Item]:
    """Return the newest ``limit`` items of readable messages, with the attachments that fit."""
    if limit is not None and limit <= 0:
        return []
    chosen = with_marks(messages if limit is None else newest(messages, limit), max_bytes=max_bytes)
    items = to_items(await session.load_attachments(chosen))
    return items if limit is None else items[-limit:]


def newest(messages: Sequence[Message], limit: int) -> Sequence[Message]:
    """Return the messages that hold the newest ``limit`` items."""
    # One message more than is needed gives the oldest item its neighbour.
    count = limit + 1
    while len(bare_items(messages[-count:])) <= limit and count < len(messages):
        count *= 2
    return messages[-count:]


def bare_items(messages: Sequence[Message]) -> list[Item]:
    """A mark makes as many items as its file, and needs no loading."""
    return to_items(with_marks(messages, max_bytes=-1))


def add_item(state: AppState, item: object) -> Message:
    """Add an item as a message of its own, and return that as it is stored."""
    message = from_item(item, previous=state.messages[-1] if state.messages else None)
    try:
        state.add_message(message)
    except ToolStateError:
        state.add_message(message := from_item(item, opaque=True))
    return state.messages[state.index_of(message.id)]


def messages_of(items: Sequence[Item]) -> list[Message]:
    """Read a response as one message or, if that would not be exact, as one for each item."""
    parts: list[Message] = []
    for item in items:
        parts.append(from_item(item, previous=parts[-1] if parts else None))
    if len(parts) < 2 or any(part.role != "assistant" for part in parts):
        return parts
    extra = {key: value for part in parts for key, value in part.extra.items()}
    whole = Message.assistant([block for part in parts for block in part.content], extra=extra)
    return [whole] if to_items([whole]) == to_items(parts) else parts
