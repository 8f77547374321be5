import contextlib
import json
import os
import sqlite3
import tempfile
import threading
from pathlib import Path

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    NewerFormatError,
    StoreError,
    StoreUnavailableError,
)
from statebus.stores.sqlite import SQLiteStore
from tests.stores.support import adding, children, output, start_together, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.db"


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def run_sql(path, statement):
    with connect(path) as db:
        return db.execute(statement).fetchall()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("statebus-sqlite")]


async def assert_refused(target, folder, message, kind=StoreError):
    before, threads = contents(folder), our_threads()
    with pytest.raises(kind, match=message):
        async with StateBus(target):
            pass
    assert contents(folder) == before
    assert our_threads() == threads


@pytest.mark.parametrize("content", [b"\n", b"notes", b'{"a": 1}\n' * 2000], ids=len)
async def test_a_file_that_is_no_database_is_left_alone(path, content):
    path.write_bytes(content)
    await assert_refused(path, path.parent, r"chat\.db.*not a SQLite database")


async def test_a_folder_and_a_missing_folder_are_named(tmp_path):
    await assert_refused(tmp_path, tmp_path, "is a folder")
    await assert_refused(tmp_path / "gone" / "chat.db", tmp_path, "gone' does not exist")
    await assert_refused(tmp_path / ("x" * 5000), tmp_path, "too long")


@pytest.mark.parametrize(
    ("version", "kind", "message"),
    [("3", NewerFormatError, r"format 3.*Upgrade"), ("'x'", StoreError, "no readable")],
)
async def test_another_format_is_left_untouched(path, version, kind, message):
    run_sql(path, f"CREATE TABLE statebus_meta AS SELECT {version} AS format")
    await assert_refused(path, path.parent, message, kind)


async def test_a_utf16_database_is_refused(path):
    with connect(path) as db:
        db.executescript("PRAGMA encoding = 'UTF-16'; CREATE TABLE mine (x)")
    await assert_refused(path, path.parent, "UTF-16")


async def test_create_false_makes_no_file_and_no_table(path):
    await assert_refused(SQLiteStore(path, create=False), path.parent, "no statebus store")
    run_sql(path, "CREATE TABLE mine (x)")
    await assert_refused(SQLiteStore(path, create=False), path.parent, "no statebus store")


