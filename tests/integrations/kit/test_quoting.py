"""Records that quote the transcript, and a transcript in a model's order."""

import json

from hypothesis import given
from hypothesis import strategies as st

from statebus import AppState, ImageBlock, Message, ThinkingBlock, ToolResultBlock, ToolUseBlock
from statebus.integrations.kit import arrange_for_model, restore_content, strip_content

WORDS = st.sampled_from(["", "text", "content", "args", "$quote", "itself", "[1]", "{}"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | st.just(1.0) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(DATA, st.lists(WORDS, max_size=3), st.dictionaries(WORDS, DATA, max_size=2))
def test_any_data_comes_back_exactly_through_json(data, texts, input):
    reply = Message.assistant([*texts, ToolUseBlock("f", input)])
    for message in reply, Message.tool_result("c", json.dumps(data)):
        whole = {"content": data, "args": input, "text": texts}
        assert repr(
            restore_content(json.loads(json.dumps(strip_content(whole, message))), message)
        ) == repr(whole)


def test_each_kind_of_content_is_left_out():
    call = ToolUseBlock("f").with_arguments('{"city": "Oslo"}')
    image = ImageBlock(data=b"Oslo", media_type="image/png")
    reply = Message.assistant([ThinkingBlock("Oslo?"), "In Oslo", call, image])
    data = [
        {"thinking": "Oslo?", "content": ["In Oslo"], "data": b"Oslo", "base64": image.data},
        {"args": {"city": "Oslo"}, "arguments": '{"city": "Oslo"}'},
    ]
    result, output = Message.tool_result("c", {"at": "Oslo"}), {"output": {"at": "Oslo"}}
    assert "Oslo" not in repr([strip_content(data, reply), strip_content(output, result)])
    assert restore_content(strip_content(data, reply), reply) == data


def test_an_edit_reaches_the_content_and_nothing_else():
    message = Message.assistant([ThinkingBlock("Hm"), "text", ToolUseBlock("f", id="c")])
    data = strip_content({"type": "text", "text": "text", "thinking": "Hm", "args": {}}, message)
    edited = Message.assistant(["***", ToolUseBlock("f", {"n": 1}, id="c")])
    assert restore_content(data, edited) == {
        "type": "text",
        "text": "***",
        "thinking": "",
        "args": {"n": 1},
    }


def test_results_follow_their_calls_and_a_cut_message_can_be_found():
    state = AppState("a")
    for message in (
        Message.assistant([ToolUseBlock("f", id="1"), ToolUseBlock("f", id="2")], id="calls"),
        Message.assistant("Meanwhile", id="aside"),
        Message.user([ToolResultBlock("2", "two"), ToolResultBlock("1", "one")], id="both"),
    ):
        state.add_message(message)
    shape = [(m.id, [r.text for r in m.tool_results]) for m in arrange_for_model(state.messages)]
    assert shape == [("calls", []), ("both", ["two"]), ("both", ["one"]), ("aside", [])]
    state.rewind("calls")
    assert (state.find_message("aside").text, state.find_message("none")) == ("Meanwhile", None)


def test_an_edit_of_a_calls_input_replaces_its_quoted_arguments():
    call = ToolUseBlock("pay").with_arguments('{"amount":1}')
    message = Message.assistant([call])
    kept = strip_content({"args": '{"amount":1}'}, message)
    edited = message.replace(content=[call.replace(input={"amount": 2})])
    assert restore_content(kept, message) == {"args": '{"amount":1}'}
    assert restore_content(kept, edited) == {"args": '{"amount": 2}'}
