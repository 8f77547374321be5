"""Several processes and threads on one store."""

import contextvars

import anyio
import anyio.to_thread
import pytest

from statebus import StateBus
from statebus.errors import SessionDeleted
from tests.engine import workers
from tests.engine.support import Child, counting, increment, race, seqs, take, together

pytestmark = pytest.mark.anyio


async def test_100_tasks_in_each_of_4_processes_lose_no_increment(durable, session):
    await race(workers.increment_in_tasks, [(durable, 100)] * 4)
    events = await session.history()
    assert seqs(events) == [event.value for event in events] == counting(400)


@pytest.mark.embedded
async def test_8_processes_create_one_database_at_the_same_moment(durable):
    printed = await race(workers.create_and_write, [(durable,)] * 8)
    assert sorted(int(line) for (line,) in printed) == counting(8)


async def test_a_feed_follows_another_process_until_that_deletes_the_session(durable, session):
    async with session.follow(after=0) as feed:
        with Child(workers.write_then_delete, durable, 30) as child:
            assert seqs(await take(feed, 30)) == counting(30)
            child.release()
            with pytest.raises(SessionDeleted):
                await take(feed, 1)
            await child.result()


async def test_threads_with_a_bus_each_lose_no_increment(durable, session):
    async def work():
        async with StateBus(durable) as bus:
            for _ in range(15):
                await bus.session("s").update(increment)

    in_thread = (anyio.to_thread.run_sync, lambda: contextvars.Context().run(anyio.run, work))
    assert await together(*[in_thread] * 3) == [None] * 3
    assert (await session.snapshot()).variables["n"] == 45