async def test_an_applications_own_database_keeps_its_tables_and_version(path):
    with connect(path) as db:
        db.executescript("PRAGMA user_version = 42; CREATE TABLE sessions AS SELECT 'mine'")
    async with StateBus(path) as bus:
        await bus.session("s").set_variable("n", 1)
    async with StateBus(SQLiteStore(path, create=False)) as bus:
        assert (await bus.session("s").snapshot()).variables == {"n": 1}
    assert run_sql(path, "SELECT * FROM sessions, pragma_user_version") == [("mine", 42)]
    assert run_sql(path, "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize(
    "name", ["a b?mode=ro#%41.db", "file:x.db", "é🦦'\".db", "\udcff.db"], ids=ascii
)
async def test_odd_characters_name_the_file_as_they_are(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    async with StateBus(name) as bus:
        await bus.session("s").set_variable("n", 1)
    assert os.listdir(tmp_path) == [name]


READ_ONLY = """
import os, sys, tempfile, anyio
from statebus import StateBus
from statebus.errors import StoreError
from statebus.stores.sqlite import SQLiteStore

async def write(store):
    try:
        async with StateBus(store) as bus:
            print((await bus.session("s").snapshot()).variables["n"])
            await bus.session("s").set_variable("n", 2)
    except StoreError as error:
        print(error)

async def load_everything():
    with tempfile.TemporaryDirectory() as folder:
        async with StateBus(f"{folder}/other.db") as bus:
            await bus.session("s").set_variable("n", 1)

if os.geteuid() == 0:
    anyio.run(load_everything)  # The other user may not be able to read Python's own files.
    os.setuid(65534)
anyio.run(write, sys.argv[1])
anyio.run(write, SQLiteStore(sys.argv[1], create=False))
"""


async def test_a_read_only_file_can_be_inspected_but_not_written():
    with tempfile.TemporaryDirectory() as folder, children() as start:
        path = Path(folder, "chat.db")
        async with StateBus(path) as bus:
            await bus.session("s").set_variable("n", 1)
        before = path.read_bytes()
        path.chmod(0o444)
        path.parent.chmod(0o777)
        on_opening, value, on_writing = output(start(READ_ONLY, path)).splitlines()
        assert "read-only" in on_opening
        assert value == "1"
        assert "read-only" in on_writing
        assert path.read_bytes() == before


FILL = """
import json, resource, sys, anyio
from statebus import Message, StateBus
from statebus.errors import StoreError

async def main():
    async with StateBus(sys.argv[1]) as bus:
        session, stored = bus.session("s"), 0
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, most))
        try:
            while stored < 1000:
                await session.add_message(Message.user("x" * 5000))
                stored += 1
        except StoreError as error:
            seen = len((await session.snapshot()).messages)
            print(json.dumps([type(error).__name__, str(error), stored, seen]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        await session.add_message(Message.user("room again"))

anyio.run(main, backend=sys.argv[2])
"""


async def test_a_full_disk_fails_one_write_and_loses_none(path, anyio_backend):
    with children() as start:
        kind, message, stored, seen = json.loads(output(start(FILL, path, anyio_backend)))
    assert kind == "StoreError"
    assert "disk is full" in message
    assert seen == stored > 0
    async with StateBus(path) as bus:
        texts = [one.text for one in (await bus.session("s").snapshot()).messages]
    assert texts == ["x" * 5000] * stored + ["room again"]
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


CREATE_AND_WRITE = """
import sys, anyio
from statebus import StateBus

async def main(path):
    async with StateBus(path) as bus:
        session = bus.session("s")
        for n in range(10):
            await session.update(lambda s: s.set_variable("n", s.variables.get("n", 0) + 1))

for path in sys.argv[1:]:
    print(flush=True)
    input()
    anyio.run(main, path)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_eight_processes_create_one_database_at_once(tmp_path):
    paths = [tmp_path / f"{n}.db" for n in range(3)]
    with children() as start:
        workers = [start(CREATE_AND_WRITE, *paths) for _ in range(8)]
        for _ in paths:
            start_together(*workers)
        for worker in workers:
            output(worker)
    for path in paths:
        async with StateBus(path) as bus:
            assert (await bus.session("s").snapshot()).variables == {"n": 80}


RACE = """
import sys, anyio
from statebus.stores import Append, store_for

async def main(path, id, ids):
    async with store_for(path) as store:
        print(flush=True)
        input()
        # Each writes flat out until all have had their share, so a starved one never ends.
        for seq in range(10**9):
            await store.append([Append(id, "log", seq, [b"x"], 1, seq, 1.0)])
            if seq % 50 == 0 and sum(h.seq > 200 for h in (await store.heads(ids)).values()) == 4:
                return

anyio.run(main, *sys.argv[1:])
"""


def test_no_process_starves_while_others_write_flat_out(path):
    with children() as start:
        workers = [start(RACE, path, id, "abcd") for id in "abcd"]
        start_together(*workers)
        for worker in workers:
            output(worker)
    [(least, most)] = run_sql(path, "SELECT min(seq), max(seq) FROM statebus_sessions")
    assert 200 < least <= most < 50 * least


async def test_reads_go_on_while_a_write_waits_for_another_connection(path):
    async with SQLiteStore(path) as store:
        await store.append([adding("s")])
        with connect(path) as other, anyio.fail_after(20):
            other.execute("BEGIN IMMEDIATE")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.append, [adding("s", 1)])
                await anyio.wait_all_tasks_blocked()
                assert (await store.read("s", 0, 5)).seq == 1
                other.execute("COMMIT")
        assert (await store.read("s", 0, 5)).seq == 2


async def test_a_lock_that_is_never_released_times_out(path):
    async with SQLiteStore(path, timeout=0.05) as store:
        with connect(path) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreUnavailableError, match="stayed locked"):
                await store.append([adding("s")])
        assert await store.append([adding("s")]) == [True]


async def test_leases_that_wait_together_share_a_commit(path):
    async with SQLiteStore(path) as store:
        wal = Path(f"{path}-wal")
        with connect(path) as other:
            other.execute("BEGIN IMMEDIATE")
            before = wal.stat().st_size
            async with anyio.create_task_group() as tasks:
                for n in range(500):
                    tasks.start_soon(store.lease, f"s{n}", "owner", 60)
                await anyio.wait_all_tasks_blocked()
                other.execute("COMMIT")
        assert run_sql(path, "SELECT count(*) FROM statebus_leases") == [(500,)]
        assert wal.stat().st_size - before < 50 * 4096  # Each commit adds a page at least.


async def test_a_bad_job_fails_none_that_waited_with_it(path):
    outcomes = []

    async def use(id):
        try:
            outcomes.append(await store.lease(id, "owner", 60) and not await store.read(id, 0, 1))
        except InvalidValueError:
            outcomes.append(False)

    async with SQLiteStore(path) as store, anyio.create_task_group() as tasks:
        for id in ["a", "b", "\ud800", "c", "d"]:
            tasks.start_soon(use, id)
    assert sorted(outcomes) == [False, True, True, True, True]


async def test_tampered_rows_are_read_as_bytes_with_their_own_seq(path):
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, *[b"ok"] * 6)])
        for seq, value in {1: "NULL", 2: "'é'", 3: "17", 4: "CAST(x'ff00fe' AS TEXT)"}.items():
            run_sql(path, f"UPDATE statebus_records SET record = {value} WHERE seq = {seq}")
        run_sql(path, "DELETE FROM statebus_records WHERE seq = 5")
        page = await store.read("s", 0, 10)
    assert page.seq == 6
    assert page.records == [(1, b""), (2, "é".encode()), (3, b"17"), (4, b"\xff\0\xfe"), (6, b"ok")]


async def test_a_page_larger_than_one_sqlite_value_is_still_read(path, monkeypatch):
    class Small(sqlite3.Connection):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)

    monkeypatch.setattr(sqlite3, "connect", Small)
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, b"a" * 6000, b"b" * 6000)])
        assert (await store.read("s", 0, 5)).records == [(1, b"a" * 6000), (2, b"b" * 6000)]


async def test_deletion_leaves_no_row_and_no_text_in_the_file(path):
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, b"private " * 2000, labels=["a"])])
        await store.write_checkpoint("s", "log", b"private")
        await store.lease("s", "owner", 60)
        await store.delete("s")
    tables = run_sql(path, "SELECT name FROM sqlite_master WHERE type = 'table'")
    assert [t for (t,) in tables if run_sql(path, f"SELECT 1 FROM {t}")] == ["statebus_meta"]
    assert b"private" not in b"".join(contents(path.parent).values())


async def test_the_file_stays_under_its_share_of_the_text(path):
    async def write(session):
        for _ in range(40):
            await session.add_message(Message.user("x" * 500))

    async with StateBus(path) as bus, anyio.create_task_group() as tasks:
        for n in range(50):
            tasks.start_soon(write, bus.session(f"s{n}"))
    assert path.stat().st_size < 1.6 * 50 * 40 * 500


async def test_the_write_ahead_log_stays_short_with_two_writers(path):
    link, sizes = path.with_name("link.db"), []

    async def write(store, id):
        for seq in range(150):
            await store.append([adding(id, seq, b"x" * 100_000)])
            sizes.append(os.path.getsize(f"{path}-wal"))

    link.symlink_to(path)
    async with SQLiteStore(link) as a, SQLiteStore(link) as b, anyio.create_task_group() as tasks:
        tasks.start_soon(write, a, "a")
        tasks.start_soon(write, b, "b")
    assert max(sizes) < 10_000_000 < path.stat().st_size
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_closing_ends_every_thread_and_the_store_can_open_again(path):
    store, threads = SQLiteStore(path), our_threads()
    for seq in range(2):
        async with store:
            assert await store.append([adding("s", seq)]) == [True]
            with anyio.CancelScope() as scope:
                await store.listen(lambda _, scope=scope: scope.cancel())
            with pytest.raises(MisuseError, match="already open"):
                await store.open()
        assert our_threads() == threads
        assert os.listdir(path.parent) == ["chat.db"]
    with pytest.raises(MisuseError, match="not open"):
        await store.read("s", 0, 1)


async def test_subscribers_commits_name_no_session_as_moved(tmp_path):
    heard = []
    async with SQLiteStore(tmp_path / "s.db", poll_interval=0.001) as store:
        await store.append([adding("a")])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.listen, heard.append)
            await until(lambda: heard)
            await store.add_subscriber("n", False)
            [place] = await store.progress("n", ["a"])
            await store.advance("n", [(place, place._replace(seq=1))])
            await store.attend("n", "worker", 5)
            await anyio.sleep(0.05)
            await store.append([adding("b")])
            await until(lambda: "b" in heard)
            await store.append([adding("b", 1)])
            await until(lambda: heard.count("b") == 2)
            tasks.cancel_scope.cancel()
        assert heard == [None, "b", "b"]
        # Only those commits went without a sync.
        setting = await store._writer.call(
            lambda db, _: [db.execute("PRAGMA synchronous").fetchall()]
        )
        assert setting == [(2,)]
