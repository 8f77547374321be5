"""However a turn is stopped, its partial work is kept and the session is free."""

import asyncio

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import SubscriberTimeoutError
from tests.engine.support import (
    DEADLINE,
    Tapped,
    at_every_await,
    eventually,
    folded,
    on_asyncio,
    reached,
    reopened,
    together,
)
from tests.loop.support import asked, calls, check_window, done, endings, hangs, results, statuses
from tests.loop.workers import three_calls

pytestmark = pytest.mark.anyio

PIECES = [f"{number} " for number in range(50)]


async def stream_then_stall(session, streamed):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Count"))
        async with turn.reply() as reply:
            for piece in PIECES:
                await reply.text(piece)
            streamed.set()
            await anyio.sleep_forever()
    return turn


def check_kept(state):
    message = state.messages[-1]
    assert (message.text, message.interrupted) == ("".join(PIECES), True)
    assert (state.status, state.draft) == ("idle", None)
    check_window(state)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_cancel_keeps_all_50_pieces_and_the_block_exits_normally(session, elsewhere, where):
    async def cancel():
        await streamed.wait()
        return await (session if where == "here" else elsewhere).cancel()

    streamed = anyio.Event()
    turn, was_running = await together((stream_then_stall, session, streamed), (cancel,))
    assert (turn.cancelled, was_running) == (True, True)
    check_kept(await elsewhere.snapshot())
    assert await endings(session) == ["cancelled"]


async def test_cancelling_the_task_keeps_the_pieces_and_is_passed_on(session):
    streamed = anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream_then_stall, session, streamed)
        await streamed.wait()
        tasks.cancel_scope.cancel()
    check_kept(await session.snapshot())
    assert await endings(session) == ["interrupted"]


def test_asyncio_timeouts_and_repeated_cancels_keep_the_pieces(target):
    async def with_timeout(session, streamed, timeout):
        async with timeout:
            await stream_then_stall(session, streamed)

    async def main():
        async with StateBus(target, lease=3600) as bus:
            session, streamed, timeout = bus.session("s"), anyio.Event(), asyncio.timeout(None)
            task = asyncio.create_task(with_timeout(session, streamed, timeout))
            await streamed.wait()
            timeout.reschedule(0)
            with pytest.raises(TimeoutError):
                await task
            check_kept(await session.snapshot())

            task = asyncio.create_task(stream_then_stall(session, streamed := anyio.Event()))
            await streamed.wait()
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()
            check_kept(await reached(session, lambda state: state.turn_id is None))
            async with asyncio.timeout(DEADLINE), session.turn():
                pass
            assert await endings(session) == ["interrupted", "interrupted", "completed"]

    asyncio.run(main())


def test_repeated_cancels_keep_the_pieces_that_wait_behind_a_slow_write(target):
    async def stream(session, store, held):
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("stored, ")
            await reached(session, lambda state: state.draft.text)
            gate = store.hold("append")
            await reply.text("on its way, ")
            await gate.reached.wait()
            held.set_result(gate)
            await reply.text("waiting")
            await anyio.sleep_forever()

    async def main():
        async with StateBus(store := Tapped(target), lease=3600) as bus:
            session, held = bus.session("s"), asyncio.Future()
            task = asyncio.create_task(stream(session, store, held))
            gate = await held
            while task.cancel():
                await asyncio.sleep(0)
            await asyncio.sleep(0.01)
            gate.open()
            state = await reached(session, lambda state: state.turn_id is None)
            assert state.messages[-1].text == "stored, on its way, waiting"
            assert await endings(session) == ["interrupted"]

    asyncio.run(main())


async def test_cancel_keeps_a_finished_result_and_interrupts_a_running_tool(session, target):
    async def cancel():
        standing = {"A": "success", "B": "running", "C": "asking"}
        assert (await reached(session, lambda s: statuses(s) == standing)).status == "waiting"
        await eventually(lambda: len(ran) == 2)
        await session.cancel()

    ran = []
    turn, failure = await together((three_calls, session, ran.append), (cancel,))
    state = await reopened(target)
    assert (turn.cancelled, failure, sorted(ran)) == (True, None, ["A", "B"])
    assert statuses(state) == {"A": "success", "B": "interrupted", "C": "asking"}
    assert (results(state)[0].content, len(results(state))) == ("A is done", 2)
    assert ([call.name for call in state.pending_calls], state.status) == (["C"], "idle")
    check_window(state)


async def test_cancel_with_an_id_stops_that_turn_only(session):
    assert await session.cancel() is False
    assert await session.info() is None
    async with session.turn(id="old"):
        pass
    async with session.turn(id="new") as turn:
        assert await session.cancel(turn_id="old") is False
        await turn.set_variable("before", True)
        await session.cancel(turn_id="new")
        await turn.set_variable("after", True)
    assert (turn.cancelled, list((await session.snapshot()).variables)) == (True, ["before"])
    async with session.turn() as turn:
        await turn.set_variable("next", True)
    assert not turn.cancelled


