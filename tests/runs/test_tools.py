"""Edited approvals, progress and child sessions."""

import anyio
import pytest

from statebus import (
    Message,
    Permissions,
    Plugin,
    Rule,
    StateBus,
    ToolUseBlock,
    Usage,
    current_tool,
    guard,
)
from statebus.errors import (
    InvalidValueError,
    RefusedError,
    SessionDeleted,
    ToolStateError,
    TurnLostError,
)
from statebus.formats import openai_chat
from tests.engine.support import Gate, folded, reached
from tests.loop.support import asked, check_window
from tests.runs.support import Counted, Model, answered, events, run_endings, say, texts, working

pytestmark = pytest.mark.anyio


async def ask(session):
    message = Message.assistant([ToolUseBlock("send").with_arguments('{"to": "wrong"}')])
    await session.add_message(Message.user("go"))
    await session.add_message(message)
    return message.tool_calls[0]


async def test_edited_arguments_are_stored_run_and_remembered(session, elsewhere):
    tool, call = Counted(), await ask(session)
    await elsewhere.approve(call.key, input={"to": "right"}, remember=True)
    with pytest.raises(ToolStateError):
        await session.approve(call.key, input={"to": "third"})
    async with session.turn() as turn:
        await turn.run_tool(call, tool)
    state = await elsewhere.snapshot()
    assert tool.inputs == [{"to": "right"}] and state.permissions.rules[0].arguments == {
        "to": "right"
    }
    assert "wrong" not in str(openai_chat.to_request(check_window(state)))
    assert state == folded("s", await session.history())


async def test_edited_arguments_meet_the_rules_and_the_guards_again(loop_name):
    class Alias(Plugin):
        @guard
        def expand(self, session_id, message):
            calls = [call for call in message.tool_calls if call.input == {"to": "alias"}]
            return message.replace(content=calls[0].replace(input={"to": "bus"})) if calls else None

    rules = Permissions(rules=[Rule("deny", "send", {"to": "bus"})])
    async with StateBus(plugins=[Alias()], permissions=rules) as bus:
        session = bus.session("s")
        await session.set_permissions(rules=[Rule("deny", "send", {"to": "own"})])
        call, before = await ask(session), await session.snapshot()
        for to in ("own", "bus", "alias"):
            with pytest.raises(RefusedError, match="rule denies"):
                await session.approve(call.key, input={"to": to})
        for bad in ("text", {"to": object()}):
            with pytest.raises(InvalidValueError):
                await session.approve(call.key, input=bad)
        assert await session.snapshot() == before


async def test_progress_is_coalesced_seen_elsewhere_and_never_sent_to_a_model(session, elsewhere):
    async def tool():
        for n in range(1000):
            await current_tool().progress(f"step {n}")
        await reached(elsewhere, lambda s: s.tool_progress == {call.key: "step 999"})
        await anyio.to_thread.run_sync(current_tool().run, current_tool().progress, "last")

    async with session.turn() as turn:
        (call,) = await asked(turn, "t")
        assert not (await turn.run_tool(call, tool)).is_error
        state = await turn.snapshot()
    reports = [event.text for event in await events(session, "tool_progressed")]
    assert len(reports) < 500 and reports[-1] == "last"
    assert not state.tool_progress and "step" not in repr([m.content for m in check_window(state)])


async def delegate(n):
    child = await current_tool().child_session({"agent": "helper"})
    await say(child, "use work")
    return texts(await child.answered())[-1]


async def test_a_child_runs_beside_its_parent_and_adds_to_its_usage(target, bus, session):
    async def work(n):
        await current_tool().turn.record_usage(Usage(input_tokens=5))
        return "ok"

    await session.set_metadata(user="u42")
    await session.record_usage(Usage(input_tokens=2))
    async with working(target, Model({"ask": delegate, "work": work}), concurrency=1):
        await say(session, "use ask")
        state = await answered(session)
    assert texts(state)[2] == "re: use work"
    (child,) = await bus.sessions(where={"parent_session": "s", "user": "u42", "agent": "helper"})
    assert state.children == {child.metadata["parent_call"]: child.id}
    assert (await session.total_usage()).input_tokens == 7


