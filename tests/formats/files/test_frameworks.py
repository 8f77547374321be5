"""One conversation, as each framework saves it."""

import json

import pytest

from statebus import AppState
from statebus.formats import anthropic, openai_chat
from tests.formats.files.support import CHAT, OUTLINE, outline, read, read_clean, save, user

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


def test_a_part_of_no_provider_is_kept_and_reported(tmp_path):
    (found,), [(_, text)] = read(save(tmp_path, [user([{"type": "tool-weather", "state": "x"}])]))
    assert outline(found.messages) == [("user", ("tool-weather",))]
    assert "'tool-weather' part is no provider's" in text


def test_a_parts_type_is_read_however_it_was_typed(tmp_path):
    parts = [{"type": kind, "text": "a"} for kind in ("TEXT", " text ", "Text.")]
    assert read_clean(save(tmp_path, [user(parts)])).messages[0].text == "aaa"


def test_a_chatgpt_export_gives_the_branch_that_was_shown(tmp_path):
    def node(parent, role, text):
        content = {"content_type": "text", "parts": [text]}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content}}

    mapping = {
        "root": {"parent": None, "message": None},
        "q": node("root", "user", "Hi"),
        "shown": node("q", "assistant", "Hello"),
        "other": node("q", "assistant", "Howdy"),
    }
    export = [{"id": "c-1", "title": "Hi", "current_node": "shown", "mapping": mapping}]
    (found,), [(_, text)] = read(save(tmp_path, export))
    assert (found.id, outline(found.messages)) == ("c-1", [("user", "Hi"), ("assistant", "Hello")])
    assert "mapping.other: skipped: an abandoned branch" in text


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
