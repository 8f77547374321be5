import asyncio
import sqlite3
from contextlib import closing

import anyio.to_thread
import pytest

from statebus import StateBus
from statebus.errors import NotFoundError
from statebus.events import Event, SessionRemoved
from tests.cli.support import json_lines, statebus, with_bus
from tests.plugins.support import until

NASTY = "a\x1b]0;title\x07\x1b[2J\n\u202eb"


def command(folder, *args, **options):
    return statebus(folder, "subscribers", *args, "--store", "chat.db", **options)


def work(store, failing=(), name="billing", sessions=()):
    """Write two events to each session, and run a worker. Returns what it heard."""
    heard = []

    async def charge(event):
        if event.session_id in failing:
            raise ValueError(f"no customer {event.session_id}")
        heard.append((event.session_id, event.seq))

    async def main():
        async with StateBus(store, on_error=lambda *_: None) as bus:
            bus.subscribe(charge, Event, SessionRemoved, durable=name, retries=0)
            for session_id in sessions:
                await bus.session(session_id).update(lambda s: [s.set_variable(k, 1) for k in "xy"])

    asyncio.run(main())
    return sorted(heard)


@pytest.fixture
def store(tmp_path):
    work(tmp_path / "chat.db", failing="ab", sessions="abc")
    return tmp_path / "chat.db"


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return list(db.iterdump())


def test_showing_gives_lag_and_parked_events_and_changes_nothing(store, tmp_path):
    before = dump(store)
    _, row, *parked = command(tmp_path).stdout.splitlines()
    assert [row.split()[0], *row.split()[2:]] == ["0", "ago", "4", "2", "billing"]
    assert [line.strip() for line in parked] == [
        f"session '{id}' is parked at event 1: ValueError: no customer {id}" for id in "ab"
    ]
    (info,) = json_lines(command(tmp_path, "billing", "--json"))
    assert info.pop("idle") >= 0
    events = [{"session_id": id, "seq": 1, "error": f"ValueError: no customer {id}"} for id in "ab"]
    assert info == {"name": "billing", "workers": 0, "lag": 4, "parked": events}
    assert dump(store) == before


def test_a_store_without_subscribers_says_so_and_none_is_created(tmp_path):
    command(tmp_path, status=1)
    assert not (tmp_path / "chat.db").exists()
    with_bus(tmp_path / "chat.db", lambda bus: bus.session("a").set_variable("n", 1))
    assert command(tmp_path).stdout == "The store has no durable subscribers.\n"
    assert "no subscriber 'x'" in command(tmp_path, "x", "--retry", status=1).stderr


def test_skip_can_name_the_last_event_to_pass_over(store, tmp_path):
    command(tmp_path, "billing", "--skip", "--session", "a", "--through", "2")
    assert not [heard for heard in work(store) if heard[0] == "a"]
    assert "a" not in command(tmp_path, "billing", "--json").stdout.split('"')


def test_skip_retry_and_rewind_decide_what_the_next_worker_hears(store, tmp_path):
    command(tmp_path, "billing", "--skip", "--session", "a")
    assert work(store) == [("a", 2)]
    assert command(tmp_path, "billing", "--retry").stdout == (
        "billing will try 1 parked event again.\n"
    )
    assert work(store) == [("b", 1), ("b", 2)]
    command(tmp_path, "billing", "--rewind", "--session", "c")
    assert work(store) == [("c", 1), ("c", 2)]
    assert json_lines(command(tmp_path, "billing", "--rewind", "--all", "--json")) == [
        {"name": "billing", "action": "rewind", "count": 3}
    ]
    assert len(work(store)) == 6


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("billing --rewind", "needs either --session or --all"),
        ("billing --rewind --all --session a", "needs either --session or --all"),
        ("billing --skip", "--skip needs --session"),
        ("billing --remove --session a", "--session goes with"),
        ("billing --retry --remove", "only one of"),
        ("billing --all", "--all goes with"),
        ("billing --force", "--force goes with"),
        ("--retry", "needs a subscriber's NAME"),
    ],
)
def test_an_unclear_request_is_refused(tmp_path, words, complaint):
    assert complaint in command(tmp_path, *words.split(), status=2).stderr


def test_a_name_with_a_live_worker_is_removed_only_by_force(tmp_path):
    async def main():
        failures = []
        async with StateBus(tmp_path / "chat.db", on_error=lambda e, _: failures.append(e)) as bus:
            bus.subscribe(ignore, durable="billing")
            await bus.drain()
            refused = await anyio.to_thread.run_sync(lambda: remove(status=1))
            assert "has 1 live worker" in refused.stderr
            assert len(await bus.subscribers()) == 1
            await anyio.to_thread.run_sync(remove, "--force")
            await until(lambda: failures)
            assert ([*map(type, failures)], await bus.subscribers()) == ([NotFoundError], [])

    async def ignore(event):
        pass

    def remove(*args, **options):
        return command(tmp_path, "billing", "--remove", *args, **options)

    asyncio.run(main())
    work(tmp_path / "chat.db")
    assert remove().stdout == "Removed billing.\n"


def test_names_ids_and_errors_stay_text_and_a_long_list_is_cut(tmp_path):
    ids = [f"{NASTY}{n}" for n in range(12)]
    work(tmp_path / "chat.db", failing=ids, name=NASTY, sessions=ids)
    shown = command(tmp_path).stdout
    assert (len(shown.splitlines()), "and 2 more" in shown) == (13, True)
    whole = command(tmp_path, NASTY).stdout
    assert len(whole.splitlines()) == 14
    as_json = command(tmp_path, "--json")
    assert json_lines(as_json)[0]["parked"][0]["session_id"] == ids[0]
    skipped = command(tmp_path, NASTY, "--skip", "--session", ids[0]).stdout
    assert (shown + whole + as_json.stdout + skipped).replace("\n", "").isprintable()
