"""What release 1.1 stored must open for ever. Never change the v2 files beside this one."""

import json
import lzma
import re
import sqlite3
import struct
import zlib
from contextlib import closing

import pytest

from statebus import Message, StateBus, events
from statebus._engine.storage.reader import LogReader, Position
from statebus._model.event import CLASSES, own_fields
from statebus._model.records import decode, encode
from statebus.events import ContentErased, Event, MessageAdded, SessionRemoved
from statebus.plugins import Catalog, Worker
from statebus.stores import _packs, store_for
from statebus.testing import EventRecorder
from tests.conftest import ROOT
from tests.format.frozen import dump, kind_of, load
from tests.format.make_v2 import EVENTS, FILE, RECORD, SECRET, agent
from tests.format.test_sqlite_upgrade import schema

pytestmark = pytest.mark.anyio

LOGS = json.loads(lzma.decompress(EVENTS.read_bytes()))
CHAT = "海獭/{chat}"
STATUSES = {"cut": "running", "failed": "error", "waiting": "waiting"}


def logs_of(target):
    logs = LOGS[kind_of(target)]
    return {id: [Event.from_dict(line) for line in lines] for id, lines in logs.items()}


def catalog_for(target, tmp_path):
    if kind_of(target) != "redis":
        return Catalog()
    load(path := tmp_path / "catalog.db", 2, "catalog")
    return Catalog(path)


def texts(state):
    return [message.text for message in state.messages]


async def ids(listing):
    return [info.id for info in await listing]


async def packs_of(target, session_id):
    if kind_of(target) != "sqlite":
        async with store_for(target) as store:
            return (await store._read(session_id, 0, 2000))[1]
    query = """SELECT first, last, data FROM statebus_packs
        WHERE session = (SELECT key FROM statebus_sessions WHERE id = ?) ORDER BY last"""
    with closing(sqlite3.connect(target)) as db:
        return [_packs.Pack(*row) for row in db.execute(query, [session_id])]


@pytest.mark.parametrize("kind", LOGS)
def test_the_fixtures_use_every_event_type(kind):
    """A type that is added needs a new format, with fixtures of its own."""
    types = {getattr(events, name).type for name in set(events.__all__) - {"Event", "UnknownEvent"}}
    found = {line["type"] for lines in LOGS[kind].values() for line in lines}
    # A removal is in no log. The stores hold one for each of their subscribers.
    assert found == types - {SessionRemoved.type} | {"fixture.noted"}


def test_the_manual_lists_the_fields_of_every_event_in_order():
    manual = (ROOT / "docs" / "internals" / "format.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \|(.*)\| [12]\b.*\|$", manual, re.MULTILINE)
    assert {name: re.findall(r"\w+", fields) for name, fields in rows} == {
        name: [field.name for field in own_fields(kind)]
        for name, kind in CLASSES.items()
        if "." not in name and name and kind is not SessionRemoved
    }


async def test_every_log_reads_as_it_did(format_2):
    logs = logs_of(format_2)
    async with StateBus(store_for(format_2, create=False)) as bus:
        listed = [(info.id, info.cursor, info.status) for info in await bus.sessions()]
        assert listed == [
            (id, log[-1].cursor, STATUSES.get(id, "idle")) for id, log in logs.items()
        ]
        for id, log in logs.items():
            assert await bus.session(id).history() == log
            assert (await bus.session(id).snapshot()).status == STATUSES.get(id, "idle")
    assert SECRET not in json.dumps(LOGS)


async def test_events_are_still_written_as_they_were(format_2):
    async with store_for(format_2) as store:
        for id in logs_of(format_2).keys() - {"fixture"}:
            page = await store.read(id, 0, 500)
            written = [encode(event) for event in decode(page.records, id, page.log_id)]
            assert written == [record for _, record in page.records]


async def test_it_holds_each_kind_of_pack_and_a_checkpoint(format_2):
    for id, methods in ("counter", [1, 1, 1]), ("large", [2]), ("queued", []):
        assert [pack.data[5] for pack in await packs_of(format_2, id)] == methods
    async with store_for(format_2) as store:
        head = (await store.heads(["counter"]))["counter"]
        checkpoint = await LogReader(store).checkpoint("counter", Position(*head))
    assert checkpoint[1:] == (1024, 1023, [[1, 1], [1024, 1024]])


