import json
import random
from urllib.parse import quote

import anyio
import pytest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from statebus import Message, StateBus, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.web import Show, create_app
from tests.web.support import anyone, events, http, serving, until

pytestmark = pytest.mark.anyio

RUN = {"threadId": "s", "runId": "r", "messages": []}
ROUTES = [
    ("GET", "/sessions/{}", None, "read"),
    ("GET", "/sessions/{}/events", None, "read"),
    ("POST", "/sessions/{}/messages", {"text": "Hi"}, "send"),
    ("POST", "/sessions/{}/approve", {"key": "m:0"}, "approve"),
    ("POST", "/sessions/{}/deny", {"key": "m:0"}, "deny"),
    ("POST", "/sessions/{}/cancel", {}, "cancel"),
]


async def echo(turn, message, request):
    await turn.add_message(Message.assistant(message.text))


async def texts(session):
    return [message.text for message in (await session.snapshot()).messages]


async def test_a_refusal_is_the_same_403_whether_or_not_the_session_exists(open_bus, serve):
    bus, asked = await open_bus(), []
    await bus.session("s").add_message(Message.assistant(ToolUseBlock("pay", key="m:0"), id="m"))

    async def refuse(request, session_id, action):
        asked.append((session_id, action))

    client = await serve(bus, refuse, on_message=echo)
    answers = [await client.get("/sessions")]
    expected = [(None, "list")]
    for id in ("s", "absent"):
        for method, path, body, action in ROUTES:
            answers.append(await client.request(method, path.format(id), json=body))
            expected.append((id, action))
        answers.append(await client.post("/ag-ui", json=RUN | {"threadId": id}))
        expected.append((id, "read"))
    assert {(a.status_code, a.text) for a in answers} == {(403, '{"error":"not allowed"}')}
    assert asked == expected
    assert [(info.id, info.seq) for info in await bus.sessions()] == [("s", 1)]


async def test_authorize_may_answer_with_its_own_status(open_bus, serve):
    def log_in(request, session_id, action):
        raise HTTPException(401, "log in", {"www-authenticate": "Bearer"})

    response = await (await serve(await open_bus(), log_in)).get("/sessions/s/events")
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


async def test_a_listing_pages_through_only_the_readable_sessions(bus, serve):
    for n in range(12):
        await bus.session(f"s{n}").set_metadata(team="ab"[n % 2])
    client = await serve(
        bus,
        lambda request, id, action: id not in ("s0", "s4", "s10"),
        list_where=lambda request: {"team": request.headers["team"]},
    )
    pages, query = [], {"limit": 2}
    while query.get("after", True):
        page = (await client.get("/sessions", params=query, headers={"team": "a"})).json()
        pages.append([info["id"] for info in page["sessions"]])
        query["after"] = page["next"]
    assert pages == [["s8", "s6"], ["s2"]]


async def test_a_long_transcript_comes_in_pages_and_at_any_seq(open_bus, serve):
    bus = await open_bus()
    for n in range(250):
        await bus.session("s").add_message(Message.user(str(n)))
    client = await serve(bus)

    async def page(**query):
        state = (await client.get("/sessions/s", params=query)).json()
        numbers = [int(Message.from_dict(message).text) for message in state["messages"]]
        return numbers, state["first_index"], state["message_count"]

    assert await page() == (list(range(150, 250)), 150, 250)
    assert await page(before=150, limit=3) == ([147, 148, 149], 147, 250)
    assert await page(seq=2) == ([0, 1], 0, 2)
    async with events(client) as stream:
        assert (await anext(stream))["state"]["first_index"] == 150
    assert (await client.get("/sessions/s?seq=251")).status_code == 404
    assert (await client.get("/sessions/absent")).status_code == 404


async def test_a_session_id_may_hold_any_text(open_bus, serve):
    bus = await open_bus()
    client = await serve(bus)
    for id in ["a/b", "a/events", "events", "/", "a/", "50% ?#&+", "%2F", "🦦", "a\n", "a\nb", "-"]:
        await bus.session(id).set_variable("k", 1)
        path = f"/sessions/{quote(id, safe='')}"
        assert (await client.get(path)).json()["session_id"] == id
        async with events(client, f"{path}/events") as stream:
            assert (await anext(stream))["state"]["session_id"] == id
    async with events(client, "/sessions/a/b/events") as stream:
        assert (await anext(stream))["state"]["session_id"] == "a/b"


