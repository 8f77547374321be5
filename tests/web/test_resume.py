"""Answering a call whose turn is gone."""

import signal
import subprocess
import sys

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.events import TurnStarted
from tests.web.support import events

pytestmark = pytest.mark.anyio

DIES_ASKING = """
import os, signal, sys
from statebus import Message, ToolUseBlock
from statebus.blocking import StateBus

with StateBus(sys.argv[1], lease=2).session("s").turn() as turn:
    turn.add_message(Message.assistant(ToolUseBlock("pay", key="m:0"), id="m"))
    os.kill(os.getpid(), signal.SIGKILL)
"""


async def go_on(turn, request):
    for call in (await turn.snapshot()).pending_calls:
        await turn.run_tool(call, lambda: "Paid")
    await turn.add_message(Message.assistant("Done"))


async def with_calls(bus, count=1):
    session = bus.session("s")
    await session.set_permissions(mode="ask")
    await session.add_message(
        Message.assistant([ToolUseBlock("pay", key=f"m:{n}") for n in range(count)], id="m")
    )
    return session


async def outcomes_when_done(session):
    with anyio.fail_after(30):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if state.messages[-1].text == "Done" and state.turn_id is None:
                    break
    return [record.outcome for record in state.tool_calls.values()]


async def turns(session):
    return sum(isinstance(event, TurnStarted) for event in await session.history())


@pytest.mark.parametrize(("verb", "outcome"), [("approve", "success"), ("deny", "denied")])
async def test_answers_with_no_turn_start_one(open_bus, serve, verb, outcome):
    bus = await open_bus()
    client, session = await serve(bus, on_resume=go_on), await with_calls(bus, 2)
    for key in ("m:0", "m:1"):
        assert (await client.post(f"/sessions/s/{verb}", json={"key": key})).status_code == 200
    assert await outcomes_when_done(session) == [outcome] * 2
    assert await turns(session) == 1


async def test_an_approval_that_comes_as_a_turn_returns_starts_another(open_bus, serve):
    bus = await open_bus()
    client, session = await serve(bus, on_resume=go_on), await with_calls(bus)
    async with session.turn():
        await client.post("/sessions/s/approve", json={"key": "m:0"})
    assert await outcomes_when_done(session) == ["success"]
    assert await turns(session) == 2


async def test_a_turn_that_is_alive_keeps_the_answer_however_slow_it_is(open_bus, serve):
    bus = await open_bus()
    client, session = await serve(bus, on_resume=go_on), await with_calls(bus)
    async with session.turn() as turn:
        await client.post("/sessions/s/approve", json={"key": "m:0"})
        await anyio.sleep(1.2)
        await go_on(turn, None)
    assert await outcomes_when_done(session) == ["success"]
    assert await turns(session) == 1


async def test_an_answer_goes_on_once_a_killed_turns_lease_is_out(open_bus, serve, tmp_path):
    command = [sys.executable, "-c", DIES_ASKING, str(tmp_path / "bus.db")]
    died = await anyio.run_process(command, check=False, stderr=subprocess.STDOUT)
    assert died.returncode == -signal.SIGKILL, died.stdout
    bus = await open_bus(tmp_path / "bus.db")
    client = await serve(bus, on_resume=go_on)
    await client.post("/sessions/s/approve", json={"key": "m:0"})
    assert await outcomes_when_done(bus.session("s")) == ["success"]


async def answered_after_its_death(bus, client):
    """Leave the log as a process does that is killed while a call is asking."""
    async with StateBus() as gone, gone.session("s").turn():
        await bus.session("s").restore(await (await with_calls(gone)).history())
    assert (await client.post("/sessions/s/approve", json={"key": "m:0"})).status_code == 200
    return bus.session("s")


async def test_an_answer_goes_on_though_a_viewer_ends_the_dead_turn_first(open_bus, serve):
    bus = await open_bus()
    session = await answered_after_its_death(bus, await serve(bus, on_resume=go_on))
    assert await session.recover()
    assert await outcomes_when_done(session) == ["success"]
    assert await turns(session) == 2


async def test_a_dead_turn_that_is_stopped_after_the_answer_stays_stopped(open_bus, serve):
    bus = await open_bus()
    session = await answered_after_its_death(bus, await serve(bus, on_resume=go_on))
    assert await session.cancel()
    await anyio.sleep(1.2)
    assert await turns(session) == 1


async def test_authorize_may_keep_an_answer_from_starting_a_turn(open_bus, serve):
    bus = await open_bus()
    client = await serve(bus, lambda request, id, action: action != "resume", on_resume=go_on)
    session = await with_calls(bus)
    assert (await client.post("/sessions/s/approve", json={"key": "m:0"})).status_code == 200
    assert await turns(session) == 0


async def test_an_ag_ui_run_streams_the_turn_that_its_answer_starts_once(open_bus, serve):
    bus = await open_bus()
    client, session = await serve(bus, on_resume=go_on), await with_calls(bus)
    resume = [{"interruptId": "m:0", "payload": {"approved": True}}]
    run = {"threadId": "s", "runId": "r", "resume": resume}
    for expected in (["Done"], []):
        async with events(client, "/ag-ui", "POST", json=run) as stream:
            frames = await stream.through(type="RUN_FINISHED")
        assert [f["delta"] for f in frames if f["type"] == "TEXT_MESSAGE_CONTENT"] == expected
    assert await turns(session) == 1
