"""Making values from the JSON of a record whose checksum has matched.

All of it was checked before it was stored. Data from anywhere else goes through ``from_dict``.
"""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Union, get_args, get_origin

import attrs

from statebus._model.blocks import KNOWN, Block, plain_text
from statebus._model.building import Build, Convert, builder, constructor
from statebus._model.data import Data, is_plain
from statebus._model.event import CLASSES, known
from statebus._model.message import USUAL, Message
from statebus._model.tags import untag
from statebus._model.values import EMPTY


def _event_loader(name: str) -> Build:
    cls = CLASSES[known(name)]
    loads = _loads(cls)
    del loads["at"], loads["seq"]
    return constructor(cls, loads)


#: For an event's type, returns a function of its session id, seq, time, log id and stored fields.
event_loader: Callable[[str], Build] = functools.cache(_event_loader)


def _loads(cls: type) -> dict[str, Convert]:
    return {f.name: _loader(f.type) for f in attrs.fields(cls) if not is_plain(f.type)}


def _loader(annotation: Any) -> Convert:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        as_it_is, other = (type(None), arguments[0]) if type(None) in arguments else arguments
        load = _loader(other)
        return lambda data: data if type(data) is as_it_is else load(data)
    if origin in (tuple, Sequence):
        load = _loader(arguments[0])
        return tuple if is_plain(arguments[0]) else lambda data: tuple(map(load, data))
    if origin is Mapping:
        return lambda data: untag(data) if data else EMPTY
    if annotation is datetime:
        return datetime.fromisoformat
    if annotation is Block or annotation in KNOWN.values():
        return _block_loader()
    if annotation is Message:
        return _message_loader()
    if origin is None and isinstance(annotation, type) and issubclass(annotation, Data):
        make = _by_name(annotation)
        return lambda data: make(**data)
    return untag


def _by_name(cls: type) -> Build:
    return constructor(cls, _loads(cls), by_name=True)


@functools.cache
def _block_loader() -> Convert:
    @functools.cache
    def usual_form(name: str) -> tuple[set[str], Build]:
        return {"type", *attrs.fields_dict(KNOWN[name])} - {"extra"}, _by_name(KNOWN[name])

    def load(data: dict[str, Any]) -> Any:
        if data["type"] in KNOWN:
            fields, make = usual_form(data["type"])
            if fields.issuperset(data):
                return make(**data)
        return Block.from_dict(data)  # It sorts out the fields that statebus does not know.

    return load


@functools.cache
def _message_loader() -> Convert:
    by_name, message = _by_name(Message), builder(Message)

    def load(data: Any) -> Any:
        if type(data) is dict:
            return by_name(**data)
        id, role, timestamp, text = data
        role, source = USUAL[role]
        at = datetime.fromisoformat(timestamp)
        return message(role, (plain_text(text),), id, source, at)

    return load
