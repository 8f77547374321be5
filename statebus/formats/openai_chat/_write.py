"""statebus messages as Chat Completions messages."""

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
from statebus.formats._attachments import FileLimits
from statebus.formats._contents import PDF
from statebus.formats._foreign import as_text, is_item, pdf_of, url_of
from statebus.formats._images import ImageLimits
from statebus.formats._mending import Target, mended
from statebus.formats._openai import arguments_of, free_text, result_text, write_role
from statebus.formats._pairs import Piece, arrange
from statebus.formats._wire import (
    CHAT,
    Json,
    format_of,
    located,
    note_of,
    put_content,
    with_fields,
)
from statebus.formats.openai_chat._read import ID_RULES

_TARGET = Target(CHAT, ImageLimits(20, "file"))
_WITH_AUDIO = _TARGET._replace(files=FileLimits(types=(PDF, "audio/wav", "audio/mp3")))
_MOVED = "The result is in the next user message."
_BRIDGE = {"role": "assistant", "content": "I have the results."}
#: The fields of a message that OpenAI's own API knows.
STANDARD_FIELDS = (
    *("role", "content", "name", "refusal", "audio"),
    *("tool_calls", "tool_call_id", "function_call"),
)


def to_request(
    messages: Iterable[Message],
    *,
    nine_character_ids: bool = False,
    user_after_tool: bool = True,
    server_fields: bool = True,
    audio: bool = True,
) -> Json:
    """Return ``{"messages": [...]}``, for ``client.chat.completions.create(**request)``.

    The options are for stricter servers, such as some of Mistral's. ``nine_character_ids`` makes
    each call's id nine letters and digits. With ``user_after_tool=False``, a short assistant
    message stands between a tool's message and the next user or system message. With
    ``server_fields=False``, the fields that only some servers know are left out, such as
    ``reasoning_content``. With ``audio=False``, for a model that takes none, attached audio becomes
    a note.
    """
    given = mended(messages, _WITH_AUDIO if audio else _TARGET)
    rules = ID_RULES
    if nine_character_ids:
        rules = rules._replace(nine_characters=True, repeats_across_messages=False)
    written: list[Json] = []
    with located("a message's extra"):
        pieces = arrange(given, rules, gather=True)
        for are_results, run in itertools.groupby(pieces, lambda piece: piece.result is not None):
            written += (_results if are_results else _messages)(run)
        if not server_fields:
            written = [_standard(message) for message in written]
    return {"messages": written if user_after_tool else _bridged(written)}


def _standard(message: Json) -> Json:
    data = {key: value for key, value in message.items() if key in STANDARD_FIELDS}
    if data.get("tool_calls"):
        known = ("id", "type", "function", "custom")
        data["tool_calls"] = [{k: c[k] for k in known if k in c} for c in data["tool_calls"]]
    if data["role"] == "assistant" and isinstance(data.get("content"), list):
        data["content"] = [p for p in data["content"] if p["type"] in ("text", "refusal")] or ""
    return data


def _bridged(messages: list[Json]) -> list[Json]:
    bridged: list[Json] = []
    for message in messages:
        after_tool = bridged and bridged[-1]["role"] == "tool"
        if after_tool and message["role"] not in ("tool", "assistant"):
            bridged.append(dict(_BRIDGE))
        bridged.append(message)
    return bridged


def _messages(pieces: Iterable[Piece]) -> list[Json]:
    return [message for piece in pieces if (message := _message(piece))]


