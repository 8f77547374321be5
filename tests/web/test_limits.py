"""The limits and times that the manual states for the routes."""

import asyncio
import selectors

import anyio
import httpx
import pytest

from statebus import Message
from statebus.web import _sse
from statebus.web._sse import Stream
from tests.web.support import http, serving


class Hurried(asyncio.SelectorEventLoop):
    """A loop whose clock jumps to the next timer instead of waiting for it."""

    def __init__(self):
        self.now, selector = 0.0, selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        self.now += timeout
        return []

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def sent(monkeypatch):
    """Return what a stream sends and when, and when it ends, if it is written to at those times."""

    def run(writes, heartbeat, send_timeout, end):
        bodies = []

        async def produce(write):
            for at, data in writes.items():
                await anyio.sleep_until(at)
                await write(data)
            await anyio.sleep_until(end)

        async def send(message):
            if body := message.get("body"):
                bodies.append((round(loop.now), body))
            if body == b"stuck":
                await anyio.sleep_forever()

        stream = Stream(produce, heartbeat, send_timeout)
        with asyncio.Runner(loop_factory=Hurried) as runner:
            monkeypatch.setattr(_sse, "time", loop := runner.get_loop())
            runner.run(stream({"type": "http"}, anyio.sleep_forever, send))
        return bodies, round(loop.now)

    return run


@pytest.mark.parametrize(
    ("heartbeat", "send_timeout", "beats"),
    [(15, 30, [22, 37, 52, 67, 82, 97]), (20, 30, [27, 47, 67, 87]), (40, 10, [47, 87])],
)
def test_a_comment_follows_each_heartbeat_of_silence(sent, heartbeat, send_timeout, beats):
    bodies, _ = sent({0: b"a", 7: b"b"}, heartbeat, send_timeout, end=100)
    assert bodies == [(0, b"a"), (7, b"b"), *((at, b":\n\n") for at in beats)]


@pytest.mark.parametrize(("heartbeat", "send_timeout"), [(15, 30), (60, 10)])
def test_a_client_is_dropped_once_a_write_has_waited_send_timeout(sent, heartbeat, send_timeout):
    _, ended = sent({0: b"a", 1: b"stuck"}, heartbeat, send_timeout, end=100)
    assert ended == 1 + send_timeout


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stream_that_is_cut_inside_a_write_does_not_end_as_if_it_were_whole():
    async def app(scope, receive, send):
        async def slow_middleware(message):
            await send(message)
            if message.get("body"):
                await anyio.sleep_forever()

        if scope["type"] == "http":
            stream = Stream(lambda write: write(b"x" * 2 * _sse.CHUNK), 15, 0.1)
            await stream(scope, receive, slow_middleware)

    async with serving(app) as url, http(url) as client:
        with pytest.raises(httpx.TransportError) as raised:
            await client.get("/")
    assert not isinstance(raised.value, httpx.TimeoutException)


@pytest.mark.anyio
async def test_a_page_holds_100_by_default_and_1000_at_most(open_bus, serve):
    bus = await open_bus()
    await bus.session("s").update(lambda s: [s.add_message(Message.user("m")) for _ in range(1001)])
    for n in range(1000):
        await bus.session(str(n)).set_variable("n", n)
    client = await serve(bus)
    for query, size in [("", 100), ("?limit=1000", 1000), ("?limit=5000", 1000)]:
        view = (await client.get(f"/sessions/s{query}")).json()
        assert (len(view["messages"]), view["first_index"]) == (size, 1001 - size)
        listing = (await client.get(f"/sessions{query}")).json()
        assert len(listing["sessions"]) == size and listing["next"]


@pytest.mark.anyio
async def test_a_body_may_be_4_mib_and_no_more(open_bus, serve):
    client = await serve(await open_bus())
    for size, status in [(4 * 2**20, 200), (4 * 2**20 + 1, 413)]:
        options = {"content": b"{}".ljust(size), "headers": {"content-type": "application/json"}}
        assert (await client.post("/sessions/s/cancel", **options)).status_code == status


@pytest.mark.anyio
async def test_an_ag_ui_transcript_keeps_its_newest_8_mib(open_bus, serve):
    bus = await open_bus()
    for n in range(9):
        await bus.session("s").add_message(Message.user("x" * 1_000_000, id=f"m{n}"))
    run = {"threadId": "s", "runId": "r", "messages": []}
    text = (await (await serve(bus)).post("/ag-ui", json=run)).text
    assert [n for n in range(9) if f'"m{n}"' in text] == list(range(1, 9))
