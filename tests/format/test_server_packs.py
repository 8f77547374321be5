"""Packing the PostgreSQL and Redis stores that release 1.0 wrote, with or without it running."""

import pytest

from statebus import Message, StateBus
from statebus.errors import NotFoundError
from statebus.stores import store_for
from tests.format.frozen import load
from tests.format.test_version_1 import check_store
from tests.stores.support import adding, leftovers
from tests.stores.test_remote_packs import loose_records, pack_all

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def url(request):
    """A copy of the frozen store."""
    load(url := request.getfixturevalue(f"{request.param}_server").url())
    return url


async def test_a_frozen_store_is_packed_and_opens_whole(url):
    async with store_for(url) as store:
        assert await store.pack(0, 9) == 3
    assert loose_records(url, "counter") == loose_records(url, "fixture") == 0
    await check_store(url)


async def test_every_old_session_is_found_though_new_ones_come_first(url):
    async with store_for(url, create=False) as store:
        await store.append([adding(f"old{n}") for n in range(600)])
    async with store_for(url) as store:
        await store.append([adding("new"), adding("old7", 1)])
        assert await store.pack(0, 1000) == 604
        assert await store.pack(0, 1000) == 0


async def test_a_store_that_is_open_on_format_1_outlives_packing(url):
    async with StateBus(store_for(url, create=False)) as bus, store_for(url) as store:
        await pack_all(store)
        assert len(await bus.session("counter").history()) == 1101
        await bus.session("counter").set_variable("n", 0)
        assert await store.pack(0, 9) == 1


LEFT_RUNNING = """
import sys, statebus.blocking, statebus.errors

with statebus.blocking.StateBus(sys.argv[1]) as bus:
    bus.session("s").set_variable("last", "before")
    print(flush=True)
    for line in sys.stdin:
        try:
            eval(line)
            print("done", flush=True)
        except statebus.errors.StateBusError:
            print("failed", flush=True)
"""


def ask(worker, code):
    print(code, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


async def test_release_1_cannot_write_to_a_packed_log(url, release_1):
    with release_1.start(LEFT_RUNNING, url) as old:
        old.stdout.readline()
        async with StateBus(url) as bus:
            await pack_all(bus.store)
            for id in "s", "counter":
                assert ask(old, f"bus.session({id!r}).set_variable('last', 'old')") == "failed"
            await bus.session("s").set_variable("last", "new")
            assert ask(old, "bus.session('s').set_variable('last', 'old')") == "failed"
            assert [event.value for event in await bus.session("s").history()] == ["before", "new"]
            if ask(old, "bus.session('late').set_variable('n', 1)") == "done":
                await pack_all(bus.store)
                assert loose_records(url, "late") == 0
            for id in "s", "late":
                await bus.session(id).delete()
        old.communicate()
    await check_store(url)


async def test_what_release_1_deletes_leaves_no_pack_and_no_file(url, release_1):
    with release_1.start(LEFT_RUNNING, url) as old:
        old.stdout.readline()
        async with StateBus(url) as bus:
            session, store = bus.session("s"), bus.store
            file = await session.attach(b"data", name="notes.txt")
            await session.add_message(Message.user([file]))
            await store.settle_links("s", [file.id], [], 0)
            await pack_all(store)
            assert ask(old, "bus.session('s').delete()") == "done"
            await session.set_variable("last", "new")
            assert [event.value for event in await session.history()] == ["new"]
            with pytest.raises(NotFoundError):
                await session.read_attachment(file)
            for id, file_id in await store.loose_links(3600, 9):
                await store.settle_links(id, [], [file_id], 3600)
            assert not {"links", "files", file.id, "statebus_chunks"} & set(leftovers(url))
        old.communicate()
