"""An attached file as a block that one provider takes, or as a note that says why it has none."""

import binascii
from typing import NamedTuple

from statebus import Block, FileBlock, ImageBlock, OpaqueBlock, TextBlock
from statebus._media import OWN, called, essence, kind_of, left_out, short_name
from statebus.errors import InvalidValueError
from statebus.formats._contents import PDF, fault_in, text_in, type_of
from statebus.formats._images import ImageLimits, fitted
from statebus.formats._wire import ANTHROPIC, CHAT, GEMINI, Json, note_of, noted


class FileLimits(NamedTuple):
    """What a provider takes: a file's size as base64, and the prefixes of its media types."""

    megabytes: int = 30
    types: tuple[str, ...] = (PDF,)


def is_image(file: FileBlock) -> bool:
    return (type_of(file.data or b"", file.media_type) or "").startswith("image/")


def attached(
    file: FileBlock, format: str, role: str, limits: FileLimits, images: ImageLimits
) -> Block:
    """The bytes decide what a file is, since its media type is often a guess from its name."""
    data, label = file.data, file.media_type
    if data is None:
        raise InvalidValueError(
            f"the {called(file.name or file.id)} has not been loaded; pass the messages through "
            "`await session.load_attachments(messages)`, or the turn's load_attachments, first"
        )
    media_type, keep = type_of(data, label), note_of(file, OWN).get("keep")
    may_fit = len(data) <= limits.megabytes << 20 or isinstance(keep, int)
    may_be_text = kind_of(label) == "text" and media_type != PDF
    text = text_in(data, label) if may_be_text and may_fit else None
    is_picture = media_type is not None and media_type.startswith("image/")
    text = text and _excerpt(text, keep)
    if not data or (text is not None and not text.strip()):
        problem = "it is empty"
    elif (len(text) if text else len(data) * 4 // 3) > limits.megabytes << 20:
        problem = f"it is over this model's limit of {limits.megabytes} MB"
    elif text is not None:
        return _text(file, text, format, role)
    elif media_type is None and kind_of(label) in ("text", "binary"):
        problem = f"this model cannot read it as {essence(label):.80}"
    elif media_type is None:
        problem = f"it is not readable as {essence(label):.80}"
    elif not (is_picture or media_type.startswith(limits.types)):
        problem = f"this model cannot read {media_type}"
    elif role != "user" and not (is_picture and role == "assistant" and format == GEMINI):
        problem = f"this model takes no such file in the {role} role"
    elif fault := fault_in(data, media_type):
        problem = fault
    elif is_picture:
        image = ImageBlock(data=_base64(data), media_type=media_type, extra=_fields(file))
        return fitted(image, images, called(file.name))
    else:
        return _inline(file, media_type, _base64(data), format)
    return _plain(file, left_out(file.name, problem))


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def _fields(file: FileBlock) -> Json:
    return {key: value for key, value in file.extra.items() if key != OWN}


def _plain(file: FileBlock, text: str) -> TextBlock:
    return TextBlock(text, extra={k: v for k, v in file.extra.items() if k == "cache_control"})


def _excerpt(text: str, keep: object) -> str:
    """Cut out the middle of a text, if a window has said to ``keep`` only that many bytes."""
    if not isinstance(keep, int) or len(raw := text.encode(errors="replace")) <= keep:
        return text
    head, tail = raw[: keep * 2 // 3], raw[len(raw) - keep // 3 :]
    mark = f"[... {len(raw) - len(head) - len(tail):,} bytes left out ...]"
    return head.decode(errors="ignore") + mark + tail.decode(errors="ignore")


def _text(file: FileBlock, text: str, format: str, role: str) -> Block:
    if format == ANTHROPIC and role == "user":
        return _document(file, {"type": "text", "media_type": "text/plain", "data": text})
    return _plain(file, f"[{called(file.name)}]\n{text}\n[end of file]")


def _document(file: FileBlock, source: Json) -> Block:
    title = {"title": short_name(file.name)} if file.name else {}
    return OpaqueBlock("document", extra=title | _fields(file) | {"source": source})


def _inline(file: FileBlock, media_type: str, data: str, format: str) -> Block:
    if format == ANTHROPIC:
        return _document(file, {"type": "base64", "media_type": media_type, "data": data})
    if format == GEMINI:
        blob = {"inlineData": {"mimeType": media_type, "data": data}}
        return OpaqueBlock("inline_data", extra=noted(GEMINI, fields=blob))
    part: Json
    if media_type == PDF:
        # OpenAI goes by the ending of the name as well as by the media type.
        name = short_name(file.name or "document")
        name = (name[:-4] if name.lower().endswith(".pdf") else name) + ".pdf"
        pdf = {"filename": name, "file_data": f"data:{PDF};base64,{data}"}
        part = {"type": "file", "file": pdf} if format == CHAT else {"type": "input_file", **pdf}
    else:
        audio = {"data": data, "format": media_type.removeprefix("audio/")}
        part = {"type": "input_audio", "input_audio": audio}
    return OpaqueBlock(part["type"], extra=noted(format, fields=part))
