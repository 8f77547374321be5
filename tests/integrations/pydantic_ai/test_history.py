"""The history comes back exactly, and the transcript decides what is in it."""

from dataclasses import replace

import pytest

pytest.importorskip("pydantic_ai", reason="needs pydantic-ai")

from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import (
    AbstractCapability,
    Capability,
    CompactionResult,
    ProcessHistory,
)
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.ui.vercel_ai.request_types import SubmitMessage, TextUIPart, UIMessage

from statebus import Message, Plugin, TextBlock, ToolResultBlock, ToolUseBlock, guard
from statebus.errors import MisuseError, RefusedError
from tests.integrations.pydantic_ai.driver import Driver, as_json, seen_in
from tests.integrations.pydantic_ai.support import Chat, call

pytestmark = pytest.mark.anyio


class Redactor(Plugin):
    @guard
    def scrub(self, session_id, message):
        if "forbidden" in message.text:
            raise RefusedError("That is not allowed.")
        return message.replace(content=[self.scrubbed(block) for block in message.content])

    def scrubbed(self, block):
        match block:
            case TextBlock():
                return block.replace(text=block.text.replace("hunter2", "[key]"))
            case ToolResultBlock():
                return block.replace(content=block.text.replace("hunter2", "[key]"))
            case ToolUseBlock() if "hunter2" in str(block.input):
                return block.replace(input={"text": "[key]"})
        return block


def summarise(messages):
    if len(messages) < 5:
        return messages
    text = " ".join(text for kind, text in seen_in(messages[:-1]) if kind == "user")
    return [ai.ModelRequest([ai.UserPromptPart(f"Summary: {text}")]), messages[-1]]


def keep_three(messages):
    return messages[-3:]


def shout(messages):
    def loud(part):
        is_prompt = isinstance(part, ai.UserPromptPart)
        return replace(part, content=part.content.upper()) if is_prompt else part

    return [replace(message, parts=[*map(loud, message.parts)]) for message in messages]


async def test_it_comes_back_from_every_store(bus, script):
    chat = Chat(bus, script, instructions="Answer in verse. " * 50, system_prompt="Be kind.")
    for text in ("Hi", "two cities", "Bye"):
        result = await chat.say(text)
    assert await chat.is_exact(result)
    assert (await chat.records()).count("Answer in verse.") == 50


async def test_a_turn_stores_as_much_late_as_early(chat):
    sizes = []
    for _ in range(6):
        await chat.say("weather")
        sizes.append(len((await chat.session.snapshot()).record_keys()))
    assert sizes[-1] - sizes[-2] == 4


@pytest.mark.parametrize("processor", [summarise, keep_three, shout])
async def test_a_processed_history_comes_back_and_the_transcript_stays(chat, processor):
    chat = chat.but(capabilities=[ProcessHistory(processor)])
    prompts, results = ["one", "two", "three", "four", "five"], []
    for text in prompts:
        results.append(await chat.say(text))
        assert await chat.is_exact(results[-1])
    messages = await chat.messages()
    assert [message.text for message in messages[::2]] == prompts
    for turns in (3, 1):
        await chat.session.rewind(messages[2 * turns - 1].id)
        assert await chat.is_exact(results[turns - 1])


async def test_compacting_on_demand_is_not_taken_for_a_run_with_no_input(chat):
    class Forget(AbstractCapability):
        async def compact_history(self, ctx, request):
            part = ai.CompactionPart("Summary")
            return CompactionResult(messages=[ai.ModelRequest([part])], part=part, handler="forget")

    chat = chat.but(capabilities=[Forget()])
    await chat.say("one")
    await chat.agent.compact_history([], conversation_id="s")
    result = await chat.say("two")
    assert [m.parts[0].content for m in result.all_messages()[:2]] == ["Summary", "two"]
    assert await chat.is_exact(result)
    assert len(await chat.messages()) == 4


async def test_edits_and_the_messages_of_others_reach_the_model(chat):
    await chat.say("weather")
    prompt, _, result, answer = await chat.messages()
    await chat.session.replace_message(prompt.id, "Is it wet?")
    await chat.session.replace_message(result.id, result.tool_results[0].replace(content="Rain"))
    await chat.session.remove_message(answer.id)
    await chat.session.add_message(Message.assistant("A person here."))
    file = await chat.session.attach(b"%PDF", media_type="application/pdf")
    await chat.session.add_message(Message.user(["Read this", file]))
    agent = chat.saying("Read", tools=[chat.script.get_weather, chat.script.dig, chat.script.pay])
    result = await agent.run("Well?", conversation_id="s")
    assert await chat.is_exact(result)
    *seen, (_, (text, document)), last = seen_in(chat.requests[-1])
    said = ["Is it wet?", "One moment.", "get_weather", "Rain", "A person here."]
    assert [text for _, text in seen] == said
    assert (text, document.data, last) == ("Read this", b"%PDF", ("user", "Well?"))


