"""A slow async subscriber catches up from the log."""

import pytest

from statebus import Message, StateBus
from statebus.errors import SessionDeleted, StoreUnavailableError
from statebus.events import MessageAdded
from tests.engine.support import Gate, Tapped, counting, fill, increment, seqs

pytestmark = pytest.mark.anyio


def paused(bus, *types, **options):
    gate, heard = Gate(), []

    async def slow(event):
        if not heard:
            await gate()
        heard.append(event)

    bus.subscribe(slow, *types, **options)
    return gate, heard


@pytest.mark.embedded
async def test_a_paused_subscriber_gets_100_000_events_through_a_bounded_buffer(bus, session):
    gate, heard = paused(bus, buffer=100)
    for _ in range(20):
        await fill(session, 5000)
    (stats,) = bus.stats().subscribers
    assert (stats.lag, stats.buffer_size) == (100_000, 100)
    assert stats.buffered <= 100
    assert "slow" in stats.name
    gate.open()
    await bus.drain()
    assert seqs(heard) == counting(100_000)
    assert bus.stats().subscribers[0].lag == 0


async def test_catching_up_keeps_the_filter_and_leaves_out_other_buses(bus, session, elsewhere):
    gate, heard = paused(bus, MessageAdded, buffer=2)
    for index in range(8):
        await session.add_message(Message.user(f"ours {index}"))
        await session.update(increment)
        await elsewhere.add_message(Message.user("theirs"))
    gate.open()
    await bus.drain()
    assert [event.message.text for event in heard] == [f"ours {index}" for index in range(8)]


@pytest.mark.embedded
async def test_writes_during_the_catching_up_come_after_it(bus):
    gate, heard = paused(bus, buffer=3)
    for round in range(12):
        for name in "ab":
            await fill(bus.session(name), 50)
        if round == 5:
            gate.open()
    await bus.drain()
    for name in "ab":
        assert seqs([event for event in heard if event.session_id == name]) == counting(600)


@pytest.mark.embedded
async def test_a_backlog_that_was_deleted_is_reported_and_the_rest_goes_on(target, failures):
    async with StateBus(target, on_error=failures) as bus:
        session, (gate, heard) = bus.session("s"), paused(bus, buffer=2)
        await fill(session, 10)
        await session.delete()
        await session.set_variable("n", "new")
        gate.open()
        await bus.drain()
        assert failures.kinds == [SessionDeleted]
        assert [event.value for event in heard] == [1, 2, "new"]


async def test_lag_is_zero_after_a_drain_even_if_a_backlog_was_deleted(failures):
    async with StateBus(on_error=failures) as bus:
        gate, _ = paused(bus, buffer=2)
        await fill(bus.session("gone"), 10)
        await bus.session("gone").delete()
        await gate.reached.wait()
        await fill(bus.session("kept"), 1)
        gate.open()
        await bus.drain()
        assert bus.stats().subscribers[0].lag == 0


async def test_catching_up_waits_for_a_store_that_is_out_of_reach(failures):
    store = Tapped()
    async with StateBus(store, on_error=failures) as bus:
        gate, heard = paused(bus, buffer=2)
        await fill(bus.session("s"), 10)
        pending = store.fail("read", StoreUnavailableError("away"), times=2)
        gate.open()
    assert (seqs(heard), failures, pending) == (counting(10), [], [])
