"""Running tools: each call ends with exactly one result."""

import json
import threading
from dataclasses import dataclass
from datetime import date

import anyio
import pytest

from statebus import ImageBlock, Message, current_tool
from statebus.errors import MisuseError, NotFoundError, ToolStateError, TurnLostError
from statebus.events import LateToolResult, ToolExecuted
from tests.engine.support import DEADLINE, Gate, eventually, reached, reopened, together
from tests.loop.support import asked, calls, check_window, done, hangs, never, results, statuses

pytestmark = pytest.mark.anyio


@pytest.fixture
async def late(bus):
    events = []
    bus.subscribe(events.append, LateToolResult)
    return events


async def test_a_plain_tool_runs_in_a_thread_on_a_plain_copy_of_its_input(bus, session):
    def tool(items):
        items.append(threading.current_thread() is threading.main_thread())
        return str(items)

    executed = []
    bus.subscribe(executed.append, ToolExecuted)
    async with session.turn() as turn:
        (call,) = await asked(turn, "tool", items=[1])
        result = await turn.run_tool(call, tool)
        assert await turn.run_tool(call.key, never) == result
    assert (result.content, result.is_error, result.tool_use_id) == ("[1, False]", False, call.id)
    ((event,), state) = executed, await session.snapshot()
    assert (event.call.input, event.result, results(state)) == ({"items": [1]}, result, [result])
    assert event.duration > 0


async def test_calls_run_in_parallel_even_under_one_provider_id(session):
    barrier = threading.Barrier(3, timeout=DEADLINE)

    def meet():
        barrier.wait()
        return current_tool().call.name

    async with session.turn() as turn:
        made = await asked(turn, "a", "b", "c", id="same")
        await together(*[(turn.run_tool, call, meet) for call in made])
    state = await session.snapshot()
    assert [state.tool_calls[call.key].result.content for call in made] == ["a", "b", "c"]
    check_window(state)


@pytest.mark.embedded
async def test_a_result_that_is_not_text_is_stored_as_json_or_as_its_blocks(session):
    @dataclass
    class Hit:
        day: date
        ok: bool

    image = ImageBlock(data=b"png", media_type="image/png")
    async with session.turn() as turn:
        data, nothing, blocks = await asked(turn, "data", "nothing", "blocks")
        result = await turn.run_tool(data, lambda: {"hits": [Hit(date(2031, 5, 6), True)]})
        assert json.loads(result.content) == {"hits": [{"day": "2031-05-06", "ok": True}]}
        assert (await turn.run_tool(nothing, lambda: None)).content == "null"
        assert list((await turn.run_tool(blocks, lambda: [image])).content) == [image]


@pytest.mark.embedded
async def test_whatever_goes_wrong_in_a_tool_is_an_error_result(session):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    def raising(error):
        def tool():
            raise error

        return tool

    async def own_timeout():
        with anyio.fail_after(0):
            await anyio.sleep_forever()

    tools = {
        "KeyError": raising(KeyError("mine \ud800")),
        "SystemExit": raising(SystemExit(3)),
        "StopIteration": raising(StopIteration()),
        "Unprintable": raising(Unprintable()),
        "TimeoutError": own_timeout,
        "missing": lambda missing: None,
        "object": object,
        "finite": lambda: float("nan"),
    }
    async with session.turn() as turn:
        for call in await asked(turn, *tools):
            assert call.name in (await turn.run_tool(call, tools[call.name])).content
    assert set(statuses(await session.snapshot()).values()) == {"error"}


async def test_a_tool_that_returns_after_its_timeout_is_logged_only(session, late, target):
    released = threading.Event()
    async with session.turn() as turn:
        (call,) = await asked(turn, "slow")
        result = await turn.run_tool(call, lambda: released.wait(DEADLINE) and "late", timeout=0.01)
    released.set()
    await eventually(lambda: late)
    state = await reopened(target)
    assert (result.error_type, results(state)) == ("timeout", [result])
    assert (late[0].call.key, late[0].result.content) == (call.key, "late")
    assert (await session.history())[-1] == late[0]


async def test_an_async_tool_is_cancelled_at_its_timeout(session):
    async def tool():
        try:
            await anyio.sleep_forever()
        finally:
            tidied.append(True)

    tidied = []
    async with session.turn() as turn:
        await turn.run_tool(*await asked(turn, "slow"), tool, timeout=0.01)
        await eventually(lambda: tidied)
    assert statuses(await session.snapshot()) == {"slow": "timeout"}


@pytest.mark.embedded
async def test_a_cancel_does_not_wait_for_a_thread_whose_result_is_then_logged(session, late):
    started, released = threading.Event(), threading.Event()

    def tool():
        started.set()
        return released.wait(DEADLINE)

    async def cancel():
        await eventually(started.is_set)
        await session.cancel()

    async with session.turn() as turn, anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        await turn.run_tool(*await asked(turn, "slow"), tool)
    released.set()
    await eventually(lambda: late)
    assert [result.error_type for result in results(await session.snapshot())] == ["interrupted"]


