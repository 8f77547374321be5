"""Calls that a provider took back, or never finished, do not run."""

from types import SimpleNamespace

import anyio
import pytest
from openai import APIError

from statebus import Message, MessageWindow, StateBus, ToolUseBlock
from statebus.errors import StreamError
from statebus.events import ReplyDelta
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.streams import (
    anthropic_stream,
    block_events,
    chat_stream,
    gemini_stream,
    recorded,
    responses_stream,
)
from tests.formats.support import FORMATS, valid

pytestmark = pytest.mark.anyio
FALLBACK = {"type": "fallback", "from": {"model": "test"}, "to": {"model": "other"}}
SHELL = {"type": "shell_call", "id": "sh", "call_id": "s", "action": {"commands": ["wipe"]}}


def use(index, id="a", text='{"all": 1}'):
    start = {"type": "tool_use", "id": id, "name": "wipe", "input": {}}
    return block_events(index, start, {"type": "input_json_delta", "partial_json": text})


def chat_call(text='{"all": 1}', index=0):
    function = {"name": "wipe", "arguments": text}
    return {"tool_calls": [{"index": index, "id": f"c{index}", "function": function}]}


def item(text='{"all": 1}', **fields):
    return {"type": "function_call", "call_id": "a", "name": "wipe", "arguments": text, **fields}


def incomplete(items, reason):
    return responses_stream(items, "incomplete", incomplete_details={"reason": reason})


def through_a_gateway(native_reason, text='{"all": 1}'):
    events = chat_stream([chat_call(text)], "tool_calls")
    events[1]["choices"][0]["native_finish_reason"] = native_reason
    return events


async def run_all(module, events):
    """Record a reply and run every call that is offered. Return their inputs, and the state."""
    ran = []
    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(Message.user("Tidy up"))
        await module.record(turn, events)
        for call in (await turn.snapshot()).pending_calls:
            await turn.run_tool(call, lambda **given: ran.append(given))
        state = await turn.snapshot()
    for target in FORMATS.values():
        valid(target, MessageWindow().select(state))
    return ran, state


REFUSAL = {"type": "message", "id": "m", "role": "assistant", "status": "completed"} | {
    "content": [{"type": "refusal", "refusal": "No"}]
}
GEMINI_CALL = {"functionCall": {"name": "wipe", "args": {}}, "thoughtSignature": "c2ln"}


@pytest.mark.parametrize(
    ("module", "events", "reason"),
    [
        (anthropic, anthropic_stream([*use(0), *use(1, "b", "")], "refusal"), "refusal"),
        (anthropic, anthropic_stream(use(0)[:-1], "refusal"), "refusal"),
        (
            anthropic,
            anthropic_stream(use(0), "schema_enforcement_failed"),
            "schema_enforcement_failed",
        ),
        (anthropic, anthropic_stream([*use(0), *block_events(1, FALLBACK)]), "fallback"),
        (
            openai_chat,
            chat_stream([chat_call(), chat_call(index=1)], "content_filter"),
            "content_filter",
        ),
        (openai_chat, chat_stream([chat_call(), {"refusal": "No"}]), "refusal"),
        (openai_chat, through_a_gateway("refusal"), "refusal"),
        (openai_responses, incomplete([item(), SHELL], "content_filter"), "content_filter"),
        (openai_responses, responses_stream([item(), REFUSAL]), "refusal"),
        (openai_responses, incomplete([SHELL | {"status": "incomplete"}], "steered"), "incomplete"),
        (gemini, gemini_stream([GEMINI_CALL], "SAFETY"), "SAFETY"),
        (
            gemini,
            gemini_stream([GEMINI_CALL], "MALFORMED_FUNCTION_CALL"),
            "MALFORMED_FUNCTION_CALL",
        ),
    ],
)
async def test_a_call_that_was_taken_back_is_kept_but_is_no_call(module, events, reason):
    ran, state = await run_all(module, events)
    reply = state.messages[1]
    kept = [block.extra for block in reply.content if block.type == "discarded_call"]
    assert (ran, reply.tool_calls, len(state.tool_calls)) == ([], [], 0)
    assert kept and all(k["reason"] == reason and "wipe" in str(k["call"]) for k in kept)
    assert "wipe" not in str(module.to_request(state.messages))


@pytest.mark.parametrize(
    ("module", "events"),
    [
        (anthropic, anthropic_stream(use(0, text=""), "max_tokens")),
        (anthropic, anthropic_stream(use(0, text=" "), "model_context_window_exceeded")),
        (anthropic, anthropic_stream(use(0, text=""), "server_timeout")),
        (openai_chat, chat_stream([chat_call(" ")], "length")),
        (openai_chat, chat_stream([chat_call("{}")], "length")),
        (openai_chat, through_a_gateway("max_tokens", "")),
        (openai_chat, through_a_gateway("MAX_TOKENS", "{}")),
        (gemini, gemini_stream([GEMINI_CALL], "MAX_TOKENS")),
        (openai_chat, chat_stream([chat_call(""), chat_call("", 1)], "model_length")),
        (
            openai_chat,
            chat_stream([{"tool_calls": [{"custom": {"name": "f", "input": "rm /"}}]}], "length"),
        ),
        (openai_responses, incomplete([item("", status="completed")], "max_output_tokens")),
        (openai_responses, incomplete([item("{}", status="incomplete")], "max_output_tokens")),
        (
            openai_responses,
            [*responses_stream([item("")])[:2], incomplete([], "max_output_tokens")[-1]],
        ),
        (gemini, gemini_stream([GEMINI_CALL | {"functionCall": {"name": "wipe"}}], "MAX_TOKENS")),
    ],
)
async def test_a_call_that_may_have_been_cut_off_is_answered_with_an_error(module, events):
    ran, state = await run_all(module, events)
    assert not ran and "before the arguments were complete" in state.messages[-1].content[0].text


