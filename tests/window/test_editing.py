import functools

import pytest

from statebus import (
    AppState,
    ImmutableState,
    Message,
    MessageWindow,
    StateBus,
    ToolUseBlock,
    estimate_tokens,
)
from statebus.errors import (
    ConflictError,
    InvalidValueError,
    NotFoundError,
    ToolStateError,
    TurnLostError,
)


def fill(state):
    state.add_message(Message.user("My card is 4111", id="u"))
    state.add_message(Message.assistant([ToolUseBlock("pay", id="c")], id="a"))
    state.add_message(Message.tool_result("c", "paid with 4111", id="r"))
    state.add_message(Message.user("Thanks", id="v"))
    return state


def ids(state):
    assert state.token_count == sum(map(estimate_tokens, state.messages))
    return [message.id for message in state.messages]


def test_each_edit_is_an_event_that_folds():
    state, events = AppState("s"), []
    state.subscribe(events.append)
    before = fill(state).snapshot()
    state.replace_message("u", "My card is [removed] and this is longer")
    state.replace_message(Message.tool_result("c", "paid", id="r"))
    state.pin_message("v")
    state.remove_message("v")
    kinds = ["message_replaced", "message_replaced", "message_pinned", "message_removed"]
    assert [event.type for event in events[5:]] == kinds
    assert (ids(state), state.pinned, state.current_turn) == (["u", "a", "r"], [], 1)
    assert [call.result.content for call in state.tool_calls.values()] == ["paid"]
    assert before.messages[0].text == "My card is 4111"
    assert functools.reduce(ImmutableState.apply, events, ImmutableState("s")) == state


@pytest.mark.anyio
@pytest.mark.parametrize("edit", [("remove_message", "r"), ("rewind", "a")], ids=str)
@pytest.mark.embedded
async def test_a_call_whose_result_is_gone_never_runs_again_but_can_be_answered(bus, edit):
    session, runs = bus.session("s"), []
    await session.update(fill)
    await getattr(session, edit[0])(edit[1])
    state = await session.snapshot()
    assert state.pending_calls == state.open_calls == []
    assert "was removed" in MessageWindow().select(state)[2].content[0].content
    async with session.turn() as turn:
        await turn.run_tool(state.messages[1].tool_calls[0], lambda: runs.append("again"))
    await session.add_message(Message.tool_result("c", "[redacted]"))
    assert MessageWindow().select(await session.snapshot())[2].content[0].content == "[redacted]"
    assert runs == []


def test_an_edit_cannot_break_a_pair_or_change_an_approved_call():
    state = AppState("s")
    state.add_message(Message.assistant([ToolUseBlock("pay", id="c")], id="a"))
    (call,) = state.pending_calls
    with pytest.raises(InvalidValueError, match="must keep its role and its tool calls"):
        state.replace_message("a", "no call now")
    state.replace_message("a", [ToolUseBlock("pay", {"amount": 1}, id="c")])
    state.approve(call.key)
    with pytest.raises(ToolStateError, match="it is allowed"):
        state.replace_message("a", [ToolUseBlock("pay", {"amount": 10**6}, id="c")])


def test_an_old_approval_does_not_fit_a_message_regenerated_under_its_id():
    state = AppState("s")
    state.add_message(Message.assistant([ToolUseBlock("rm", {"path": "tmp"}, id="c")], id="a"))
    (old,) = state.pending_calls
    state.rewind("a", drop=True)
    state.add_message(Message.assistant([ToolUseBlock("rm", {"path": "/"}, id="c")], id="a"))
    with pytest.raises(NotFoundError, match="no tool call"):
        state.approve(old.key)


@pytest.mark.anyio
@pytest.mark.embedded
async def test_an_approval_does_not_carry_into_a_fork(bus):
    parent, message = bus.session("parent"), Message.assistant([ToolUseBlock("pay")])
    await parent.add_message(message)
    await parent.approve(message.tool_calls[0].key)
    states = [await session.snapshot() for session in (parent, await parent.fork("fork"))]
    assert [state.open_calls[0].status for state in states] == ["allowed", "asking"]


@pytest.mark.parametrize("method", ["remove_message", "pin_message", "rewind", "index_of"])
def test_an_unknown_id_is_named(method):
    with pytest.raises(NotFoundError, match="session 's' has no message 'nothing'"):
        getattr(fill(AppState("s")), method)("nothing")


@pytest.mark.anyio
async def test_rewinding_appends_to_the_log_and_leaves_variables(bus, target):
    session = bus.session("s")
    await session.update(fill)
    await session.set_variable("kept", 1)
    await session.rewind("r")
    assert ids(await session.snapshot()) == ["u", "a", "r"]
    await session.rewind("a", drop=True)
    async with StateBus(target) as reopened:
        state = await reopened.session("s").snapshot()
    assert (ids(state), state.tool_calls, state.variables) == (["u"], {}, {"kept": 1})
    assert len(await session.history()) == 8
    assert ids(await session.snapshot(seq=5)) == ["u", "a", "r", "v"]


@pytest.mark.anyio
async def test_every_past_state_can_be_seen(bus):
    session = bus.session("s")
    await session.update(fill)
    await session.reset()
    await session.update(fill)
    state = ImmutableState("s")
    assert await session.snapshot(seq=0) == state
    for event in await session.history():
        state = state.apply(event)
        assert await session.snapshot(seq=event.seq) == state
    with pytest.raises(NotFoundError, match="ends at seq 11, not 12"):
        await session.snapshot(seq=12)
    with pytest.raises(InvalidValueError, match="seq"):
        await session.snapshot(seq=-1)


@pytest.mark.anyio
async def test_a_fork_is_independent_and_outlives_its_parent(bus, target):
    parent = bus.session("parent")
    await parent.update(fill)
    fork = await parent.fork("fork", seq=2)
    await fork.add_message(Message.tool_result("c", "declined", id="other"))
    await parent.remove_message("u")
    assert ids(await parent.snapshot()) == ["a", "r", "v"]
    await parent.delete()
    async with StateBus(target) as reopened:
        state = await reopened.session("fork").snapshot()
    assert (ids(state), state) == (["u", "a", "other"], await fork.snapshot())
    assert (await fork.info()).metadata == {"forked_from": {"session_id": "parent", "seq": 2}}


@pytest.mark.anyio
async def test_a_fork_taken_mid_reply_is_free_to_run(bus):
    async with bus.session("parent").turn() as turn, turn.reply() as reply:
        await reply.text("So far")
        fork = await turn.session.fork("fork")
    state = await fork.snapshot()
    assert (state.status, state.draft) == ("idle", None)
    assert (state.messages[-1].text, state.messages[-1].interrupted) == ("So far", True)


@pytest.mark.anyio
async def test_a_fork_needs_a_parent_and_a_new_id(bus):
    with pytest.raises(NotFoundError, match="no session 'none'"):
        await bus.session("none").fork("fork")
    await bus.session("s").update(fill)
    with pytest.raises(ConflictError, match="fork to a new id"):
        await bus.session("s").fork("s")


@pytest.mark.anyio
async def test_a_turn_may_rewind_and_go_on_but_another_writer_ends_it(bus):
    session = bus.session("s")
    await session.update(fill)
    async with session.turn() as turn:
        await turn.rewind("u")
        await turn.add_message(Message.assistant("Second try", id="again"))
        await session.rewind("again")
        with pytest.raises(TurnLostError, match="rewound"):
            await turn.set_variable("late", 1)
    assert ids(await session.snapshot()) == ["u", "again"]
