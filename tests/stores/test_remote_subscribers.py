"""Subscribers' places on PostgreSQL and Redis: races, and stores with many sessions."""

import asyncio

import pytest

from statebus.stores import Progress, store_for
from tests.engine.support import LONG
from tests.servers import Postgres, Redis
from tests.stores.support import adding, command, leftovers, place, sql, until
from tests.stores.test_postgres_waits import WAITERS, uncommitted

pytestmark = pytest.mark.anyio

MANY = 100_000 if LONG else 3000
NEW = Progress("s", "log", 0, 2)
ADVANCE = """SELECT {s}.statebus_advance(
    'n', '[{"id": "s", "log_id": "log", "removal": 0, "seq": %d, "new_seq": 2}]', false)"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def url(request):
    return request.getfixturevalue(f"{request.param}_server").url()


@pytest.fixture(params=["read%5C%20committed", "repeatable%5C%20read"])
def postgres(postgres_server, request):
    return f"{postgres_server.url()}&options=-cdefault_transaction_isolation={request.param}"


async def fill(store, count):
    for first in range(0, count, 1000):
        await store.append([adding(f"s{n}") for n in range(first, min(first + 1000, count))])


async def backlog(store, name="n", after=None):
    rows = []
    while True:
        some, after = await store.backlog(name, after, 1000)
        rows += some
        if after is None:
            return rows


async def behind(url, statement, call):
    """Make a call wait for another transaction, and return its result once that has committed."""
    with uncommitted(url, statement) as other:
        task = asyncio.create_task(call)
        await until(lambda: sql(url, WAITERS))
        other.commit()
    return await task


@pytest.mark.parametrize("seq", [0, 1])
async def test_a_deletion_waits_for_a_place_that_is_moving_and_a_place_for_it(postgres, seq):
    async with store_for(postgres) as store:
        await store.add_subscriber("n", False)
        old = NEW._replace(seq=seq)
        for moving_first in (True, False):
            await store.append([adding("s", 0, b"1", b"2")])
            await store.advance("n", [(NEW, old)] * seq)
            if moving_first:
                assert await behind(postgres, ADVANCE % seq, store.delete("s"))
            else:
                moving = store.advance("n", [(old, NEW._replace(seq=2))])
                assert await behind(postgres, "SELECT {s}.statebus_delete('s', 'c')", moving) == [
                    False
                ]
        assert [row.seq for row in await store.removals("n", 0, 9)] == [2, seq]
    assert leftovers(postgres) == ["statebus_subscribers", "statebus_removals"]


async def test_a_deletion_sees_a_name_that_was_being_added_and_a_name_the_deletion(postgres):
    async with store_for(postgres) as store:
        await store.append([adding("s"), adding("t")])
        await behind(postgres, "SELECT {s}.statebus_add_subscriber('n', true)", store.delete("s"))
        adding_name = store.add_subscriber("late", True)
        await behind(postgres, "SELECT {s}.statebus_delete('t', 'c')", adding_name)
        assert [row[:3] for row in await store.removals("n", 0, 9)] == [
            (id, "log", 1) for id in "st"
        ]
        assert await store.removals("late", 0, 9) == []
    assert "statebus_places" not in leftovers(postgres)


@pytest.mark.parametrize("racing", ["delete", "advance"])
@pytest.mark.parametrize("removing_first", [True, False])
async def test_a_name_that_is_removed_in_a_race_leaves_nothing(postgres, racing, removing_first):
    async with store_for(postgres) as store:
        await store.add_subscriber("n", False)
        await store.append([adding("s", 0, b"1", b"2")])
        if removing_first:
            call = store.delete("s") if racing == "delete" else store.advance("n", [(NEW, NEW)])
            await behind(postgres, "SELECT {s}.statebus_remove_subscriber('n')", call)
        else:
            statement = (
                "SELECT {s}.statebus_delete('s', 'c')" if racing == "delete" else ADVANCE % 0
            )
            assert await behind(postgres, statement, store.remove_subscriber("n"))
    assert set(leftovers(postgres)) <= {"statebus_sessions", "statebus_records", "statebus_loose"}


async def test_appends_and_places_do_not_wait_for_each_other(postgres):
    async with store_for(postgres + "&timeout=2") as store:
        await store.add_subscriber("n", False)
        await store.append([adding("s", 0, b"1", b"2")])
        with uncommitted(postgres, ADVANCE % 0):
            assert await store.append([adding("s", 2)]) == [True]
        with uncommitted(postgres, "UPDATE {s}.statebus_sessions SET seq = 4, tick = 9"):
            for seq in range(2):
                change = NEW._replace(seq=seq), NEW._replace(seq=seq + 1)
                assert await store.advance("n", [change]) == [True]


async def test_places_move_while_a_standby_is_away():
    with Postgres() as server:
        async with store_for(url := server.url()) as store:
            await store.add_subscriber("n", False)
            await store.append([adding("s", 0, b"1", b"2")])
            sql(url, "ALTER SYSTEM SET synchronous_standby_names = 'absent'")
            server.restart()
            assert await store.attend("n", "worker", 60)
            assert await store.advance("n", [(NEW, NEW._replace(seq=1))], revise=True) == [True]


async def test_an_error_comes_back_whatever_it_holds(url):
    async with store_for(url) as store:
        await store.add_subscriber("n", False)
        await store.append([adding("s", 0, b"1", b"2")])
        old = NEW
        for error in ("", "nul \0, half \ud83d, %s {s} \\ '\n", None):
            assert await store.advance("n", [(old, old := old._replace(parked=error))]) == [True]
            assert await store.progress("n", ["s", "s"]) == [old]


@pytest.mark.timeout(600)
async def test_many_sessions_are_skipped_scanned_and_advanced(url):
    async with store_for(url) as store:
        await fill(store, MANY)
        await store.add_subscriber("now", True)
        await store.add_subscriber("n", False)
        await store.append([adding("s7", 1)])
        assert await backlog(store, "now") == [Progress("s7", "log", 1, 2)]
        rows = await backlog(store)
        assert len(rows) == len(set(rows)) == MANY
        changes = [(row, row._replace(seq=row.head)) for row in rows[-800:]]
        assert await store.advance("n", changes) == [True] * 800
        done = await store.progress("n", [row.session_id for row in rows[-800:]])
        assert set(done) == {new for _, new in changes}
        assert [await store.remove_subscriber(name) for name in ("n", "now")] == [True, True]
        assert len(await store.expire(0, MANY + 1)) == MANY
    assert leftovers(url) == []


async def test_sessions_that_are_spared_hide_no_later_one_from_expiry(url):
    async with store_for(url) as store:
        await store.add_subscriber("n", False)
        await fill(store, 1200)
        await store.append([adding("s", 0, b"1", b"2")])
        await store.advance("n", [(NEW, NEW._replace(seq=2))])
        two_minutes_ago = (await store.describe("s")).updated_at - 120
        if url.startswith("redis"):
            script = """for _, id in ipairs(redis.call('ZRANGE', ARGV[1] .. ':recent', 0, -1)) do
                redis.call('HSET', ARGV[1] .. ':{' .. id .. '}:head', 'updated_at', ARGV[2]) end"""
            command(url, "EVAL", script, 0, place(url), two_minutes_ago)
        else:
            sql(url, f"UPDATE {{s}}.statebus_sessions SET updated_at = {two_minutes_ago}")
        assert await store.expire(119, 5) == ["s"]
        assert len(await store.expire(59, 5)) == 5


async def test_redis_goes_through_many_sessions_in_short_scripts_even_across_a_restart():
    with Redis() as server:
        async with store_for(url := server.url()) as store:
            await fill(store, 3000)
            command(url, "CONFIG", "RESETSTAT")
            await store.add_subscriber("now", True)
            assert command(url, "INFO", "commandstats")["cmdstat_evalsha"]["calls"] >= 6
            await store.add_subscriber("n", False)
            first, after = await store.backlog("n", None, 10**6)
            assert len(first) <= 500
            server.restart()
            assert len({*first, *await backlog(store, after=after)}) == 3000


@pytest.mark.parametrize("skip_past", [True, False])
async def test_a_name_whose_adding_was_cut_short_on_redis_is_not_there(redis_server, skip_past):
    async with store_for(url := redis_server.url()) as store:
        await fill(store, 3000)
        task = asyncio.create_task(store.add_subscriber("n", True))
        while not command(url, "EXISTS", place(url) + ":joining"):
            await asyncio.sleep(0)
        task.cancel()
        assert await store.subscribers() == {}
        await store.delete("s0")
        await store.append([adding("s1", 1)])
        await store.add_subscriber("n", skip_past)
        assert len(await backlog(store)) == (0 if skip_past else 2999)
        assert await store.progress("n", ["s0"]) == []
    assert "joining" not in leftovers(url)
