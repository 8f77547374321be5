"""What the plugins other than the catalog do about an erasure."""

import logging
import shutil
import subprocess
import sys

import pytest

from statebus import Message, StateBus
from statebus.plugins import AutoCompact, EventLogger, JsonlSink, TokenCounter, _logfile
from statebus.stores import MemoryStore
from tests.conftest import ROOT
from tests.plugins.support import running

pytestmark = pytest.mark.anyio
SECRET = "xq7zebracorn"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "logs"


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if SECRET.encode() in path.read_bytes())


async def tell(session):
    await session.add_message(Message.user("Hello"))
    await session.add_message(Message.user(SECRET, id="oops"))
    await session.add_message(Message.user("Bye"))


@pytest.mark.parametrize("backfill", [True, False])
@pytest.mark.parametrize("eraser", ["this bus", "another", "another, earlier"])
async def test_the_sink_purges_its_files(target, folder, backfill, eraser):
    sink = JsonlSink(folder, backfill=backfill)
    async with running(target) as other:
        async with running(target, sink) as bus:
            await tell(bus.session("alice"))
            await bus.session("alice").fork("fork")
            await bus.drain()
            assert holders(folder) == ["alice.jsonl", "fork.jsonl"]
            if eraser != "another, earlier":
                await (bus if eraser == "this bus" else other).session("alice").erase("oops")
                await bus.drain()
                assert holders(folder) == []
        await other.session("alice").erase("oops")
        await tell(other.session("bob"))
        await other.session("bob").erase("oops")
    async with running(target, sink) as bus:
        await bus.drain()
        assert holders(folder) == []
        assert sink.path("bob").exists() == backfill
        assert await sink.read("alice") == await bus.session("alice").history()
        async with StateBus() as new:
            await new.session("alice").restore(await sink.read("alice"))
            state = await new.session("alice").snapshot()
    assert [message.text for message in state.messages] == ["Hello", "", "Bye"]


async def test_copies_of_the_erased_log_go_and_those_of_earlier_logs_stay(folder):
    sink = JsonlSink(folder)
    async with running(None, sink) as bus:
        session = bus.session("alice")
        await session.add_message(Message.user("An earlier log"))
        await session.delete()
        await tell(session)
        await bus.drain()
        (earlier,) = (folder / "replaced").iterdir()
        shutil.copy(sink.path("alice"), folder / "replaced" / "alice.1.jsonl")
        await session.erase("oops")
    assert holders(folder) == [] and list((folder / "replaced").iterdir()) == [earlier]


async def test_a_file_is_cut_if_its_log_is_deleted_before_it_can_be_read_again(folder):
    sink = JsonlSink(folder)
    async with running(None, sink) as bus, running(None) as elsewhere:
        await tell(session := elsewhere.session("alice"))
        _logfile.append(sink.path("alice"), None, await session.history())
        await session.erase("oops")
        await sink._copy((await session.history())[-1])
        assert await bus.session("alice").info() is None
        assert await sink.read("alice") == await session.history(0, 1)


async def test_a_writer_that_opened_the_old_file_or_read_the_old_log_adds_nothing(folder):
    sink = JsonlSink(folder)
    async with running(None, sink) as bus:
        await tell(session := bus.session("alice"))
        await bus.drain()
        first, *stale = await session.history()
        with sink.path("alice").open("a+b") as old:
            await session.erase("oops")
            await bus.drain()
            assert not _logfile._take(old, sink.path("alice"))
        _logfile.append(sink.path("alice"), _logfile.Mark.of(first), stale)
    assert holders(folder) == []


KILLED = """
import asyncio, os, sys
from statebus import StateBus
from statebus.plugins import JsonlSink

async def main():
    os.fsync = lambda file: os._exit(9)
    async with StateBus(sys.argv[1], plugins=[JsonlSink(sys.argv[2])], lease=0.5) as bus:
        await bus.session("alice").erase("oops")

asyncio.run(main())
"""


async def test_a_crash_in_a_rewrite_leaves_the_old_file_for_the_next_start(tmp_path, folder):
    store, sink = str(tmp_path / "bus.db"), JsonlSink(folder)
    async with running(store, sink) as bus:
        await tell(bus.session("alice"))
    old = await sink.read("alice")
    assert subprocess.run([sys.executable, "-c", KILLED, store, folder], cwd=ROOT).returncode == 9
    assert await sink.read("alice") == old
    async with running(store, sink) as bus:
        assert await sink.read("alice") == await bus.session("alice").history()
    assert holders(folder) == [] and [path.name for path in folder.iterdir()] == ["alice.jsonl"]


async def test_a_budget_counts_what_is_left():
    over = []
    counter = TokenCounter(40, lambda id, total: over.append(total))
    async with running(None, counter) as bus:
        session = bus.session("alice")
        await session.add_message(Message.user("x" * 50, id="oops"))
        await bus.drain()
        await session.erase("oops")
        left = (await counter.totals("alice")).total
        for _ in range(2):
            await session.add_message(Message.user("x" * 25))
    assert left < 10 and over == [50, left + 50]


async def test_the_next_summary_lacks_what_was_erased_and_names_files():
    async with running(MemoryStore(), AutoCompact(threshold=2000, keep=1)) as bus:
        session = bus.session("alice")
        await session.add_message(Message.user([await session.attach(b"", name="plan.pdf")]))
        await tell(session)
        await session.add_message(Message.user("x" * 2000))
        await bus.drain()
        assert SECRET in (await session.snapshot()).summary.text
        await session.erase("oops")
        await session.add_message(Message.user("And now?"))
        await bus.drain()
        text = (await session.snapshot()).summary.text
    assert "Hello" in text and "plan.pdf" in text and SECRET not in text


async def test_an_erasure_is_logged(caplog):
    with caplog.at_level(logging.INFO, "statebus.events"):
        async with running(None, EventLogger()) as bus:
            await tell(bus.session("alice"))
            await bus.session("alice").erase("oops")
    assert caplog.messages[-1] == "content_erased session_id='alice' seq=4 message_ids=('oops',)"
