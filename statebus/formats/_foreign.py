"""Images, documents and unknown blocks on their way from one provider to another."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from statebus import Block, ImageBlock
from statebus.formats._contents import PDF, text_in
from statebus.formats._wire import ANTHROPIC, RESPONSES, format_of, note_of

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,")
_FROM_URL_SAFE = str.maketrans("-_", "+/", "\r\n")
#: Comes first for a provider that wants the user to open a conversation.
OPENING = "[start of the conversation]"


class InlineFile(NamedTuple):
    name: str
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


def split_data_url(url: str) -> tuple[str, str] | None:
    """Return the media type and the base64 text of a ``data:`` URL."""
    found = _DATA_URL.match(url)
    return (found[1], url[found.end() :]) if found else None


def standard_base64(data: str) -> str:
    """Return base64 text on one line and in the usual alphabet, which every provider takes."""
    return data.translate(_FROM_URL_SAFE) if any(mark in data for mark in "-_\r\n") else data


def image_at(url: str, extra: Mapping[str, Any]) -> ImageBlock:
    if inline := split_data_url(url):
        return ImageBlock(media_type=inline[0], data=inline[1], extra=extra)
    return ImageBlock(url, extra=extra)


def url_of(image: ImageBlock) -> str | None:
    return image.url if image.data is None else f"data:{image.media_type};base64,{image.data}"


def is_item(block: Block) -> bool:
    """Tell whether a block is a whole Responses item, which is no part of anyone's message."""
    return bool(note_of(block, RESPONSES).get("whole"))


def pdf_of(block: Block) -> InlineFile | None:
    """Return the inline PDF that a block of any provider holds."""
    file = _inline_file(block)
    return (
        file._replace(name=file.name or "document.pdf") if file and file.media_type == PDF else None
    )


def _inline_file(block: Block) -> InlineFile | None:
    fields = _fields(block)
    if block.type == "document":
        source = _child(fields, "source")
        if isinstance(source.get("data"), str):
            return InlineFile("", str(source.get("media_type")), source["data"])
    elif block.type in ("file", "input_file"):
        file = _child(fields, "file") or fields
        if inline := split_data_url(str(file.get("file_data"))):
            return InlineFile(str(file.get("filename") or ""), *inline)
    elif block.type == "inline_data":
        blob = _child(fields, "inlineData")
        if isinstance(blob.get("data"), str):
            return InlineFile("", str(blob.get("mimeType")), standard_base64(blob["data"]))
    return None


def as_text(block: Block) -> str:
    """Return the text of a block that cannot be sent, or a mark that says it is missing."""
    fields = _fields(block)
    holder = _child(fields, "source") if block.type == "document" else fields
    text = holder.get("data") if holder.get("type") == "text" else None
    if block.type in ("document", "search_result"):
        text = text or holder.get("content")
    elif (file := _inline_file(block)) and file.media_type.startswith("text/"):
        with suppress(ValueError):
            text = text_in(base64.b64decode(file.data), file.media_type)
    if isinstance(text, list):
        text = "\n".join(str(part.get("text", "")) for part in text if isinstance(part, dict))
    if isinstance(text, str) and text.strip():
        return text
    return f"[{block.type} left out: this model cannot read it]"


def _fields(block: Block) -> Mapping[str, Any]:
    name = format_of(block)
    return block.extra if name == ANTHROPIC else _child(note_of(block, name), "fields")


def _child(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    child = data.get(key)
    return child if isinstance(child, dict) else {}
