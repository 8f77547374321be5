"""A handler that feeds itself for ever is stopped and named. One that ends is left alone."""

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import FeedbackLoopError
from statebus.events import MessageAdded, VariableChanged
from tests.engine.support import DEADLINE, fill, increment

pytestmark = pytest.mark.anyio


def loops(bus):
    session = bus.session("s")

    async def echo(event):
        await session.update(increment)

    async def echo_twice(event):
        await fill(session, 2)

    def echo_inline(event):
        bus.spawn(session.update, increment)

    async def echo_across(event):
        await bus.session("t" if event.session_id == "s" else "s").update(increment)

    return {fn.__name__: fn for fn in (echo, echo_twice, echo_inline, echo_across)}


@pytest.mark.parametrize("name", ["echo", "echo_twice", "echo_inline", "echo_across"])
async def test_an_endless_handler_is_stopped_and_named_once(failures, name):
    async with StateBus(on_error=failures) as bus:
        with bus.subscribe(loops(bus)[name], buffer=64), anyio.fail_after(DEADLINE):
            await bus.session("s").update(increment)
            await bus.drain()
        assert failures.kinds == [FeedbackLoopError]
        assert name in str(failures[0][0])
        await bus.session("s").update(increment)


async def test_a_handler_may_answer_itself_for_a_while_again_and_again(failures):
    async def count_down(event):
        if event.value:
            await session.set_variable("left", event.value - 1)

    async with StateBus(on_error=failures) as bus:
        session = bus.session("s")
        bus.subscribe(count_down)
        for _ in range(5):
            await session.set_variable("left", 300)
            await bus.drain()
        assert ((await session.snapshot()).seq, failures) == (5 * 301, [])


async def test_answering_each_event_of_one_large_write_is_no_loop(failures):
    async def tally(event):
        await session.update(increment)

    async with StateBus(on_error=failures) as bus:
        session = bus.session("s")
        bus.subscribe(tally, MessageAdded)
        await session.update(lambda s: [s.add_message(Message.user("Hi")) for _ in range(1500)])
        await bus.drain()
        assert ((await session.snapshot()).variables["n"], failures) == (1500, [])


async def test_a_backlog_is_not_blamed_for_one_deep_answer_within_it(failures):
    """A short chain of answers, among many events that lie past the buffer."""

    async def chain(event):
        if event.key == "left" and event.value:
            await session.set_variable("left", event.value - 1)

    async def mirror(event):
        await released.wait()
        await bus.session("mirror").update(increment)

    async with StateBus(on_error=failures) as bus:
        session, released = bus.session("s"), anyio.Event()
        bus.subscribe(chain, VariableChanged, session_id="s")
        bus.subscribe(mirror, session_id="s", buffer=1)
        await session.set_variable("left", 5)
        await anyio.wait_all_tasks_blocked()
        for _ in range(1200):
            await session.update(increment)
        released.set()
        await bus.drain()
        assert failures == []
        assert (await bus.session("mirror").snapshot()).variables["n"] == 1206
