"""Damage to what format 2 stores gives a statebus error: no other, no hang, and no huge value."""

import json
import lzma
import os
import random
import sqlite3
import struct
import zlib
from contextlib import closing, contextmanager, suppress

import anyio
import pytest

from statebus import Message, StateBus, StateBusError
from statebus._engine.storage.replay import Replay
from statebus._model.records import decode, encode, seal, unseal
from statebus._state.buckets import Root
from statebus.errors import CorruptLogError, NotFoundError, StoreError
from statebus.events import Event, RecordStored
from statebus.stores import MemoryStore, Page, _packs
from statebus.stores._packs import Pack
from statebus.stores._unsealed import sealed
from tests.format.frozen import kind_of
from tests.format.test_fuzz import mutated
from tests.format.test_version_2 import LOGS
from tests.stores.support import command, place, sql

pytestmark = pytest.mark.anyio

TIMES = 20 if os.environ.get("STATEBUS_LONG") else 1
NUMBERS = [0, 1, -1, -7, 2, 3, 500, 501, 2**31, 2**53, 2**63 - 1, -(2**63)]
TEXTS = ["", "x", " ", "\n", "-", "1.5", "01", "nan", "1e999", "[]", "7", '"\\u0041"', "[" * 5000]
LOG_IDS = ["answered", "cut", "fork", "framework", "queued", "waiting"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def log_of(id):
    return [Event.from_dict(line) for line in LOGS["sqlite"][id]]


def garbled(rng, data):
    """Return other bytes: with one changed, some cut out or repeated, or an end cut off."""
    at, end = sorted(rng.randrange(len(data) + 1) for _ in range(2))
    new = rng.choice(
        [
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[end:],
            data[:end] + data[at:],
            data[:at],
        ]
    )
    return new if new != data else data + b"?"


def forged(rng, records):
    """Return a pack of these records with a correct checksum, and one fault behind it."""
    count, fault = len(records), rng.randrange(4)
    numbers = [7, *[0] * (count - 1), *[1] * count, *(2 * len(one) - 15 for one in records)]
    content = b"".join(record[8:] for record in records)
    size = len(content)
    if fault == 0:
        for _ in range(rng.randint(1, 3)):
            numbers[rng.randrange(len(numbers))] = rng.choice(NUMBERS)
    elif fault == 1:
        content = garbled(rng, content)
    index = struct.pack(f"<{len(numbers)}q", *numbers)
    body, method = b"".join(index[n::8] for n in range(8)) + content, rng.randrange(3)
    if method == 1:
        body = zlib.compress(body, wbits=-15)
    elif method == 2:
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 4096}]
        body = lzma.compress(body, lzma.FORMAT_RAW, filters=filters)
    header = struct.pack("<BBHI", 1, method, count, size)
    data = (garbled(rng, header) if fault == 2 else header) + (
        garbled(rng, body) if fault == 3 else body
    )
    return Pack(1, count, zlib.crc32(data, 1).to_bytes(4, "little") + data)


def test_a_pack_with_a_correct_checksum_and_a_fault_behind_it():
    rng, refused = random.Random(1), 0
    logs = [[encode(event) for event in log_of(id)] for id in LOG_IDS]
    for _ in range(1000 * TIMES):
        pack, low = forged(rng, rng.choice(logs)), rng.choice([1, 1, 3])
        with suppress(StateBusError):
            _packs.has_room(pack)
            for commit_id in _packs.commit_of(pack, low) or ():
                assert 0 <= commit_id < 2**53
            page, room = _packs.extended(Page("log", pack.last, []), pack, low, 99, 2**22)
            assert 0 < room <= 2**22 and 0 <= (page.commit_last or 0) < 2**53
            replay = Replay(Root("s", "log"))
            replay.add(page.records)
            replay.finish()
        try:
            entries = _packs.entries(pack)
        except StateBusError:
            refused += 1
            continue
        entries.append((0, 2**47, b"more"))
        assert _packs.entries(*_packs.make(1, entries)) == entries
    assert refused > 300 * TIMES


