"""Messages, approvals and Stop, when the process that is to act on them is another or is gone."""

import pytest

from statebus import Message, StateBus
from tests.engine.support import eventually, reached
from tests.faults.fleet import Fleet, answer_to
from tests.runs.support import answered, run_endings, texts

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_message_and_an_approval_need_no_process_to_be_alive(durable, tmp_path):
    with Fleet(durable, tmp_path, retries=0) as fleet:
        async with StateBus(durable) as bus:
            await bus.session("s").set_permissions(mode="ask")
            await bus.session("s").send(Message.user("hello", id="first"))
            await bus.session("s").send(Message.user("work", id="second"))
        worker = await fleet.start()
        async with StateBus(durable) as bus:
            state = await reached(bus.session("s"), lambda s: s.open_calls and not s.turn_id)
        assert texts(state) == ["hello", answer_to("first"), "work", "work()"]
        await fleet.terminate(worker)
        await fleet.exited(worker)
        fleet.kill(await fleet.start())
        await fleet.start()
        assert not fleet.noted("tool")
        async with StateBus(durable) as bus:
            await bus.session("s").approve(state.open_calls[0].call.key)
            state = await answered(bus.session("s"))
    assert texts(state)[4:] == ["receipt second", answer_to("second")]
    assert len(fleet.noted("tool")) == 1


@pytest.mark.parametrize("when", ["draining", "drained", "killed"])
async def test_stop_during_a_handover_stays_stopped(durable, tmp_path, when):
    with Fleet(durable, tmp_path, lease=0.6 if when == "killed" else 15) as fleet:
        async with StateBus(durable) as bus:
            session, old = bus.session("s"), await fleet.start()
            # A run that was resumed would run this tool again, or else answer.
            await session.send(Message.user("hold_safely", id="stopped"))
            await fleet.has_noted("tool")
            if when == "killed":
                fleet.kill(old)
            else:
                await fleet.terminate(old)
            if when == "draining":
                await fleet.start()
            elif when == "drained":
                fleet.release("s")
                await fleet.exited(old)
            assert await session.cancel()
            if when == "draining":
                await fleet.exited(old)
                assert len(fleet.noted("tool cancelled")) == 1
            else:
                await fleet.start()
            assert (await answered(session)).status == "idle"
            await session.send(Message.user("hello", id="next"))
            state = await answered(session)
            assert await run_endings(session) == [("stopped", "cancelled"), ("next", "completed")]
    assert texts(state)[3:] == ["hello", answer_to("next")]
    assert [row[2] for row in fleet.noted("tool") + fleet.noted("reply")] == ["stopped", "next"]


async def test_stopping_a_parent_stops_a_sub_agent_in_another_process(durable, tmp_path):
    with Fleet(durable, tmp_path) as fleet:
        workers = [await fleet.start(where={"agent": agent}) for agent in ("lead", "helper")]
        async with StateBus(durable) as bus:
            parent = bus.session("s")
            await parent.set_metadata(agent="lead")
            await parent.send(Message.user("delegate", id="job"))
            await fleet.has_noted("tool", 2)
            [child] = map(bus.session, (await parent.snapshot()).children.values())
            await reached(child, lambda state: state.inbox)
            assert await parent.cancel()
            for session, message_id in (parent, "job"), (child, "task"):
                state = await answered(session)
                assert await run_endings(session) == [(message_id, "cancelled")]
            # The parent's tool may see its child stop, and return, before it is cancelled itself.
            assert texts(state) == ["hold", "hold()", "interrupted"]
        childs_tool = workers[1].pid, child.id, "task"
        await eventually(lambda: childs_tool in fleet.noted("tool cancelled"))
    assert [pid for pid, _, _ in fleet.noted("tool")] == [worker.pid for worker in workers]
    assert not fleet.noted("reply")
