"""Packing and rewriting on SQLite: crashes, races, damage and cost."""

import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from statebus import Message, StateBus
from statebus._engine import retention
from statebus.errors import CorruptLogError, SetupError, StoreError
from statebus.stores import Rewrite, _packs
from statebus.stores.sqlite import SQLiteStore
from statebus.testing.contract._support import records
from tests.stores.support import adding, children, output, start_together, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.db"


def query(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def loose(path):
    return query(path, "SELECT count(*) FROM statebus_records")[0][0]


def numbered(first, last):
    return [b"record %d" % seq for seq in range(first, last + 1)]


async def pack_all(store):
    while await store.pack(0, 100):
        pass


@pytest.fixture
def on_connect(monkeypatch):
    """A list of functions to call with each new connection."""
    hooks, connect = [], sqlite3.connect

    def hooked(*args, **options):
        db = connect(*args, **options)
        for hook in hooks:
            hook(db)
        return db

    monkeypatch.setattr(sqlite3, "connect", hooked)
    return hooks


async def counted(path, count):
    async with StateBus(path) as bus, bus.session("s").transaction() as state:
        for n in range(count):
            state.set_variable(f"key{n}", n)


async def test_packed_and_loose_logs_give_equal_events_cursors_and_past_states(path):
    async def everything():
        async with StateBus(path) as bus:
            session = bus.session("s")
            events = await session.history()
            states = [await session.snapshot(event.seq) for event in events[::397]]
            listed = await bus.sessions()
            return (
                events,
                [event.cursor for event in events],
                states,
                listed,
                await session.snapshot(),
            )

    for _ in range(2):
        async with StateBus(path, flush_interval=1e-9) as bus, bus.session("s").turn() as turn:
            await turn.update(lambda state: [state.set_variable("n", n) for n in range(1500)])
            await turn.add_message(Message.user("Hi"))
            async with turn.reply() as reply:
                for n in range(100):
                    await reply.text(f"piece {n} ")
                await reply.tool_call("add", {"a": 1})
            await turn.run_tool(reply.tool_calls[0], lambda a: a + 1)
            await until(lambda: query(path, "SELECT 1 FROM statebus_checkpoints"))
        before = await everything()
        async with SQLiteStore(path) as store:
            await pack_all(store)
        assert loose(path) == 1
        assert await everything() == before


async def test_a_bus_packs_by_itself_and_its_follower_notices_nothing(path, monkeypatch):
    monkeypatch.setattr(retention, "_PACK_EVERY", 0.01)
    monkeypatch.setattr(retention, "_PACK_IDLE", 0)
    async with StateBus(path) as bus, StateBus(path) as other:
        await bus.session("s").set_variable("n", 0)
        async with other.session("s").follow() as feed:
            await anext(feed)
            for n in range(1, 6):
                await bus.session("s").set_variable("n", n)
                await until(lambda: loose(path) == 1)
                assert (await anext(feed)).value == n
    assert query(path, "SELECT first, last FROM statebus_packs") == [(1, 5)]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE statebus_packs SET data = substr(data, 2)", "is damaged"),
        ("UPDATE statebus_packs SET data = NULL", "is damaged"),
        ("DELETE FROM statebus_packs", "is missing"),
    ],
)
async def test_a_damaged_pack_is_named_and_the_rest_stays_readable(path, change, problem):
    await counted(path, 1200)
    async with SQLiteStore(path) as store:
        before = await records(store, "s")
        await pack_all(store)
    query(path, f"{change} WHERE first = 501")
    async with StateBus(path) as bus:
        with pytest.raises(CorruptLogError, match=f"'s'.*record 501 {problem}"):
            await bus.session("s").snapshot()
    async with SQLiteStore(path) as store:
        for after in (0, 1000):
            page = await store.read("s", after, 500)
            assert [record for _, record in page.records] == before[after : after + 500]


async def test_a_damaged_last_pack_is_neither_merged_nor_rewritten(path):
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, *numbered(1, 5))])
        await pack_all(store)
        query(path, "UPDATE statebus_packs SET data = x'00'")
        await store.append([adding("s", 5, *numbered(6, 9))])
        await pack_all(store)
        with pytest.raises(StoreError, match="records 1 to 4 is damaged"):
            await store.rewrite(adding("s", 9), Rewrite([(2, b"new"), (6, b"new")]))
        assert await records(store, "s") == [b""] * 4 + numbered(5, 9)


