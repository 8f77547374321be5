import asyncio
import random

import anyio
import psycopg
import pytest

from statebus import StateBus
from statebus.errors import CorruptLogError, SetupError, StoreError, StoreUnavailableError
from statebus.plugins import Catalog
from statebus.stores import store_for
from tests.servers import PASSWORD, PgBouncer
from tests.stores.support import adding, as_user, leftovers, place, sql

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url(postgres_server):
    return postgres_server.url()


@pytest.mark.parametrize(("mode", "notified"), [("transaction", False), ("session", True)])
async def test_a_listener_polls_only_where_listen_does_not_deliver(postgres_server, mode, notified):
    with PgBouncer(postgres_server, mode) as bouncer:
        async with store_for(bouncer.url() + "&poll_interval=0.01") as store:
            heard, seq = [], 0
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.listen, heard.append)
                # More polls than fit in the trial of LISTEN show that polling has taken over.
                while "s" not in heard and len(heard) < 220:
                    await store.append([adding("s", seq)])
                    seq += 1
                    await anyio.sleep(0.05)
                tasks.cancel_scope.cancel()
    assert ("s" in heard) == notified


async def test_a_follower_behind_pgbouncer_sees_another_workers_events(pgbouncer_server):
    url = pgbouncer_server.url()
    async with StateBus(url) as bus, StateBus(url) as other:
        await other.session("s").set_variable("n", 0)
        async with bus.session("s").follow(after=1) as feed:
            for n in range(1, 10):
                await other.session("s").set_variable("n", n)
                with anyio.fail_after(20):
                    assert (await anext(feed)).value == n


async def test_nothing_is_locked_between_calls(url):
    async with store_for(f"{url}&application_name={place(url)}") as store:
        for seq in range(10):
            await store.append([adding("s", seq)])
            await store.lease("s", "owner", 60)
        ours = "FROM pg_stat_activity WHERE application_name = '{s}'"
        assert sql(url, f"SELECT DISTINCT state {ours}") == [("idle",)]
        assert sql(url, f"SELECT * FROM pg_locks WHERE pid IN (SELECT pid {ours})") == []


@pytest.mark.parametrize("isolation", ["read%5C%20committed", "serializable"])
async def test_crossing_batches_deletions_and_expiry_never_deadlock(url, isolation):
    ids = [f"s{n}" for n in range(20)]

    async def work(seed):
        chance = random.Random(seed)
        async with store_for(f"{url}&options=-cdefault_transaction_isolation={isolation}") as store:
            for _ in range(15):
                heads = await store.heads(ids)
                order = chance.sample(ids, len(ids))
                batch = [
                    adding(id, heads[id].seq if id in heads else 0, labels="a") for id in order
                ]
                await store.append(batch)
                await store.write_checkpoint(order[0], "log", b"data")
                await store.lease(order[1], str(seed), 0.001)
                await store.delete(order[2])
                await store.expire(0, 3)

    await asyncio.gather(*map(work, range(4)))
    await anyio.sleep(0.01)
    async with store_for(url) as store:
        await store.expire(0, 100)
    assert leftovers(url) == []


async def test_commits_are_synchronous_even_where_the_default_is_not(url):
    async with store_for(url + "&options=-csynchronous_commit=off") as store:
        sql(
            url,
            """CREATE TABLE {s}.seen (setting text);
            CREATE FUNCTION {s}.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO {s}.seen VALUES (current_setting('synchronous_commit')); RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON {s}.statebus_records
                INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {s}.note()""",
        )
        await store.append([adding("s")])
    assert sql(url, "TABLE {s}.seen") == [("on",)]


async def test_a_user_needs_only_a_schema_of_their_own(url):
    sql(url, f"CREATE ROLE {{s}} LOGIN PASSWORD '{PASSWORD}'")
    theirs = as_user(url)
    with pytest.raises(StoreError, match=r"permission denied.*privileges"):
        await store_for(theirs).open()
    sql(url, "CREATE SCHEMA {s} AUTHORIZATION {s}")
    async with store_for(theirs) as store:
        assert await store.append([adding("s")]) == [True]


