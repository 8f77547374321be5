"""One conversation, as each framework saves it."""

import json
import re
from typing import get_args

import pytest
from anthropic import types as anthropic_types
from anthropic.types import beta
from google.genai.types import Part
from openai.types import chat, responses
from typing_extensions import get_type_hints, is_typeddict

from statebus import AppState, Message
from statebus.formats import anthropic, openai_chat
from statebus.formats.files._content import PROVIDER_FIELDS
from statebus.formats.files._readers.gemini import PART_KEYS
from tests.formats.files.support import (
    CHAT,
    OUTLINE,
    answers,
    assistant,
    outline,
    read,
    read_clean,
    requests,
    save,
    user,
)

ASK, SAY, CITY = "Weather in Tromsø?", "It rains.", {"city": "Oslo"}
LANGCHAIN = [
    ("human", "HumanMessage", {"content": ASK, "additional_kwargs": {}, "name": None}),
    (
        "ai",
        "AIMessage",
        {
            "content": "",
            "additional_kwargs": {"tool_calls": CHAT[1]["tool_calls"], "refusal": None},
            "tool_calls": [{"name": "weather", "args": CITY, "id": "c1", "type": "tool_call"}],
            "invalid_tool_calls": [],
        },
    ),
    ("tool", "ToolMessage", {"content": "rain", "tool_call_id": "c1", "status": "success"}),
    ("ai", "AIMessageChunk", {"content": SAY, "tool_calls": [], "usage_metadata": None}),
]


def with_tool(call, result, first=CHAT[0], last=CHAT[3]):
    return [first, call, result, last]


SAVED = {
    "langchain, messages_to_dict": [{"type": t, "data": d | {"type": t}} for t, _, d in LANGCHAIN],
    "langchain, model_dump": [data | {"type": kind} for kind, _, data in LANGCHAIN],
    "langchain, dumpd": [
        {"lc": 1, "type": "constructor", "id": ["langchain", "schema", name], "kwargs": data}
        for _, name, data in LANGCHAIN
    ],
    "langchain on anthropic": with_tool(
        {
            "type": "ai",
            "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}],
            "tool_calls": [{"name": "weather", "args": CITY, "id": "c1"}],
        },
        {"type": "tool", "content": "rain", "tool_call_id": "c1"},
        ["human", ASK],
    ),
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": ASK},
            {"from": "function_call", "value": '{"name": "weather", "arguments": {"city":"Oslo"}}'},
            {"from": "observation", "value": "rain"},
            {"from": "gpt", "value": SAY},
        ],
        "system": "",
    },
    "autogen 0.2": with_tool(
        CHAT[1] | {"function_call": None},
        {"role": "tool", "content": "", "tool_responses": [CHAT[2]]},
    ),
    "autogen": [
        {"type": "TextMessage", "source": "user", "content": ASK, "models_usage": None},
        {
            "type": "ToolCallRequestEvent",
            "source": "helper",
            "content": [{"id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'}],
        },
        {
            "type": "ToolCallExecutionEvent",
            "source": "helper",
            "content": [{"call_id": "c1", "name": "weather", "content": "rain", "is_error": False}],
        },
        {"type": "TextMessage", "source": "helper", "content": SAY},
    ],
    "ollama": with_tool(
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": CITY}}]},
        {"role": "tool", "content": "rain", "tool_name": "weather"},
    ),
    "legacy functions": with_tool(
        {"role": "assistant", "function_call": CHAT[1]["tool_calls"][0]["function"]},
        {"role": "function", "name": "weather", "content": "rain"},
    ),
    "gemini": {
        "contents": with_tool(
            {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": CITY}}]},
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "weather", "response": "rain"}}],
            },
            {"role": "user", "parts": [{"text": ASK}]},
        )
    },
    "bedrock": with_tool(
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": CITY}}],
        },
        user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "rain"}]}}]),
    ),
    "vercel": with_tool(
        {
            "role": "assistant",
            "content": [
                {"type": "tool-call", "toolCallId": "c1", "toolName": "weather", "input": CITY}
            ],
        },
        {
            "role": "tool",
            "content": [
                {
                    "type": "tool-result",
                    "toolCallId": "c1",
                    "output": {"type": "text", "value": "rain"},
                }
            ],
        },
    ),
    "ag-ui": with_tool(
        {"id": "2", "role": "assistant", "toolCalls": CHAT[1]["tool_calls"]},
        {"id": "3", "role": "tool", "toolCallId": "c1", "content": "rain"},
    ),
    "pydantic ai": [
        {"kind": kind, "parts": [part]}
        for kind, part in [
            ("request", {"part_kind": "user-prompt", "content": ASK}),
            ("response", {"part_kind": "tool-call", "tool_name": "weather", "args": CITY}),
            ("request", {"part_kind": "tool-return", "tool_name": "weather", "content": "rain"}),
            ("response", {"part_kind": "text", "content": SAY}),
        ]
    ],
    "llamaindex": with_tool(
        {
            "role": "assistant",
            "blocks": [],
            "additional_kwargs": {"tool_calls": CHAT[1]["tool_calls"]},
        },
        {
            "role": "tool",
            "blocks": [{"block_type": "text", "text": "rain"}],
            "additional_kwargs": {"tool_call_id": "c1"},
        },
    ),
    "responses items in envelopes": [
        {"type": "response_item", "payload": item}
        for item in with_tool(
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": CITY},
            {"type": "function_call_output", "call_id": "c1", "output": "rain"},
        )
    ],
}