@pytest.mark.parametrize(
    "change", ["DELETE FROM statebus_records", "UPDATE statebus_records SET writer = NULL"]
)
async def test_packing_stops_before_a_damaged_row_and_goes_on_to_other_sessions(path, change):
    async with SQLiteStore(path) as store:
        await store.append([adding(id, 0, *numbered(1, 9)) for id in "st"])
        query(path, f"{change} WHERE session = 1 AND seq = 5")
        before = await store.read("s", 0, 20)
        assert (await store.pack(0, 10), await store.pack(0, 10)) == (2, 0)
        assert await store.read("s", 0, 20) == before
    assert query(path, "SELECT session, last FROM statebus_packs") == [(1, 4), (2, 8)]


async def test_create_false_reads_packs_and_makes_none(path):
    async with SQLiteStore(path) as store, SQLiteStore(path, create=False) as guest:
        await store.append([adding("s", 0, *numbered(1, 9))])
        await store.write_chunk("s", "f", 0, b"0")
        assert not guest.can_pack and await guest.loose_links(0, 10) == []
        for call in (guest.pack(0, 10), guest.reclaim()):
            with pytest.raises(SetupError, match="create=False"):
                await call
        assert loose(path) == 9
        await pack_all(store)
        assert await records(guest, "s") == numbered(1, 9)


async def test_finding_what_is_due_passes_packed_sessions_and_writes_nothing(path, on_connect):
    async with SQLiteStore(path) as store:
        await store.append([adding(f"s{n}") for n in range(20_000)])
        await store.append([adding("s7", 1)])
        await pack_all(store)
    steps = []
    on_connect.append(lambda db: db.set_progress_handler(lambda: steps.append(1), 100))
    async with SQLiteStore(path) as store:
        await store.heads([])
        steps.clear()
        assert await store.pack(0, 50) == 0
        assert len(steps) < 20
        assert path.with_name("chat.db-wal").stat().st_size == 0


async def test_a_session_is_due_again_however_it_grows(path):
    async def settled():
        await store.append([adding(f"{len(await store.sessions(10**6))}.{n}") for n in range(150)])
        await pack_all(store)

    async with SQLiteStore(path) as store:
        await store.append([adding("old", 0, b"1", b"2")])
        await settled()
        assert await store.rewrite(adding("old", 2), Rewrite([], quiet=True))
        assert await store.pack(0, 10) == 1
        await settled()
        newest = (await store.sessions(1))[0].session_id
        await store.append([adding(newest, 1)])  # It keeps its tick.
        assert await store.pack(0, 10) == 1
        assert len(await store.expire(0, 1000)) == 301
        await store.append([adding("new", 0, b"1", b"2")])  # Ticks start again.
        assert await store.pack(0, 10) == 1


async def test_loose_reads_and_appends_never_look_at_packs(path, on_connect):
    statements = []
    on_connect.append(lambda db: db.set_trace_callback(statements.append))
    async with SQLiteStore(path) as store:
        await store.append([adding("packed", 0, *numbered(1, 9))])
        await pack_all(store)
        await store.append([adding("loose", 0, *numbered(1, 9))])
        statements.clear()
        reads = [("loose", 0), ("loose", 4), ("loose", 9), ("loose", 20), ("packed", 9), ("no", 0)]
        for id, after in reads:
            await store.read(id, after, 5)
        assert len([sql for sql in statements if not sql.startswith("--")]) == len(reads)
        for id in ("loose", "packed"):
            assert await store.append([adding(id, 9)]) == [True]
        assert "statebus_packs" not in str(statements)


