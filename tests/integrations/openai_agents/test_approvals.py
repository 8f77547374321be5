"""Approvals and permission rules."""

import asyncio
from dataclasses import dataclass

import pytest
from agents import AgentHooks, RunContextWrapper, Runner, RunState, function_tool, tool_namespace
from agents.testing import function_call

from statebus import Message, Permissions, Rule
from statebus.errors import MisuseError
from statebus.events import TurnEnded
from statebus.integrations.openai_agents import StateBusSession, live
from statebus.plugins import Worker
from tests.integrations.openai_agents.support import Redactor, Tools, call, chatting, say
from tests.integrations.openai_agents.test_same_runs import custom, output, responses_items, shell
from tests.provider_rules import check_openai_responses

pytestmark = pytest.mark.anyio

PAY = output(responses_items("Wait", ("e", "echo", {"text": "x"}), ("p", "pay", {"amount": 5})))
DONE = [say("Done")]


def outputs(agent):
    items = agent.model.last_call.input
    check_openai_responses({"input": items})
    return [item["output"] for item in items if "output" in item]


@pytest.mark.parametrize("change", ["none", "edit", "erase", "rewind", "arguments", "message"])
async def test_an_approved_call_runs_once_whatever_has_become_of_the_transcript(change):
    tools = Tools()
    async with chatting() as chat:
        await chat.run(tools.agent(PAY), "Pay hunter2")
        key, (first, reply, _) = await chat.waiting(), (await chat.state()).messages
        if change == "edit":
            await chat.session.replace_message(first.id, "Pay up")
        elif change == "erase":
            await chat.session.erase(first.id)
            assert "hunter2" not in repr([e.to_dict() for e in await chat.session.history()])
            assert not (await chat.state()).record_keys()
        elif change == "rewind":
            await chat.session.rewind(first.id)
            await chat.session.switch_to(reply.id)
        elif change == "message":
            await chat.session.add_message(Message.user("Hurry"))
        await chat.session.approve(key, input={"amount": 2} if change == "arguments" else None)
        agent, amount = tools.agent(DONE), 2 if change == "arguments" else 5
        assert (await chat.run(agent)).final_output == "Done"
        assert tools.runs == ["x", amount] and outputs(agent) == ["Echo x", f"Paid {amount}"]
        shown = str(agent.model.last_call.input)
        assert ("hunter2" in shown) == (change not in ("edit", "erase"))
        assert ("Hurry" in shown) == (change == "message")
        assert await chat.outcomes() == ["success"] * 2
        assert (await chat.texts()).count("Wait") == 1
        state = await chat.state()
    assert (state.status, state.record_keys(), state.usage.input_tokens) == ("idle", [], 20)


async def test_a_rewind_to_before_the_call_asks_the_model_again():
    tools = Tools()
    async with chatting() as chat:
        await chat.run(tools.agent(PAY), "Pay")
        await chat.session.rewind((await chat.state()).messages[0].id)
        assert (await chat.run(tools.agent(DONE))).final_output == "Done"
        assert tools.runs == ["x"] and not (await chat.state()).record_keys()


async def test_a_state_that_is_given_again_runs_nothing_twice():
    tools = Tools()
    async with chatting() as chat:
        agent = tools.agent(PAY, DONE, DONE)
        result = await chat.run(agent, "Pay")
        for state in result.to_state(), result.to_state():
            state.approve(result.interruptions[0])
            await chat.run(agent, state)
    assert tools.runs == ["x", 5] and outputs(agent) == ["Echo x", "Paid 5"]


@pytest.mark.parametrize("rejects", [True, False])
async def test_a_given_state_takes_the_sessions_approval_unless_it_rejects(rejects):
    tools = Tools()
    async with chatting() as chat:
        agent = tools.agent(PAY, DONE)
        state = (await chat.run(agent, "Pay")).to_state()
        await chat.session.approve(await chat.waiting())
        if rejects:
            state.reject(state.get_interruptions()[0])
        assert (await chat.run(agent, state)).final_output == "Done"
        assert await chat.outcomes() == ["success", "denied" if rejects else "success"]
    assert tools.runs == ["x"] + [5] * (not rejects)


async def test_a_given_state_with_old_arguments_is_refused():
    async with chatting() as chat:
        agent = Tools().agent(PAY)
        state = (await chat.run(agent, "Pay")).to_state()
        await chat.session.approve(await chat.waiting(), input={"amount": 1})
        with pytest.raises(MisuseError, match="pass None"):
            await chat.run(agent, state)


