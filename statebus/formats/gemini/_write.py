"""statebus messages as Gemini contents."""

import itertools
import mimetypes
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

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
from statebus.errors import InvalidValueError
from statebus.formats._attachments import FileLimits
from statebus.formats._contents import PDF
from statebus.formats._foreign import OPENING, as_text, is_item, pdf_of
from statebus.formats._images import ImageLimits
from statebus.formats._mending import Target, mended
from statebus.formats._pairs import IdRules, Piece, arrange
from statebus.formats._wire import GEMINI, Json, format_of, located, note_of, with_fields
from statebus.formats.gemini._read import SIGNATURE, UNSIGNED
from statebus.formats.gemini._spelling import respelled, snake
from statebus.values import load_json

_TARGET = Target(
    GEMINI,
    ImageLimits(
        20, "base64", ("image/jpeg", "image/png", "image/webp", "image/heic", "image/heif")
    ),
    re.compile(r"[a-zA-Z0-9_.:-]{1,128}"),
    FileLimits(20, (PDF, "audio/", "video/")),
)
_ID_RULES = IdRules(GEMINI, limit=65_536, repeats_across_messages=True)


def to_request(messages: Iterable[Message], *, config: object = None) -> Json:
    """Return ``contents`` and ``config``, for ``client.models.generate_content(**request)``.

    The system prompt belongs in ``config``, so give your own settings here, as a dict or a
    ``GenerateContentConfig``. A copy comes back with the prompt in it.
    """
    given = mended(messages, _TARGET)
    system = list(itertools.takewhile(lambda message: message.role == "system", given))
    with located("a message's extra"):
        request: Json = {"contents": _contents(given[len(system) :])}
        parts = [part for message in system for part in _parts(message.content, "system")]
    prompt: object = {"parts": parts} if parts else None
    if [len(part) for part in parts] == [1] and not note_of(system[0], GEMINI).get("list"):
        prompt = parts[0].get("text", prompt)
    if prompt or config is not None:
        request["config"] = _configured({} if config is None else config, prompt)
    return request


def _configured(config: Any, prompt: object) -> object:
    if not isinstance(config, Mapping) and not hasattr(config, "model_copy"):
        found = type(config).__name__
        raise InvalidValueError(f"config: expected a dict or a GenerateContentConfig, got {found}")
    fields = dict(config)
    if prompt and (fields.get("system_instruction") or fields.get("systemInstruction")):
        raise InvalidValueError(
            "config has a system instruction, and so do the messages; give it in one place"
        )
    added = {"system_instruction": prompt} if prompt else {}
    if isinstance(config, Mapping):
        return fields | added
    return type(config)(**{name: fields[name] for name in config.model_fields_set} | added)


def _contents(messages: list[Message]) -> list[Json]:
    contents: list[Json] = []
    reply: Sequence[Block] = ()
    joining: Message | None = None
    pieces = arrange(messages, _ID_RULES, gather=True)
    for are_results, run in itertools.groupby(pieces, lambda piece: piece.result is not None):
        if are_results:
            results, media = list(run), list[Json]()
            _add(contents, results[0].message, _responses(results, reply, media), joins=False)
            contents += [{"role": "user", "parts": media}] if media else []
            joining = results[-1].message
            continue
        for piece in run:
            message, reply = piece.message, piece.blocks
            parts = _parts(piece.blocks, message.role)
            if message.role == "system":
                parts = [{"text": f"<system>{p['text']}</system>"} for p in parts if "text" in p]
            # Gemini takes calls only straight after a user's content, so replies in a row are one.
            follows_reply = bool(contents) and contents[-1].get("role") == "model"
            joins = follows_reply if message.role == "assistant" else message is joining
            _add(contents, message, parts, joins=joins)
    opens = messages and note_of(messages[0], GEMINI).get("opens")
    if len(contents) > 1 and contents[0].get("role") == "model" and not opens:
        contents.insert(0, {"role": "user", "parts": [{"text": OPENING}]})
    _sign_last_turn(contents)
    return contents


def _sign_last_turn(contents: list[Json]) -> None:
    """Since the user last spoke, each reply's first call needs a signature, or its stand-in."""
    for content in reversed(contents):
        parts = content["parts"]
        if content.get("role") != "model" and not any(_has(p, "functionResponse") for p in parts):
            return
        call = next((part for part in parts if _has(part, "functionCall")), None)
        if call and not _has(call, SIGNATURE):
            call[SIGNATURE if "functionCall" in call else snake(SIGNATURE)] = UNSIGNED


def _has(part: Json, field: str) -> bool:
    return bool(part.get(field) or part.get(snake(field)))


