import asyncio
import gzip
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from statebus import Message, StateBus
from statebus.plugins import Catalog
from tests.cli.support import json_lines, statebus, with_bus
from tests.plugins.catalog.support import answer

DAY = datetime(2025, 3, 1, tzinfo=UTC)


async def write(bus):
    alice, bob = bus.session("alice"), bus.session("bob")
    await alice.set_metadata(user="u1")
    await alice.add_message(Message.user("A refund\x1b[2J, please", id="asks", timestamp=DAY))
    await alice.add_message(answer("No refund", (1000, 100), id="no", timestamp=DAY.replace(day=2)))
    await alice.fork("fork", 2)
    await bob.set_metadata(user="退\x1b")
    await bob.add_message(answer("Hello", (2000, 0), timestamp=DAY))
    await bob.add_message(answer("Hello", (5, 5), model="home-made", timestamp=DAY))


def with_catalog(store, place, work):
    async def run():
        async with StateBus(store, plugins=[Catalog(place)]) as bus:
            await work(bus)

    asyncio.run(run())


@pytest.mark.parametrize("has_catalog", [True, False])
def test_search_and_usage_with_and_without_a_catalog(durable, has_catalog, tmp_path):
    place = str(tmp_path / "catalog.db") if has_catalog and durable.startswith("redis") else None
    with_catalog(durable, place, write) if has_catalog else with_bus(durable, write)
    options = ["--store", durable, "--json", *(["--catalog", place] if place else [])]

    done = statebus(tmp_path, "search", "REFUND", "no", "--where", "user=u1", *options)
    hit = {"session_id": "alice", "message_id": "no", "seq": 3, "role": "assistant"}
    assert json_lines(done) == [hit | {"at": "2025-03-02T00:00:00+00:00", "snippet": "No refund"}]
    assert done.stderr == ""
    totals = json_lines(statebus(tmp_path, "usage", "--by", "user,day", *options))
    assert [(t["group"], t["input_tokens"], t["dollars"], t["unpriced_calls"]) for t in totals] == [
        ({"user": "u1", "day": "2025-03-02"}, 1000, 0.0035, 0),
        ({"user": "退\x1b", "day": "2025-03-01"}, 2005, None, 1),
    ]
    assert len(with_bus(durable, lambda bus: bus.subscribers())) == has_catalog


def test_the_text_forms_are_safe_and_say_unknown(tmp_path):
    with_catalog(tmp_path / "bus.db", None, write)
    before = (tmp_path / "bus.db").read_bytes()
    filters = ["--role", "user", "--until", "2025-03-02", "--limit", 1]
    shown = statebus(tmp_path, "search", "refund", *filters, "--store", "bus.db").stdout
    assert shown.endswith("  user: A refund\\x1b[2J, please\n")
    assert shown.count("\n") == 1
    assert statebus(tmp_path, "usage", "--by", "user", "--store", "bus.db").stdout.splitlines() == [
        "USER    CALLS  INPUT  CACHED  OUTPUT  DOLLARS",
        "u1          1  1,000       0     100   0.0035",
        "退\\x1b      2  2,005       0       5  unknown  (0.0050, and 1 call with no price)",
    ]
    assert (tmp_path / "bus.db").read_bytes() == before


def test_a_catalog_that_lags_says_so_and_shows_nothing_deleted(tmp_path):
    async def move_on(bus):
        await bus.session("late").add_message(Message.user("refund"))
        await bus.store.delete("alice")

    def sessions(*options):
        done = statebus(tmp_path, "search", "refund", "--store", "bus.db", "--json", *options)
        return [hit["session_id"] for hit in json_lines(done)], done.stderr

    with_catalog(tmp_path / "bus.db", None, write)
    with_bus(tmp_path / "bus.db", move_on)
    stale, warning = sessions()
    assert stale == ["fork"]
    assert "the catalog is behind in 2 sessions" in warning
    assert sessions("--from-log") == (["late", "fork"], "")


