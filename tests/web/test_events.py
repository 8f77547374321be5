import contextlib
import random

import anyio
import httpx
import pytest
from fastapi import FastAPI, Request

from statebus import Message, StateBus
from statebus.web import Show, _events, create_app, event_stream
from tests.faults.test_lost_writes import Forgetful, fail_over
from tests.web.story import tell_all
from tests.web.support import anyone, events, http, serving, stalled, until

pytestmark = pytest.mark.anyio


async def test_a_new_client_gets_a_snapshot_with_the_draft_and_then_each_event(bus, serve):
    client, session = await serve(bus), bus.session("s")
    started, go = anyio.Event(), anyio.Event()

    async def speak():
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("Hel")
            started.set()
            await go.wait()
            await reply.text("lo")

    bus.spawn(speak)
    await started.wait()
    async with events(client) as stream:
        first = await anext(stream)
        assert (first["type"], stream.id) == ("snapshot", (await session.snapshot()).cursor)
        assert Message.from_dict(first["state"]["draft"]).text == "Hel"
        go.set()
        frames = await stream.through(type="turn_ended")
    log = await session.history(first["seq"])
    patches = [frame.pop("patch") for frame in frames]
    assert patches[0] == [["append", ["draft", "content", 0, "text"], "lo"]]
    assert frames == [event.to_dict() for event in log] and stream.id == log[-1].cursor


async def test_a_stream_resumes_after_any_event_on_either_worker(target, open_bus, serve):
    buses = [await open_bus(target), await open_bus(target)]
    clients = [await serve(bus) for bus in buses]
    async with events(clients[0]) as whole:
        await anext(whole)
        log = await tell_all(buses[0].session("s"))
        frames = await whole.through(seq=len(log))
        for event in log[::-23]:
            for client, how in (
                (clients[0], {"params": {"after": event.cursor}}),
                (clients[1], {"headers": {"last-event-id": event.cursor}, "params": {"after": 1}}),
            ):
                async with events(client, **how) as rest:
                    await buses[0].session("s").add_message(Message.user("More"))
                    frames.append(await anext(whole))
                    assert await rest.through(seq=len(frames)) == frames[event.seq :]


async def test_a_garbled_future_or_deleted_cursor_gets_a_snapshot(bus, serve):
    client, session, rng = await serve(bus), bus.session("s"), random.Random(9)
    await session.set_variable("k", 0)
    deleted = (await session.snapshot()).cursor
    await session.delete()
    await session.set_variable("k", 1)
    await session.set_variable("k", 2)
    good = (await session.snapshot()).cursor
    cursors = [deleted, good + "0", good + "9" * 5000, good[1:], "3", "-1", ".", ".1", "²", "\0"]
    for _ in range(40):
        at = rng.randrange(len(good))
        cursors.append(good[:at] + rng.choice("!\n .%é🦦") + good[at + 1 :])
    for cursor in set(cursors) - {good}:
        async with events(client, params={"after": cursor}) as stream:
            assert ((await anext(stream))["type"], stream.id) == ("snapshot", good), cursor
    async with events(client, headers={"last-event-id": b"\xff\xfe.1"}) as stream:
        assert (await anext(stream))["type"] == "snapshot"


async def test_deleting_a_session_ends_its_streams(bus, serve):
    client, session = await serve(bus), bus.session("s")
    await session.set_variable("k", 1)
    async with events(client) as stream:
        await session.delete()
        await session.add_message(Message.user("A new log"))
        async with events(client) as later:
            assert (await anext(later))["state"]["message_count"] == 1
        assert [frame["type"] async for frame in stream] == ["snapshot"]


async def test_a_viewer_of_writes_that_the_store_lost_gets_a_snapshot(target, open_bus, serve):
    store = Forgetful(target)
    bus = await open_bus(store)
    await bus.session("s").add_message(Message.user("kept"))
    async with events(await serve(bus)) as stream:
        await anext(stream)
        await bus.session("s").add_message(Message.user("lost"))
        await anext(stream)
        await fail_over(store, target, 1, "new", "newer")
        with anyio.fail_after(10):
            (frame,) = [frame async for frame in stream]
    assert (frame["type"], frame["state"]["message_count"]) == ("snapshot", 3)


async def test_a_silent_stream_gets_heartbeats(open_bus, serve):
    async with events(await serve(await open_bus(), heartbeat=0.02)) as stream:
        await anext(stream)
        with anyio.fail_after(10):
            assert [await stream.line() for _ in range(7)] == ["", ":"] * 3 + [""]


async def test_each_event_is_encoded_once_and_leavers_leave_nothing(open_bus, serve, monkeypatch):
    bus, encoded, shown_event = await open_bus(), [], _events.shown_event
    monkeypatch.setattr(
        _events, "shown_event", lambda e, show: encoded.append(e.seq) or shown_event(e, show)
    )
    client = await serve(bus)
    async with contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(events(client)) for _ in range(20)]
        for n in range(5):
            await bus.session("s").set_variable("k", n)
        for stream in streams:
            assert len(await stream.through(seq=5)) == 6
    assert encoded == [1, 2, 3, 4, 5]
    await until(lambda: not _events._CHANNELS and not bus.stats().followed_sessions)


async def flood(session, count):
    for _ in range(count):
        await session.add_message(Message.user("x" * 100_000))


async def test_a_client_that_stops_reading_is_dropped_and_slows_nobody(open_bus, serve, caplog):
    bus = await open_bus()
    client = await serve(bus, send_timeout=2)
    with await stalled(str(client.base_url), "/sessions/s/events"):
        async with events(client) as reader, anyio.create_task_group() as tasks:
            tasks.start_soon(flood, bus.session("s"), 60)
            assert len(await reader.through(seq=60)) == 61
        await until(lambda: not bus.stats().followed_sessions)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_client_that_falls_far_behind_misses_nothing(open_bus, serve):
    bus = await open_bus()
    async with events(await serve(bus)) as slow:
        await flood(bus.session("s"), 120)
        assert [frame["seq"] for frame in await slow.through(seq=120)] == list(range(121))


async def test_the_helper_serves_the_stream_from_a_route_of_ones_own(open_bus):
    bus, app = await open_bus(), FastAPI()
    await bus.session("alice").set_variable("city", "Oslo")

    @app.get("/live")
    def live(request: Request, admin: bool = False):
        return event_stream(request, bus, "alice", show=Show(variables=admin))

    async with (
        serving(app) as url,
        http(url) as client,
        events(client, "/live?admin=1") as admin,
        events(client, "/live") as user,
    ):
        assert (await anext(admin))["state"]["variables"] == {"city": "Oslo"}
        assert (await anext(user))["state"]["variables"] == {}
        await bus.session("alice").set_variable("city", "Rome")
        assert (await anext(admin))["value"] == "Rome"
        assert "value" not in await anext(user)


def test_the_app_runs_on_trio():
    async def answer(turn, message, request):
        await turn.add_message(Message.assistant("Hello"))

    async def main():
        async with StateBus() as bus:
            transport = httpx.ASGITransport(create_app(bus, authorize=anyone, on_message=answer))
            run = {"threadId": "s", "runId": "r"}
            run["messages"] = [{"id": "m", "role": "user", "content": "Hi"}]
            async with http("http://app", transport=transport) as client:
                return (await client.post("/ag-ui", json=run)).text

    text = anyio.run(main, backend="trio")
    assert '"delta":"Hello"' in text and "RUN_FINISHED" in text