async def test_a_message_added_during_a_run_keeps_its_place(chat):
    async def interject() -> str:
        await chat.session.add_message(Message.system("A note"))
        return "Done"

    agent = chat.saying([call("interject", "c1")], "First", "Second", tools=[interject])
    await agent.run("Go", conversation_id="s")
    result = await agent.run("More", conversation_id="s")
    contents = [getattr(p, "content", None) for m in result.all_messages() for p in m.parts]
    assert contents == ["Go", None, "Done", "A note", "First", "More", "Second"]
    assert await chat.is_exact(result)


async def test_branches_and_forks_have_their_own_history(chat):
    await chat.say("one")
    first = await chat.say("two")
    *_, prompt, answer = await chat.messages()
    await chat.session.rewind(prompt.id)
    assert await chat.is_exact(await chat.saying("Another").run(conversation_id="s"))
    assert (await chat.texts())[2:] == ["two", "Another"]
    await chat.session.fork("copy")
    await chat.session.switch_to(answer.id)
    assert await chat.is_exact(first)
    assert seen_in(await chat.live.history("copy"))[-1] == ("assistant", "Another")


@pytest.mark.parametrize("processor", [list, summarise, shout])
async def test_erasure_reaches_every_record(chat, processor):
    agent = chat.saying(
        *"abcd",
        system_prompt="Be kind.",
        instructions=lambda ctx: f"They said {ctx.prompt}",
        capabilities=[ProcessHistory(processor)],
    )
    for text in ("hunter2", "two", "three"):
        await agent.run(text, conversation_id="s")
    await chat.session.erase((await chat.messages())[0].id)
    assert "hunter2" not in (await chat.log()).lower()
    history = await chat.live.history("s")
    assert [text for _, text in seen_in(history)][1::2] == [*"abc"]
    result = await chat.saying("d", system_prompt="Be kind.").run("four", conversation_id="s")
    first = [part.content for part in result.all_messages()[0].parts]
    assert first == ["Be kind.", "[This message was erased.]"] and await chat.is_exact(result)


async def test_the_model_and_the_tools_get_what_guards_leave(script):
    def echo(text: str) -> dict:
        return {"got": text, "key": "hunter2"}

    async with Chat.open(script, plugins=[Redactor()]) as chat:
        agent = chat.saying([call("echo", "c1", text="hunter2")], "It is hunter2", tools=[echo])
        result = await agent.run("Use hunter2", conversation_id="s")
        assert result.output == "It is [key]" and await chat.is_exact(result)
        assert "hunter2" not in str(as_json(chat.requests[-1])) + await chat.log()
        assert '"got":"[key]"' in seen_in(chat.requests[-1])[-1][1]
        for prompt, answer in [("forbidden", "Fine"), ("Fine", "forbidden")]:
            with pytest.raises(RefusedError, match="not allowed"):
                await chat.saying(answer).run(prompt, conversation_id="s")
        assert "forbidden" not in await chat.log()


async def test_a_given_history_is_imported_and_then_reconciled(chat):
    plain = Driver(None, chat.script).agent
    past = (await plain.run("weather")).all_messages()
    result = await chat.say("Hi", message_history=past)
    assert as_json(result.all_messages()[:4]) == as_json(past) and await chat.is_exact(result)
    result = await chat.say("Again", message_history=result.all_messages())
    new = [ai.ModelRequest.user_text_prompt("Only this")]
    assert (await chat.say(message_history=new)).output == "You said Only this after 9 items."
    for stale in (past, result.all_messages()):
        with pytest.raises(MisuseError, match="message_history differs"):
            await chat.say("Late", message_history=stale)
    assert len(await chat.messages()) == 10


async def test_the_stored_history_can_always_be_given_back(chat):
    for text in ("weather", "pay", None, "Hi", "Hi"):
        result = await chat.say(text, message_history=await chat.live.history("s"))
        assert await chat.is_exact(result)
    assert result.output == "You said Hi after 11 items."


async def test_erasure_leaves_the_other_responses_exact(chat):
    agent = chat.saying("a", [ai.ThinkingPart("Hm", signature="signed"), ai.TextPart("b")])
    await agent.run("one", conversation_id="s")
    result = await agent.run("two", conversation_id="s")
    await chat.session.erase((await chat.messages())[1].id)
    assert (await chat.stored("s"))[2:] == as_json(result.new_messages())


async def test_the_vercel_adapter_sends_its_own_copy(script):
    async with Chat.open(script, plugins=[Redactor()]) as chat:
        held = []
        for number, text in enumerate(["weather", "hunter2", "Bye"]):
            held.append(UIMessage(id=f"u{number}", role="user", parts=[TextUIPart(text=text)]))
            adapter = VercelAIAdapter(chat.agent, SubmitMessage(id="s", messages=held))
            result = [event async for event in adapter.run_stream_native()][-1].result
            held += VercelAIAdapter.dump_messages(result.new_messages())
            assert await chat.is_exact(result)
        assert result.output == "You said Bye after 7 items."
        assert len(await chat.messages()) == 8