def _message(piece: Piece) -> Json | None:
    message = piece.message
    note = note_of(message, CHAT)
    data: Json = {"role": write_role(message, note)}
    beside: Json = {}
    parts = []
    for block in piece.blocks:
        field = note_of(block, CHAT).get("field")
        if isinstance(block, ToolUseBlock):
            _add_call(beside, block)
        elif field and isinstance(block, TextBlock | ThinkingBlock):
            beside[field] = block.text if isinstance(block, TextBlock) else block.thinking
        elif part := _part(block, media=message.role == "user"):
            parts.append(part)
    says_something = parts or beside.keys() & {"tool_calls", "function_call", "refusal"}
    if not says_something and not note.get("empty"):
        return None
    if parts:
        data["content"] = _content(parts, message.role, note.get("form"))
    else:
        put_content(data, "content", [] if note.get("form") == "list" else None, note.get("form"))
    data = with_fields(data | beside, note)
    # Annotations, and all of an audio reply but its id, are output only.
    if data.get("annotations"):
        del data["annotations"]
    if isinstance(audio := data.get("audio"), dict):
        del data["audio"]
        data |= {"audio": {"id": audio["id"]}} if "id" in audio else {}
    return data


def _content(parts: list[Json], role: str, form: object) -> str | list[Json]:
    plain = all(part.keys() == {"type", "text"} for part in parts)
    if plain and form != "list" and (len(parts) == 1 or role == "assistant"):
        return "".join(part["text"] for part in parts)
    return parts


def _part(block: Block, *, media: bool) -> Json | None:
    """Return a content part. Without ``media`` the message takes only text."""
    note = note_of(block, CHAT)
    if isinstance(block, TextBlock):
        kind = "refusal" if note.get("refusal") else "text"
        return with_fields({"type": kind, kind: block.text}, note)
    if isinstance(block, ThinkingBlock) and note.get("in_content"):
        texts = [{"type": "text", "text": block.thinking}, *thaw(note.get("others", []))]
        return with_fields({"type": "thinking", "thinking": texts}, note)
    if isinstance(block, OpaqueBlock) and format_of(block) == CHAT:
        return with_fields({}, note)
    if not media or isinstance(block, ThinkingBlock) or is_item(block):
        return None
    if isinstance(block, ImageBlock) and (url := url_of(block)) is not None:
        image = url if note.get("bare") else with_fields({"url": url}, note, "inner")
        return with_fields({"type": "image_url", "image_url": image}, note)
    if pdf := pdf_of(block):
        return {"type": "file", "file": {"filename": pdf.name, "file_data": pdf.url}}
    return {"type": "text", "text": as_text(block)}


def _add_call(message: Json, call: ToolUseBlock) -> None:
    note = note_of(call, CHAT)
    if note.get("custom"):
        kind, inner = "custom", {"name": call.name, "input": free_text(call)}
    else:
        arguments = arguments_of(call, empty=bool(note.get("empty")))
        kind, inner = "function", {"name": call.name, "arguments": arguments}
    inner = with_fields(inner, note, "inner")
    if note.get("legacy"):
        message["function_call"] = inner
    else:
        data = {"id": call.id} if note.get("untyped") else {"id": call.id, "type": kind}
        message.setdefault("tool_calls", []).append(with_fields(data | {kind: inner}, note))


def _results(pieces: Iterable[Piece]) -> list[Json]:
    """Write a run of results. A tool message takes only text, so their media follow them all."""
    media: list[Json] = []
    written = [_result(piece.result, piece.call, media) for piece in pieces if piece.result]
    return [*written, {"role": "user", "content": media}] if media else written


def _result(result: ToolResultBlock, call: ToolUseBlock | None, media: list[Json]) -> Json:
    note = note_of(result, CHAT)
    data: Json = {"role": "tool", "tool_call_id": result.tool_use_id}
    if note_of(call or result, CHAT).get("legacy"):
        data = {"role": "function", "name": call.name} if call else {"role": "function"}
    content: str | list[Json]
    if isinstance(result.content, str):
        content = result_text(result)
    elif note.get("form") == "list":
        content = _parts(result.content)
    else:
        parts = _parts(result.content)
        moved = [part for part in parts if part["type"] != "text"]
        content = [part for part in parts if part["type"] == "text"]
        content = content or (_MOVED if moved else result_text(result))
        if moved:
            media += [{"type": "text", "text": f"Result of call {result.tool_use_id}:"}, *moved]
    return with_fields(put_content(data, "content", content, note.get("form")), note)


def _parts(blocks: Sequence[Block]) -> list[Json]:
    return [part for block in blocks if (part := _part(block, media=True))]
