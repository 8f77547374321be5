import contextlib
import signal

import pytest

from statebus import Message, StateBus
from tests.web.host import FIRST
from tests.web.support import Worker, events, http, stalled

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

        assert await worker.stop(how) < 2
        assert "Traceback" not in worker.log and "ERROR" not in worker.log
        assert "Application shutdown complete" in worker.log
        for stream in streams:
            assert [frame async for frame in stream]
        assert [frame async for frame in agui][-1]["type"] == "RUN_ERROR"
        state = await bus.session("s").snapshot()
        assert (state.messages[-1].text, state.messages[-1].interrupted) == (FIRST, True)
        assert state.turn_id is None
