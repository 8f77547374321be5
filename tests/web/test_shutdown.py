import contextlib
import signal
import threading

import anyio
import pytest
import uvicorn

from statebus import Message, StateBus
from statebus.web import create_app
from tests.web.host import FIRST, SECOND, answer
from tests.web.support import Worker, anyone, events, http, serving, stalled, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("app", "prefix", "how"),
    [
        ("alone", "", signal.SIGTERM),
        ("mounted", "/chat", signal.SIGTERM),
        ("wrapped", "/chat", signal.SIGTERM),
        ("mounted", "/chat", signal.SIGINT),
    ],
)
async def test_a_signal_ends_a_busy_server_at_once_and_keeps_the_reply(tmp_path, app, prefix, how):
    store = str(tmp_path / "bus.db")
    run = {"threadId": "s", "runId": "r", "messages": []}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        bus = await enter(StateBus(store))
        for _ in range(8):
            await bus.session("big").add_message(Message.user("x" * 1_000_000))
        worker = await enter(Worker(f"tests.web.host:{app}", STATEBUS_STORE=store))
        client = await enter(http(worker.url + prefix))
        oldest = await enter(contextlib.AsyncExitStack())
        await oldest.enter_async_context(events(client))
        streams = [await enter(events(client)) for _ in range(10)]
        await oldest.aclose()  # It was the one that kept watch for the signal.
        stack.enter_context(await stalled(worker.url, f"{prefix}/sessions/big/events"))
        await client.post("/sessions/s/messages", json={"text": "Hi"})
        agui = await enter(events(client, "/ag-ui", "POST", json=run))
        async with bus.session("s").watch(lambda state: state.draft and state.draft.text) as texts:
            while await anext(texts) != FIRST:
                pass

        assert await worker.stop(how) < 4.5  # The bus would wait for 5 seconds.
        assert "Traceback" not in worker.log and "ERROR" not in worker.log
        assert "Application shutdown complete" in worker.log
        for stream in streams:
            assert [frame async for frame in stream]
        assert [frame async for frame in agui][-1]["type"] == "RUN_ERROR"
        state = await bus.session("s").snapshot()
        assert (state.messages[-1].text, state.messages[-1].interrupted) == (FIRST, True)
        assert state.turn_id is None


@contextlib.asynccontextmanager
async def in_a_thread(store, **options):
    """Run uvicorn where it handles no signals. Give it, a client, and a test of its end."""
    app = create_app(StateBus(store), anyone, on_message=answer)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none", **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        await until(lambda: server.started)
        async with http(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}") as c:
            yield server, c, lambda: not thread.is_alive()
    finally:
        server.should_exit = server.force_exit = True
        await anyio.to_thread.run_sync(thread.join)


@pytest.mark.parametrize("way", ["should_exit", "request limit"])
async def test_streams_and_turns_end_however_uvicorn_comes_to_stop(tmp_path, way):
    store = tmp_path / "bus.db"
    async with (
        in_a_thread(store, limit_max_requests=3) as (server, client, has_ended),
        events(client) as stream,
    ):
        await client.post("/sessions/s/messages", json={"text": "Hi"})
        await stream.through(type="reply_delta", kind="text")
        if way == "should_exit":
            server.should_exit = True
        else:
            await client.get("/sessions")
            await client.get("/sessions")
        await until(has_ended)
    async with StateBus(store) as bus:
        state = await bus.session("s").snapshot()
    assert (state.messages[-1].interrupted, state.turn_id) == (True, None)


async def test_a_lame_duck_is_served_until_it_stops_listening(tmp_path):
    if not hasattr(uvicorn.Config(None), "timeout_lame_duck"):
        pytest.skip("this uvicorn has no lame duck period")
    store = tmp_path / "bus.db"
    async with (
        in_a_thread(store, timeout_lame_duck=600) as (server, client, has_ended),
        StateBus(store) as bus,
        events(client) as stream,
    ):
        server.should_exit = True
        await until(lambda: server.server_state.lame_duck)
        await anyio.sleep(0.3)  # Long enough for a watch on `should_exit` to have fired.
        await bus.session("s").set_variable("go", True)
        assert (await client.post("/sessions/s/messages", json={"text": "Hi"})).is_success
        frames = await stream.through(type="turn_ended", outcome="completed")
        assert SECOND.splitlines()[0] in str(frames)
        server.force_exit = True
        assert [frame async for frame in stream] == []
        await until(has_ended)


async def test_one_server_of_two_stops_without_the_other(open_bus):
    bus = await open_bus()
    app = create_app(bus, anyone)
    async with serving(app) as first, http(first) as client, events(client) as lasting:
        async with contextlib.AsyncExitStack() as stack, serving(app) as second:
            other = await stack.enter_async_context(http(second))
            await anext(await stack.enter_async_context(events(other)))
        await bus.session("s").set_variable("n", 1)
        assert len(await lasting.through(seq=1)) == 2
