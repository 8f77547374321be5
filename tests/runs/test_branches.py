"""Editing, regenerating and switching in a stored session that a worker answers."""

import pytest

from statebus import Message, MessageWindow, Rule, StateBus, ToolUseBlock, estimate_tokens
from statebus.errors import InvalidValueError
from statebus.plugins import TokenCounter
from tests.engine.support import Gate, eventually, reached, reopened
from tests.runs.support import Counted, Model, answered, run_endings, say, texts, working

pytestmark = pytest.mark.anyio


async def test_a_worker_regenerates_an_answer_and_switching_back_runs_no_tool(target):
    tool = Counted()
    async with working(target, Model({"pay": tool})) as bus:
        session = bus.session("s")
        await say(session, "use pay")
        first = await answered(session)
        await session.regenerate()
        second = await answered(session)
        assert texts(first) == texts(second) == ["use pay", "pay()", "ok", "re: use pay"]
        old, new = first.messages[1].id, second.messages[1].id
        assert (second.alternatives(new), len(tool.inputs)) == ([old, new], 2)
        await session.switch_to(old)
        await say(session, "thanks")
        state = await answered(session)
        assert (state.messages[:4], len(tool.inputs)) == (first.messages[:], 2)
        assert await run_endings(session) == [
            (id, "completed") for id in ("use pay", "use pay", "thanks")
        ]


async def test_branches_open_from_the_store_and_are_copied_by_a_fork(durable):
    async with working(durable, Model()) as bus:
        session = bus.session("s")
        await say(session, "hi")
        old = (await answered(session)).messages[1].id
        await session.regenerate()
        await answered(session)
        await session.switch_to(old)
        state = await session.snapshot()
        fork = await session.fork("copy")
        await fork.switch_to(new := state.alternatives(old)[1])
        assert (await fork.snapshot()).messages[1].id == new
    opened = await reopened(durable)
    assert (opened, opened.alternatives(old)) == (state, [old, new])


async def test_an_edit_is_one_write_that_stops_the_reply_and_goes_before_the_queue(target):
    gate = Gate()
    model = Model(before_end=gate)

    def edit(state):
        state.rewind("one", drop=True)
        state.send(Message.user("uno", id="uno"), "interrupt")

    async with working(target, model) as bus:
        session = bus.session("s")
        await say(session, "one")
        await reached(session, lambda state: state.draft and state.draft.text)
        await say(session, "two")
        model.before_end = None
        await session.update(edit)
        state = await answered(session)
        assert texts(state) == ["uno", "re: uno", "two", "re: two"]
        await session.switch_to(state.alternatives("uno")[0])
        state = await session.snapshot()
        assert (texts(state), state.messages[1].interrupted) == (["one", "re: one"], True)


async def test_a_regenerated_run_waits_for_a_worker_and_can_be_stopped(target):
    async with StateBus(target) as bus:
        session = bus.session("s")
        await session.add_message(Message.user("hi", id="hi"))
        async with session.turn(id="old") as turn:
            await turn.add_message(Message.assistant("Old"))
        await session.regenerate()
        assert not await session.cancel("old")
        assert await session.cancel("hi")
        assert (await session.snapshot()).run_id is None


async def test_a_turn_that_regenerates_answers_by_itself(session):
    await session.add_message(Message.user("hi"))
    await session.add_message(Message.assistant("Old"))
    async with session.turn() as turn:
        assert (await turn.regenerate()).text == "hi"
        await Model()(turn)
    state = await session.snapshot()
    assert (texts(state), state.run_id) == (["hi", "re: hi"], None)


async def test_a_branch_that_waits_for_approval_is_listed_as_waiting_again(target):
    async with working(target, Model({"pay": Counted()})) as bus:
        session = bus.session("s")
        await session.set_permissions([Rule("ask", "pay")])
        await say(session, "use pay")
        await reached(session, lambda state: state.status == "waiting" and not state.turn_id)
        await session.rewind("use pay", drop=True)
        async with session.turn() as turn:
            await turn.add_message(Message.assistant(ToolUseBlock("look")))
            await turn.switch_to("use pay")
        assert (await session.info()).status == (await session.snapshot()).status == "waiting"


async def test_a_summary_leaves_and_returns_with_its_branch(session):
    for number in range(6):
        make = Message.assistant if number % 2 else Message.user
        await session.add_message(make("word " * 50, id=f"m{number}"))
    await session.compact(lambda messages: "In short", keep=2)
    await session.rewind("m2", drop=True)
    assert (await session.snapshot()).summary is None
    await session.replace_message("m0", "Much shorter")
    await session.switch_to("m2")
    state = await session.snapshot()
    window = MessageWindow().select(state)
    assert [message.id for message in window] == [state.summary.id, "m4", "m5"]
    assert state.uncompacted_tokens == sum(map(estimate_tokens, window))


async def test_what_is_erased_on_a_branch_comes_back_empty_and_cannot_run(session):
    await session.add_message(Message.user("secret", id="u"))
    await session.add_message(Message.assistant(ToolUseBlock("pay", {"to": "secret"}), id="a"))
    await session.rewind("u", drop=True)
    for id in "ua":
        await session.erase(id)
    await session.switch_to("a")
    state = await session.snapshot()
    assert "secret" not in str([message.to_dict() for message in state.messages])
    assert [record.outcome for record in state.tool_calls.values()] == ["not_run"]
    with pytest.raises(InvalidValueError, match="'u' is erased"):
        await session.regenerate()


async def test_a_switch_that_takes_a_transcript_over_its_budget_is_reported():
    over = []
    async with StateBus(plugins=[TokenCounter(50, lambda id, total: over.append(total))]) as bus:
        session = bus.session("s")
        await session.add_message(Message.user("word " * 100, id="long"))
        await session.rewind("long", drop=True)
        await session.switch_to("long")
        await eventually(lambda: len(over) == 2)
        assert over == [(await session.snapshot()).token_count] * 2
