"""What a tool returned, as content that a model can read."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from datetime import date, time
from typing import Any

import attrs

from statebus._model.blocks import Block, as_blocks
from statebus._model.json import dump_json
from statebus._model.tags import tag
from statebus._model.values import MAX_DEPTH, freeze, is_exactly
from statebus.errors import InvalidValueError


def result_content(value: object) -> str | tuple[Block, ...]:
    """Text and blocks stay as they are. Anything else becomes JSON text, or is refused."""
    if isinstance(value, str):
        return value
    if isinstance(value, Block) or (
        isinstance(value, list | tuple) and any(isinstance(item, Block) for item in value)
    ):
        return as_blocks(value)
    return dump_json(freeze(_plain(value, 0), "result", json_only=True))


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InvalidValueError(f"result: cyclic, or nested more than {MAX_DEPTH} deep", "result")
    value = _simpler(value)
    if isinstance(value, Mapping):
        return {_key(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, depth + 1) for item in value]
    return value


def _key(key: object) -> object:
    key = _simpler(key)
    return dump_json(key) if isinstance(key, int) else key


def _simpler(value: Any) -> Any:
    """Take one step from an everyday Python object towards JSON data."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return tag(bytes(value))["$bytes"]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if is_exactly(value, "decimal", "Decimal") or is_exactly(value, "uuid", "UUID"):
        return str(value)
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value
