import asyncio

import pytest
from redis.crc import key_slot

from statebus import StateBus
from statebus.errors import CorruptLogError, StoreError
from statebus.stores import store_for
from tests.servers import Redis, free_port
from tests.stores.support import adding, command, leftovers, place, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url(redis_server):
    return redis_server.url()


@pytest.mark.parametrize("id", ["plain", "}", "{}", "}a", "{a}", "a}{b", "%7D"])
async def test_the_keys_of_a_session_share_a_slot(url, id):
    async with store_for(url) as store:
        await store.append([adding(id)])
        await store.write_checkpoint(id, "log", b"data")
        await store.lease(id, "owner", 60)
    keys = command(url, "KEYS", place(url) + ":{*")
    assert len(keys) == 4
    assert len(set(map(key_slot, keys))) == 1


async def test_a_cluster_node_serves_a_prefix_with_a_hash_tag():
    with Redis("--cluster-enabled", "yes", "--cluster-port", free_port()) as node:
        url = node.address()
        command(url, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: b"cluster_state:ok" in command(url, "CLUSTER", "INFO"))
        with pytest.raises(StoreError, match="hash tag"):
            await store_for(url).open()
        async with store_for(url + "?prefix={app}") as store:
            assert await store.append([adding("a", labels="x"), adding("b")]) == [True, True]
            assert [one.session_id for one in await store.sessions(5, labels="x")] == ["a"]


@pytest.mark.parametrize(
    ("damage", "seq"),
    [
        ("XTRIM log MAXLEN 3", 1),
        ("XDEL log 3-0", 3),
        ("XDEL log 5-0", 5),
        ("DEL log", 1),
        ("DEL head", 1),
    ],
)
async def test_a_shortened_log_raises_and_is_not_written_over(url, damage, seq):
    verb, key, *rest = damage.split()
    async with StateBus(url) as warm, StateBus(url) as cold:
        for n in range(5):
            await warm.session("s").set_variable("n", n)
        command(url, verb, f"{place(url)}:{{s}}:{key}", *rest)
        left = command(url, "XLEN", place(url) + ":{s}:log")
        for bus in (warm, cold):
            with pytest.raises(CorruptLogError) as caught:
                await bus.session("s").snapshot()
            assert (caught.value.session_id, caught.value.seq) == ("s", seq)
            with pytest.raises(CorruptLogError):
                await bus.session("s").set_variable("n", 9)
        assert command(url, "XLEN", place(url) + ":{s}:log") == left
        await warm.session("s").delete()
        assert leftovers(url) == []
        await warm.session("other").set_variable("n", 1)


async def test_a_key_of_the_wrong_type_fails_no_other_session(url):
    async with store_for(url) as store:
        command(url, "SET", place(url) + ":{bad}:log", "text")
        assert await store.append([adding("bad"), adding("good")]) == [False, True]
        reads = store.read("bad", 0, 5), store.read("good", 0, 5)
        bad, good = await asyncio.gather(*reads, return_exceptions=True)
    assert isinstance(bad, StoreError)
    assert good.seq == 1


async def test_a_server_that_lost_acknowledged_writes_is_found_out():
    with Redis("--appendonly", "no") as server:
        async with StateBus(server.url()) as bus:
            session = bus.session("s")
            await session.set_variable("n", 1)
            command(server.address(), "SAVE")
            await session.set_variable("n", 2)
            server.restart(crash=True)
            with pytest.raises(CorruptLogError):
                await session.set_variable("n", 3)


async def test_a_full_server_refuses_whole_batches_and_still_reads_and_deletes():
    with Redis() as server:
        url = server.url()
        async with store_for(url) as store:
            await store.append([adding("s")])
        command(url, "CONFIG", "SET", "maxmemory", 1)
        async with store_for(url) as store:
            with pytest.raises(StoreError, match="Raise maxmemory"):
                await store.append([adding("s", 1), adding("new")])
            assert await store.heads(["s", "new"]) == {"s": ("log", 1)}
            assert await store.delete("s")


@pytest.mark.parametrize("option", ["protocol=3", "decode_responses=True"])
async def test_options_that_change_how_replies_are_read_make_no_difference(url, option):
    async with StateBus(f"{url}&{option}") as bus, StateBus(f"{url}&{option}") as other:
        await bus.session("alice").set_variable("city", "Tromsø")
        assert (await other.session("alice").snapshot()).variables == {"city": "Tromsø"}