def test_a_store_in_format_1_is_read_as_it_is(tmp_path):
    async def own_tokens(bus):
        total = 0
        async for info in bus.sessions():
            session, origin = bus.session(info.id), info.metadata.get("forked_from", {"seq": 0})
            inherited = await session.snapshot(origin["seq"])
            total += (await session.snapshot()).usage.input_tokens - inherited.usage.input_tokens
        return total

    old = gzip.decompress((Path(__file__).parents[1] / "format" / "v1.db.gz").read_bytes())
    (tmp_path / "v1.db").write_bytes(old)
    (total,) = json_lines(statebus(tmp_path, "usage", "--store", "v1.db", "--json"))
    assert (tmp_path / "v1.db").read_bytes() == old
    assert total["input_tokens"] == with_bus(tmp_path / "v1.db", own_tokens) > 0


def test_a_damaged_log_is_named_after_the_rest_is_shown(tmp_path):
    with_bus(tmp_path / "bus.db", write)
    with closing(sqlite3.connect(tmp_path / "bus.db")) as db, db:
        bob = "(SELECT key FROM statebus_sessions WHERE id = 'bob')"
        db.execute(f"UPDATE statebus_records SET record = x'00' WHERE session = {bob}")
    done = statebus(tmp_path, "usage", "--store", "bus.db", "--json", status=1)
    assert json_lines(done)[0]["input_tokens"] == 1000
    assert "damaged" in done.stderr
    assert "'bob'" in done.stderr


def test_bad_arguments_are_named(tmp_path):
    with_bus(tmp_path / "bus.db", write)
    for words, status, problem in [
        (["usage", "--since", "yesterday"], 2, "'yesterday' is not like 2026-01-31"),
        (["usage", "--by", "user,"], 2, "--by has an empty name"),
        (["search", "x", "--catalog", "absent.db"], 1, "absent.db"),
        (["search", "x", "--catalog", "bus.db"], 1, "there is no catalog in"),
    ]:
        assert problem in statebus(tmp_path, *words, "--store", "bus.db", status=status).stderr
    assert not (tmp_path / "absent.db").exists()


def test_real_conversations_are_found_and_added_up(durable, samples, tmp_path):
    files = [
        samples / "openai-chat/taubench-20.jsonl",
        samples / "claude-code/cclog-headless.jsonl",
    ]
    statebus(tmp_path, "import", *files, "--store", durable)
    place = str(tmp_path / "catalog.db") if durable.startswith("redis") else None
    spent = []

    async def read(bus):
        spent.extend([(await bus.session(i.id).snapshot()).usage async for i in bus.sessions()])

    with_catalog(durable, place, read)
    options = ["--store", durable, "--json", *(["--catalog", place] if place else [])]
    lines = [json.loads(line) for line in files[0].read_text().splitlines()]
    chats = [
        line if isinstance(line, list) else line.get("traj") or line["messages"] for line in lines
    ]
    wanted = [
        message
        for chat in chats
        for message in chat
        if message.get("name") == "get_reservation_details" and '"economy"' in message["content"]
    ]
    filters = ["--tool", "get_reservation_details", "--role", "tool", "--limit", 1000]
    done = statebus(tmp_path, "search", "cabin", "economy", *filters, *options)
    basic = [hit for hit in json_lines(done) if "basic_economy" in hit["snippet"]]
    assert len(json_lines(done)) - len(basic) == len(wanted) > 5
    (total,) = json_lines(statebus(tmp_path, "usage", *options))
    assert total["input_tokens"] == sum(usage.input_tokens for usage in spent) > 0
    assert total["dollars"] > 0
    assert done.stderr == ""


def test_a_fork_of_release_1_is_told_from_a_session_that_only_claims_to_be_one(tmp_path):
    async def fill(bus):
        session = bus.session("parent")
        await session.add_message(answer("one", (1, 0)))
        await session.add_message(answer("two", (20, 0)))
        await session.fork("new")
        log = await bus.session("new").history()
        await bus.session("old").restore([event.replace(log_id="0" * 16) for event in log])
        await bus.session("claims").set_metadata(log[-1].metadata)
        await bus.session("claims").add_message(answer("three", (300, 0)))
        await bus.session("claims").add_message(answer("four", (4000, 0)))

    with_bus(tmp_path / "bus.db", fill)
    done = statebus(tmp_path, "usage", "--by", "session", "--store", "bus.db", "--json")
    totals = {total["group"]["session"]: total["input_tokens"] for total in json_lines(done)}
    assert totals == {"claims": 4300, "parent": 21}
