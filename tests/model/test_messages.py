import functools
import json
import operator
import pickle
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from statebus import (
    Block,
    ImageBlock,
    Message,
    OpaqueBlock,
    Source,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
)
from statebus.errors import InvalidValueError
from statebus.events import Event, MessageAdded
from tests.strategies import json_values, keys, seeded, values

extras = st.dictionaries(keys | st.sampled_from(["text", "id", "input"]), values, max_size=2)
text = st.text(max_size=8)
plain_blocks = (
    st.builds(TextBlock, text, extra=extras)
    | st.builds(ThinkingBlock, text, st.none() | text, extra=extras)
    | st.builds(ImageBlock, data=st.binary(max_size=8), media_type=st.just("image/png"))
    | st.builds(OpaqueBlock, st.just("document"), extra=extras)
)
calls = st.builds(ToolUseBlock, text, st.dictionaries(keys, json_values, max_size=2), extra=extras)
results = st.builds(
    ToolResultBlock, st.just("c1"), text | st.lists(plain_blocks, max_size=2), extra=extras
)
messages = st.builds(
    Message.assistant, st.lists(plain_blocks | calls, max_size=3), metadata=extras, extra=extras
) | st.builds(Message.user, st.lists(plain_blocks | results, max_size=3))


@seeded
@given(messages)
def test_a_message_survives_json_and_pickle(message):
    again = Message.from_dict(json.loads(json.dumps(message.to_dict())))
    assert again == message == pickle.loads(pickle.dumps(message))
    assert [call.key for call in again.tool_calls] == [call.key for call in message.tool_calls]


def test_creating_mints_an_id_and_replacing_keeps_it():
    first, second = Message.user("Hi"), Message.user("Hi")
    changed = first.replace(content="Bye")
    assert first.id != second.id
    assert (changed.id, changed.text, first.text) == (first.id, "Bye", "Hi")
    assert Message.system("x", id="mine").id == "mine"


def test_a_message_is_frozen():
    message = Message.user("Hi", metadata={"tags": ["a"]})
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        message.role = "system"
    with pytest.raises(TypeError):
        message.metadata["tags"].append("b")


def test_each_role_has_its_source():
    made = [Message.user("a"), Message.assistant("a"), Message.system("a")]
    assert [message.source.kind for message in made] == ["user", "model", "system"]
    result = Message.tool_result("c1", "ok")
    assert (result.role, result.source) == ("user", Source("tool", call_id="c1"))


def test_calls_with_one_id_get_different_keys():
    call = ToolUseBlock(name="search", input={"q": "otters"}, id="same")
    first, second = Message.assistant([call, call]), Message.assistant([call])
    reused = Message.assistant(first.content)
    keys = [call.key for message in (first, second, reused) for call in message.tool_calls]
    assert len(set(keys)) == 5
    assert first.tool_calls[0] == call


def test_replacing_content_keeps_the_keys_of_calls_that_stay():
    message = Message.assistant([ToolUseBlock("a"), ToolUseBlock("b")])
    kept = message.tool_calls[1]
    new, same = message.replace(content=[ToolUseBlock("c"), kept]).tool_calls
    assert same.key == kept.key != new.key


def test_unknown_blocks_and_fields_are_carried_unchanged():
    for data in (
        {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}},
        {"type": "hologram", "depth": [1, {"$ref": "#"}]},
    ):
        assert Block.from_dict(data).to_dict() == data


@pytest.mark.parametrize(
    ("arguments", "input", "readable"),
    [
        ('{"n": 123456789012345678901234567890}', {"n": 123456789012345678901234567890}, True),
        ("", {}, True),
        ('{"city": "Os', {}, False),
        ("[1]", {}, False),
        ('{"x": NaN}', {}, False),
        ('{"x": 1e999}', {}, False),
    ],
)
def test_argument_text_is_kept_as_it_came(arguments, input, readable):
    call = ToolUseBlock("f").with_arguments(arguments)
    assert (call.arguments, call.input, call.input_error is None) == (arguments, input, readable)


@dataclass
class Hit:
    day: date
    price: Decimal


def test_a_result_that_is_not_text_becomes_json():
    result = Message.tool_result("c", {"hits": [Hit(date(2026, 1, 2), Decimal("1.50"))], 3: None})
    expected = {"hits": [{"day": "2026-01-02", "price": "1.50"}], "3": None}
    assert json.loads(result.content[0].content) == expected


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Message("tool", "x"), "role"),
        (lambda: Message.user(None), "a string or a list"),
        (lambda: Message.user([{"type": "text"}]), r"content\[0\]"),
        (lambda: Message.user([ToolUseBlock("f")]), "needs role 'assistant'"),
        (lambda: Message.user("x", id=""), "1 to 256"),
        (lambda: Message.user("x", id="x" * 257), "1 to 256"),
        (lambda: Message.user("x" * (32 * 2**20 + 1)), "limit"),
        (lambda: Message.user("x", timestamp=datetime(2026, 1, 1)), "zone"),
        (lambda: Message.user("x", metadata={"a": {1}}), r"metadata\['a'\]"),
        (lambda: ToolUseBlock("f", {"at": datetime.now(UTC)}), "not JSON"),
        (lambda: Message.tool_result("c", object()), "object is not JSON"),
        (lambda: ImageBlock(), "url= or data="),
        (lambda: Message.from_dict({"role": "user"}), "content"),
    ],
)
def test_a_malformed_message_is_refused(make, complaint):
    with pytest.raises(InvalidValueError, match=complaint):
        make()


def test_both_ways_of_reporting_cached_input_agree():
    within = {
        "prompt_tokens": 100_000,
        "completion_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 90_000},
    }
    beside = {"input_tokens": 10_000, "output_tokens": 7, "cache_read_input_tokens": 90_000}
    expected = Usage(100_000, 7, cache_read_tokens=90_000)
    assert Usage.from_provider(within) == Usage.from_provider(beside) == expected


@pytest.mark.parametrize("path", [("id",), ("timestamp",), ("content", 0, "id")])
def test_reading_an_event_mints_nothing(path):
    data = MessageAdded(Message.assistant(ToolUseBlock("f")), 1, session_id="s", seq=1).to_dict()
    functools.reduce(operator.getitem, path[:-1], data["message"]).pop(path[-1])
    with pytest.raises(InvalidValueError, match=f"'{path[-1]}' is missing"):
        Event.from_dict(data)