def _add(contents: list[Json], message: Message, parts: list[Json], *, joins: bool) -> None:
    note = note_of(message, GEMINI)
    if note.get("snake"):
        parts = [respelled(part, "a part", snake) for part in parts]
    role = "model" if message.role == "assistant" else note.get("role", "user")
    if joins:
        contents[-1]["parts"] += parts
    elif parts:
        contents.append({"parts": parts} if role == "absent" else {"role": role, "parts": parts})


def _parts(blocks: Sequence[Block], role: str) -> list[Json]:
    parts = [part for block in blocks if (part := _part(block, role))]
    # Of parallel calls, only the first carries a signature.
    call = next((block for block in blocks if isinstance(block, ToolUseBlock)), None)
    if call and not note_of(call, GEMINI):
        next(part for part in parts if "functionCall" in part)[SIGNATURE] = UNSIGNED
    return parts


def _part(block: Block, role: str) -> Json | None:
    note = note_of(block, GEMINI)
    if isinstance(block, TextBlock):
        has_content = block.text or SIGNATURE in note.get("fields", ())
        return with_fields({"text": block.text}, note) if has_content else None
    if isinstance(block, ToolUseBlock):
        call: Json = {"id": block.id} if note.get("has_id") else {}
        call["name"] = block.name
        if block.input or not note.get("no_args"):
            call["args"] = thaw(block.input)
        return with_fields({"functionCall": with_fields(call, note, "inner")}, note)
    if isinstance(block, ThinkingBlock):
        if not note or role != "assistant" or not (block.thinking or block.signature):
            return None
        signature = {SIGNATURE: block.signature} if block.signature else {}
        return with_fields({"text": block.thinking, "thought": True, **signature}, note)
    if isinstance(block, ImageBlock) and role != "system" and (source := _image(block)):
        return with_fields(source, note)
    if format_of(block) == GEMINI:
        part = with_fields({}, note)
        # The transcription of audio is output only.
        return {key: value for key, value in part.items() if key != "audioTranscription"}
    if role != "user" or is_item(block):
        return None
    if pdf := pdf_of(block):
        return {"inlineData": {"mimeType": "application/pdf", "data": pdf.data}}
    return {"text": as_text(block)}


def _image(image: ImageBlock) -> Json | None:
    if image.data is not None:
        blob = {"mimeType": image.media_type, "data": image.data}
        return {"inlineData": with_fields(blob, note_of(image, GEMINI), "inner")}
    if image.url is None:
        return None
    media_type = image.media_type or mimetypes.guess_type(image.url.partition("?")[0])[0]
    file = {"mimeType": media_type or "image/jpeg", "fileUri": image.url}
    return {"fileData": with_fields(file, note_of(image, GEMINI), "inner")}


def _responses(pieces: list[Piece], reply: Sequence[Block], media: list[Json]) -> list[Json]:
    """Write the results for one reply. Unless they all have ids, they take the calls' order."""
    if not all(piece.call and note_of(piece.call, GEMINI).get("has_id") for piece in pieces):
        places = {id(block): place for place, block in enumerate(reply)}
        pieces = sorted(pieces, key=lambda piece: places.get(id(piece.call), len(reply)))
    return [_response(piece.result, piece.call, media) for piece in pieces if piece.result]


def _response(result: ToolResultBlock, call: ToolUseBlock | None, media: list[Json]) -> Json:
    """Write one result. Its images and files are added to ``media``, to be sent after the results.

    Only some models take them inside a response, so they stay there only if they were read there.
    """
    note = note_of(result, GEMINI)
    # A response has an id only if its call has one. Gemini's CLI saves ids on responses alone.
    has_id = note_of(call, GEMINI).get("has_id") if call else note.get("id")
    answer: Json = {"id": result.tool_use_id} if has_id else {}
    answer["name"] = call.name if call else note.get("name", result.tool_use_id)
    parts = [] if isinstance(result.content, str) else _parts(result.content, "user")
    text = "".join(part.get("text", "") for part in parts) if parts else result.text
    answer["response"] = {"error" if result.is_error else "output": text}
    if note.get("json"):
        # The text is no longer JSON if a window has shortened it.
        with suppress(InvalidValueError):
            if isinstance(whole := load_json(text), dict):
                answer["response"] = whole
    if others := [part for part in parts if "text" not in part]:
        if note:
            answer["parts"] = others
        else:
            media += [{"text": f"Result of the call to {answer['name']}:"}, *others]
    return with_fields({"functionResponse": with_fields(answer, note, "inner")}, note)
