import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import NotFoundError
from statebus.events import MessageAdded, StateReset, VariableChanged
from statebus.testing import EventRecorder

pytestmark = pytest.mark.anyio


async def test_events_are_kept_in_order_and_filtered():
    recorder = EventRecorder()
    async with StateBus() as bus:
        bus.subscribe(recorder)
        await bus.session("a").add_message(Message.user("Hi"))
        await bus.session("a").set_variable("n", 1)
        await bus.session("b").set_variable("n", 2)
    assert [e.type for e in recorder.events] == ["message_added", *["variable_changed"] * 2]
    assert [e.value for e in recorder.of(VariableChanged, session_id="b")] == [2]
    assert await recorder.wait_for(MessageAdded, timeout=0) is recorder.events[0]


async def test_several_tasks_wait_for_later_events():
    recorder, found = EventRecorder(), []

    async def wait(value):
        found.append(await recorder.wait_for(VariableChanged, lambda e: e.value == value))

    async with StateBus() as bus, anyio.create_task_group() as tasks:
        bus.subscribe(recorder)
        tasks.start_soon(wait, 1)
        tasks.start_soon(wait, 2)
        for value in range(3):
            await anyio.wait_all_tasks_blocked()
            await bus.session("a").set_variable("n", value)
    assert [event.seq for event in found] == [2, 3]


async def test_a_wait_that_runs_out_says_what_was_heard():
    recorder = EventRecorder()
    async with StateBus() as bus:
        bus.subscribe(recorder)
        await bus.session("a").set_variable("n", 1)
    with pytest.raises(NotFoundError, match=r"StateReset.*'variable_changed': 1"):
        await recorder.wait_for(StateReset, timeout=0.01)
