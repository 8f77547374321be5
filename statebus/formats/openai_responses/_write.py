"""statebus messages as Responses items."""

from collections.abc import Iterable, Sequence

from statebus import (
    Block,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    thaw,
)
from statebus.formats._foreign import as_text, is_item, pdf_of, url_of
from statebus.formats._images import ImageLimits
from statebus.formats._mending import Target, mended
from statebus.formats._openai import arguments_of, free_text, result_text, write_role
from statebus.formats._pairs import Piece, arrange
from statebus.formats._wire import (
    NO_NOTE,
    RESPONSES,
    Json,
    Note,
    format_of,
    located,
    note_of,
    with_fields,
)
from statebus.formats.openai_responses._links import Item, as_input, linked
from statebus.formats.openai_responses._read import ID_RULES, PARAGRAPH, TIED_TO_TEXT, checksum

TARGET = Target(RESPONSES, ImageLimits(20, "url"))


def to_request(messages: Iterable[Message]) -> Json:
    """Return ``input``, and ``instructions`` if any, for ``client.responses.create(**request)``."""
    given = mended(messages, TARGET)
    request: Json = {}
    if given and given[0].role == "system" and _is_only_text(given[0], {}):
        request["instructions"] = given.pop(0).text
    if len(given) == 1 and given[0].role == "user" and _is_only_text(given[0], {"bare": True}):
        return request | {"input": given[0].text}
    with located("a message's extra"):
        pieces = arrange(given, ID_RULES, gather=False)
        items = linked([item for piece in pieces for item in items_of(piece)])
        return request | {"input": as_input(items)}


def _is_only_text(message: Message, note: Note) -> bool:
    kinds = [type(block) for block in message.content]
    return kinds == [TextBlock] and note_of(message, RESPONSES) == note


def items_of(piece: Piece) -> list[Item]:
    """Write a piece of a message, with no regard to what comes before or after it."""
    message = piece.message
    if piece.result:
        return [Item(_output(piece.result, piece.call))]
    if message.role == "assistant":
        return _reply(piece.blocks)
    note = note_of(message, RESPONSES)
    items = [_whole(block) for block in piece.blocks if is_item(block)]
    parts = _input_parts([block for block in piece.blocks if not is_item(block)])
    if parts:
        plain = len(parts) == 1 and parts[0].keys() == {"type", "text"} and not note.get("list")
        data = {"role": write_role(message, note), "content": parts[0]["text"] if plain else parts}
        items.append(Item(with_fields(data, note, "item")))
    return items


def _whole(block: Block) -> Item:
    note = note_of(block, RESPONSES)
    return Item(with_fields({}, note), note)


def _output(result: ToolResultBlock, call: ToolUseBlock | None) -> Json:
    custom = note_of(call or result, RESPONSES).get("custom")
    given = result.content
    output = not isinstance(given, str) and _input_parts(given)
    data = {
        "type": "custom_tool_call_output" if custom else "function_call_output",
        "call_id": result.tool_use_id,
        "output": output or result_text(result),
    }
    caller = note_of(call, RESPONSES).get("item", {}).get("caller") if call else None
    data = with_fields(data, note_of(result, RESPONSES), "item")
    if note_of(result, RESPONSES).get("custom") and not custom:
        data.pop("id", None)  # Its call was erased, and the id is that of another type of item.
    if isinstance(caller, dict) and caller.get("type") == "program":
        # The output must say which program waits for it.
        data.setdefault("caller", thaw(caller))
    return data


def _input_parts(blocks: Sequence[Block]) -> list[Json]:
    return [_input_part(block) for block in blocks if not isinstance(block, ThinkingBlock)]


def _input_part(block: Block) -> Json:
    note = note_of(block, RESPONSES)
    if isinstance(block, TextBlock):
        # A block of a reply may have been moved here, and its fields do not fit.
        return _text(block, NO_NOTE if "part" in note else note, "input_text")
    if isinstance(block, ImageBlock) and ((url := url_of(block)) is not None or note):
        source = {} if url is None else {"image_url": url}
        data = with_fields({"type": "input_image", **source}, note)
        return data if note.get("no_detail") else {**data, "detail": data.get("detail", "auto")}
    if format_of(block) == RESPONSES:
        return with_fields({}, note)
    if pdf := pdf_of(block):
        return {"type": "input_file", "filename": pdf.name, "file_data": pdf.url}
    return {"type": "input_text", "text": as_text(block)}


def _text(block: TextBlock, note: Note, usual: str) -> Json:
    kind = note.get("type", usual)
    data = with_fields({"type": kind, "refusal" if kind == "refusal" else "text": block.text}, note)
    if "check" in note and note["check"] != checksum(block.text):
        data |= {key: [] for key in TIED_TO_TEXT if key in data}
    return data


def _reply(blocks: Sequence[Block]) -> list[Item]:
    items: list[Item] = []
    for block in blocks:
        note = note_of(block, RESPONSES)
        if isinstance(block, ToolUseBlock):
            items.append(Item(_call(block, note), note))
        elif isinstance(block, ThinkingBlock):
            if data := _reasoning(block, note):
                items.append(Item(data, note))
        elif is_item(block):
            items.append(_whole(block))
        elif isinstance(block, TextBlock) or (isinstance(block, OpaqueBlock) and "part" in note):
            _add_content(items, block, note)
    return items


def _add_content(items: list[Item], block: Block, note: Note) -> None:
    """Add a block to the message item that it came in, or start that item."""
    last = items[-1].note if items and "role" in items[-1].data else None
    content: str | list[Json]
    if isinstance(block, TextBlock) and "part" not in note:
        content = block.text
        joins = last == note == NO_NOTE
    else:
        if isinstance(block, TextBlock):
            content = [_text(block, note, "output_text")]
        else:
            content = [with_fields({}, note)]
        same_item = last is not None and "part" in last and last.get("item") == note.get("item")
        joins = same_item and note["part"] > 1
    if joins:
        items[-1].data["content"] += content
    else:
        data = {"role": "assistant", "content": content}
        items.append(Item(with_fields(data, note, "item"), note))


def _call(call: ToolUseBlock, note: Note) -> Json:
    data = {"type": "function_call", "call_id": call.id, "name": call.name}
    if note.get("custom"):
        data |= {"type": "custom_tool_call", "input": free_text(call)}
    else:
        data["arguments"] = arguments_of(call, empty=bool(note.get("empty")))
    return with_fields(data, note, "item")


def _reasoning(block: ThinkingBlock, note: Note) -> Json | None:
    """Rebuild a reasoning item. One that is foreign, unfinished or edited gives nothing."""
    if not block.signature or "signed_by" not in note:
        return None
    if note.get("check") != checksum(block.thinking):
        return None
    data = with_fields({"type": "reasoning", note["signed_by"]: block.signature}, note, "item")
    start = 0
    for part in [*(data.get("summary") or ()), *(data.get("content") or ())]:
        end = start + part["text"]
        part["text"] = block.thinking[start:end]
        start = end + len(PARAGRAPH)
    return data