async def test_the_ag_ui_adapter_sends_its_own_copy(chat):
    core = pytest.importorskip("ag_ui.core", reason="needs ag-ui-protocol")
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    held, empty = [], {"state": {}, "tools": [], "context": [], "forwarded_props": {}}
    for text in ("two cities", "Hi", "Hi"):
        held.append(core.UserMessage(id=f"u{len(held)}", content=text))
        posted = core.RunAgentInput(thread_id="s", run_id=f"r{len(held)}", messages=held, **empty)
        events = AGUIAdapter(chat.agent, posted).run_stream_native()
        result = [event async for event in events][-1].result
        held += AGUIAdapter.dump_messages(result.new_messages())
        assert await chat.is_exact(result)
    assert result.output == "You said Hi after 9 items."


async def test_a_capability_stays_loaded_for_a_call_that_was_waiting(chat):
    tools = [Tool(chat.script.pay, requires_approval=True)]
    bank = Capability(id="bank", description="Pays.", tools=tools, defer_loading=True)
    agent: Agent = chat.saying(
        [call("load_capability", "c1", id="bank")],
        [call("pay", "c2", amount=5)],
        "Paid",
        capabilities=[bank],
        output_type=[str, DeferredToolRequests],
    )
    await agent.run("Pay", conversation_id="s")
    await chat.session.approve(await chat.waiting_call())
    assert await chat.is_exact(await agent.run(conversation_id="s"))
    assert chat.script.tool_runs == ["pay 5"]


async def test_a_forks_history_continues_the_fork(chat):
    await chat.say("one")
    await chat.session.fork("copy")
    result = await chat.agent.run("two", message_history=await chat.live.history("copy"))
    assert result.conversation_id == "copy" and len(await chat.messages()) == 2
    assert await chat.live.history("copy") == result.all_messages()


@pytest.mark.parametrize("removed", [1, 2])
async def test_removing_the_first_messages_keeps_the_system_prompt(chat, removed):
    agent = chat.saying(*"abcd", system_prompt="Be kind.")
    for text in ("one", "two"):
        await agent.run(text, conversation_id="s")
    for message in (await chat.messages())[:removed]:
        await chat.session.remove_message(message.id)
    for text in ("three", "four"):
        assert await chat.is_exact(await agent.run(text, conversation_id="s"))
    said = [part.content for message in chat.requests[-1] for part in message.parts]
    assert said == ["Be kind.", *["one", "a", "two", "b", "three", "c", "four"][removed:]]


async def test_a_copy_with_an_edited_earlier_reply_is_refused(chat):
    agent = chat.saying("It is red.", "It is big.", "Yes.")
    for text in ("one", "two"):
        await agent.run(text, conversation_id="s")
    copy = await chat.live.history("s")
    copy[1].parts[0].content = "It is blue."
    with pytest.raises(MisuseError, match="differs"):
        await agent.run("three", message_history=copy)
    copy[1].parts[0].content = "It is"
    assert (await agent.run("three", message_history=copy)).output == "Yes."


async def test_half_of_a_surrogate_pair_does_not_fail_the_run(chat):
    agent = chat.saying(
        [call("name", "n")], "c\ud83d", tools=[Tool(lambda: "b\udc80", name="name")]
    )
    assert (await agent.run("a\udc80", conversation_id="s")).output == "c\ud83d"
    said = [text for _, text in seen_in(await chat.live.history("s"))]
    assert [said[0], *said[2:]] == ["a\ufffd", "b\ufffd", "c\ufffd"]


@pytest.mark.parametrize("held", ["Once", "Once upon a time"])
async def test_a_client_may_have_less_or_more_of_a_cut_off_reply(chat, held):
    await chat.session.add_message(Message.user("one"))
    await chat.session.add_message(Message.assistant("Once upon", interrupted=True))
    copy = [ai.ModelRequest.user_text_prompt("one"), ai.ModelResponse([ai.TextPart(held)])]
    agent = chat.saying("a", "b")
    for text in ("two", "three"):
        copy += (await agent.run(text, conversation_id="s", message_history=copy)).new_messages()
    assert await chat.texts() == ["one", "Once upon", "two", "a", "three", "b"]


async def test_an_edit_of_a_calls_input_replaces_arguments_that_came_as_text(chat):
    part = ai.ToolCallPart("get_weather", '{"city": "Oslo"}', "w", id="signed")
    agent = chat.saying([part], "a", "b", tools=[chat.script.get_weather])
    await agent.run("one", conversation_id="s")
    message = (await chat.messages())[1]
    edited = message.tool_calls[0].replace(input={"city": "Rome"})
    await chat.session.replace_message(message.replace(content=[edited]))
    assert await chat.is_exact(await agent.run("two", conversation_id="s"))
    (seen,) = chat.requests[-1][1].parts
    assert (seen.args_as_dict(), seen.id) == ({"city": "Rome"}, "signed")
