"""Cost follows the change, and idle sessions leave memory."""

import tracemalloc

import pytest

from statebus import Message, StateBus
from tests.engine.support import Tapped, collector, eventually, increment, resources, together

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def test_10_000_sessions_that_were_used_and_left_leave_nothing_behind(durable):
    async def use(name):
        session = bus.session(name)
        await session.add_message(Message.user("Hello"))
        if name.endswith("00"):
            async with session.follow(), session.turn():
                pass

    async def use_many(start, stop):
        for first in range(start, stop, 500):
            assert not any(await together(*[(use, str(n)) for n in range(first, first + 500)]))
        await bus.drain()

    async def ignore(event):
        pass

    async with StateBus(durable, max_idle_sessions=50) as bus:
        bus.subscribe(ignore, concurrency=8)
        await use_many(0, 500)
        before = resources()
        await use_many(500, 10_500)
        await eventually(lambda: bus.stats().sessions_in_memory <= 50)
        after = resources()
        assert bus.stats().followed_sessions == 0
        assert after["tasks"] <= before["tasks"] + 5
        assert after["descriptors"] <= before["descriptors"] + 3
        assert after["blocks"] < before["blocks"] + 5000
        assert len((await bus.session("501").snapshot()).messages) == 1


async def test_sessions_that_were_only_read_or_were_deleted_are_not_kept(bus):
    for name in "abc":
        await bus.session(name).snapshot()
        await bus.session(name).delete_variable("absent")
    await bus.session("d").update(increment)
    await bus.session("d").delete()
    assert bus.stats().sessions_in_memory == 0


async def test_an_append_a_snapshot_and_a_rollback_copy_no_history(session):
    def grow(state):
        for index in range(5000):
            state.add_message(Message.user("Hello"))
            state.set_variable(f"key {index}", index)

    def rolled_back(state):
        increment(state)
        raise KeyError

    async def peak():
        tracemalloc.start()
        try:
            await session.add_message(Message.user("Hello"))
            await session.update(increment)
            await together((session.snapshot,), (session.update, rolled_back))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = min([await peak() for _ in range(3)])
    await session.update(grow)
    # A copy of the bare pointers of either table would take 40,000 bytes.
    assert min([await peak() for _ in range(3)]) < small + 20_000


async def test_writes_that_arrive_together_share_a_commit_and_stats_say_so(target):
    store = Tapped(target)
    async with StateBus(store) as bus:
        bus.subscribe(collector([]))
        gate = store.hold("append")

        async def release():
            await eventually(lambda: bus.stats().sessions_in_memory == 21)
            await eventually(lambda: bus.stats().queued_appends == 20)
            gate.open()

        async def write_after_the_first(name):
            await gate.reached.wait()
            await bus.session(name).update(increment)

        writers = [(write_after_the_first, str(n)) for n in range(20)]
        await together((bus.session("first").update, increment), *writers, (release,))
        stats = bus.stats()
    assert (stats.events, stats.appends, stats.commits, stats.largest_commit) == (21, 21, 2, 20)
    assert store.calls["append"] == 2
