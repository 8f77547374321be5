"""Images, documents and unknown blocks on their way from one provider to another."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from statebus import Block, ImageBlock
from statebus.formats._wire import ANTHROPIC, RESPONSES, format_of, note_of

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,")
_PDF = "application/pdf"


class Pdf(NamedTuple):
    name: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{_PDF};base64,{self.data}"


def split_data_url(url: str) -> tuple[str, str] | None:
    """Return the media type and the base64 text of a ``data:`` URL."""
    found = _DATA_URL.match(url)
    return (found[1], url[found.end() :]) if found else None


def image_at(url: str, extra: Mapping[str, Any]) -> ImageBlock:
    if inline := split_data_url(url):
        return ImageBlock(media_type=inline[0], data=inline[1], extra=extra)
    return ImageBlock(url, extra=extra)


def url_of(image: ImageBlock) -> str | None:
    return image.url if image.data is None else f"data:{image.media_type};base64,{image.data}"


def is_item(block: Block) -> bool:
    """Tell whether a block is a whole Responses item, which is no part of anyone's message."""
    return bool(note_of(block, RESPONSES).get("whole"))


def pdf_of(block: Block) -> Pdf | None:
    """Return the inline PDF that a block of any provider holds."""
    fields = _fields(block)
    if block.type == "document":
        source = _child(fields, "source")
        if source.get("media_type") == _PDF and isinstance(source.get("data"), str):
            return Pdf("document.pdf", source["data"])
    elif block.type in ("file", "input_file"):
        file = _child(fields, "file") or fields
        inline = split_data_url(str(file.get("file_data")))
        if inline and inline[0] == _PDF:
            return Pdf(str(file.get("filename") or "document.pdf"), inline[1])
    return None


def as_text(block: Block) -> str:
    """Return the text of a block that cannot be sent, or a mark that says it is missing."""
    fields = _fields(block)
    holder = _child(fields, "source") if block.type == "document" else fields
    text = holder.get("data") if holder.get("type") == "text" else None
    if block.type in ("document", "search_result"):
        text = text or holder.get("content")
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
