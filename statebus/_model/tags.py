"""Values as plain JSON data, and back.

A scalar that JSON cannot carry exactly becomes an object with one key, such as
``{"$decimal": "1.10"}``. A user's own object of that shape gains a ``$``, and loses it on reading.
"""

import binascii
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from typing import Any

from statebus._model.values import FrozenDict, FrozenList, is_exactly

_EXACT_IN_JSON = 2**53


def tag(value: Any) -> Any:
    """Turn a value that `freeze` accepted into JSON data that any parser reads exactly."""
    kind = type(value)
    if kind is str or kind is bool or kind is float or value is None:
        return value
    if kind is int:
        return value if abs(value) <= _EXACT_IN_JSON else {"$int": str(value)}
    if isinstance(value, dict):
        prefix = "$" if len(value) == 1 and _tag_key(value) else ""
        return {prefix + key: tag(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [tag(item) for item in value]
    if kind is datetime:
        return {"$datetime": _write_datetime(value)}
    if kind is date:
        return {"$date": value.isoformat()}
    if kind is bytes:
        return {"$bytes": binascii.b2a_base64(value, newline=False).decode()}
    return {"$uuid" if is_exactly(value, "uuid", "UUID") else "$decimal": str(value)}


def untag(data: Any) -> Any:
    """Undo `tag`, giving a frozen value."""
    if type(data) is str or type(data) is int:
        return data
    if isinstance(data, dict):
        key = _tag_key(data) if len(data) == 1 else None
        if key is None:
            return FrozenDict({key: untag(item) for key, item in data.items()})
        if key in _READERS:
            return _READERS[key](data[key])
        return FrozenDict({key[1:]: untag(data[key])})
    if isinstance(data, list):
        return FrozenList([untag(item) for item in data])
    return data


def _tag_key(data: dict[str, Any]) -> str | None:
    if len(data) == 1:
        (key,) = data
        if type(key) is str and key.startswith("$") and "$" + key.lstrip("$") in _READERS:
            return key
    return None


def _write_datetime(moment: datetime) -> str:
    zone = getattr(moment.tzinfo, "key", None)
    return moment.isoformat() + (f"[{zone}]" if zone else "") + ("[fold]" if moment.fold else "")


def _read_datetime(text: str) -> datetime:
    fold = text.endswith("[fold]")
    stamp, _, zone = text.removesuffix("[fold]").partition("[")
    moment = datetime.fromisoformat(stamp).replace(fold=int(fold))
    if not zone:
        return moment
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return moment.replace(tzinfo=ZoneInfo(zone[:-1]))
    except ZoneInfoNotFoundError:
        # This machine lacks the zone. The instant is still right, and the session still opens.
        return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta(), zone[:-1]))


def _read_decimal(text: str) -> object:
    from decimal import Decimal

    return Decimal(text)


def _read_uuid(text: str) -> object:
    from uuid import UUID

    return UUID(text)


_READERS: dict[str, Callable[[str], object]] = {
    "$int": int,
    "$datetime": _read_datetime,
    "$date": date.fromisoformat,
    "$bytes": binascii.a2b_base64,
    "$decimal": _read_decimal,
    "$uuid": _read_uuid,
}
