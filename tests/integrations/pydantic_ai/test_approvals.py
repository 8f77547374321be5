"""Approvals, outside calls and permission rules."""

import asyncio

import pytest

pytest.importorskip("pydantic_ai", reason="needs pydantic-ai")

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    RunCancelled,
    RunContext,
    Tool,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.test import TestModel as SampleModel

from statebus import Rule
from statebus.errors import ToolStateError
from tests.integrations.pydantic_ai.driver import seen_in
from tests.integrations.pydantic_ai.support import Chat, call

pytestmark = pytest.mark.anyio
PAUSES = [str, DeferredToolRequests]


def results_in(messages):
    return [text for kind, text in seen_in(messages) if kind == "result"]


async def outcomes(chat):
    return [record.outcome for record in (await chat.session.snapshot()).tool_calls.values()]


@pytest.fixture
def mixed(chat):
    """One response calls a plain tool, one that asks from inside, and an outside one."""
    bodies = []

    def transfer(ctx: RunContext, amount: int) -> str:
        bodies.append("transfer")
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        return f"Sent {amount}"

    def render() -> str:
        bodies.append("render")
        raise CallDeferred({"job": 7})

    calls = [call("get_weather", "w", city="Oslo"), call("transfer", "t", amount=9)]
    tools = [chat.script.get_weather, transfer, render]
    return chat.saying([*calls, call("render", "r")], "Done", tools=tools), bodies


async def test_calls_are_answered_one_at_a_time_across_runs(chat, mixed):
    agent, bodies = mixed

    async def run(text=None):
        result = await agent.run(text, conversation_id="s", output_type=PAUSES)
        assert await chat.is_exact(result)
        return result.output

    first, again = await run("Go"), await run()
    assert again == first and first.metadata == {"t": {"why": "large"}, "r": {"job": 7}}
    asking, submitted = (await chat.session.snapshot()).open_calls
    assert (asking.status, submitted.status) == ("asking", "submitted")
    await chat.session.approve(asking.call, input={"amount": 2})
    rest = await run()
    assert (rest.approvals, rest.calls) == ([], first.calls)
    await chat.session.finish_tool(submitted.call, {"frames": 3})
    assert await run() == "Done" and len(chat.requests) == 2
    assert results_in(chat.requests[-1]) == ["Sunny in Oslo", "Sent 2", '{"frames":3}']
    assert sorted(bodies) == ["render", "transfer", "transfer"]
    assert chat.script.tool_runs == ["get_weather Oslo"]


async def test_the_frameworks_answers_and_the_sessions_can_be_mixed(chat, mixed):
    agent, _ = mixed
    await agent.run("Go", conversation_id="s", output_type=PAUSES)
    await chat.session.approve(await chat.waiting_call())
    results = DeferredToolResults(calls={"r": "Rendered"})
    result = await agent.run("Thanks", conversation_id="s", deferred_tool_results=results)
    assert results_in(chat.requests[-1]) == ["Sunny in Oslo", "Sent 9", "Rendered"]
    assert await outcomes(chat) == ["success"] * 3 and await chat.is_exact(result)
    assert (await chat.messages())[-2].source.kind == "user"


async def test_an_agent_that_cannot_pause_waits_in_its_turn(chat, mixed):
    run = asyncio.create_task(mixed[0].run("Go", conversation_id="s"))
    state = await chat.until(lambda state: "submitted" in [it.status for it in state.open_calls])
    *_, asking, submitted = (await chat.until(lambda s: s.seq >= state.seq)).open_calls
    await chat.session.finish_tool(submitted.call, "No GPU", is_error=True)
    await chat.until(lambda state: "asking" in [it.status for it in state.open_calls])
    await chat.session.approve(asking.call, input={"amount": 2})
    assert await chat.is_exact(await run)
    assert sorted(results_in(chat.requests[-1])) == ["No GPU", "Sent 2", "Sunny in Oslo"]


async def test_a_new_prompt_closes_the_waiting_calls(chat, mixed):
    agent, _ = mixed
    await agent.run("Go", conversation_id="s", output_type=PAUSES)
    assert await chat.is_exact(await agent.run("Never mind", conversation_id="s"))
    assert await outcomes(chat) == ["success", "interrupted", "interrupted"]
    assert (await chat.session.snapshot()).status == "idle"


@pytest.mark.parametrize("output_type", [str, PAUSES])
async def test_an_approved_call_may_go_outside(chat, output_type):
    def order() -> str:
        raise CallDeferred

    tools = [Tool(order, requires_approval=True)]
    agent = chat.saying([call("order", "c1")], "Done", tools=tools, output_type=output_type)

    async def drive():
        result = await agent.run("Go", conversation_id="s")
        while isinstance(result.output, DeferredToolRequests):
            await chat.until(lambda state: state.status != "waiting")
            result = await agent.run(conversation_id="s")
        return result

    run = asyncio.create_task(drive())
    await chat.session.approve(waiting := await chat.waiting_call())
    await chat.until(lambda state: state.open_calls[0].status == "submitted")
    await chat.session.finish_tool(waiting, "Shipped")
    assert results_in((await run).all_messages()) == ["Shipped"]


async def test_a_wait_in_the_turn_survives_a_restart(script, tmp_path):
    async with Chat.open(script, tmp_path / "chat.db") as chat:
        run = asyncio.create_task(chat.but(output_type=str).arun("s", "pay"))
        waiting = await chat.waiting_call()
    assert (await run).status == "stopped"
    async with Chat.open(script, tmp_path / "chat.db") as chat:
        await chat.session.approve(waiting)
        assert (await chat.but(output_type=str).say()).output == "The tool said: Paid 5"


