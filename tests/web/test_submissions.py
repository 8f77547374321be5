"""Results of a client's tools, a new session's metadata, and streams that are authorised again."""

import anyio
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Route

from statebus import Message, StateBus
from statebus.errors import InvalidValueError
from statebus.plugins import Worker
from statebus.web import create_app, event_stream
from tests.engine.support import DEADLINE, reached
from tests.guards.support import Censor
from tests.runs.support import Model, answered, say, texts
from tests.web.support import anyone, events, http, serving

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "options",
    [
        {"client_tools": "locate"},
        {"client_variables": [1]},
        {"new_metadata": {"user": "alice"}},
        {"catalog": True},
        {"reauthorize": 5},
        {"max_history": 0},
    ],
)
def test_a_bad_option_fails_at_the_start(options):
    with pytest.raises(InvalidValueError, match=f"^{next(iter(options))}"):
        create_app(StateBus(), anyone, **options)


async def test_a_browser_gives_results_only_to_the_tools_that_are_its_own(open_bus, serve):
    refused = {"result"}
    bus = await open_bus(plugins=[Worker(Model(outside=["locate", "charge"]))])
    session = bus.session("s")
    client = await serve(
        bus, lambda _, id, action: action not in refused, inbox=True, client_tools=["locate"]
    )

    async def give(key, **body):
        return (await client.post("/sessions/s/result", json={"key": key, **body})).status_code

    await say(session, "use locate charge")
    state = await reached(session, lambda state: state.status == "waiting" and not state.turn_id)
    locate, charge = (record.call.key for record in state.open_calls)
    assert await give(locate, result="Oslo") == 403
    refused.clear()
    assert [await give(key, result="Paid") for key in (charge, "never")] == [409, 409]
    assert [await give(locate), await give(locate, result=1, error="x")] == [400, 400]
    assert [await give(locate, result={"city": "Oslo"}) for _ in "12"] == [200, 409]
    await session.finish_tool(charge, "Paid")
    assert texts(await answered(session))[2:4] == ['{"city":"Oslo"}', "Paid"]


@pytest.mark.parametrize("inbox", [True, False])
async def test_a_session_gets_its_metadata_with_its_first_message(open_bus, serve, inbox):
    async def metadata(request, message):
        return {"user": request.headers["x-user"], "title": message.text, "plan": "free"}

    async def handler(turn, message, request):
        pass

    bus = await open_bus(plugins=[Censor()])
    options = {"inbox": True} if inbox else {"on_message": handler}
    client = await serve(bus, new_metadata=metadata, **options)

    async def send(id, text, user):
        url, headers = f"/sessions/{id}/messages", {"x-user": user}
        return (await client.post(url, json={"text": text}, headers=headers)).status_code

    assert (await send("s", "banned", "eve"), await bus.session("s").info()) == (422, None)
    await bus.session("paid").set_metadata(plan="pro")
    for id, plan in (("s", "free"), ("paid", "pro")):
        assert [await send(id, "One", "alice"), await send(id, "Two", "bob")] == [202, 202]
        expected = {"user": "alice", "title": "One", "plan": plan}
        assert (await bus.session(id).info()).metadata == expected


def refuse():
    raise HTTPException(401)


def break_down():
    raise OSError("the user database is away")


RUN = {"threadId": "s", "runId": "r", "messages": []}
STREAMS = [
    {"path": "/sessions/s/events"},
    {"path": "/watch/sessions"},
    {"path": "/ag-ui", "method": "POST", "json": RUN},
]


@pytest.mark.parametrize("stream", STREAMS, ids=lambda stream: stream["path"])
@pytest.mark.parametrize("signed_out", [bool, refuse, break_down, anyio.sleep_forever])
async def test_a_stream_ends_once_its_user_is_signed_out(open_bus, serve, stream, signed_out):
    answers, asked = [lambda: True], []

    def authorize(request, id, action):
        asked.append(action)
        return answers[-1]()

    bus = await open_bus()
    client = await serve(bus, authorize, heartbeat=0.02, send_timeout=1)
    async with bus.session("s").turn(), events(client, **stream) as frames:
        while len(asked) < 8:  # It stays open for as long as it is allowed.
            await frames.line()
        answers.append(signed_out)
        with anyio.fail_after(DEADLINE):
            rest = [frame async for frame in frames]
    assert stream["path"] != "/ag-ui" or rest[-1]["code"] == "cut_off"


async def test_a_stream_can_be_authorised_only_once(open_bus, serve):
    tickets = [True]
    bus = await open_bus()
    client = await serve(bus, lambda *_: tickets.pop(), heartbeat=0.01, reauthorize=False)
    async with events(client) as frames:
        for _ in range(20):
            await frames.line()
        await bus.session("s").add_message(Message.user("Still here"))
        assert await frames.through(type="message_added")


async def test_a_route_of_ones_own_can_have_its_stream_checked_again(open_bus):
    bus, answers = await open_bus(), [False, True, True]

    async def route(request):
        return event_stream(request, bus, "s", heartbeat=0.01, is_allowed=answers.pop)

    async with serving(Starlette(routes=[Route("/", route)])) as url, http(url) as client:
        assert "snapshot" in (await client.get("/")).text
    assert not answers
