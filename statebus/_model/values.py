"""Values are checked, copied and deeply frozen on entry, so that every later use is safe."""

import math
import os
import sys
from collections.abc import Mapping
from datetime import date, datetime, timezone
from typing import Any, NoReturn, TypeVar

from statebus.errors import FrozenValueError, InvalidValueError

F = TypeVar("F")

MAX_DEPTH = 100
MAX_SIZE = 32 * 2**20
MAX_NAME = 256
_ITEM_SIZE = 16
_INT_LIMIT: int = 10**4300


def _refuse_change(*args: object, **kwargs: object) -> NoReturn:
    raise FrozenValueError(
        "values in the state are frozen: change a copy made with statebus.thaw(value), "
        "then store it with set_variable() or replace_message()"
    )


class FrozenDict(dict[str, Any]):
    """A `dict` that refuses changes."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    """A `list` that refuses changes."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


EMPTY: Mapping[str, Any] = FrozenDict()


_spare_ids: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare_ids.clear)


def new_id() -> str:
    """Return 80 random bits as text. They are fetched in bulk, as a system call drops the GIL."""
    while True:
        try:
            return _spare_ids.pop()
        except IndexError:
            _spare_ids.extend(os.urandom(1280).hex(" ", 10).split())


def thaw(value: Any) -> Any:
    """Return a deep copy made of plain dicts and lists."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [thaw(item) for item in value]
    return value


def freeze(value: object, path: str = "value", *, json_only: bool = False) -> Any:
    """Return a frozen copy, or raise `InvalidValueError` with the path of what cannot be kept."""
    freezer = _Freezer(json_only)
    try:
        return freezer.freeze(value)
    except _Refused as refused:
        steps = [f"[{step!r:.60}]" for step in reversed(refused.steps)]
        where = path + "".join(steps)
        shown = where if len(steps) <= 12 else f"{path}{''.join(steps[:12])}..."
        raise InvalidValueError(f"{shown}: {refused}", where) from None


def freeze_mapping(value: object, path: str, *, json_only: bool = False) -> Mapping[str, Any]:
    if value is EMPTY or value is None:
        return EMPTY
    if not isinstance(value, Mapping):
        raise wrong_type(path, "a dict", value)
    return freeze(value, path, json_only=json_only) or EMPTY


def clean_text(value: object, path: str) -> str:
    """Return text that can be stored: each lone surrogate becomes U+FFFD."""
    if type(value) is str and value.isascii() and len(value) <= MAX_SIZE:
        return value
    if not isinstance(value, str):
        raise wrong_type(path, "a string", value)
    if len(value) > MAX_SIZE:
        raise InvalidValueError(f"{path}: longer than the limit of {MAX_SIZE:,} characters", path)
    return _mend(value if type(value) is str else str.__str__(value))


def optional_text(value: object, path: str) -> str | None:
    return None if value is None else clean_text(value, path)


def check_name(value: object, path: str, limit: int = MAX_NAME) -> str:
    """Check an id or a key. Unlike text it is never mended, since two names could become one."""
    if type(value) is str and 0 < len(value) <= limit and value.isprintable():
        return value
    if not isinstance(value, str):
        raise wrong_type(path, "a string", value)
    if not 0 < len(value) <= limit:
        raise InvalidValueError(f"{path}: needs 1 to {limit} characters, got {len(value)}", path)
    if "\0" in value or _mend(value) is not value:
        raise InvalidValueError(f"{path}: {value!r} holds a NUL or a surrogate", path)
    return value if type(value) is str else str.__str__(value)


def check_count(value: object, path: str, minimum: int = 0) -> int:
    if type(value) is not int or not minimum <= value < 2**62:
        shown = "a huge number" if type(value) is int and abs(value) >= 2**62 else repr(value)
        raise InvalidValueError(
            f"{path}: expected a whole number, {minimum} or more, got {shown:.60}", path
        )
    return value


def check_flag(value: object, path: str) -> bool:
    if type(value) is not bool:
        raise wrong_type(path, "True or False", value)
    return value


def check_function(value: F, path: str, kind: str) -> F:
    if not callable(value):
        raise wrong_type(path, f"a function {kind}", value)
    return value


def check_seconds(value: object, path: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e12:
        raise InvalidValueError(f"{path}: expected seconds above zero, got {value!r:.60}", path)
    return float(value)


def check_choice(value: object, path: str, choices: tuple[str, ...]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise InvalidValueError(f"{path}: expected one of {choices}, got {value!r:.60}", path)
    return choices[choices.index(value)]


def wrong_type(path: str, expected: str, value: object) -> InvalidValueError:
    return InvalidValueError(f"{path}: expected {expected}, got {type(value).__name__}", path)


def is_exactly(value: object, module: str, name: str) -> bool:
    """Test a type without importing its module, which is slow and often needless."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def _mend(text: str) -> str:
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


