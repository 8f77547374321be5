"""SQLite's locks belong to the process. A stray close drops them, and a forked child has none."""

import os
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from statebus.blocking import StateBus
from statebus.errors import InvalidValueError
from statebus.stores.sqlite import _locks
from tests.stores.support import children, output, start_together

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks, and fork")

PRELUDE = """
import os, shutil, signal, sys, threading, warnings
from statebus.blocking import StateBus
from statebus.errors import MisuseError

warnings.simplefilter("ignore", DeprecationWarning)
path = sys.argv[1]

def count(bus, name, times):
    for _ in range(times):
        bus.session(name).update(lambda s: s.set_variable("n", s.variables.get("n", 0) + 1))

def pause():
    print(flush=True)
    input()
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "chat.db"


def visit(path):
    """Open, write and close the file. A visitor that is alone deletes the write-ahead log."""
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        db.executescript("CREATE TABLE IF NOT EXISTS visits (n); INSERT INTO visits VALUES (1)")


def counts(path):
    visit(path)
    with StateBus(path) as bus:
        return {info.id: bus.session(info.id).snapshot().variables["n"] for info in bus.sessions()}


def visit_at_each_pause(path, script, *args):
    with children() as start:
        worker = start(PRELUDE + script, path, *args)
        while worker.stdout.readline():
            visit(path)
            print(file=worker.stdin, flush=True)
        return worker.wait()


@pytest.mark.parametrize(
    "stray",
    [
        "open(path).close()",
        "shutil.copytree(os.path.dirname(path), os.path.dirname(path) + '.copy')",
        "os.link(path, path + '2'); bus.session('s').read_file(path + '2', encoding='latin-1')",
        "StateBus(path).close(); open(path).close(); open(path + '-shm').close()",
    ],
    ids=["open", "copytree", "read_file", "second bus"],
)
def test_no_write_is_lost_after_other_code_has_closed_the_file(path, stray):
    script = f"""
bus = StateBus(path)
count(bus, "s", 1)
{stray}
pause()
count(bus, "s", 20)
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert visit_at_each_pause(path, script) == -signal.SIGKILL
    assert counts(path) == {"s": 21}


def test_two_workers_never_write_at_once_while_their_files_are_being_closed(path):
    script = """
def close_for_ever():
    while True:
        for suffix in ("", "-shm", "-wal"):
            open(path + suffix).close()

with StateBus(path) as bus:
    pause()
    threading.Thread(target=close_for_ever, daemon=True).start()
    count(bus, sys.argv[2], 150)
    os._exit(0)
"""
    with children() as start:
        workers = [start(PRELUDE + script, path, name) for name in "ab"]
        start_together(*workers)
        for worker in workers:
            output(worker)
    assert counts(path) == {"a": 150, "b": 150}


def test_closing_a_store_leaves_the_locks_of_the_apps_own_connection(path):
    script = """
import sqlite3
with StateBus(path) as bus:
    mine = sqlite3.connect(path, isolation_level=None)
    mine.execute("CREATE TABLE mine (n)")
pause()
mine.execute("INSERT INTO mine VALUES (1)")
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert visit_at_each_pause(path, script) == -signal.SIGKILL
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT n FROM mine").fetchall() == [(1,)]


def test_spare_descriptors_are_used_again_and_closed_at_last(path):
    def descriptors():
        with os.scandir("/proc/self/fd") as entries:
            return sum(str(path) in os.readlink(entry.path) for entry in entries)

    with StateBus(path):
        seen = []
        for _ in range(4):
            StateBus(path).close()
            seen.append(descriptors())
    assert len(set(seen)) == 1
    assert (descriptors(), os.listdir(path.parent)) == (0, ["chat.db"])


@pytest.mark.parametrize("suffix", ["", "-shm"])
def test_without_such_locks_read_file_refuses_the_open_store(path, monkeypatch, suffix):
    monkeypatch.setattr(_locks, "_is_supported", lambda: False)
    link = path.with_name("notes.txt")
    with StateBus(path) as bus:
        bus.session("s").set_variable("n", 1)
        link.hardlink_to(f"{path}{suffix}")
        with pytest.raises(InvalidValueError, match="belongs to an open SQLite store"):
            bus.session("s").read_file(link, encoding="latin-1")
    with StateBus() as bus:
        assert bus.session("s").read_file(link, encoding="latin-1")


@pytest.mark.parametrize("opens", ["before", "after"])
def test_a_child_keeps_its_writes_whenever_its_parent_closes(path, opens):
    script = """
ready, closed = os.pipe(), os.pipe()
with StateBus(path) as bus:
    count(bus, "parent", 1)
    if not os.fork():
        own = StateBus(path) if sys.argv[2] == "before" else None
        os.write(ready[1], b".")
        os.read(closed[0], 1)
        own = own or StateBus(path)
        count(own, "child", 1)
        pause()
        count(own, "child", 20)
        pause()
        os.kill(os.getpid(), signal.SIGKILL)
    os.read(ready[0], 1)
    count(bus, "parent", 1)
os.write(closed[1], b".")
os.wait()
"""
    assert visit_at_each_pause(path, script, opens) == 0
    assert counts(path) == {"parent": 2, "child": 21}


def test_forks_in_the_middle_of_the_parents_writes_lose_none(path):
    script = """
with StateBus(path) as bus:
    def write():
        with bus.session("children").follow():
            while not stop.is_set():
                count(bus, "parent", 1)
                written.append(1)

    stop, written = threading.Event(), []
    thread = threading.Thread(target=write)
    thread.start()
    for _ in range(12):
        if not os.fork():
            with StateBus(path) as own:
                count(own, "children", 3)
            os._exit(0)
        assert os.wait()[1] == 0
    stop.set()
    thread.join()
print(len(written))
"""
    with children() as start:
        written = int(output(start(PRELUDE + script, path)))
    assert counts(path) == {"parent": written, "children": 36}


def test_a_child_is_refused_what_it_inherits_and_its_exit_harms_nothing(path):
    script = """
import anyio
from statebus.stores import store_for

async def use():
    try:
        await store.read("parent", 0, 1)
    except MisuseError as error:
        assert "before this process was forked" in str(error)
        await store.close()
        return 7

bus, store = StateBus(path), store_for(path)
anyio.run(store.open)
count(bus, "parent", 1)
if not os.fork():
    try:
        count(bus, "parent", 1)
    except MisuseError as error:
        assert "before this process was forked" in str(error)
        sys.exit(anyio.run(use))
    sys.exit(1)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
open(path).close()
pause()
count(bus, "parent", 20)
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert visit_at_each_pause(path, script) == -signal.SIGKILL
    assert counts(path) == {"parent": 21}


def test_a_fork_that_skips_pythons_hooks_is_refused_the_file(path):
    script = """
import anyio, ctypes, time
from statebus.stores import store_for

store = store_for(path)
anyio.run(store.open)
time.sleep(0.2)  # Such a child can run only if no other thread was waiting for the GIL.
if not ctypes.PyDLL(None).fork():
    try:
        anyio.run(store_for(path).open)
    except MisuseError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    with children() as start:
        assert "Open it only after the fork" in output(start(PRELUDE + script, path))
