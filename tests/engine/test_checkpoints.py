"""A checkpoint makes opening fast, and changes nothing else."""

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock
from tests.engine.support import Tapped, eventually, fill, folded, increment

pytestmark = pytest.mark.anyio


async def checkpointed(store, session, count=3000):
    """Write that many events that leave no trace, and wait for the checkpoint."""
    old = await store.read_checkpoint(session.id)

    async def is_new():
        return await store.read_checkpoint(session.id) != old

    await fill(session, count)
    await eventually(is_new)


async def test_a_checkpoint_gives_the_state_that_the_whole_log_gives(target):
    store = Tapped(target)
    async with StateBus(store) as bus, StateBus(target) as other:
        session = bus.session("s")
        await session.set_metadata(user="ann")
        await session.add_message(Message.user("before the reset"))
        await session.reset()
        for key in "abcab":
            await session.set_variable(key, key)
        await session.delete_variable("a")
        await session.set_variable("a", "now last")
        async with session.turn() as turn:
            await turn.add_message(Message.user("Hello"))
            await turn.set_variable("scratch", 1, scope="turn")
            async with turn.reply() as reply:
                await reply.text("Looking")
                await reply.block(ToolUseBlock("search"))
            await turn.submit_tool(reply.tool_calls[0])
            async with turn.reply() as reply:
                await reply.text("Still streaming")
                await checkpointed(store, session, 1200)
                found, state = await other.session("s").snapshot(), await session.snapshot()
                assert found == state == folded("s", await session.history())
                assert list(found.variables) == list(state.variables)
                assert found.draft.text == "Still streaming"


@pytest.mark.embedded
async def test_opening_reads_less_than_the_log_and_the_past_stays_readable(target):
    store = Tapped(target)
    async with StateBus(store, max_idle_sessions=0) as bus:
        session = bus.session("s")
        await checkpointed(store, session, 6000)
        store.calls.clear()
        assert (await session.snapshot()).variables["n"] == 6000
        opening = store.calls["read"]
        assert len(await session.history()) == 6000
        assert opening * 2 < store.calls["read"] - opening
        assert (await session.snapshot(seq=700)).variables["n"] == 700


@pytest.mark.embedded
async def test_a_checkpoint_does_not_outlive_its_session(target):
    store = Tapped(target)
    async with StateBus(store, max_idle_sessions=0) as bus:
        session = bus.session("s")
        await checkpointed(store, session, 1200)
        await session.delete()
        await session.update(lambda s: [s.set_variable(str(n), n) for n in range(1300)])
        assert len((await session.snapshot()).variables) == 1300


async def test_checkpoints_cost_no_more_than_the_history_that_they_cover():
    def step(state):
        state.add_message(Message.user("Hello"))
        for _ in range(3):
            increment(state)

    store = Tapped()
    async with StateBus(store) as bus:
        for _ in range(100):
            await bus.session("s").update(lambda state: [step(state) for _ in range(50)])
    pages = 20_000 // 500
    assert store.calls["write_checkpoint"] > 0
    assert store.calls["read"] < 8 * pages


async def test_a_writer_that_outruns_its_checkpoints_does_not_pile_them_up():
    store = Tapped()
    gate = store.hold("write_checkpoint")
    async with StateBus(store) as bus:
        for _ in range(10):
            await fill(bus.session("s"), 1100)
        await anyio.wait_all_tasks_blocked()
        assert store.calls["read"] < 3 * 11_000 // 500
        gate.open()
