"""statebus messages as Anthropic messages."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from statebus import (
    Block,
    ImageBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    thaw,
)
from statebus.formats._foreign import as_text, is_item, pdf_of, split_data_url
from statebus.formats._pairs import IdRules, Piece, arrange
from statebus.formats._wire import (
    ANTHROPIC,
    FORMATS,
    Json,
    checked_messages,
    format_of,
    located,
    note_of,
    put_content,
    with_fields,
)

_ID_RULES = IdRules(ANTHROPIC, limit=256, safe_characters=True)
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_THINKING = ("thinking", "redacted_thinking")
_OPENING = {"role": "user", "content": "[start of the conversation]"}


class _Turn(NamedTuple):
    message: Message
    blocks: list[Json]


def to_request(messages: Iterable[Message]) -> Json:
    """Return ``messages``, and ``system`` if any, for ``client.messages.create(**request)``."""
    given = checked_messages(messages)
    system = list(itertools.takewhile(lambda message: message.role == "system", given))
    with located("a message's extra"):
        turns = _turns(arrange(given[len(system) :], _ID_RULES, gather=True))
        request: Json = {"messages": [_message(turns, index) for index in range(len(turns))]}
        if _needs_opening(turns):
            request["messages"].insert(0, dict(_OPENING))
        blocks = [block for message in system for block in _blocks(message.content, "system")]
        if blocks:
            request["system"] = _content(blocks, system[0])
    return request


def _turns(pieces: list[Piece]) -> list[_Turn]:
    """Join the results for one assistant message, and leave out messages with nothing to send."""
    turns: list[_Turn] = []
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        message = piece.message
        blocks = [_result(piece.result)] if piece.result else _blocks(piece.blocks, message.role)
        if message.interrupted or message.stop_reason == "max_tokens":
            blocks = _finished(blocks)
        if previous and previous.result and (piece.result or previous.message is message):
            turns[-1].blocks.extend(blocks)
        elif blocks or (piece is pieces[-1] and note_of(message, ANTHROPIC).get("closes")):
            turns.append(_Turn(message, blocks))
    if turns and turns[-1].message.role == "assistant":
        message, blocks = turns[-1]
        if blocks and blocks[-1]["type"] == "text" and "closes" not in note_of(message, ANTHROPIC):
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()
    return turns


def _finished(blocks: list[Json]) -> list[Json]:
    """Leave out what a reply that was cut short began: server calls, and thinking at its end."""
    answered = [block.get("tool_use_id") for block in blocks]
    kept = [b for b in blocks if not b["type"].endswith("_tool_use") or b.get("id") in answered]
    while kept and kept[-1]["type"] in _THINKING:
        kept.pop()
    return kept


def _needs_opening(turns: list[_Turn]) -> bool:
    if len(turns) < 2 or turns[0].message.role != "assistant":
        return False
    return not note_of(turns[0].message, ANTHROPIC).get("opens")


def _message(turns: list[_Turn], index: int) -> Json:
    message, blocks = turns[index]
    role = message.role
    if role == "system" and not _may_stay_system(turns, index):
        # Moving it into the system prompt would change the prefix that caches and thinking need.
        role = "user"
        for block in blocks:
            if block["type"] == "text":
                block["text"] = f"<system>{block['text']}</system>"
    data = {"role": role, "content": _content(blocks, message)}
    return with_fields(data, note_of(message, ANTHROPIC))


def _may_stay_system(turns: list[_Turn], index: int) -> bool:
    if not index or not note_of(turns[index].message, ANTHROPIC).get("inline"):
        return False
    before, after = turns[index - 1], turns[index + 1 : index + 2]
    follows = before.message.role == "user" or before.blocks[-1]["type"].endswith("_tool_result")
    return follows and all(turn.message.role == "assistant" for turn in after)


def _content(blocks: list[Json], message: Message) -> str | list[Json]:
    plain = len(blocks) < 2 and all(b["type"] == "text" and len(b) == 2 for b in blocks)
    if plain and not note_of(message, ANTHROPIC).get("list"):
        return "".join(block["text"] for block in blocks)
    return blocks


def _blocks(blocks: Sequence[Block], role: str) -> list[Json]:
    return [data for block in blocks if (data := _block(block, role))]


def _block(block: Block, role: str) -> Json | None:
    if isinstance(block, TextBlock):
        return _written(block, text=block.text) if block.text.strip() else None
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
    extra = block.extra.items()
    return data | {k: thaw(v) for k, v in extra if k not in FORMATS and k not in data}


def _image_source(image: ImageBlock) -> Json | None:
    media_type, data = image.media_type, image.data
    if data is None:
        if image.url is None:
            source: Json | None = thaw(image.extra.get("source"))
            return source
        if not image.url.startswith("data:"):
            return {"type": "url", "url": image.url}
        media_type, data = split_data_url(image.url) or (None, None)
    media_type = str(media_type).lower().replace("/jpg", "/jpeg")
    if media_type not in _IMAGE_TYPES:
        return None
    return {"type": "base64", "media_type": media_type, "data": data}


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
