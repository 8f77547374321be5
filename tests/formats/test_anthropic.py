"""Anthropic requests."""

import pytest
from anthropic.types import Message as Response
from anthropic.types import TextBlock as SdkText
from anthropic.types import ToolUseBlock as SdkCall

from statebus import ImageBlock, Message, OpaqueBlock, TextBlock, ThinkingBlock, ToolUseBlock
from statebus.errors import FormatError
from statebus.formats import anthropic
from tests.formats.support import round_trip, valid

CACHE = {"cache_control": {"type": "ephemeral"}}
ASK = {"role": "user", "content": "Hi"}
USE = {"type": "tool_use", "id": "t1", "name": "f", "input": {"n": 2**70, "$date": "x"}}


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.mark.parametrize(
    "body",
    [
        {"system": "Be brief", "messages": [ASK]},
        {"system": [text("One")], "messages": [said("user", text("Hi"))]},
        {"system": [text("One"), text("Two", **CACHE)], "messages": [ASK, ASK]},
        {"messages": [ASK, {"role": "system", "content": "Now"}, said("assistant", text("Ok"))]},
        {"messages": [{"role": "assistant", "content": "Welcome"}, ASK]},
        {"messages": [ASK, {"role": "assistant", "content": "Done\n"}]},
        {"messages": [ASK, {"role": "assistant", "content": ""}]},
        {"messages": [ASK, said("assistant")]},
        {"messages": [ASK | {"future": [1]}]},
        {"messages": [said("user", text("a", citations=None, extra=1), {"type": "new", "x": {}})]},
        {"messages": [said("user", {"type": "image", "source": {"type": "file", "file_id": "f"}})]},
        {
            "messages": [
                said("user", {"type": "image", "source": {"type": "url", "url": "u", "x": 1}})
            ]
        },
        {
            "messages": [
                ASK,
                said("assistant", {"type": "thinking", "thinking": "", "signature": "s"}),
            ]
        },
        {"messages": [ASK, said("assistant", USE | {"key": "k", "arguments": "theirs"})]},
    ],
)
def test_a_request_comes_back_as_it_was(body):
    assert round_trip(anthropic, body) == body


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"content": None},
        {"content": ""},
        {"content": []},
        {"content": "x", "is_error": False},
        {"content": "x", "is_error": None},
        {"is_error": True},
        {"content": "x", "status": "failed"},
        {"content": [text("x", **CACHE), {"type": "tool_reference", "tool_name": "g"}], **CACHE},
    ],
)
def test_a_result_comes_back_as_it_was(fields):
    result = {"type": "tool_result", "tool_use_id": "t1", **fields}
    for tail in ([said("user", result, text("Go on"))], [said("user", result), ASK]):
        body = {"messages": [ASK, said("assistant", USE), *tail]}
        assert round_trip(anthropic, body) == body


def test_plain_messages_carry_no_extra():
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "x"}
    body = {
        "system": "S",
        "messages": [ASK, said("assistant", text("a"), USE), said("user", result)],
    }
    messages = anthropic.from_request(body)
    assert [m.role for m in messages] == ["system", "user", "assistant", "user"]
    assert not any(m.extra or any(block.extra for block in m.content) for m in messages)


def test_sdk_objects_read_like_dicts():
    blocks = [SdkText(type="text", text="a"), SdkCall(**USE)]
    body = {"messages": [ASK, said("assistant", text("a"), USE)]}
    assert round_trip(anthropic, [ASK, said("assistant", *blocks)]) == body
    usage = {"input_tokens": 3, "output_tokens": 4}
    fields = {"id": "m", "type": "message", "model": "c", "stop_reason": "tool_use", "usage": usage}
    response = Response(role="assistant", content=blocks, **fields)
    assert round_trip(anthropic, [ASK, response]) == body
    (message,) = anthropic.from_request([response])
    assert (message.source.model, message.usage.total_tokens) == ("c", 7)


def test_results_are_gathered_into_the_next_message():
    first, second = ToolUseBlock("f", id="a"), ToolUseBlock("f", id="b")
    messages = [
        Message.user("Hi"),
        Message.assistant([first, second]),
        Message.tool_result("b", "2"),
        Message.user("Hurry"),
        Message.tool_result("a", "", is_error=True),
    ]
    *_, results, last = valid(anthropic, messages)["messages"]
    assert [(r["tool_use_id"], r["content"]) for r in results["content"]] == [
        ("b", "2"),
        ("a", "Error"),
    ]
    assert last == {"role": "user", "content": "Hurry"}


def test_blank_text_and_unsigned_thinking_are_left_out():
    messages = [
        Message.system(" "),
        Message.user(["", "Hi"]),
        Message.assistant([ThinkingBlock("Hm"), "\n"]),
        Message.assistant([ThinkingBlock("Hm"), "So "]),
    ]
    assert valid(anthropic, messages) == {"messages": [ASK, {"role": "assistant", "content": "So"}]}


