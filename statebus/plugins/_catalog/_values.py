"""Values as the tables hold them, and the checks of the filters that search and usage share."""

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, time
from typing import Any

from statebus.errors import InvalidValueError
from statebus.values import dump_json, freeze, to_json_data

#: The names of tools, models and providers are cut to this length, which an index can hold.
_LONGEST_NAME = 256


def clean(text: str) -> str:
    """Replace NUL, which PostgreSQL refuses and at which SQLite's functions stop."""
    return text.replace("\0", "\ufffd")


def short(name: str | None) -> str | None:
    return None if name is None else clean(name[:_LONGEST_NAME])


def digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def label(key: str, value: object) -> str:
    """Return what a key and its value are looked up by. It tells 1 from "1", as listings do."""
    return digest(dump_json([key, to_json_data(value)]))


def stamp(moment: datetime) -> str:
    """Return a time as text that sorts, and that both databases read."""
    return moment.astimezone(UTC).isoformat(" ", "microseconds")


def wrong(path: str, expected: str, value: object) -> InvalidValueError:
    return InvalidValueError(f"{path}: expected {expected}, got {value!r:.60}", path)


def check_text(value: object, path: str) -> str:
    if not isinstance(value, str):
        raise wrong(path, "a string", value)
    text: str = freeze(str.__str__(value), path)
    return text


def check_names(value: object, path: str) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise wrong(path, 'a list of names, such as ["user"]', value)
    return tuple(dict.fromkeys(check_text(name, path) for name in value))


def check_moment(value: object, path: str) -> datetime | None:
    """Accept a time with a zone, or a date, which stands for its start in UTC."""
    if value is None:
        return None
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime.combine(value, time(), UTC)
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise wrong(path, "a date, or a datetime with a zone", value)
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise wrong(path, "a time that UTC can hold", value) from None


def check_where(where: Mapping[str, Any] | None) -> list[str]:
    """Return the labels that a session must have."""
    if where is None:
        return []
    if not isinstance(where, Mapping):
        raise wrong("where", "a dict", where)
    frozen = freeze(where, "where")
    if len(frozen) > 50:
        raise wrong("where", "at most 50 keys", len(frozen))
    for key, value in frozen.items():
        if value is None or isinstance(value, dict | list):
            raise wrong(f"where[{key!r}]", "a string, a number or another scalar", value)
    return [label(key, value) for key, value in frozen.items()]
