"""Images and documents as frameworks save them, rewritten as Anthropic's blocks."""

import re

from statebus.formats._wire import Json
from statebus.formats.files._types import first_of

_MEDIA_TYPES = ("mime_type", "mimeType", "media_type", "mediaType", "image_mimetype")
_PAYLOADS = ("base64", "data", "image", "url", "file_uri", "fileUri")
_WRAPPERS = ("inlineData", "inline_data", "fileData", "file_data")
_KINDS = ("image", "file", "binary", "image-url", "document-url")
_DATA_URL = re.compile(r"data:([^;,]*);base64,")
# Pydantic writes bytes in the URL-safe alphabet, which providers refuse.
_TO_STANDARD = str.maketrans("-_", "+/")


def media_block(part: Json) -> Json | None:
    """Return None unless the part is media in a shape that no provider's request has."""
    if isinstance(inner := first_of(part, _WRAPPERS), dict):
        return _block(first_of(inner, _MEDIA_TYPES), first_of(inner, _PAYLOADS))
    kind = first_of(part, ("type", "kind", "block_type"))
    if kind in _KINDS and not isinstance(part.get("source"), dict):
        usual = "image/png" if kind.startswith("image") else None
        return _block(first_of(part, _MEDIA_TYPES) or usual, first_of(part, _PAYLOADS))
    match part:
        case {"image": {"format": str(format), "source": {"bytes": data}}}:
            return _block(f"image/{format}", data)
    return None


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
        else {"type": "base64", "media_type": media_type, "data": payload.translate(_TO_STANDARD)}
    )
    return {"type": "image" if media_type.startswith("image/") else "document", "source": source}
