"""How the v2 files were made: by `python -m tests.format.make_v2` against release 1.1.

They are frozen, so never run it again. Each of the three stores holds what `fill` writes, and
v2.events.json.xz has their logs as they read then. Redis cannot hold a catalog, so that store's is
the SQLite file v2.catalog.db.gz.
"""

import asyncio
import json
import lzma
import random

from statebus import Message, Source, StateBus, ToolUseBlock, Usage, current_tool, stores
from statebus.events import MessageAdded, ReplyStarted, SessionRemoved
from statebus.plugins import Catalog, Worker
from tests.format.frozen import HERE, freeze, new_store
from tests.format.make_v1 import fixture_events

EVENTS = HERE / "v2.events.json.xz"
#: A file of two chunks, and a framework's record, with bytes that no text or JSON could hold.
FILE = b"\0\xff" + b"a" * 2**20
RECORD = b"\0\xff\n#raw"
SECRET = "my code is 4711"


async def look():
    await current_tool().progress("1 of 2")
    child = await current_tool().child_session()
    await child.add_message(Message.user("Look closer"))
    while not current_tool().state.tool_progress:
        await asyncio.sleep(0.01)
    return "seen"


async def agent(turn):
    """Call the tool that the user names, if there is one, and then answer."""
    tools = {"look": look, "pay": lambda: "paid"}
    async for window in turn.steps(tools, retry_safe=["look"]):
        if window[-1].text == "fail":
            raise RuntimeError("the model is down")
        async with turn.reply() as reply:
            if window[-1].text in tools:
                await reply.tool_call(window[-1].text)
            else:
                await reply.text("Done.")


def billed(text, id):
    source = Source("model", provider="openai", model="gpt-4o")
    return Message.assistant(text, id=id, source=source, usage=Usage(1000, 100))


async def write_conversations(bus):
    await bus.session("fixture").restore(fixture_events())

    chat = bus.session("海獭/{chat}")
    await chat.set_metadata(user="u2")
    file = await chat.attach(FILE, name="scan.bin", id="scan")
    await chat.attach(b"never sent", name="unused.txt", id="unused")
    await chat.add_message(Message.user(["Can I get a refund?", file], id="u1"))
    await bus.store.settle_links(chat.id, [file.id], [], 0)
    await chat.add_message(Message.user(SECRET, id="u2"))
    await chat.add_message(billed("First answer", "a1"))
    await chat.rewind("a1", drop=True)
    await chat.add_message(billed("Second answer", "a2"))
    await chat.switch_to("a1")
    await chat.fork("fork")
    await chat.erase("u2")

    framework = bus.session("framework")
    for key in ("purged", "kept"):
        await framework.set_record(key, RECORD)
    await framework.delete_records(["purged"])
    await framework.purge_records()
    for letter in "abc":  # Long rules are stored one by one.
        message = Message.assistant([ToolUseBlock("write", {"text": letter * 5000})])
        await framework.add_message(message)
        await framework.approve(message.tool_calls[0], remember=True)

    text = "".join(random.Random(1).choices("ab", k=36_000))  # Too long for zlib to see a repeat.
    for n in range(3):
        await bus.session("large").set_variable("text", f"{n}{text}")
    for n in range(1100):  # Enough old values to earn a checkpoint.
        await bus.session("counter").set_variable("n", n)
    while not await bus.store.read_checkpoint("counter"):
        await asyncio.sleep(0.01)

    await bus.session("gone").set_metadata(user="u4")
    await bus.session("gone").add_message(billed("Goodbye", "g1"))
    for id in ("p1", "poison", "p3"):
        await bus.session("parked").add_message(Message.user(id, id=id))


async def write_runs(bus):
    await bus.session("waiting").set_metadata(user="u3")
    await bus.session("waiting").set_permissions(mode="ask")
    await bus.session("waiting").send(Message.user("pay", id="w1"))
    for id, text in ("answered", "look"), ("failed", "fail"):
        await bus.session(id).send(Message.user(text))
        await bus.session(id).answered()
    while (state := await bus.session("waiting").snapshot()).status != "waiting" or state.turn_id:
        await asyncio.sleep(0.01)


async def cut_run():
    """Return the log that a worker leaves if it dies as its reply begins."""
    async with StateBus(plugins=[Worker(agent)]) as bus:
        await bus.session("cut").send(Message.user("Hello"))
        await bus.session("cut").answered()
        log = await bus.session("cut").history()
    return log[: [type(event) for event in log].index(ReplyStarted) + 1]


async def refuse_poison(event):
    if type(event) is MessageAdded and event.message.id == "poison":
        raise ValueError("naïve\npoison")


async def fill(target, catalog):
    """Write the store, and return each session's events as JSON data."""
    async with StateBus(target, plugins=[Worker(agent, retries=0)], on_error=ignore) as bus:
        await write_conversations(bus)
        await write_runs(bus)
    async with StateBus(target, plugins=[Catalog(catalog)], on_error=ignore) as bus:
        bus.subscribe(refuse_poison, MessageAdded, SessionRemoved, durable="billing", retries=0)
        await bus.drain()
        while await bus.store.pack(0, 100):
            pass
    async with StateBus(target) as bus:  # This stays loose, and no subscriber hears it.
        await bus.session("gone").delete()
        await bus.session("cut").restore(await cut_run())
        await bus.session("framework").set_record("loose", RECORD, about=[])
        await bus.session("fork").add_message(Message.user("An afterthought", id="f1"))
        queued = bus.session("queued")
        await queued.set_metadata(user="u3")
        for id in ("q1", "q2"):
            await queued.send(Message.user("Anyone there?", id=id))
        await queued.withdraw("q1")
        if not target.startswith("postgres"):
            await bus.store.reclaim()
        return {
            info.id: [event.to_dict() for event in await bus.session(info.id).history()]
            for info in await bus.sessions()
        }


def ignore(error, event):
    pass


if __name__ == "__main__":
    assert stores.FORMAT_VERSION == 2
    logs = {}
    for kind in ("sqlite", "postgres", "redis"):
        with new_store(kind, 2) as target, new_store("sqlite", 2) as catalog:
            logs[kind] = asyncio.run(fill(target, catalog if kind == "redis" else None))
            freeze(target, 2)
            if kind == "redis":
                freeze(catalog, 2, "catalog")
    EVENTS.write_bytes(lzma.compress(json.dumps(logs).encode()))