async def test_a_call_that_is_running_does_not_start_twice(session):
    gate = Gate()

    async def again():
        await gate.reached.wait()
        try:
            await turn.run_tool(call, never)
        finally:
            gate.open()

    async with session.turn() as turn:
        (call,) = await asked(turn, "once")
        first, second = await together((turn.run_tool, call, gate), (again,))
    assert (first.is_error, type(second)) == (False, ToolStateError)


@pytest.mark.parametrize("how", ["reset", "delete"])
async def test_a_result_does_not_enter_a_session_that_was_cleared_meanwhile(
    session, elsewhere, how
):
    async def tool():
        await getattr(elsewhere, how)()
        return "stale"

    with pytest.raises(TurnLostError):
        async with session.turn() as turn:
            await turn.run_tool(*await asked(turn, "slow"), tool)
    assert list((await session.snapshot()).messages) == []
    assert (await session.info() is None) == (how == "delete")


@pytest.mark.embedded
async def test_a_call_that_was_removed_while_it_ran_does_not_lose_the_turn(session, late):
    async def tool():
        await session.remove_message((await session.snapshot()).messages[-1].id)
        return "orphan"

    async with session.turn() as turn:
        (call,) = await asked(turn, "slow")
        (outcome,) = await together((turn.run_tool, call, tool))
        await turn.set_variable("still mine", True)
    assert not isinstance(outcome, TurnLostError)
    assert (results(await session.snapshot()), len(late)) == ([], 1)


async def test_calls_that_never_started_wait_until_a_turn_moves_on(session):
    async with session.turn() as turn:
        first, second = await asked(turn, "first", "second")
    async with session.turn() as turn:
        assert (await turn.snapshot()).pending_calls == [first, second]
        await turn.run_tool(first, done)
        await turn.add_message(Message.user("Never mind"))
        assert (await turn.run_tool(second, never)).error_type == "not_run"
    state = await session.snapshot()
    assert (state.pending_calls, state.messages[-1].text) == ([], "Never mind")
    check_window(state)


@pytest.mark.embedded
async def test_an_unknown_call_is_refused_with_what_to_pass(session):
    async with session.turn() as turn:
        (call,) = await asked(turn, "search")
        with pytest.raises(NotFoundError, match=r"call\.key"):
            await turn.run_tool(call.id, never)


async def test_an_outside_executor_answers_from_another_bus(session, elsewhere):
    async def execute():
        state = await reached(elsewhere, lambda state: state.has_awaiting_tool_calls)
        assert (state.status, state.pending_calls) == ("waiting", [])
        return await elsewhere.finish_tool(call.key, {"rows": 3})

    async def submit():
        assert await turn.submit_tool(call)
        return await turn.wait_tool(call)

    async with session.turn() as turn:
        (call,) = await asked(turn, "query")
        waited, given = await together((submit,), (execute,))
        assert not (await turn.snapshot()).has_awaiting_tool_calls
        assert not await turn.submit_tool(call)
    assert waited == given
    assert json.loads(waited.content) == {"rows": 3}


async def test_a_submitted_call_outlives_its_turn_and_a_repeated_answer_is_harmless(session, late):
    async with session.turn() as turn:
        (call,) = await asked(turn, "query")
        await turn.submit_tool(call)
    assert (await session.snapshot()).status == "waiting"
    first, second = [await session.finish_tool(call, "rows") for _ in range(2)]
    assert (results(await session.snapshot()), second, late) == ([first], first, [])


async def test_an_outside_answer_after_the_timeout_is_logged_only(session, late):
    async with session.turn() as turn:
        (call,) = await asked(turn, "query")
        await turn.submit_tool(call)
        result = await turn.wait_tool(call, timeout=0.01)
    assert await session.finish_tool(call, "too late") == result
    assert (result.error_type, results(await session.snapshot())) == ("timeout", [result])
    assert [event.result.content for event in late] == ["too late"]


async def test_a_running_tool_reaches_its_call_its_session_and_the_variables(session):
    def in_thread():
        tool = current_tool()
        tool.run(tool.turn.set_variable, tool.call.name, tool.variables["city"])
        return tool.variables[tool.call.name]

    async def in_task():
        tool = current_tool()
        await tool.session.set_variable(tool.call.name, tool.state.tool_context.env["HOME"])

    await session.set_variable("city", "Oslo")
    await session.set_tool_context(env={"HOME": "/home/ann"}, groups={"web": {"depth": 2}})
    async with session.turn() as turn:
        first, second = await asked(turn, "first", "second")
        assert (await turn.run_tool(first, in_thread)).content == "Oslo"
        await turn.run_tool(second, in_task)
        with pytest.raises(MisuseError, match="run_tool"):
            current_tool()
    assert (await session.snapshot()).variables["second"] == "/home/ann"


@pytest.mark.embedded
async def test_a_tool_may_run_a_turn_of_another_session_and_a_cancel_reaches_it(bus, session):
    async def delegate():
        async with bus.session("child").turn() as inner:
            await inner.run_tool(*await calls(inner, "inner"), hangs)

    async def cancel():
        await reached(bus.session("child"), lambda state: statuses(state) == {"inner": "running"})
        await session.cancel()

    async with session.turn() as turn, anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        await turn.run_tool(*await asked(turn, "delegate"), delegate)
    child = await reached(bus.session("child"), lambda state: state.turn_id is None)
    assert statuses(child) == {"inner": "interrupted"}