async def test_stop_ends_a_wait_in_the_turn(chat):
    chat = chat.but(output_type=str)
    run = asyncio.create_task(chat.arun("s", "pay"))
    await chat.waiting_call()
    await chat.session.cancel()
    assert (await run).status == "stopped"
    assert await chat.is_exact(await chat.say("Hi"))
    assert await outcomes(chat) == ["not_run"] and not chat.script.tool_runs


@pytest.mark.parametrize("output_type", [str, PAUSES])
async def test_the_agents_own_handler_still_answers(chat, output_type):
    handler = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    result = await chat.but(output_type=output_type, capabilities=[handler]).say("pay")
    assert result.output == "The tool said: Paid 5" and await outcomes(chat) == ["success"]


@pytest.mark.parametrize(
    ("answer", "outcome", "amount"),
    [(ToolApproved(override_args={"amount": 1}), "success", 1), (ToolDenied("No"), "denied", 5)],
)
async def test_the_frameworks_answer_shows_in_the_session(chat, answer, outcome, amount):
    (asked,) = (await chat.say("pay")).output.approvals
    results = DeferredToolResults(approvals={asked.tool_call_id: answer})
    assert await chat.is_exact(await chat.say(deferred_tool_results=results))
    (record,) = (await chat.session.snapshot()).tool_calls.values()
    assert (record.outcome, record.call.input) == (outcome, {"amount": amount})


async def test_a_stream_ends_waiting_and_goes_on(chat):
    async def stream(text):
        async with chat.agent.run_stream(text, conversation_id="s", model=model) as result:
            return await result.get_output()

    model = SampleModel(call_tools=["pay"])
    assert isinstance(await stream("Go"), DeferredToolRequests)
    await chat.session.approve(await chat.waiting_call())
    assert "Paid 0" in await stream(None)


async def test_permission_rules_apply_to_plain_tools(chat):
    rules = [Rule("deny", "get_weather", {"city": "Lima"}), Rule("ask", "get_weather")]
    await chat.session.set_permissions(rules)
    run = asyncio.create_task(chat.say("two cities"))
    await chat.session.approve(await chat.waiting_call(), input={"city": "Rome"})
    assert await chat.is_exact(await run)
    assert chat.script.tool_runs == ["get_weather Rome"]
    assert await outcomes(chat) == ["success", "denied"]


def send(amount: int) -> str:
    return f"Sent {amount}"


ASKS = {"tools": [Tool(send, requires_approval=True)], "output_type": PAUSES}


async def resume_with(chat, call_id, amount, **options):
    answer = ToolApproved(override_args={"amount": amount})
    results = DeferredToolResults(approvals={call_id: answer})
    agent = chat.saying("Done", **ASKS)
    return await agent.run(conversation_id="s", deferred_tool_results=results, **options)


async def test_edited_arguments_apply_to_a_call_of_an_imported_history(chat):
    elsewhere = await Agent(SampleModel(), **ASKS).run("Go")
    (asked,) = elsewhere.output.approvals
    result = await resume_with(
        chat, asked.tool_call_id, 3, message_history=elsewhere.all_messages()
    )
    assert results_in(result.all_messages()) == ["Sent 3"] and await chat.is_exact(result)
    assert (await chat.messages())[1].tool_calls[0].input == {"amount": 3}


@pytest.mark.parametrize(("edit", "amount"), [(None, 9), ({"amount": 7}, 7)])
async def test_edited_arguments_cannot_contradict_the_sessions_approval(chat, edit, amount):
    await chat.saying([call("send", "c", amount=9)], **ASKS).run("Go", conversation_id="s")
    await chat.session.approve(await chat.waiting_call(), input=edit)
    with pytest.raises(ToolStateError, match="other arguments"):
        await resume_with(chat, "c", 3)
    assert results_in((await resume_with(chat, "c", amount)).all_messages()) == [f"Sent {amount}"]


async def ask_about_external_calls(chat):
    await chat.session.set_permissions(rules=[Rule("ask", "render")])
    agent = chat.saying(
        [call("render", "a", scene=1), call("render", "b", scene=2)],
        toolsets=[ExternalToolset([ToolDefinition(name="render")])],
        output_type=PAUSES,
    )
    run = asyncio.create_task(agent.run("Go", conversation_id="s"))
    state = await chat.until(
        lambda state: [it.status != "pending" for it in state.open_calls] == [True, True]
    )
    assert [it.status for it in state.open_calls] == ["asking", "asking"]
    return run, *state.pending_calls


async def test_a_rule_asks_before_an_external_call_goes_out(chat):
    run, first, second = await ask_about_external_calls(chat)
    await chat.session.deny(second)
    await chat.session.approve(first, input={"scene": 5})
    result = await run
    assert [(it.tool_call_id, it.args) for it in result.output.calls] == [("a", {"scene": 5})]
    assert result.output.validated_args == {"a": {"scene": 5}}
    assert [it.status for it in (await chat.session.snapshot()).open_calls] == ["submitted"]
    assert await outcomes(chat) == [None, "denied"] and await chat.is_exact(result)


async def test_stop_sends_out_no_call_that_a_rule_asks_about(chat):
    run, *_ = await ask_about_external_calls(chat)
    await chat.session.cancel()
    with pytest.raises(RunCancelled):
        await run
    assert [it.status for it in (await chat.session.snapshot()).open_calls] == ["asking"] * 2
