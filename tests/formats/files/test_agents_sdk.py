"""SQLite files, which the real Agents SDK writes here."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest

pytest.importorskip("agents", reason="needs the extra openai-agents")

from agents import SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession

from statebus import StateBus
from statebus.errors import FormatError, InvalidValueError
from statebus.formats.files import import_file
from statebus.integrations.openai_agents import StateBusSession
from tests.cli.support import state_of, statebus
from tests.formats.files.apps import ASK, CALL_ITEM, OUTPUT_ITEM, SAY
from tests.formats.files.support import (
    OUTLINE,
    assistant,
    outline,
    read,
    read_clean,
    requests,
    save,
    user,
)

REPLY = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "status": "completed",
    "content": [{"type": "output_text", "text": SAY, "annotations": []}],
}
ITEMS = [user(ASK), CALL_ITEM, OUTPUT_ITEM, REPLY]


def write(path, session_id="alice", items=ITEMS, **tables):
    with closing(SQLiteSession(session_id, path, **tables)) as session:
        asyncio.run(session.add_items(items))
    return path


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def test_the_sdk_goes_on_from_an_imported_session_and_its_file_is_untouched(tmp_path):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    items = [ITEMS[0], reasoning, CALL_ITEM | {"id": "fc_1"}, *ITEMS[2:]]
    path = write(write(tmp_path / "old #1?.db", items=items), "bob", [user("Hi")])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    async def move():
        async with StateBus() as bus:
            reports = [await import_file(bus, path, strict=True) for _ in range(2)]
            assert [(r.sessions, r.added) for r in reports] == [
                (("alice", "bob"), n) for n in (5, 0)
            ]
            return await StateBusSession(bus.session("alice")).get_items()

    assert asyncio.run(move()) == items
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_file_that_the_app_has_open_is_read_to_its_last_write(tmp_path):
    path = tmp_path / "old.db"
    with closing(SQLiteSession("alice", path)) as session:
        asyncio.run(session.add_items(ITEMS))
        before = path.read_bytes()
        assert ASK[:7].encode() not in before, "the items are still in the write-ahead log"
        assert outline(read_clean(path).messages) == OUTLINE
        assert path.read_bytes() == before


def test_tables_may_have_any_name_and_rows_keep_their_time(tmp_path):
    path = write(tmp_path / "old.db", sessions_table="chats", messages_table="said")
    sql(path, "UPDATE said SET created_at = '2026-03-04 05:06:07'")
    sql(path, 'ALTER TABLE said RENAME TO "a ""b"" {}"')
    found = read_clean(path)
    assert (found.id, found.format, outline(found.messages)) == ("alice", "openai_agents", OUTLINE)
    assert {m.timestamp for m in found.messages} == {datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)}


def test_each_branch_of_an_advanced_session_is_a_session(tmp_path):
    async def branch(session):
        await session.add_items([user("a"), assistant("b"), user("c"), assistant("d")])
        await session.create_branch_from_turn(2, "retry")
        await session.add_items([user("e")])

    path = tmp_path / "old.db"
    with closing(
        AdvancedSQLiteSession(session_id="s", db_path=path, create_tables=True)
    ) as session:
        asyncio.run(branch(session))
    found, problems = read(path)
    texts = {one.id: "".join(message.text for message in one.messages) for one in found}
    assert (texts, problems) == ({"s": "abcd", "s-branch-retry": "abe"}, [])


def test_the_sdks_marks_on_another_models_items_reach_no_provider(tmp_path):
    marks = {"id": "__fake_id__", "provider_data": {"model": "__fake_model__"}}
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    items = [ITEMS[0], reasoning | marks, CALL_ITEM | marks, OUTPUT_ITEM, REPLY | marks]
    messages = read_clean(write(tmp_path / "old.db", items=items)).messages
    assert outline(messages) == [OUTLINE[0], ("assistant", ("thinking", "Hm")), *OUTLINE[1:]]
    assert "__fake" not in requests(messages)


def test_rows_that_cannot_be_read_are_counted(tmp_path):
    path = write(tmp_path / "old.db", items=[*ITEMS, *[{"__enc__": 1, "payload": "gAAA"}] * 2])
    sql(path, "INSERT INTO agent_messages (session_id, message_data) VALUES ('alice', ?)", b"{\xff")
    (found,), problems = read(path)
    assert outline(found.messages) == OUTLINE
    assert problems[0][0] == 5 and problems[0][1].endswith("as JSON instead (2 times)")
    assert problems[-1] == (7, "skipped: a row that is not JSON")


def test_the_advice_for_each_other_database_works(tmp_path):
    statebus(tmp_path, "import", write(tmp_path / "old.db"), "--store", "a.db")
    assert (
        "statebus copy" in statebus(tmp_path, "import", "a.db", "--store", "b.db", status=1).stderr
    )
    statebus(tmp_path, "copy", "a.db", "b.db")
    assert outline(state_of(tmp_path / "b.db", "alice").messages) == OUTLINE

    sql(tmp_path / "app.db", "CREATE TABLE notes (text)")
    with pytest.raises(FormatError, match=r"\['notes'\].*a session_id, a role and a content"):
        read(tmp_path / "app.db")
    assert read_clean(save(tmp_path, json.dumps([user("Hi") | {"session_id": "s"}]))).id == "s"

    cut = (tmp_path / "old.db").read_bytes()[:5000]
    with pytest.raises(FormatError, match=r"cannot read the database .*cut\.db.*backup"):
        read(save(tmp_path, cut, "cut.db"))


IS_LOCKED = """
import fcntl, sys
for name in sys.argv[1:]:
    try:
        fcntl.lockf(open(name, "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        print("locked")
"""


@pytest.mark.parametrize("name", ["chat.db", "chat.db-shm", "chat.db-wal", "link.json"])
def test_reading_a_database_costs_this_process_none_of_its_locks(tmp_path, name):
    path = write(tmp_path / "chat.db")
    (tmp_path / "link.json").symlink_to(path)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM agent_messages").fetchall() == [(4,)]
        if "-" in name:
            with pytest.raises(FormatError, match=r"part of a SQLite database; import chat\.db"):
                read(tmp_path / name)
        else:
            assert outline(read_clean(tmp_path / name).messages) == OUTLINE
        command = [sys.executable, "-c", IS_LOCKED, path, f"{path}-shm"]
        assert subprocess.check_output(command, text=True).split() == ["locked", "locked"]


def test_the_sdks_file_can_be_the_store_too(tmp_path):
    path = write(tmp_path / "chat.db")
    rows = sql(path, "SELECT * FROM agent_messages")
    statebus(tmp_path, "import", "chat.db", "--store", "chat.db")
    assert outline(state_of(path, "alice").messages) == OUTLINE
    assert sql(path, "SELECT * FROM agent_messages") == rows


def test_an_encoding_for_a_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        db.execute("CREATE TABLE agent_messages (id, session_id, message_data, created_at)")
    with pytest.raises(InvalidValueError, match="has its own encoding"):
        read(tmp_path / "a.db", encoding="cp1252")


def test_rows_whose_ids_are_not_numbers_are_reported_at_line_0(tmp_path):
    path = tmp_path / "a.db"
    sql(path, "CREATE TABLE t (id, session_id, message_data, created_at)")
    for row in (None, "junk"), ("a", "[1]"), (7, json.dumps(user("Hi"))):
        sql(path, "INSERT INTO t VALUES (?, 'alice', ?, NULL)", *row)
    (found,), problems = read(path)
    assert (outline(found.messages), [line for line, _ in problems]) == ([("user", "Hi")], [0, 0])


def test_a_table_name_that_is_not_utf_8_is_damage(tmp_path):
    path = tmp_path / "a.db"
    sql(path, "CREATE TABLE tableX (id, session_id, message_data, created_at)")
    path.write_bytes(path.read_bytes().replace(b"tableX", b"table\xff"))
    with pytest.raises(FormatError, match=r"cannot read the database .*a\.db.*\.recover"):
        read(path)
