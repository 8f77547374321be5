"""Recorded streams give the message that the provider's own SDK assembles."""

import json

import pytest
from anthropic._models import construct_type as anthropic_object
from anthropic.types import RawMessageStreamEvent
from openai._models import construct_type as openai_object
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from statebus import Usage
from statebus.errors import StreamError
from statebus.formats import anthropic, openai_chat, openai_responses
from tests.formats.streams import recorded

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("as_sdk", [False, True])]


def streams(folder):
    paths = sorted(folder.glob("*.expected.json"))
    assert paths
    for path in paths:
        stem = path.name.removesuffix(".expected.json")
        (source,) = set(folder.glob(f"{stem}.*")) - {path}
        text = source.read_text(encoding="utf-8")
        if source.suffix == ".json":
            events = json.loads(text)
        else:
            lines = [line.removeprefix("data: ") for line in text.splitlines()]
            events = [json.loads(line) for line in lines if line.startswith("{")]
        yield stem, events, json.loads(path.read_text(encoding="utf-8"))


async def test_anthropic_streams(samples, as_sdk):
    for name, events, expected in streams(samples / "stream-anthropic"):
        if as_sdk:
            events = [e for e in events if e["type"] != "ping"]
            events = [anthropic_object(value=e, type_=RawMessageStreamEvent) for e in events]
        message, state = await recorded(anthropic, events)
        assert message.stop_reason == expected["stop_reason"], name
        assert message.usage == Usage.from_provider(expected["usage"]), name
        assert (message.source.provider, message.source.model) == ("anthropic", expected["model"])
        if name == "sdk-refusal":
            assert (message.text, len(state.messages)) == ("", 1)
            assert message.extra["anthropic"]["stop_details"] == expected["stop_details"]
            continue
        assert state.messages[-1] == message
        if name == "sdk-incomplete-json":
            (call,) = message.tool_calls
            assert call.input_error and call.arguments.startswith('{"filename": "taxes.txt"')
            expected["content"][-1]["input"] = {}
        assert anthropic.to_request([message])["messages"][0]["content"] == expected["content"], (
            name
        )


async def test_chat_streams(samples, as_sdk):
    for name, events, expected in streams(samples / "stream-openai-chat"):
        if as_sdk:
            events = [openai_object(value=event, type_=ChatCompletionChunk) for event in events]
        message, state = await recorded(openai_chat, events)
        choice = expected["choices"][0]
        wanted = {k: v for k, v in choice["message"].items() if v is not None or k == "content"}
        for call in wanted.get("tool_calls", []):
            del call["index"], call["function"]["parsed_arguments"]
        assert openai_chat.to_request([message]) == {"messages": [wanted]}, name
        assert (message.stop_reason, state.messages[-1]) == (choice["finish_reason"], message)
        assert message.usage == Usage.from_provider(expected["usage"]), name
        assert message.source.model == expected["model"]


async def test_responses_streams(samples, as_sdk):
    for name, events, responses in streams(samples / "stream-openai-responses"):
        if as_sdk:
            events = [openai_object(value=event, type_=ResponseStreamEvent) for event in events]
        remaining = iter(events)
        for expected in responses:
            message, state = await recorded(openai_responses, remaining)
            if expected["status"] == "failed":
                assert isinstance(message, StreamError) and "insufficient_quota" in str(message)
                continue
            assert openai_responses.to_request([message]) == {"input": expected["output"]}, name
            assert (message.stop_reason, state.messages[-1]) == ("completed", message)
            assert message.usage == Usage.from_provider(expected["usage"]), name
            assert message.source.model == expected["model"]