@pytest.mark.parametrize("name", SAVED)
def test_each_framework_gives_the_same_conversation(tmp_path, name):
    messages = read_clean(save(tmp_path, SAVED[name])).messages
    assert outline(messages) == OUTLINE
    state = AppState("s")
    for message in messages:
        state.add_message(message)
    assert not state.open_calls
    roles = [message["role"] for message in anthropic.to_request(messages)["messages"]]
    assert roles == ["user", "assistant", "user", "assistant"]
    wire = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal"}
    assert all(message.keys() <= wire for message in openai_chat.to_request(messages)["messages"])


def test_a_failed_tool_stays_failed(tmp_path):
    result = {"type": "tool", "content": "no such city", "tool_call_id": "c1", "status": "error"}
    messages = read_clean(save(tmp_path, [CHAT[1], result])).messages
    assert outline(messages)[1] == ("user", ("error", "no such city"))


def test_results_with_no_id_go_to_the_call_of_their_name(tmp_path):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "name": name, "content": {"of": name}} for name in "ba"]
    asked, *answered = read_clean(
        save(tmp_path, [{"role": "assistant", "tool_calls": calls}, *results])
    ).messages
    by_id = {m.tool_results[0].tool_use_id: m.tool_results[0].text for m in answered}
    assert [by_id[call.id] for call in asked.tool_calls] == ['{"of":"a"}', '{"of":"b"}']


def test_a_part_of_no_provider_is_reported_and_kept_out_of_requests(tmp_path):
    see, card = {"type": "text", "text": "See"}, {"type": "weather-card", "city": "Oslo"}
    (found,), [(_, text)] = read(save(tmp_path, [user([see, card])]))
    assert openai_chat.to_request(found.messages) == {"messages": [user([see])]}
    assert found.messages[0].metadata == {"part_fields": [{"part": card}]}
    assert "'weather-card' part is no provider's" in text


def test_an_apps_fields_on_a_part_or_an_item_go_to_metadata(tmp_path):
    def text(words, mark):
        return {"type": "text", "text": words, "seen": mark}

    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"}
    use = {"type": "tool_use", "id": "c2", "name": "weather", "input": {}, "seen": 5}
    saved = [
        user([text("a", 1) | {"type": "input_text"}]),
        {"type": "reasoning", "id": "rs_1", "summary": [], "seen": 2},
        call | {"id": "fc_1", "seen": 3},
        answers("c1", [text("b", 4)]),
        assistant([use]),
        user([{"type": "tool_result", "tool_use_id": "c2", "content": [text("c", 6)]}]),
    ]
    messages = read_clean(save(tmp_path, saved)).messages
    kept = [[part["seen"] for part in message.metadata["part_fields"]] for message in messages]
    assert kept == [[1], [2, 3], [4], [5], [6]]
    assert "seen" not in requests(messages)


