"""A live page of the listing."""

from contextlib import AsyncExitStack

import anyio
import pytest

from statebus import Message, StateBus
from statebus._engine import live_listing
from statebus.errors import InvalidValueError, MisuseError, StoreError, StoreUnavailableError
from statebus.stores import MemoryStore, store_for
from tests.engine.support import Tapped, eventually, hand_over
from tests.stores.support import children, output

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr(live_listing, "_PAUSE", 0.02)


async def shows(pages, *ids):
    """Return the next page that has just these sessions."""
    with anyio.fail_after(30):
        async for page in pages:
            if [info.id for info in page] == list(ids):
                return page
    raise AssertionError("the watch ended")


async def test_the_page_follows_what_another_bus_does(bus, target):
    async with StateBus(target) as other:
        a, b, c = map(other.session, "abc")
        await a.set_metadata(user="ann")
        async with bus.watch_sessions(2, where={"user": "ann"}) as pages:
            assert await anext(pages) == await bus.sessions()
            await other.session("theirs").set_metadata(user="bob")
            await b.set_metadata(user="ann", title="B")
            assert (await shows(pages, "b", "a"))[0].metadata["title"] == "B"
            await c.set_metadata(user="ann")
            await shows(pages, "c", "b")
            await a.add_message(Message.user("Hi"))
            assert (await shows(pages, "a", "c"))[0].seq == 2
            await a.set_metadata(user="bob")
            await shows(pages, "c", "b")
            await c.delete()
            await shows(pages, "b")
            assert "b" in await other.store.expire(0, 10)
            await shows(pages)


async def test_sessions_join_and_leave_by_status(bus, session, elsewhere):
    async with bus.watch_sessions(status="waiting") as pages:
        assert await anext(pages) == []
        call = await hand_over(elsewhere)
        assert (await shows(pages, "s"))[0].status == "waiting"
        await session.finish_tool(call, "done")
        await shows(pages)


WRITER = """
import sys
from statebus.blocking import StateBus

with StateBus(sys.argv[1]) as bus:
    bus.session("new").set_variable("n", 1)
    bus.session("s").delete()
"""


async def test_another_process_changes_the_page(durable, bus, session):
    await session.set_variable("n", 1)
    async with bus.watch_sessions() as pages:
        await shows(pages, "s")
        with children() as start:
            output(start(WRITER, durable))
        await shows(pages, "new")


async def test_a_late_watcher_of_the_same_query_starts_from_the_present(bus, session):
    async with bus.watch_sessions() as first:
        (await anext(first)).append("mine")
        await session.set_variable("n", 1)
        async with bus.watch_sessions() as second:
            assert [info.seq for info in await anext(second)] == [1]
        await session.set_variable("n", 2)
        while (await shows(first, "s"))[0].seq < 2:
            pass


async def test_many_writes_make_few_pages_and_the_last_is_right(monkeypatch):
    monkeypatch.setattr(live_listing, "_PAUSE", 0.25)
    seqs = []

    async def read(pages):
        async for page in pages:
            seqs.extend(info.seq for info in page)

    async with StateBus() as bus, bus.watch_sessions() as pages, anyio.create_task_group() as tasks:
        tasks.start_soon(read, pages)
        began = anyio.current_time()
        for n in range(200):
            await bus.session("s").set_variable("n", n)
            await anyio.sleep(0.002)
        await eventually(lambda: 200 in seqs)
        assert len(seqs) <= 2 + (anyio.current_time() - began) / 0.25
        assert seqs == sorted(set(seqs))
        tasks.cancel_scope.cancel()


async def test_a_write_costs_the_store_nothing_for_watchers_that_it_does_not_concern():
    store = Tapped()
    async with StateBus(store) as bus, AsyncExitStack() as stack:
        watches = [
            await stack.enter_async_context(bus.watch_sessions(where={"app": "a", "user": n}))
            for n in range(1000)
        ]
        await bus.session("s").set_metadata(app="a", user=7)
        await shows(watches[7], "s")
        store.calls.clear()
        for n in range(5):
            await bus.session("s").set_variable("n", n)
            await shows(watches[7], "s")
        assert store.calls.total() < 100


async def test_a_store_that_never_notifies_is_still_followed(monkeypatch):
    class Silent(MemoryStore):
        async def listen(self, moved):
            await anyio.sleep_forever()

    monkeypatch.setattr("statebus._engine.delivery.moves._LOOK_EVERY", 0.05)
    monkeypatch.setattr(live_listing, "_COMPARE_EVERY", 0.05)
    store = Silent()
    async with StateBus(store) as bus, StateBus(store) as other, bus.watch_sessions() as pages:
        await other.session("s").set_variable("n", 1)
        await shows(pages, "s")
        await other.session("s").delete()
        await shows(pages)


async def test_an_outage_delays_the_page_and_another_failure_is_raised():
    store = Tapped()
    async with StateBus(store) as bus, bus.watch_sessions(where={"user": "ann"}) as pages:
        assert await anext(pages) == []
        outages = store.fail("describe", StoreUnavailableError("away"), times=2)
        await bus.session("s").set_metadata(user="ann")
        await shows(pages, "s")
        assert not outages
        store.fail("sessions", StoreError("broken"), times=1000)
        await bus.session("s").set_variable("n", 1)
        with pytest.raises(StoreError, match="broken"):
            await shows(pages)


async def test_closing_the_bus_ends_a_watch_after_its_last_page(target):
    seen = []

    async def watch():
        async with bus.watch_sessions() as pages:
            async for page in pages:
                seen.append([info.id for info in page])
        seen.append("ended")

    async with StateBus(store_for(target)) as bus:
        bus.spawn(watch)
        await eventually(lambda: seen)
        await bus.session("s").set_variable("n", 1)
    assert seen == [[], ["s"], "ended"]


async def test_leaving_ends_the_watch_and_its_tasks():
    async with StateBus() as bus:
        idle = bus.stats().tasks
        async with bus.watch_sessions() as pages:
            await anext(pages)
            with anyio.move_on_after(0.01):
                await anext(pages)
            await bus.session("s").set_variable("n", 1)
            await shows(pages, "s")
        assert [page async for page in pages] == []
        await eventually(lambda: bus.stats().tasks == idle)


async def test_misuse_and_bad_arguments_are_refused():
    async with StateBus() as bus:
        with pytest.raises(MisuseError, match="enter the watch first"):
            await anext(bus.watch_sessions())
        async with bus.watch_sessions() as pages:
            with pytest.raises(MisuseError, match="entered once"):
                await pages.__aenter__()
        for name, value in {"limit": 0, "status": "busy", "where": {"a": []}}.items():
            with pytest.raises(InvalidValueError, match=name):
                bus.watch_sessions(**{name: value})
    with pytest.raises(MisuseError, match="closed"):
        await bus.watch_sessions().__aenter__()
