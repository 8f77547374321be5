"""SIGTERM to uvicorn with a worker inside. Leases last ten minutes, so none runs out to help."""

import signal
from contextlib import AsyncExitStack

import pytest

from tests.engine.support import reached
from tests.runs.support import answered, texts
from tests.web.support import Worker, events, http, until

pytestmark = pytest.mark.anyio


async def check_a_deploy(app, store, bus):
    tool, reply = bus.session("tool"), bus.session("reply")
    async with AsyncExitStack() as stack:

        async def start():
            server = Worker(f"tests.web.worker_host:{app}", STATEBUS_STORE=str(store))
            await stack.enter_async_context(server)
            return server, await stack.enter_async_context(http(server.url))

        old, client = await start()
        viewers = [
            await stack.enter_async_context(events(client, path))
            for path in ("/sessions/tool/events", "/sessions/reply/events", "/watch/sessions")
        ]
        for id, text in [("tool", "A tool"), ("reply", "Hi"), ("reply", "Next")]:
            response = await client.post(f"/sessions/{id}/messages", json={"text": text})
            assert response.status_code == 202
        await viewers[0].through(type="tool_progressed")
        await viewers[1].through(type="reply_delta")
        new, client = await start()

        old.process.send_signal(signal.SIGTERM)
        for viewer in viewers:
            async for _ in viewer:
                pass
        await until(lambda: "Waiting for application shutdown" in old.log)
        async with events(client, "/sessions/tool/events?after=" + viewers[0].id) as resumed:
            assert old.process.poll() is None
            for session in (tool, reply):
                await session.set_variable("go", True)
            assert (await resumed.through(type="run_ended"))[-1]["outcome"] == "completed"
        await reached(reply, lambda state: len(state.messages) == 4)
        await until(lambda: old.process.poll() is not None)
        assert "Traceback" not in old.log + new.log and "shutdown complete" in old.log

        first, second = old.process.pid, new.process.pid
        states = await answered(tool), await answered(reply)
    assert texts(states[0]) == ["A tool", "work()", f"Done by {first}", f"Answered by {second}"]
    halves = [f"Half and the rest by {pid}" for pid in (first, second)]
    assert texts(states[1]) == ["Hi", halves[0], "Next", halves[1]]
    assert not any(message.interrupted for state in states for message in state.messages)


async def test_sigterm_cuts_nothing_short_and_the_next_process_goes_on(durable, open_bus):
    await check_a_deploy("mounted", durable, await open_bus(durable))


async def test_so_it_is_for_an_app_that_opens_its_own_bus(tmp_path, open_bus):
    await check_a_deploy("alone", tmp_path / "bus.db", await open_bus(tmp_path / "bus.db"))