class _Refused(Exception):
    """Gathers the path on its way out, so that good values never pay for one."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.steps: list[object] = []


class _Freezer:
    __slots__ = ("json_only", "parents", "room")

    def __init__(self, json_only: bool) -> None:
        self.json_only = json_only
        self.parents: list[int] = []
        self.room = MAX_SIZE + _ITEM_SIZE

    def freeze(self, value: Any) -> Any:
        kind = type(value)
        self.room -= _ITEM_SIZE + (len(value) if kind is str or kind is bytes else 0)
        if self.room < 0:
            raise _Refused(f"the value is larger than the limit of {MAX_SIZE // 2**20} MiB")
        if kind is str:
            return _mend(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if -_INT_LIMIT < value < _INT_LIMIT:
                return value
            raise _Refused("integers are limited to 4,300 digits")
        if kind is float:
            if math.isfinite(value):
                return value
            raise _Refused(f"{value} is not a finite number")
        if isinstance(value, (dict, list, tuple, Mapping)):
            return self.container(value)
        return self.rich_scalar(value)

    def container(self, value: Any) -> Any:
        if id(value) in self.parents:
            raise _Refused("the value contains itself")
        if len(self.parents) >= MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} deep")
        self.parents.append(id(value))
        is_list = isinstance(value, (list, tuple))
        items: dict[Any, Any] = {}
        for step, item in enumerate(value) if is_list else value.items():
            try:
                if not is_list:
                    self.key(step)
                items[step] = self.freeze(item)
            except _Refused as refused:
                refused.steps.append(step if type(step) is not int or step < 2**64 else ...)
                raise
        self.parents.pop()
        return FrozenList(items.values()) if is_list else FrozenDict(items)

    def key(self, key: object) -> None:
        if type(key) is not str:
            raise _Refused(f"keys must be strings, not {type(key).__name__}")
        if _mend(key) is not key:
            raise _Refused("a key holds a surrogate")
        self.room -= len(key)

    def rich_scalar(self, value: Any) -> Any:
        kind = type(value)
        if self.json_only:
            raise _Refused(f"{kind.__name__} is not JSON data")
        if kind is datetime:
            return _with_known_zone(value)
        if kind is date or kind is bytes or is_exactly(value, "uuid", "UUID"):
            return value
        if is_exactly(value, "decimal", "Decimal"):
            if value.is_finite():
                return value
            raise _Refused(f"{value} is not a finite number")
        raise _Refused(
            f"{kind.__name__} cannot be stored; use JSON data, datetime, date, Decimal, UUID "
            "or bytes"
        )


def _with_known_zone(moment: datetime) -> datetime:
    zone = moment.tzinfo
    if zone is None or type(zone) is timezone:
        return moment
    if is_exactly(zone, "zoneinfo", "ZoneInfo") and getattr(zone, "key", None):
        return moment
    offset = zone.utcoffset(None)
    if offset is None:
        raise _Refused(f"a {type(zone).__name__} zone cannot be stored; use zoneinfo.ZoneInfo(key)")
    return moment.replace(tzinfo=timezone(offset))