async def test_a_missing_database_is_named(url):
    with pytest.raises(StoreError, match='"nowhere" does not exist'):
        await store_for(url.replace("/postgres?", "/nowhere?")).open()


async def test_a_damaged_record_is_named(url):
    async with StateBus(url) as bus:
        for n in range(3):
            await bus.session("s").set_variable("n", n)
    sql(url, "UPDATE {s}.statebus_records SET record = NULL WHERE seq = 2")
    async with StateBus(url) as bus:
        with pytest.raises(CorruptLogError) as caught:
            await bus.session("s").snapshot()
    assert (caught.value.session_id, caught.value.seq) == ("s", 2)


async def test_a_statement_timeout_is_a_failure_that_stored_nothing(url, postgres_server):
    async with store_for(url) as store:
        await store.append([adding("s")])
    async with store_for(url + "&options=-cstatement_timeout=100") as store:
        with psycopg.connect(postgres_server.address()) as other:
            other.execute(f"SELECT FROM {place(url)}.statebus_sessions FOR UPDATE")
            with pytest.raises(StoreError, match=r"refused.*statement timeout"):
                await store.append([adding("a"), adding("s", 1)])
        assert await store.heads(["a", "s"]) == {"s": ("log", 1)}


async def test_a_page_shows_where_a_record_is_missing(url):
    async with store_for(url) as store:
        await store.append([adding("s", 0, b"1", b"2", b"3")])
        sql(url, "DELETE FROM {s}.statebus_records WHERE seq = 2")
        assert (await store.read("s", 0, 9)).records == [(1, b"1"), (3, b"3")]
        assert (await store.read("s", 1, 9)).records == [(3, b"3")]


async def test_only_the_large_records_of_a_page_are_fetched(url, postgres_server):
    async with store_for(url) as store:
        await store.append([adding("s", 0, *[random.randbytes(2**20)] * 12)])

    def mebibytes_fetched(first):
        with psycopg.connect(postgres_server.address()) as db:
            db.execute(f"SELECT {place(url)}.statebus_pages('[[\"s\", {first}, 99]]', {2**21})")
            [(chunks,)] = db.execute(
                "SELECT pg_stat_get_xact_tuples_fetched(indexrelid) FROM pg_index, pg_class AS c "
                "WHERE indrelid = reltoastrelid AND c.oid = %s::regclass",
                [f"{place(url)}.statebus_records"],
            )
        return round(chunks * 2000 / 2**20)

    assert [mebibytes_fetched(first) for first in (1, 5, 13)] == [2, 2, 0]


@pytest.mark.parametrize("when", ["IMMEDIATE", "DEFERRED"])
async def test_a_plugins_transaction_that_is_rolled_back_raises(url, when):
    async with store_for(url).sql_database() as database:
        schema = database.schema
        setup = f"""
            CREATE SCHEMA {schema};
            CREATE TABLE {schema}.notes (n int);
            CREATE FUNCTION {schema}.fail() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN RAISE serialization_failure; END';
            CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON {schema}.notes DEFERRABLE
                INITIALLY {when} FOR EACH ROW EXECUTE FUNCTION {schema}.fail()
        """
        await database.write([(setup, ())])
        with pytest.raises(StoreUnavailableError):
            await database.write([(f"INSERT INTO {schema}.notes VALUES (%s)", [1])])
        assert await database.read(f"SELECT n FROM {schema}.notes") == []


async def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server, url):
    with psycopg.connect(postgres_server.address(), autocommit=True) as connection:
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    latin = url.replace("/postgres?", "/latin?")
    with pytest.raises(StoreError, match="LATIN1"):
        await store_for(latin).open()
    with pytest.raises(SetupError, match="LATIN1"):
        await StateBus(url, plugins=[Catalog(latin)]).__aenter__()
