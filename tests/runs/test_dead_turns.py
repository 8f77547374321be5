"""Turns whose process has died, as listings, feeds and workers find them."""

import pytest

from statebus import StateBus
from tests.engine.support import Gate, Tapped, reached
from tests.loop.support import endings
from tests.runs.support import Counted, Model, answered, say, texts, working

pytestmark = pytest.mark.anyio


async def die_in_tool(session, retry_safe=False):
    """Leave the log as a worker does that is killed in a tool, by restoring a copy of one."""
    tool = Counted(Gate())
    async with working(None, Model({"t": tool}, retry_safe=["t"] * retry_safe)) as bus:
        await say(bus.session(session.id), "use t")
        await tool.gate.reached.wait()
        await session.restore(await bus.session(session.id).history())


async def test_a_listing_marks_a_dead_turn_and_writes_nothing(bus, session):
    await die_in_tool(session)
    async with bus.session("alive").turn():
        listed = {info.id: (info.status, info.abandoned) for info in await bus.sessions()}
    assert listed == {"s": ("running", True), "alive": ("running", False)}
    assert (await session.info()).abandoned and await endings(session) == []


async def test_a_watched_listing_marks_a_turn_when_its_lease_runs_out(bus, session):
    await die_in_tool(session)
    assert await bus.store.lease("s", "the dead worker", 60)
    async with bus.watch_sessions() as pages:
        assert [info.abandoned for info in await anext(pages)] == [False]
        await bus.store.release("s", "the dead worker")
        assert [info.abandoned for info in await anext(pages)] == [True]
    assert await endings(session) == []


@pytest.mark.parametrize("viewer", ["feed", "listing", "feed on a store of release 1"])
async def test_a_viewer_can_have_dead_turns_ended(target, session, viewer):
    await die_in_tool(session)
    async with StateBus(Tapped(target) if "store" in viewer else target, lease=0.4) as bus:
        if viewer == "listing":
            view = bus.watch_sessions(recover=True)
        else:
            view = bus.session("s").follow(recover=True)
        async with view:
            state = await reached(session, lambda state: state.status == "idle")
    assert (texts(state)[-1], state.run_id) == ("outcome_unknown", "use t")


@pytest.mark.parametrize("is_safe", [False, True])
async def test_a_worker_goes_on_after_a_crash(target, session, is_safe):
    tool = Counted()
    await die_in_tool(session, is_safe)
    async with working(target, Model({"t": tool}), lease=0.4):
        state = await answered(session)
    assert texts(state) == ["use t", "t()", "ok" if is_safe else "outcome_unknown", "re: use t"]
    assert len(tool.inputs) == is_safe


@pytest.mark.embedded
async def test_stopping_a_dead_run_ends_it(session):
    await die_in_tool(session, retry_safe=True)
    assert await session.cancel()
    assert texts(await answered(session)) == ["use t", "t()", "outcome_unknown"]


@pytest.mark.embedded
async def test_a_fork_of_a_running_session_is_not_resumed(session):
    await die_in_tool(session)
    assert (await (await session.fork("fork")).snapshot()).run_id is None