def test_a_new_kind_of_record_with_a_correct_checksum_and_odd_content():
    rng, logs = random.Random(2), [log_of(id) for id in LOG_IDS]
    for _ in range(1000 * TIMES):
        log = rng.choice(logs)
        records, event = [(one.seq, encode(one)) for one in log], rng.choice(log)
        seq, record = records[event.seq - 1]
        if type(event) is not RecordStored:
            record = seal(mutated(rng, unseal(record, seq)), seq)
        elif rng.random() < 0.5:
            record = sealed(garbled(rng, record[8:]), seq)
        else:
            header = json.dumps(mutated(rng, unseal(record, seq)[:-1]))
            record = sealed(b"#%b\n%b" % (header.encode(), event.value), seq)
        records[seq - 1] = seq, record
        with suppress(StateBusError):
            decode([(seq, record)], "s", "log")
            Replay(Root("s", "log")).add(records)


async def test_a_damaged_checkpoint_is_ignored():
    rng, store = random.Random(3), MemoryStore()
    async with StateBus(store) as bus:
        await bus.session("counter").restore(log := log_of("counter"))
    sound = seal([log[0].log_id, 1024, 1023, [[1, 1], [1024, 1024]]], 0)
    for _ in range(20 * TIMES):
        await store.write_checkpoint("counter", log[0].log_id, garbled(rng, sound))
        async with StateBus(store) as bus:
            assert (await bus.session("counter").snapshot()).variables == {"n": 1099}


async def test_a_damaged_or_lost_chunk_is_named():
    rng = random.Random(4)
    async with StateBus(store := MemoryStore()) as bus:
        file = await bus.session("s").attach(b"some content", name="notes.txt")
        sound = store._chunks[file.id]
        for _ in range(200 * TIMES):
            index = rng.randrange(2)
            chunk = rng.choice([garbled(rng, sound[index]), sound[1 - index], None])
            store._chunks[file.id] = sound | {index: chunk}
            with pytest.raises((CorruptLogError, NotFoundError), match=file.id):
                await bus.session("s").read_attachment(file)


COLUMNS = {
    "sessions": ["metadata", "status", "created_at", "updated_at"],
    "places": ["seq", "parked"],
    "removals": ["seq", "head", "parked", "reason", "log_id"],
    "subscribers": ["seen", "revision"],
    "packs": ["first", "last", "data"],
    "chunks": ["data"],
    "links": ["loose_since"],
}
FIELDS = {
    "{s}:head": ["metadata", "status", "created_at", "updated_at", "packs", "packed", "last"],
    "{s}:files": ["file"],
    "file:file": ["0", "1", "links"],
    "places:n": ["s"],
    "subscriber:n": ["seen", "revision", "removals", "swept"],
    "removals:n": [None],
}


def damage_a_table(rng, target, table, column):
    value = rng.choice([*NUMBERS, *TEXTS, 1e300, b"\xff", rng.randbytes(20), None])
    set_column(target, table, column, value)
    return value


def set_column(target, table, column, value):
    if kind_of(target) == "sqlite":
        with closing(sqlite3.connect(target)) as db, db, suppress(sqlite3.IntegrityError):
            db.execute(f"UPDATE statebus_{table} SET {column} = ?", [value])
    else:
        text = f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
        literal = "NULL" if value is None else f"'{text}'"
        update = f"UPDATE {{s}}.statebus_{table} SET {column} = {literal}"
        # The column's type may refuse the value.
        sql(target, f"DO $$ BEGIN EXECUTE $q${update}$q$; EXCEPTION WHEN OTHERS THEN END $$")


