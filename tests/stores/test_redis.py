import asyncio
import re
import subprocess

import anyio
import pytest
from redis.crc import key_slot

from statebus import StateBus
from statebus.errors import CorruptLogError, StoreError
from statebus.stores import Rewrite, store_for
from statebus.stores.redis import RedisStore
from statebus.testing.contract._support import listening, records
from tests.conftest import ROOT
from tests.servers import HOST, PASSWORD, Proxy, Redis, free_port, program
from tests.stores.support import adding, as_user, command, leftovers, place, until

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
            await store.add_subscriber("n", False)
        command(url, "CONFIG", "SET", "maxmemory", 1)
        async with store_for(url) as store:
            with pytest.raises(StoreError, match="Raise maxmemory"):
                await store.append([adding("s", 1), adding("new")])
            assert await store.heads(["s", "new"]) == {"s": ("log", 1)}
            assert len(await store.sessions_by_status("idle", 9)) == 1
            assert await store.delete("s")
            assert [row.session_id for row in await store.removals("n", 0, 9)] == ["s"]


@pytest.mark.parametrize("option", ["protocol=3", "decode_responses=True"])
async def test_options_that_change_how_replies_are_read_make_no_difference(url, option):
    async with StateBus(f"{url}&{option}") as bus, StateBus(f"{url}&{option}") as other:
        await bus.session("alice").set_variable("city", "Tromsø")
        assert (await other.session("alice").snapshot()).variables == {"city": "Tromsø"}


async def test_a_health_check_leaves_a_listener_alone_and_checks_the_others():
    def pings():
        stats = command(url, "INFO", "commandstats")
        return stats.get("cmdstat_ping", {"calls": 0})["calls"]

    with Redis() as server:
        url, heard = server.url(), []
        options = "&health_check_interval=1&retry_on_timeout=true&timeout=2.5"
        async with store_for(url + options) as store, anyio.create_task_group() as tasks:
            tasks.start_soon(store.listen, heard.append)
            await until(lambda: heard)
            await store.append([adding("s")])
            before = pings()
            await until(lambda: pings() > before)  # The listener has been idle for 1.25 seconds.
            await store.append([adding("t")])
            await until(lambda: "t" in heard)
            assert pings() >= before + 2
            tasks.cancel_scope.cancel()


async def test_connecting_may_take_as_long_as_the_timeout(url):
    for options, seconds in ("&timeout=20", 20), ("&socket_connect_timeout=3", 3):
        assert store_for(url + options)._server._new_connection().socket_connect_timeout == seconds


async def test_the_rights_that_the_manual_names_are_enough(url):
    manual = (ROOT / "docs" / "reference" / "stores.md").read_text("utf-8")
    [rights] = re.findall(r"ACL SETUSER app on >PASSWORD (.*)", manual)
    words = rights.replace("statebus:", f"{place(url)}:").split()
    command(url, "ACL", "SETUSER", place(url), "on", f">{PASSWORD}", *words)
    large = adding("b", 0, *[b"record"] * 3000)
    async with store_for(as_user(url).replace("/0?", "/1?")) as store, listening(store) as heard:
        assert await store.append([adding("a", labels="x"), large]) == [True, True]
        assert await store.append([adding("a", 1, labels="y")]) == [True]
        await until(lambda: "a" in heard)
        await store.write_checkpoint("a", "log", b"data")
        assert await store.read_checkpoint("a") == b"data"
        assert await store.lease("a", "owner", 60)
        await store.release("a", "owner")
        assert (await store.read("a", 1, 9)).seq == 2
        assert [one.session_id for one in await store.sessions(9, labels=["y", "y"])] == ["a"]
        await store.record_status([("a", ("log", 2), "idle")])
        assert [one.status for one in await store.sessions_by_status("idle", 9)] == ["idle", None]
        await store.write_chunk("a", "file", 0, b"data")
        assert await store.link_files("other", ["file"]) == {"file"}
        assert len(await store.loose_links(0, 9)) == 2
        await store.settle_links("other", [], ["file"], 0)
        assert await store.read_chunk("a", "file", 0) == b"data"
        assert await store.pack(0, 9)
        assert await store.rewrite(adding("a", 2), Rewrite([(1, b"new")], ["file"]))
        await store.add_subscriber("n", True)
        assert await store.attend("n", "worker", 60)
        assert await store.delete("a")
        assert await store.expire(0, 9) == ["b"]
        first, second = await store.progress("n", ["a", "b"])
        assert await store.advance("n", [(first, None)], revise=True) == [True]
        assert await store.removals("n", 0, 9) == [second]
        assert await store.backlog("n", None, 9) == ([], None)
        assert list(await store.subscribers()) == ["n"]
        assert await store.remove_subscriber("n")
    assert not [one for one in command(url, "ACL", "LOG") if place(url).encode() in one]


