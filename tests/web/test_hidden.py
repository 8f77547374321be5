"""Other events and views repeat parts of a message. None may, if that message is hidden."""

import json
import re

import attrs
import pytest

from statebus import Message, Source, ToolResultBlock, ToolUseBlock, current_tool
from statebus.events import MessageAdded, ReplyStarted
from statebus.web import Show
from tests.engine.support import reached
from tests.web.support import events, run_node

pytestmark = pytest.mark.anyio

RUN = {"threadId": "s", "runId": "r", "messages": []}
SHOWS = {"system": Show(system=True), "summary": Show(summaries=True)}


def secrets(served):
    return set(re.findall(r"SECRET_([a-z]+)", str(served)))


def calling(kind, *ids):
    calls = [ToolUseBlock("SECRET_name", {"q": "SECRET_input"}, id=id) for id in ids]
    return Message.assistant(calls, source=Source(kind))


async def everything(client, session):
    """The event stream from the start, and the view at every seq."""
    seq = (await session.snapshot()).seq
    async with events(client, params={"after": 0}) as stream:
        frames = await stream.through(seq=seq)
    assert [frame["seq"] for frame in frames] == list(range(1, seq + 1))
    return frames, [(await client.get(f"/sessions/s?seq={n}")).json() for n in range(seq + 1)]


@pytest.mark.parametrize("kind", SHOWS)
async def test_no_step_of_a_hidden_call_shows_it(open_bus, serve, kind):
    bus = await open_bus()
    session, client = bus.session("s"), await serve(bus)
    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        await turn.add_message(message := calling(kind, "run", "late"))
        run, late = message.tool_calls
        for call in (run, late):
            await session.approve(call.key)
        await turn.run_tool(run, lambda q: "Done")
        await turn.submit_tool(late)
        await turn.wait_tool(late, timeout=0.001)
        await session.finish_tool(late.key, "SECRET_late")
    refused = await client.post("/sessions/s/approve", json={"key": run.key})
    assert refused.status_code == 409
    frames, views = await everything(client, session)
    assert secrets([frames, views, refused.text]) == set()
    steps = {"tool_status_changed", "tool_started", "tool_executed", "late_tool_result"}
    assert {frame["type"] for frame in frames if frame.get("hidden")} >= steps
    assert any(view["open_calls"] for view in views)
    shown = await everything(await serve(bus, show=SHOWS[kind]), session)
    assert secrets(shown) == {"name", "input", "late"}


@pytest.mark.parametrize("kind", SHOWS)
async def test_no_queued_message_progress_or_child_shows_what_is_hidden(open_bus, serve, kind):
    async def tool(q):
        children.append((await current_tool().child_session()).id)
        await current_tool().progress("SECRET_progress")
        await reached(session, lambda state: state.tool_progress)

    bus, children = await open_bus(), []
    session, client = bus.session("s"), await serve(bus)
    await session.send(Message.user("SECRET_queued", source=Source(kind)))
    await session.send(Message.user("SECRET_urgent", source=Source(kind)), "interrupt")
    async with session.turn() as turn:
        await turn.add_message(message := calling(kind, "a"))
        await turn.run_tool(message.tool_calls[0], tool)
    served = [await everything(client, session), (await client.post("/ag-ui", json=RUN)).text]
    assert secrets(served) == set() and children[0] not in str(served)
    shown = await everything(await serve(bus, show=SHOWS[kind]), session)
    assert secrets(shown) == {"name", "input", "queued", "urgent", "progress"}
    assert list(shown[1][-1]["children"].values()) == children


async def test_a_hidden_call_cannot_be_edited(open_bus, serve):
    bus = await open_bus()
    session, client = bus.session("s"), await serve(bus)
    await session.add_message(message := calling("system", "a"))
    key, edited = message.tool_calls[0].key, {"q": "Mine"}
    resume = [{"interruptId": key, "payload": {"approved": True, "editedArgs": edited}}]
    for path, body in [
        ("/sessions/s/approve", {"key": key, "input": edited}),
        ("/ag-ui", RUN | {"resume": resume}),
    ]:
        refused = await client.post(path, json=body)
        assert refused.status_code == 403 and "hidden" in refused.text
        assert secrets(refused.text) == set()
    assert (await session.snapshot()).seq == 1


async def test_a_hidden_result_of_a_shown_call_stays_hidden(open_bus, serve):
    bus = await open_bus()
    session = bus.session("s")
    await session.add_message(calling("model", "a", "b"))
    await session.add_message(Message.user([ToolResultBlock("a", "SECRET_shown")]))
    hidden = [ToolResultBlock("b", "SECRET_result")]
    await session.add_message(Message.user(hidden, source=Source("system")))
    client = await serve(bus)
    frames, views = await everything(client, session)
    agui = await client.post("/ag-ui", json=RUN)
    assert secrets([frames, views, agui.text]) == {"name", "input", "shown"}
    assert [f.get("hidden") for f in frames if f["type"] == "tool_executed"] == [None, True]


async def test_an_open_call_follows_its_message_when_that_becomes_hidden(open_bus, serve):
    bus = await open_bus()
    session = bus.session("s")
    await session.add_message(message := calling("model", "a"))
    await session.replace_message(message.replace(source=Source("system")))
    frames, views = await everything(await serve(bus), session)
    assert secrets([frames[-1], views[-1]]) == set()
    assert ["set", ["open_calls"], views[-1]["open_calls"]] in frames[-1]["patch"]


async def test_the_pieces_of_a_hidden_reply_stay_hidden(open_bus, serve):
    async with (source := (await open_bus()).session("s")).turn() as turn, turn.reply() as reply:
        await reply.text("SECRET_first")
        await reply.tool_call("SECRET_name", {"q": "SECRET_input"})
        await reply.text("SECRET_second")
    log, system = await source.history(), Source("system")
    for index, event in enumerate(log):
        if isinstance(event, ReplyStarted):
            log[index] = attrs.evolve(event, source=system)
        elif isinstance(event, MessageAdded):
            log[index] = attrs.evolve(event, message=event.message.replace(source=system))
    bus = await open_bus()
    session, client = bus.session("s"), await serve(bus)
    await session.restore(log[:3])
    async with events(client, "/ag-ui", "POST", json=RUN) as run:
        agui = await run.through(type="STATE_SNAPSHOT")
        await session.restore(log[3:])
        agui += await run.through(type="RUN_FINISHED")
    assert secrets([agui, await everything(client, session)]) == set()
    shown = await everything(await serve(bus, show=SHOWS["system"]), session)
    assert secrets(shown) == {"first", "second", "name", "input"}


async def test_a_hidden_call_can_be_approved_through_ag_ui(node, open_bus, serve):
    async def answer(turn, message, request):
        await turn.add_message(message := calling("system", "a"))
        await turn.run_tool(message.tool_calls[0], lambda q: "Done")

    bus = await open_bus()
    await bus.session("s").set_permissions(mode="ask")
    url = (await serve(bus, on_message=answer)).base_url.join("/ag-ui")
    decision = json.dumps({"status": "resolved", "payload": {"approved": True}})
    assert secrets(await run_node(node, "agui.mjs", url, "Hi", decision)) == set()
    [record] = (await bus.session("s").snapshot()).tool_calls.values()
    assert record.outcome == "success"
