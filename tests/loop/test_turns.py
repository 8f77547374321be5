"""One turn at a time, fenced by the log."""

import anyio
import pytest

from statebus import Message, StateBus, current_tool
from statebus.errors import (
    DuplicateTurnError,
    InvalidValueError,
    MisuseError,
    ReentrantError,
    SessionBusyError,
    TurnLostError,
)
from tests.engine.support import DEADLINE, Tapped, eventually, increment, reopened, together
from tests.loop.support import asked, calls, check_window, done, endings, statuses

pytestmark = pytest.mark.anyio


async def enter(turn):
    async with turn:
        return turn.id


async def hold(turn, task_status):
    async with turn:
        task_status.started()
        await anyio.sleep_forever()


async def test_a_whole_loop_is_stored_and_shows_its_status(session, target):
    async with session.turn(id="t1") as turn:
        (call,) = await asked(turn, "search", q="otters")
        await turn.run_tool(call, lambda q: f"3 hits for {q}")
        async with turn.reply() as reply:
            await reply.text("Found them")
        state = await turn.snapshot()
        assert (state.status, state.turn_id, state.iteration) == ("running", "t1", 2)
    state = await reopened(target)
    assert (state.status, state.turn_id, turn.cancelled) == ("idle", None, False)
    assert [message.role for message in check_window(state)] == ["user", "assistant"] * 2
    assert (state.current_turn, await endings(session)) == (1, ["completed"])


async def test_an_exception_comes_out_as_itself_and_shows_until_the_next_turn(session):
    with pytest.raises(KeyError, match="mine"):
        async with session.turn():
            raise KeyError("mine \ud800")
    state = await session.snapshot()
    assert state.status == "error"
    assert "KeyError" in state.error
    async with session.turn():
        assert (await session.snapshot()).error is None
    assert await endings(session) == ["error", "completed"]


async def test_waiting_turns_are_served_in_order_and_one_may_give_up(session):
    async def wait(name, task_status):
        with anyio.CancelScope() as scope:
            task_status.started(scope)
            order.append(await enter(session.turn(id=name)))

    order, scopes = [], {}
    async with anyio.create_task_group() as tasks, session.turn():
        for name in "abcd":
            scopes[name] = await tasks.start(wait, name)
        scopes["b"].cancel()
    assert order == ["a", "c", "d"]


async def test_turns_on_two_buses_never_overlap(session, elsewhere):
    async def run(session):
        async with session.turn() as turn:
            seen = (await turn.snapshot()).variables.get("n", 0)
            await anyio.sleep(0.001)
            await turn.set_variable("n", seen + 1)

    assert not any(await together(*[(run, session), (run, elsewhere)] * 4))
    assert (await session.snapshot()).variables["n"] == 8


async def test_reject_raises_only_while_that_session_is_busy(bus, session, elsewhere):
    async with session.turn() as turn:
        outcomes = await together(*[(enter, s.turn("reject")) for s in (session, elsewhere)])
        assert [type(outcome) for outcome in outcomes] == [SessionBusyError] * 2
        await enter(bus.session("other").turn("reject"))
        await turn.update(increment)
    await enter(elsewhere.turn("reject"))
    await enter(session.turn("reject"))


async def test_of_many_that_start_at_once_with_reject_one_runs(session, elsewhere):
    async def attempt(session):
        try:
            async with session.turn("reject"):
                await eventually(lambda: len(rejected) == 5)
        except SessionBusyError:
            rejected.append(session)

    rejected = []
    assert not any(await together(*[(attempt, session), (attempt, elsewhere)] * 3))
    assert await endings(session) == ["completed"]


async def test_interrupt_cancels_the_running_turn_and_takes_its_place(session, elsewhere):
    for newcomer in (session, elsewhere):
        async with anyio.create_task_group() as tasks:
            await tasks.start(hold, first := session.turn())
            with anyio.fail_after(DEADLINE):
                await enter(second := newcomer.turn("interrupt"))
        assert (first.cancelled, second.cancelled) == (True, False)
    assert await endings(session) == ["cancelled", "completed"] * 2


async def test_a_used_id_is_refused_and_a_retry_interrupts_nobody(session, elsewhere):
    async with session.turn(id="request 1") as turn:
        retries = [(enter, elsewhere.turn(how, "request 1")) for how in ("wait", "interrupt")]
        assert {type(outcome) for outcome in await together(*retries)} == {DuplicateTurnError}
        await turn.update(increment)
    with pytest.raises(DuplicateTurnError, match="request 1"):
        await enter(session.turn(id="request 1"))
    twins = await together(*[(enter, s.turn(id="twin")) for s in (session, session, elsewhere)])
    assert twins.count("twin") == 1
    assert await endings(session) == ["completed"] * 2