@pytest.mark.parametrize("edited", [True, False])
async def test_the_agent_after_a_handoff_goes_on_with_the_context(edited):
    @dataclass
    class Account:
        lock: object

    @function_tool(needs_approval=True)
    def send(context: RunContextWrapper, amount: int):
        return f"Sent {amount} with {type(context.context).__name__}"

    step = [function_call("send", {"amount": 5}, call_id="p", namespace="bank")]
    bank = tool_namespace(name="bank", description="A bank.", tools=[send])
    other = Tools().agent(step, DONE, name="other", tools=bank)
    agent = Tools().agent([call("transfer_to_other", "h")], handoffs=[other])
    async with chatting() as chat:
        await chat.run(agent, "Pay", context=Account(object()))
        await chat.session.approve(await chat.waiting(), input={"amount": 1} if edited else None)
        assert (await chat.run(agent, context=Account(None))).last_agent is other
    assert other.model.last_call.input[-1]["output"] == f"Sent {1 if edited else 5} with Account"


@pytest.mark.parametrize("how", ["approve", "deny", "state"])
async def test_an_approval_inside_an_agent_tool_is_answered_in_the_session(how):
    tools = Tools()
    inner = tools.agent([call("pay", "p", amount=5)], [say("Inside")], name="inner")
    agent = tools.agent([call("ask", "a", input="x")], DONE, tools=[inner.as_tool("ask", "Ask.")])
    async with chatting() as chat:
        await chat.run(agent, "Pay")
        result, state = await chat.run(agent), None
        if how == "state":
            (state := result.to_state()).approve(result.interruptions[0])
        else:
            await getattr(chat.session, how)(await chat.waiting())
        result = await chat.run(agent, state)
        assert await chat.items() == result.to_input_list()
        state = await chat.state()
    assert outputs(agent) == ["Inside"] and tools.runs == [5] * (how != "deny")
    assert (state.status, state.usage.input_tokens) == ("idle", 40)


@pytest.mark.parametrize("how", ["approve", "deny"])
@pytest.mark.parametrize("case", [shell, custom])
async def test_other_kinds_of_tool_are_answered_in_the_session(case, how):
    agent, _ = case(Tools())
    async with chatting() as chat:
        await chat.run(agent, "Go")
        await getattr(chat.session, how)(await chat.waiting())
        result = await chat.run(agent)
        assert result.final_output == "Done" and await chat.items() == result.to_input_list()
        assert (await chat.state()).status == "idle"
    assert ("denied" in str(agent.model.last_call.input[-1])) == (how == "deny")


async def test_calls_that_never_started_go_on_from_a_plain_session():
    tools, other = Tools(), Tools().agent(name="other")
    async with chatting() as chat:
        calls = [call("echo", "e", text="x"), call("transfer_to_other", "h")]
        calls.append(call("pay", "p", amount=5))
        items = [{"role": "user", "content": "Pay"}, {"role": "assistant", "content": "Wait"}]
        await StateBusSession(chat.session).add_items([*items, *calls])
        agent = tools.agent(DONE, handoffs=[other])
        assert (await chat.run(agent)).interruptions and tools.runs == ["x"]
        await chat.session.approve(await chat.waiting())
        assert (await chat.run(agent)).final_output == "Done"
        assert await chat.texts() == ["Pay", "Wait", "Done"]
    assert sorted(outputs(agent)) == ["Echo x", "Paid 5", "The tool was not run."]


async def test_a_deny_rule_refuses_a_function_but_not_a_handoff():
    tools = Tools()
    other = tools.agent(PAY, DONE, name="other")
    async with chatting(permissions=Permissions(mode="deny")) as chat:
        await chat.run(tools.agent([call("transfer_to_other", "h")], handoffs=[other]), "Pay")
        assert await chat.outcomes() == ["success", "denied", "denied"]
    assert not tools.runs and "denied" in outputs(other)[-1]


async def test_a_deny_rule_refuses_a_tool_in_a_namespace():
    tools = Tools()
    bank = tool_namespace(name="bank", description="A bank.", tools=tools.agent().tools[:1])
    step = [function_call("echo", {"text": "x"}, call_id="e", namespace="bank")]
    async with chatting(permissions=Permissions(rules=[Rule("deny", "echo")])) as chat:
        assert (await chat.run(tools.agent(step, DONE, tools=bank), "Hi")).final_output == "Done"
    assert not tools.runs


async def test_a_call_that_a_rule_asked_about_goes_on_after_its_run_has_gone():
    tools = Tools()
    async with chatting(permissions=Permissions(rules=[Rule("ask", "echo")])) as chat:
        running = asyncio.create_task(chat.run(tools.agent([call("echo", "e", text="x")]), "Hi"))
        key = await chat.waiting()
        running.cancel()
        await asyncio.wait([running])
        assert (await chat.run(agent := tools.agent(DONE))).interruptions and not tools.runs
        await chat.session.approve(key)
        assert (await chat.run(agent)).final_output == "Done" and tools.runs == ["x"]


