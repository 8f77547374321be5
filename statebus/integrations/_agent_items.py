"""The Agents SDK's items, one to a message, so that each can be given back exactly."""

from collections.abc import Mapping, Sequence
from typing import Any

from statebus import Message, OpaqueBlock, TextBlock
from statebus.formats._pairs import arrange
from statebus.formats._wire import BAD_SHAPE, RESPONSES, Json, noted, other_fields
from statebus.formats.openai_responses._read import (
    ID_RULES,
    input_message,
    is_from_model,
    link_after,
    output_blocks,
)
from statebus.formats.openai_responses._write import Item, items_of, linked

#: The ``extra`` key of a message that must come back as it was added, even if it is unfit to send.
_EXACT = "openai_agents"


def message_of(item: Mapping[str, Any], previous: Message | None) -> Message:
    """Read an item. One that would not come back the same is kept whole."""
    try:
        message = _read(item, previous)
        if [type(block) for block in message.content] != [TextBlock] or message.content[0].extra:
            message = message.replace(extra={**message.extra, _EXACT: True})
        if items_in([message]) == [other_fields(item, ())]:
            return message
    except BAD_SHAPE:
        pass
    return kept_whole(item)


def _read(item: Mapping[str, Any], previous: Message | None) -> Message:
    if not is_from_model(item):
        return input_message(item, first=False)
    same_reply = previous is not None and previous.role == "assistant" and previous.content
    link = link_after(previous.content[-1] if previous and same_reply else None)
    # Naming its id as used marks a call as one whose id stays, even when it repeats.
    return Message.assistant(output_blocks(item, link, {item.get("call_id", "")}))


def kept_whole(item: Mapping[str, Any]) -> Message:
    """Hold an item as an opaque block, which `to_request` leaves out."""
    kind = item.get("type")
    name = kind if kind in ("function_call_output", "custom_tool_call_output") else "agents_item"
    extra = noted(RESPONSES, fields=other_fields(item, ()), whole=True, unfit=True)
    return Message.user(OpaqueBlock(name, extra=extra), extra={_EXACT: True})


def items_in(messages: Sequence[Message]) -> list[Json]:
    """Give the SDK's items as they were added, and other messages as `to_request` would."""
    items = []
    for piece in arrange(messages, ID_RULES, gather=False):
        found = items_of(piece)
        items += [Item(item.data) for item in found] if _EXACT in piece.message.extra else found
    return linked(items)