async def test_a_session_write_waits_for_no_turn_and_closes_no_call(session, elsewhere):
    async with session.turn() as turn:
        (call,) = await asked(turn, "search")
        await elsewhere.add_message(Message.user("One more thing"))
        assert statuses(await turn.snapshot()) == {"search": "pending"}
        await turn.run_tool(call, done)
    blocks = [block for m in check_window(await session.snapshot()) for block in m.content]
    assert [block.type for block in blocks] == ["text", "tool_use", "tool_result", "text"]


@pytest.mark.parametrize("how", ["reset", "delete"])
async def test_a_turn_whose_session_was_cleared_cannot_write(session, elsewhere, how):
    async def transact():
        async with turn.transaction() as state:
            increment(state)

    async with session.turn(id="t") as turn:
        (call,) = await asked(turn, "search")
        await getattr(elsewhere, how)()
        with anyio.fail_after(DEADLINE):
            async with elsewhere.turn(id="t") as successor:
                outcomes = await together(
                    (turn.update, increment),
                    (turn.delete_variable, "absent"),
                    (transact,),
                    (calls, turn, "search"),
                    (turn.run_tool, call, done),
                )
                assert await successor.update(increment) == 1
    assert {type(outcome) for outcome in outcomes} == {TurnLostError}
    assert await endings(session) == ["completed"]


@pytest.mark.embedded
async def test_a_turn_writes_only_inside_its_block(session):
    turn = session.turn()
    with pytest.raises(MisuseError, match="enter the turn first"):
        await turn.update(increment)
    await enter(turn)
    with pytest.raises(TurnLostError, match=turn.id):
        await turn.update(increment)
    with pytest.raises(MisuseError, match="once"):
        await enter(turn)
    with pytest.raises(InvalidValueError, match="if_busy"):
        session.turn("queue")


@pytest.mark.embedded
async def test_a_turn_inside_itself_raises_rather_than_hangs(session):
    async def delegate():
        await enter(current_tool().session.turn())

    async with session.turn() as turn:
        with pytest.raises(ReentrantError):
            await enter(session.turn())
        (call,) = await asked(turn, "delegate")
        assert "ReentrantError" in (await turn.run_tool(call, delegate, DEADLINE)).content


@pytest.mark.embedded
@pytest.mark.parametrize("again", ["child", "s"])
async def test_a_sub_agent_cannot_wait_for_its_own_turn_or_its_parents(bus, session, again):
    async def reenter():
        await enter(bus.session(again).turn())

    async def sub_agent():
        async with bus.session("child").turn() as inner:
            if again == "child":
                await reenter()
            return (await inner.run_tool(*await asked(inner, "reenter"), reenter)).content

    async with session.turn() as turn:
        result = await turn.run_tool(*await asked(turn, "sub_agent"), sub_agent, DEADLINE)
    assert "ReentrantError" in result.content


@pytest.mark.embedded
async def test_work_spawned_in_a_turn_may_take_the_next(bus, session):
    async with session.turn():
        bus.spawn(enter, session.turn())
        await anyio.wait_all_tasks_blocked()

    async def both_ended():
        return await endings(session) == ["completed"] * 2

    await eventually(both_ended)


async def test_a_lease_is_renewed_for_as_long_as_the_turn_runs(target):
    store = Tapped(target)
    async with StateBus(store, lease=0.06) as bus, bus.session("s").turn() as turn:
        await eventually(lambda: store.calls["lease"] > 5)
        await turn.update(increment)
    assert store.calls["release"] == 1


async def test_a_holder_that_cannot_renew_is_replaced_and_fenced(target):
    store = Tapped(target)
    async with StateBus(store, lease=0.05) as bus, StateBus(Tapped(target)) as other:
        async with bus.session("s").turn() as turn:
            gate = store.hold("lease")
            async with other.session("s").turn() as successor:
                gate.open()
                with pytest.raises(TurnLostError):
                    await turn.update(increment)
                assert await successor.update(increment) == 1
        assert await endings(bus.session("s")) == ["abandoned", "completed"]


async def test_variables_of_a_turn_go_when_it_ends(session):
    with pytest.raises(MisuseError, match="no turn"):
        await session.set_variable("scratch", 1, scope="turn")
    with pytest.raises(KeyError):
        async with session.turn() as turn:
            await turn.set_variable("scratch", 1, scope="turn")
            await turn.set_variable("promoted", 1, scope="turn")
            await turn.set_variable("promoted", 2)
            assert (await session.snapshot()).variables["scratch"] == 1
            raise KeyError
    assert dict((await session.snapshot()).variables) == {"promoted": 2}
