"""Images and documents as frameworks save them, rewritten as Anthropic's blocks."""

import binascii
import re
from contextlib import suppress

from statebus.errors import FormatError
from statebus.formats._contents import PDF, text_in
from statebus.formats._foreign import standard_base64
from statebus.formats._wire import Json
from statebus.formats.files._types import first_of

_MEDIA_TYPES = ("mime_type", "mimeType", "media_type", "mediaType", "image_mimetype")
_PAYLOADS = ("base64", "data", "image", "url")
_KINDS = ("image", "file", "binary", "image-url", "document-url")
#: The fields of a part that `media_block` reads.
MEDIA_KEYS = (*_MEDIA_TYPES, *_PAYLOADS, "kind")
NAMED_UPLOAD = "skipped: an uploaded file, of which the export has only the name"
_DATA_URL = re.compile(r"data:([^;,]*)((?:;[\w-]+=[^;,]*)*);base64,")
_HOLDS_FILE = re.compile(f"https?://|{_DATA_URL.pattern}")


def media_block(part: Json) -> Json | None:
    """Return None unless the part is media in a shape that no provider's request has."""
    kind = first_of(part, ("type", "kind", "block_type"))
    if kind in _KINDS and not isinstance(part.get("source"), dict):
        usual = "image/png" if kind.startswith("image") else None
        return _block(first_of(part, _MEDIA_TYPES) or usual, first_of(part, _PAYLOADS))
    match part:
        case {"image": {"format": str(format), "source": {"bytes": data}}}:
            return _block(f"image/{format}", data)
    return None


def uploaded_block(media_type: object, payload: object, name: object = None) -> Json:
    """Return the block for a file in an app's chat, or raise `FormatError` to say why not."""
    block = _block(media_type, payload) if _HOLDS_FILE.match(str(payload)) else None
    if block is None:
        raise FormatError("the file that it names is kept elsewhere")
    source = block["source"]
    kind = source.get("media_type", media_type)
    if kind.startswith("image/") or kind == PDF:
        return block
    inline = _DATA_URL.match(str(payload))
    if inline and "data" in source and (kind.startswith("text/") or kind == "application/json"):
        with suppress(ValueError):
            if (text := text_in(binascii.a2b_base64(source["data"]), kind + inline[2])) is not None:
                return text_document(text, name)
    raise FormatError(f"a file of the type {kind!r:.60} is not an image, a PDF or text")


def text_document(text: str, name: object) -> Json:
    source = {"type": "text", "media_type": "text/plain", "data": text}
    return {"type": "document", "source": source} | ({"title": name} if name else {})


def _block(media_type: object, payload: object) -> Json | None:
    if not isinstance(payload, str):
        return None
    if inline := _DATA_URL.match(payload):
        media_type, payload = inline[1], payload[inline.end() :]
    if not isinstance(media_type, str):
        return None
    source = (
        {"type": "url", "url": payload}
        if ":" in payload
        else {"type": "base64", "media_type": media_type, "data": standard_base64(payload)}
    )
    return {"type": "image" if media_type.startswith("image/") else "document", "source": source}
