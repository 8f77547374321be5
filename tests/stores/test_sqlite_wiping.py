"""What is erased or deleted leaves the bytes of a SQLite file and of its WAL."""

import random
import sqlite3
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest

from statebus import Message, StateBus
from statebus.stores import Rewrite
from statebus.stores.sqlite import SQLiteStore, _store, _wal
from tests.stores.support import adding, children

pytestmark = pytest.mark.anyio

SECRET = "hunter2-hunter2"
FOLLOWER = """
import sys, anyio
from statebus import StateBus

async def main():
    async with StateBus(sys.argv[1]) as bus, bus.session("other").follow() as feed:
        print(flush=True)
        async for _ in feed:
            pass

anyio.run(main)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.db"


def on_disk(path):
    """Read in another process, since closing the file here would drop this one's locks."""
    return subprocess.run(["cat", path, f"{path}-wal"], capture_output=True, check=True).stdout


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("how", ["erase", "delete", "expire"])
async def test_the_text_leaves_the_file_while_another_process_has_it_open(path, how, is_packed):
    async with StateBus(store := SQLiteStore(path)) as bus:
        with children() as start:
            follower = start(FOLLOWER, path)
            follower.stdout.readline()
            session = bus.session("s")
            file = await session.attach(SECRET.encode() * 100_000, name="keys.txt")
            await session.add_message(Message.user([SECRET * 1000, file], id="m"))
            for n in range(30):
                await bus.session(("s", "other")[n % 2]).add_message(Message.user("Stays " * 50))
                if n == 10:
                    await session.replace_message(Message.user(SECRET, id="m"))
            traces = [SECRET.encode()]
            if is_packed:
                assert await store.pack(0, 1) == 1
                with closing(sqlite3.connect(path)) as db:
                    [(pack,)] = db.execute("SELECT data FROM statebus_packs")
                traces.append(pack[:64])
            assert all(trace in on_disk(path) for trace in traces)
            if how == "expire":
                assert await store.expire(0, 1) == ["s"]
            else:
                await (session.erase("m") if how == "erase" else session.delete())
            assert [trace in on_disk(path) for trace in traces] == [False] * len(traces)
            assert b"Stays" in on_disk(path) and follower.poll() is None


async def test_an_unused_upload_leaves_the_file(path):
    async with SQLiteStore(path) as store:
        await store.write_chunk("s", "f", 0, SECRET.encode())
        await store.settle_links("s", [], ["f"], 0)
        assert SECRET.encode() not in on_disk(path)


@pytest.mark.parametrize("how", ["rewrite", "delete"])
async def test_after_a_long_read_any_worker_finishes_the_job(path, monkeypatch, how):
    monkeypatch.setattr(_store, "_WIPE_PATIENCE", 0.05)
    async with SQLiteStore(path) as other:
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            async with SQLiteStore(path) as store:
                await store.append([adding("s", 0, SECRET.encode())])
                reader.execute("BEGIN")
                reader.execute("SELECT * FROM statebus_records").fetchall()
                changes = Rewrite([(1, b"")])
                assert await (
                    store.delete("s") if how == "delete" else store.rewrite(adding("s", 1), changes)
                )
                assert await store.append([adding("t")]) == [True]
            await other.pack(3600, 1)
            assert SECRET.encode() in on_disk(path)
            reader.rollback()
            await other.pack(3600, 1)
            assert SECRET.encode() not in on_disk(path)


async def test_the_wal_is_cleared_while_others_write_and_read(path, monkeypatch):
    monkeypatch.setattr(_store, "_WIPE_PATIENCE", 30)

    async def keep_busy(store, id):
        for seq in range(10**6):
            assert await store.append([adding(id, seq)]) == [True]
            await store.read(id, 0, 100)

    async with (
        SQLiteStore(path) as store,
        SQLiteStore(path) as other,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(keep_busy, store, "a")
        tasks.start_soon(keep_busy, other, "b")
        for _ in range(5):
            await store.write_chunk("s", "f", 0, SECRET.encode())
            await store.delete("s")
            assert SECRET.encode() not in on_disk(path)
        tasks.cancel_scope.cancel()
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_reclaiming_removes_the_copies_that_moved_rows_leave_and_shrinks_the_file(path):
    rng, ids = random.Random(0), [f"s{n}" for n in range(20)]
    async with SQLiteStore(path) as store, SQLiteStore(path) as other:
        for seq in range(200):
            texts = [(SECRET.encode() + b" " * rng.randrange(300)) for _ in ids]
            await store.append([adding(id, seq, text) for id, text in zip(ids, texts, strict=True)])
        await store.append([adding("kept", 0, b"Stays")])
        for id in rng.sample(ids, len(ids)):
            await store.delete(id)
        size = len(on_disk(path))
        await store.reclaim()
        assert SECRET.encode() not in on_disk(path) and len(on_disk(path)) < size / 4
        assert (await other.read("kept", 0, 1)).records == [(1, b"Stays")]


async def test_wiping_keeps_a_user_version_that_the_application_sets_meanwhile(path, monkeypatch):
    def migrate(seconds):
        versions.append(len(versions) + 1)
        with closing(sqlite3.connect(path, isolation_level=None)) as application:
            application.execute(f"PRAGMA user_version = {versions[-1]}")

    versions = []
    async with SQLiteStore(path).sql_database() as database:
        await database.write([("CREATE TABLE notes (n)", ())])
        monkeypatch.setattr(_wal, "time", SimpleNamespace(sleep=migrate, monotonic=time.monotonic))
        await database.wipe()
        assert await database.read("PRAGMA user_version") == [(versions[-1],)]