@pytest.mark.parametrize("how", [{"interrupted": True}, {"stop_reason": "max_tokens"}])
def test_a_reply_cut_short_loses_what_it_had_only_begun(how):
    search = OpaqueBlock("server_tool_use", extra={"id": "s", "name": "web_search", "input": {}})
    reply = Message.assistant(["Looking", search, ThinkingBlock("Hm", "sig")], **how)
    request = valid(anthropic, [Message.user("Hi"), reply, Message.user("Stop")])
    assert request["messages"][1] == {"role": "assistant", "content": "Looking"}


def test_system_messages_open_the_request_or_stay_in_place_as_user_text():
    messages = [Message.system("A"), Message.system("B"), Message.user("Hi"), Message.system("C")]
    assert valid(anthropic, messages) == {
        "system": [text("A"), text("B")],
        "messages": [ASK, {"role": "user", "content": "<system>C</system>"}],
    }


def test_an_inline_system_message_that_lost_its_place_becomes_user_text():
    messages = anthropic.from_request([ASK, {"role": "system", "content": "Now"}])
    assert valid(anthropic, [*messages, Message.user("Hi")])["messages"][1]["role"] == "user"


def test_a_history_that_the_assistant_opens_gets_a_user_message_first():
    request = valid(anthropic, [Message.assistant("Welcome"), Message.user("Hi")])
    assert [message["role"] for message in request["messages"]] == ["user", "assistant", "user"]


def test_images_take_a_form_that_the_api_knows():
    images = [
        ImageBlock("data:image/jpg;base64,AAAA"),
        ImageBlock(data=b"x", media_type="image/bmp"),
    ]
    jpeg, bitmap = valid(anthropic, [Message.user(images)])["messages"][0]["content"]
    assert jpeg["source"] == {"type": "base64", "media_type": "image/jpeg", "data": "AAAA"}
    assert "image left out" in bitmap["text"]


def test_a_request_can_be_changed_without_touching_the_messages():
    messages = [Message.assistant([TextBlock("a", extra=CACHE), ToolUseBlock("f", {"n": [1]})])]
    blocks = anthropic.to_request(messages)["messages"][0]["content"]
    blocks[0]["cache_control"]["ttl"] = "1h"
    blocks[1]["input"]["n"].append(2)
    assert messages[0].tool_calls[0].input == {"n": [1]}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("Hi", "must be an object, not str"),
        ({"role": "tool", "content": "x"}, "the role 'tool'"),
        ({"role": "user"}, "'content'"),
        (said("user", {"text": "x"}), "'type' is missing"),
        (said("user", USE), "needs role 'assistant'"),
        (said("assistant", USE | {"input": "{}"}), "'input' must be an object"),
        (said("assistant", USE | {"input": {"n": float("nan")}}), "not a finite number"),
    ],
)
def test_a_malformed_message_is_named(entry, cause):
    with pytest.raises(FormatError, match=rf"messages\[1\]: .*{cause}"):
        anthropic.from_request({"system": "S", "messages": [ASK, entry]})


REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
EFFORT = {"role": "system", "output_config": {"effort": "low"}}
REPLY = {"role": "assistant", "content": "Ok"}


@pytest.mark.parametrize(
    "messages",
    [
        [EFFORT, ASK, REPLY, EFFORT | {"content": []}, ASK, EFFORT | {"content": None}],
        [
            ASK,
            said("system", text("a"), REMOVAL) | {"clear_at": "never"},
            EFFORT,
            said("system", REMOVAL),
            REPLY,
        ],
    ],
)
def test_system_messages_that_may_stand_come_back_as_they_were(messages):
    assert valid(anthropic, anthropic.from_request(messages)) == {"messages": messages}


def test_a_misplaced_system_message_loses_neither_its_settings_nor_its_changes_of_tools():
    misplaced = said("system", text("Now"), REMOVAL) | EFFORT | {"clear_at": "never"}
    passed = {"role": "system", "content": "Only then", "clear_at": "next_user_message"}
    messages = anthropic.from_request([ASK, misplaced, passed, ASK, REPLY])
    assert valid(anthropic, messages)["messages"] == [
        ASK,
        EFFORT | {"content": []},
        {"role": "user", "content": "<system>Now</system>"},
        ASK,
        said("system", REMOVAL),
        REPLY,
    ]


def test_of_two_results_in_a_row_for_one_call_only_the_later_is_sent():
    results = [
        {"type": "tool_result", "tool_use_id": "t1", "status": s} for s in ("running", "completed")
    ]
    messages = anthropic.from_request(
        [ASK, said("assistant", USE), *(said("user", r) for r in results)]
    )
    assert valid(anthropic, messages)["messages"][2:] == [said("user", results[1])]
