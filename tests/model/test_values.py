import copy
import enum
import json
import pickle
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given

from statebus import AppState, thaw
from statebus._model.records import decode, encode
from statebus.errors import InvalidValueError
from statebus.values import dump_json, load_json
from tests.strategies import json_values, seeded, values


def stored(value):
    """The value as it comes back from the bytes that a store keeps."""
    state, events = AppState("s"), []
    state.subscribe(events.append)
    state.set_variable("v", value)
    return decode([(1, encode(events[0]))], "s", "")[0].value


@seeded
@given(values)
def test_a_value_comes_back_with_its_types(value):
    assert repr(stored(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        2**70,
        -(10**4300) + 1,
        2**53 + 1,
        -0.0,
        Decimal("1.10"),
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        {"$int": "not one"},
        {"$$int": {"$bytes": 1}},
        "nul \0 and \u2028",
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values_are_exact(value):
    assert repr(stored(value)) == repr(value)


def test_the_two_normalisations():
    assert stored((1, ("a\ud800b", "\ud83d\ude00"))) == [1, ["a\ufffdb", "😀"]]


class Colour(enum.StrEnum):
    RED = "red"


class Shifting(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=1) if moment else None


def cyclic():
    items = [1]
    items.append(items)
    return items


def nest(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def doubling(depth):
    value = ["x" * 1000]
    for _ in range(depth):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "path", "reason"),
    [
        (lambda: {"a": [float("nan")]}, "v['a'][0]", "not a finite"),
        (lambda: [Decimal("Infinity")], "v[0]", "not a finite"),
        (lambda: {1: "a"}, "v[1]", "keys must be strings"),
        (lambda: {"\ud800": 1}, "v['\\ud800']", "surrogate"),
        (lambda: {"tags": {"a"}}, "v['tags']", "set cannot be stored"),
        (lambda: [Colour.RED], "v[0]", "Colour cannot be stored"),
        (cyclic, "v[1]", "contains itself"),
        (lambda: 10**4300, "v", "4,300 digits"),
        (lambda: nest(101), "v" + "[0]" * 100, "more than 100 deep"),
        (lambda: datetime(2026, 1, 1, tzinfo=Shifting()), "v", "zoneinfo"),
    ],
)
def test_a_refused_value_names_its_path_and_changes_nothing(make, path, reason):
    state, events = AppState("s"), []
    state.subscribe(events.append)
    with pytest.raises(InvalidValueError, match=reason) as caught:
        state.set_variable("v", make())
    assert caught.value.path == path
    assert (state.seq, dict(state.variables), events) == (0, {}, [])


def test_nesting_up_to_the_limit_is_kept():
    assert stored(nest(100)) == nest(100)


def test_a_value_that_would_expand_without_end_is_refused():
    with pytest.raises(InvalidValueError, match="limit of 32 MiB"):
        AppState("s").set_variable("v", doubling(60))


@pytest.mark.parametrize(
    "change",
    [
        lambda cart: cart["items"].append(1),
        lambda cart: cart["items"].sort(),
        lambda cart: cart["items"].__iadd__([1]),
        lambda cart: cart["items"].__delitem__(0),
        lambda cart: cart.update(a=1),
        lambda cart: cart.__setitem__("a", 1),
        lambda cart: cart.__ior__({"a": 1}),
        lambda cart: cart.pop("items"),
    ],
)
def test_a_stored_value_refuses_changes_and_names_the_way(change):
    state = AppState("s")
    state.set_variable("cart", {"items": [2]})
    with pytest.raises(TypeError, match=r"thaw.*set_variable"):
        change(state.variables["cart"])
    assert state.variables["cart"] == {"items": [2]}


def test_changing_an_object_after_passing_it_in_changes_nothing():
    state, events, cart = AppState("s"), [], {"items": [1]}
    state.subscribe(events.append)
    state.set_variable("cart", cart)
    cart["items"].append(2)
    assert state.variables["cart"] == events[0].value == {"items": [1]}


def test_frozen_values_behave_like_plain_ones():
    plain = {"a": [1, {"b": None}]}
    value = stored(plain)
    assert json.dumps(value) == json.dumps(plain)
    assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == plain
    thawed = thaw(value)
    thawed["a"][1]["b"] = 2
    assert (type(thawed), type(thawed["a"]), value) == (dict, list, plain)


@seeded
@given(json_values)
def test_json_text_is_exact(value):
    assert repr(load_json(dump_json(value))) == repr(value)


@pytest.mark.parametrize("text", ["NaN", "[Infinity]", "{", b"\xff", "[" * 100_000, "1" * 5000])
def test_bad_json_is_refused(text):
    with pytest.raises(InvalidValueError, match="JSON"):
        load_json(text)
