"""Recording streams: whole, broken, cancelled and unusual ones."""

import threading

import anyio
import pytest

from statebus import Message, MessageWindow, StateBus, Usage
from statebus.errors import FormatError, InvalidValueError, StreamError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from statebus.integrations.kit import Recorder, record_with
from tests.formats.streams import (
    REPLIES,
    anthropic_stream,
    block_events,
    cancelled_at,
    chat_stream,
    gemini_stream,
    recorded,
    responses_items,
    responses_stream,
)
from tests.formats.support import FORMATS, valid

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("module", FORMATS.values(), ids=FORMATS)
CALLS = [("a", "f", {"n": 1}), ("b", "g", {"n": 2})]


async def slowly(events):
    for event in events:
        yield event


def up_to_first_text(module):
    events = REPLIES[module]("Hello!")
    return events[: 1 + next(n for n, event in enumerate(events) if "'Hel'" in str(event))]


@every_format
@pytest.mark.parametrize("wrap", [list, iter, slowly])
async def test_a_whole_stream_is_stored_with_its_usage(module, wrap):
    message, state = await recorded(module, wrap(REPLIES[module]("Hello!", *CALLS)))
    assert (message.text, message.usage, message.interrupted) == ("Hello!", Usage(5, 7), False)
    assert [(call.id, call.name, call.input) for call in message.tool_calls] == CALLS
    assert state.messages[-1] == message


@every_format
async def test_a_stream_cut_anywhere_keeps_what_arrived_and_leaves_valid_windows(module):
    events, texts = REPLIES[module]("Hello!", *CALLS), set()
    for count in range(len(events) - (module is openai_chat)):
        error, state = await recorded(module, events[:count])
        assert isinstance(error, StreamError) and f"after {count} events" in str(error)
        for reply in state.messages[1:]:
            assert reply.interrupted
            assert all(call.input for call in reply.tool_calls)
            texts.add(reply.text)
        window = MessageWindow().select(state.add_message(Message.user("Again")))
        for target in FORMATS.values():
            valid(target, window)
    assert texts >= {"Hel", "Hello!"}


@pytest.mark.parametrize(
    ("module", "event"),
    [
        (anthropic, {"type": "error", "error": {"type": "overloaded", "message": "Busy"}}),
        (openai_chat, {"error": {"code": "overloaded", "message": "Busy"}}),
        (gemini, {"error": {"code": "overloaded", "message": "Busy"}}),
        (openai_responses, {"type": "error", "code": "overloaded", "message": "Busy"}),
        (
            openai_responses,
            {
                "type": "response.failed",
                "response": {"error": {"code": "overloaded", "message": "Busy"}},
            },
        ),
    ],
)
async def test_a_reported_error_is_raised_with_its_text(module, event):
    error, state = await recorded(module, [*up_to_first_text(module), event])
    assert isinstance(error, StreamError) and "overloaded: Busy" in str(error)
    assert (state.messages[-1].text, state.messages[-1].interrupted) == ("Hel", True)


@every_format
async def test_an_exception_from_the_stream_is_the_cause(module):
    def stream():
        yield from up_to_first_text(module)
        raise ConnectionResetError("gone")

    error, state = await recorded(module, stream())
    assert isinstance(error, StreamError) and isinstance(error.__cause__, ConnectionResetError)
    assert state.messages[-1].text == "Hel"


@every_format
async def test_a_malformed_event_is_named(module):
    events = up_to_first_text(module)
    error, state = await recorded(module, [*events, "data: {}"])
    assert isinstance(error, FormatError) and f"event {len(events)} of the stream" in str(error)
    assert state.messages[-1].text == "Hel"


@pytest.mark.parametrize("stream", [None, {"choices": []}, "text"])
async def test_what_is_no_stream_is_refused(stream):
    error, _ = await recorded(openai_chat, stream)
    assert isinstance(error, InvalidValueError) and "stream=True" in str(error)


@every_format
async def test_a_cancel_closes_an_async_stream(module):
    class Stream:
        closed = False

        async def __aiter__(self):
            for event in up_to_first_text(module):
                yield event
            await anyio.sleep_forever()

        async def close(self):
            await anyio.sleep(0)
            self.closed = True

    await cancelled_at("Hel", module, stream := Stream())
    assert stream.closed


async def test_a_stalled_sync_stream_blocks_nothing_and_is_closed_when_it_wakes():
    wake, closed = threading.Event(), threading.Event()

    def stream():
        try:
            yield from up_to_first_text(openai_chat)
            wake.wait(30)
            yield {}
        finally:
            closed.set()

    try:
        await cancelled_at("Hel", openai_chat, held := stream())
    finally:
        wake.set()
    assert await anyio.to_thread.run_sync(closed.wait, 20), held


async def test_anthropic_citations_and_server_tools_are_kept():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    citation = {"type": "web_search_result_location", "url": "u"}
    events = [
        *block_events(0, search, {"type": "input_json_delta", "partial_json": '{"q": 1}'}),
        *block_events(1, found),
        {"type": "ping"},
        *block_events(
            2,
            {"type": "text", "text": "", "citations": []},
            {"type": "citations_delta", "citation": citation},
            {"type": "text_delta", "text": "a"},
        ),
        *block_events(3, {"type": "text", "text": "b"}),
    ]
    message, _ = await recorded(anthropic, anthropic_stream(events))
    assert not message.tool_calls
    assert anthropic.to_request([message])["messages"][0]["content"] == [
        search | {"input": {"q": 1}},
        found,
        {"type": "text", "text": "a", "citations": [citation]},
        {"type": "text", "text": "b"},
    ]


START = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
UNFINISHED = {"type": "function_call", "call_id": "a", "name": "f", "arguments": ""}


@pytest.mark.parametrize(
    ("module", "events"),
    [
        (anthropic, anthropic_stream(block_events(0, START)[:1], "max_tokens")),
        (
            anthropic,
            anthropic_stream([event | {"incomplete": True} for event in block_events(0, START)]),
        ),
        (
            openai_chat,
            chat_stream([{"tool_calls": [{"index": 0, "function": {"name": "f"}}]}], "length"),
        ),
        (openai_responses, responses_stream([UNFINISHED | {"status": "incomplete"}], "incomplete")),
    ],
)
async def test_a_call_cut_off_before_its_arguments_is_not_run(module, events):
    async with StateBus() as bus, bus.session("s").turn() as turn:
        (call,) = (await module.record(turn, events)).tool_calls
        result = await turn.run_tool(call, lambda: "ran")
    assert result.is_error and "before the arguments were complete" in result.text


def fragment(index, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment(0, "a", "f"), fragment(1, "b", "g", '{"n": 2}'), fragment(0, "", "", '{"n": 1}')],
        [
            fragment(0, "a", "f", '{"n"'),
            fragment(0, "a", "f", ": 1}"),
            fragment(1, "b", "g", '{"n": 2}'),
        ],
        [fragment(0, "a", "f", '{"n": 1}'), fragment(0, "b", "g", '{"n": 2}')],
        [
            fragment(None, "a", "f", '{"n": 1}'),
            fragment(None, "b", "g"),
            fragment(None, arguments='{"n": 2}'),
        ],
    ],
)
async def test_chat_calls_are_assembled_however_a_server_splits_them(fragments):
    message, _ = await recorded(openai_chat, chat_stream([{"tool_calls": fragments}]))
    assert [(call.id, call.name, call.input) for call in message.tool_calls] == CALLS


async def test_chat_reasoning_custom_calls_and_unknown_call_fields_go_back():
    call = {"id": "a", "type": "custom", "custom": {"name": "sql", "input": "SELECT"}, "mark": 1}
    deltas = [
        {"reasoning_content": "H", "reasoning": "H"},
        {"reasoning_content": "m", "tool_calls": [{"index": 0, **call}]},
        {"tool_calls": [{"index": 0, "custom": {"input": " 1"}}]},
    ]
    message, _ = await recorded(openai_chat, chat_stream(deltas))
    call["custom"]["input"] = "SELECT 1"
    assert message.tool_calls[0].input == {"input": "SELECT 1"}
    assert openai_chat.to_request([message])["messages"] == [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]}
    ]


@pytest.mark.parametrize("missing", ["nothing", "deltas", "done events", "the final list"])
async def test_responses_items_go_back_whichever_events_carry_them(missing):
    custom = {"type": "custom_tool_call", "id": "ct", "call_id": "c", "name": "sql", "input": "x y"}
    items = [*responses_items("Hello!", *CALLS), {"type": "web_search_call", "id": "ws"}, custom]
    events = responses_stream(items, **({"output": []} if missing == "the final list" else {}))
    suffix = {"deltas": ".delta", "done events": ".done"}.get(missing, "none")
    events = [event for event in events if not event["type"].endswith(suffix)]
    message, _ = await recorded(openai_responses, events)
    assert openai_responses.to_request([message]) == {"input": items}


async def test_a_response_that_ran_out_while_reasoning_says_so_and_is_not_sent_back():
    details = {"reason": "max_output_tokens"}
    events = responses_stream(responses_items("")[:1], "incomplete", incomplete_details=details)
    message, state = await recorded(openai_responses, events)
    assert message.stop_reason == "max_output_tokens"
    assert valid(openai_responses, state.messages) == {"input": [{"role": "user", "content": "Hi"}]}


@every_format
async def test_an_empty_reply_is_returned_but_not_stored(module):
    events = {
        anthropic: anthropic_stream([]),
        gemini: gemini_stream([]),
        openai_chat: chat_stream([{"content": ""}]),
        openai_responses: responses_stream(responses_items("")[1:]),
    }
    message, state = await recorded(module, events[module])
    assert message.stop_reason and not message.text and len(state.messages) == 1


@every_format
async def test_a_session_in_place_of_a_turn_is_refused(module):
    async with StateBus() as bus:
        with pytest.raises(InvalidValueError, match=r"expected a Turn.*got Session"):
            await module.record(bus.session("s"), [])


@pytest.mark.parametrize("options", [{}, {"id": "mine"}])
async def test_a_recorder_of_ones_own_needs_no_id(options):
    class Words(Recorder):
        provider = "words"

        async def feed(self, event):
            await self.reply.text(event["word"])
            self.finished = True

    async with StateBus() as bus, bus.session("s").turn() as turn:
        message = await record_with(Words, turn, [{"word": "Hi"}], **options)
    assert (message.text, message.id == "mine") == ("Hi", bool(options))
