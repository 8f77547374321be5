"""Every way to run an agent, and every kind of content."""

import asyncio
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pydantic_ai", reason="needs pydantic-ai")

from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ModelAPIError,
    ModelRetry,
    RunContext,
    ToolReturn,
    UnexpectedModelBehavior,
)
from pydantic_ai import messages as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import Hooks, ModelFallback, RetryOnModelErrors
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.models.test import TestModel as SampleModel

from statebus import Message, Rule, StateBus
from statebus.errors import ReentrantError, SetupError
from statebus.events import ReplyDelta, ToolStarted
from statebus.integrations.pydantic_ai import Live, _internals
from statebus.plugins import Worker
from tests.integrations.pydantic_ai.driver import Driver, as_json, own_loop
from tests.integrations.pydantic_ai.support import Chat, call
from tests.integrations.script import USAGE

pytestmark = pytest.mark.anyio
PNG, PDF = b"\x89PNG\xfb\xff\xfe" * 40, b"%PDF\xfb\xff" * 40


class City(BaseModel):
    name: str


async def by_run(agent, text):
    result = await agent.run(text, conversation_id="s")
    return result.output, result


async def by_stream(agent, text):
    async with agent.run_stream(text, conversation_id="s") as result:
        return await result.get_output(), result


async def by_events(agent, text):
    async with agent.run_stream_events(text, conversation_id="s") as events:
        result = [event async for event in events][-1].result
    return result.output, result


async def by_iter(agent, text):
    async with agent.iter(text, conversation_id="s") as run:
        async for _ in run:
            pass
    return run.result.output, run.result


async def by_streamed_nodes(agent, text):
    async with agent.iter(text, conversation_id="s") as run:
        async for node in run:
            if Agent.is_model_request_node(node) or Agent.is_call_tools_node(node):
                async with node.stream(run.ctx) as stream:
                    async for _ in stream:
                        pass
    return run.result.output, run.result


WAYS = pytest.mark.parametrize("way", [by_run, by_stream, by_events, by_iter, by_streamed_nodes])


@WAYS
async def test_each_way_to_run_is_live_and_exact(chat, way):
    async def model(messages, info):
        if isinstance(messages[-1].parts[-1], ai.ToolReturnPart):
            yield "It is "
            yield "sunny."
            return
        yield {0: DeltaThinkingPart(content="Let me ", signature="signed")}
        yield {0: DeltaThinkingPart(content="look.")}
        for index, city in enumerate(["Oslo", "Lima"], 1):
            yield {index: DeltaToolCall("get_weather", '{"city": ', tool_call_id=city)}
            yield {index: DeltaToolCall(json_args=f'"{city}"}}')}

    tools = [chat.script.get_weather]
    agent = Agent(FunctionModel(stream_function=model), tools=tools, capabilities=[chat.live])
    for _ in range(2):  # The calls' ids repeat.
        output, result = await way(agent, "Weather?")
        assert output == "It is sunny." and await chat.is_exact(result)
    events, state = await chat.session.history(), await chat.session.snapshot()
    pieces = "".join(event.text for event in events if isinstance(event, ReplyDelta))
    assert "Let me look." in pieces and '{"city": "Lima"}' in pieces and "sunny." in pieces
    assert sum(isinstance(event, ToolStarted) for event in events) == 4
    assert [record.outcome for record in state.tool_calls.values()] == ["success"] * 4
    assert (len(state.messages), state.status) == (10, "idle")
    assert state.messages[-1].usage.output_tokens == result.response.usage.output_tokens > 0
    records = await chat.records()
    assert not any(text in records for text in ("sunny", "look", "Sunny", "Weather"))


@WAYS
async def test_structured_output_is_not_asked_for_twice(chat, way):
    agent = Agent(SampleModel(), output_type=City, instructions="Hi", capabilities=[chat.live])
    for text in ("One", "Two"):
        output, result = await way(agent, text)
        assert output == City(name="a") and await chat.is_exact(result)
    before = await chat.messages()
    output, again = await way(agent, None)
    assert output == City(name="a") and again.usage.requests == 0
    assert await chat.messages() == before and await chat.is_exact(result)
    assert len(before) == 6 and not (await chat.session.snapshot()).open_calls


