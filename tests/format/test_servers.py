"""The PostgreSQL and Redis stores that release 1.0 wrote, and their upgrade to format 2."""

import itertools
import signal

import psycopg
import pytest

from statebus import StateBus
from statebus.errors import SetupError, StoreError, StoreUnavailableError
from statebus.stores import Progress, Rewrite, store_for
from tests.format.frozen import dump, load
from tests.format.test_version_1 import check_store
from tests.servers import PASSWORD
from tests.stores.support import (
    adding,
    as_user,
    children,
    command,
    output,
    place,
    sql,
    start_together,
)

pytestmark = pytest.mark.anyio

only_postgres = pytest.mark.parametrize("server", ["postgres"], indirect=True)
only_redis = pytest.mark.parametrize("server", ["redis"], indirect=True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def url(server):
    """A copy of the frozen store."""
    load(url := server.url())
    return url


def version(url):
    if url.startswith("redis"):
        return int(command(url, "GET", f"{place(url)}:format"))
    [(found,)] = sql(url, "TABLE {s}.statebus_meta")
    return found


async def upgrade(url):
    async with store_for(url):
        assert version(url) == 2


async def test_a_frozen_store_opens_whole(url):
    assert version(url) == 1
    await upgrade(url)
    await check_store(url)


async def test_create_false_reads_format_1_and_changes_nothing(url):
    before = dump(url)
    async with StateBus(store_for(url, create=False)) as bus:
        assert [info.id for info in await bus.sessions(where={"user": "u1"})] == ["fixture"]
        assert (await bus.session("counter").snapshot()).variables == {"n": 1099}
        assert len(await bus.session("counter").history()) == 1101
        assert (await bus.session("missing").snapshot()).seq == 0
    assert dump(url) == before


async def test_what_create_false_writes_stays_in_format_1(url, release_1):
    async with StateBus(store_for(url, create=False)) as bus:
        async with bus.session("new").turn() as turn:
            await turn.set_variable("n", 1)
        await bus.session("counter").set_variable("n", -1)
        assert await bus.session("fixture").delete()
        assert not await bus.session("fixture").delete()
    code = """
import sys, statebus.blocking
with statebus.blocking.StateBus(sys.argv[1]) as bus:
    print(*(bus.session(id).snapshot().variables.get("n") for id in ("new", "counter", "fixture")))
"""
    assert release_1.run(code, url).split() == ["1", "-1", "None"]
    assert version(url) == 1


async def test_format_1_keeps_no_subscribers_and_no_status(url):
    async with store_for(url, create=False) as store:
        assert not store.keeps_subscribers and not store.keeps_status
        with pytest.raises(SetupError, match=r"add_subscriber.*statebus upgrade"):
            await store.add_subscriber("n", False)


async def test_old_sessions_have_an_unknown_status_until_it_is_recorded(url):
    await upgrade(url)
    before = dump(url)
    async with store_for(url, create=False) as store:
        old = await store.sessions_by_status("idle", 9)
        assert old == await store.sessions(9) and [one.status for one in old] == [None] * 3
        statuses = [(one.session_id, (one.log_id, one.seq), "waiting") for one in old[:2]]
        await store.record_status(statuses)
    assert dump(url) == before
    async with store_for(url) as store:
        await store.record_status(statuses)
        assert await store.sessions_by_status("idle", 9) == old[2:]
        assert await store.sessions_by_status("waiting", 9) == old


async def test_a_page_of_format_1_is_bounded_too(url):
    async with store_for(url, create=False) as store:
        assert await store.append([adding("s", 0, *[bytes(3 * 2**20)] * 3)]) == [True]
        assert [seq for seq, _ in (await store.read("s", 0, 9)).records] == [1, 2]


async def test_a_store_that_is_open_on_format_1_outlives_an_upgrade(url):
    async with StateBus(store_for(url, create=False)) as bus:
        await bus.session("counter").set_variable("n", 0)
        await upgrade(url)
        await bus.session("counter").set_variable("n", 1)
        assert [event.value for event in await bus.session("counter").history(after=1101)] == [0, 1]
        assert await bus.session("fixture").delete()
        assert [info.id for info in await bus.sessions()] == ["counter", "海獭/leased"]


@only_postgres
async def test_a_new_schema_is_the_same_as_an_upgraded_one(server, url):
    await upgrade(url)
    await upgrade(new := server.url())
    assert "    reserved_for bigint," in dump(new, "--schema-only")
    assert dump(url, "--schema-only") == dump(new, "--schema-only")


@only_redis
async def test_new_keys_are_the_same_as_upgraded_ones(server, url):
    async def shape(url):
        async with store_for(url) as store:
            await store.expire(0, 9)
            await store.delete("海獭/leased")
            await store.append([append])
        return [line for line in dump(url) if "updated_at" not in line], sorted(
            command(url, "HKEYS", place(url) + ":{s}:head")
        )

    append = adding("s", labels=["a"])
    assert await shape(url) == await shape(server.url())


@only_postgres
async def test_an_upgrade_reads_no_record_and_rewrites_no_row(server, url):
    rows = "SELECT xmin, ctid, pg_relation_filenode(tableoid) FROM {s}.statebus_sessions"
    before = sql(url, rows)
    with psycopg.connect(server.address()) as other:
        other.execute(f"LOCK {place(url)}.statebus_records")
        await upgrade(url)
    assert sql(url, rows) == before


@only_redis
async def test_an_upgrade_touches_no_key_of_a_session(url):
    rights = f"~{place(url)}:format ~{place(url)}:recent +@all"
    command(url, "ACL", "SETUSER", place(url), "on", f">{PASSWORD}", *rights.split())
    async with store_for(as_user(url)):
        assert version(url) == 2


async def test_an_append_is_checked_against_a_commit_of_release_1(url):
    async with store_for(url) as store:
        page = await store.read("counter", 1100, 1)
        assert (await store.read("counter", 1101, 1)).commit_before == page.commit_last
        append = adding("counter", 1101)._replace(log_id=page.log_id)
        for commit_before, stored in (page.commit_before, False), (page.commit_last, True):
            append.commit_before = commit_before
            assert await store.append([append]) == [stored]


WORKER = """
import asyncio, sys
from statebus import StateBus
from statebus.stores import store_for

async def main(url, name):
    store = store_for(url)
    print(flush=True)
    input()
    async with StateBus(store) as bus:
        await bus.session(name).set_variable("n", 1)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_eight_workers_race_to_upgrade(url):
    with children() as start:
        workers = [start(WORKER, url, n) for n in range(8)]
        start_together(*workers)
        for worker in workers:
            output(worker)
    assert version(url) == 2
    async with store_for(url) as store:
        assert [await store.delete(str(n)) for n in range(8)] == [True] * 8
    await check_store(url)


DOOMED = """
import asyncio, itertools, os, signal, sys
from statebus.stores import _pool, store_for

requests, outcome = itertools.count(), _pool.Pool.outcome

async def die_during_request(pool, answer):
    if next(requests) == int(sys.argv[2]):
        await asyncio.wait([answer], timeout=0.002)
        os.kill(os.getpid(), signal.SIGKILL)
    return await outcome(pool, answer)

async def main():
    async with store_for(sys.argv[1]):
        pass

_pool.Pool.outcome = die_during_request
asyncio.run(main())
"""


async def test_a_worker_may_be_killed_during_any_request(server):
    for request in itertools.count():
        load(url := server.url())
        with children() as start:
            status = start(DOOMED, url, request).wait(60)
        await upgrade(url)
        await check_store(url)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and request >= 3


@only_postgres
async def test_a_backend_that_dies_at_any_step_leaves_format_1(url):
    trigger = """
    CREATE SEQUENCE public.{s}_steps MINVALUE -1000 INCREMENT -1 MAXVALUE 1000;
    CREATE FUNCTION public.{s}_die() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('application_name') = '{s}' AND nextval('public.{s}_steps') <= 0 THEN
            PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(10);
        END IF;
    END $$;
    CREATE EVENT TRIGGER {s} ON ddl_command_end EXECUTE FUNCTION public.{s}_die()"""
    before = dump(url)
    sql(url, trigger)
    try:
        for step in itertools.count():
            sql(url, f"SELECT setval('public.{{s}}_steps', {step}, false)")
            try:
                await upgrade(f"{url}&application_name={place(url)}")
                break
            except StoreUnavailableError:
                assert dump(url) == before
    finally:
        sql(url, "DROP EVENT TRIGGER {s}")
    assert step >= 10
    await check_store(url)


async def test_a_user_who_may_not_upgrade_is_told_what_to_run(url):
    if url.startswith("redis"):
        rights = "allkeys +@scripting +@read +@connection"
        command(url, "ACL", "SETUSER", place(url), "on", f">{PASSWORD}", *rights.split())
    else:
        sql(url, f"CREATE ROLE {{s}} LOGIN PASSWORD '{PASSWORD}'")
        sql(url, "GRANT USAGE ON SCHEMA {s} TO {s}; GRANT ALL ON ALL TABLES IN SCHEMA {s} TO {s}")
    before = dump(url)
    with pytest.raises(StoreError, match=r"format 1.*`statebus upgrade`") as caught:
        await store_for(as_user(url)).open()
    assert type(caught.value) is StoreError
    assert dump(url) == before
    await upgrade(url)
    async with StateBus(as_user(url)) as bus:
        assert (await bus.session("counter").snapshot()).variables == {"n": 1099}


@only_postgres
async def test_what_an_administrators_upgrade_adds_has_the_old_owner_and_grants(url):
    tables = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relnamespace ="
    functions = "SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace ="
    sql(url, f"CREATE ROLE {{s}} LOGIN PASSWORD '{PASSWORD}'; CREATE ROLE {{s}}_owner")
    for kind, query in ("TABLE", tables), ("FUNCTION", functions):
        for (name,) in sql(url, query + "'{s}'::regnamespace"):
            sql(url, f"ALTER {kind} {name} OWNER TO {{s}}_owner")
    grants = """
    GRANT USAGE ON SCHEMA {s} TO {s};
    GRANT USAGE ON SEQUENCE {s}.statebus_ticks TO {s};
    GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {s} TO {s};
    REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {s} FROM PUBLIC;
    GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {s} TO {s} WITH GRANT OPTION;
    ALTER DEFAULT PRIVILEGES IN SCHEMA {s} GRANT SELECT ON TABLES TO PUBLIC"""
    sql(url, grants)
    rights = """
    SELECT relowner, relacl::text FROM pg_class
    WHERE relkind = 'r' AND relnamespace = '{s}'::regnamespace
    UNION SELECT proowner, proacl::text FROM pg_proc WHERE pronamespace = '{s}'::regnamespace"""
    before = set(sql(url, rights))
    await upgrade(url)
    assert set(sql(url, rights)) == before and len(before) == 2
    async with store_for(as_user(url)) as store:
        await store.add_subscriber("n", True)
        assert await store.append([adding("s")]) == [True]
        await store.write_chunk("s", "file", 0, b"data")
        assert await store.link_files("other", ["file"]) == {"file"}
        assert len(await store.loose_links(0, 9)) == 2
        await store.settle_links("other", [], ["file"], 0)
        assert await store.read_chunk("s", "file", 0) == b"data"
        assert await store.pack(0, 9)
        assert await store.rewrite(adding("s", 1), Rewrite([(1, b"new")], ["file"]))
        with pytest.raises(StoreError, match="Only the owner"):
            await store.reclaim()
        assert await store.delete("s")
        [removal] = await store.removals("n", 0, 9)
        assert await store.advance("n", [(removal, None)]) == [True]


@only_postgres
async def test_an_upgrade_gives_way_to_a_backup(server, url):
    with psycopg.connect(server.address()) as backup:
        backup.execute(f"LOCK {place(url)}.statebus_sessions IN ACCESS SHARE MODE")
        with pytest.raises(StoreUnavailableError, match=r"locked.*statebus upgrade"):
            await store_for(url + "&timeout=3").open()
    assert version(url) == 1


LEFT_RUNNING = """
import sys, statebus.blocking, statebus.errors

with statebus.blocking.StateBus(sys.argv[1]) as bus:
    bus.session("s").set_variable("last", "before")
    print(flush=True)
    input()
    try:
        bus.session("s").set_variable("last", "old")
        print("old")
    except statebus.errors.StoreError:
        pass
    bus.session("doomed").delete()
try:
    with statebus.blocking.StateBus(sys.argv[1]):
        sys.exit("release 1.0 opened format 2")
except statebus.errors.NewerFormatError:
    pass
"""


async def test_what_release_1_deletes_if_left_running_becomes_a_removal(url, release_1):
    with release_1.start(LEFT_RUNNING, url) as old:
        old.stdout.readline()
        async with store_for(url) as store:
            await store.append([adding("doomed", 0, b"1", b"2")])
            await store.add_subscriber("n", True)
            _, errors = old.communicate("\n")
            assert old.returncode == 0, errors
            await store.append([adding("doomed")._replace(log_id="next")])
            await store.attend("n", "worker", 60)
            [removal] = await store.removals("n", 0, 9)
            assert removal[:6] == ("doomed", "log", 2, 2, None, "deleted")
            assert await store.progress("n", ["doomed"]) == [
                removal,
                Progress("doomed", "next", 0, 1),
            ]


async def test_release_1_leaves_no_wrong_status_if_left_running(url, release_1):
    with release_1.start(LEFT_RUNNING, url) as old:
        old.stdout.readline()
        async with store_for(url) as store:
            heads = await store.heads(["s"])
            await store.record_status([("s", heads["s"], "waiting")])
            await store.sessions_by_status("waiting", 9)
            wrote, errors = old.communicate("\n")
            assert old.returncode == 0, errors
            assert bool(wrote) == url.startswith("redis")
            assert (await store.describe("s")).status == (None if wrote else "waiting")
            found = await store.sessions_by_status("idle", 9)
            assert ("s" in [one.session_id for one in found]) == bool(wrote)


async def test_release_1_refuses_format_2_and_damages_nothing_if_left_running(url, release_1):
    with release_1.start(LEFT_RUNNING, url) as old:
        old.stdout.readline()
        async with StateBus(url) as bus:
            await bus.session("doomed").set_metadata(user="u1")
            await bus.session("s").set_variable("last", "new")
            acknowledged, errors = old.communicate("\n")
            assert old.returncode == 0, errors
            await bus.session("s").set_variable("last", "after")
            values = [event.value for event in await bus.session("s").history()]
            assert values == ["before", "new", *acknowledged.split(), "after"]
            await bus.session("s").delete()
    assert version(url) == 2
    await check_store(url)
