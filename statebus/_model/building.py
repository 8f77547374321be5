"""Quick ways to make and take apart frozen values whose parts are known to be good.

A class's constructor checks and copies what it is given. That is needless for what statebus has
made itself, or has read back behind a checksum. As attrs does, this module writes a small function
for each class, the first time that it is asked for one.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

Convert = Callable[[Any], Any]
Build = Callable[..., Any]


def _unfrozen(cls: type) -> Any:
    methods = {"__setattr__": object.__setattr__, "__delattr__": object.__delattr__}
    return type(f"Unfrozen{cls.__name__}", (cls,), {"__slots__": (), **methods})


#: Returns a twin of a frozen class. Make one, set every field, and then set its ``__class__``.
unfrozen: Callable[[type], Any] = functools.cache(_unfrozen)


def _defaults(cls: type) -> dict[str, Any]:
    return {
        field.name: field.default
        for field in attrs.fields(cls)
        if field.default is not attrs.NOTHING and type(field.default) is not attrs.Factory
    }


def _function(cls: type, parameters: str, lines: Iterable[str], /, **names: object) -> Build:
    """In ``lines``, ``default_x`` is the default of field x."""
    scope: dict[str, Any] = {f"default_{name}": value for name, value in _defaults(cls).items()}
    scope |= names
    source = "\n    ".join([f"def {cls.__name__}({parameters}):", *lines])
    exec(compile(source, "<statebus>", "exec"), scope)
    function: Build = scope[cls.__name__]
    return function


def _making(cls: type, parameters: str, values: Mapping[str, str], **names: object) -> Build:
    fields = [f"new.{name} = {value}" for name, value in values.items()]
    lines = ["new = make(twin)", *fields, "new.__class__ = cls", "return new"]
    return _function(
        cls, parameters, lines, make=object.__new__, twin=unfrozen(cls), cls=cls, **names
    )


def constructor(cls: type, loads: Mapping[str, Convert] = {}, by_name: bool = False) -> Build:
    """Return a function of every field in order, or ``by_name``, that checks nothing.

    A field that is in ``loads`` passes through that function, unless it has its default.
    """
    names, defaults = list(attrs.fields_dict(cls)), _defaults(cls)
    required = (
        0 if by_name else max((n for n, x in enumerate(names, 1) if x not in defaults), default=0)
    )
    parameters = [
        f"{x}=default_{x}" if x in defaults and n >= required else x for n, x in enumerate(names)
    ]
    values = {x: f"load_{x}({x})" if x in loads else x for x in names}
    values |= {x: f"{x} if {x} is default_{x} else {values[x]}" for x in loads if x in defaults}
    listed = ", ".join(["*", *parameters, "**others"] if by_name else parameters)
    return _making(cls, listed, values, **{f"load_{name}": load for name, load in loads.items()})


builder: Callable[[type], Build] = functools.cache(constructor)


def _setter(cls: type, name: str) -> Build:
    values = {x: "value" if x == name else f"old.{x}" for x in attrs.fields_dict(cls)}
    return _making(cls, "old, value", values)


#: ``setter(cls, name)(old, value)`` returns a copy with that one field changed.
setter: Callable[[type, str], Build] = functools.cache(_setter)


def dict_maker(cls: type, dumps: Mapping[str, Convert]) -> Build:
    """Return a function that gives a dict of the fields that are not at their default."""
    lines, defaults = ["data = {}"], _defaults(cls)
    for x in attrs.fields_dict(cls):
        put = f"data['{x}'] = " + (f"dump_{x}(old.{x})" if x in dumps else f"old.{x}")
        differs = "is not" if defaults.get(x) is None else "!="
        lines.append(f"if old.{x} {differs} default_{x}: {put}" if x in defaults else put)
    names = {f"dump_{name}": dump for name, dump in dumps.items()}
    return _function(cls, "old", [*lines, "return data"], **names)
