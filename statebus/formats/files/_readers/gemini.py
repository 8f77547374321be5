"""The contents of Gemini's API, whose parts have a key for their kind and no ``type``.

`statebus.formats.gemini` reads them. The readers of Gemini's apps end here too.
"""

from typing import Any

from statebus import Source
from statebus.errors import FormatError
from statebus.formats._wire import GEMINI, Json
from statebus.formats.files._content import message_options, read_parts, said, text_part
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._parts import json_object
from statebus.formats.files._types import Calls, Entry, Node, first_of
from statebus.formats.gemini._read import OPAQUE_KINDS, SIGNATURE
from statebus.formats.gemini._spelling import respelled, snake


def _both_spellings(*names: str) -> frozenset[str]:
    return frozenset((*names, *map(snake, names)))


#: A part with one of these is Gemini's. Bedrock too has parts with nothing but ``text``.
_MARKS = _both_spellings("functionCall", "functionResponse", "thought", SIGNATURE, *OPAQUE_KINDS)
#: Every field that Gemini's SDK gives a part.
PART_KEYS = _MARKS | _both_spellings(
    *("text", "mediaResolution", "mediaProcessing", "partMetadata", "videoMetadata"),
    *("speechMetadata", "documentMetadata", "spreadsheetMetadata"),
    *("audioMetadata", "imageMetadata"),
)
_TYPE_KEYS = ("type", "part_kind", "block_type")


def is_message(value: Json) -> bool:
    if "tool_calls" in value or "toolCalls" in value:
        return False
    content = value.get("content")
    if type(content) is list:
        return any(_is_part(part, _MARKS) for part in content)
    parts = content.get("parts") if type(content) is dict else not content and value.get("parts")
    return any(_is_part(part, PART_KEYS) for part in listed(parts))


def _is_part(part: object, keys: frozenset[str]) -> bool:
    return type(part) is dict and part.keys().isdisjoint(_TYPE_KEYS) and not keys.isdisjoint(part)


def listed(parts: object) -> list[Any]:
    """Gemini takes one part, or bare text, wherever it takes a list of parts."""
    return parts if isinstance(parts, list) else [parts] if parts else []


def read_message(node: Node, calls: Calls) -> list[Entry]:
    rest = dict(node.value)
    parts = rest.pop("content", None) or rest.pop("parts")
    if isinstance(parts, dict) and "parts" in parts:
        rest["role"], parts = rest.get("role") or parts.get("role"), parts["parts"]
    return entries(node, take_role(rest), listed(parts), rest)


def entries(node: Node, role: str, parts: list[Any], rest: Json, **options: object) -> list[Entry]:
    """Return the entry for a content, if it has a part. ``rest`` is as for `said`."""
    parts = read_parts(parts, _part, PART_KEYS | {"type"}, node, rest)
    if role in ("system", "developer"):
        texts = [text_part(part.get("text")) for part in parts]
        return [entry._replace(format=None) for entry in said(node, "system", texts, rest)]
    if role == "assistant" and isinstance(model := first_of(rest, ("model", "modelVersion")), str):
        options["source"] = Source("model", provider="google", model=model)
    wire = {"role": "model" if role == "assistant" else "user", "parts": parts}
    return [Entry(wire, GEMINI, node, message_options(rest, node) | options)] if parts else []


def _part(given: Json) -> list[Json]:
    part = respelled({key: item for key, item in given.items() if key in PART_KEYS}, "a part")
    match part:
        case {"functionResponse": {"response": response} as answer} if type(response) is not dict:
            part["functionResponse"] = {**answer, "response": {"output": response}}
        case {"functionCall": {"args": str(text)} as call}:
            part["functionCall"] = {**call, "args": json_object(text or "{}") or {"input": text}}
    if not part:
        raise FormatError(f"a part with the keys {list(given)!r:.80} cannot be read")
    return [part]


def part_id(part: object, kind: str) -> object:
    """Return the id of a part that is a ``functionCall`` or a ``functionResponse``."""
    inner = part.get(kind) if isinstance(part, dict) else None
    return inner.get("id") if isinstance(inner, dict) else None