@WAYS
async def test_tools_beside_the_output_run_under_the_sessions_rules(chat, way):
    async def model(messages, info):
        yield {0: DeltaToolCall("final_result", '{"name": "Oslo"}', tool_call_id="out")}
        for index, city in enumerate(["Oslo", "Lima"], 1):
            yield {index: DeltaToolCall("get_weather", f'{{"city": "{city}"}}', tool_call_id=city)}

    await chat.session.set_permissions([Rule("deny", "get_weather", {"city": "Lima"})])
    options = {"tools": [chat.script.get_weather], "end_strategy": "exhaustive"}
    agent = Agent(
        FunctionModel(stream_function=model), output_type=City, capabilities=[chat.live], **options
    )
    for text in ("Go", None):
        output, result = await way(agent, text)
        assert output == City(name="Oslo") and await chat.is_exact(result)
    assert chat.script.tool_runs == ["get_weather Oslo"] and len(await chat.messages()) == 5


def test_sync_runs_and_streams(tmp_path, script):
    driver = Driver(tmp_path / "chat.db", script)
    try:
        driver.run("s", "weather")
        with own_loop(), driver.agent.run_stream_sync("Hi", conversation_id="s") as result:
            assert result.get_output() == "You said Hi after 5 items."
        assert as_json(driver.live.history_sync("s")) == as_json(result.all_messages())
    finally:
        driver.live.close()


async def test_leaving_a_stream_early_frees_the_session(chat):
    async with chat.agent.run_stream("story", conversation_id="s") as result:
        async for _ in result.stream_text(debounce_by=None):
            break
    assert (await chat.messages())[-1].interrupted
    async with chat.agent.iter("Unfinished", conversation_id="s") as run:
        await anext(run)
    assert await chat.is_exact(await chat.say("Hi"))


async def test_streaming_can_be_turned_off(chat):
    agent = Agent(chat.agent.model, capabilities=[Live(chat.bus, stream=False)])
    await agent.run("Hi", conversation_id="s")
    assert not any(isinstance(event, ReplyDelta) for event in await chat.session.history())
    reply = (await chat.messages())[-1]
    assert (reply.usage.input_tokens, reply.source.model) == (USAGE[0], "scripted")


async def test_retries_are_shown_and_come_back(chat):
    async def reject(ctx, *, request_context, response):
        if response.text == "Rude":
            raise ModelRetry("Be polite.")
        return response

    def flaky(n: int) -> int:
        if n < 2:
            raise ModelRetry("Too low.")
        return n

    calls = [[call("flaky", f"c{n}", n=n)] for n in ("x", 1, 2)]
    hooks = Hooks(after_model_request=reject)
    agent = chat.saying(*calls, "Rude", "No", "Yes", tools=[flaky], retries=3, capabilities=[hooks])

    @agent.output_validator
    def agree(text: str) -> str:
        if text == "No":
            raise ModelRetry("Say yes.")
        return text

    assert await chat.is_exact(await agent.run("Go", conversation_id="s"))
    state = await chat.session.snapshot()
    assert [record.outcome for record in state.tool_calls.values()] == ["error", "error", "success"]
    assert [m.source.kind for m in state.messages[-5:]] == ["model", "system"] * 2 + ["model"]


async def test_files_and_native_tools_are_stored_once(chat):
    image = ai.BinaryImage(PNG, media_type="image/png")
    document = ai.BinaryContent(PDF, media_type="application/pdf")
    urls = [ai.ImageUrl("https://example.com/a.png"), ai.AudioUrl("https://example.com/a.mp3")]

    def chart():
        return ToolReturn(["Plotted", image], content=["Also", document], metadata={"n": 1})

    native = [
        ai.NativeToolCallPart("web_search", {"query": "otters"}, "n1", provider_name="function"),
        ai.NativeToolReturnPart("web_search", [{"hit": "rivers"}], "n1", provider_name="function"),
    ]
    last = [*native, ai.FilePart(image), ai.TextPart("Done", id="t1")]
    agent = chat.saying([call("chart", "c1")], last, tools=[chart])
    result = await agent.run(["Look", image, ai.CachePoint(), document, *urls], conversation_id="s")
    assert await chat.is_exact(result)
    prompt, _, _, extra, _ = await chat.messages()
    assert await chat.session.read_attachment(prompt.attachments[0]) == PDF
    assert prompt.content[1].data == image.base64 and extra.source.kind == "tool"
    records = await chat.records()
    assert not any(text in records for text in ("iVBO", "JVBER", "otters", "rivers", "Plotted"))


