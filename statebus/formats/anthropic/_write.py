"""statebus messages as Anthropic messages."""

import itertools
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
from statebus.formats._foreign import OPENING, as_text, is_item, pdf_of
from statebus.formats._images import ImageLimits
from statebus.formats._mending import Target, mended
from statebus.formats._pairs import IdRules, Piece, arrange
from statebus.formats._wire import (
    ANTHROPIC,
    FORMATS,
    Json,
    Note,
    format_of,
    located,
    note_of,
    put_content,
    with_fields,
)
from statebus.formats.anthropic._endings import sendable
from statebus.formats.anthropic._system import Entry, placed, settings_of

_ID_RULES = IdRules(ANTHROPIC, limit=256, safe_characters=True)
_TARGET = Target(ANTHROPIC, ImageLimits(5, "base64", side=8000, side_among_many=2000))


def to_request(messages: Iterable[Message]) -> Json:
    """Return ``messages``, and ``system`` if any, for ``client.messages.create(**request)``."""
    given = mended(messages, _TARGET)
    with located("a message's extra"):
        system = list(itertools.takewhile(_is_prompt, given))
        pieces = arrange(given[len(system) :], _ID_RULES, gather=True)
        entries = placed(_entries(_from_compaction(pieces)))
        _trim_prefill(entries)
        request: Json = {"messages": [_message(entry) for entry in entries]}
        if _needs_opening(entries):
            request["messages"].insert(0, {"role": "user", "content": OPENING})
        blocks = [block for message in system for block in _blocks(message.content, "system")]
        if blocks := [block for block in blocks if block["type"] == "text"]:
            request["system"] = _content(blocks, note_of(system[0], ANTHROPIC))
    return request


def _is_prompt(message: Message) -> bool:
    has_only_text = all(type(block) is not OpaqueBlock for block in message.content)
    is_inline = note_of(message, ANTHROPIC).get("inline")
    return message.role == "system" and not (
        is_inline and (settings_of(message) or not has_only_text)
    )


def _from_compaction(pieces: list[Piece]) -> list[Piece]:
    """A signed compaction block must come first. It stands for everything before it."""
    for index in reversed(range(len(pieces))):
        piece = pieces[index]
        for number, block in enumerate(piece.blocks):
            if block.type == "compaction" and block.extra.get("signature"):
                return [piece._replace(blocks=piece.blocks[number:]), *pieces[index + 1 :]]
    return pieces


def _entries(pieces: list[Piece]) -> list[Entry]:
    """Join the results for one assistant message, and leave out messages with nothing to send."""
    entries: list[Entry] = []
    sent_calls: set[str] = set()
    previous: Piece | None = None
    for piece in pieces:
        message = piece.message
        if piece.call and piece.call.id not in sent_calls:
            continue  # A result goes with its call.
        if piece.result:
            blocks = [_result(piece.result)]
        else:
            blocks = _blocks(sendable(message, piece.blocks), message.role)
        for block in blocks:
            if block["type"] == "tool_use":
                sent_calls.add(block["id"])
        closes = piece is pieces[-1] and note_of(message, ANTHROPIC).get("closes")
        if previous and previous.result and (piece.result or previous.message is message):
            entries[-1].blocks.extend(blocks)
        elif blocks or closes or settings_of(message):
            entries.append(Entry(message, blocks))
        previous = piece
    _forget_lost_callers(entries)
    return entries


def _trim_prefill(entries: list[Entry]) -> None:
    """The text of a final assistant message cannot end in whitespace."""
    last = next((entry for entry in reversed(entries) if entry.role != "system"), None)
    if last and last.role == "assistant" and "closes" not in note_of(last.message, ANTHROPIC):
        for block in last.blocks[-1:]:
            if block["type"] == "text":
                block["text"] = block["text"].rstrip()


def _forget_lost_callers(entries: list[Entry]) -> None:
    """A call that code made names the call that ran the code, which must be in the request."""
    server_calls: list[object] = [None]
    for entry in entries:
        for block in entry.blocks:
            if block["type"] == "server_tool_use":
                server_calls.append(block.get("id"))
            caller = block.get("caller")
            if isinstance(caller, dict) and caller.get("tool_id") not in server_calls:
                del block["caller"]


def _needs_opening(entries: list[Entry]) -> bool:
    first = next((entry for entry in entries if entry.role != "system"), None)
    if len(entries) < 2 or first is None or first.role != "assistant":
        return False
    message, blocks = first
    is_summary = blocks and blocks[0]["type"] == "compaction" and blocks[0].get("content")
    return not (is_summary or note_of(message, ANTHROPIC).get("opens"))


def _message(entry: Entry) -> Json:
    message, blocks = entry
    note = note_of(message, ANTHROPIC)
    data = put_content({"role": message.role}, "content", _content(blocks, note), note.get("form"))
    return with_fields(data, note)


def _content(blocks: list[Json], note: Note) -> str | list[Json]:
    """Return a string for no block or for one of plain text, unless a list was read."""
    if len(blocks) > 1 or note.get("list"):
        return blocks
    if not blocks:
        return ""
    return blocks[0]["text"] if blocks[0]["type"] == "text" and len(blocks[0]) == 2 else blocks


def _blocks(blocks: Sequence[Block], role: str) -> list[Json]:
    return [data for block in blocks if (data := _block(block, role))]


def _block(block: Block, role: str) -> Json | None:
    if isinstance(block, TextBlock):
        return _text(block) if block.text.strip() else None
    if isinstance(block, ToolUseBlock):
        return _written(block, id=block.id, name=block.name, input=thaw(block.input))
    ours = format_of(block) == ANTHROPIC
    if isinstance(block, ThinkingBlock):
        if not (ours and block.signature and role == "assistant"):
            return None
        return _written(block, thinking=block.thinking, signature=block.signature)
    if ours and not isinstance(block, ImageBlock):
        return _written(block)
    if role != "user" or is_item(block):
        return None
    if isinstance(block, ImageBlock) and (source := _image_source(block)):
        return _written(block, source=with_fields(source, note_of(block, ANTHROPIC), "source"))
    if pdf := pdf_of(block):
        source = {"type": "base64", "media_type": "application/pdf", "data": pdf.data}
        return {"type": "document", "source": source}
    return {"type": "text", "text": as_text(block)}


def _written(block: Block, **known: object) -> Json:
    data = {"type": block.type, **known}
    for key, value in block.extra.items():
        if key not in FORMATS and key not in data:
            data[key] = thaw(value)
    return data


def _image_source(image: ImageBlock) -> Json | None:
    if image.data is not None:
        return {"type": "base64", "media_type": image.media_type, "data": image.data}
    if image.url is not None:
        return {"type": "url", "url": image.url}
    source: Json | None = thaw(image.extra.get("source"))
    return source


def _text(block: TextBlock) -> Json:
    """Leave out the fields that only a response has."""
    data = _written(block, text=block.text)
    data.pop("parsed_output", None)
    for citation in data["citations"] if isinstance(data.get("citations"), list) else ():
        if isinstance(citation, dict):
            citation.pop("file_id", None)
    return data


def _result(result: ToolResultBlock) -> Json:
    note = note_of(result, ANTHROPIC)
    given = result.content
    content = given if isinstance(given, str) else _blocks(given, "user")
    if not content and "form" not in note:
        content = "Error" if result.is_error else ""
    data = _written(result, tool_use_id=result.tool_use_id)
    put_content(data, "content", content, note.get("form"))
    if result.is_error and data.get("status") != "failed":
        # The API refuses the two together.
        data.pop("status", None)
        data["is_error"] = True
    return with_fields(data, note)
