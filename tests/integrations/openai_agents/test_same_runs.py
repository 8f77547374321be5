"""A live run gives the outputs, the model inputs and the history that the SDK gives alone."""

from contextlib import closing

import agents
import pytest
from agents import Agent, InputGuardrail, OutputGuardrail, Runner, SQLiteSession, function_tool
from agents.extensions.handoff_filters import remove_all_tools
from agents.testing import ModelStep
from openai.types.responses import ResponseCompletedEvent, ResponseOutputItem
from pydantic import BaseModel, TypeAdapter

from statebus.events import MessageAdded, ToolExecuted
from tests.formats.streams import responses_items
from tests.integrations.openai_agents.support import Tools, call, chatting, model, say, tripwire

pytestmark = pytest.mark.anyio

SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
SEARCH["action"] = {"type": "search", "query": "otters"}


class City(BaseModel):
    name: str


def output(items):
    return TypeAdapter(list[ResponseOutputItem]).validate_python(items)


def whole(items):
    """The scripted model cannot stream the calls of built-in tools by itself."""
    usage = {"input_tokens": 10, "output_tokens": 1, "total_tokens": 11}
    event = ResponseCompletedEvent.construct(
        type="response.completed", response={"id": "resp", "output": items, "usage": usage}
    )
    return ModelStep.respond(
        lambda call: ModelStep.stream([event]) if call.streamed else output(items)
    )


def shell(tools):
    item = {"type": "shell_call", "id": "sh_1", "call_id": "s", "status": "completed"}
    tool = agents.ShellTool(executor=lambda request: "Listed", needs_approval=True)
    step = whole([item | {"action": {"commands": ["ls"]}}])
    return tools.agent(step, [say("Done")], tools=[tool]), {}


def custom(tools):
    item = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "text"}
    tool = agents.CustomTool("patch", "Patch.", lambda *_: "Patched", needs_approval=True)
    return tools.agent(whole([item]), [say("Done")], tools=[tool]), {}


