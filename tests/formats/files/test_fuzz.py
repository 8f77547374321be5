"""Whatever a file holds, only statebus errors come out, and what is accepted can be used."""

import asyncio
import copy
import json
import os
import sqlite3
from contextlib import closing

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from statebus import StateBus, StateBusError
from statebus.errors import ConflictError, FormatError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from statebus.formats.files import import_file
from tests.formats.files.apps import CALL_ITEM, FILES, OUTPUT_ITEM
from tests.formats.files.support import CHAT, lines, save
from tests.formats.files.test_claude_code import PARALLEL
from tests.formats.files.test_compaction import LOGS
from tests.formats.files.test_content import exported
from tests.formats.files.test_frameworks import SAVED
from tests.formats.files.test_importing import a_log
from tests.formats.files.test_layouts import RESPONSES

fuzz = settings(
    max_examples=int(os.environ.get("STATEBUS_FUZZ_EXAMPLES", 200)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def places(value):
    if isinstance(value, dict | list):
        for step in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, step
            yield from places(value[step])


def repeatable(log):
    time = {"at": "2025-01-01T00:00:00+00:00"}
    return [line | time | {"cursor": f"a.{line['seq']}"} if "seq" in line else line for line in log]


SEEDS = [
    *SAVED.values(),
    PARALLEL,
    *FILES.values(),
    *LOGS.values(),
    *([{"model": "m", "system": "s", "messages": CHAT, "response": r}] for r in RESPONSES.values()),
    repeatable(event.to_dict() for event in asyncio.run(a_log(7))),
]
KEYS = sorted(
    {step for _, step in places(SEEDS) if isinstance(step, str)}
    | {"timestamp", "session_id", "metadata", "mapping", "current_node", "parent", "agentId"}
)
WORDS = sorted(
    {p[s] for p, s in places(SEEDS[:-1]) if isinstance(p[s], str)} | {"", "\0", "\ud800"}
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
    ),
    max_leaves=6,
)


@st.composite
def damaged(draw, seeds=SEEDS):
    data = copy.deepcopy(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 4))):
        spots = list(places(data))
        if not spots:
            break
        parent, step = spots[draw(st.integers(0, len(spots) - 1))]
        action = draw(st.sampled_from(["replace", "delete", "add"]))
        if action == "delete":
            del parent[step]
        elif action == "add" and isinstance(parent, dict):
            parent[draw(st.sampled_from(KEYS))] = draw(values)
        else:
            parent[step] = draw(values)
    if isinstance(data, list) and draw(st.booleans()):
        return "".join(json.dumps(item) + "\n" for item in data)
    return json.dumps(data, indent=1)


async def try_import(path):
    async with StateBus() as bus:
        try:
            report = await import_file(bus, path, on_problem=str)
        except (ConflictError, FormatError) as error:
            assert path.name in str(error)
            return
        assert (await import_file(bus, path, on_problem=str)).added == 0
        for session_id in report.sessions:
            messages = (await bus.session(session_id).snapshot()).messages
            for format in anthropic, gemini, openai_chat, openai_responses:
                try:
                    json.dumps(format.to_request(messages))
                except StateBusError as error:
                    assert str(error)


@fuzz
@given(damaged())
def test_damaged_structure(tmp_path, text):
    asyncio.run(try_import(save(tmp_path, text)))


@fuzz
@given(
    st.sampled_from(
        [lines(*PARALLEL), json.dumps({"messages": CHAT}, indent=1), lines(CHAT, CHAT)]
    ),
    st.sampled_from(["utf-8", "utf-16"]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=6)), max_size=4),
)
def test_damaged_bytes(tmp_path, text, encoding, edits):
    data = bytearray(text.encode(encoding))
    for place, length, new in edits:
        start = int(place * len(data))
        data[start : start + length] = new
    asyncio.run(try_import(save(tmp_path, bytes(data))))


@fuzz
@given(damaged([repeatable(asyncio.run(exported(b"ab", b"cd")))]))
def test_a_damaged_export_with_an_attachment(tmp_path, text):
    asyncio.run(try_import(save(tmp_path, text)))


ITEMS = [CHAT[0], CALL_ITEM, OUTPUT_ITEM, {"id": "__fake_id__", "type": "reasoning"}]
CELLS = st.sampled_from([None, 1, 2, 0.5, "", "a", "\0", b"\xff", *map(json.dumps, ITEMS)])


@fuzz
@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS, CELLS), max_size=5),
    st.lists(st.tuples(st.integers(0, 1023), st.integers(0, 255)), max_size=3),
)
def test_a_damaged_database(tmp_path, rows, edits):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA page_size = 512")
        db.execute("CREATE TABLE items (id, session_id, message_data, created_at)")
        db.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", rows)
        db.commit()
        data = bytearray(db.serialize())
    for place, byte in edits:
        data[place] = byte
    asyncio.run(try_import(save(tmp_path, bytes(data))))
