"""A damaged log is named and never written over. A damaged checkpoint is made again."""

import contextlib
import sqlite3

import pytest

from statebus import Message, StateBus
from statebus.errors import CorruptLogError
from statebus.stores import Append
from tests.engine.support import Tapped, eventually, fill, increment, take, together

pytestmark = pytest.mark.anyio

DAMAGE = {
    "one digit changed": lambda r: [*r[:49], r[49].replace(b"number 50", b"number 51"), *r[50:]],
    "cut short": lambda r: [*r[:49], r[49][:-9], *r[50:]],
    "empty": lambda r: [*r[:49], b"", *r[50:]],
    "not text": lambda r: [*r[:49], b"\xff\0" * 30, *r[50:]],
    "left out": lambda r: [*r[:49], *r[50:]],
    "swapped": lambda r: [*r[:49], r[50], r[49], *r[51:]],
    "repeated": lambda r: [*r[:49], r[48], *r[50:]],
}


async def write_100(bus):
    await bus.session("healthy").set_variable("n", 1)
    await bus.session("s").delete()
    await bus.session("s").update(
        lambda state: [state.add_message(Message.user(f"number {n + 1}")) for n in range(100)]
    )


async def check_refused(bus, store, seq):
    async def enter(manager):
        async with manager:
            pass

    async def replay():
        async with session.follow(after=0) as feed:
            await take(feed, 100)

    session, before = bus.session("s"), await store.read("s", 0, 200)
    for error in await together(
        *[(session.snapshot,), (session.history,), (replay,), (session.fork, "copy")],
        *[(session.update, increment), (session.reset,)],
        *[(enter, session.transaction()), (enter, session.turn())],
    ):
        assert type(error) is CorruptLogError
        assert (error.session_id, error.seq) == ("s", seq)
        assert f"'s': record {seq}" in str(error)
    assert await store.read("s", 0, 200) == before
    assert len(await session.history(limit=seq - 1)) == seq - 1
    assert await bus.session("healthy").update(increment) == 2
    assert {info.id for info in await bus.sessions()} == {"s", "healthy"}
    assert await session.delete()
    assert await session.update(increment) == 1


async def rewrite(store, change):
    page = await store.read("s", 0, 100)
    records = change([record for _, record in page.records])
    await store.delete("s")
    assert await store.append([Append("s", page.log_id, 0, records, 1, 1, 0.0)]) == [True]


async def test_record_50_of_100_is_named_and_other_sessions_work(target):
    store = Tapped(target)
    async with StateBus(store, max_idle_sessions=0) as bus:
        for damage in DAMAGE.values():
            await write_100(bus)
            await rewrite(store, damage)
            await check_refused(bus, store, 50)


@pytest.mark.embedded
@pytest.mark.parametrize(
    ("change", "seq"),
    [
        ("DELETE FROM statebus_records WHERE seq = 50", 50),
        ("DELETE FROM statebus_records WHERE seq >= 50", 50),
        ("DELETE FROM statebus_records WHERE seq = 100", 100),
        ("UPDATE statebus_records SET record = NULL WHERE seq = 50", 50),
        ("UPDATE statebus_records SET record = 'text' WHERE seq = 50", 50),
        ("UPDATE statebus_records SET record = 7 WHERE seq = 50", 50),
    ],
)
async def test_a_row_that_was_removed_or_edited_by_hand_is_named(durable, change, seq):
    store = Tapped(durable)
    async with StateBus(store, max_idle_sessions=0) as bus:
        await write_100(bus)
        with contextlib.closing(sqlite3.connect(durable)) as db, db:
            db.execute(change)
        await check_refused(bus, store, seq)


async def test_a_log_that_has_lost_its_end_is_not_taken_for_whole(target):
    store = Tapped(target)
    async with StateBus(store) as bus:
        await fill(bus.session("s"), 10)
        await rewrite(store, lambda records: records[:6])
        with pytest.raises(CorruptLogError, match="lost writes"):
            await bus.session("s").update(increment)


@pytest.mark.embedded
async def test_a_damaged_checkpoint_is_ignored_and_made_again(target):
    store = Tapped(target)
    async with StateBus(store, max_idle_sessions=0) as bus:
        session = bus.session("s")
        await session.add_message(Message.user("Hello"))
        await fill(session, 1100)
        sound = await eventually(lambda: store.read_checkpoint("s"))
        state, log_id = await session.snapshot(), (await store.describe("s")).log_id
        for damaged in (b"\xff" * 20, sound[:-3], sound.replace(b"[[1,", b"[[2,")):
            assert damaged != sound
            await store.write_checkpoint("s", log_id, damaged)
            assert await session.snapshot() == state

        async def is_replaced():
            return await store.read_checkpoint("s") != damaged

        await fill(session, 200)
        await eventually(is_replaced)
        assert (await session.snapshot()).variables["n"] == 1300
