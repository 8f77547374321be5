"""From format 1 to format 2 on SQLite, and what goes on working on either side of that."""

import signal
import sqlite3
from contextlib import closing

import pytest

from statebus import Message, StateBus
from statebus.errors import SetupError, StoreError
from statebus.stores import FORMAT_VERSION
from statebus.stores.sqlite import SQLiteStore, _schema
from tests.cli.support import statebus, with_bus
from tests.format.test_version_1 import check_store
from tests.stores.support import adding, children, output, start_together

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def query(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def format_of(path):
    [(found,)] = query(path, "SELECT format FROM statebus_meta")
    return found


def schema(path):
    rows = query(path, "SELECT name, ifnull(sql, '') FROM sqlite_master")
    return format_of(path), {name: sql.split() for name, sql in rows}


def reserving(append):
    append = append._replace(writer=2)
    append.reserve = 60
    return append


async def test_an_upgraded_store_is_whole_and_the_same_as_a_new_one(format_1_file, tmp_path):
    assert format_of(format_1_file) == 1
    async with StateBus(format_1_file), StateBus(tmp_path / "new.db"):
        pass
    assert format_of(format_1_file) == FORMAT_VERSION == 2
    assert schema(format_1_file) == schema(tmp_path / "new.db")
    await check_store(format_1_file)


async def test_the_upgrade_neither_reads_nor_writes_the_records(format_1_file):
    """With the first page of the records and of their index garbled, any use of them would fail."""
    roots = "SELECT rootpage FROM sqlite_master WHERE tbl_name = 'statebus_records'"
    [(size,)] = query(format_1_file, "PRAGMA page_size")
    data = bytearray(format_1_file.read_bytes())
    for (page,) in query(format_1_file, roots):
        data[(page - 1) * size : page * size] = b"\xff" * size
    format_1_file.write_bytes(data)
    async with SQLiteStore(format_1_file) as store:
        with pytest.raises(StoreError, match="damaged"):
            await store.read("counter", 0, 1)
    assert format_of(format_1_file) == 2


async def test_commit_ids_that_release_1_stored_are_checked(format_1_file):
    async with SQLiteStore(format_1_file) as store:
        page = await store.read("counter", 1100, 5)
        assert page.commit_last == page.commit_before + 1
        append = adding("counter", page.seq)._replace(log_id=page.log_id)
        for commit_id, outcome in [(page.commit_before, False), (page.commit_last, True)]:
            append.commit_before = commit_id
            assert await store.append([append]) == [outcome]


KILLED = """
import os, signal, sqlite3, sys, anyio
from statebus.stores import store_for

def connect(*args, connect=sqlite3.connect, **options):
    db = connect(*args, **options)
    db.set_trace_callback(count)
    return db

def count(statement):
    global left
    if left is not None or statement == "BEGIN IMMEDIATE":
        left = (step if left is None else left) - 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with store_for(sys.argv[1]) as store:
        await store.heads([])

sqlite3.connect, left = connect, None
for step in range(1, 100):  # Each try goes one statement further.
    if not os.fork():
        anyio.run(main)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if input() == "stop":
        break
"""


async def test_a_worker_killed_at_each_step_leaves_one_format_or_the_other(format_1_file, tmp_path):
    async with StateBus(tmp_path / "new.db"):
        pass
    old, new, kills = schema(format_1_file), schema(tmp_path / "new.db"), 0
    records = query(format_1_file, "SELECT rowid, * FROM statebus_records")
    with children() as start:
        worker = start(KILLED, format_1_file)
        while True:
            assert int(worker.stdout.readline()) == -signal.SIGKILL
            kills += 1
            if (found := schema(format_1_file)) != old:
                break
            print(file=worker.stdin, flush=True)
    assert found == new and kills > len(_schema.STEPS[2]) + 3
    assert query(format_1_file, "SELECT rowid, * FROM statebus_records") == records
    await check_store(format_1_file)


RACER = """
import sys, anyio, statebus.stores.sqlite
from statebus import StateBus

async def main():
    print(flush=True)
    input()
    async with StateBus(sys.argv[1]) as bus:
        await bus.session("race").update(lambda s: s.set_variable("n", s.variables.get("n", 0) + 1))

anyio.run(main)
"""


async def test_eight_workers_upgrade_one_store_at_once(format_1_file):
    with children() as start:
        workers = [start(RACER, format_1_file) for _ in range(8)]
        start_together(*workers)
        for worker in workers:
            output(worker)
    assert format_of(format_1_file) == 2
    async with StateBus(SQLiteStore(format_1_file, create=False)) as bus:
        assert (await bus.session("race").snapshot()).variables == {"n": 8}
        await bus.session("race").delete()
    await check_store(format_1_file)


async def test_create_false_reads_and_writes_format_1_as_it_is(format_1_file, release_1):
    before = schema(format_1_file)
    await check_store(SQLiteStore(format_1_file, create=False))
    async with SQLiteStore(format_1_file, create=False) as store:
        assert await store.append([adding("a"), adding("b")]) == [True, True]
        assert await store.append([reserving(adding("a"))]) == [False]
        assert await store.append([adding("a", 1)]) == [True]
        assert await store.delete("a") and await store.delete("b")
    assert schema(format_1_file) == before
    assert release_1.run(OLD_WORKER, format_1_file).split() == ["open", "again"]


async def test_a_store_opened_in_format_1_notices_an_upgrade(format_1_file):
    async with SQLiteStore(format_1_file, create=False) as early:
        assert await early.append([adding("a")]) == [True]
        async with SQLiteStore(format_1_file) as late:
            assert await late.append([reserving(adding("a"))]) == [False]
        assert await early.append([adding("a", 1)]) == [None]


def test_reading_commands_leave_every_byte_of_format_1(format_1_file):
    query(format_1_file, "DELETE FROM statebus_checkpoints")  # So that one would be due.
    before = format_1_file.read_bytes()
    for command in ("ls", "show counter", "export counter", "check"):
        statebus(format_1_file.parent, *command.split(), "--store", format_1_file)
    statebus(format_1_file.parent, "copy", format_1_file, "copy.db")
    assert format_1_file.read_bytes() == before


OLD_WORKER = """
import sys
from statebus.blocking import StateBus
from statebus.errors import NewerFormatError

try:
    bus = StateBus(sys.argv[1])
except NewerFormatError as error:
    sys.exit(print(error))
print("open", flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
print(bus.session("fixture").snapshot().variables.get("written"))
"""


async def test_release_1_refuses_format_2(format_1_file, release_1):
    async with StateBus(format_1_file):
        pass
    before = format_1_file.read_bytes()
    assert "is in format 2" in release_1.run(OLD_WORKER, format_1_file)
    assert format_1_file.read_bytes() == before


def tell(worker, statement):
    print(statement, file=worker.stdin, flush=True)
    assert worker.stdout.readline() == "done\n"


async def test_a_release_1_worker_that_was_left_running_damages_nothing(format_1_file, release_1):
    with release_1.start(OLD_WORKER, format_1_file) as worker:
        assert worker.stdout.readline() == "open\n"
        tell(worker, "bus.session('both').set_variable('n', 0)")
        async with StateBus(format_1_file) as bus:
            for n in (1, 3):
                await bus.session("both").set_variable("n", n)
                tell(worker, f"bus.session('both').set_variable('n', {n + 1})")
            tell(worker, "bus.session('both').fork('fork')")
            assert [event.value for event in await bus.session("both").history()] == [0, 1, 2, 3, 4]
            assert (await bus.session("fork").snapshot()).variables == {"n": 4}
            tell(worker, "bus.session('both').delete(); bus.session('fork').delete()")
        worker.communicate()
    assert (format_of(format_1_file), worker.returncode) == (2, 0)
    assert query(format_1_file, "PRAGMA integrity_check") == [("ok",)]
    await check_store(format_1_file)


async def test_a_release_1_worker_leaves_no_wrong_status_or_place(format_1_file, release_1):
    with release_1.start(OLD_WORKER, format_1_file) as worker:
        assert worker.stdout.readline() == "open\n"
        async with SQLiteStore(format_1_file) as store, StateBus(format_1_file) as bus:
            for _ in range(2):  # As the newest session, and behind another.
                await bus.session("s").set_variable("n", len(await bus.session("s").history()))
                tell(worker, "turn = bus.session('s').turn().__enter__()")
                assert [info.id for info in await bus.sessions(status="running")] == ["s"]
                await bus.session("other").add_message(Message.user("Hi"))
                tell(worker, "turn.__exit__(None, None, None)")
                assert await bus.sessions(status="running") == []
            await store.add_subscriber("n", True)
            await bus.session("last").set_variable("n", 1)
            [last] = await store.progress("n", ["last"])
            await store.advance("n", [(last, last._replace(seq=1))])
            tell(worker, "bus.session('last').delete(); bus.session('heir').set_variable('n', 1)")
            [removal] = await store.removals("n", 0, 9)
            assert removal == last._replace(seq=1, removed="deleted", removal=1)
            assert [row.session_id for row in (await store.backlog("n", None, 99))[0]] == ["heir"]
        worker.communicate()


WAITING = """
import sys
from statebus import Message, ToolUseBlock
from statebus.blocking import StateBus

with StateBus(sys.argv[1]) as bus:
    session = bus.session("waits")
    session.add_message(message := Message.assistant([ToolUseBlock("rm", {}, id="c")]))
    with session.turn() as turn:
        turn.submit_tool(message.tool_calls[0])
    bus.session("later").set_variable("n", 1)
"""


async def test_old_sessions_get_a_status_that_only_a_writer_records(format_1_file, release_1):
    async def check(store):
        async with StateBus(store) as bus:
            assert [info.id for info in await bus.sessions(1, status="waiting")] == ["waits"]
            for info in await bus.sessions():
                assert info.status == (await bus.session(info.id).snapshot()).status

    release_1.run(WAITING, format_1_file)
    before = format_1_file.read_bytes()
    await check(SQLiteStore(format_1_file, create=False))
    shown = statebus(format_1_file.parent, "ls", "--status=waiting", "--store", format_1_file)
    assert shown.stdout.splitlines()[1].split()[3:] == ["waits", "waiting"]
    assert format_1_file.read_bytes() == before
    async with StateBus(format_1_file):
        pass
    recorded = "SELECT count(status) FROM statebus_sessions"
    await check(SQLiteStore(format_1_file, create=False))
    assert query(format_1_file, recorded) == [(0,)]
    await check(format_1_file)
    assert query(format_1_file, recorded) == [(5,)]


def test_the_command_says_what_it_found_and_is_harmless_twice(format_1_file):
    def upgrade(store, status=0):
        done = statebus(format_1_file.parent, "upgrade", "--store", store, status=status)
        return done.stdout + done.stderr

    assert upgrade("v1.db") == "The store was in format 1, and is now in format 2.\n"
    upgraded = format_1_file.read_bytes()
    assert "format 2, which is up to date" in upgrade("v1.db")
    assert format_1_file.read_bytes() == upgraded
    assert "no statebus store" in upgrade("other.db", 1)
    assert "no store to upgrade" in upgrade(":memory:", 1)
    assert [path.name for path in format_1_file.parent.iterdir()] == ["v1.db"]


def test_the_command_reads_the_format_of_every_store(durable, tmp_path):
    assert "no statebus store" in statebus(tmp_path, "upgrade", "--store", durable, status=1).stderr
    with_bus(durable, lambda bus: bus.session("s").set_variable("n", 1))
    assert "is up to date" in statebus(tmp_path, "upgrade", "--store", durable).stdout


async def test_what_release_1_stored_is_packed_and_an_early_reader_notices(format_1_file):
    async with SQLiteStore(format_1_file, create=False) as early:
        assert not (early.can_pack or early.can_rewrite or early.keeps_files)
        with pytest.raises(SetupError, match="statebus upgrade"):
            await early.write_chunk("s", "f", 0, b"")
        before = await early.read("counter", 400, 500)
        async with SQLiteStore(format_1_file) as store:
            assert await store.pack(30, 100) > 0
            await store.reclaim()
        after = await early.read("counter", 400, 500)
    assert (after, vars(after)) == (before, vars(before))
    assert query(format_1_file, "SELECT count(*) FROM statebus_records") == [(3,)]
    await check_store(format_1_file)


FAILS = """\
try: bus.session('s').{}; sys.exit(1)
except __import__('statebus').errors.CorruptLogError: pass"""


async def test_a_release_1_worker_damages_no_packed_log_or_file(format_1_file, release_1):
    with release_1.start(OLD_WORKER, format_1_file) as worker:
        assert worker.stdout.readline() == "open\n"
        tell(worker, "bus.session('s').set_variable('n', 0)")
        async with StateBus(store := SQLiteStore(format_1_file)) as bus:
            session = bus.session("s")
            file = await session.attach(b"data", name="a.txt")
            for n in (1, 2, 3):
                await session.set_variable("n", n)
            await store.pack(0, 100)
            for call in ("set_variable('n', 9)", "snapshot()", "fork('fork')"):
                tell(worker, f"exec({FAILS.format(call)!r})")
            assert [event.value for event in await session.history()] == [0, 1, 2, 3]
            assert await session.read_attachment(file) == b"data"
            tell(worker, "bus.session('s').delete()")
            for value in "ab":  # The new session gets the key of the old one.
                tell(worker, f"bus.session('heir').set_variable('n', '{value}')")
            assert await store.pack(0, 100) == 1
            assert [event.value for event in await bus.session("heir").history()] == ["a", "b"]
            await bus.session("heir").delete()
        worker.communicate()
    assert query(format_1_file, "SELECT count(*) FROM statebus_chunks") == [(0,)]
    await check_store(format_1_file)
