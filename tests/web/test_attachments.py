"""Uploads, messages with files, and downloads, over real connections."""

import json
from urllib.parse import unquote

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from statebus import FileBlock, Message, StateBus, TextBlock, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.web import Show, create_app
from tests.web.support import anyone, http, run_node, serving, stalled, until

pytestmark = pytest.mark.anyio

UPLOAD, SEND = "/attachments?session=s", "/sessions/s/messages"
DATA = bytes(range(256)) * 9000


@pytest.fixture
async def bus(open_bus):
    return await open_bus()


@pytest.fixture
def session(bus):
    return bus.session("s")


@pytest.fixture
def start(bus, serve):
    return lambda *args, **options: serve(
        bus, *args, **{"inbox": True, "max_upload": len(DATA)} | options
    )


def address(block, session_id="s"):
    return f"/attachments/{block.id}?session={session_id}"


async def shown(session, content=b"x", **options):
    block = await session.attach(content, **options)
    await session.add_message(Message.user([block]))
    return block


async def pieces(*parts):
    for part in parts:
        yield part


@pytest.mark.embedded
@pytest.mark.parametrize("inbox", [True, False])
async def test_a_file_goes_up_into_a_message_and_down_again(target, open_bus, serve, inbox):
    handled = []

    async def answer(turn, message, request):
        handled.append(await turn.read_attachment(message.attachments[0]))

    bus, second = await open_bus(target), await open_bus(target)
    client = await serve(bus, inbox=inbox, on_message=None if inbox else answer, max_upload=2**22)
    response = await client.post(f"{UPLOAD}&name=scan.pdf", content=pieces(DATA[:9], DATA[9:]))
    file = response.json()
    described = {"type": "file_ref", "name": "scan.pdf", "media_type": "application/pdf"}
    assert (response.status_code, file) == (201, described | {"id": file["id"], "size": len(DATA)})
    for status in (202, 200):
        response = await client.post(SEND, json={"id": "m", "attachments": [file["id"]]})
        assert response.status_code == status
    await client.post(SEND, json={"text": "Again", "attachments": [file["id"]]})
    view = (await client.get("/sessions/s")).json()
    contents = [message["content"] for message in view["inbox" if inbox else "messages"]]
    assert contents == [[file], [{"type": "text", "text": "Again"}, file]]
    await until(lambda: inbox or handled == [DATA, DATA])
    other = await serve(second)
    url = f"/attachments/{file['id']}?session=s"
    assert (await other.get(url)).content == DATA
    assert (await other.head(url)).headers["content-length"] == str(len(DATA))


async def test_uploads_are_off_until_the_app_sets_a_limit(session, start):
    bodies = []

    async def answer(turn, message, request):
        bodies.append((message.attachments, (await request.json())["attachments"]))

    client = await start(max_upload=None)
    block = await session.attach(b"x")
    body = {"text": "Hi", "attachments": [block.id]}
    for response, status in [
        (await client.post(UPLOAD, content=b"x"), 404),
        (await client.post(SEND, json=body), 400),
    ]:
        assert response.status_code == status and "max_upload=" in response.text
    await (await start(max_upload=None, inbox=False, on_message=answer)).post(SEND, json=body)
    await until(lambda: bodies == [([], [block.id])])  # The field is the handler's own.
    with pytest.raises(InvalidValueError, match="max_upload: expected a number"):
        await start(max_upload=True)


@pytest.mark.parametrize("refused", ["send", "upload", "read"])
async def test_each_route_asks_authorize(session, start, refused):
    client = await start(lambda request, id, action: id == "s" and action != refused)
    block = await shown(session)
    up, down = await client.post(UPLOAD, content=b"x"), await client.get(address(block))
    assert (up.status_code, down.status_code) == ((201, 403) if refused == "read" else (403, 200))
    assert (await client.post("/attachments?session=t", content=b"x")).status_code == 403
    assert (await client.get(address(block, "t"))).status_code == 403