async def test_a_message_is_stored_when_the_post_returns_and_its_work_goes_on(open_bus, serve):
    bus, go = await open_bus(), anyio.Event()

    async def answer(turn, message, request):
        await go.wait()
        await turn.add_message(Message.assistant((await request.json())["tone"]))

    client = await serve(bus, on_message=answer)
    async with events(client):
        sent = await client.post("/sessions/s/messages", json={"text": "Hi", "tone": "Calm"})
    assert (sent.status_code, await texts(bus.session("s"))) == (202, ["Hi"])
    await client.aclose()
    await until(lambda: bus.stats().followed_sessions <= 1)
    go.set()
    async with bus.session("s").watch(lambda state: state.turn_id) as turns:
        while await anext(turns):
            pass
    assert await texts(bus.session("s")) == ["Hi", "Calm"]


@pytest.mark.parametrize("if_busy", ["wait", "interrupt"])
async def test_a_repeated_post_runs_once_even_on_two_workers(target, open_bus, serve, if_busy):
    runs, statuses = [], []

    async def count(turn, message, request):
        runs.append(message.id)

    async def post(client):
        response = await client.post("/sessions/s/messages", json={"text": "Hi", "id": "m"})
        statuses.append(response.status_code)

    buses = [await open_bus(target), await open_bus(target)]
    clients = [await serve(bus, on_message=count, if_busy=if_busy) for bus in buses]
    async with anyio.create_task_group() as tasks:
        for client in clients * 3:
            tasks.start_soon(post, client)
    await post(clients[0])
    assert (runs, sorted(statuses)) == (["m"], [200] * 6 + [202])
    other = await clients[1].post("/sessions/s/messages", json={"text": "Bye", "id": "m"})
    assert (other.status_code, await texts(buses[0].session("s"))) == (409, ["Hi"])


async def test_a_message_that_was_not_stored_is_never_acknowledged(open_bus, serve):
    bus = await open_bus()
    client = await serve(bus, on_message=echo, if_busy="reject")
    async with bus.session("s").turn(id="m"):
        assert (await client.post("/sessions/s/messages", json={"text": "Hi"})).status_code == 409
    used = await client.post("/sessions/s/messages", json={"text": "Hi", "id": "m"})
    assert used.status_code == 409 and "new id" in used.text
    assert await texts(bus.session("s")) == []


async def test_a_handlers_exception_ends_the_turn_and_reaches_on_error():
    failures = []

    async def fail(turn, message, request):
        raise KeyError("oops")

    bus = StateBus(on_error=lambda error, event: failures.append(error))
    app = create_app(bus, authorize=anyone, on_message=fail)
    async with serving(app) as url, http(url) as client, events(client) as stream:
        await client.post("/sessions/s/messages", json={"text": "Hi"})
        assert (await stream.through(type="turn_ended"))[-1]["outcome"] == "error"
    assert [repr(failure) for failure in failures] == ["KeyError('oops')"]


async def test_the_log_names_the_handler_that_failed(caplog):
    async def my_agent(turn, message, request):
        raise KeyError("oops")

    app = create_app(StateBus(), authorize=anyone, on_message=my_agent)
    async with serving(app) as url, http(url) as client:
        await client.post("/sessions/s/messages", json={"text": "Hi"})
    assert "my_agent failed" in caplog.text


@pytest.mark.parametrize("refusal", [HTTPException(401), Response(status_code=401)])
async def test_a_refusal_that_authorize_returns_lets_nobody_in(open_bus, serve, refusal):
    client = await serve(await open_bus(), lambda *args: refusal)
    assert (await client.get("/sessions")).status_code == 403


