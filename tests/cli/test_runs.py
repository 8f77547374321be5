"""The commands on a store whose worker died with a run, an inbox and a child unfinished."""

import anyio
import pytest

from statebus import Message, current_tool
from statebus.cli._store import PAGE
from tests.cli.support import json_lines, state_of, statebus, with_bus
from tests.cli.test_check import STORE, damage
from tests.runs.support import Model, answered, say, texts, working

QUEUED = "next \x1b[2J"


async def ask(n):
    await current_tool().progress("asking")
    child = await current_tool().child_session()
    await child.send(Message.user("why?", id="task"))
    return (await child.answered()).messages[-1].text


def agent(before_end=None):
    return Model({"ask": ask}, before_end, retry_safe=["ask"])


@pytest.fixture
def child(tmp_path):
    """Fill chat.db, and return the id of the child of session "s"."""

    async def fill(copy):
        replying = anyio.Event()

        async def hang():
            replying.set()
            await anyio.sleep_forever()

        async with working(None, agent(hang)) as bus:
            await say(bus.session("s"), "use ask")
            await replying.wait()
            await bus.session("s").send(Message.user(QUEUED))
            (id,) = (await bus.session("s").snapshot()).children.values()
            for name in ("s", id):
                await copy.session(name).restore(await bus.session(name).history())
        await copy.session(id).fork("fork")
        return id

    return with_bus(tmp_path / "chat.db", fill)


def listed(tmp_path, *store):
    return {row["id"]: row for row in json_lines(statebus(tmp_path, "ls", "--json", *store))}


def test_reading_commands_show_the_dead_turn_and_the_inbox_and_write_nothing(tmp_path, child):
    before = listed(tmp_path, *STORE)
    marks = {id: (row["status"], row["abandoned"]) for id, row in before.items()}
    assert marks == {"s": ("running", True), child: ("running", True), "fork": ("idle", False)}
    assert statebus(tmp_path, "ls", *STORE).stdout.count(" abandoned") == 2
    assert statebus(tmp_path, "show", "s", *STORE).stdout.endswith("queued\n  next \\x1b[2J\n\n")
    shown = json_lines(statebus(tmp_path, "show", "s", "--json", *STORE))
    assert [message.get("queued") for message in shown] == [None, None, True]
    assert "all sound" in statebus(tmp_path, "check", *STORE).stdout
    assert listed(tmp_path, *STORE) == before


@pytest.mark.parametrize("way", ["copy", "import", "replay"])
def test_a_moved_session_takes_its_child_along_and_a_worker_finishes_it(tmp_path, child, way):
    if way == "copy":
        statebus(tmp_path, "copy", "chat.db", "new.db", "--session", "s")
    else:
        (tmp_path / "s.jsonl").write_text(statebus(tmp_path, "export", "s", *STORE).stdout)
        output = statebus(tmp_path, way, "s.jsonl", "--store", "new.db").stdout
        assert way == "import" or "message_queued queue: next \\x1b[2J" in output
    assert listed(tmp_path, "--store", "new.db").keys() == {"s", child}
    for id in ("s", child):
        assert state_of(tmp_path / "new.db", id) == state_of(tmp_path / "chat.db", id)

    async def finish():
        async with working(tmp_path / "new.db", agent(), lease=2) as bus:
            return await answered(bus.session("s"))

    assert texts(anyio.run(finish))[2:] == ["re: why?", "re: use ask", QUEUED, f"re: {QUEUED}"]


def test_rm_deletes_the_child_but_not_a_fork_of_it(tmp_path, child):
    said = statebus(tmp_path, "rm", "s", *STORE).stdout
    assert said == f"Deleted s.\nDeleted {child}, which descended from it.\n"
    assert listed(tmp_path, *STORE).keys() == {"fork"}


@pytest.mark.parametrize("lost", ["message_queued", "message_added", "run_started", "tool_started"])
def test_salvage_keeps_what_was_said_and_leaves_a_worker_nothing_to_do(tmp_path, child, lost):
    store = tmp_path / "chat.db"
    log = with_bus(store, lambda bus: bus.session("s").history())
    damage(store, "s", next(event.seq for event in log if event.type == lost))
    statebus(tmp_path, "check", "s", "--salvage", *STORE, status=1)
    state = state_of(store, "s-salvaged")
    assert (texts(state)[:2], state.inbox, state.run_id) == (["use ask", "ask()"], [], None)
    assert list(state.children.values()) == [child]
    log = with_bus(store, lambda bus: bus.session("s-salvaged").history())
    assert [e.message.text for e in log if e.type == "message_queued"][-1] == QUEUED
    statebus(tmp_path, "check", "s-salvaged", *STORE)


def test_a_worker_on_the_target_does_not_take_a_part_of_a_copy_for_the_whole(tmp_path):
    def pad(count):
        return lambda state: [state.set_variable("n", n) for n in range(count)]

    async def fill(bus):
        session = bus.session("s")
        await say(session, "old")
        await session.update(pad(20 * PAGE))
        await session.withdraw("old")
        await say(session, "new")

    async def copy():
        async with working(tmp_path / "new.db", Model()) as bus:
            await anyio.to_thread.run_sync(statebus, tmp_path, "copy", "chat.db", "new.db")
            return await answered(bus.session("s"))

    with_bus(tmp_path / "chat.db", fill)
    assert texts(anyio.run(copy)) == ["new", "re: new"]
