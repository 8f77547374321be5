"""Chat Completions as other servers speak it. The streams follow their published shapes."""

import pytest

from statebus import ImageBlock, Message, MessageWindow, StateBus, ToolUseBlock
from statebus.errors import StreamError
from statebus.formats import anthropic, openai_chat
from tests.formats.streams import chat_reply, chat_stream, recorded
from tests.formats.support import stored, valid
from tests.provider_rules import check_mistral

pytestmark = pytest.mark.anyio
HI = {"content": "Hi"}


def detail(kind, **fields):
    return {"type": f"reasoning.{kind}", "format": "v1", "index": 0, **fields}


def thought(text, **fields):
    return {"type": "thinking", "thinking": text, **fields}


def each(field, *items):
    return [{field: [item]} for item in items]


def mistral_thought(text, **fields):
    return thought([{"type": "text", "text": text}], **fields)


@pytest.mark.parametrize(
    ("deltas", "sent"),
    [
        pytest.param(
            each(
                "reasoning_details",
                *(detail("text", text=piece, signature=None) for piece in ("ha", "ha")),
                detail("text", text="", signature="S"),
                detail("text", text="Next"),
                detail("summary", summary="In "),
                detail("summary", summary="short"),
                detail("encrypted", data="one"),
                detail("encrypted", data="two"),
            ),
            {
                "reasoning_details": [
                    detail("text", text="haha", signature="S"),
                    detail("text", text="Next"),
                    detail("summary", summary="In short"),
                    detail("encrypted", data="one"),
                    detail("encrypted", data="two"),
                ]
            },
            id="OpenRouter",
        ),
        pytest.param(
            [{"reasoning_content": ""}, {"reasoning_content": None}],
            {"reasoning_content": ""},
            id="DeepSeek with nothing to think",
        ),
        pytest.param([{"reasoning_content": "\n"}], {"reasoning_content": "\n"}, id="blank"),
        pytest.param(
            each("content", mistral_thought("H"), mistral_thought("m", closed=True)),
            {"content": [mistral_thought("Hm", closed=True), {"type": "text", "text": "Hi"}]},
            id="Mistral",
        ),
        pytest.param(
            each(
                "thinking_blocks",
                *(thought("A", signature=""), thought("b"), thought("", signature="S")),
                {"type": "redacted_thinking", "data": "x"},
                *(thought("C"), thought("d"), thought("Cd", signature="T")),
            ),
            {
                "thinking_blocks": [
                    thought("Ab", signature="S"),
                    {"type": "redacted_thinking", "data": "x"},
                    thought("Cd", signature="T"),
                ]
            },
            id="LiteLLM",
        ),
        pytest.param(
            [{"reasoning": piece, "reasoning_content": piece} for piece in "Hm"],
            {"reasoning_content": "Hm"},
            id="vLLM",
        ),
        pytest.param(
            [{"role": "assistant", "content": "", "reasoning": piece} for piece in "Hm"],
            {"reasoning": "Hm"},
            id="Ollama",
        ),
        pytest.param(
            [{"reasoning": "short", "reasoning_content": "long"}],
            {"reasoning": "short", "reasoning_content": "long"},
            id="two different texts",
        ),
        pytest.param(
            [
                {
                    "note": "a",
                    "phase": "final",
                    "meta": {"n": 1, "log": "x"},
                    "refs": [1],
                    "no": [],
                },
                {"note": "b", "phase": "final", "meta": {"n": 0, "log": "y"}, "refs": [{"u": 2}]},
                {"note": None, "refs": [{"u": 3}], "mixed": "a", "reasoning": {"steps": ["s"]}},
                {"mixed": {"b": 1}},
            ],
            {"note": "ab", "phase": "final", "meta": {"n": 0, "log": "xy"}, "no": []}
            | {
                "refs": [1, {"u": 2}, {"u": 3}],
                "mixed": ["a", {"b": 1}],
                "reasoning": {"steps": ["s"]},
            },
            id="unlisted fields",
        ),
    ],
)
async def test_every_field_of_a_delta_is_put_together_and_goes_back(deltas, sent):
    message, state = await recorded(openai_chat, chat_stream([*deltas, HI]))
    assert message.text == "Hi"
    request = openai_chat.to_request(stored(MessageWindow().select(state)))
    assert request["messages"][1] == {"role": "assistant", **HI, **sent}
    assert valid(anthropic, state.messages)["messages"][1] == {"role": "assistant", **HI}
    plain = openai_chat.to_request(state.messages, server_fields=False)["messages"][1]
    assert plain in (
        {"role": "assistant", "content": c} for c in ("Hi", [{"type": "text", "text": "Hi"}])
    )


async def test_output_only_fields_are_stored_and_not_sent():
    source = {"type": "url_citation", "url_citation": {"url": "u"}}
    deltas = [
        {"audio": {"id": "a1", "transcript": "H", "data": "AAAA"}, "annotations": [source]},
        {"audio": {"transcript": "i", "data": "AAAA", "expires_at": 5}, "channel": "final"},
    ]
    message, _ = await recorded(openai_chat, chat_stream(deltas))
    assert message.extra["openai_chat"] == {
        "fields": {
            "audio": {"id": "a1", "data": "A" * 8, "expires_at": 5},
            "annotations": [source],
        },
        "output": {"channel": "final"},
    }
    (sent,) = valid(openai_chat, [message])["messages"]
    assert sent == {"role": "assistant", "content": "Hi", "audio": {"id": "a1"}}