@pytest.mark.parametrize("slow", ["pack", "rewrite"])
@pytest.mark.parametrize("quick", ["append", "pack", "rewrite", "replace"])
async def test_what_happens_during_compression_is_never_undone(path, monkeypatch, slow, quick):
    """This also shows that compression holds up neither the event loop nor other writers."""
    log, started, resume, make = numbered(1, 20), threading.Event(), threading.Event(), _packs.make

    def held_make(*args):
        if not started.is_set():
            started.set()
            assert resume.wait(30)
        return make(*args)

    async def do(what, name):
        if what == "pack":
            await pack_all(store)
        elif what == "replace":
            await store.delete("s")
            log[:] = [record.upper() for record in log]
            await store.append([adding("s", 0, *log)])
        elif what == "append":
            await store.append([adding("s", len(log), name)])
            log.append(name)
        elif await store.rewrite(adding("s", len(log), name), Rewrite([(2, name), (15, name)])):
            log[1] = log[14] = name
            log.append(name)

    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, *log[:10])])
        await pack_all(store)
        await store.append([adding("s", 10, *log[10:])])
        monkeypatch.setattr(_packs, "make", held_make)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(do, slow, b"slow")
            await until(started.is_set)
            await do(quick, b"quick")
            resume.set()
        assert await records(store, "s") == log
        assert (b"slow" in log) == (slow == "rewrite" and quick in ("pack", "replace"))


KILLED = """
import itertools, os, shutil, signal, sqlite3, sys, anyio
from statebus.stores import Append, Rewrite
from statebus.stores.sqlite import SQLiteStore

def connect(*args, connect=sqlite3.connect, **options):
    db = connect(*args, **options)
    db.set_trace_callback(count)
    return db

def count(statement):
    if counter and not statement.startswith("--") and next(counter) == step:
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    global counter
    async with SQLiteStore(f"{path}.{step}") as store:
        counter = itertools.count()
        if what == "pack":
            await store.pack(0, 10)
        else:
            changes = Rewrite([(2, b"new"), (550, b"new"), (650, b"new")], ["f"], True)
            await store.rewrite(Append("s", "log", 700, [b"end"], 1, 1, 1.0), changes)

_, path, what = sys.argv
sqlite3.connect, counter = connect, None
anyio.run(anyio.to_thread.run_sync, int)  # So that each child need not import it.
for step in itertools.count():
    shutil.copy(path, f"{path}.{step}")
    if not os.fork():
        anyio.run(main)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        print(step + 1)
        sys.exit(status)
"""


@pytest.mark.parametrize("what", ["pack", "rewrite"])
async def test_a_worker_killed_at_each_statement_leaves_the_old_log_or_the_new(path, what):
    old = numbered(1, 700)
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, *old[:600])])
        await pack_all(store)
        await store.append([adding("s", 600, *old[600:])])
        await store.write_chunk("s", "f", 0, b"file")
    rewritten = [b"new" if seq in (2, 550, 650) else one for seq, one in enumerate(old, 1)]
    outcomes = {"pack": (old, b"file", 1), "rewrite": ([*rewritten, b"end"], None, 102)}
    with children() as start:
        steps = int(output(start(KILLED, path, what)))
    is_new = []
    for step in range(steps):
        async with SQLiteStore(copy := f"{path}.{step}") as store:
            found = await records(store, "s"), await store.read_chunk("s", "f", 0), loose(copy)
            assert found in [(old, b"file", 101), outcomes[what]]
            is_new.append(found == outcomes[what])
            await pack_all(store)
            assert (await records(store, "s"), loose(copy)) == (found[0], 1)
    assert is_new == sorted(is_new) and is_new.count(False) > 10 and is_new[-1]


RACER = """
import sys, anyio
from statebus import Message, StateBus
from statebus.stores.sqlite import SQLiteStore

async def main(path, name):
    print(flush=True)
    input()
    async with StateBus(store := SQLiteStore(path)) as bus:
        for n in range(12):
            await bus.session("s").add_message(Message.user(f"{name} {n}", id=f"{name}{n}"))
            await store.pack(0, 10)
            if n % 3 == 2:
                await bus.session("s").erase(f"{name}{n - 2}")

anyio.run(main, *sys.argv[1:])
"""


async def test_processes_that_write_pack_and_erase_at_once_lose_and_revive_nothing(path):
    with children() as start:
        workers = [start(RACER, path, name) for name in "abc"]
        start_together(*workers)
        for worker in workers:
            output(worker)
    async with StateBus(path) as bus:
        texts = {one.id: one.text for one in (await bus.session("s").snapshot()).messages}
    assert texts == {f"{w}{n}": f"{w} {n}" if n % 3 else "" for w in "abc" for n in range(12)}