def damage_a_key(rng, url, key, field):
    key = f"{place(url)}:{key}"
    old = command(url, "HGET", key, field) if field else command(url, "ZRANGE", key, 0, 0)[0]
    lines = (old or b"").split(b"\n")
    lines[rng.randrange(len(lines))] = str(rng.choice(NUMBERS + TEXTS)).encode()
    doubles = struct.pack(">5d", *rng.choices([*NUMBERS, float("nan"), float("inf")], k=5))
    value = rng.choice([garbled(rng, old or b""), b"\n".join(lines), b"\n".join(lines), doubles])
    if field:
        command(url, "HSET", key, field, value)
    else:
        command(url, "ZREM", key, old)
        command(url, "ZADD", key, 1, value)
    return value


async def fill(bus):
    store, session = bus.store, bus.session("s")
    await bus.session("gone").set_variable("n", 1)
    file = await session.attach(b"data", name="notes.txt", id="file")
    async with session.transaction() as state:
        state.set_metadata(user="u1")
        state.add_message(Message.user(["Hello", file], id="m1"))
        state.set_record("key", b"value")
    await store.add_subscriber("n", True)
    await store.delete("gone")
    await store.pack(-9, 9)
    await session.set_variable("n", 1)
    [row] = await store.progress("n", ["s"])
    await store.advance("n", [(row, row._replace(parked="failed"))])


def uses(bus):
    session, subscriber = bus.session("s"), bus.subscriber("n")
    return [
        bus.sessions,
        lambda: bus.sessions(status="idle", where={"user": "u1"}),
        session.history,
        lambda: session.read_attachment("file"),
        lambda: session.read_records(["key"]),
        bus.subscribers,
        lambda: subscriber.skip("s", through=4),
        lambda: bus.store.attend("n", "worker", 0),
        subscriber.retry,
        subscriber.rewind,
        lambda: bus.store.loose_links(0, 9),
        lambda: bus.store.pack(-9, 9),
        lambda: session.erase("m1"),
    ]


@contextmanager
def ends_well(what):
    try:
        with anyio.fail_after(60), suppress(StateBusError):
            yield
    except Exception as error:
        error.add_note(f"after this damage: {what!r:.200}")
        raise


@pytest.mark.parametrize("seed", range(TIMES))
async def test_a_damaged_value_is_named_and_its_session_can_be_deleted(durable, seed):
    rng, is_redis = random.Random(seed), kind_of(durable) == "redis"
    places, damage = (FIELDS, damage_a_key) if is_redis else (COLUMNS, damage_a_table)
    for where in [(group, name) for group in places for name in places[group]]:
        async with StateBus(durable) as bus:
            await fill(bus)
        value = damage(rng, durable, *where)
        async with StateBus(durable) as bus:
            for use in uses(bus):
                with ends_well((where, value)):
                    await use()
            assert await bus.store.remove_subscriber("n")
            assert await bus.store.delete("s")
        if is_redis:  # A file whose count of links is damaged outlasts them.
            command(durable, "DEL", f"{place(durable)}:file:file")


async def test_a_place_that_could_never_move_is_named(durable):
    """A rewind tries until the place is as it was read, which this one would never be."""
    async with StateBus(durable) as bus:
        await fill(bus)
        if kind_of(durable) == "redis":
            [row] = await bus.store.progress("n", ["s"])
            command(durable, "HSET", f"{place(durable)}:places:n", "s", f"{row.log_id}\n01\n")
        elif kind_of(durable) == "postgres":
            set_column(durable, "places", "parked", '"\\u0041"')
        else:
            set_column(durable, "places", "seq", "x")
        with pytest.raises(StoreError, match=r"damaged.*remove the subscriber"):
            await bus.subscriber("n").rewind("s")
        await bus.subscriber("n").remove()


async def test_a_damaged_time_names_its_session(durable):
    async with StateBus(durable) as bus:
        await bus.session("s").set_variable("n", 1)
        if kind_of(durable) == "redis":
            command(durable, "HDEL", f"{place(durable)}:{{s}}:head", "updated_at")
        else:
            set_column(durable, "sessions", "updated_at", "nan")
        with pytest.raises(CorruptLogError, match="session 's' is damaged"):
            await bus.sessions()