@pytest.mark.parametrize(
    ("module", "events"),
    [
        (anthropic, anthropic_stream(use(0, text=""), "tool_use")),
        (anthropic, anthropic_stream([*use(0, text=""), *use(1, "b", '{"a')], "max_tokens")),
        (openai_chat, chat_stream([chat_call("")], "tool_calls")),
        (openai_chat, chat_stream([chat_call("{}"), chat_call('{"a', 1)], "length")),
        (openai_chat, through_a_gateway("tool_use", "")),
        (openai_responses, responses_stream([item("")])),
        (openai_responses, incomplete([item(""), item('{"a', call_id="b")], "max_output_tokens")),
    ],
)
async def test_a_whole_call_with_no_arguments_runs(module, events):
    assert (await run_all(module, events))[0] == [{}]


def failing(code, how):
    error = {"code": code, "message": "Stopped"}
    *events, last = responses_stream([item()], "failed", error=error)
    yield from events
    if how == "raised":
        raise APIError("Stopped", SimpleNamespace(headers={}), body=error)
    yield last if how == "failed" else {"type": "error", **error}


@pytest.mark.parametrize("how", ["failed", "error", "raised"])
@pytest.mark.parametrize(
    ("code", "kind"),
    [("misalignment_policy_violation", "discarded_call"), ("server_error", "tool_use")],
)
async def test_a_failure_takes_whole_calls_back_only_if_a_policy_caused_it(code, kind, how):
    async with StateBus() as bus, bus.session("s").turn() as turn:
        with pytest.raises(StreamError, match="Stopped"):
            await openai_responses.record(turn, failing(code, how))
        (reply,) = (await turn.snapshot()).messages
    assert [block.type for block in reply.content] == [kind]


async def test_a_stream_that_breaks_before_its_stop_reason_keeps_no_call_without_arguments():
    error, state = await recorded(anthropic, anthropic_stream([*use(0), *use(1, "b", "")])[:-2])
    assert isinstance(error, StreamError) and [call.id for call in state.pending_calls] == ["a"]


async def test_a_cancel_in_the_middle_of_taking_calls_back_leaves_none_of_them():
    def stop(event):
        if event.block is not None and event.block.type == "discarded_call":
            scope.cancel()

    async with StateBus() as bus, bus.session("s").turn() as turn:
        bus.subscribe(stop, ReplyDelta)
        calls = [event for n in range(5) for event in use(n, f"c{n}")]
        with anyio.CancelScope() as scope:
            await anthropic.record(turn, anthropic_stream(calls, "refusal"))
        state = await turn.snapshot()
    assert scope.cancelled_caught and not state.pending_calls
    assert len(state.messages[0].content) == 5


async def test_after_a_fallback_only_the_serving_models_blocks_go_back():
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    first = [thinking, {"type": "text", "text": "So"}, search]
    events = [event for n, block in enumerate(first) for event in block_events(n, block)]
    events += [*use(3), *block_events(4, FALLBACK), *use(5, "b", '{"all": 2}')]
    ran, state = await run_all(anthropic, anthropic_stream(events, "tool_use"))
    sent = valid(anthropic, state.messages)["messages"][1]["content"]
    assert [block["type"] for block in sent] == ["text", "fallback", "tool_use"]
    assert (ran, state.messages[1].source.model) == ([{"all": 2}], "other")


def test_a_declined_call_that_was_already_answered_is_left_out_with_its_result():
    (marker,) = anthropic.from_request([{"role": "assistant", "content": [FALLBACK]}])[0].content
    reply = Message.assistant([ToolUseBlock("f", id="a"), marker, ToolUseBlock("f", id="b")])
    results = [Message.tool_result(id, "ok") for id in "ab"]
    sent = valid(anthropic, [Message.user("Hi"), reply, *results])["messages"]
    assert [block["tool_use_id"] for block in sent[2]["content"]] == ["b"]


@pytest.mark.parametrize(
    ("reason", "offered"), [("refusal", []), ("max_tokens", [True]), ("tool_use", [False])]
)
def test_a_response_that_is_read_whole_follows_the_same_rules(reason, offered):
    content = [{"type": "tool_use", "id": "a", "name": "wipe", "input": {}}]
    response = {"type": "message", "role": "assistant", "model": "m", "stop_reason": reason}
    (message,) = anthropic.from_request([response | {"content": content}])
    assert [bool(call.input_error) for call in message.tool_calls] == offered


def test_an_incomplete_item_that_is_read_whole_is_cut_off_and_still_comes_back():
    (message,) = openai_responses.from_request([given := item("", status="incomplete")])
    assert "before the arguments were complete" in message.tool_calls[0].input_error
    assert openai_responses.to_request([message]) == {"input": [given]}