def test_every_field_that_a_providers_sdk_gives_a_part_is_passed_on():
    modules = anthropic_types, beta, chat, responses
    shapes = [shape for module in modules for shape in vars(module).values() if is_typeddict(shape)]
    checked = set()
    for shape in shapes:
        fields = get_type_hints(shape)
        for kind in {*get_args(fields.get("type"))} & PROVIDER_FIELDS.keys():
            if not re.search("Source|ManagedAgents", shape.__name__):
                assert fields.keys() <= PROVIDER_FIELDS[kind], shape
                checked.add(kind)
    assert checked >= {"text", "tool_result", "image_url", "output_text", "function_call"}
    assert Part.model_fields.keys() <= PART_KEYS


@pytest.mark.parametrize(
    "part",
    [
        {"part_kind": "thinking", "content": "Hm", "signature": "S", "provider_name": "anthropic"},
        {"type": "reasoning", "text": "Hm", "providerOptions": {"anthropic": {"signature": "S"}}},
    ],
)
def test_anthropics_signature_goes_back_to_anthropic(tmp_path, part):
    messages = read_clean(save(tmp_path, [CHAT[0], assistant([part, SAY])])).messages
    sent = anthropic.to_request(messages)["messages"][1]["content"][0]
    assert sent == {"type": "thinking", "thinking": "Hm", "signature": "S"}


def test_another_providers_signature_is_kept_and_not_sent(tmp_path):
    part = {"part_kind": "thinking", "content": "Hm", "signature": "S1", "provider_name": "xai"}
    messages = read_clean(save(tmp_path, [CHAT[0], assistant([part, SAY])])).messages
    assert messages[1].metadata["part_fields"] == [{"signature": "S1", "provider_name": "xai"}]
    assert "S1" not in requests(messages)


def test_a_reply_that_holds_its_own_results_is_split(tmp_path):
    call = {"type": "tool-call", "toolCallId": "c1", "toolName": "weather", "input": CITY}
    result = {"type": "tool-result", "toolCallId": "c1", "output": "rain"}
    saved = [CHAT[0], assistant([call, result, SAY])]
    assert outline(read_clean(save(tmp_path, saved)).messages) == OUTLINE


def test_a_parts_type_is_read_however_it_was_typed(tmp_path):
    parts = [{"type": kind, "text": "a"} for kind in ("TEXT", " text ", "Text.")]
    item = user([{"type": "input_text", "text": "b"}]) | {"type": "Message "}
    assert outline(read_clean(save(tmp_path, [item])).messages) == [("user", "b")]
    assert read_clean(save(tmp_path, [user(parts)])).messages[0].text == "aaa"


PNG = "image/png"
IMAGES = {
    "langchain": {"type": "image", "base64": "//79", "mime_type": PNG},
    "langchain, older": {"type": "image", "source_type": "base64", "data": "//79"},
    "vercel": {"type": "image", "image": "data:image/png;base64,//79"},
    "vercel, as a file": {"type": "file", "data": "//79", "mediaType": PNG},
    "pydantic ai": {"kind": "binary", "data": "__79", "media_type": PNG},
    "gemini's sdk": {"text": None, "inline_data": {"data": "__79", "mime_type": PNG}},
    "bedrock": {"image": {"format": "png", "source": {"bytes": "//79"}}},
    "llamaindex": {"block_type": "image", "image": "//79", "image_mimetype": PNG},
}


