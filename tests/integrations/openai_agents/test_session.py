"""The session for the OpenAI Agents SDK, alone and under the real runner."""

import anyio
import pytest
from agents import (
    Agent,
    Model,
    ModelResponse,
    RunConfig,
    Runner,
    Session,
    SessionSettings,
    SQLiteSession,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputItem
from pydantic import TypeAdapter

from statebus import Message, MessageWindow, OpaqueBlock, StateBus, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.events import ToolExecuted
from statebus.formats import openai_responses
from statebus.integrations.openai_agents import StateBusSession
from tests.formats.attachments import PDF
from tests.formats.streams import responses_items
from tests.formats.support import SAMPLED, histories, valid
from tests.provider_rules import check_openai_responses

pytestmark = pytest.mark.anyio
set_tracing_disabled(True)

ASK = {"role": "user", "content": "Hi"}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{ }"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "1"}
ODD_ITEMS = [
    {"role": "system", "content": "S"},
    OUTPUT,
    {"type": "reasoning", "id": "rs_0", "summary": []},
    ASK,
    {"role": "assistant", "content": "a"},
    {"role": "assistant", "content": ""},
    *[CALL, OUTPUT, OUTPUT, CALL, OUTPUT | {"output": []}],
    {"role": "user", "content": []},
    {"type": "shell_call", "call_id": "s"},
    {"anything": [2**70]},
    *responses_items("Hello", ("b", "f", {})),
]


class Scripted(Model):
    def __init__(self, *replies):
        self.replies, self.inputs = list(replies), []

    async def get_response(self, system_instructions, input, *args, **kwargs):
        check_openai_responses({"input": input})
        self.inputs.append(input)
        output = TypeAdapter(list[ResponseOutputItem]).validate_python(self.replies.pop(0))
        return ModelResponse(output=output, usage=Usage(), response_id=None)

    async def stream_response(self, *args, **kwargs):
        output = (await self.get_response(*args, **kwargs)).output
        response = Response.model_construct(id="r", output=output)
        yield ResponseCompletedEvent(
            type="response.completed", sequence_number=0, response=response
        )


@function_tool
def double(n: int) -> int:
    return 2 * n


async def run(model, text, session):
    agent = Agent(name="Doubler", model=model, tools=[double])
    config = RunConfig(tracing_disabled=True)
    return await Runner.run(agent, text, session=session, run_config=config)


async def test_the_runner_uses_tools_and_resumes_after_a_restart(tmp_path):
    calls = [("a", "double", {"n": 1}), ("b", "double", {"n": 2})]
    model = Scripted(responses_items("Wait", *calls), *map(responses_items, ["Six", "Yes"]))
    executed = []
    async with StateBus(tmp_path / "chat.db") as bus:
        bus.subscribe(executed.append, ToolExecuted)
        session = StateBusSession(bus.session("alice"))
        assert isinstance(session, Session) and session.session_id == "alice"
        first = await run(model, "Double 1 and 2", session)
    assert first.final_output == "Six"
    assert [(event.call.input["n"], event.result.text) for event in executed] == [
        (1, "2"),
        (2, "4"),
    ]
    async with StateBus(tmp_path / "chat.db") as bus:
        session = StateBusSession(bus.session("alice"))
        assert await session.get_items() == first.to_input_list()
        assert (await run(model, "Sure?", session)).final_output == "Yes"
        state = await bus.session("alice").snapshot()
        window = MessageWindow().select(state)
    assert model.inputs[-1] == [*first.to_input_list(), {"role": "user", "content": "Sure?"}]
    assert [m.text for m in state.messages if m.text][1:] == ["Wait", "Six", "Sure?", "Yes"]
    for module in SAMPLED.values():
        valid(module, window)
    assert (
        sum(item.get("type") == "reasoning" for item in valid(openai_responses, window)["input"])
        == 3
    )


async def test_any_items_come_back_exactly_and_pop_one_at_a_time(tmp_path):
    async with StateBus(tmp_path / "chat.db") as bus:
        await StateBusSession(bus.session("s")).add_items(ODD_ITEMS)
    async with StateBus(tmp_path / "chat.db") as bus:
        session = StateBusSession(bus.session("s"))
        for limit in range(1, len(ODD_ITEMS) + 2):
            assert await session.get_items(limit) == ODD_ITEMS[-limit:]
        for count in range(len(ODD_ITEMS), 0, -1):
            assert await session.get_items() == ODD_ITEMS[:count]
            assert await session.pop_item() == ODD_ITEMS[count - 1]
        assert await session.pop_item() is None


async def test_recorded_items_come_back_exactly_and_as_real_blocks(samples):
    async with StateBus() as bus:
        for name, body in histories(samples, "openai-responses"):
            session = StateBusSession(bus.session(name))
            await session.add_items(body["input"])
            assert await session.get_items() == body["input"], name
            messages = (await bus.session(name).snapshot()).messages
            assert not any(isinstance(b, OpaqueBlock) for m in messages for b in m.content), name


async def test_an_output_with_no_call_is_opaque_and_poisons_no_window():
    async with StateBus() as bus:
        await StateBusSession(bus.session("s")).add_items([OUTPUT, ASK])
        state = await bus.session("s").snapshot()
    assert state.messages[0].content[0].type == "function_call_output"
    for module in SAMPLED.values():
        assert list(valid(module, MessageWindow().select(state)).values()) == [[ASK]]


async def test_a_popped_output_can_be_added_again():
    async with StateBus() as bus:
        session = StateBusSession(bus.session("s"))
        await session.add_items([ASK, CALL, OUTPUT])
        await session.add_items([await session.pop_item()])
        assert (await bus.session("s").snapshot()).messages[-1].tool_results[0].text == "1"


async def test_concurrent_pops_return_different_items(tmp_path):
    async def pop(bus):
        popped.append((await StateBusSession(bus.session("s")).pop_item())["content"])

    popped = []
    async with StateBus(tmp_path / "chat.db") as one, StateBus(tmp_path / "chat.db") as two:
        await StateBusSession(one.session("s")).add_items([ASK | {"content": n} for n in "abcdef"])
        async with anyio.create_task_group() as tasks:
            for bus in [one, two] * 3:
                tasks.start_soon(pop, bus)
    assert sorted(popped) == list("abcdef")


async def test_other_writers_messages_are_items_too():
    items = [ASK, {"role": "assistant", "content": "Wait"}, CALL | {"arguments": "{}"}, OUTPUT]
    async with StateBus() as bus:
        await bus.session("s").add_message(Message.user("Hi"))
        await bus.session("s").add_message(Message.assistant(["Wait", ToolUseBlock("f", id="a")]))
        session = StateBusSession(bus.session("s"))
        await session.add_items([OUTPUT])
        while items:
            assert await session.get_items() == items
            assert await session.pop_item() == items.pop()
        assert not (await bus.session("s").snapshot()).messages


async def test_limits_and_clearing():
    async with StateBus() as bus:
        session = StateBusSession(bus.session("s"), session_settings=SessionSettings(limit=1))
        await session.add_items([ASK, CALL, OUTPUT])
        assert await session.get_items() == [OUTPUT]
        assert await session.get_items(2) == [CALL, OUTPUT]
        assert await session.get_items(0) == []
        await session.clear_session()
        assert await session.get_items(9) == []


async def test_a_batch_with_an_item_that_cannot_be_stored_stores_nothing():
    async with StateBus() as bus:
        session = StateBusSession(bus.session("s"))
        with pytest.raises(InvalidValueError, match="set cannot be stored"):
            await session.add_items([ASK, ASK | {"tags": {1}}])
        assert await session.get_items() == []


def test_a_session_id_is_not_a_session():
    with pytest.raises(InvalidValueError, match=r"bus\.session\(id\)"):
        StateBusSession("alice")


@pytest.mark.parametrize("limit", [None, 0, 2])
async def test_streamed_runs_with_a_handoff_go_as_on_the_sdks_own_session(limit):
    script = [
        responses_items("Wait", ("a", "double", {"n": 1}), ("h", "transfer_to_other", {})),
        *map(responses_items, ["Two", "Yes"]),
    ]

    async def talk(session):
        model = Scripted(*script)
        other = Agent(name="other", model=model)
        agent = Agent(name="first", model=model, tools=[double], handoffs=[other])
        for text in "Double 1", "Sure?":
            async for _ in Runner.run_streamed(agent, text, session=session).stream_events():
                pass
        return model.inputs, await session.get_items(100)

    settings = SessionSettings(limit=limit)
    theirs = SQLiteSession("s", session_settings=settings)
    try:
        expected = await talk(theirs)
    finally:
        theirs.close()
    async with StateBus() as bus:
        assert await talk(StateBusSession(bus.session("s"), session_settings=settings)) == expected


async def test_attachments_are_loaded_within_a_budget_and_can_be_popped():
    async with StateBus() as bus:
        held = bus.session("s")
        for name in "old.pdf", "new.pdf":
            await held.add_message(Message.user(await held.attach(PDF, name=name)))
        session = StateBusSession(held, max_bytes=len(PDF))
        old, new = await session.get_items()
        check_openai_responses({"input": [old, new]})
        assert '"old.pdf" left out' in old["content"] and new["content"][0]["filename"] == "new.pdf"
        assert await session.get_items(1) == [new] and await session.pop_item() == new
        assert (await session.pop_item())["content"][0]["filename"] == "old.pdf"


@pytest.mark.parametrize("place", range(4))
async def test_the_items_are_a_valid_request_after_any_is_erased(place):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "signed"}
    async with StateBus() as bus:
        session = StateBusSession(held := bus.session("s"))
        await session.add_items([ASK, reasoning, CALL | {"id": "fc_1"}, OUTPUT])
        await held.erase((await held.snapshot()).messages[place].id)
        items = await session.get_items()
        check_openai_responses({"input": items})
        assert "was erased" in str(items)
        assert ("signed" in str(items)) == ("fc_1" in str(items)) == (place == 3)
        assert await session.get_items(2) == items[-2:]
        assert await session.pop_item() == items[-1]


async def test_settings_may_be_a_dict():
    async with StateBus() as bus:
        session = StateBusSession(bus.session("s"), session_settings={"limit": 1})
        assert session.session_settings == SessionSettings(limit=1)
        await session.add_items([ASK, CALL, OUTPUT])
        assert await session.get_items() == [OUTPUT]
        with pytest.raises(InvalidValueError, match="limits"):
            StateBusSession(bus.session("s"), session_settings={"limits": 1})


async def test_clearing_can_keep_all_but_the_messages():
    async with StateBus() as bus:
        session = StateBusSession(held := bus.session("s"), keep_state=True)
        await held.set_variable("plan", "pro")
        await held.set_permissions(mode="ask")
        await held.add_task("Plan")
        await session.add_items([ASK, CALL, OUTPUT, CALL])
        await session.clear_session()
        assert await session.get_items() == []
        await session.add_items([ASK, CALL, OUTPUT])
        assert await session.get_items() == [ASK, CALL, OUTPUT]
        state = await held.snapshot()
    assert (state.variables, state.permissions.mode) == ({"plan": "pro"}, "ask")
    assert len(state.tasks) == 1 and not state.pending_calls