async def test_no_tool_starts_once_a_cancel_is_stored(session, elsewhere):
    async with session.turn() as turn:
        (call,) = await asked(turn, "send")
        await elsewhere.cancel()
        await turn.run_tool(call, done)
    assert (turn.cancelled, statuses(await session.snapshot())) == (True, {"send": "pending"})


@pytest.mark.embedded
async def test_a_tool_or_a_subscriber_may_cancel_its_own_turn(bus, session):
    async def stop(event=None):
        if event is None or event.type == "tool_started":
            await session.cancel()
        if event is None:
            await anyio.sleep_forever()

    with anyio.fail_after(DEADLINE):
        async with session.turn() as turn:
            await turn.run_tool(*await asked(turn, "stop"), stop)
        bus.subscribe(stop)
        async with session.turn() as turn:
            await turn.run_tool(*await asked(turn, "hangs"), hangs)
    assert await endings(session) == ["cancelled"] * 2


async def test_a_turn_cancelled_at_any_await_leaves_the_session_whole_and_free(bus):
    async def attempt(name, cut):
        async def tool():
            ran.append(True)
            return "done"

        async def run():
            async with session.turn() as turn:
                await turn.add_message(Message.user("Hello"))
                async with turn.reply() as reply:
                    await reply.text("Looking")
                    await reply.tool_call("search")
                await turn.run_tool(reply.tool_calls[0], tool)

        session, ran = bus.session(name), []
        await cut(run)
        async with session.turn("reject"):
            state = await session.snapshot()
        assert "abandoned" not in await endings(session), name
        assert state == folded(name, await session.history(limit=state.seq))
        assert state.draft is None
        assert statuses(state).get("search") in (
            None,
            "pending",
            "not_run",
            "interrupted",
            "success",
        )
        assert (statuses(state).get("search") == "success") == bool(ran), name
        check_window(state)

    await at_every_await(attempt)


@pytest.mark.embedded
async def test_a_run_tool_cancelled_at_any_await_leaves_no_call_running(session):
    """The turn goes on, as after ``asyncio.timeout`` around the call."""

    async def attempt(name, cut):
        (call,) = await calls(turn, name)
        await cut(lambda: turn.run_tool(call, done))
        assert statuses(await turn.snapshot())[name] != "running", name
        await turn.run_tool(call, done)

    async with session.turn() as turn:
        await at_every_await(attempt)


@pytest.mark.embedded
async def test_a_reply_cancelled_at_any_await_leaves_the_turn_able_to_go_on(session):
    async def attempt(name, cut):
        async def stream():
            async with turn.reply() as reply:
                for piece in ("one ", "two ", "three"):
                    await reply.text(piece)
                    given.append(piece)

        given, before = [], len((await turn.snapshot()).messages)
        await cut(stream)
        async with turn.reply() as reply:
            await reply.text(name)
        *kept, last = (await turn.snapshot()).messages[before:]
        assert last.text == name
        assert "".join(message.text for message in kept).startswith("".join(given))

    async with session.turn() as turn:
        await at_every_await(attempt)


async def test_closing_the_bus_keeps_the_pieces_of_a_spawned_turn(target, failures):
    streamed = anyio.Event()
    async with StateBus(target, on_error=failures, close_timeout=0.01) as bus:
        bus.spawn(stream_then_stall, bus.session("s"), streamed)
        await streamed.wait()
    assert failures.kinds == [SubscriberTimeoutError]
    check_kept(await reopened(target))
    async with StateBus(target) as bus, bus.session("s").turn("reject"):
        assert await endings(bus.session("s")) == ["interrupted"]


async def test_closing_the_bus_does_not_wait_for_an_approval(target, failures):
    async def run(session):
        async with session.turn() as turn:
            await turn.run_tool(*await asked(turn, "send"), done)

    async with StateBus(target, on_error=failures, close_timeout=DEADLINE) as bus:
        await bus.session("s").set_permissions(mode="ask")
        bus.spawn(run, bus.session("s"))
        await reached(bus.session("s"), lambda state: state.status == "waiting")
    state = await reopened(target)
    assert (failures, state.turn_id, statuses(state)) == ([], None, {"send": "asking"})


async def test_an_outer_timeout_is_not_swallowed_by_a_cancelled_turn():
    async with StateBus() as bus:
        session = bus.session("s")
        with anyio.CancelScope() as outer:
            async with session.turn():
                await session.cancel()
                outer.cancel()
                await anyio.sleep_forever()
            await anyio.sleep_forever()
        assert outer.cancelled_caught
        if on_asyncio():
            assert asyncio.current_task().cancelling() == 0
