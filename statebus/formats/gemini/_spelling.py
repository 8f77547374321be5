"""Gemini takes field names in two spellings. They are kept in the API's own, which is camelCase."""

import binascii
import enum
import re
from collections.abc import Callable, Mapping
from typing import Any

from statebus.formats._wire import Json, as_object

#: The fields that hold the app's or the model's own data, whose keys are not Gemini's.
_DATA = ("args", "response", "partMetadata", "part_metadata")


def camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), name) if "_" in name else name


def snake(name: str) -> str:
    return re.sub(r"[A-Z]", lambda found: f"_{found[0].lower()}", name)


def respelled(value: object, what: str, spell: Callable[[str], str] = camel) -> Json:
    """Return an object as JSON data in one spelling, without its null fields."""
    return {
        spell(key): item if key in _DATA else _value(item, spell)
        for key, item in as_object(value, what).items()
        if item is not None or camel(key) == "nullValue"
    }


def _value(value: Any, spell: Callable[[str], str]) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    if isinstance(value, list | tuple):
        return [_value(item, spell) for item in value]
    if isinstance(value, Mapping) or hasattr(value, "model_dump"):
        return respelled(value, "a field", spell)
    return value
