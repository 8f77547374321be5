"""What viewers see of a turn whose process has died, when there is no worker."""

import anyio
import pytest

from statebus import StateBus
from tests.web.support import events, leave_dead_turn

pytestmark = pytest.mark.anyio

RUN = {"threadId": "s", "runId": "r", "messages": []}


@pytest.fixture
async def bus():
    async with StateBus(lease=0.2) as bus:
        await leave_dead_turn(bus.session("s"))
        yield bus


@pytest.fixture
async def client(bus, serve):
    return await serve(bus)


async def test_a_plain_read_marks_a_dead_turn_and_writes_nothing(bus, client):
    async with bus.session("alive").turn():
        listed = (await client.get("/sessions")).json()["sessions"]
        dead, alive = [(await client.get(f"/sessions/{id}")).json() for id in ("s", "alive")]
    assert {info["id"]: info["abandoned"] for info in listed} == {"s": True, "alive": False}
    assert (dead["status"], dead["abandoned"], "abandoned" in alive) == ("running", True, False)
    assert (await bus.session("s").snapshot()).seq == dead["seq"]


async def test_an_event_stream_ends_it(client):
    async with events(client) as stream:
        *_, kept, last = await stream.through(type="turn_ended")
    assert last["outcome"] == "abandoned" and ["set", ["status"], "idle"] in last["patch"]
    assert kept["message"]["interrupted"]


async def test_an_ag_ui_run_ends_it(client):
    async with events(client, "/ag-ui", "POST", json=RUN) as stream:
        assert (await stream.through(type="RUN_ERROR"))[-1]["code"] == "abandoned"


async def test_a_watched_listing_ends_it(client):
    async with events(client, "/watch/sessions") as pages:
        while (info := (await anext(pages))["sessions"][0])["status"] == "running":
            pass
    assert (info["status"], info["abandoned"]) == ("idle", False)


async def test_an_app_may_leave_it_alone(bus, serve):
    client = await serve(bus, recover=False)
    async with (
        events(client),
        events(client, "/watch/sessions"),
        events(client, "/ag-ui", "POST", json=RUN),
    ):
        await anyio.sleep(0.6)
    assert (await bus.session("s").info()).abandoned
