"""The tables equal the logs, however events arrive and whatever has happened to the tables."""

import os
import random
import sqlite3
from contextlib import closing

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock, Usage
from statebus.errors import MisuseError, NewerFormatError, SetupError, StoreError
from statebus.events import SessionRemoved
from statebus.plugins import Catalog
from statebus.plugins._catalog._feeder import Feeder
from statebus.plugins._catalog._sql import Sql
from statebus.stores import store_for
from tests.plugins.catalog.support import answer, change, everything, found, rows, spent, tables
from tests.plugins.support import running, until
from tests.servers import PASSWORD, Proxy

pytestmark = pytest.mark.anyio


async def chat(session, rng, steps):
    for step in range(steps):
        state = await session.snapshot()
        some = rng.choice(state.messages) if state.messages else None
        kind = rng.randrange(20) if some else 0
        if kind < 8:
            await session.add_message(answer(f"word {step}", (rng.randrange(100), 1)))
        elif kind < 11:
            await session.add_message(Message.assistant([ToolUseBlock("word", {"n": step})]))
        elif kind < 14 and state.open_calls:
            await session.add_message(Message.tool_result(state.open_calls[0].call, "word"))
        elif kind < 16 and some.text:
            await session.replace_message(some.id, f"word edited {step}")
        elif kind < 18:
            await session.remove_message(some.id)
        else:
            await session.rewind(some.id, drop=kind == 19)


async def assert_tables_equal_logs(bus, where):
    messages, calls, tokens = [], set(), 0
    for id in sorted([info.id async for info in bus.sessions()]):
        state = await bus.session(id).snapshot()
        messages += [(id, m.id, m.text if m.text else None) for m in state.messages]
        calls |= {(id, key, c.status, c.result_message_id) for key, c in state.tool_calls.items()}
        tokens += state.usage.input_tokens
    text = "CASE WHEN model IS NOT NULL THEN text END"
    query = f"SELECT session_id, message_id, {text} FROM {{t}}messages ORDER BY session_id, seq"
    assert await rows(where, query) == messages != []
    query = "SELECT session_id, call_key, status, result_message_id FROM {t}tool_calls"
    assert sorted(await rows(where, query)) == sorted(calls)
    assert await rows(where, "SELECT sum(input_tokens) FROM {t}usage") == [(tokens,)]
    return len(messages)


async def test_two_workers_and_a_rebuild_count_everything_once(durable, place):
    one, two = Catalog(place), Catalog(place)
    async with running(durable, one) as first, running(durable, two) as second:
        async with anyio.create_task_group() as tasks:
            for n in range(8):
                session = (first, second)[n % 2].session(f"s{n}")
                tasks.start_soon(chat, session, random.Random(n), 25)
            await anyio.sleep(0.05)
            tasks.start_soon(two.rebuild)
        with anyio.fail_after(60):
            while [info.lag for info in await first.subscribers()] != [0]:
                await anyio.sleep(0.05)
        count = await assert_tables_equal_logs(first, place or durable)
        assert len(await found(one, "word", limit=1000)) == count


async def test_workers_that_start_together_make_one_catalog(durable, place):
    async def work(n):
        async with running(durable, Catalog(place)) as bus:
            await bus.session(f"s{n}").add_message(answer("x", (1, 0)))

    async with anyio.create_task_group() as tasks:
        for n in range(4):
            tasks.start_soon(work, n)
    async with running(durable, catalog := Catalog(place)) as bus:
        assert await spent(catalog) == {(): 4}
        assert len(await bus.subscribers()) == 1


async def test_a_worker_closes_cleanly_while_another_keeps_writing(durable, place):
    async def write(session):
        while not enough.is_set():
            await session.add_message(answer("x", (1, 0)))
            written.append(session.id)
            await anyio.sleep(0.005)

    enough, written = anyio.Event(), []
    async with StateBus(durable) as other, anyio.create_task_group() as tasks:
        for n in range(4):
            tasks.start_soon(write, other.session(f"s{n}"))
        for _ in range(3):
            async with running(durable, Catalog(place), close_timeout=0.2):
                await anyio.sleep(0.1)
        enough.set()
    async with running(durable, catalog := Catalog(place)):
        assert await spent(catalog) == {(): len(written)}


