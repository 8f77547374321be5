"""Responses requests."""

import json

import pytest
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from statebus import Message, StateBus, TextBlock, ThinkingBlock
from statebus.errors import FormatError
from statebus.formats import openai_responses as responses
from tests.formats.support import round_trip, valid

ASK = {"role": "user", "content": "Hi"}
SUMMARY = [{"type": "summary_text", "text": "One\n\nmore"}, {"type": "summary_text", "text": "Two"}]
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {}}
CUSTOM = {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"}


def reasoning(id="rs_1", **fields):
    return {"type": "reasoning", "id": id, "summary": SUMMARY, **fields}


def call(call_id="c", **fields):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{ }", **fields}


def output(value="1", call_id="c", **fields):
    return {"type": "function_call_output", "call_id": call_id, "output": value, **fields}


def text(value="a", **fields):
    return {"type": "output_text", "text": value, "annotations": [], **fields}


def said(*parts, id="msg_1", **fields):
    head = {"type": "message", "id": id, "role": "assistant", "status": "completed"}
    return {**head, "content": list(parts), **fields}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def without(message, kind):
    return message.replace(content=[block for block in message.content if block.type != kind])


@pytest.mark.parametrize(
    "body",
    [
        {"input": "Hi"},
        {"instructions": "", "input": "Hi"},
        {"instructions": "I", "input": [{"role": "system", "content": "S"}, ASK]},
        {"input": [{"role": "system", "content": "S"}, ASK | {"type": "message"}]},
        {"input": [{"role": "developer", "content": [{"type": "input_text", "text": "D"}]}]},
        {"input": [user({"type": "input_image", "image_url": "data:image/png;base64,AA"})]},
        {
            "input": [
                user({"type": "input_image", "file_id": "f", "detail": "auto", "image_url": None})
            ]
        },
        {"input": [user({"type": "input_file", "file_id": "f"}, {"type": "text", "text": "a"})]},
        {"input": [{"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {
            "input": [
                {"role": "assistant", "content": [text()]},
                {"role": "assistant", "content": "b", "phase": "commentary"},
            ]
        },
        {
            "input": [
                said(text(), text("", logprobs=[1])),
                said({"type": "refusal", "refusal": "No"}, id="m2"),
                said(id="m3"),
            ]
        },
        {"input": [said({"type": "output_audio", "data": "x"}, text(annotations=[{"url": "u"}]))]},
        {
            "input": [
                reasoning(encrypted_content=None),
                reasoning("rs_2", encrypted_content="e"),
                SEARCH,
            ]
        },
        {"input": [reasoning(content=[{"type": "reasoning_text", "text": ""}]), said(text())]},
        {"input": [ASK, reasoning(), ASK]},
        {"input": [call(id="fc_1", namespace="n"), ASK, output(id="o", status="completed")]},
        {"input": [call(), output(), call(), output([{"type": "input_text", "text": "2"}])]},
        {"input": [CUSTOM, output(type="custom_tool_call_output")]},
        {
            "input": [
                output(type="custom_tool_call_output"),
                {"type": "function_call_output", "output": ""},
            ]
        },
        {"input": [{"id": "msg_9"}, {"type": "mcp_approval_response", "approve": True}]},
    ],
)
def test_a_request_comes_back_as_it_was(body):
    assert round_trip(responses, body) == body


def test_the_items_of_one_response_are_one_message():
    items = [ASK, reasoning(encrypted_content="e"), said(text()), call(), call("d"), output()]
    ask, reply, result = responses.from_request(items)
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (reply.content[0].thinking, reply.content[0].signature) == ("One\n\nmore\n\nTwo", "e")
    assert not (ask.extra or result.extra or result.content[0].extra)


def test_reasoning_without_encrypted_content_is_signed_by_its_id():
    assert responses.from_request([reasoning(), call()])[0].content[0].signature == "rs_1"


def test_sdk_objects_read_like_dicts():
    items = [ResponseOutputMessage(**said(text())), ResponseFunctionToolCall(**call())]
    assert round_trip(responses, items) == {"input": [said(text()), call()]}


def test_items_whose_reasoning_is_gone_are_sent_without_their_ids():
    items = [reasoning(), SEARCH, said(text(), phase="commentary"), call(id="fc_1"), output()]
    reply, result = responses.from_request(items)
    assert valid(responses, [without(reply, "thinking"), result])["input"] == [
        {"role": "assistant", "content": "a", "phase": "commentary"},
        call(),
        output(),
    ]


def test_reasoning_goes_when_the_item_after_it_has_gone():
    items = [reasoning(), reasoning("rs_2"), said(text(" ")), call(id="fc_1"), output()]
    reply, result = responses.from_request(items)
    assert valid(responses, [without(reply, "text"), result])["input"] == [call(), output()]
    only_reasoning = without(without(reply, "text"), "tool_use")
    assert valid(responses, [Message.user("Hi"), only_reasoning])["input"] == [ASK]


def test_text_that_never_got_its_item_does_not_hold_reasoning():
    (reply,) = responses.from_request([reasoning(), said(text())])
    cut = reply.replace(content=[reply.content[0], TextBlock("a"), ThinkingBlock("Hm")])
    assert valid(responses, [cut])["input"] == [{"role": "assistant", "content": "a"}]


def test_nothing_that_quotes_edited_text_is_sent():
    secret = [{"type": "summary_text", "text": "secret"}]
    items = [reasoning(summary=secret), said(text("secret", logprobs=[{"token": "secret"}]))]
    (reply,) = responses.from_request(items)
    thinking, answer = reply.content
    for blocks in ([thinking.replace(thinking="hidden")], []):
        edited = reply.replace(content=[*blocks, answer.replace(text="hidden")])
        assert "secret" not in json.dumps(valid(responses, [edited]))
    (reply,) = responses.from_request(items[1:])
    edited = reply.replace(content=reply.content[0].replace(text="hidden"))
    assert valid(responses, [edited])["input"] == [said(text("hidden", logprobs=[]))]


def test_a_result_takes_the_kind_of_its_call():
    messages = [*responses.from_request([CUSTOM]), Message.tool_result("c", "1")]
    assert valid(responses, messages)["input"][1] == output(type="custom_tool_call_output")


def test_a_string_input_becomes_a_list_as_the_history_grows():
    messages = [Message.system("S"), *responses.from_request("Hi"), Message.assistant(["a", "b"])]
    assert valid(responses, messages) == {
        "instructions": "S",
        "input": [ASK, {"role": "assistant", "content": "ab"}],
    }


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({}, "'role' is missing"),
        ({"role": "tool", "content": "x"}, "the role 'tool'"),
        ({"type": "function_call", "name": "f", "arguments": "{}"}, "'call_id' is missing"),
        (reasoning([], encrypted_content="e"), "'id' must be a string"),
        (output({"n": 1}), "'output'"),
        (reasoning(summary="Hm"), "'summary'"),
    ],
)
def test_a_malformed_item_is_named(item, cause):
    with pytest.raises(FormatError, match=rf"input\[1\]: .*{cause}"):
        responses.from_request([ASK, item])


PROGRAM = {"type": "program", "id": "p", "call_id": "p1", "code": "f()", "fingerprint": "x"}
CALLER = {"caller": {"type": "program", "caller_id": "p1"}}


def test_the_output_for_a_programs_call_names_the_program():
    messages = [*responses.from_request([PROGRAM, call(**CALLER)]), Message.tool_result("c", "1")]
    assert valid(responses, messages)["input"][2] == output(**CALLER)


def test_a_call_that_needs_its_lost_reasoning_goes_with_its_output():
    done = {"type": "program_output", "id": "po", "call_id": "p1"}
    items = [reasoning(), PROGRAM, call(id="fc", **CALLER), output(**CALLER), done]
    reply, *results = responses.from_request(items)
    assert valid(responses, [without(reply, "thinking"), *results])["input"] == [call(), output()]


def test_a_request_to_compact_is_sent_only_as_the_last_item():
    trigger = {"type": "compaction_trigger"}
    assert round_trip(responses, [ASK, trigger, ASK, trigger]) == {"input": [ASK, ASK, trigger]}


def test_an_item_with_a_malformed_id_comes_back_and_spoils_no_request():
    odd = reasoning(id={"not": "text"})
    messages = [responses.from_item(item) for item in (odd, ASK)]
    assert responses.to_items(messages) == [odd, ASK]
    assert responses.to_request(messages)["input"] == [ASK]


def test_an_item_that_contains_itself_is_refused():
    item = {"type": "odd"}
    item["inner"] = item
    with pytest.raises(FormatError, match="the item: nested too deeply"):
        responses.from_item(item)


@pytest.mark.anyio
async def test_items_have_marks_for_what_was_erased_without_being_asked():
    output = {"type": "custom_tool_call_output", "call_id": "c", "output": "1"}
    async with StateBus() as bus:
        session = bus.session("s")
        for message in responses.from_request([ASK, reasoning(), CUSTOM, output]):
            await session.add_message(message)
        await session.erase((await session.snapshot()).messages[0].id)
        messages = (await session.snapshot()).messages
    mark = {"role": "user", "content": "[This message was erased.]"}
    assert responses.to_items(messages) == [mark, CUSTOM, output]


@pytest.mark.anyio
@pytest.mark.parametrize("place", [1, 2])
async def test_erasing_half_of_a_hosted_tool_search_takes_the_other_half(place):
    search = [{"type": f"tool_search_{half}", "call_id": None} for half in ("call", "output")]
    async with StateBus() as bus:
        session = bus.session("s")
        for message in responses.from_request([ASK, *search, ASK]):
            await session.add_message(message)
        await session.erase((await session.snapshot()).messages[place].id)
        assert "tool_search" not in str(responses.to_request((await session.snapshot()).messages))
