"""Users' own classes as stored values."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from datetime import date
from typing import Any, Generic, TypeVar

import attrs

from statebus._model.agent import listed
from statebus._model.values import check_count, check_name, freeze, thaw
from statebus.errors import InvalidValueError, NewerFormatError, SetupError, StateBusError

T = TypeVar("T")
Upgrade = Callable[[dict[str, Any], int], dict[str, Any]]


class Bucket(Generic[T]):
    """Stores an attrs class or a dataclass under a name, in the variable ``bucket:<name>``.

    ``upgrade(data, version)`` takes the plain data of an older version and returns that of the
    next; it is called once for each step. Fields named in ``omit`` are not stored, and read back
    as their defaults. Needs the ``typed`` extra.
    """

    def __init__(
        self,
        name: str,
        cls: type[T],
        *,
        version: int = 1,
        upgrade: Upgrade | None = None,
        omit: Collection[str] = (),
    ) -> None:
        self.name = check_name(name, "name")
        self.key = f"bucket:{name}"
        self._cls = cls
        self._version = check_count(version, "version", 1)
        self._upgrade = upgrade
        try:
            self._converter = _converter(cls, listed(omit, "omit"))
        except StateBusError:
            raise
        except Exception as error:
            raise InvalidValueError(
                f"bucket {name!r}: a field of {cls.__name__} has a type that cannot be stored; "
                f"change it, or name it in omit= ({str(error).partition('. ')[0]})"
            ) from error

    def _dump(self, value: T) -> Mapping[str, Any]:
        if type(value) is not self._cls:
            got = type(value).__name__
            raise InvalidValueError(f"bucket {self.name!r} holds {self._cls.__name__}, not {got}")
        data = self._unstructure(value)
        again = self._structure(thaw(data))
        if changed := [name for name in data if getattr(value, name) != getattr(again, name)]:
            path = f"{self.name}.{changed[0]}"
            raise InvalidValueError(f"{path} would not read back equal; check its type", path)
        return {"version": self._version, "data": data}

    def _load(self, stored: object) -> T:
        if not isinstance(stored, dict) or type(stored.get("version")) is not int:
            raise InvalidValueError(f"the variable {self.key!r} does not hold a bucket")
        version, data = stored["version"], thaw(stored.get("data"))
        if version > self._version:
            raise NewerFormatError(
                f"bucket {self.name!r} is stored as version {version}; this is {self._version}"
            )
        for step in range(version, self._version):
            if self._upgrade is None:
                raise InvalidValueError(
                    f"bucket {self.name!r} is stored as version {version}; give Bucket an upgrade="
                )
            data = self._upgrade(data, step)
        return self._structure(data)

    def _unstructure(self, value: T) -> Any:
        try:
            data = self._converter.unstructure(value)
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise InvalidValueError(f"bucket {self.name!r} cannot be stored: {error}") from error
        return freeze(data, self.name)

    def _structure(self, data: object) -> T:
        from cattrs import transform_error

        try:
            value: T = self._converter.structure(data, self._cls)
        except Exception as error:
            problems = "; ".join(transform_error(error, self.name))
            raise InvalidValueError(f"not a {self._cls.__name__}: {problems}") from error
        return value


def _converter(cls: Any, omit: tuple[str, ...]) -> Any:
    try:
        import cattrs.gen
    except ImportError:
        raise SetupError("Bucket needs cattrs: install statebus with the [typed] extra") from None
    from decimal import Decimal
    from uuid import UUID

    if lacking := set(omit) - _fields_with_defaults(cls):
        raise InvalidValueError(
            f"omit: {cls.__name__} has no field {min(lacking)!r} with a default"
        )
    converter = cattrs.Converter(
        unstruct_collection_overrides={set: _in_order, frozenset: _in_order}
    )
    for kept in (date, Decimal, UUID, bytes):
        converter.register_structure_hook(kept, _as_it_is)
    converter.register_structure_hook_func(_is_union_of_scalars, lambda value, _: value)
    options: dict[str, Any] = {name: cattrs.override(omit=True) for name in omit}
    options["_cattrs_include_init_false"] = True
    gen = cattrs.gen
    converter.register_unstructure_hook(
        cls, gen.make_dict_unstructure_fn(cls, converter, **options)
    )
    converter.register_structure_hook(cls, gen.make_dict_structure_fn(cls, converter, **options))
    return converter


def _in_order(items: Collection[object]) -> list[object]:
    return sorted(items, key=repr)


def _as_it_is(value: object, cls: type) -> object:
    if not isinstance(value, cls):
        raise TypeError(f"expected {cls.__name__}")
    return value


def _is_union_of_scalars(annotation: Any) -> bool:
    members = getattr(annotation, "__args__", ())
    is_union = "Union" in type(annotation).__name__
    return is_union and all(member in (str, int, float, bool, type(None)) for member in members)


def _fields_with_defaults(cls: Any) -> set[str]:
    if isinstance(cls, type) and attrs.has(cls):
        return {field.name for field in attrs.fields(cls) if field.default is not attrs.NOTHING}
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        missing = (dataclasses.MISSING, dataclasses.MISSING)
        fields = dataclasses.fields(cls)
        return {field.name for field in fields if (field.default, field.default_factory) != missing}
    raise InvalidValueError(f"a Bucket needs an attrs class or a dataclass, got {cls!r:.80}")
