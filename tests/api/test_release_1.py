"""Today's public surface contains that of release 1.0. Never change surface-1.0.txt."""

import builtins
import inspect
import pkgutil
import re
from inspect import Parameter
from pathlib import Path

import pytest

import statebus
from tests.api.test_surface import parameters

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def released():
    """Yield each dotted name of 1.0 with the rest of its line: a signature, bases or nothing."""
    for line in Path(__file__).with_name("surface-1.0.txt").read_text("utf-8").splitlines():
        name, rest = re.fullmatch(r" *([\w.]+)(.*)", line).groups()
        if not name.startswith("."):
            owner, name = name, ""
        yield owner + name, rest


def parsed(signature):
    return list(inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters.values())


def breaks(old, new):
    """Yield the ways in which a call that fits the old signature fails or changes under the new."""
    old, new = parsed(old), parsed(new)
    kinds = {p.kind for p in new}
    by_place = [p for p in new if p.kind in POSITIONAL]
    by_name = {p.name: p for p in new if p.kind in NAMED}
    kept = set()
    for place, was in enumerate(old):
        if was.kind in VARIADIC:
            if was.kind not in kinds:
                yield f"{was} is gone"
            elif was.kind is Parameter.VAR_POSITIONAL and len(by_place) > place:
                yield f"{by_place[place].name} takes an argument from {was}"
            continue
        if was.kind is Parameter.KEYWORD_ONLY:
            now = by_name.get(was.name)
        else:
            now = by_place[place] if place < len(by_place) else None
        if now is None or (was.kind in NAMED and by_name.get(was.name) is not now):
            yield f"{was.name} is gone or has moved"
            continue
        kept.add(now.name)
        if was.default is not Parameter.empty and now.default != was.default:
            yield f"{was.name} has lost its default"
    for now in new:
        if now.name not in kept and now.kind not in VARIADIC and now.default is Parameter.empty:
            yield f"{now.name} is required"


def missing(name, rest):
    try:
        value = pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        yield "it is gone"
        return
    if rest.startswith("("):
        yield from breaks(rest, parameters(value))
    elif rest:
        for base in rest.removeprefix(" < ").split(", "):
            if not issubclass(value, getattr(statebus.errors, base, None) or vars(builtins)[base]):
                yield f"it is no longer a {base}"


def test_every_name_and_call_of_release_1_still_works():
    found = list(released())
    assert len(found) > 1000
    assert [f"{name}: {fault}" for name, rest in found for fault in missing(name, rest)] == []


@pytest.mark.parametrize(
    ("old", "new", "is_broken"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", False),
        ("(a, /, *, b)", "(renamed, b=1)", False),
        ("(a, *rest, **more)", "(a, *others, b=1, **options)", False),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, c=0, b=1)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a)", "(a, /)", True),
        ("(a)", "(a, *, b)", True),
        ("(*, a=1)", "(*, b=1)", True),
        ("(a, *rest)", "(a, b=1, *rest)", True),
        ("(**more)", "(*, a=1)", True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(old, new, is_broken):
    assert bool(list(breaks(old, new))) == is_broken