@pytest.mark.parametrize("name", IMAGES)
def test_each_framework_gives_the_same_image(tmp_path, name):
    (message,) = read_clean(save(tmp_path, [user(["See", IMAGES[name]])])).messages
    assert (message.text, message.content[1].data, message.content[1].media_type) == (
        "See",
        "//79",
        PNG,
    )


def test_an_image_may_be_a_link(tmp_path):
    part = {"kind": "image-url", "url": "https://example.com/a_b.png"}
    (message,) = read_clean(save(tmp_path, [user([part])])).messages
    assert message.content[0].url == part["url"]


def test_a_part_that_cannot_be_read_does_not_cost_the_others(tmp_path):
    (found,), [(_, text)] = read(save(tmp_path, [user(["Hear", {"sound": 1}])]))
    assert outline(found.messages) == [("user", "Hear")]
    assert "skipped 1 of the message's parts" in text


def test_broken_arguments_do_not_cost_the_reply(tmp_path):
    reply = {
        "type": "ai",
        "content": [{"type": "reasoning", "reasoning": "Hm"}],
        "invalid_tool_calls": [{"id": "c1", "name": "weather", "args": "{x"}],
    }
    (found,), [(_, text)] = read(save(tmp_path, [reply, CHAT[2]]))
    call = ("call", "weather", {"input": "{x"})
    assert outline(found.messages) == [("assistant", ("thinking", "Hm"), call), OUTLINE[2]]
    assert "not a JSON object" in text


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {}, "partial_json": "{"},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
    ],
)
def test_a_call_that_langchain_gives_twice_is_read_once_with_its_input(tmp_path, part):
    calls = [{"name": "weather", "args": CITY, "id": "c1"}]
    reply = {"type": "AIMessageChunk", "content": [part], "tool_calls": calls}
    assert outline(read_clean(save(tmp_path, with_tool(reply, CHAT[2]))).messages) == OUTLINE


def test_calls_may_be_json_text(tmp_path):
    reply = CHAT[1] | {"tool_calls": json.dumps(CHAT[1]["tool_calls"])}
    assert outline(read_clean(save(tmp_path, with_tool(reply, CHAT[2]))).messages) == OUTLINE


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "toolCallId": "c1", "content": "", "error": "no"},
        {
            "kind": "request",
            "parts": [{"part_kind": "tool-return", "content": "no", "outcome": "failed"}],
        },
    ],
)
def test_each_mark_of_a_failed_tool_is_read(tmp_path, result):
    messages = read_clean(save(tmp_path, [CHAT[1], result])).messages
    assert outline(messages)[1] == ("user", ("error", "no"))


def test_an_envelope_with_no_message_is_not_taken_for_a_reply(tmp_path):
    event = {"type": "event_msg", "payload": {"type": "token_count"}}
    (found,), [(_, text)] = read(save(tmp_path, [CHAT[0], event]))
    assert (outline(found.messages), "holds no message" in text) == (OUTLINE[:1], True)


@pytest.mark.parametrize("history", [CHAT[3:], [CHAT[3], CHAT[0]]])
def test_a_question_beside_the_history_comes_once_before_its_answer(tmp_path, history):
    saved = {"chat_history": history, "input": ASK, "output": SAY}
    assert [m.text for m in read_clean(save(tmp_path, saved)).messages] == [SAY, ASK, SAY]


def test_repeated_messages_are_one_kind_whatever_their_ids(tmp_path):
    saved = [Message.user(text).to_dict() for text in "abc"]
    (found,), [(_, text)] = read(save(tmp_path, saved * 2))
    assert (len(found.messages), text.endswith("came before (3 times)")) == (3, True)


def test_a_message_of_nothing_but_an_apps_own_part_is_kept(tmp_path):
    card = {"type": "weather-card", "city": "Bergen"}
    (found,), _ = read(save(tmp_path, [user([card]), *CHAT]))
    assert found.messages[0].metadata == {"part_fields": [{"part": card}]}
    assert "Bergen" not in requests(found.messages)
