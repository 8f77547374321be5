import sqlite3
from contextlib import closing
from datetime import date

import pytest

from statebus import Message
from tests.cli.support import json_lines, on_a_terminal, statebus, with_bus
from tests.servers import PASSWORD


@pytest.fixture
def source(tmp_path):
    async def fill(bus):
        await bus.session("long").update(lambda s: [s.set_variable("n", n) for n in range(1200)])
        for n in range(20):
            await bus.session(f"s/{n}").add_message(Message.user(f"Hello {n}"))
            await bus.session(f"s/{n}").set_metadata(user=f"u{n}", born=date(2000, 1, n + 1))

    with_bus(tmp_path / "from.db", fill)
    return tmp_path / "from.db"


async def contents(bus):
    return {
        info.id: (info.cursor, info.created_at, info.metadata, await bus.session(info.id).history())
        async for info in bus.sessions()
    }


def test_copy_keeps_ids_cursors_metadata_and_creation_times(tmp_path, source, durable):
    done = statebus(tmp_path, "copy", source, durable)
    assert (done.stdout, done.stderr) == ("Copied 1,240 new events; 21 sessions up to date.\n", "")
    assert with_bus(durable, contents) == with_bus(source, contents)
    (found,) = with_bus(durable, lambda bus: bus.sessions(where={"user": "u3"}))
    assert found.id == "s/3"
    statebus(tmp_path, "copy", durable, "back.db")
    assert with_bus(tmp_path / "back.db", contents) == with_bus(source, contents)


def test_copy_resumes_inside_a_session(tmp_path, source):
    start = with_bus(source, lambda bus: bus.session("long").history(limit=700))
    with_bus(tmp_path / "to.db", lambda bus: bus.session("long").restore(start))
    shown = on_a_terminal(tmp_path, "copy", source, "to.db")
    assert "━" in shown
    assert "Copied 540 new events" in shown
    assert with_bus(tmp_path / "to.db", contents) == with_bus(source, contents)
    assert "Copied 0 new events" in statebus(tmp_path, "copy", source, "to.db").stdout


def test_copy_names_what_it_cannot_copy_and_goes_on(tmp_path, source):
    target = tmp_path / "to.db"
    statebus(tmp_path, "copy", source, target, "--session", "s/1")
    with_bus(source, lambda bus: bus.session("s/1").set_variable("side", "from"))
    for parted in "s/1", "s/2":
        with_bus(target, lambda bus, id=parted: bus.session(id).set_variable("side", "to"))
    with closing(sqlite3.connect(source)) as db, db:
        db.execute("UPDATE statebus_records SET record = x'00' WHERE seq = 600")
    before = with_bus(target, contents)
    done = statebus(tmp_path, "copy", source, target, status=1)
    assert sorted(line.split("'")[1] for line in done.stderr.splitlines()) == ["long", "s/1", "s/2"]
    assert "18 sessions up to date. 3 sessions could not be copied" in done.stdout
    after = with_bus(target, contents)
    assert {id: after[id] for id in before} == before


def test_a_missing_source_creates_nothing(tmp_path):
    statebus(tmp_path, "copy", "from.db", "to.db", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("server", ["postgres_server", "redis_server"])
def test_no_output_holds_a_password(tmp_path, source, request, server):
    url = request.getfixturevalue(server).url().replace(PASSWORD, "wrong-hunter2")
    for args, status in [
        (("copy", source, url), 1),
        (("copy", source, "to.db", url), 2),
        (("import", url, "--store", source), 2),
        (("show", url, "--store", source), 1),
    ]:
        done = statebus(tmp_path, *args, status=status)
        assert len(done.stderr.splitlines()) == 1
        assert "hunter2" not in done.stdout + done.stderr


def test_a_log_of_many_full_pages_is_copied_checked_and_exported_whole(tmp_path):
    async def fill(bus):
        for n in range(7):
            await bus.session("s").set_variable("text", str(n) * 2**21)

    with_bus(tmp_path / "from.db", fill)
    assert "7 new events" in statebus(tmp_path, "copy", "from.db", "to.db").stdout
    assert "7 records in 1 session: all" in statebus(tmp_path, "check", "--store", "to.db").stdout
    lines = json_lines(statebus(tmp_path, "export", "s", "--store", "to.db"))
    assert [line["value"][0] for line in lines] == list("0123456")