def test_a_pack_that_is_not_compressed_reads_as_the_manual_says():
    """No fixture has one, because it takes a record of over 4 MiB."""
    index = struct.pack("<6q", 7, 1, 300, -2, 2 * 3, 2 * 2 + 1)
    data = struct.pack("<BBHI", 1, 0, 2, 5) + b"".join(index[n::8] for n in range(8)) + b"raw[]"
    pack = _packs.Pack(5, 6, zlib.crc32(data, 5).to_bytes(4, "little") + data)
    assert _packs.entries(pack) == [(7, 300, b"raw"), (8, 298, b"%08x[]" % zlib.crc32(b"[]", 6))]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_new_store_has_the_frozen_tables_and_functions(
    kind, anyio_backend, tmp_path, request
):
    """An existing store would never get such a change, unless it came with a new format."""
    if kind == "sqlite":
        frozen, new, layout = tmp_path / "frozen.db", tmp_path / "new.db", schema
    else:
        server = request.getfixturevalue("postgres_server")
        frozen, new, layout = server.url(), server.url(), lambda url: dump(url, "--schema-only")
    load(frozen, 2)
    async with StateBus(new, plugins=[Catalog()]) as bus:
        await bus.drain()
    assert layout(frozen) == layout(new)


async def test_listings_use_the_stored_labels_and_statuses(format_2):
    async with store_for(format_2, create=False) as store:
        stored = {one.session_id: one.status for one in await store.sessions(99)}
        assert stored == dict.fromkeys(logs_of(format_2), "idle") | STATUSES
        for label, id in ("ready", "queued"), ("held", "cut"):
            assert [one.session_id for one in await store.sessions(9, labels=[label])] == [id]
    async with StateBus(format_2) as bus:
        assert await ids(bus.sessions(where={"user": "u2"})) == ["fork", CHAT]
        assert await ids(bus.sessions(status="waiting", where={"user": "u3"})) == ["waiting"]
        assert await ids(bus.sessions(status="error")) == ["failed"]
        assert (await bus.session("cut").info()).abandoned


async def test_branches_forks_and_erasure_go_on(format_2):
    async with StateBus(format_2) as bus:
        chat, fork = bus.session(CHAT), bus.session("fork")
        state = await chat.snapshot()
        assert texts(state) == ["Can I get a refund?", "", "First answer"]
        assert list(state.alternatives("a1")) == ["a1", "a2"]
        assert [event.copied for event in await fork.history()] == [True] * 7 + [False] * 3
        await chat.switch_to("a2")
        await chat.erase("a1")
        assert texts(await chat.snapshot()) == ["Can I get a refund?", "", "Second answer"]
        assert texts(await fork.snapshot()) == ["Can I get a refund?", "", "", "An afterthought"]


async def test_a_file_stays_until_its_last_session_goes(format_2):
    async with StateBus(format_2) as bus:
        [file] = (await bus.session(CHAT).snapshot()).messages[0].attachments
        assert (file.id, file.name, file.size) == ("scan", "scan.bin", len(FILE))
        assert await bus.session(CHAT).read_attachment("unused") == b"never sent"
        await bus.store.settle_links(CHAT, [], ["scan", "unused"], -(10**10))
        assert await bus.store.link_files(CHAT, ["scan", "unused"]) == {"scan"}
        for id in CHAT, "fork":
            assert await bus.session(id).read_attachment(file) == FILE
            await bus.store.delete(id)
        assert await bus.store.link_files("other", ["scan"]) == set()


async def test_a_frameworks_records_and_remembered_rules_come_back(format_2):
    async with StateBus(format_2) as bus:
        session = bus.session("framework")
        found = await session.read_records(["purged", "kept", "loose"])
        assert found == {"kept": RECORD, "loose": RECORD}
        assert len((await session.snapshot()).permissions.rules) == 3


async def test_packs_take_more_records(format_2):
    logs = logs_of(format_2)
    async with StateBus(format_2) as bus:
        for id in "counter", "large":
            await bus.session(id).set_variable("n", -1)
        assert await bus.store.pack(-(10**10), 99) == 6
    async with StateBus(format_2) as bus:
        for id, log in logs.items():
            assert await bus.session(id).history(limit=len(log)) == log
        assert (await bus.session("counter").snapshot()).variables == {"n": -1}


