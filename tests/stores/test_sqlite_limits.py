"""How much a SQLite store reads at once, how many statements it needs, and how long it waits."""

import itertools
import sqlite3
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from statebus.errors import SetupError, StoreUnavailableError
from statebus.stores._base import PAGE_BYTES
from statebus.stores.sqlite import SQLiteStore, _file, _pages, _threads
from tests.stores.support import adding
from tests.stores.test_sqlite import connect, run_sql

pytestmark = pytest.mark.anyio

MIB = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.db"


@pytest.fixture
def statements(monkeypatch):
    seen, connect = [], sqlite3.connect

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(seen.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


def bytes_read():
    if not (counters := Path("/proc/self/io")).exists():
        pytest.skip("needs Linux's count of the bytes that a process has read")
    return int(counters.read_text().split()[1])


async def test_a_read_loads_no_record_that_it_does_not_return(path):
    async with SQLiteStore(path) as store:
        await store.append([stored := adding("s", 0, *[b"x" * 3 * MIB] * 8)])
    async with SQLiteStore(path) as store:
        before = bytes_read()
        page = await store.read("s", 8, 100)
        assert (page.records, page.commit_before) == ([], stored.commit_id)
        assert bytes_read() - before < MIB
        assert [seq for seq, _ in (await store.read("s", 0, 100)).records] == [1, 2]
        assert bytes_read() - before < 7 * MIB


async def test_reads_that_are_served_together_share_a_bound(path):
    async with SQLiteStore(path) as store:
        await store.append([adding("s", 0, *[bytes([n]) * 2**16 for n in range(100)])])
    with connect(path) as db:
        *pages, none, empty = _pages.read(db, [("s", 1, 100)] * 62 + [("t", 1, 9), ("s", 101, 200)])
    assert (none, empty.records) == (None, [])
    sizes = [sum(len(record) for _, record in page.records) for page in pages]
    assert min(sizes) > 0 and sum(sizes) <= 4 * PAGE_BYTES + 62 * 2**16
    assert pages[0].records == [(n + 1, bytes([n]) * 2**16) for n in range(len(pages[0].records))]


async def test_a_page_with_a_tampered_record_is_bounded_too(path):
    async with SQLiteStore(path) as store:
        await store.append([stored := adding("s", 0, b"", *[b"x" * 3 * MIB] * 3)])
        run_sql(path, "UPDATE statebus_records SET record = 'é' WHERE seq = 1")
        page = await store.read("s", 0, 100)
    assert ([seq for seq, _ in page.records], page.commit_last) == ([1, 2, 3], stored.commit_id)


@pytest.mark.parametrize(("ids", "most"), [("a", 4), ("abc", 5)])
async def test_checking_the_last_commit_takes_no_statement_of_its_own(path, statements, ids, most):
    async with SQLiteStore(path) as store:
        await store.append(first := [adding(id) for id in ids])
        second = [adding(id, 1) for id in ids]
        for earlier, later in zip(first, second, strict=True):
            later.commit_before = earlier.commit_id
        statements.clear()
        assert all(await store.append(second))
        # BEGIN and COMMIT are two of them. SQLite reports a statement again as it enters a trigger.
        assert len(list(itertools.groupby(statements))) == most


async def test_each_waiting_write_gets_one_timeout_from_when_it_was_made(path, monkeypatch):
    now, failed = 0.0, {}
    clock = SimpleNamespace(monotonic=lambda: now, sleep=time.sleep)
    for module in (_file, _threads):
        monkeypatch.setattr(module, "time", clock)

    async def write(id):
        with pytest.raises(StoreUnavailableError, match="timeout=30"):
            await store.append([adding(id)])
        failed[id] = now

    async with SQLiteStore(path) as store, anyio.create_task_group() as tasks:
        with connect(path) as other, anyio.fail_after(20):
            other.execute("BEGIN IMMEDIATE")
            for now, id in [(0, "a"), (10, "b"), (20, "c")]:  # noqa: B007
                tasks.start_soon(write, id)
                await anyio.wait_all_tasks_blocked()
            for now in (31, 41, 51):
                while now not in failed.values():
                    await anyio.sleep(0.01)
    assert failed == {"a": 31, "b": 41, "c": 51}


async def test_a_long_poll_interval_does_not_hold_up_the_end_of_listening(path):
    async with SQLiteStore(path, poll_interval=3600) as store, anyio.create_task_group() as tasks:
        heard = anyio.Event()
        tasks.start_soon(store.listen, lambda _: heard.set())
        await heard.wait()
        await anyio.sleep(0.05)
        tasks.cancel_scope.cancel()
    assert not [thread for thread in threading.enumerate() if "sqlite-watcher" in thread.name]


@pytest.mark.parametrize("name", ["timeout", "poll_interval"])
@pytest.mark.parametrize("value", [-1, float("nan"), "5", None])
def test_a_time_that_is_no_time_is_refused(path, name, value):
    with pytest.raises(SetupError, match=f"{name}: expected a number of seconds"):
        SQLiteStore(path, **{name: value})
