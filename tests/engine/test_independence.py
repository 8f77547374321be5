"""One session does not hold up another, and one writer does not starve another."""

import contextvars

import anyio
import pytest

from statebus import Message, StateBus
from statebus.events import Event
from statebus.stores import MemoryStore
from statebus.stores.redis import RedisStore
from tests.engine.support import (
    DEADLINE,
    Gate,
    Tapped,
    counting,
    eventually,
    fill,
    increment,
    seqs,
)

pytestmark = pytest.mark.anyio


async def test_stop_from_a_distant_worker_wins_against_a_streaming_reply(target):
    async def stream():
        async with bus.session("s").turn() as turn, turn.reply() as reply:
            while True:
                await reply.text("word ")
                await anyio.sleep(0.001)

    async def round_trip(name):
        """The reply always commits between the distant worker's read and its append, if it can."""
        if name == "append":
            before = len(heard)
            with anyio.move_on_after(0.05):
                await eventually(lambda: len(heard) > before)

    distant, heard = Tapped(target), []
    distant.before.append(round_trip)
    distant.after.append(lambda name: anyio.sleep(0.05))
    async with StateBus(Tapped(target), flush_interval=0.002) as bus, StateBus(distant) as other:
        bus.subscribe(heard.append)
        with anyio.fail_after(DEADLINE):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stream)
                await eventually(lambda: len(heard) > 3)
                assert await other.session("s").cancel()
    assert heard[-1].outcome == "cancelled"


def test_a_subclass_with_its_own_append_gets_one_batch_at_a_time():
    class Encrypting(RedisStore):
        async def append(self, appends):
            return await super().append(appends)

    assert (RedisStore.parallel_appends, Encrypting.parallel_appends) == (True, False)


class Locking(MemoryStore):
    """Says that the sessions in ``locked`` are busy, and holds large appends at ``gate``."""

    parallel_appends = True
    locked, gate = (), None

    async def append(self, appends):
        if self.gate is not None and any(len(append.records) > 1000 for append in appends):
            await self.gate()
        free = iter(await super().append([a for a in appends if a.session_id not in self.locked]))
        return [None if append.session_id in self.locked else next(free) for append in appends]


async def test_a_busy_session_waits_alone_and_is_stored_once():
    store = Locking()
    async with StateBus(store) as bus, anyio.create_task_group() as tasks:
        store.locked = ["busy"]
        tasks.start_soon(bus.session("busy").update, increment)
        for expected in counting(20):
            assert await bus.session("free").update(increment) == expected
        assert await bus.session("busy").info() is None
        store.locked = []
        assert await bus.session("busy").update(increment) == 2


async def test_small_writes_pass_a_large_one_where_the_store_allows():
    store = Locking()
    store.gate = Gate()
    async with StateBus(store) as bus, anyio.create_task_group() as tasks:
        tasks.start_soon(fill, bus.session("large"), 5000)
        with anyio.fail_after(DEADLINE):
            await store.gate.reached.wait()
            assert await bus.session("small").update(increment) == 1
        store.gate.open()


@pytest.mark.embedded
async def test_other_tasks_run_while_a_long_log_is_forked_or_restored(bus, session):
    async def tick():
        while True:
            progress.add(len(heard))
            await anyio.lowlevel.checkpoint()

    await fill(session, 20_000)
    history, heard = await session.history(), []
    bus.subscribe(lambda event: heard.append(Event.from_dict(event.to_dict())))  # Some work.
    for copy in (lambda: session.fork("fork"), lambda: bus.session("copy").restore(history)):
        progress = set()
        heard.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(tick)
            await copy()
            tasks.cancel_scope.cancel()
        assert seqs(heard)[:20_000] == counting(20_000)
        assert any(0 < count < 20_000 for count in progress)


async def test_large_records_are_read_a_few_at_a_time_by_every_reader(durable):
    async def slow(event):
        await gate()
        heard.append(event)

    store, gate, heard, sizes = Tapped(durable), Gate(), [], []
    read = store.read

    async def measured(*args):
        page = await read(*args)
        sizes.append(sum(len(record) for _, record in page.records) if page else 0)
        return page

    store.read = measured
    async with StateBus(store, max_idle_sessions=0) as bus:
        session = bus.session("s")
        bus.subscribe(slow, buffer=1)
        await session.update(
            lambda s: [s.add_message(Message.user("x" * 10**6)) for _ in range(20)]
        )
        gate.open()
        await bus.drain()
        assert seqs(heard) == seqs(await session.history()) == counting(20)
        assert len((await (await session.fork("fork")).snapshot()).messages) == 20
    assert 0 < max(sizes) < 6 * 2**20


async def test_a_plain_handler_runs_in_its_writers_context(bus, session):
    request, seen = contextvars.ContextVar("request"), []
    bus.subscribe(lambda event: seen.append(request.get()))
    for name, count in (("one", 1), ("many", 300)):
        request.set(name)
        await fill(session, count)
    assert seen == ["one"] + ["many"] * 300