async def test_enqueued_messages_are_shown(chat):
    async def note(ctx: RunContext) -> str:
        ctx.enqueue("By the way")
        return "Noted"

    agent = chat.saying([call("note", "c1")], "Done", tools=[note])
    assert await chat.is_exact(await agent.run("Go", conversation_id="s"))
    assert await chat.texts() == ["Go", "", "", "By the way", "Done"]


async def test_a_run_with_no_id_starts_a_session(chat):
    first, second = await chat.agent.run("One"), await chat.agent.run("Two")
    await chat.agent.run("Three", message_history=first.all_messages())
    counts = [len(await chat.live.history(it.conversation_id)) for it in (first, second)]
    assert counts == [4, 2]


async def test_a_sub_agent_needs_a_session_of_its_own(chat):
    async def delegate(to: str | None) -> str:
        return (await chat.agent.run("Hi", conversation_id=to)).output

    calls = [call("delegate", "c1", to=None)], "Done", [call("delegate", "c2", to="s")]
    agent = chat.saying(*calls, tools=[delegate])
    await agent.run("Go", conversation_id="s")
    assert len(await chat.bus.sessions()) == 2
    with pytest.raises(ReentrantError, match="a session of its own"):
        await agent.run("Again", conversation_id="s")


async def test_a_fallback_leaves_one_reply(chat):
    async def broken(messages, info):
        raise ModelAPIError("broken", "It is down.")
        yield

    model = FallbackModel(FunctionModel(stream_function=broken), chat.agent.model)
    assert await chat.is_exact(await chat.say("Hi", model=model))
    _, reply = await chat.messages()
    assert reply.source.model == "scripted"


async def test_a_rewind_stops_the_run(chat):
    run = asyncio.create_task(chat.arun("s", "story"))
    state = await chat.until(lambda state: state.draft and state.draft.text)
    await chat.session.rewind(state.messages[0].id, drop=True)
    assert (await run).status == "stopped" and await chat.live.history("s") == []


async def test_a_tool_that_raises_is_not_run_again(chat):
    def explode() -> str:
        raise OSError("Boom")

    calls = [call("get_weather", "w", city="Oslo"), call("explode", "e")]
    agent = chat.saying(calls, "Sorry", tools=[chat.script.get_weather, explode])
    with pytest.raises(OSError, match="Boom"):
        await agent.run("Go", conversation_id="s")
    result = await agent.run(conversation_id="s")
    assert result.output == "Sorry" and await chat.is_exact(result)
    assert len(chat.requests[-1][-1].parts) == 2


async def test_a_failed_run_can_be_made_again(chat):
    with pytest.raises(IndexError):
        await chat.saying().run("Hi", conversation_id="s")
    assert (await chat.session.snapshot()).status == "error"
    assert (await chat.say("Hi")).output == "You said Hi after 0 items."
    assert await chat.texts() == ["Hi", "You said Hi after 0 items."]


async def test_a_cut_off_reply_is_continued_by_a_run_with_no_input(chat):
    stopped = asyncio.create_task(chat.arun("s", "story"))
    await chat.until(lambda state: state.draft and "word1" in state.draft.text)
    await chat.session.cancel()
    assert (await stopped).status == "stopped" and await chat.stored("s") == chat.held("s")
    assert await chat.is_exact(await chat.say())
    _, (_, cut), (_, note) = chat.script.requests[-1]
    assert cut.startswith("word0 word1") and "cut off" in note
    assert len(await chat.messages()) == 3


