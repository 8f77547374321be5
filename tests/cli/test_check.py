import sqlite3
import zlib
from contextlib import closing

import pytest

from statebus import Message
from statebus.formats import openai_chat
from tests.cli.support import json_lines, state_of, statebus, with_bus
from tests.formats.files.support import CHAT, OUTLINE, outline, save

STORE = ("--store", "chat.db")


@pytest.fixture
def store(tmp_path):
    def hundred(state):
        for n in range(1, 101):
            state.add_message(Message.user(str(n)))

    async def fill(bus):
        await bus.session("sound").update(hundred)
        await bus.session("long").update(hundred)
        for message in openai_chat.from_request(CHAT):
            await bus.session("tools").add_message(message)
        async with bus.session("turn").turn() as turn, turn.reply() as reply:
            await reply.text("Hello")

    with_bus(tmp_path / "chat.db", fill)
    return tmp_path / "chat.db"


def execute(store, sql, *parameters):
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(sql, parameters).fetchall()


def damage(store, session_id, seq, record=b"00000000junk"):
    where = "WHERE session = (SELECT key FROM statebus_sessions WHERE id = ?) AND seq = ?"
    if record is None:
        execute(store, f"DELETE FROM statebus_records {where}", session_id, seq)
    else:
        execute(store, f"UPDATE statebus_records SET record = ? {where}", record, session_id, seq)


def sealed(seq, body):
    return b"%08x%b" % (zlib.crc32(body, seq), body)


def faults(tmp_path, *args):
    found = json_lines(statebus(tmp_path, "check", "--json", *args, *STORE, status=1))
    return {one["id"]: [problem["seq"] for problem in one["problems"]] for one in found}


def test_a_sound_store_passes(tmp_path, store):
    assert statebus(tmp_path, "check", *STORE).stdout.endswith("in 4 sessions: all sound.\n")


def test_every_damaged_record_of_every_session_is_named(tmp_path, store):
    for seq, record in (1, b""), (50, b"00000000junk"), (51, None), (100, None):
        damage(store, "long", seq, record)
    damage(store, "tools", 2)
    assert faults(tmp_path) == {"sound": [], "long": [1, 50, 51, 100], "tools": [2], "turn": []}
    output = statebus(tmp_path, "check", *STORE, status=1).stdout
    assert "session 'long': record 50 is damaged" in output
    assert "2 sessions damaged" in output
    statebus(tmp_path, "check", "sound", *STORE)
    assert "'long': record" in statebus(tmp_path, "show", "long", *STORE, status=1).stderr


def test_records_that_read_but_do_not_fold_or_are_newer_are_found(tmp_path, store):
    damage(store, "long", 7, sealed(7, b'["message_removed","2025-01-01T00:00:00Z","nobody"]'))
    damage(store, "tools", 2, sealed(2, b'["from_the_future","2025-01-01T00:00:00Z"]'))
    assert faults(tmp_path, "long", "tools") == {"long": [7], "tools": [None]}


def test_a_damaged_length_does_not_keep_check_running(tmp_path, store):
    execute(store, "UPDATE statebus_sessions SET seq = 1000000000000 WHERE id = 'long'")
    assert faults(tmp_path, "long")["long"] == list(range(101, 1101))


def test_salvage_saves_all_but_the_damaged_record_and_changes_nothing(tmp_path, store):
    damage(store, "long", 50)
    before = execute(store, "SELECT * FROM statebus_records")
    assert "'long-salvaged'" in statebus(tmp_path, "check", "--salvage", *STORE, status=1).stdout
    saved = state_of(store, "long-salvaged")
    assert [int(message.text) for message in saved.messages] == [*range(1, 50), *range(51, 101)]
    assert saved.metadata == {"salvaged_from": "long"}
    assert set(before) < set(execute(store, "SELECT * FROM statebus_records"))
    statebus(tmp_path, "check", "long-salvaged", *STORE)


@pytest.mark.parametrize(
    ("session_id", "seq", "expected"),
    [
        ("tools", 2, [OUTLINE[0], ("user", "Result of c1:\nrain"), OUTLINE[3]]),
        ("tools", 3, OUTLINE),
        ("turn", 4, [("assistant", "Hello")]),
        ("turn", 5, [("assistant", "Hello")]),
    ],
    ids=["a call", "a result", "a reply", "the end of a turn"],
)
def test_salvage_leaves_a_session_that_can_go_on(tmp_path, store, session_id, seq, expected):
    damage(store, session_id, seq)
    statebus(tmp_path, "check", session_id, "--salvage", *STORE, status=1)
    saved = state_of(store, f"{session_id}-salvaged")
    assert outline(saved.messages) == expected
    assert (saved.open_calls, saved.status, saved.draft) == ([], "idle", None)


def test_a_damaged_session_does_not_stop_the_import_of_other_files(tmp_path, store):
    damage(store, "long", 50)
    files = [save(tmp_path, CHAT, name) for name in ("long.json", "new.json")]
    assert "record 50" in statebus(tmp_path, "import", *files, *STORE, status=1).stderr
    assert outline(state_of(store, "new").messages) == OUTLINE