async def test_a_reply_that_is_only_an_unlisted_field_is_stored():
    images = [{"type": "image_url", "index": 0, "image_url": {"url": url}} for url in "uv"]
    _, state = await recorded(openai_chat, chat_stream(each("images", *images)))
    assert state.messages[1].extra["openai_chat"]["fields"] == {"images": images}
    assert len(valid(openai_chat, MessageWindow().select(state))["messages"]) == 1


async def test_the_fields_of_a_broken_stream_are_stored_and_not_sent():
    events = chat_stream([HI, *each("thinking_blocks", thought("unsigned"))])[:2]
    _, state = await recorded(openai_chat, events)
    assert "unsigned" in str(state.messages[1].extra)
    assert valid(openai_chat, state.messages)["messages"][1] == {"role": "assistant", **HI}


def piece(name=None, arguments=None, id=None, index=0, **fields):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **fields}


ONE, TWO = '{"n": 1}', '{"n": 2}'
BOTH = [("f", {"n": 1}), ("f", {"n": 2})]


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([piece("f", ONE), piece("f", TWO)], BOTH),
        ([piece("f", ONE, "same"), piece("f", TWO, "same")], BOTH),
        ([piece("f", ONE, "same"), piece("f", TWO, "same", index=1)], BOTH),
        ([piece("f"), piece(None, ONE), piece("f"), piece(None, TWO)], BOTH),
        (
            [
                piece("f", "{", "a"),
                piece("f", "{", "b"),
                piece(None, ONE[1:], "a"),
                piece(None, TWO[1:], "b"),
            ],
            BOTH,
        ),
        ([piece("f", {"n": 1}, "a"), piece("f", {"n": 2}, "b")], BOTH),
        ([piece("f", ONE), piece("f", ONE)], BOTH[:1] * 2),
        ([piece("f", ONE), piece("g"), piece(None, "{}")], [BOTH[0], ("g", {})]),
        (
            [piece("f", "", type="function"), piece("g", "", type="function")],
            [("f", {}), ("g", {})],
        ),
        (
            [piece("f", '{"n": ', "a"), piece("f", "{}}", "a"), piece("f", "", "a")],
            [("f", {"n": {}})],
        ),
        ([piece("f", "{", "x1"), piece(None, ONE[1:], "x2")], BOTH[:1]),
        ([piece("f", "{", "a"), piece(None, ONE[1:]), piece("f", ONE, "a")], BOTH[:1]),
        ([piece("get_", id="a"), piece("time"), piece(None, "{}")], [("get_time", {})]),
    ],
)
async def test_two_calls_are_never_merged_and_one_is_never_split(fragments, calls):
    message, _ = await recorded(openai_chat, chat_stream(each("tool_calls", *fragments)))
    assert [(call.name, call.input) for call in message.tool_calls] == calls
    assert not any(call.input_error for call in message.tool_calls)


async def test_a_calls_late_id_and_unlisted_fields_are_kept():
    signed = {"extra_content": {"google": {"thought_signature": "S"}}}
    fragments = [piece("f", "{", **signed), piece(None, "}", "a", **signed)]
    fragments[1]["function"]["strict"] = True
    message, _ = await recorded(openai_chat, chat_stream(each("tool_calls", *fragments)))
    assert openai_chat.to_request([message])["messages"][0]["tool_calls"] == [
        {
            "id": "a",
            "type": "function",
            "function": {"name": "f", "arguments": "{}", "strict": True},
        }
        | signed
    ]


async def test_a_stream_is_read_on_after_a_finish_reason():
    first = chat_stream(each("tool_calls", piece("f", "{", "a")), "tool_calls")
    rest = chat_stream([HI, *each("tool_calls", piece(None, ONE[1:]), piece("f", TWO, "b", 1))])
    message, _ = await recorded(openai_chat, first + rest)
    assert [(call.name, call.input) for call in message.tool_calls] == BOTH
    assert (message.text, message.stop_reason) == ("Hi", "tool_calls")


async def test_whole_calls_survive_a_failure_after_the_finish_reason():
    def stream():
        yield from chat_reply("Hi", ("a", "f", {"n": 1}))[:-1]
        raise ConnectionResetError

    error, state = await recorded(openai_chat, stream())
    assert isinstance(error, StreamError) and state.pending_calls[0].input == {"n": 1}


async def test_a_server_with_no_finish_reason_needs_the_option_that_the_error_names():
    events = chat_reply("Hi", ("a", "f", {"n": 1}))[:-2]
    assert "require_finish_reason=False" in str((await recorded(openai_chat, events))[0])
    async with StateBus() as bus, bus.session("s").turn() as turn:
        message = await openai_chat.record(turn, events, require_finish_reason=False)
        with pytest.raises(StreamError, match="after 0 events"):
            await openai_chat.record(turn, [], require_finish_reason=False)
    assert (message.text, message.interrupted, message.stop_reason) == ("Hi", False, None)
    assert message.tool_calls[0].input == {"n": 1}


def test_the_options_satisfy_the_strictest_server_and_keep_a_growing_history_stable():
    messages = [Message.user("Hi")]
    for call_id in "D681PevKs", "D681PevKs", "toolu_01", "call:1":
        messages += [Message.assistant(ToolUseBlock("f", id=call_id))]
        messages += [Message.tool_result(call_id, ImageBlock("https://example.com/a.png"))]
    options = {"nine_character_ids": True, "user_after_tool": False}
    short, long = (openai_chat.to_request(m, **options) for m in (messages[:5], messages))
    check_mistral(long)
    assert long["messages"][: len(short["messages"])] == short["messages"]
    assert long["messages"][1]["tool_calls"][0]["id"] == "D681PevKs"