@pytest.mark.parametrize("repeats_prompt", [False, True])
async def test_a_worker_drives_it(script, repeats_prompt):
    async def work(turn):
        last = (await turn.snapshot()).messages[-1]
        await chat.say(last.text if repeats_prompt and last.source.kind == "user" else None)

    async with StateBus(plugins=[Worker(work)]) as bus:
        chat = Chat(bus, script, system_prompt="Be kind.")
        await chat.session.send(Message.user("pay"))
        waiting = await chat.waiting_call()
        await chat.until(lambda state: state.turn_id is None)
        await chat.session.approve(waiting)
        assert (await chat.session.answered()).answer == "The tool said: Paid 5"
        first = (await chat.live.history("s"))[0]
        assert [part.content for part in first.parts] == ["Be kind.", "pay"]


def test_importing_it_without_the_framework_names_the_extra():
    code = "import sys; sys.modules['pydantic_ai'] = None; import statebus.integrations.pydantic_ai"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "SetupError" in done.stderr and "`pydantic-ai` extra" in done.stderr


def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "pydantic_ai_agent.py"
    command = [sys.executable, example, "--store", tmp_path / "chat.db"]
    done = subprocess.run(command, input="Hi\ny\nBye\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Allow save_note" in done.stdout and "Saved" in done.stdout


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr("pydantic_ai._agent_graph.mark_deferred_pause"),
        lambda patch: patch.delattr(AbstractAgent, "_complete_streamed_run"),
        lambda patch: patch.setattr(AbstractAgent, "_complete_streamed_run", lambda history: None),
    ],
)
def test_a_version_that_lacks_a_private_name_is_refused_at_import(monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(SetupError, match=r"Live does not work with Pydantic AI \d"):
        runpy.run_path(_internals.__file__)


async def test_a_version_with_another_run_context_is_refused(chat, monkeypatch):
    monkeypatch.delattr("pydantic_ai._agent_graph._GraphOutputSubmitter.ctx")
    with pytest.raises(SetupError, match="no attribute 'ctx'"):
        await chat.say("Hi")


async def test_a_version_that_completes_streams_elsewhere_is_refused(chat, monkeypatch):
    monkeypatch.setattr(_internals, "_COMPLETION", None)
    with pytest.raises(SetupError, match="run_stream"):
        await by_stream(chat.agent, "Hi")


@pytest.mark.parametrize("way", ["model", "capability", "retry"])
async def test_a_response_handler_still_rejects_responses(chat, way):
    texts = ["Bad", "Good"]

    async def whole(messages, info):
        return ai.ModelResponse([ai.TextPart(texts.pop(0))])

    async def pieces(messages, info):
        yield texts.pop(0)

    def is_bad(response: ai.ModelResponse) -> bool:
        return response.text == "Bad"

    first, second = (FunctionModel(whole, stream_function=pieces, model_name=it) for it in "ab")
    model = FallbackModel(first, second, fallback_on=is_bad) if way == "model" else first
    others = {
        "model": [],
        "capability": [ModelFallback(second, fallback_on=is_bad)],
        "retry": [RetryOnModelErrors(retry_on=is_bad, initial_delay=0)],
    }
    output, result = await by_run(Agent(model, capabilities=[*others[way], chat.live]), "Hi")
    assert output == "Good" and await chat.texts() == ["Hi", "Good"]
    assert await chat.is_exact(result)


async def test_a_fallback_among_models_that_cannot_stream_is_not_streamed(chat):
    model = FallbackModel(chat.saying("Whole").model, chat.agent.model)
    assert (await chat.say("Hi", model=model)).output == "Whole"


@pytest.mark.parametrize("prompt", ["Again", None])
async def test_a_session_goes_on_after_a_reply_whose_calls_share_an_id(script, prompt):
    async with Chat.open(script) as chat:
        twins = [call("get_weather", "c", city=city) for city in ("Oslo", "Lima")]
        agent = chat.saying(twins, twins[:1], "Done", tools=[script.get_weather])
        with pytest.raises(UnexpectedModelBehavior, match="unique"):
            await agent.run("Weather?", conversation_id="s")
        result = await agent.run(prompt, conversation_id="s")
        records = (await chat.session.snapshot()).tool_calls.values()
        assert [record.outcome for record in records] == ["not_run", "not_run", "success"]
        assert result.output == "Done" and await chat.is_exact(result)