@pytest.mark.parametrize("input", [None, {"amount": 2}])
async def test_an_ask_rule_waits_in_the_run_and_a_person_is_asked_once(input):
    tools = Tools()
    async with chatting(permissions=Permissions(rules=[Rule("ask", "pay")])) as chat:
        running = asyncio.create_task(chat.run(agent := tools.agent(PAY, DONE), "Pay"))
        await chat.session.approve(await chat.waiting(), input=input)
        result = await running
        assert result.final_output == "Done" and await chat.items() == result.to_input_list()
        assert (await chat.state()).usage.input_tokens == 20
    assert sorted(outputs(agent)) == ["Echo x", "Paid 2" if input else "Paid 5"]


async def test_what_a_guard_took_out_is_in_no_record():
    tools = Tools()
    async with chatting(plugins=[Redactor()]) as chat:
        await chat.run(tools.agent([call("secret", "s")], PAY), "Pay")
        assert not (await chat.state()).record_keys()
        await chat.session.approve(await chat.waiting())
        await chat.run(agent := tools.agent(DONE))
    assert outputs(agent) == ["The key is ***", "Echo x", "Paid 5"]


async def test_a_worker_waits_for_an_approval_and_goes_on():
    tools = Tools()
    agent = tools.agent(PAY, DONE)

    async def work(turn):
        await live(Runner, chat.bus).run(agent, None, session_id=turn.session.id)

    async with chatting(plugins=[Worker(work)]) as chat:
        ended = asyncio.Event()
        chat.bus.subscribe(lambda event: ended.set(), TurnEnded)
        await chat.session.send(Message.user("Pay"))
        await ended.wait()
        await chat.session.approve(await chat.waiting())
        assert (await chat.session.answered()).answer == "Done"
    assert tools.runs == ["x", 5]


@pytest.mark.parametrize("is_stored", [False, True], ids=["fresh", "after a crash"])
@pytest.mark.parametrize("name", ["echo", "pay"])
@pytest.mark.parametrize("arguments", ['{"text": "x', "[]"])
async def test_the_model_is_told_of_arguments_that_cannot_be_read(arguments, name, is_stored):
    tools = Tools()
    step = [function_call(name, arguments, call_id="a"), call("echo", "b", text="y")]
    async with chatting() as chat:
        if is_stored:
            items = [item.model_dump(exclude_none=True) for item in step]
            await StateBusSession(chat.session).add_items([{"role": "user", "content": "Hi"}])
            await StateBusSession(chat.session).add_items(items)
        agent = tools.agent(DONE) if is_stored else tools.agent(step, DONE)
        assert (await chat.run(agent, None if is_stored else "Hi")).final_output == "Done"
        assert await chat.outcomes() == ["error", "success"]
    told = {item["call_id"]: item["output"] for item in agent.model.last_call.input[-2:]}
    assert tools.runs == ["y"] and "could not be read" in told["a"]


@dataclass
class Secrets:
    key: str


@pytest.mark.parametrize("is_inside", [False, True], ids=["a custom tool", "in a sub-agent"])
@pytest.mark.parametrize(
    "context", [{"key": "hunter2"}, Secrets("hunter2"), {"key": "hunter2", "pool": object()}]
)
async def test_the_record_is_kept_and_holds_none_of_the_context(context, is_inside):
    tools, seen = Tools(), []

    class Watch(AgentHooks):
        async def on_tool_start(self, context, agent, tool):
            seen.append(context.context)

    inner = tools.agent([call("pay", "p", amount=1)], DONE, name="inner", hooks=Watch())
    outer = tools.agent([call("ask", "a", input="x")], DONE, tools=[inner.as_tool("ask", "Ask.")])
    agent = outer if is_inside else custom(tools)[0].clone(hooks=Watch())
    async with chatting() as chat:
        await chat.run(agent, "Go", context=context)
        (kept,) = (await chat.session.read_records((await chat.state()).record_keys())).values()
        assert b"hunter2" not in kept
        await chat.session.approve(await chat.waiting())
        assert (await chat.run(agent, context=context)).final_output == "Done"
    assert seen == [context]


async def test_a_run_whose_state_is_too_large_for_a_record_still_waits(monkeypatch):
    to_json, tools = RunState.to_json, Tools()
    async with chatting() as chat:
        with monkeypatch.context() as patch:
            patch.setattr(RunState, "to_json", lambda *a, **k: to_json(*a, **k) | {"": "x" * 2**25})
            assert (await chat.run(tools.agent(PAY), "Pay")).interruptions
        await chat.session.approve(await chat.waiting())
        assert (await chat.run(tools.agent(DONE))).final_output == "Done"
    assert tools.runs == ["x", 5]
