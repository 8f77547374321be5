import fcntl
import functools
import json
import os
import re
import subprocess
import sys
from datetime import date

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import FormatError, NotFoundError, SetupError, StoreError
from statebus.events import Event
from statebus.plugins import AutoCompact, EventLogger, JsonlSink, TokenCounter
from statebus.plugins._support import Recent
from statebus.plugins.otel import OpenTelemetry
from tests.conftest import ROOT
from tests.plugins.support import running

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


@pytest.fixture
def sink(tmp_path):
    return JsonlSink(tmp_path / "logs")


def events_in(path):
    return [Event.from_dict(json.loads(line)) for line in path.read_text("utf-8").splitlines()]


async def say(bus, *texts):
    for text in texts:
        await bus.session("a").add_message(Message.user(text))
    await bus.drain()
    return await bus.session("a").history()


async def test_a_session_is_restored_from_its_file_and_goes_on_in_it(target, sink):
    async with running(target, sink) as bus:
        await bus.session("a").set_variable("exact", [2**70, date(2026, 1, 31), b"\0"])
        log = await say(bus, "one\u2028line\x85\n", "猫" * 20_000)
        state = await bus.session("a").snapshot()
    assert events_in(sink.folder / "a.jsonl") == log
    async with running(None, JsonlSink(sink.folder)) as bus:
        await bus.session("a").restore(await sink.read("a"))
        assert await bus.session("a").snapshot() == state
        log = await say(bus, "more")
    assert events_in(sink.path("a")) == log
    assert os.listdir(sink.folder) == ["a.jsonl"]


async def test_a_file_cut_at_any_byte_is_read_and_then_mended(sink):
    async with running(None, sink) as bus:
        await say(bus, "猫", "é")
        whole = sink.path("a").read_bytes()
        log = await sink.read("a")
    for size in range(0, len(whole), 7):
        sink.path("a").write_bytes(whole[:size])
        assert await sink.read("a") == log[: whole[: size + 1].count(b"\n")]
        async with running(None, JsonlSink(sink.folder)) as bus:
            await bus.session("a").restore(log)
        assert sink.path("a").read_bytes() == whole


@pytest.mark.parametrize("backfill", [True, False])
async def test_a_gap_is_filled_from_the_store(target, sink, backfill):
    async with running(target, sink) as bus:
        await say(bus, "copied")
    async with running(target) as bus:
        await bus.session("a").update(lambda s: [s.set_variable("n", n) for n in range(1200)])
    with sink.path("a").open("ab") as file:
        file.write(b'{"type":"vari\0\0\0')
    async with running(target, JsonlSink(sink.folder, backfill=backfill)) as bus:
        assert len(await sink.read("a")) == (1201 if backfill else 1)
        log = await say(bus, "after")
    assert events_in(sink.path("a")) == log


async def test_a_recreated_session_does_not_mix_with_the_old_log(target, sink):
    async with running(target, sink) as bus:
        old = await say(bus, "1", "2")
        await bus.session("a").delete()
        new = await say(bus, "3", "4", "5")
    assert events_in(sink.path("a")) == new
    assert [events_in(path) for path in (sink.folder / "replaced").iterdir()] == [old]


async def test_a_session_deleted_before_the_sink_ran_is_still_written(sink):
    async with running(None, sink) as bus:
        for text in "12":
            await bus.session("a").add_message(Message.user(text))
        await bus.session("a").delete()
    assert [event.message.text for event in await sink.read("a")] == ["1", "2"]


async def test_a_log_that_went_its_own_way_replaces_the_file(sink):
    async with running(None, sink) as bus:
        old = await say(bus, "1", "2", "3")
    async with running(None, JsonlSink(sink.folder)) as bus:
        await bus.session("a").restore(old[:1])
        new = await say(bus, "other")
    assert events_in(sink.path("a")) == new
    assert [events_in(path) for path in (sink.folder / "replaced").iterdir()] == [old]


RESAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
async def test_a_file_that_an_editor_saved_reads_and_grows_like_a_clean_one(sink, resave):
    async with running(None, sink) as bus:
        log = await say(bus, "猫", "2")
        sink.path("a").write_bytes(resave(sink.path("a").read_text("utf-8")))
        assert await sink.read("a") == log
        log = await say(bus, "3")
    assert await sink.read("a") == log