def out_of_order(tools):
    class Release(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            tools.fast_is_done.set()

    step = [say("Wait"), call("slow", "a"), call("echo", "b", text="x")]
    return tools.agent(step, [say("Done")]), {"hooks": Release()}


def reasoning(tools, **options):
    first = output(responses_items("Wait", ("a", "echo", {"text": "x"})))
    return tools.agent(first, whole([SEARCH, *responses_items("Done")])), options


def handoff(tools, **options):
    other = tools.agent([say("Done")], name="other")
    step = [call("transfer_to_other", "h"), call("echo", "a", text="x")]
    return tools.agent(step, handoffs=[other]), options


def filtered_handoff(tools, *beside):
    other = agents.handoff(tools.agent([say("Done")], name="other"), input_filter=remove_all_tools)
    return tools.agent([*beside, call("transfer_to_other", "h")], handoffs=[other]), {}


def guarded_handoff(tools):
    guards = [OutputGuardrail(lambda *_: agents.GuardrailFunctionOutput(0, False))]
    other = tools.agent([say("Done")], name="other", output_guardrails=guards)
    steps = [call("pay", "p", amount=1)], [say("Wait"), call("transfer_to_other", "h")]
    return tools.agent(*steps, handoffs=[other], output_guardrails=guards), {}


def agent_as_tool(tools):
    inner = Agent("inner", model=model([say("Inside")])).as_tool("ask", "Ask.")
    return tools.agent([call("ask", "a", input="x")], [say("Done")], tools=[inner]), {}


def failing_tool(tools):
    @function_tool
    def fail():
        raise ValueError("No")

    return tools.agent([call("fail", "a")], [say("Done")], tools=[fail]), {}


def picture(tools):
    @function_tool
    def draw():
        return agents.ToolOutputImage(image_url="data:image/png;base64,AAAA")

    return tools.agent([call("draw", "a")], [say("Done")], tools=[draw]), {}


ECHO = [say("Wait"), call("echo", "a", text="x")]
#: A nested history quotes items as JSON, and stored items do not keep the order of their keys.
NESTING = agents.RunConfig(nest_handoff_history=True, session_settings={"limit": 0})
BLOCKED = {"output_guardrails": [OutputGuardrail(tripwire)]}
CASES = {
    "parallel tools that finish out of order": out_of_order,
    "reasoning and a hosted tool": reasoning,
    "reasoning without ids": lambda t: reasoning(
        t, run_config={"reasoning_item_id_policy": "omit"}
    ),
    "a handoff beside a tool": handoff,
    "a nested handoff": lambda t: handoff(t, run_config=NESTING),
    "a handoff that its filter drops": filtered_handoff,
    "a filtered handoff after text": lambda t: filtered_handoff(t, say("Wait")),
    "a handoff after an approval, with output guardrails": guarded_handoff,
    "a handoff beside an approval": lambda t: (
        t.agent(
            [call("transfer_to_other", "h"), call("pay", "p", amount=1)],
            handoffs=[t.agent([say("Done")], name="other")],
        ),
        {},
    ),
    "an agent as a tool": agent_as_tool,
    "a tool that fails": failing_tool,
    "a shell call": shell,
    "a custom tool": custom,
    "an image as a result": picture,
    "an empty answer": lambda t: (t.agent([say("")]), {}),
    "empty text before a call": lambda t: (t.agent([say(""), ECHO[1]], [say("Done")]), {}),
    "structured output": lambda t: (t.agent([say('{"name":"Oslo"}')], output_type=City), {}),
    "output of the wrong shape": lambda t: (t.agent([say("{}")], output_type=City), {}),
    "a tool's result as output": lambda t: (
        t.agent(ECHO, tool_use_behavior="stop_on_first_tool"),
        {},
    ),
    "too many turns": lambda t: (t.agent(ECHO), {"max_turns": 1}),
    "too many turns, handled": lambda t: (
        t.agent(ECHO),
        {"max_turns": 1, "error_handlers": {"max_turns": lambda data: "Sorry"}},
    ),
    "a model that fails": lambda t: (t.agent(ValueError("Down")), {}),
    "a tripped output": lambda t: (t.agent(ECHO, [say("Rude")], **BLOCKED), {}),
    "a tripped result": lambda t: (
        t.agent(ECHO, tool_use_behavior="stop_on_first_tool", **BLOCKED),
        {},
    ),
    "a tripped input": lambda t: (
        t.agent([say("No")], input_guardrails=[InputGuardrail(tripwire, run_in_parallel=False)]),
        {},
    ),
    "a limit": lambda t: (
        t.agent([say("Done")]),
        {"run_config": {"session_settings": {"limit": 1}}},
    ),
    "a callback that changes the input": lambda t: (
        t.agent([say("Done")]),
        {"run_config": {"session_input_callback": lambda old, new: [new[0] | {"content": "Hey"}]}},
    ),
    "a filter": lambda t: (
        t.agent([say("Done")]),
        {"run_config": {"call_model_input_filter": only_the_last}},
    ),
    "an approval": lambda t: (t.agent([call("pay", "p", amount=1), *ECHO], [say("Done")]), {}),
    "an approval whose items the SDK holds back": lambda t: (
        t.agent(
            [say("Wait"), call("pay", "p", amount=1)],
            tool_use_behavior="stop_on_first_tool",
            output_guardrails=[
                OutputGuardrail(lambda *_: agents.GuardrailFunctionOutput(0, False))
            ],
        ),
        {},
    ),
}


def only_the_last(data):
    data.model_data.input = data.model_data.input[-1:]
    return data.model_data


async def talk(run, case):
    """Return what the caller and the model saw, and the input tokens of the whole talk."""
    agent, options = case(Tools())
    await run(Agent("First", model=model([say("Hello")])), "Hi")
    try:
        result = await run(agent, "Go", **options)
        if result.interruptions:
            state = result.to_state()
            state.approve(result.interruptions[0])
            result = await run(agent, state, **options)
    except (agents.AgentsException, ValueError) as error:
        seen = type(error), str(error)
    else:
        assert result.last_agent is agent or agent.handoffs
        kinds = [item.type for item in result.new_items]
        tokens = result.context_wrapper.usage.input_tokens
        seen = result.last_agent.name, result.final_output, kinds, result.to_input_list(), tokens
    return seen, [request.input for request in agent.model.calls]


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", CASES)
async def test_a_run_is_as_it_is_on_the_sdks_own_session(name, stream):
    with closing(SQLiteSession("s")) as theirs:
        expected = await talk(lambda *a, **k: Runner.run(*a, session=theirs, **k), CASES[name])
        history = await theirs.get_items()
    async with chatting(stream) as chat:
        executed = []
        chat.bus.subscribe(executed.append, ToolExecuted)
        assert await talk(chat.run, CASES[name]) == expected
        assert await chat.items() == history
        state = await chat.state()
    assert (
        len(executed) == len(state.tool_calls) and not state.pending_calls and state.draft is None
    )
    if len(expected[0]) > 2:
        assert state.usage.input_tokens == 10 + expected[0][-1]


async def test_a_tripped_output_is_never_a_message_and_its_usage_counts():
    async with chatting() as chat:
        added = []
        chat.bus.subscribe(added.append, MessageAdded)
        with pytest.raises(agents.OutputGuardrailTripwireTriggered):
            await chat.run(Tools().agent([say("Rude")], **BLOCKED), "Hi")
        state = await chat.state()
    assert [event.message.text for event in added] == ["Hi"]
    assert (state.status, state.answer, state.usage.input_tokens) == ("error", None, 10)


async def test_a_reply_goes_if_an_input_guardrail_trips_after_it():
    tools = Tools()

    class Release(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            tools.fast_is_done.set()

    async def late(*args):
        await tools.fast_is_done.wait()
        return tripwire(*args)

    async with chatting() as chat:
        agent = tools.agent([say("Rude")], input_guardrails=[InputGuardrail(late)])
        with pytest.raises(agents.InputGuardrailTripwireTriggered):
            await chat.run(agent, "Hi", hooks=Release())
        assert await chat.texts() == ["Hi"]


async def test_a_failed_tool_shows_as_an_error():
    async with chatting() as chat:
        await chat.run(failing_tool(Tools())[0], "Hi")
        assert await chat.outcomes() == ["error"]


async def test_a_filtered_handoff_stays_with_its_result_if_a_tool_ran_beside_it():
    async with chatting() as chat:
        await chat.run(filtered_handoff(Tools(), ECHO[1])[0], "Hi")
        assert await chat.outcomes() == ["success"] * 2
        assert (await chat.items())[-2]["output"] == '{"assistant": "other"}'
        assert (await chat.state()).answer == "Done"
