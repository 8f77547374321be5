"""Chat Completions requests."""

import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from statebus import ImageBlock, Message, ThinkingBlock, ToolUseBlock
from statebus.errors import FormatError
from statebus.formats import anthropic, openai_chat
from tests.formats.support import round_trip, valid

ASK = {"role": "user", "content": "Hi"}
PART = {"type": "text", "text": "a"}
CUSTOM = {"id": "c", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
LEGACY = [
    {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
    {"role": "function", "name": "f", "content": "1"},
]


def call(id="c", arguments="{}", **fields):
    return {
        "id": id,
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
        **fields,
    }


def calls(*items, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(items), **fields}


def tool(content="1", id="c", **fields):
    return {"role": "tool", "tool_call_id": id, "content": content, **fields}


@pytest.mark.parametrize(
    "messages",
    [
        [
            {"role": "developer", "content": "D"},
            ASK | {"name": "ann"},
            {"role": "system", "content": [PART]},
        ],
        [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}],
        [{"role": "user", "content": [PART]}, {"role": "assistant", "content": [PART, PART]}],
        [
            {
                "role": "user",
                "content": [PART | {"cache_control": {}}, {"type": "input_audio", "x": 1}],
            }
        ],
        [
            {
                "role": "user",
                "content": [{"type": "image", "url": "u"}, {"type": "file", "file": {}}],
            }
        ],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "u"}]}],
        [
            {
                "role": "user",
                "content": [
                    {
                        "type": "image_url",
                        "image_url": {"url": "data:image/png;base64,AA", "detail": "low"},
                    }
                ],
            }
        ],
        [{"role": "assistant", "content": None, "refusal": "No"}],
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}],
        [{"role": "assistant", "audio": {"id": "a"}}],
        [{"role": "assistant", "content": "a", "tool_calls": None, "function_call": None}],
        [{"role": "assistant", "content": None, "reasoning_content": "Hm"}],
        [calls(call(), reasoning_content="Hm", reasoning="Hm"), tool()],
        [{"role": "assistant", "tool_calls": [call()]}, tool("", name="f")],
        [calls(call(), content=""), tool(None)],
        [calls(call(index=0, extra_content={"google": {}})), tool([PART])],
        [calls(call()), tool([PART, {"type": "image_url", "image_url": {"url": "u"}}])],
        [calls(call()), tool(), calls(call(), call()), tool("2"), tool("3")],
        [calls(call("x" * 300)), tool(id="x" * 300)],
        [calls({"id": "c", "function": {"name": "f", "arguments": "{}", "x": 1}}), tool([])],
        [calls(CUSTOM), tool()],
        LEGACY,
        [tool()],
    ],
)
def test_a_request_comes_back_as_it_was(messages):
    assert round_trip(openai_chat, messages) == {"messages": messages}


@pytest.mark.parametrize(
    "arguments",
    ["", " ", '{ "a" :1.0,\n"a": 1e2 }', '{"a": "\\u00e9\\ud800"}', '{"a": ', "[1]", '{"a": NaN}'],
)
def test_arguments_come_back_byte_for_byte(arguments):
    messages = [calls(call(arguments=arguments)), tool()]
    assert round_trip(openai_chat, messages) == {"messages": messages}


def test_plain_messages_carry_no_extra():
    messages = openai_chat.from_request([ASK, calls(call()), tool(), calls(call(), content="a")])
    assert not any(m.extra or any(block.extra for block in m.content) for m in messages)


def test_custom_and_legacy_calls_are_calls_like_any_other():
    messages = openai_chat.from_request([ASK, calls(CUSTOM), tool(), *LEGACY])
    assert [c.input for m in messages for c in m.tool_calls] == [{"input": "SELECT 1"}, {}]
    assert len(valid(anthropic, messages)["messages"]) == 5


def test_sdk_objects_read_like_dicts_without_the_sdks_own_fields():
    entry = calls(call(arguments='{"parsed": 1}'))
    parsed = ParsedChatCompletionMessage.model_validate(entry | {"parsed": None})
    parsed.tool_calls[0].function.parsed_arguments = {"parsed": 1}
    for message in (ChatCompletionMessage(**entry), parsed):
        assert round_trip(openai_chat, [message]) == {"messages": [entry]}


def test_an_empty_list_of_calls_is_not_sent():
    messages = openai_chat.from_request([ASK, calls(content="a")])
    assert valid(openai_chat, messages)["messages"][1] == {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(("before", "after"), [('{"n": 1}', {"n": True}), ("{", {"n": 1})])
def test_an_edited_input_is_sent_instead_of_the_old_arguments(before, after):
    (message,) = openai_chat.from_request([calls(call(arguments=before))])
    edited = message.replace(content=message.tool_calls[0].replace(input=after))
    (read,) = openai_chat.from_request(openai_chat.to_request([edited]))
    assert repr(read.tool_calls[0].input) == repr(after)


def test_edited_content_is_sent_whatever_form_the_old_had():
    reply, result = openai_chat.from_request([calls(call(), refusal="Secret"), tool(None)])
    reply = reply.replace(content=["New", *reply.tool_calls])
    result = result.replace(content=result.content[0].replace(content="Filled"))
    request = valid(openai_chat, [reply, result])
    assert request["messages"] == [calls(call(), content="New"), tool("Filled")]


def test_images_from_tools_follow_all_the_results():
    messages = [
        Message.assistant([ToolUseBlock("f", id="a"), ToolUseBlock("f", id="b")]),
        Message.tool_result("a", ImageBlock("https://example.com/a.png")),
        Message.tool_result("b", "2"),
    ]
    written = valid(openai_chat, messages)["messages"]
    assert [message["role"] for message in written] == ["assistant", "tool", "tool", "user"]
    assert written[3]["content"][1]["image_url"] == {"url": "https://example.com/a.png"}


def test_a_reply_of_only_thinking_is_left_out():
    messages = [Message.user("Hi"), Message.assistant(ThinkingBlock("Hm"), interrupted=True)]
    assert valid(openai_chat, messages) == {"messages": [ASK]}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (None, "must be an object, not null"),
        ({"role": "robot", "content": "x"}, "the role 'robot'"),
        ({"role": "user", "content": 5}, "'content'"),
        ({"role": "tool", "content": "x"}, "'tool_call_id' is missing"),
        (calls(call(arguments={})), "'arguments' must be a string, not dict"),
        ({"role": "user", "content": [{"type": "tool_result"}]}, "formats.anthropic"),
    ],
)
def test_a_malformed_message_is_named(entry, cause):
    with pytest.raises(FormatError, match=rf"messages\[1\]: .*{cause}"):
        openai_chat.from_request([ASK, entry])
