"""Frozen classes as JSON data, driven by their field annotations."""

import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import (
    Any,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

import attrs

from statebus._model.building import Build, Convert, dict_maker
from statebus._model.tags import tag, untag
from statebus._model.values import wrong_type
from statebus.errors import InvalidValueError, StateBusError

#: What Python raises when data does not have the shape that the code reading it expects.
BAD_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

T = TypeVar("T")


class Field(NamedTuple):
    name: str
    default: object
    dump: Convert
    load: Convert


class Data:
    """The base of attrs classes that have a JSON form.

    They share these methods, because having attrs compile a set for each slows the import.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        compared = _compared(type(self))
        return bool(compared(self) == compared(other))

    def __hash__(self) -> int:
        values = _compared(type(self))(self)
        return hash(tuple([value for value in values if isinstance(value, str | int)]))

    def __repr__(self) -> str:
        fields = [field for field in attrs.fields(type(self)) if field.repr]  # type: ignore[arg-type]
        shown = [(f.name, value) for f in fields if (value := getattr(self, f.name)) != f.default]
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown)})"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return attrs.evolve(self, **changes)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. Fields at their default are left out."""
        data: dict[str, Any] = _dict_maker(type(self))(self)
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Read what `to_dict` returned."""
        with reading(cls.__name__, data):
            return cls(**load_fields(cls, data))


def load_fields(cls: type, data: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: f.load(data[f.name]) for f in fields_of(cls) if f.name in data}


@contextmanager
def reading(what: str, data: object) -> Iterator[None]:
    """Turn any complaint about the shape of ``data`` into an `InvalidValueError`."""
    if not isinstance(data, Mapping):
        raise wrong_type(what, "a dict", data)
    try:
        yield
    except StateBusError:
        raise
    except KeyError as error:
        raise InvalidValueError(f"{what}: {error} is missing", what) from None
    except BAD_SHAPE as error:
        raise InvalidValueError(f"{what}: {error}", what) from None


def _fields_of(cls: type) -> tuple[Field, ...]:
    return tuple(Field(f.name, f.default, *converters(f.type)) for f in attrs.fields(cls))


fields_of: Callable[[type], tuple[Field, ...]] = functools.cache(_fields_of)


def is_plain(annotation: Any) -> bool:
    """Whether JSON has every value of this type as it is."""
    return annotation in (str, bool, float, str | None) or get_origin(annotation) is Literal


def dumps_of(cls: type) -> dict[str, Convert]:
    """Return the function that dumps each field that needs one."""
    fields = zip(fields_of(cls), attrs.fields(cls), strict=True)
    return {field.name: field.dump for field, declared in fields if not is_plain(declared.type)}


_dict_maker: Callable[[type], Build] = functools.cache(lambda cls: dict_maker(cls, dumps_of(cls)))


def _getter_of_compared(cls: type) -> Convert:
    return operator.attrgetter("__class__", *[f.name for f in attrs.fields(cls) if f.eq])


_compared: Callable[[type], Convert] = functools.cache(_getter_of_compared)


def converters(annotation: Any) -> tuple[Convert, Convert]:
    """Return the functions that dump and load a value of this type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        dump, load = converters(arguments[0])
        return (
            lambda value: None if value is None else dump(value),
            lambda data: None if data is None else load(data),
        )
    if origin in (tuple, Sequence):
        dump, load = converters(arguments[0])
        return lambda items: [dump(item) for item in items], lambda data: tuple(map(load, data))
    if annotation is datetime:
        return datetime.isoformat, datetime.fromisoformat
    if origin is None and isinstance(annotation, type) and issubclass(annotation, Data):
        return lambda value: value.to_dict(), annotation.from_dict
    return tag, untag


def checked(
    check: Callable[[Any, str], Any],
    *,
    default: Any = attrs.NOTHING,
    factory: Callable[[], Any] | None = None,
    kw_only: bool = False,
    **options: Any,
) -> Any:
    """Declare a field whose value passes through ``check(value, field_name)``."""

    def convert(value: object, field: Any) -> object:
        return value if value is default else check(value, field.name)

    options |= {"default": default, "factory": factory, "kw_only": kw_only}
    return attrs.field(converter=attrs.Converter(convert, takes_field=True), **options)


@dataclass_transform(frozen_default=True, field_specifiers=(checked,))
def value_class(cls: type[T]) -> type[T]:
    """`attrs.frozen`, in a form that lets type checkers see `checked` fields."""
    return attrs.frozen(cls, weakref_slot=False, eq=False, repr=False)
