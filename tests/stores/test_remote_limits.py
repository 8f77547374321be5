"""The sizes, counts and deadlines that the manual states for both server stores."""

import asyncio

import anyio
import pytest

from statebus.errors import InvalidValueError, StoreError, StoreUnavailableError
from statebus.stores import store_for
from statebus.stores._base import PAGE_BYTES
from statebus.testing.contract._support import records
from tests.servers import Proxy
from tests.stores.support import adding, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


def count_requests(store, monkeypatch):
    requests, start = [], store._pool().start

    def counting(request, **options):
        requests.append(request)
        return start(request, **options)

    monkeypatch.setattr(store._pool(), "start", counting)
    return requests


async def test_a_record_of_128_mib_comes_back(server):
    record = bytes(range(256)) * 2**19
    async with store_for(server.url() + "&timeout=100") as store:
        assert await store.append([adding("s", 0, record, b"next")]) == [True]
        assert await records(store, "s") == [record, b"next"]
        await store.delete("s")


async def test_a_commit_that_the_server_cannot_take_is_refused_before_it_is_sent(server):
    async with store_for(server.url()) as store:
        with pytest.raises(StoreError, match=r"more than .* takes at once") as caught:
            await store.append([adding("s", 0, *[bytes(2**20)] * 1000)])
        assert type(caught.value) is StoreError
        assert await store.read("s", 0, 1) is None


async def test_a_first_append_of_100_000_records_fits_the_timeout(server):
    sent = [b"%0110d" % n for n in range(100_000)]
    async with store_for(server.url() + "&timeout=30") as store:
        assert await store.append([adding("s", 0, *sent), adding("t", 0, b"t")]) == [True, True]
        assert await records(store, "s") == sent
        assert await records(store, "t") == [b"t"]
        await store.delete("s")


async def test_reads_that_share_a_request_share_its_size_limit(server, monkeypatch):
    ids, sizes = [f"s{n}" for n in range(12)], []
    async with store_for(server.url()) as store:
        await store.append([adding(id, 0, id.encode().ljust(PAGE_BYTES // 2)) for id in ids])
        fetch = store._reads._fetch

        async def counting(link, ranges):
            sizes.append(len(found := await fetch(link, ranges)))
            return found

        monkeypatch.setattr(store._reads, "_fetch", counting)
        pages = await asyncio.gather(*(store.read(id, 0, 9) for id in ids))
    assert [page.records[0][1].strip().decode() for page in pages] == ids
    assert sizes == [2] * 6


async def test_a_crowd_that_asks_for_heads_shares_requests(server, monkeypatch):
    ids = [f"s{n}" for n in range(64)]
    async with store_for(server.url()) as store:
        await store.append([adding(id, 0, *[b"x"] * (n + 1)) for n, id in enumerate(ids)])
        requests = count_requests(store, monkeypatch)
        found = await asyncio.gather(*(store.heads([id, "absent"]) for id in ids))
    seqs = [{id: head.seq for id, head in heads.items()} for heads in found]
    assert seqs == [{id: n + 1} for n, id in enumerate(ids)]
    assert len(requests) == 2


async def test_leases_share_requests_and_each_gets_its_own_answer(server, monkeypatch):
    def ids(kind):
        return [f"{kind} {n}" for n in range(16)]

    async with store_for(server.url()) as store:
        for id in ids("renewed") + ids("released"):
            await store.lease(id, "mine", 60)
        for id in ids("refused") + ids("kept"):
            await store.lease(id, "theirs", 60)
        requests, calls = count_requests(store, monkeypatch), []
        for n in range(16):
            calls += (store.lease(f"{kind} {n}", "mine", 60) for kind in ("new", "refused"))
            calls += (store.lease(f"{kind} {n}", "mine", 0.001) for kind in ("renewed", "brief"))
            calls += (store.release(f"{kind} {n}", "mine") for kind in ("released", "kept"))
        assert await asyncio.gather(*calls) == [True, False, True, True, None, None] * 16
        assert len(requests) == 3
        await anyio.sleep(0.05)
        held = ids("new") + ids("refused") + ids("kept")
        assert await store.leased(held + ids("renewed") + ids("brief") + ids("released")) == {*held}


@pytest.mark.parametrize(
    ("id", "seconds", "kinds"),
    [
        ("\ud800", 60, [InvalidValueError]),
        ("bad", 1e18, [StoreError]),
        ("bad", float("inf"), [StoreError, OverflowError]),  # On PostgreSQL, and on Redis.
    ],
)
async def test_a_lease_that_is_refused_fails_alone(server, id, seconds, kinds):
    async with store_for(server.url()) as store:
        asked = ("before", 60), (id, seconds), ("after", 60)
        calls = (store.lease(id, "owner", seconds) for id, seconds in asked)
        before, error, after = await asyncio.gather(*calls, return_exceptions=True)
    assert before is after is True
    assert type(error) in kinds


@pytest.mark.parametrize("size", [1, 3])
async def test_a_store_has_at_most_three_connections_more_than_its_pool_size(server, size):
    with Proxy(server) as proxy:
        async with store_for(f"{proxy.route(server.url())}&pool_size={size}") as store:
            heard = []
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.listen, heard.append)
                ids = [f"s{n}" for n in range(20)]
                await until(lambda: heard)
                await asyncio.gather(
                    *(store.append([adding(id)]) for id in ids),
                    *(store.lease(id, "owner", 60) for id in ids),
                    *(store.read(id, 0, 1) for id in ids),
                    *(store.describe(id) for id in ids),
                )
                assert proxy.connections == size + 3
                tasks.cancel_scope.cancel()


async def test_the_timeouts_of_queued_lease_calls_do_not_add_up(server):
    with Proxy(server) as proxy:
        async with store_for(proxy.route(server.url()) + "&timeout=1") as store:
            proxy.black_hole()
            with anyio.fail_after(30):
                calls = (store.lease("s", "owner", 60) for _ in range(100))
                errors = await asyncio.gather(*calls, return_exceptions=True)
    assert set(map(type, errors)) == {StoreUnavailableError}