@pytest.mark.parametrize(
    ("url", "headers", "status", "why"),
    [
        (UPLOAD, {"sec-fetch-site": "cross-site"}, 403, "another site"),
        (UPLOAD, {"origin": "https://other.example"}, 403, "another site"),
        (UPLOAD, {"content-type": "multipart/form-data; boundary=x"}, 415, "not a form"),
        (UPLOAD, {"content-encoding": "gzip"}, 415, "Content-Encoding"),
        (UPLOAD, {"content-type": "picture"}, 400, "media_type"),
        (f"{UPLOAD}&name={'x' * 2000}", {}, 400, "name"),
        ("/attachments", {}, 400, "?session="),
    ],
    ids=range(7),
)
async def test_a_bad_upload_is_refused(bus, start, url, headers, status, why):
    response = await (await start()).post(url, content=b"x", headers=headers)
    assert response.status_code == status and why in response.json()["error"]
    assert await bus.store.loose_links(0, 10) == []


async def test_the_limit_holds_before_the_body_and_during_it(start):
    client = await start()
    assert (await client.post(UPLOAD, content=DATA)).status_code == 201
    chunked = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b!\r\n" % (len(DATA) + 1, DATA)
    for unfinished in (b"content-length: %d\r\n\r\n" % (len(DATA) + 1), chunked):
        async with await anyio.connect_tcp("127.0.0.1", client.base_url.port) as peer:
            await peer.send(f"POST {UPLOAD} HTTP/1.1\r\nhost: x\r\n".encode() + unfinished)
            assert (await peer.receive()).startswith(b"HTTP/1.1 413")


async def test_an_upload_that_is_cut_short_is_no_file_and_is_swept():
    bus = StateBus(upload_ttl=0.3)
    async with bus, serving(create_app(bus, anyone, max_upload=2**30)) as url:
        port = httpx.URL(url).port
        head = f"POST {UPLOAD} HTTP/1.1\r\nhost: x\r\ncontent-length: {2**29}\r\n\r\n"
        with anyio.fail_after(30):
            async with await anyio.connect_tcp("127.0.0.1", port) as peer:
                await peer.send(head.encode() + DATA)
                while not (links := await bus.store.loose_links(0, 10)):
                    await anyio.sleep(0.005)
            while await bus.store.loose_links(0, 10):
                assert await bus.store.read_chunk(*links[0], 0) is None
                await anyio.sleep(0.02)


async def test_a_message_names_only_files_of_its_own_session(bus, session, start):
    client = await start()
    own, theirs = await session.attach(b"x"), await shown(bus.session("t"))
    for named, status in [
        ([own.id, theirs.id], 404),
        ([own.to_dict()], 400),
        (["../x"], 400),
        (own.id, 400),
        ([own.id] * 101, 400),
        ([], 400),
    ]:
        assert (await client.post(SEND, json={"attachments": named})).status_code == status
    assert (await client.get(address(theirs))).status_code == 404
    assert await session.info() is None


async def test_only_a_file_that_a_shown_message_has_had_is_served(session, start):
    client, developer = await start(), await start(show=Show.everything())
    hidden, unused, removed, result = [await session.attach(b"x") for _ in range(4)]
    missing = await client.get(address(FileBlock("0" * 32, media_type="a/b")))

    async def statuses(client, *blocks):
        return [(await client.get(address(block))).status_code for block in blocks]

    await session.add_message(Message.system([hidden], id="system"))
    await session.add_message(Message.user([removed], id="user"))
    await session.add_message(call := Message.assistant(ToolUseBlock("draw")))
    await session.finish_tool(call.tool_calls[0], [result])
    for _ in ("in the transcript", "in its past"):
        assert await statuses(client, hidden, unused, removed, result) == [404, 404, 200, 200]
        assert await statuses(developer, hidden, unused) == [200, 404]
        for refusal in (
            await client.get(address(hidden)),
            await client.post(SEND, json={"attachments": [hidden.id]}),
        ):
            assert refusal.text.replace(hidden.id, "0" * 32) == missing.text
        await session.reset()

    await session.add_message(Message.user([hidden], id="both"))
    await session.remove_message("both")
    assert await statuses(client, hidden) == [200]
    await session.erase("both")
    await session.erase("user")
    assert await statuses(client, hidden, removed, result) == [404, 404, 200]


