"""Items that are read one at a time, so that each can be given back exactly."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from statebus import Block, FileBlock, Message, OpaqueBlock, TextBlock, ToolResultBlock
from statebus._media import left_out
from statebus.formats._erased import after_erasure
from statebus.formats._mending import mended
from statebus.formats._pairs import arrange
from statebus.formats._wire import (
    BAD_SHAPE,
    RESPONSES,
    Json,
    as_object,
    checked_messages,
    located,
    noted,
    other_fields,
)
from statebus.formats.openai_responses._links import Item, linked
from statebus.formats.openai_responses._read import (
    ID_RULES,
    input_message,
    is_from_model,
    link_after,
    output_blocks,
)
from statebus.formats.openai_responses._write import TARGET, items_of

#: The ``extra`` key of a message that must come back as it was added, even if it is unfit to send.
_EXACT = "openai_agents"


def from_item(item: object, *, previous: Message | None = None, opaque: bool = False) -> Message:
    """Read one item, as a dict or the SDK's object, so that `to_items` gives it back exactly.

    ``previous`` is the message before it. An item that would not come back the same is kept in an
    opaque block, which `to_request` leaves out. With ``opaque``, any item is kept that way. Use it
    for one that a session would refuse, such as an output that answers no call.
    """
    item = as_object(item, "each item")
    if opaque:
        return _kept_whole(item)
    try:
        message = _read(item, previous)
        if [type(block) for block in message.content] != [TextBlock] or message.content[0].extra:
            message = message.replace(extra={**message.extra, _EXACT: True})
        if to_items([message]) == [other_fields(item, ())]:
            return message
    except BAD_SHAPE:
        pass
    return _kept_whole(item)


def _read(item: Mapping[str, Any], previous: Message | None) -> Message:
    if not is_from_model(item):
        return input_message(item, first=False)
    same_reply = previous is not None and previous.role == "assistant" and previous.content
    link = link_after(previous.content[-1] if previous and same_reply else None)
    # Naming its id as used marks a call as one whose id stays, even when it repeats.
    return Message.assistant(output_blocks(item, link, {item.get("call_id", "")}))


def _kept_whole(item: Mapping[str, Any]) -> Message:
    kind = item.get("type")
    name = kind if kind in ("function_call_output", "custom_tool_call_output") else "agents_item"
    with located("the item"):
        extra = noted(RESPONSES, fields=other_fields(item, ()), whole=True, unfit=True)
    return Message.user(OpaqueBlock(name, extra=extra), extra={_EXACT: True})


def with_marks(messages: Iterable[Message], *, max_bytes: float | None = None) -> list[Message]:
    """Prepare a transcript for `to_items`, with one message for each that is given.

    A mark is a short text that says what is missing. Each erased message becomes one. With
    ``max_bytes``, the newest attachments that fit in it are kept, and the others become marks.
    """
    marked = _with_erasures_marked(checked_messages(messages))
    return marked if max_bytes is None else _with_files_within(marked, max_bytes)


def _with_erasures_marked(given: list[Message]) -> list[Message]:
    """The model's items are bound to each other, so after an erasure they are mended too."""
    if (marked := after_erasure(given)) is given:
        return given
    return [
        message.replace(extra=other_fields(message.extra, [_EXACT]))
        if message.role == "assistant"
        else message
        for message in marked
    ]


def _with_files_within(messages: Sequence[Message], room: float) -> list[Message]:
    """Keep the newest attachments that fit in ``room`` bytes, and put marks for the others."""

    def fitted(block: Block) -> Block:
        nonlocal room
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            return block.replace(content=each(block.content))
        if isinstance(block, FileBlock):
            if block.size > room:
                return TextBlock(left_out(block.name))
            room -= block.size
        return block

    def each(blocks: Sequence[Block]) -> list[Block]:
        return [fitted(block) for block in reversed(blocks)][::-1]

    newest_first = (
        m.replace(content=each(m.content)) if m.attachments else m for m in messages[::-1]
    )
    return list(newest_first)[::-1]


def to_items(messages: Iterable[Message]) -> list[Json]:
    """Return the items of these messages. Those that `from_item` read come back exactly.

    Other messages are written as by `to_request`. Attachments must be loaded; to limit their size,
    pass the messages through `with_marks` before loading them.
    """
    messages = with_marks(messages)
    items = []
    pairs = zip(messages, mended(messages, TARGET), strict=True)
    chosen = [given if _is_exact(given) else fit for given, fit in pairs]
    for piece in arrange(chosen, ID_RULES, gather=False):
        found = items_of(piece)
        items += [Item(item.data) for item in found] if _EXACT in piece.message.extra else found
    return linked(items)


def _is_exact(message: Message) -> bool:
    """`from_item` makes no attachments, so a message that has one was edited since."""
    return _EXACT in message.extra and not message.attachments