async def test_repeats_gaps_and_races_between_feeders_change_nothing(durable, place):
    async with running(durable, Catalog(place)):
        pass
    rng = random.Random(1)
    async with StateBus(durable) as bus, store_for(place or durable).sql_database() as database:
        logs = []
        for n in range(3):
            await chat(bus.session(f"s{n}"), rng, 30)
            logs.append(await bus.session(f"s{n}").history())

        async def feed(feeder):
            for log in logs:
                for end in sorted(rng.choices(range(1, len(log)), k=5)):
                    await feeder.take(log[rng.randrange(end) : end])
                await feeder.take(log[-1:])

        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(feed, Feeder(Sql(database), bus))
        await assert_tables_equal_logs(bus, place or durable)


async def test_a_late_repeat_does_not_bring_back_deleted_text(durable, place):
    async with running(durable, Catalog(place)) as bus:
        await bus.session("a").add_message(answer("secret"))
        log = await bus.session("a").history()
        await bus.session("a").delete()
        await bus.session("a").add_message(answer("anew"))
        await bus.drain()
        async with store_for(place or durable).sql_database() as database:
            feeder = Feeder(Sql(database), bus)
            await feeder.take(log)
            assert "secret" not in await everything(place or durable)
            await feeder.take([SessionRemoved("deleted", session_id="a", log_id=log[0].log_id)])
        await assert_equal_texts(place or durable, "anew")


async def assert_equal_texts(where, *texts):
    assert await rows(where, "SELECT text FROM {t}messages ORDER BY text") == [(t,) for t in texts]


@pytest.mark.parametrize("how", ["DELETE FROM", "DROP TABLE"])
@pytest.mark.parametrize("while_running", [False, True])
async def test_an_emptied_catalog_fills_from_the_start(durable, place, how, while_running):
    where = place or durable

    async def empty():
        await change(where, *(f"{how} {{t}}{name}" for name in tables(where)))

    async with running(durable, catalog := Catalog(place)) as bus:
        await bus.session("idle").add_message(answer("old", (1, 0)))
        await bus.session("busy").add_message(answer("older", (20, 0)))
        await bus.drain()
        if while_running:
            await empty()
            await bus.session("busy").set_variable("n", 1)
            await bus.drain()
            assert await spent(catalog) == {(): 21}
    if not while_running:
        await empty()
    async with running(durable, catalog := Catalog(place)):
        assert await spent(catalog) == {(): 21}
    await assert_equal_texts(where, "old", "older")


async def test_a_rebuild_repairs_the_tables(catalog, durable, place):
    await chat(catalog.bus.session("a"), random.Random(3), 15)
    await chat(catalog.bus.session("b"), random.Random(4), 15)
    await catalog.bus.drain()
    await change(
        place or durable,
        "DELETE FROM {t}sessions WHERE session_id = 'a'",
        "UPDATE {t}messages SET text = 'wrong'",
        "UPDATE {t}usage SET input_tokens = 5000",
    )
    await catalog.rebuild()
    await assert_tables_equal_logs(catalog.bus, place or durable)


async def test_a_deletion_while_the_name_was_removed_is_noticed(durable, place):
    async with running(durable, Catalog(place)) as bus:
        await bus.session("a").add_message(answer("secret"))
    async with StateBus(durable) as bus:
        await bus.subscriber((await bus.subscribers())[0].name).remove()
        await bus.session("a").delete()
    async with running(durable, catalog := Catalog(place)):
        assert await spent(catalog) == {(): 1000}
    await assert_equal_texts(place or durable)


async def test_each_catalog_of_a_store_has_its_own_lasting_name(durable, place, tmp_path):
    names = []
    for _ in range(2):
        catalogs = [Catalog(place), Catalog(tmp_path / "other.db"), Catalog(":memory:")]
        async with running(durable, *catalogs) as bus:
            await bus.session("a").add_message(answer("hello", id="m"))
            assert [await found(catalog, "hello") for catalog in catalogs] == [["m"]] * 3
        async with StateBus(durable) as bus:
            names.append([info.name for info in await bus.subscribers()])
    assert names[0] == names[1]
    assert len(names[0]) == 2
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        assert not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'statebus_meta'").fetchall()