@pytest.mark.parametrize("written_by_release_1", [False, True])
async def test_a_reader_that_is_up_to_date_has_no_record_copied(written_by_release_1):
    with Redis() as server:
        url, append = server.url(), adding("s", 0, bytes(2**20))
        async with store_for(url) as store:
            await store.append([append])
            if written_by_release_1:
                command(url, "HDEL", place(url) + ":{s}:head", "last")
                await store.read("s", 1, 9)
            command(url, "CONFIG", "RESETSTAT")
            assert (await store.read("s", 1, 9)).commit_before == append.commit_id
        called = command(url, "INFO", "commandstats")
        assert "cmdstat_hmget" in called and "cmdstat_xrange" not in called


@pytest.fixture(params=["many", "large"])
def fork(request):
    """An append that creates a session, and is too big for one script."""
    if request.param == "many":
        return adding("s", 0, *(b"record %d" % n for n in range(4500)), labels="a")
    return adding("s", 0, *(b"record %d".ljust(3 * 2**20) % n for n in range(5)), labels="a")


def staged(url):
    return command(url, "KEYS", place(url) + ":*:staged:*")


async def test_a_large_first_commit_is_sent_in_parts_and_stored_once(redis_server, url, fork):
    with Proxy(redis_server) as proxy:
        async with store_for(proxy.route(url)) as store:
            proxy.lose_reply(fork.records[2][:8])
            assert await store.append([fork, adding("t")]) == [True, True]
            assert await store.append([fork]) == [True]
            assert await store.append([fork._replace(commit_id=0)]) == [False]
            assert proxy.lost_replies == 1
            assert await records(store, "s") == list(fork.records)
            assert [one.session_id for one in await store.sessions(9, labels="a")] == ["s"]
    assert command(url, "TTL", place(url) + ":{s}:log") == -1
    assert not staged(url)


async def test_parts_are_unseen_and_expire_and_a_commit_that_lost_one_is_repeated(url, fork):
    async with store_for(url) as store, store_for(url) as other:
        writing = asyncio.create_task(store.append([fork]))
        while not (keys := staged(url)):
            await asyncio.sleep(0)
        assert command(url, "TTL", *keys) > 0
        assert not command(url, "EXISTS", place(url) + ":{s}:head", place(url) + ":{s}:log")
        command(url, "DEL", *keys)
        assert await writing == [None]
        assert await other.read("s", 0, 1) is None
        assert await store.append([fork]) == [True]
        assert await records(other, "s") == list(fork.records)
    assert not staged(url)


async def test_a_first_commit_that_fills_the_server_gives_the_memory_back():
    with Redis("--maxmemory", "20mb") as server:
        async with store_for(url := server.url()) as store:
            with pytest.raises(StoreError, match="Raise maxmemory"):
                await store.append([adding("s", 0, *[bytes(2**20)] * 40)])
        assert leftovers(url) == []


class MisnamedRedis(Redis):
    """Also serves TLS, with a certificate for another host."""

    def prepare(self):
        self.tls_port = free_port()
        making = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=other.invalid"
        openssl = [program("openssl", "openssl"), *making.split()]
        subprocess.run(openssl, cwd=self.folder, check=True, capture_output=True)
        (self.folder / "key").chmod(0o644)
        files = "--tls-cert-file cert --tls-key-file key --tls-auth-clients no"
        return [*super().prepare(), "--tls-port", str(self.tls_port), *files.split()]


async def test_a_certificate_must_name_the_host_unless_the_url_says_otherwise():
    with MisnamedRedis() as server:
        url = f"rediss://:{PASSWORD}@{HOST}:{server.tls_port}?ssl_ca_certs={server.folder}/cert"
        with pytest.raises(StoreError, match="mismatch"):
            await store_for(url).open()
        for n, option in enumerate(["ssl_check_hostname=false", "ssl_cert_reqs=none"]):
            async with StateBus(f"{url}&{option}") as bus:
                await bus.session("s").set_variable("n", n)
                assert (await bus.session("s").snapshot()).seq == n + 1


async def test_a_release_goes_through_a_subclasss_own_lease(redis_server):
    class Tagged(RedisStore):
        async def lease(self, session_id, owner, seconds):
            return await super().lease(session_id, f"host/{owner}", seconds)

    async with Tagged(redis_server.url()) as store:
        assert await store.lease("s", "owner", 60)
        await store.release("s", "owner")
        assert not await store.leased(["s"])
