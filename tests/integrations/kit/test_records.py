"""A framework's own records: in the log, and out of memory, feeds and pages."""

import gc
import os
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime

import pytest

from statebus import Message, Snapshot, StateBus
from statebus.errors import InvalidValueError, ReentrantError
from statebus.events import Event, RecordStored
from statebus.plugins import JsonlSink

pytestmark = pytest.mark.anyio
BYTES = bytes(range(256)) + b"\n#[\0"


async def values_in_log(session):
    return [e.value for e in await session.history() if isinstance(e, RecordStored) and e.key]


async def test_bytes_come_back_by_key_in_another_process_and_after_packing(bus, target):
    session = bus.session("a")
    for key, value in ("x/1", b"old"), ("x/2", b""), ("y", BYTES), ("x/1", b"new"), ("z", b"z"):
        await session.set_record(key, value)
    await session.delete_records(["z", "none"])
    if bus.store.can_pack:
        await bus.store.pack(0, 10)
    async with StateBus(target) as other:
        state = await other.session("a").snapshot()
        found = await other.session("a").read_records(["y", "z", "x/1", "x/2"])
    assert found == {"y": BYTES, "x/1": b"new", "x/2": b""}
    assert (state.record_keys("x/"), state.record_seq("y")) == (["x/2", "x/1"], 3)
    assert state == await session.snapshot()
    await session.reset()
    assert await session.read_records(["y"]) == await bus.session("b").read_records(["y"]) == {}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(("", b"x"), "key"), (("k", "text"), "value"), (("k", b"x", "id"), "about")],
)
@pytest.mark.embedded
async def test_bad_input_is_named(bus, arguments, named):
    with pytest.raises(InvalidValueError, match=named):
        await bus.session("a").set_record(*arguments)
    with pytest.raises(InvalidValueError, match="keys"):
        await bus.session("a").read_records("key")


async def test_a_feed_has_the_keys_alone_and_cannot_stand_for_a_backup(bus):
    session = bus.session("a")
    await session.set_record("k", b"private")
    async with session.follow(0) as feed:
        event = await anext(feed)
    assert (event.key, event.value) == ("k", None)
    assert (await session.snapshot(0)).apply(event) == await session.snapshot()
    with pytest.raises(InvalidValueError, match="history"):
        await bus.session("b").restore([event])


async def test_forks_and_copies_have_the_records_of_their_time(bus):
    session = bus.session("a")
    await session.set_record("k", BYTES, about=["m"])
    await session.set_record("k", b"later")
    events = await session.history()
    await bus.session("copy").restore(Event.from_dict(event.to_dict()) for event in events)
    assert await bus.session("copy").read_records(["k"]) == {"k": b"later"}
    assert (await bus.session("copy").history())[0].about == ("m",)
    assert await (await session.fork("fork", 1)).read_records(["k"]) == {"k": BYTES}


async def test_erasing_a_message_takes_the_records_that_may_repeat_it(bus, target):
    session = bus.session("a")
    await session.set_record("input", b"secret, before its message")
    for id in "mn":
        await session.add_message(Message.user("text", id=id))
    await session.set_record("both", b"stale", about=[])
    await session.set_record("both", b"secret", about=["n", "m"])
    await session.set_record("other", b"other", about=["n"])
    await session.set_record("setting", b"setting", about=[])
    fork = await session.fork("fork")
    async with StateBus(target) as other, other.session("a").follow() as feed:
        await anext(feed)
        await session.erase("m")
        await anext(feed)
        assert isinstance(fresh := await anext(feed), Snapshot)
        assert fresh.state.record_keys() == ["other", "setting"]
        assert fresh.state == await session.snapshot()
    assert await values_in_log(session) == await values_in_log(fork) == [b"other", b"setting"]

    await session.set_record("input", b"new")
    await session.erase("m")
    assert await session.read_records(["input"]) == {"input": b"new"}
    await session.erase(before=datetime.now(UTC))
    assert await values_in_log(session) == [b"setting"]


async def test_a_purge_changes_no_state_and_reaches_a_sink(target, tmp_path):
    async with StateBus(target, plugins=[sink := JsonlSink(tmp_path / "logs")]) as bus:
        session = bus.session("a")
        await session.purge_records()
        assert await session.info() is None
        await session.set_record("early", b"reset")
        await session.reset()
        for key, value in ("a", b"old"), ("b", b"kept"), ("c", b"deleted"), ("a", b"new"):
            await session.set_record(key, value)
        await session.delete_records(["c"])
        async with session.turn():
            with pytest.raises(ReentrantError):
                await session.purge_records()
        await session.purge_records()
        state = await session.snapshot()
        await session.purge_records()
        assert await session.snapshot() == state
        assert (state.record_keys(), state.erased_at) == (["b", "a"], state.seq)
        assert await values_in_log(session) == [b"kept", b"new"]
        await bus.drain()
    assert sink.path("a").read_text().count('"$bytes":""') == 3


async def test_values_are_stored_raw_stay_out_of_memory_and_can_be_freed(tmp_path):
    path, size = tmp_path / "a.db", 200 * 20_000

    def stored():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT sum(length(record)) FROM statebus_records").fetchone()[0]

    async with StateBus(path) as bus:
        for number in range(200):
            await bus.session("a").set_record(f"k{number}", os.urandom(20_000))
    assert size < stored() < 1.01 * size
    async with StateBus(path) as bus:
        session = bus.session("a")
        tracemalloc.start()
        keys = (await session.snapshot()).record_keys()
        await session.info()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < size / 10
        await session.delete_records(keys[1:])
        await session.purge_records()
    assert stored() < size / 100
