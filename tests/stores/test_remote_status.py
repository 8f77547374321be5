"""The index of statuses on PostgreSQL and Redis."""

import random

import psycopg
import pytest

from statebus.stores import store_for
from tests.servers import Redis
from tests.stores.support import adding, command, place, sql

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def having(status, session_id, expected=0, labels=()):
    append = adding(session_id, expected, labels=labels)
    append.status = status
    return append


async def fill(store):
    """Store 2,000 sessions with one label. The oldest waits, and the others are idle."""
    statuses = ["waiting", *["idle"] * 1999]
    await store.append([having(one, f"s{n:04}", labels="a") for n, one in enumerate(statuses)])


@pytest.mark.parametrize("analyzed", [False, True])
async def test_postgres_finds_a_rare_status_without_reading_the_rest(postgres_server, analyzed):
    async with store_for(url := postgres_server.url()) as store:
        await fill(store)
    if analyzed:
        sql(url, "ANALYZE {s}.statebus_sessions, {s}.statebus_labels")
    with psycopg.connect(postgres_server.address()) as db:
        for labels in [[], ["a"]] * 6:  # The server changes plans after five calls.
            listing = f"SELECT id FROM {place(url)}.statebus_list(9999, 5, %s::text[], 'waiting')"
            assert db.execute(listing, [labels]).fetchall() == [("s0000",)]
        [(fetched,)] = db.execute(
            "SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_xact_user_tables WHERE relid = "
            f"'{place(url)}.statebus_sessions'::regclass"
        )
    assert 12 <= fetched < 100


async def test_redis_indexes_old_sessions_once_and_then_reads_only_those_that_match():
    with Redis() as server:
        command(url := server.url(), "SET", place(url) + ":format", 1)
        async with store_for(url, create=False) as old:
            await fill(old)
        async with store_for(url) as store:
            await store.append([having("idle", "new")])
            *rest, first = await store.sessions_by_status("waiting", 9999)
            assert len(rest) == 1999
            await store.record_status([(one.session_id, one[1:3], "idle") for one in rest])
            command(url, "CONFIG", "RESETSTAT")
            for labels in ([], ["a"]):
                assert await store.sessions_by_status("waiting", 5, None, labels) == [first]
        assert command(url, "INFO", "commandstats")["cmdstat_hmget"]["calls"] < 10


async def test_redis_lists_truly_however_a_writer_of_format_1_takes_turns(redis_server):
    chance, expected = random.Random(1), {}
    command(url := redis_server.url(), "SET", place(url) + ":format", 1)
    async with store_for(url, create=False) as old, store_for(url) as new:
        for _ in range(600):
            id, status, roll = f"s{chance.randrange(12)}", chance.choice("xy"), chance.random()
            head = (await new.heads([id])).get(id)
            if roll < 0.6:
                store = chance.choice([old, new, new])
                await store.append([having(status, id, head.seq if head else 0)])
                expected.pop(id, None)
                expected[id] = status if store is new else None
            elif roll < 0.7:  # As release 1.0 deletes.
                command(url, "DEL", *(f"{place(url)}:{{{id}}}:{key}" for key in ("head", "log")))
                command(url, "ZREM", place(url) + ":recent", id)
                expected.pop(id, None)
            elif roll < 0.8 and head:
                await new.record_status([(id, head, status)])
                expected[id] = expected[id] or status
            else:
                found = await new.sessions_by_status(status, limit := chance.choice([1, 3, 99]))
                wanted = [item for item in reversed(expected.items()) if item[1] in (status, None)]
                assert [(one.session_id, one.status) for one in found] == wanted[:limit]
