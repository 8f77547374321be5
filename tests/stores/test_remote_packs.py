"""Packing and rewriting on both server stores: killed, raced and damaged."""

import itertools
import random
import signal
import sys

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import CommitUnknownError, CorruptLogError, SetupError
from statebus.stores import Rewrite, store_for
from statebus.stores.redis import _store
from statebus.testing.contract._support import records
from tests.servers import Proxy
from tests.stores.support import adding, children, command, leftovers, place, sql

pytestmark = pytest.mark.anyio

OLD = [b"record %d" % seq for seq in range(1, 1901)]
CHANGES = Rewrite([(seq, b"erased") for seq in (2, 600, 1850)], ["file"])
NEW = [dict(CHANGES.records).get(seq, record) for seq, record in enumerate(OLD, 1)] + [b"notice"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def url(server):
    return server.url()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Have Redis send a rewrite's packs ahead in parts, as it does for a large one."""
    monkeypatch.setattr(_store, "_PART_PACKS", 2)


async def pack_all(store):
    while await store.pack(0, 100):
        pass


def loose_records(url, id="s"):
    if url.startswith("redis"):
        return command(url, "XLEN", f"{place(url)}:{{{id}}}:log")
    ours = f"session = (SELECT key FROM {{s}}.statebus_sessions WHERE id = '{id}')"
    return sql(url, f"SELECT count(*) FROM {{s}}.statebus_records WHERE {ours}")[0][0]


async def start_over(store, log=OLD):
    """Store a log with a full pack, one with room, and two commits' worth of loose records."""
    await store.delete("s")
    await store.append([adding("s", 0, *log[:700])._replace(commit_id=1)])
    await pack_all(store)
    await store.append([adding("s", 700, *log[700:])._replace(commit_id=2)])
    await store.write_chunk("s", "file", 0, b"data")


async def erase(store):
    return await store.rewrite(adding("s", len(OLD), b"notice")._replace(commit_id=3), CHANGES)


DOOMED = """
import asyncio, itertools, os, signal, sys
from statebus.stores import _pool, store_for
from statebus.stores.redis import _store
from tests.stores.test_remote_packs import erase, pack_all

async def main(fatal):
    async def die_during_request(pool, answer):
        if next(requests) == fatal // 2:
            await asyncio.wait([answer], timeout=None if fatal % 2 else 0.0005)
            os.kill(os.getpid(), signal.SIGKILL)
        return await outcome(pool, answer)

    async with store_for(sys.argv[1]) as store:
        requests, outcome = itertools.count(), _pool.Pool.outcome
        _pool.Pool.outcome = die_during_request
        await globals()[sys.argv[2]](store)

_store._PART_PACKS = 2
for line in sys.stdin:
    if not os.fork():
        asyncio.run(main(int(line)))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize("work", ["pack_all", "erase"])
async def test_a_worker_killed_during_any_request_leaves_the_old_log_or_the_new(url, work):
    async with store_for(url) as store:
        with children() as start:
            child = start(DOOMED, url, work)
            for step in itertools.count():
                await start_over(store)
                print(step, file=child.stdin, flush=True)
                status = int(child.stdout.readline())
                has_file = await store.read_chunk("s", "file", 0)
                # One read, since the dead worker's commit may land between two.
                log = [record for _, record in (await store.read("s", 0, 10_000)).records]
                assert log in (OLD, NEW if work == "erase" else OLD)
                assert has_file if log == OLD else not await store.read_chunk("s", "file", 0)
                if work == "erase":
                    assert await erase(store)
                with anyio.fail_after(30):  # The server may still be at the dead one's request.
                    while loose_records(url):
                        await pack_all(store)
                assert await records(store, "s") == (NEW if work == "erase" else OLD)
                if url.startswith("redis"):  # Nothing is left of the parts that were sent ahead.
                    fields = command(url, "HKEYS", place(url) + ":{s}:head")
                    assert sum(one.startswith(b"pack:") for one in fields) == 4
                if status != -signal.SIGKILL:
                    break
        assert status == 0 and step >= 8
        await store.delete("s")
    assert leftovers(url) == []


async def append(store):
    assert await store.append([adding("s", len(OLD), b"more")]) == [True]


async def repeat(store):
    assert await store.append([adding("s", 700, *OLD[700:])._replace(commit_id=2)]) == [True]


async def restore(store):
    await start_over(store, OLD[::-1])


@pytest.mark.parametrize(
    ("work", "rival", "logs"),
    [
        (pack_all, pack_all, [OLD]),
        (pack_all, erase, [NEW]),
        (pack_all, append, [[*OLD, b"more"]]),
        (pack_all, repeat, [OLD]),
        (pack_all, restore, [OLD[::-1]]),
        (erase, pack_all, [NEW]),
        (erase, erase, [NEW]),
        (repeat, pack_all, [OLD]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_rival_may_come_between_any_two_requests(url, work, rival, logs):
    async with store_for(url) as store, store_for(url) as other:
        for pool in store._pools:

            async def then_the_rival(answer, outcome=pool.outcome):
                result = await outcome(answer)
                if next(requests) == step:
                    assert await rival(other) is not False
                return result

            pool.outcome = then_the_rival
        for step in itertools.count():
            await start_over(other)
            requests = itertools.count()
            assert await work(store) is not False
            if next(requests) <= step:
                break
            assert await records(other, "s") in logs
            await pack_all(other)
            assert await records(other, "s") in logs
            assert loose_records(url) == 0


async def test_a_rewrite_that_loses_to_a_writer_changes_nothing(url):
    async with store_for(url) as store, store_for(url) as other:
        await start_over(store)
        commit = store._rewrite

        async def too_late(*args):
            await append(other)
            return await commit(*args)

        store._rewrite = too_late
        assert await erase(store) is False
        assert await records(store, "s") == [*OLD, b"more"]
        assert await store.read_chunk("s", "file", 0) == b"data"


async def test_a_rewrite_whose_answer_is_lost_is_safe_to_repeat_even_once_packed(server, url):
    with Proxy(server) as proxy:
        async with store_for(proxy.route(url)) as store:
            for is_lost in False, True:  # The first time, the server learns its scripts.
                await start_over(store)
                if is_lost:
                    proxy.lose_reply(b"notice")
                    with pytest.raises(CommitUnknownError):
                        await erase(store)
                assert await erase(store)
            await pack_all(store)
            assert await erase(store)
            assert await records(store, "s") == NEW


async def test_a_loser_reserves_a_packed_session_and_a_repeat_does_not(url):
    async with store_for(url) as store:
        await store.append([first := adding("s", 0, b"1", b"2")])
        await pack_all(store)
        first.reserve = 60
        assert await store.append([first]) == [True]
        assert await store.append([adding("s", 2)._replace(writer=2)]) == [True]
        assert await store.append([first._replace(commit_id=0)]) == [False]
        assert await store.append([adding("s", 3)._replace(writer=2)]) == [None]


async def test_packed_and_loose_logs_give_equal_events_cursors_and_past_states(url):
    async def everything():
        async with StateBus(url) as bus:
            session = bus.session("s")
            now = await session.snapshot()
            past = [await session.snapshot(seq) for seq in (1, 499, 500, 501, now.seq - 1)]
            async with session.follow(after=past[1].cursor) as feed:
                heard = [await anext(feed) for _ in range(5)]
            states = [(state, state.cursor) for state in (now, *past)]
            return states, heard, await session.history(), await bus.sessions()

    async with StateBus(url) as bus:
        session = bus.session("s")
        for round in range(3):
            for n in range(30):
                async with session.transaction() as state:
                    state.add_message(Message.user(f"Message {round}.{n}"))
                    for m in range(20):
                        state.set_variable("n", [round, n, m])
            before = await everything()
            await pack_all(bus.store)
            assert loose_records(url) == 0
            assert await everything() == before


@pytest.mark.parametrize("damage", ["changed", "missing"])
async def test_a_damaged_pack_is_named_and_harms_no_other(url, damage):
    async with StateBus(url) as bus:
        async with bus.session("s").transaction() as state:
            for n in range(700):
                state.add_message(Message.user(f"Message {n}"))
        await pack_all(bus.store)
        if url.startswith("redis"):
            head, run = f"{place(url)}:{{s}}:head", (await bus.store._layout("s")).runs[1]
            words = ("HSET", b"garbled") if damage == "changed" else ("HDEL",)
            command(url, words[0], head, f"pack:{run.name}", *words[1:])
        elif damage == "changed":
            sql(url, "UPDATE {s}.statebus_packs SET data = data || 'x' WHERE first = 501")
        else:
            sql(url, "DELETE FROM {s}.statebus_packs WHERE first = 501")
        await bus.session("s").set_variable("n", 1)
        await pack_all(bus.store)
    async with StateBus(url) as bus:
        with pytest.raises(CorruptLogError) as caught:
            await bus.session("s").history()
        assert (caught.value.session_id, caught.value.seq) == ("s", 501)
        assert len((await bus.store.read("s", 0, 500)).records) == 500
        assert [event.value for event in await bus.session("s").history(after=700)] == [1]
        await bus.session("s").delete()
    assert leftovers(url) == []


async def test_a_log_that_has_lost_a_record_keeps_no_other_from_being_packed(url):
    async with store_for(url) as store:
        await store.append([adding("s", 0, b"1", b"2", b"3"), adding("t")])
        if url.startswith("redis"):
            command(url, "XDEL", place(url) + ":{s}:log", "2-0")
        else:
            sql(url, "DELETE FROM {s}.statebus_records WHERE seq = 2")
        await pack_all(store)
        assert (await store.read("s", 0, 9)).records[0] == (1, b"1")
        assert (await store.read("s", 2, 9)).records == [(3, b"3")]
        assert loose_records(url, "t") == 0
        assert await store._due(0, 0) == ([], None)


async def test_sessions_that_are_due_are_found_among_many_that_are_not(url):
    async with store_for(url) as store:
        await store.append([adding(f"young{n}") for n in range(1200)])
        await store.append([adding("s", 0, *[b"record"] * 2000)])
        assert [await store.pack(3600, 5) for _ in range(2)] == [1, 0]
        assert loose_records(url) == 0


async def test_create_false_packs_nothing(url):
    async with store_for(url), store_for(url, create=False) as store:
        await store.append([adding("s")])
        assert not store.can_pack
        with pytest.raises(SetupError, match="create=False"):
            await store.pack(0, 5)
    assert loose_records(url) == 1


async def test_a_pack_that_a_rewrite_makes_too_large_is_split(url):
    log = [bytes([n]) * 2**20 for n in range(4)]
    async with store_for(url) as store:
        await store.append([adding("s", 0, *log)])
        assert await store.pack(0, 1) == 1
        log[0] += b"longer"
        assert await store.rewrite(adding("s", 4, b"notice"), Rewrite([(1, log[0])]))
        assert await records(store, "s") == [*log, b"notice"]
        assert [run[:2] for run in (await store._layout("s")).runs] == [(1, 3), (4, 4)]


async def test_a_last_pack_that_this_python_cannot_read_is_followed_by_a_new_one(url, monkeypatch):
    large = random.Random(1).randbytes(40_000)
    async with store_for(url) as store:
        await store.append([adding("s", 0, large, large)])
        await pack_all(store)
        await store.append([adding("s", 2, b"3")])
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "lzma", None)
            assert await store.pack(0, 9) == 1
        assert loose_records(url) == 0
        assert await records(store, "s") == [large, large, b"3"]


async def test_a_record_with_a_damaged_commit_id_stays_loose(url):
    async with store_for(url) as store:
        for seq, commit_id in enumerate([1, 2**63 - 1, 3]):
            await store.append([adding("s", seq, b"%d" % seq)._replace(commit_id=commit_id)])
        await pack_all(store)
        assert loose_records(url) == 2
        assert await records(store, "s") == [b"0", b"1", b"2"]
