"""The real SDKs, against a loopback server: their streams, and the two example agents."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from anthropic import Anthropic, AsyncAnthropic, BadRequestError
from openai import AsyncOpenAI, OpenAI

from statebus import Message, MessageWindow, StateBus, Usage
from statebus.errors import StreamError
from statebus.formats import anthropic, openai_chat
from tests.formats.server import CALLS, model_server
from tests.formats.streams import cancelled_at, recorded
from tests.formats.support import SAMPLED

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("module", SAMPLED.values(), ids=SAMPLED)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with model_server() as running:
        yield running


def client_for(module, server, *, sync=False):
    if module is anthropic:
        kind, url = Anthropic if sync else AsyncAnthropic, server.url
    else:
        kind, url = OpenAI if sync else AsyncOpenAI, f"{server.url}/v1"
    return kind(base_url=url, api_key="unused", max_retries=0)


def call(client, module, method, messages, **options):
    if module is anthropic:
        api, options = client.messages, options | {"max_tokens": 99}
    else:
        api = client.chat.completions if module is openai_chat else client.responses
    return getattr(api, method)(model="test", **module.to_request(messages), **options)


def assert_whole(message):
    assert [(call.id, call.name, call.input) for call in message.tool_calls] == CALLS
    assert message.text.startswith("Wait") and message.usage == Usage(5, 7)


@every_format
async def test_sync_streams_and_stream_helpers_are_recorded(server, module):
    with client_for(module, server, sync=True) as client:
        stream = call(client, module, "create", [Message.user("Hi")], stream=True)
        assert_whole((await recorded(module, stream))[0])
        assert stream.response.is_closed
        with call(client, module, "stream", [Message.user("Hi")]) as helper:
            assert_whole((await recorded(module, helper))[0])


@every_format
async def test_an_async_stream_helper_is_recorded(server, module):
    async with (
        client_for(module, server) as client,
        call(client, module, "stream", [Message.user("Hi")]) as helper,
    ):
        assert_whole((await recorded(module, helper))[0])


@every_format
async def test_a_conversation_goes_on_after_a_dropped_connection(server, module):
    async def step():
        window = MessageWindow().select(await turn.snapshot(), system="Be brief")
        return await module.record(turn, await call(client, module, "create", window, stream=True))

    async with (
        client_for(module, server) as client,
        StateBus() as bus,
        bus.session("s").turn() as turn,
    ):
        await turn.add_message(Message.user("Break"))
        with pytest.raises(StreamError, match="failed with"):
            await step()
        assert (await turn.snapshot()).messages[1].text == "Wait 1."
        await turn.add_message(Message.user("Again"))
        for tool_call in (await step()).tool_calls:
            await turn.run_tool(tool_call, lambda zone: zone)
        assert (await step()).text == "Answer 3."


@every_format
async def test_a_cancel_hangs_up_on_the_provider(server, module):
    with client_for(module, server, sync=True) as client:
        stream = call(client, module, "create", [Message.user("Stall")], stream=True)
        await cancelled_at("Wait 1.", module, stream)
        assert await anyio.to_thread.run_sync(server.client_left.wait, 10)
    server.client_left.clear()
    async with client_for(module, server) as client:
        stream = await call(client, module, "create", [Message.user("Stall")], stream=True)
        await cancelled_at("Wait 2.", module, stream)
        assert await anyio.to_thread.run_sync(server.client_left.wait, 10)


async def test_a_finished_stream_leaves_its_connection_for_the_next_request(server):
    async with client_for(anthropic, server) as client:
        for _ in range(3):
            stream = await call(client, anthropic, "create", [Message.user("Hi")], stream=True)
            await recorded(anthropic, stream)
    assert len(server.clients) == 1


def test_the_server_refuses_a_broken_history(server):
    with (
        client_for(anthropic, server, sync=True) as client,
        pytest.raises(BadRequestError, match="tool_result"),
    ):
        call(client, anthropic, "create", [Message.tool_result("a", "1")])


async def test_the_example_agents_carry_on_one_conversation(server, tmp_path):
    def run(example, lines):
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "unused"}
        env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused"}
        command = [sys.executable, ROOT / "examples" / example, "--model", "test"]
        done = subprocess.run(
            command, input=lines, cwd=tmp_path, env=env, text=True, capture_output=True, timeout=90
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split("\n")

    assert run("openai_agent.py", "One\n\nTwo\n") == [
        "Wait 1.",
        "Answer 2.",
        "Wait 3.",
        "Answer 4.",
        "",
    ]
    assert run("anthropic_agent.py", "Three\n") == ["Wait 5.", "Answer 6.", ""]
    assert len(server.requests[-1]["messages"]) == 11
    async with StateBus(tmp_path / "chat.db") as bus:
        messages = (await bus.session("chat").snapshot()).messages
    results = [(r.tool_use_id, r.is_error) for message in messages for r in message.tool_results]
    assert sorted(results) == [("c1", False)] * 3 + [("c2", True)] * 3