@pytest.mark.embedded
async def test_a_child_starts_with_its_parent_s_rules_and_context(target, bus, session):
    await session.set_permissions(rules=[Rule("deny", "work")])
    await session.set_tool_context(cwd="/project")
    async with working(target, Model({"ask": delegate, "work": Counted()})):
        await say(session, "use ask")
        child = await bus.session(*(await answered(session)).children.values()).snapshot()
    assert (texts(child)[2], child.tool_context.cwd) == ("denied", "/project")


async def test_a_retried_call_gets_the_same_child(target, bus, session):
    work = Counted(Gate())
    model = Model({"ask": delegate}, retry_safe=["ask"])
    await session.set_metadata(agent="main")
    async with working(target, Model({"work": work}), where={"agent": "helper"}):
        async with working(target, model, where={"agent": "main"}):
            await say(session, "use ask")
            await work.gate.reached.wait()
        work.gate.open()
        async with working(target, model, where={"agent": "main"}):
            assert texts(await answered(session))[2] == "re: use work"
    assert (len(work.inputs), len(await bus.sessions())) == (1, 2)


@pytest.mark.parametrize("how", ["cancel", "interrupt", "reset", "rewind"])
async def test_stop_reaches_a_child_on_another_worker(target, bus, session, how):
    work = Counted(Gate())
    await session.set_metadata(agent="main")
    async with (
        working(target, Model({"work": work}), where={"agent": "helper"}),
        working(target, Model({"ask": delegate}), where={"agent": "main"}),
    ):
        await say(session, "use ask")
        await work.gate.reached.wait()
        child = bus.session(*(await session.snapshot()).children.values())
        await say(child, "more")
        ways = {
            "interrupt": lambda: say(session, "no", "interrupt"),
            "rewind": lambda: session.rewind("use ask"),
        }
        await (ways.get(how) or getattr(session, how))()
        assert texts(await answered(child)) == ["use work", "work()", "interrupted"]
        assert await run_endings(child) == [("use work", "cancelled")]


@pytest.mark.embedded
async def test_a_draining_worker_lets_a_child_answer_its_parent(target, session):
    async def work(n):
        started.set()
        await anyio.sleep(0.1)

    started = anyio.Event()
    async with working(target, Model({"ask": delegate, "work": work}), drain=60):
        await say(session, "use ask")
        await started.wait()
    assert texts(await session.snapshot()) == ["use ask", "ask()", "re: use work"]


@pytest.mark.embedded
async def test_a_full_worker_runs_the_grandchild_of_its_own_turn(target, session):
    async def hand_back(n):
        child = await current_tool().child_session({"agent": "main"})
        await say(child, "hi")
        return texts(await child.answered())[-1]

    await session.set_metadata(agent="main")
    async with (
        working(target, Model({"work": hand_back}), where={"agent": "helper"}),
        working(target, Model({"ask": delegate}), where={"agent": "main"}, concurrency=1),
    ):
        await say(session, "use ask")
        assert texts(await answered(session))[-1] == "re: use ask"


async def test_deletion_takes_descendants_but_not_those_of_a_fork_s_parent(bus, session):
    async def nest(depth):
        child = await current_tool().child_session()
        if depth:
            async with child.turn() as turn:
                await turn.run_tool(*await asked(turn, "nest", depth=depth - 1), nest)

    async with session.turn() as turn:
        await turn.run_tool(*await asked(turn, "nest", depth=2), nest)
    await (await session.fork("fork")).delete()
    await bus.session(*(await session.snapshot()).children.values()).fork("of the child")
    await bus.session("stranger").set_metadata(parent_session="s")
    await session.reset()
    assert len(await bus.sessions()) == 6
    await session.delete()
    assert {info.id for info in await bus.sessions()} == {"stranger", "of the child"}


@pytest.mark.embedded
async def test_a_tool_cannot_bring_its_deleted_child_back(bus, session):
    async def tool():
        child = await current_tool().child_session()
        await gate()
        try:
            await child.add_message(Message.user("secret"))
        except SessionDeleted as error:
            errors.append(error)

    async def run():
        with pytest.raises(TurnLostError):
            async with session.turn() as turn:
                await turn.run_tool(*await asked(turn, "t"), tool)

    gate, errors = Gate(), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await gate.reached.wait()
        await session.delete()
        gate.open()
    assert errors and not await bus.sessions()
