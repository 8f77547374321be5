"""The one place that says which encoding a file is in."""

import json


def encoding_of(start: bytes, *, is_json: bool) -> str:
    """Name the encoding of text that starts with these bytes: what a BOM says, or else UTF-8.

    JSON starts with ASCII, so there the zero bytes of UTF-16 and UTF-32 say as much as a BOM.
    """
    found = json.detect_encoding(start) if any(start[:4]) else "utf-8"
    return found if is_json or not found.endswith(("-le", "-be")) else "utf-8"
