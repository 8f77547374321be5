"""Taking a graph's values apart, comparing them and copying them."""

import copy
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Overwrite, Send

_ATOMS = frozenset((str, int, float, bool, bytes, type(None)))
_set = object.__setattr__


def parts_of(value: Any) -> list[Any]:
    """Return what a container holds. Any other value has no parts, and is left to the serde."""
    if type(value) is dict:
        return list(value.values())
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return list(value)
    if type(value) is Send:
        return [value.arg]
    return [value.value] if type(value) is Overwrite else []


def with_parts(value: Any, parts: list[Any]) -> Any:
    """Return a container like ``value`` that holds these parts."""
    if type(value) is dict:
        return dict(zip(value, parts, strict=True))
    if type(value) is Send:
        return Send(value.node, parts[0], timeout=value.timeout)
    if type(value) is Overwrite:
        return Overwrite(parts[0])
    return getattr(value, "_make", type(value))(parts)


def placed(value: Any, path: list[int], part: Any) -> Any:
    if not path:
        return part
    parts = parts_of(value)
    parts[path[0]] = placed(parts[path[0]], path[1:], part)
    return with_parts(value, parts)


def copied(value: Any) -> Any:
    """As ``deepcopy``, which takes ten times as long for a message."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {key: copied(item) for key, item in value.items()} if value else {}
    if kind is list:
        return [copied(item) for item in value] if value else []
    if not isinstance(value, BaseMessage):
        return copy.deepcopy(value)
    fields, twin = value.__dict__.copy(), object.__new__(kind)
    for name, item in value.__dict__.items():
        if type(item) not in _ATOMS:
            fields[name] = copied(item)
    _set(twin, "__dict__", fields)
    _set(twin, "__pydantic_extra__", copied(value.__pydantic_extra__))
    _set(twin, "__pydantic_fields_set__", value.__pydantic_fields_set__.copy())
    _set(twin, "__pydantic_private__", copied(value.__pydantic_private__))
    return twin


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    try:
        if isinstance(one, BaseMessage):
            return bool(
                one.__dict__ == other.__dict__
                and one.__pydantic_extra__ == other.__pydantic_extra__
            )
        return bool(one == other)
    except (ValueError, TypeError, RuntimeError):  # An array in an artifact has no one answer.
        return False
