"""Reading the installed SDKs' type annotations."""

import types
import typing

import typing_extensions

_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)


def members(annotation):
    """Yield the classes and literal values that an annotation allows, through unions and lists."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if hasattr(annotation, "__value__"):
        yield from members(annotation.__value__)
    elif origin is typing.Literal:
        yield from arguments
    elif origin in _WRAPPERS:
        yield from members(arguments[0])
    elif origin in (typing.Union, types.UnionType) or len(arguments) == 1:
        for argument in arguments:
            yield from members(argument)
    elif annotation is not type(None):
        yield annotation


def fields(cls):
    """Return the annotation of each field of a response model or a request's TypedDict."""
    if hasattr(cls, "model_fields"):
        cls.model_rebuild()
        return {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
    return typing_extensions.get_type_hints(cls) if typing_extensions.is_typeddict(cls) else {}


def required(cls):
    hints = typing_extensions.get_type_hints(cls, include_extras=True)
    return {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}


def by_type(annotation):
    """Group the classes in an annotation by their ``type`` tag, which may be None."""
    found = {}
    for cls in members(annotation):
        if known := fields(cls):
            tags = [tag for tag in members(known.get("type", str)) if isinstance(tag, str)]
            for tag in tags or [None]:
                found.setdefault(tag, []).append(cls)
    return found


def output_only(response, request, path=()):
    """Yield the path of each field that a response type has and its request type lacks."""
    accepted = by_type(request)
    for tag, classes in by_type(response).items() if len(path) < 8 else ():
        takers = [fields(cls) for cls in accepted.get(tag, ())]
        for name, annotation in (item for cls in classes for item in fields(cls).items()):
            here = (*path, tag, name)
            if takers and not any(name in taker for taker in takers):
                yield tuple(filter(None, here))
            elif options := tuple(taker[name] for taker in takers if name in taker):
                yield from output_only(annotation, typing.Union[options], here)  # noqa: UP007