async def test_approve_deny_and_cancel(open_bus, serve):
    bus = await open_bus()
    client, session = await serve(bus), bus.session("s")
    await session.add_message(
        Message.assistant([ToolUseBlock("a", key="m:0"), ToolUseBlock("b", key="m:1")], id="m")
    )

    async def post(verb, **body):
        return await client.post(f"/sessions/s/{verb}", json=body)

    assert (await post("approve", key="m:0", remember=True)).status_code == 200
    assert (await post("deny", key="m:1", reason="Too dear")).status_code == 200
    state = await session.snapshot()
    assert state.tool_calls["m:0"].status == "allowed" and len(state.permissions.rules) == 1
    assert "Too dear" in state.tool_calls["m:1"].result.text
    assert (await post("approve", key="m:1")).status_code == 409
    assert (await post("approve", key="m:2")).status_code == 404
    assert "on_message" in (await post("messages", text="Hi")).text
    async with session.turn() as turn:
        assert (await post("cancel", turn_id="an older one")).json() == {"cancelled": False}
        await client.post("/sessions/s/cancel")
        await anyio.sleep(30)
    assert turn.cancelled


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"origin": "https://app.example", "host": "app.example"}, 200),
        ({"origin": "https://behind-a-proxy.example", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "https://friend.example", "sec-fetch-site": "cross-site"}, 200),
    ],
)
async def test_only_this_site_and_named_origins_may_post(open_bus, serve, headers, status):
    client = await serve(await open_bus(), origins=["https://friend.example/"])
    for path in ("/sessions/s/cancel", "/ag-ui"):
        assert (await client.post(path, json=RUN, headers=headers)).status_code == status


async def test_a_body_over_the_limit_is_refused_with_or_without_a_length(open_bus, serve):
    async def chunks():
        for _ in range(20):
            yield b" " * 100

    client = await serve(await open_bus(), on_message=echo, max_body=1000)
    for body in ({"json": {"text": "x" * 1000}}, {"content": chunks()}):
        assert (await client.post("/sessions/s/messages", **body)).status_code == 413


async def test_a_bus_that_is_not_open_is_a_503_that_the_log_explains(caplog):
    app = create_app(StateBus(), authorize=anyone)

    async def without_lifespan(scope, receive, send):
        if scope["type"] == "http":
            await app(scope, receive, send)

    async with serving(without_lifespan) as url, http(url) as client:
        assert (await client.get("/sessions/s/events")).status_code == 503
    assert "the bus is not open" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"authorize": None},
        {"origins": "https://app.example"},
        {"show": True},
        {"heartbeat": 0},
        {"max_body": "1"},
        {"if_busy": "queue"},
        {"on_message": "answer"},
        {"on_resume": "answer"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(InvalidValueError, match=next(iter(options))):
        create_app(StateBus(), **{"authorize": anyone} | options)


ODD = [None, True, -1, 1e308, 10**30, "", " ", "\0", "\ud800", "x" * 5000, "m:0", "user", [], {}]
RAW = [b"{", b"\xff\xfe", b"[" * 100_000, b"NaN", b'{"text":1e999}', b"9" * 5000, b"\xef\xbb\xbf{}"]


def damaged(rng, value):
    if rng.random() < 0.12:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: damaged(rng, item) for key, item in value.items() if rng.random() < 0.95}
    return [damaged(rng, item) for item in value] if isinstance(value, list) else value


@pytest.mark.embedded
async def test_no_body_or_query_causes_a_server_error(target, open_bus, serve):
    bus, rng, seen = await open_bus(target), random.Random(6), set()
    await bus.session("s").add_message(Message.assistant(ToolUseBlock("pay", key="m:0"), id="m"))
    client = await serve(bus, on_message=echo, show=Show.everything())
    image = {"type": "image", "source": {"type": "data", "value": "AA==", "mimeType": "image/png"}}
    for n in range(500):
        content = rng.choice(["Hi", [{"type": "text", "text": "Hi"}, image]])
        body = RUN | {"text": "Hi", "id": f"m{n}", "key": "m:0", "reason": "No", "turn_id": "t"}
        body["messages"] = [{"id": f"u{n}", "role": "user", "content": content}]
        body["resume"] = [{"interruptId": "m:0", "payload": {"approved": n % 2 == 0}}]
        raw = json.dumps(damaged(rng, body)) if rng.random() < 0.9 else rng.choice(RAW)
        path = rng.choice(["/ag-ui"] * 3 + [route[1].format("s") for route in ROUTES[2:]])
        post = await client.post(path, content=raw, headers={"content-type": "application/json"})
        name = rng.choice(["after", "limit", "before", "seq", "id"])
        value = rng.choice([quote(ascii(rng.choice(ODD))), "%00", "%ff", "%C2%B2", "9" * 18, "0"])
        path = rng.choice(["", "/s", "/-", "/", f"/{value}"])
        get = await client.get(f"/sessions{path}?{name}={value}")
        for response in (post, get):
            seen.add(response.status_code)
            assert response.status_code < 500, (response.url, raw)
            assert response.is_success or response.json()["error"]
    assert seen >= {200, 202, 400, 404, 409}
