"""Files on both server stores, under races."""

import asyncio
import random

import anyio
import pytest

from statebus.stores import Rewrite, store_for
from tests.stores.support import adding, leftovers

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("redis", ""),
        ("postgres", ""),
        ("postgres", "&options=-cdefault_transaction_isolation=serializable"),
        ("postgres", "&options=-cdefault_transaction_isolation=repeatable%5C%20read"),
    ],
    indirect=["server"],
)
async def test_links_that_cross_lose_no_file_and_leak_none(server, options):
    url, files = server.url(), [f"file{n}" for n in range(5)]

    async def work(id):
        chance = random.Random(id)
        async with store_for(url + options) as store:
            for _ in range(25):
                await store.lease(id, "owner", 60)
                await store.append([adding(id)])
                own, *others = chance.sample(files, 4)
                await store.write_chunk(id, own, 0, own.encode())
                linked = {own} | await store.link_files(id, others)
                await store.expire(0, 5)
                for file in linked:
                    assert await store.read_chunk(id, file, 0) == file.encode()
                how = chance.choice(["delete", "expire", "settle", "rewrite"])
                if how == "settle":
                    await store.settle_links(id, [], linked, 0)
                elif how == "rewrite":
                    while not await store.rewrite(adding(id, 1), Rewrite([(1, b"new")], linked)):
                        pass
                elif how == "expire":
                    await store.release(id, "owner")
                    while await store.heads([id]):
                        await store.expire(0, 5)
                else:
                    await store.delete(id)
                assert await store.read_chunk(id, own, 0) is None
                await store.delete(id)

    await asyncio.gather(*map(work, "abcd"))
    assert leftovers(url) == []


async def test_uploads_leave_connections_for_reads_and_appends(server):
    async with store_for(server.url()) as store:
        pool, stuck, started = store._pool(), asyncio.Event(), []
        run = pool.run

        async def slowly(request, **options):
            async def wait_first(link):
                started.append(link)
                await stuck.wait()
                return await request(link)

            return await run(wait_first, **options)

        pool.run = slowly
        uploads = asyncio.gather(*(store.write_chunk("s", "file", n, b"data") for n in range(20)))
        while not started:
            await anyio.sleep(0.01)
        assert await store.append([adding("t")]) == [True]
        assert (await store.read("t", 0, 1)).seq == 1
        stuck.set()
        await uploads