async def test_many_sessions_share_a_transaction(tmp_path, monkeypatch):
    async with StateBus(tmp_path / "bus.db") as bus, anyio.create_task_group() as tasks:
        for n in range(300):
            tasks.start_soon(bus.session(f"s{n}").record_usage, Usage(1, 0))
    kind, writes = type(store_for("x.db").sql_database()), []
    write = kind.write
    monkeypatch.setattr(kind, "write", lambda *args: writes.append(1) or write(*args))
    async with running(tmp_path / "bus.db", catalog := Catalog()):
        assert await spent(catalog) == {(): 300}
    assert len(writes) < 60


async def test_one_failing_log_holds_up_no_other_in_its_transaction(tmp_path):
    path, failures = str(tmp_path / "bus.db"), []
    catalog = Catalog()
    async with StateBus(path, plugins=[catalog], on_error=lambda e, _: failures.append(e)) as bus:
        refusal = "WHEN new.session_id = 's3' BEGIN SELECT raise(ABORT, 'refused'); END"
        await change(path, f"CREATE TRIGGER no BEFORE INSERT ON {{t}}messages {refusal}")
        async with anyio.create_task_group() as tasks:
            for n in range(6):
                tasks.start_soon(bus.session(f"s{n}").add_message, answer("x", (1, 0)))
        assert await spent(catalog) == {(): 5}
        await change(path, "DROP TRIGGER no")
        with anyio.fail_after(30):
            while await spent(catalog) != {(): 6}:
                await anyio.sleep(0.02)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_works_behind_pgbouncer(pgbouncer_server, anyio_backend):
    url = pgbouncer_server.url()
    async with running(url, catalog := Catalog()) as bus:
        await chat(bus.session("a"), random.Random(5), 20)
        hits = await found(catalog, "word", limit=100)
        assert len(hits) == await assert_tables_equal_logs(bus, url)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_lost_answers_and_an_outage_are_waited_out(
    redis_server, postgres_server, anyio_backend, caplog, monkeypatch
):
    monkeypatch.setattr("statebus.plugins._catalog._plugin._WARN_AT", 0)
    url = postgres_server.url()
    with Proxy(postgres_server) as proxy:
        catalog = Catalog(proxy.route(url) + "&timeout=1")
        async with running(redis_server.url(), catalog) as bus:
            proxy.lose_reply(b"COMMIT\0")
            await bus.session("a").add_message(answer("one", (1, 0)))
            assert await spent(catalog) == {(): 1}
            assert proxy.lost_replies == 1
            proxy.black_hole()
            await bus.session("a").add_message(answer("two", (20, 0)))
            await until(lambda: "the catalog is waiting" in caplog.text)
            proxy.black_hole(False)
            assert await spent(catalog) == {(): 21}
            assert PASSWORD not in caplog.text + repr(store_for(url).sql_database())
    await assert_equal_texts(url, "one", "two")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_it_goes_on_after_the_process_forks(catalog, setup):
    await catalog.bus.session("a").add_message(answer("before", (1, 0)))
    await catalog.bus.drain()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    await catalog.bus.session("a").add_message(answer("after", (20, 0)))
    assert await spent(catalog) == {(): 21}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_wrong_setup_is_refused(redis_server, tmp_path, anyio_backend):
    async def start(store, catalog):
        async with StateBus(store, plugins=[catalog]):
            pass

    with pytest.raises(SetupError, match="give it a SQLite path or a PostgreSQL URL") as refusal:
        await start(redis_server.url(), Catalog())
    assert PASSWORD not in str(refusal.value)
    with pytest.raises(SetupError, match="a catalog cannot be in RedisStore"):
        Catalog(redis_server.url())
    with pytest.raises(StoreError, match="does not exist"):
        await start(None, Catalog(tmp_path / "absent" / "catalog.db"))
    with pytest.raises(MisuseError, match="while its bus is open"):
        await Catalog().search("x")
    path = str(tmp_path / "bus.db")
    await start(path, Catalog())
    await change(path, "UPDATE {t}meta SET format = 2")
    with pytest.raises(NewerFormatError, match="upgrade statebus"):
        await start(path, Catalog())
