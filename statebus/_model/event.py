"""What every event has, and how its class is found again."""

from collections.abc import Mapping
from datetime import UTC, datetime
from types import UnionType
from typing import Any, ClassVar, get_args, get_origin

import attrs

from statebus._cursors import is_copied, parse_cursor
from statebus._model.data import Data, Field, fields_of, load_fields, reading
from statebus._model.message import Message, in_utc
from statebus._model.tags import tag, untag
from statebus._model.usage import Usage
from statebus._model.values import EMPTY, check_count, check_name, freeze, freeze_mapping
from statebus.errors import InvalidValueError, NewerFormatError

CLASSES: dict[str, type["Event"]] = {}


@attrs.frozen(eq=False, repr=False)
class Event(Data):
    """One change to a session.

    A plugin's own event is an ``@attrs.frozen`` subclass with ``type = "plugin.name"``, whose
    fields hold values. ``log_id`` is new each time that a session is created.
    """

    type: ClassVar[str] = ""
    session_id: str = attrs.field(default="", kw_only=True)
    seq: int = attrs.field(default=0, kw_only=True)
    at: datetime = attrs.field(default=datetime.fromtimestamp(0, UTC), kw_only=True, repr=False)
    log_id: str = attrs.field(default="", kw_only=True, repr=False)

    def __init_subclass__(cls) -> None:
        name = cls.__dict__.get("type")
        if not isinstance(name, str):
            return
        if "." not in name and cls.__module__ != "statebus.events":
            raise InvalidValueError(f'{cls.__name__}.type must look like "plugin.name": {name!r}')
        CLASSES[name] = cls

    @property
    def cursor(self) -> str:
        """An opaque position to resume after, as in ``session.follow(after=cursor)``."""
        return f"{self.log_id}.{self.seq}"

    @property
    def copied(self) -> bool:
        """Whether this happened elsewhere: a fork inherited it, or ``restore`` publishes it."""
        return is_copied(self.log_id, self.seq)

    @property
    def spent(self) -> Usage | None:
        """What this adds to ``state.usage``. To bill for it, leave out events that are `copied`."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data: type, session_id, seq, at, cursor and the event's own fields."""
        header = {"type": self.type, "session_id": self.session_id, "seq": self.seq}
        return header | {"at": self.at.isoformat(), "cursor": self.cursor} | payload(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Event":
        """Read an event of any type from what `to_dict` returned."""
        with reading("event", data):
            name = check_name(data["type"], "type")
            header: dict[str, Any] = {
                "session_id": check_name(data["session_id"], "session_id"),
                "seq": check_count(data["seq"], "seq", 1),
                "at": in_utc(datetime.fromisoformat(data["at"])),
                "log_id": parse_cursor(data["cursor"])[0],
            }
            fields = {key: value for key, value in data.items() if key not in _HEADER}
            if "." in name:
                return plugin_event(name, freeze_mapping(untag(fields), name), header)
            return CLASSES[known(name)](**_checked_fields(CLASSES[name], fields), **header)


@attrs.frozen(eq=False, repr=False)
class UnknownEvent(Event):
    """A plugin's event whose class this process does not have. ``data`` holds its fields."""

    type: str  # type: ignore[misc]
    data: Mapping[str, Any] = EMPTY


@attrs.frozen(eq=False, repr=False)
class Notice(Event):
    """News about a log itself. Only a subscriber that names its class gets one."""


_HEADER = {"type", "cursor", *attrs.fields_dict(Event)}


def known(name: str) -> str:
    if name not in CLASSES:
        raise NewerFormatError(f"the event type {name!r:.80} is unknown; upgrade statebus")
    return name


def own_fields(cls: type[Event]) -> tuple[Field, ...]:
    return fields_of(cls)[4:]


def payload(event: Event) -> dict[str, Any]:
    """An event's own fields as JSON data."""
    if "." in event.type:
        tagged: dict[str, Any] = tag(plugin_fields(event))
        return tagged
    return {f.name: f.dump(getattr(event, f.name)) for f in own_fields(type(event))}


def plugin_fields(event: Event) -> Mapping[str, Any]:
    if isinstance(event, UnknownEvent):
        return event.data
    return {field.name: getattr(event, field.name) for field in own_fields(type(event))}


def plugin_event(
    name: str, fields: Mapping[str, Any], header: Mapping[str, Any], cls: type[Event] | None = None
) -> Event:
    """Build a plugin's event from frozen fields. A class that no longer fits them is not used."""
    if clash := _HEADER & fields.keys():
        raise InvalidValueError(f"{name}: every event has a field called {min(clash)!r} already")
    cls = cls or CLASSES.get(name)
    if cls is not None:
        try:
            return cls(**fields, **header)
        except (TypeError, ValueError):
            pass
    return UnknownEvent(name, fields, **header)


def _checked_fields(cls: type[Event], data: Mapping[str, Any]) -> dict[str, Any]:
    fields = load_fields(cls, data)
    for name, value in fields.items():
        if isinstance(value, Data):
            _check_identified(value, data[name])
            continue
        frozen = freeze(value, name)
        if not _has_type(data[name], attrs.fields_dict(cls)[name].type):
            raise InvalidValueError(f"{cls.type}: {name} has the wrong type", name)
        if name.endswith("_id") and value is not None:
            check_name(value, name)
        fields[name] = tuple(frozen) if isinstance(value, tuple) else frozen
    return fields


def _has_type(data: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return type(data) is list and all(_has_type(item, arguments[0]) for item in data)
    if origin is UnionType:
        return any(_has_type(data, option) for option in arguments)
    if origin is Mapping:
        return isinstance(untag(data), dict)
    if annotation is bytes:
        return isinstance(untag(data), bytes)
    if annotation in (int, float):
        return type(data) in (int, annotation) and 0 <= data < 2**53  # type: ignore[operator]
    return annotation is Any or type(data) is annotation


def _check_identified(value: Data, data: Mapping[str, Any]) -> None:
    """An event records what happened, so reading it must not mint an id or a time."""
    for name in ("id", "timestamp"):
        if hasattr(value, name) and data.get(name) is None:
            raise InvalidValueError(f"{type(value).__name__}: {name!r} is missing", name)
    if isinstance(value, Message):
        for block, block_data in zip(value.content, data["content"], strict=True):
            _check_identified(block, block_data)