@pytest.mark.parametrize("after", [0, 1])
async def test_a_damaged_line_is_refused_with_its_number(sink, after):
    async with running(None, sink) as bus:
        await say(bus, "1", "2", "3")
    lines = sink.path("a").read_text().splitlines(keepends=True)
    sink.path("a").write_text(lines[0] + "oops\n" + lines[2] * after)
    with pytest.raises(FormatError, match=r"a\.jsonl, line 2"):
        await sink.read("a")
    with pytest.raises(NotFoundError, match=r"b\.jsonl"):
        await sink.read("b")


async def test_no_id_leaves_the_folder_or_shares_a_file(sink, tmp_path):
    ids = ["a", "A", "a.", "a ", "../a", "..", ".", f"{tmp_path}/a", "a/b", "a\\b", "C:a", "a\n"]
    ids += ["con", "NUL", "com1", "con.x", "é", "e\u0301", "猫" * 200, "x" * 200, "x" * 199, "-rf"]
    ids += ["replaced", sink.path("A").stem]
    async with running(None, sink) as bus:
        for name in ids:
            await bus.session(name).set_variable("id", name)
    names = os.listdir(sink.folder)
    assert (os.listdir(tmp_path), len(names)) == (["logs"], len(ids))
    assert all(re.fullmatch(r"(?!(con|nul|com1)\.)[a-z0-9_+-]{1,80}\.jsonl", n) for n in names)
    assert [(await sink.read(name))[0].value for name in ids] == ids


WRITER = """
import sys
from statebus.blocking import StateBus
from statebus.plugins import JsonlSink

with StateBus(sys.argv[1], plugins=[JsonlSink(sys.argv[2])], close_timeout=60) as bus:
    print(flush=True)
    sys.stdin.read()
    for n in range(100):
        bus.session("a").set_variable("n", n)
"""


def test_processes_that_share_a_folder_write_each_event_once(sink, tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "bus.db", sink.folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen(command, cwd=ROOT, **pipes) for _ in range(3)]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert [event.seq for event in events_in(sink.path("a"))] == list(range(1, 301))


async def test_a_locked_file_holds_up_neither_the_loop_nor_the_writer(sink):
    async with running(None, sink) as bus:
        await say(bus, "1")
        with sink.path("a").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for text in "23":
                await bus.session("a").add_message(Message.user(text))
                await anyio.sleep(0.02)
            assert len(events_in(sink.path("a"))) == 1
    assert len(events_in(sink.path("a"))) == 3


async def test_a_failed_write_is_reported_and_made_up_for(sink):
    failures = []
    async with StateBus(plugins=[sink], on_error=lambda error, _: failures.append(error)) as bus:
        sink.path("a").mkdir()
        await say(bus, "1")
        sink.path("a").rmdir()
        log = await say(bus, "2")
    assert [(type(error), "a.jsonl" in str(error)) for error in failures] == [(StoreError, True)]
    assert events_in(sink.path("a")) == log


async def test_a_folder_that_cannot_be_made_stops_the_start(sink):
    sink.folder.touch()
    with pytest.raises(SetupError, match="cannot make the folder"):
        await StateBus(plugins=[sink]).__aenter__()


def test_plugins_keep_nothing_for_each_session_ever_used(sink, monkeypatch):
    async def use(bus, names):
        for name in names:
            async with bus.session(f"s{name}").turn() as turn:
                await turn.add_message(Message.user("Hello"))
            await bus.drain()
            await bus.session(f"s{name}").delete()
        return len(os.listdir("/dev/fd")), sum(map(entries, bus.plugins))

    def entries(owner):
        """Count what a plugin's collections hold, with those of its caches."""
        values = vars(owner).values()
        own = sum(len(value) for value in values if isinstance(value, dict | list | set))
        return own + sum(entries(value) for value in values if isinstance(value, Recent))

    async def main():
        plugins = TokenCounter(99, print), EventLogger(), AutoCompact(), OpenTelemetry()
        async with running(None, JsonlSink(sink.folder), *plugins) as bus:
            descriptors, held = await use(bus, range(20))
            later = await use(bus, range(20, 80))
            assert later[0] <= descriptors
            assert 0 < later[1] == held

    monkeypatch.setattr(Recent, "__init__", functools.partialmethod(shrunk, Recent.__init__))
    anyio.run(main)


def shrunk(cache, init, size=None):
    init(cache, 10)