@pytest.mark.parametrize(
    ("given", "served"),
    [
        ("image/png", "image/png"),
        ("IMAGE/JPEG; x=1, text/html", "image/jpeg"),
        *(
            (kind, "application/octet-stream")
            for kind in ("text/html", "image/svg+xml", "text/xml", "application/pdf", "text/css")
        ),
    ],
)
async def test_only_a_raster_image_is_served_as_what_it_says(session, start, given, served):
    response = await (await start()).get(address(await shown(session, b"", media_type=given)))
    assert (response.status_code, response.content) == (200, b"")
    assert response.headers["content-disposition"].startswith("attachment;")
    assert {
        "content-type": served,
        "x-content-type-options": "nosniff",
        "content-security-policy": "sandbox; default-src 'none'",
        "cross-origin-resource-policy": "same-origin",
        "cache-control": "no-store, no-transform",
    }.items() <= response.headers.items()


@pytest.mark.parametrize(
    ("name", "plain", "full"),
    [
        ("Résumé 🦦.pdf", "R_sum_ _.pdf", "Résumé 🦦.pdf"),
        ('a"; b\r\nx: %41', "a__ b__x_ _41", 'a"; b__x: %41'),
        ("../..\\a\u202egnp.exe", ".._.._a_gnp.exe", ".._.._a_gnp.exe"),
        ("x" * 1000 + ".txt", *["x" * 150 + "_" + "x" * 45 + ".txt"] * 2),
    ],
    ids=range(4),
)
async def test_a_name_stays_text_in_its_header(session, start, name, plain, full):
    response = await (await start()).get(address(await shown(session, name=name)))
    _, fallback, encoded = response.headers["content-disposition"].split("; ")
    assert (fallback, unquote(encoded)) == (f'filename="{plain}"', f"filename*=UTF-8''{full}")


async def test_paths_under_sessions_are_still_ids(bus, start):
    client = await start()
    for id in ("s/attachments", "s/attachments/abc"):
        await bus.session(id).set_variable("n", 1)
        assert (await client.get(f"/sessions/{id}")).json()["session_id"] == id


async def test_a_download_breaks_off_when_its_file_is_erased(session, start):
    block = await shown(session, DATA * 20)
    async with (await start()).stream("GET", address(block)) as response:
        await session.erase((await session.snapshot()).messages[0].id)
        with pytest.raises(httpx.RemoteProtocolError, match="without sending complete"):
            await response.aread()


async def test_a_stalled_download_does_not_hold_up_a_shutdown(bus, session):
    block = await shown(session, DATA * 10)
    with anyio.fail_after(20):
        async with serving(create_app(bus, anyone)) as url:
            peer = await stalled(url, address(block))
    peer.close()


async def test_agui_shows_files_by_address_and_takes_uploaded_ones(node, bus, session):
    async def answer(turn, message, request):
        await turn.add_message(Message.assistant(["Here:", message.attachments[1]]))

    app = create_app(bus, anyone, on_message=answer, max_upload=100)
    picture, page = [await session.attach(b"x", name=name) for name in ("a.png", "b.svg")]
    parts = [{"type": "image", "source": {"type": "file", "value": b.id}} for b in (picture, page)]
    sent = [{"id": "m", "role": "user", "content": [{"type": "text", "text": "See"}, *parts]}]
    async with serving(Starlette(routes=[Mount("/chat", app)])) as url, http(url) as client:

        async def run(messages):
            script = "agui.mjs", f"{url}/chat/ag-ui", "", "null", json.dumps(messages)
            return (await run_node(node, *script))["messages"]

        user, reply = await run(sent)
        assert [part["type"] for part in user["content"]] == ["text", "image", "document"]
        assert user["content"][2]["metadata"] == {"size": 1, "filename": "b.svg"}
        link = user["content"][2]["source"]["value"]
        assert link == f"{url}/chat{address(page)}" and (await client.get(link)).content == b"x"
        assert reply["content"] == f"Here:\nb.svg: {link}\n"
        await run([user, reply, user | {"id": "again"}])
    said = [m.content for m in (await session.snapshot()).messages if m.role == "user"]
    assert said == [(TextBlock("See"), picture, page)] * 2