async def test_the_subscriber_goes_on_from_its_places(format_2):
    heard = []

    async def hear(event):
        heard.append(event.message.id if type(event) is MessageAdded else event)

    async with StateBus(format_2) as bus:
        billing = bus.subscriber("billing")
        assert (await billing.info()).parked == (("parked", 2, "ValueError: naïve\npoison"),)
        bus.subscribe(hear, MessageAdded, SessionRemoved, durable="billing")
        await bus.drain()
        [notice] = [one for one in heard if type(one) is SessionRemoved]
        assert (notice.session_id, notice.seq, notice.reason) == ("gone", 2, "deleted")
        assert notice.missed == 0
        assert set(heard) - {notice} == {"f1", logs_of(format_2)["cut"][0].message.id}
        await billing.retry()
        await bus.drain()
        assert heard[3:] == ["poison", "p3"]
        assert (await billing.info()).lag == 0


async def test_a_worker_finishes_the_queued_the_waiting_and_the_cut_run(format_2):
    async with StateBus(format_2, plugins=[Worker(agent)], lease=4) as bus:
        assert texts(await bus.session("queued").answered()) == ["Anyone there?", "Done."]
        waiting = bus.session("waiting")
        await waiting.approve((await waiting.snapshot()).messages[-1].tool_calls[0])
        assert (await waiting.answered()).messages[-2].tool_results[0].content == "paid"
        assert (await bus.session("cut").answered()).answer == "Done."
        assert (await bus.session("failed").snapshot()).status == "error"


async def test_the_catalog_goes_on_from_its_tables(format_2, tmp_path):
    catalog = catalog_for(format_2, tmp_path)
    async with StateBus(format_2, plugins=[catalog]) as bus:
        await bus.drain()
        assert len(await bus.subscribers()) == 2

        async def found(words):
            return {(hit.session_id, hit.message_id) for hit in await catalog.search(words)}

        assert (CHAT, "u1") in await found("refund")
        assert await found("afterthought") == {("fork", "f1")}
        assert await found("4711") == await found("goodbye") == set()
        # Only the frozen tables know what the deleted session spent.
        [total] = await catalog.usage(where={"user": "u4"})
        assert (total.usage.input_tokens, total.usage.output_tokens) == (1000, 100)


async def test_an_upgraded_store_of_format_1_has_every_new_feature(durable, tmp_path):
    load(durable, 1)
    catalog = Catalog(tmp_path / "catalog.db" if kind_of(durable) == "redis" else None)
    recorder = EventRecorder()

    async def hear(event):
        recorder(event)

    async with StateBus(durable, plugins=[Worker(agent), catalog]) as bus:
        old = bus.session("fixture")
        before = await old.history()
        bus.subscribe(hear, MessageAdded, ContentErased, durable="billing")
        assert await ids(bus.sessions(status="idle")) == ["海獭/leased", "counter", "fixture"]
        await bus.drain()
        added = [event for event in before if type(event) is MessageAdded]
        assert recorder.of(MessageAdded, session_id="fixture") == added

        while await bus.store.pack(-(10**10), 9):
            pass
        assert await packs_of(durable, "fixture") and await old.history() == before

        last = (await old.snapshot()).messages[-1]
        await old.rewind(last.id, drop=True)
        file = await old.attach(b"data", name="notes.txt")
        await old.send(Message.user(["Instead", file]))
        assert texts(await old.answered())[-2:] == ["Instead", "Done."]
        await old.switch_to(last.id)
        assert (await old.snapshot()).messages[-1] == last
        assert await old.read_attachment(file) == b"data"

        await bus.drain()
        [hit] = await catalog.search("edited", where={"user": "u1"})
        await old.erase(hit.message_id)
        await bus.drain()
        assert await catalog.search("edited") == [] and recorder.of(ContentErased)
    async with StateBus(durable) as bus:
        history = [event.to_dict() for event in await bus.session("fixture").history()]
        assert "Second, edited" not in json.dumps(history)
        assert (await bus.session("counter").snapshot()).variables == {"n": 1099}
