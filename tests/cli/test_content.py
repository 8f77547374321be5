"""Erasure, packing and attachments on the command line."""

import json
import random
import sqlite3
from contextlib import closing

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.plugins import Catalog
from tests.cli.support import json_lines, started, state_of, statebus, with_bus

SECRET = "xq7zebracorn"
BYTES = random.Random(1).randbytes(2**20 + 5)


@pytest.fixture
def store(tmp_path):
    async def fill(bus):
        session = bus.session("alice")
        await session.set_metadata(user="u1")
        photo = await session.attach(BYTES, name="photo.png", id="photo")
        notes = await session.attach(SECRET.encode(), name="notes.txt", id="notes")
        await session.add_message(Message.user(["Look", photo], id="look"))
        await session.add_message(Message.user([SECRET, notes], id="oops"))

    with_bus(tmp_path / "chat.db", fill)
    return tmp_path / "chat.db"


def run(store, *args, **options):
    return statebus(store.parent, *args, "--store", store, **options)


def files_of(store, session_id="alice"):
    async def read(bus):
        session = bus.session(session_id)
        return {
            file.id: await session.read_attachment(file) for file in await session.attachments()
        }

    return with_bus(store, read)


def holds_secret(store):
    return any(SECRET.encode() in path.read_bytes() for path in store.parent.glob(f"{store.name}*"))


def test_erasing_a_message_while_tail_follows(store):
    with started(store.parent, "tail", "alice", "-n", 1, "--store", store) as tail:
        assert f"{SECRET} [file] notes.txt (text/plain, 12 B)" in tail.stdout.readline()
        assert run(store, "erase", "alice", "oops").stdout == "Erased 1 message in alice.\n"
        with_bus(store, lambda bus: bus.session("alice").add_message(Message.user("Next")))
        assert tail.stdout.readline().split()[2:] == ["4", "content_erased", "oops"]
        assert "user: Next" in tail.stdout.readline()
    shown = run(store, "show", "alice").stdout
    assert "  [file] photo.png (image/png, 1.0 MB)\n" in shown and "  [erased]\n" in shown
    assert not holds_secret(store)


def test_erasing_by_time_and_what_is_refused(store):
    assert "never had a message 'no'" in run(store, "erase", "alice", "no", status=1).stderr
    assert "a MESSAGE or --before" in run(store, "erase", "alice", status=2).stderr
    assert "Erased 0 messages" in run(store, "erase", "alice", "--before", "2001-01-01").stdout
    assert "Erased 2 messages" in run(store, "erase", "alice", "--before", "2999-01-01").stdout


def test_removing_every_session_of_one_user(store):
    async def more(bus):
        await bus.session("alice").fork("fork")
        await bus.session("bob").set_metadata(user="u2")

    with_bus(store, more)
    both = "--where", "user=u1", "--where", "user=u2"
    assert "one TEXT for a KEY" in run(store, "rm", *both, status=2).stderr
    assert "SESSION... or --where" in run(store, "rm", "bob", *both[:2], status=2).stderr
    assert run(store, "rm", *both[:2]).stdout == "Deleted fork.\nDeleted alice.\n"
    assert "no session has that" in run(store, "rm", *both[:2], status=1).stderr
    assert [info.id for info in with_bus(store, lambda bus: bus.sessions())] == ["bob"]


@pytest.mark.anyio
async def test_packing_reports_the_space_and_changes_no_event(durable, bus, tmp_path):
    session = bus.session("alice")
    await session.update(
        lambda s: [s.set_variable("v", f"{n}" + "otter " * 200) for n in range(900)]
    )
    events = await session.history()
    said = statebus(tmp_path, "pack", "--store", durable).stdout
    assert said.startswith("Packed ") and "B, and now takes " in said
    assert await session.history() == events
    assert statebus(tmp_path, "pack", "--store", durable).stdout.startswith("Packed 0 sessions.")


def test_packing_clears_a_deleted_users_words_from_the_catalog(store):
    async def delete():
        async with StateBus(store, plugins=[catalog := Catalog()]) as bus:
            await bus.drain()
            assert await catalog.search(SECRET)
            await bus.delete_sessions(where={"user": "u1"})
            await bus.drain()

    anyio.run(delete)
    run(store, "pack")
    assert not any(SECRET.encode() in file.read_bytes() for file in store.parent.glob("chat.db*"))


@pytest.mark.parametrize("command", ["import", "replay"])
def test_attachments_go_through_an_export(store, tmp_path, command):
    (tmp_path / "alice.jsonl").write_text(run(store, "export", "alice").stdout)
    assert run(tmp_path / "new.db", command, "alice.jsonl").stderr == ""
    assert files_of(tmp_path / "new.db") == {"photo": BYTES, "notes": SECRET.encode()}


def test_a_providers_request_has_the_bytes_and_marks_what_is_erased(store):
    async def more(bus):
        session, calling = bus.session("alice"), Message.assistant([ToolUseBlock("f", {"a": 1})])
        await session.add_message(calling)
        await session.add_message(Message.tool_result(calling.tool_calls[0], SECRET, id="result"))
        await session.add_message(Message.user([await session.attach(b"Buy tea", name="a.txt")]))
        for id in "oops", calling.id, "result":
            await session.erase(id)

    with_bus(store, more)
    said = run(store, "export", "alice", "--format", "anthropic").stdout
    blocks = json.loads(said)["messages"][-1]["content"]
    assert [block["source"]["data"] for block in blocks if "source" in block] == ["Buy tea"]
    assert said.count("[This message was erased.]") == 3


def test_a_copy_takes_each_attachment_once_and_follows_an_erasure(store, tmp_path):
    with_bus(store, lambda bus: bus.session("alice").fork("fork"))
    copy = tmp_path / "copy.db"
    assert "attachments; 2 sessions" in statebus(tmp_path, "copy", store, copy).stdout
    assert "Copied 0 new events; 2" in statebus(tmp_path, "copy", store, copy).stdout
    assert files_of(copy, "fork") == {"photo": BYTES, "notes": SECRET.encode()}
    with_bus(store, lambda bus: bus.session("alice").erase("oops"))
    assert "Copied 2 new events; 2" in statebus(tmp_path, "copy", store, copy).stdout
    assert files_of(copy) == {"photo": BYTES} and not holds_secret(copy)
    assert state_of(copy, "alice") == state_of(store, "alice")


def test_a_damaged_attachment_is_named_by_each_command_and_the_rest_is_saved(store, tmp_path):
    data = store.read_bytes()
    assert data.count(BYTES[9000:9016]) == 1
    store.write_bytes(data.replace(BYTES[9000:9016], bytes(16)))
    problem = "session 'alice': attachment photo ('photo.png') is damaged"
    assert problem in run(store, "export", "alice", status=1).stderr
    assert problem in run(store, "export", "alice", "--format", "gemini", status=1).stderr
    assert problem in statebus(tmp_path, "copy", store, "copy.db", status=1).stderr
    assert "photo ('photo.png') is missing" in run(tmp_path / "copy.db", "check", status=1).stdout
    (found,) = json_lines(run(store, "check", "--salvage", "--json", status=1))
    assert found["problems"] == [{"seq": None, "attachment": "photo", "problem": problem}]
    assert files_of(store, "alice-salvaged") == {"notes": SECRET.encode()}
    assert "photo.png is no longer available" in state_of(store, "alice-salvaged").messages[0].text


def test_a_catalog_that_is_not_there_is_called_one(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE t (a)")
    for name in "missing.db", "other.db":
        assert "no catalog in" in run(store, "search", "x", "--catalog", name, status=1).stderr
