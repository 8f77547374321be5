"""The sink as a durable subscriber: other processes' writes, and removing what was deleted."""

import shutil
import socket
import subprocess
import sys

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import InvalidValueError, SetupError
from statebus.plugins import JsonlSink
from statebus.stores import MemoryStore
from tests.conftest import ROOT
from tests.plugins.support import running, until

pytestmark = pytest.mark.anyio
IDS = [f"s{n}" for n in range(20)]


class StoreWithoutSubscribers(MemoryStore):
    keeps_subscribers = False


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "logs"


def files(folder):
    return sorted(str(path.relative_to(folder)).split(".")[0] for path in folder.rglob("*.jsonl"))


def lines(folder):
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl"))


async def write(bus, *ids):
    for session_id in ids:
        await bus.session(session_id).add_message(Message.user("Hello"))


async def test_each_folder_gets_all_that_another_bus_writes(target, tmp_path):
    one, two = tmp_path / "1" / "logs", tmp_path / "2" / "logs"
    sinks = JsonlSink(one), JsonlSink(two), JsonlSink(two)
    async with running(target, *sinks) as bus, running(target) as other:
        await write(other, *IDS)
        await bus.drain()
        assert files(one) == files(two) == sorted(IDS)
        assert await sinks[0].read("s7") == await other.session("s7").history()
        assert len(await bus.subscribers()) == 2


@pytest.mark.embedded
async def test_hosts_with_the_same_path_do_not_divide_the_sessions(target, folder, monkeypatch):
    for host in "one", "two", "one":
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        async with running(target, JsonlSink(folder)) as bus:
            names = [info.name.split(":")[:3] for info in await bus.subscribers()]
    assert names == [["jsonlsink", "one", "logs"], ["jsonlsink", "two", "logs"]]


@pytest.mark.embedded
async def test_a_drain_covers_own_writes_although_another_worker_has_their_share(target, folder):
    async with running(target, JsonlSink(folder)) as first:
        await first.drain()
        async with running(target, JsonlSink(folder)) as second:
            await write(second, *IDS)
            await second.drain()
            assert lines(folder) == len(IDS)


KILLED = """
import os, sys
from statebus.blocking import StateBus
from statebus.plugins import JsonlSink

with StateBus(sys.argv[1], plugins=[JsonlSink(sys.argv[2])], lease=600) as bus:
    bus.drain()
    os._exit(0)
"""


async def test_opening_waits_for_no_dead_worker(folder, tmp_path):
    store = tmp_path / "bus.db"
    subprocess.run([sys.executable, "-c", KILLED, store, folder], cwd=ROOT, check=True)
    async with running(store) as bus:
        await write(bus, *IDS)
    async with running(store, JsonlSink(folder)):
        assert lines(folder) == len(IDS)


@pytest.mark.parametrize("store", [MemoryStore, StoreWithoutSubscribers])
async def test_opening_mends_files_that_were_lost_or_cut_after_they_were_written(store, folder):
    store, sink = store(), JsonlSink(folder)
    async with running(store, sink) as bus:
        await write(bus, "a", "a", "b")
    whole = sink.path("a").read_bytes()
    sink.path("a").write_bytes(whole[:-9])
    sink.path("b").unlink()
    for _ in "damaged", "emptied":
        async with running(store, JsonlSink(folder)):
            assert (sink.path("a").read_bytes(), lines(folder)) == (whole, 3)
        shutil.rmtree(folder)


@pytest.mark.embedded
async def test_without_backfill_only_own_sessions_are_copied(target, folder):
    async with running(target, JsonlSink(folder, backfill=False)) as bus, running(target) as other:
        await write(other, "theirs")
        await write(bus, "ours")
        await bus.drain()
        assert files(folder) == ["ours"]


@pytest.mark.parametrize("backfill", [True, False])
async def test_a_deleted_sessions_files_are_removed_when_asked(target, folder, backfill):
    def sink():
        return JsonlSink(folder, backfill=backfill, remove_deleted=True)

    async with running(target, JsonlSink(folder, backfill=False)) as bus:
        for name in "a", "ab":
            await write(bus, name)
            await bus.drain()
            await bus.session(name).delete()
            await write(bus, name)
    async with running(target, sink()) as bus:
        await write(bus, "b", "c")
        await bus.drain()
        assert files(folder) == ["a", "ab", "b", "c", "replaced/a", "replaced/ab"]
        await bus.session("a").delete()
        await bus.drain()
        assert files(folder) == ["ab", "b", "c", "replaced/ab"]
    async with running(target, catch_up_timeout=0.01) as other:
        for name in "bc":
            await other.session(name).delete()
        await write(other, "c")
    async with running(target, sink()) as bus:
        await bus.drain()
        assert files(folder) == ["ab", "c", "replaced/ab"]
        assert await sink().read("c") == await bus.session("c").history()


@pytest.mark.embedded
async def test_an_expired_sessions_file_is_removed(target, folder):
    async with running(target, JsonlSink(folder, remove_deleted=True)) as bus:
        await write(bus, "a")
        await bus.drain()
        assert files(folder) == ["a"]
        async with running(target, ttl=0.05):
            await until(lambda: not files(folder))


@pytest.mark.embedded
async def test_deletions_that_race_with_the_copying_leave_no_file(target, folder):
    async def churn(bus, name):
        for _ in range(5):
            await write(bus, name, name)
            await bus.session(name).delete()

    def opened():
        return running(target, JsonlSink(folder, remove_deleted=True), catch_up_timeout=0.001)

    async with opened() as one, opened() as two, anyio.create_task_group() as tasks:
        for n, name in enumerate(IDS):
            tasks.start_soon(churn, one if n % 2 else two, name)
    assert files(folder) == []


async def test_removing_is_refused_where_it_cannot_be_promised(folder):
    with pytest.raises(InvalidValueError, match="remove_deleted: expected True or False"):
        JsonlSink(folder, remove_deleted="no")
    sink = JsonlSink(folder, remove_deleted=True)
    with pytest.raises(SetupError, match="Durable subscribers need"):
        await StateBus(StoreWithoutSubscribers(), plugins=[sink]).__aenter__()
