"""How v1.db.gz and v1.pickle.gz were made: by running this file against release 1.0.

They are frozen, so never run it again. The tests call `values` to make today's counterparts.
"""

import asyncio
import gzip
import json
import pickle
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import statebus as sb
from statebus import errors, events, stores
from statebus.formats import files
from statebus.plugins import TokenTotals

HERE = Path(__file__).parent
NOON = datetime(2026, 1, 31, 12, tzinfo=UTC)


def fixture_events():
    lines = (HERE / "v1.jsonl").read_bytes().splitlines()
    return [events.Event.from_dict(json.loads(line)) for line in lines]


async def fill(path):
    """Write three sessions, and a fourth that is deleted."""
    async with sb.StateBus(path) as bus:
        await bus.session("deleted").set_metadata(user="u1")
        await bus.session("fixture").restore(fixture_events())
        await bus.session("deleted").delete()
        await bus.session("counter").set_metadata(user="u2", plan="free")
        for n in range(1100):  # Enough old values to earn a checkpoint.
            await bus.session("counter").set_variable("n", n)
        await bus.session("海獭/leased").add_message(sb.Message.user("Hello", id="m1"))
        async with stores.store_for(path) as store:
            assert await store.lease("海獭/leased", "worker1", 100 * 365 * 86400)
            while not await store.read_checkpoint("counter"):
                await asyncio.sleep(0.01)


def long_log():
    """Return events that outgrow the first level of every collection, and leave holes in it."""
    state, log = sb.AppState("long"), []
    state.subscribe(log.append)
    for n in range(150):
        call = sb.ToolUseBlock("look", {"n": n}, id=f"c{n}")
        state.add_message(sb.Message.assistant([call], id=f"a{n}"))
        state.add_message(sb.Message.tool_result(state.messages[-1].tool_calls[0], "ok"))
        state.add_message(sb.Message.user(f"Text {n}", id=f"u{n}"))
        state.set_variable(f"v{n}", [n])
        state.add_task(sb.Task(f"Task {n}", id=f"t{n}"))
    for n in range(0, 150, 7):
        state.remove_message(f"u{n}")
        state.delete_variable(f"v{n}")
    state.pin_message("u1")
    state.rewind("u141")
    return log


def states(log):
    found = [sb.ImmutableState(log[0].session_id)]
    for event in log:
        found.append(found[-1].apply(event))
    return found


async def idle_stats():
    async with sb.StateBus() as bus:
        return bus.stats()._replace(tasks=2)  # How many it runs is its own business.


def values(long):
    """Return, by name, the values that a program may have pickled. ``long`` is a `long_log`."""
    log = fixture_events()
    folded = states(log)
    last = folded[-1]
    return {
        "events": log,
        "long log": long,
        "states": folded,
        "long state": states(long)[-1],
        "messages": list(last.messages),
        "drafts": [state.draft for state in folded],
        "variables": dict(last.variables),
        "metadata": last.metadata,
        "tool calls": dict(last.tool_calls),
        "tasks": list(last.ready_tasks),
        "settings": [last.permissions, last.tool_context, last.usage],
        "window": sb.MessageWindow(10, 5000, max_images=2),
        "selected": sb.MessageWindow().select(last),
        "blocks": [sb.OpaqueBlock("odd", extra={"a": 1}), sb.ImageBlock("https://a.example/i")],
        "snapshot": sb.Snapshot(last, last.seq, log[-1].cursor),
        "info": sb.SessionInfo("fixture", 54, log[-1].cursor, NOON, NOON, last.metadata, "1"),
        "stats": asyncio.run(idle_stats()),
        "totals": TokenTotals(3, {"user": 3}, last.usage),
        "problem": files.Problem("chat.jsonl", 3, "not JSON"),
        "store values": [
            stores.Append("s", "log", 0, [b"1"], 1, 2, 0.0),
            stores.Head("log", 1),
            stores.Page("log", 1, [(1, b"1")]),
            stores.Listing("s", "log", 1, 0.0, 0.0, None, "1"),
        ],
    }


async def unequal_values():
    """Return values that are checked part by part, because no two are ever equal."""
    async with sb.StateBus() as bus:
        bus.subscribe(asyncio.sleep, events.StateReset, buffer=7)
        stats = bus.stats()
    state = sb.AppState("mutable")
    state.add_message(sb.Message.user("Hello", id="m1"))
    state.set_variable("a", [1])
    return {"busy stats": stats, "mutable state": state, "error": errors.ConflictError("lost")}


if __name__ == "__main__":
    assert stores.FORMAT_VERSION == 1
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(fill(path := Path(folder, "v1.db")))
        (HERE / "v1.db.gz").write_bytes(gzip.compress(path.read_bytes()))
    made = values(long_log()) | asyncio.run(unequal_values())
    pickles = {name: pickle.dumps(value) for name, value in made.items()}
    (HERE / "v1.pickle.gz").write_bytes(gzip.compress(pickle.dumps(pickles)))
