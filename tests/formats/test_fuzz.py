"""Damaged requests and streams raise only statebus errors. STATEBUS_FUZZ_EXAMPLES tries more."""

import copy
import json
import os

import anyio
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from statebus import ImageBlock, Message, MessageWindow, OpaqueBlock, ThinkingBlock, ToolUseBlock
from statebus.errors import FormatError, InvalidValueError, StreamError
from statebus.formats import gemini, openai_responses
from tests.formats.streams import REPLIES, gemini_stream, recorded, responses_items
from tests.formats.support import FORMATS, stored, valid
from tests.formats.test_gemini import IN_PIECES, PICTURE

every_format = pytest.mark.parametrize("module", FORMATS.values(), ids=FORMATS)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("STATEBUS_FUZZ_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
CALLS = [("a", "f", {"n": 1}), ("b", "g", {})]
WORDS = st.sampled_from(
    """type text role content user assistant system developer tool function custom id index name
    input output summary reasoning refusal image thinking tool_use tool_result message function_call
    tool_calls source url error usage status extra anthropic openai_chat openai_responses
    model parts thought thoughtSignature functionCall functionResponse args response inlineData
    fileData mimeType uri partialArgs jsonPath willContinue finishReason promptFeedback call_id
    """.split()  # noqa: SIM905
)
SCALARS = st.sampled_from([None, True, 0, 1, -1, 2**70, 0.5, float("nan"), "", " ", "\0", "\ud800"])
JUNK = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@st.composite
def damaged(draw, value):
    value = json.loads(json.dumps(value))
    for _ in range(draw(st.integers(1, 3))):
        if not (places := list(slots(value))):
            break
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        action = draw(st.sampled_from(["replace", "replace", "delete", "add"]))
        if action == "delete":
            del holder[key]
        elif action == "replace":
            holder[key] = draw(JUNK)
        elif isinstance(holder, dict):
            holder[draw(WORDS)] = draw(JUNK)
        else:
            holder.insert(draw(st.integers(0, len(holder))), copy.deepcopy(holder[key]))
    return value


def conversation():
    image = ImageBlock(data=b"x", media_type="image/png")
    return [
        Message.system("Be brief"),
        Message.user(["Look", image, OpaqueBlock("document")]),
        *openai_responses.from_request(responses_items("Hello", *CALLS)),
        Message.tool_result("a", ["1", image]),
        Message.tool_result("b", "2", is_error=True),
        Message.assistant([ThinkingBlock("Hm", "sig"), "Done"]),
    ]


@every_format
@seeded
@given(data=st.data())
def test_a_damaged_request_is_refused_or_can_be_stored_and_written(module, data):
    try:
        messages = module.from_request(data.draw(damaged(module.to_request(conversation()))))
    except FormatError:
        return
    assert stored(messages) == messages
    for target in FORMATS.values():
        json.dumps(target.to_request(messages), allow_nan=False)


STREAMS = {name: (module, REPLIES[module]("Hello!", *CALLS)) for name, module in FORMATS.items()}
STREAMS["vertex"] = gemini, gemini_stream([*IN_PIECES, PICTURE, {"executableCode": {"code": "1"}}])


@pytest.mark.parametrize(("module", "whole"), STREAMS.values(), ids=STREAMS)
@seeded
@given(data=st.data())
def test_a_damaged_stream_gives_a_message_or_one_of_our_errors(module, whole, data):
    events = data.draw(damaged(whole))
    outcome, state = anyio.run(recorded, module, events)
    assert isinstance(outcome, Message | FormatError | StreamError)
    assert state.draft is None
    for target in FORMATS.values():
        json.dumps(target.to_request(MessageWindow().select(state)), allow_nan=False)


@seeded
@given(damaged(openai_responses.to_items(conversation())))
def test_damaged_items_are_refused_or_come_back_exactly(items):
    messages = []
    try:
        for item in items:
            after = messages[-1] if messages else None
            messages.append(openai_responses.from_item(item, previous=after))
    except (FormatError, InvalidValueError):
        return
    written = openai_responses.to_items(stored(messages))
    if all(items) and "\\ud800" not in json.dumps(items):  # A lone surrogate cannot be stored.
        assert written == items
    for target in FORMATS.values():
        json.dumps(target.to_request(messages), allow_nan=False)


TEXTS = st.sampled_from(["", " ", "a", "b\n"])
ASIDES = st.sampled_from(
    [ThinkingBlock("Hm"), ThinkingBlock("", "sig"), ImageBlock("https://example.com/a.png")]
)
BLOCKS = st.lists(TEXTS | ASIDES, max_size=3)


@st.composite
def built_by_hand(draw):
    messages = []
    for role in draw(st.lists(st.sampled_from(["user", "assistant", "system"]), max_size=6)):
        ids = st.lists(st.sampled_from(["a", "b", "a.b", "x" * 70]), max_size=3)
        calls = [ToolUseBlock("f", id=id) for id in draw(ids)] if role == "assistant" else []
        message = Message(role, draw(BLOCKS) + calls, interrupted=draw(st.booleans()))
        results = [
            Message.tool_result(call, draw(TEXTS | ASIDES), is_error=draw(st.booleans()))
            for call in message.tool_calls
        ]
        messages += [message, *draw(st.permutations([*results, Message.user(draw(TEXTS))]))]
    return [*messages, Message.user("Go on")]


@seeded
@given(built_by_hand())
def test_any_answered_history_built_by_hand_is_valid_for_every_provider(messages):
    for module in FORMATS.values():
        request = valid(module, messages)
        assert module.to_request(module.from_request(request)) == request
