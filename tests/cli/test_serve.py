import signal
import socket
from urllib.parse import urlsplit

import pytest

from statebus import Message, StateBus
from statebus.plugins import Catalog
from statebus.web import _inspector as inspector
from tests.web.inspector.support import running
from tests.web.support import events, http

pytestmark = pytest.mark.anyio

READS = [
    "/",
    "/api/sessions",
    "/api/sessions/s",
    "/api/sessions/s/events",
    "/static/../inspect/log",
]
READS += [f"/inspect/{route}" for route in ("options", "chart", "state", "log")]
READS += [f"/inspect/{route}" for route in ("watch/sessions", "previews", "named", "search")]
READS += ["/inspect/subscribers", "/inspect/approvable"]
POSTS = ["/inspect/fork", *(f"/api/sessions/s/{verb}" for verb in ("approve", "deny", "cancel"))]


@pytest.fixture
def anyio_backend(setup):
    return "asyncio"


@pytest.fixture
async def store(tmp_path, request):
    async with StateBus(tmp_path / "app.db", plugins=getattr(request, "param", ())) as bus:
        await bus.session("s").add_message(Message.user("secret"))
    return tmp_path / "app.db"


@pytest.fixture
def server(store, tmp_path):
    with running(tmp_path, "serve", "--port", 0, STATEBUS_STORE=str(store)) as command:
        yield command


@pytest.fixture
async def client(server):
    """It sends the token."""
    base, _, token = (await server.url()).partition("/?token=")
    async with http(base, headers={"authorization": f"Bearer {token}"}) as client:
        yield client


async def test_every_route_with_data_needs_the_token(server, client):
    assert "secret" in (await client.get("/api/sessions/s")).text
    del client.headers["authorization"]
    assert (await client.get(await server.url())).status_code == 200
    for wrong in ({}, {"token": ""}, {"token": "wrong"}, {"token": "å"}):
        query = {"id": "s", **wrong}
        answers = [await client.get(path, params=query) for path in READS]
        answers += [await client.post(path, params=query, json={"new_id": "x"}) for path in POSTS]
        assert {answer.status_code for answer in answers} == {403}


async def test_it_answers_only_to_a_loopback_name_and_posts_from_its_own_page(client):
    assert client.base_url.host == "127.0.0.1"
    hosts = {"localhost:1": 200, "app.example": 403, "localhost.example": 403, "127.0.0.1@x": 403}
    for host, status in hosts.items():
        assert (await client.get("/api/sessions", headers={"host": host})).status_code == status
    for origin, status in {"http://app.example": 403, str(client.base_url): 201}.items():
        fork = client.post("/inspect/fork?id=s", json={"new_id": "x"}, headers={"origin": origin})
        assert (await fork).status_code == status


async def test_the_policy_allows_nothing_inline_or_remote(client):
    policy = (await client.get("/")).headers["content-security-policy"]
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert sources == {"'none'", "'self'", "data:", "'script'"}


async def test_bad_requests_are_explained_and_no_message_is_taken(client):
    problems = {"id=s&seq=9": "ends at seq 1", "id=s&seq=-1": "whole number", "seq=1": "session_id"}
    for query, cause in problems.items():
        answer = await client.get(f"/inspect/state?{query}")
        assert answer.status_code in (400, 404) and cause in answer.json()["error"]
    assert (await client.post("/api/sessions/s/messages", json={"text": "hi"})).status_code == 403


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_ends_it_quietly_with_a_viewer_connected(server, client, how):
    async with events(client, "/api/sessions/s/events") as stream:
        await anext(stream)
        before = server.output
        assert await server.stop(how) < 4.5
    assert server.process.returncode == 0 and server.output == before


async def test_it_never_creates_a_database(tmp_path):
    with running(tmp_path, "serve", "--store", "typo.db", "--port", 0) as command:
        assert await command.status() == 1
    assert "typo.db" in command.output and command.output.count("\n") == 1
    assert not list(tmp_path.glob("typo*"))


async def test_a_missing_web_extra_is_named(store, tmp_path):
    with running(tmp_path, "serve", "--store", store, "--port", 0, without=["uvicorn"]) as command:
        assert await command.status() == 1
    assert "needs the web extra" in command.output and command.output.count("\n") == 1


async def test_a_taken_port_is_an_error_only_if_it_was_asked_for(store, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with running(tmp_path, "serve", "--store", store, "--port", port) as command:
            assert await command.status() == 1
        assert f"cannot listen on port {port}" in command.output

        monkeypatch.setattr("statebus.web._inspector._server._DEFAULT_PORT", port)
        async with StateBus() as bus, inspector.serve(bus) as url, http(url) as client:
            assert urlsplit(url).port != port
            assert (await client.get(url)).status_code == 200


@pytest.mark.parametrize("store", [[], [Catalog()]], indirect=True, ids=["plain", "catalog"])
async def test_looking_writes_nothing_with_or_without_a_catalog(store, client):
    assert "secret" in (await client.get("/api/sessions/s")).text
    assert (await client.get("/api/sessions")).status_code == 200
    for route in "search?q=secret", "previews?id=s":
        assert "secret" in (await client.get(f"/inspect/{route}")).text
    for route in "named?q=s", "subscribers", "chart?id=s", "approvable?id=s":
        assert (await client.get(f"/inspect/{route}")).status_code == 200
    for verb, body in ("regenerate", {}), ("switch", {"id": "x"}):
        assert (await client.post(f"/api/sessions/s/{verb}", json=body)).status_code == 403
    assert store.with_name("app.db-wal").stat().st_size == 0
