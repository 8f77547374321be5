"""Turns whose holder is another process, which may be killed or stopped."""

import json

import anyio
import pytest

from tests.engine.support import Child, eventually, race, reached, reopened
from tests.loop import workers
from tests.loop.support import asked, check_window, done, endings, never, results, statuses

pytestmark = pytest.mark.anyio


async def three_calls_stand(session, child):
    standing = {"A": "success", "B": "running", "C": "asking"}
    await reached(session, lambda state: statuses(state) == standing)
    assert {await child.line(), await child.line()} == {"A", "B"}


async def test_after_a_kill_results_stay_nothing_runs_twice_and_c_can_be_approved(durable, session):
    with Child(workers.hold_three_calls, durable) as child:
        await three_calls_stand(session, child)
    check_window(await reopened(durable))
    async with session.turn() as turn:
        state = await turn.snapshot()
        assert statuses(state) == {"A": "success", "B": "unknown", "C": "asking"}
        a, b, c = state.messages[1].tool_calls
        assert state.pending_calls == [c]
        assert (await turn.run_tool(a, never)).content == "A is done"
        assert (await turn.run_tool(b, never)).error_type == "outcome_unknown"
        await session.approve(c.key)
        assert (await turn.run_tool(c, done)).content == "done"
    state = await reopened(durable)
    assert (len(results(state)), await endings(session)) == (3, ["abandoned", "completed"])
    check_window(state)


async def test_cancel_reaches_a_turn_in_another_process(durable, session, loop_name):
    with Child(workers.hold_three_calls, durable, 60, backend=loop_name) as child:
        await three_calls_stand(session, child)
        assert await session.cancel()
        assert await child.result() == ["True"]
    state = await session.snapshot()
    assert statuses(state) == {"A": "success", "B": "interrupted", "C": "asking"}


async def test_a_kill_keeps_all_that_a_viewer_saw_and_recovery_happens_once(
    durable, session, elsewhere
):
    with Child(workers.stream_for_ever, durable):
        seen = await reached(session, lambda state: state.draft and " 49 " in state.draft.text)
    await eventually(session.recover)
    state = await reopened(durable)
    message = state.messages[-1]
    assert (message.id, message.interrupted) == (seen.draft.id, True)
    assert message.text.startswith(seen.draft.text)
    assert (state.status, state.draft, dict(state.variables)) == ("idle", None, {})
    assert [await session.recover(), await elsewhere.recover()] == [False, False]
    assert await session.snapshot() == state
    check_window(state)


async def test_two_processes_run_100_whole_turns_with_none_interleaved(durable, session):
    await race(workers.run_turns, [(durable, "left", 50), (durable, "right", 50)])
    holder = None
    for event in await session.history():
        if event.type == "turn_started":
            assert holder is None
            holder = event.turn_id
        elif event.type == "turn_ended":
            assert event.turn_id == holder
            holder = None
        elif event.type == "message_added":
            assert event.message.text == holder
    assert await endings(session) == ["completed"] * 100
    assert len((await session.snapshot()).messages) == 200


async def pause_outside_a_commit(child, bus):
    """A process that is stopped with SQLite's write lock blocks everyone, so try again then."""
    while True:
        child.pause()
        with anyio.move_on_after(1):
            await bus.session("probe").set_variable("k", 1)
            return
        child.resume()
        await bus.session("probe").set_variable("k", 1)


async def test_a_holder_stopped_past_its_lease_is_replaced_and_its_write_raises(
    durable, bus, session
):
    with Child(workers.write_when_released, durable) as child:
        assert await child.line() == "ready"
        await pause_outside_a_commit(child, bus)
        async with session.turn() as turn:
            child.release()
            child.resume()
            assert await child.result() == ["lost"]
            await turn.set_variable("still mine", True)
    assert list((await session.snapshot()).messages) == []
    assert await endings(session) == ["abandoned", "completed"]


async def test_another_process_approves_a_call_and_executes_it(durable, session):
    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        (call,) = await asked(turn, "query")
        with Child(workers.approve_and_execute, durable, call.key) as child:
            assert await turn.submit_tool(call)
            assert json.loads((await turn.wait_tool(call)).content) == {"from": "outside"}
            await child.result()
