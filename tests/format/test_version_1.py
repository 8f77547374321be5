"""What the first release stored must open for ever. Never change the v1 files beside this one."""

import json
import sqlite3
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from statebus import Message, MessageWindow, Rule, StateBus, ToolUseBlock, Usage, events
from statebus._model.records import seal
from statebus.errors import NewerFormatError
from statebus.events import Event
from statebus.stores import Append, MemoryStore, store_for

pytestmark = pytest.mark.anyio

HERE = Path(__file__).parent
RECORDS = (HERE / "v1.records").read_bytes().splitlines()
LINES = [json.loads(line) for line in (HERE / "v1.jsonl").read_bytes().splitlines()]
SINCE_FORMAT_2 = {
    "branch_switched",
    "content_erased",
    "message_queued",
    "message_withdrawn",
    "record_stored",
    "records_deleted",
    "run_started",
    "run_ended",
    "tool_progressed",
    "child_started",
    "rule_added",
    "session_removed",
}
LOG_ID = LINES[0]["cursor"].partition(".")[0]


async def put(target, records):
    async with store_for(target) as store:
        assert await store.append([Append("fixture", LOG_ID, 0, records, 1, 1, 0.0)]) == [True]


async def check(session):
    history, state = await session.history(), await session.snapshot()
    assert history == [Event.from_dict(line) for line in LINES]
    exact = {
        "big": 2**70,
        "at": datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        "day": date(2026, 1, 31),
        "price": Decimal("1.10"),
        "id": UUID(int=1),
        "raw": b"\xff",
        "own": {"$int": "text"},
        "float": 1.0,
        "text": "海獭 🦦",
    }
    assert repr(dict(state.variables)) == repr({"exact": exact})
    assert state.metadata == {"user": "u1", "since": date(2026, 1, 31)}
    texts = ["Be brief", "Look", "Paying", "", "", "Cut sh", "Second, edited", "More"]
    assert [message.text for message in state.messages] == texts
    assert [message.id for message in state.messages if message.interrupted] == ["a2"]
    assert state.messages[2].content[0].signature == "sig"
    assert {key: call.outcome for key, call in state.tool_calls.items()} == {
        "a1:0": "success",
        "a1:1": "timeout",
    }
    assert state.usage == Usage(220, 10, cache_read_tokens=90)
    assert state.permissions.rules == (Rule("ask", "pay", {"amount": "*"}),)
    assert state.tool_context.groups == {"files": {"limit": 2}}
    assert ([task.title for task in state.ready_tasks], state.status) == (["Pay"], "idle")
    window = ["Be brief", "They paid.", "Look", "Second, edited", "More"]
    assert [message.text for message in MessageWindow().select(state)] == window
    await session.set_variable("written", "again")
    assert (await session.snapshot()).seq == len(LINES) + 1


def test_the_fixture_uses_every_event_type():
    types = {getattr(events, name).type for name in set(events.__all__) - {"Event", "UnknownEvent"}}
    assert {line["type"] for line in LINES} == types - SINCE_FORMAT_2 | {"fixture.noted"}


async def test_its_records_open_on_every_store(target):
    await put(target, RECORDS)
    async with StateBus(target) as bus:
        await check(bus.session("fixture"))


async def test_its_json_lines_restore_on_every_store(bus):
    await bus.session("fixture").restore(map(Event.from_dict, LINES))
    await check(bus.session("fixture"))


async def test_its_sqlite_file_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "v1.db")) as db:
        db.executescript((HERE / "v1.sqlite.sql").read_text("utf-8"))
    async with StateBus(tmp_path / "v1.db") as bus:
        assert [info.id for info in await bus.sessions(where={"user": "u1"})] == ["fixture"]
        await check(bus.session("fixture"))


async def check_store(target):
    """Check all that `format_1_file` holds."""
    async with store_for(target, create=False) as store:
        assert await store.read_checkpoint("counter")
        assert not await store.lease("海獭/leased", "worker2", 1)
    async with StateBus(target) as bus:
        assert [info.id for info in await bus.sessions()] == ["海獭/leased", "counter", "fixture"]
        assert [info.id for info in await bus.sessions(where={"user": "u1"})] == ["fixture"]
        assert (await bus.session("海獭/leased").snapshot()).messages[0].text == "Hello"
        assert (await bus.session("counter").snapshot()).variables == {"n": 1099}
        history = await bus.session("counter").history()
        assert [event.value for event in history[1:]] == list(range(1100))
        await check(bus.session("fixture"))


async def test_its_sqlite_store_opens_whole(format_1_file):
    await check_store(format_1_file)


def test_release_1_itself_reads_the_frozen_store(release_1, format_1_file):
    code = """
import sys, statebus.blocking, statebus.stores
with statebus.blocking.StateBus(sys.argv[1]) as bus:
    print(statebus.stores.FORMAT_VERSION, bus.session("counter").snapshot().variables["n"])
"""
    assert release_1.run(code, format_1_file).split() == ["1", "1099"]


@pytest.mark.parametrize(
    "fields", [["event_of_the_future", "2030-01-01T00:00:00Z"], ["state_reset", "2030-01-01", 1]]
)
async def test_a_record_of_a_later_release_refuses_the_load(durable, fields):
    await put(durable, [RECORDS[0], seal(fields, 2)])
    async with StateBus(durable) as bus:
        with pytest.raises(NewerFormatError, match=r"'fixture', record 2: .*upgrade statebus"):
            await bus.session("fixture").set_variable("a", 1)
        assert (await bus.session("fixture").info()).seq == 2


async def test_a_memory_log_may_hold_both_records_and_events():
    store = MemoryStore()
    await put(store, RECORDS)
    async with StateBus(store) as bus:
        await bus.session("fixture").set_variable("more", 1)
        assert len(await bus.session("fixture").history()) == len(RECORDS) + 1


@pytest.mark.embedded
async def test_a_store_that_stays_in_format_1_gets_only_the_events_of_release_1(format_1_file):
    async with StateBus(store_for(format_1_file, create=False)) as bus:
        session = bus.session("remembering")
        for text in "abc":
            message = Message.assistant([ToolUseBlock("write", {"text": text * 5000})])
            await session.add_message(message)
            await session.approve(message.tool_calls[0], remember=True)
        assert not {event.type for event in await session.history()} & SINCE_FORMAT_2
        assert len((await session.snapshot()).permissions.rules) == 3
