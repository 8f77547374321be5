"""Attachments and erasure in Chromium, and the memory that a large file takes."""

import base64
import hashlib
import os
from pathlib import Path

import pytest

from statebus import Message
from tests.web.support import Worker, http
from tests.web.test_browser import shows
from tests.web.test_client import watch

pytestmark = pytest.mark.anyio

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
CODE = "localStorage.ran = 'yes'"
HTML = f"<!doctype html><script>{CODE}</script>"
SVG = f'<svg xmlns="http://www.w3.org/2000/svg"><script>{CODE}</script></svg>'
XML = f'<html xmlns="http://www.w3.org/1999/xhtml"><script>{CODE}</script></html>'
PAGES = [
    ("a.html", "text/html", HTML),
    ("b.svg", "image/svg+xml", SVG),
    ("c.xml", "application/xml", XML),
    ("d.pdf", "application/pdf", f"%PDF-1.4 {HTML}"),
    ("e.png", "image/png", HTML),
    ("f.js", "text/javascript", CODE),
]
SEND = """async ([name, type, content]) => {
    const data = typeof content === "string" ? content : new Uint8Array(content);
    const block = await session.upload(new File([data], name, { type }));
    await session.send("", { attachments: [block] });
    return [block, session.attachmentUrl(block)];
}"""
EMBED = """([tag, src]) => new Promise((done) => {
    const element = Object.assign(document.createElement(tag), { src });
    element.onload = element.onerror = (event) => done([event.type, element.naturalWidth]);
    document.body.append(element);
    if (tag === "iframe") done();
})"""


async def test_an_uploaded_page_is_saved_and_never_run(page, open_bus, serve):
    await watch(page, await serve(await open_bus(), inbox=True, max_upload=1000))
    for name, media_type, content in PAGES:
        block, url = await page.evaluate(SEND, [name, media_type, content])
        assert (block["name"], block["media_type"]) == (name, media_type)
        for tag in ("script", "img"):
            assert (await page.evaluate(EMBED, [tag, url]))[0] == "error"
        for action in (EMBED, "([, url]) => void (location = url)"):
            async with page.expect_download() as started:
                await page.evaluate(action, ["iframe", url])
            download = await started.value
            assert download.suggested_filename == name
            assert Path(await download.path()).read_text() == content
    assert await page.evaluate("localStorage.ran") is None


async def test_the_client_uploads_shows_and_fetches_a_picture(page, open_bus, serve):
    client = await serve(await open_bus(), inbox=True, max_upload=1000)
    await watch(page, client, "../a b&c")
    block, url = await page.evaluate(SEND, ["ö&#.png", "", list(PIXEL)])
    assert (block["name"], block["media_type"]) == ("ö&#.png", "image/png")
    assert await page.evaluate(EMBED, ["img", url]) == ["load", 1]
    fetch = "async (id) => [...new Uint8Array(await (await session.download(id)).arrayBuffer())]"
    assert bytes(await page.evaluate(fetch, block["id"])) == PIXEL
    large = "session.upload(new Blob([new Uint8Array(3e7)])).catch((e) => [e.status, e.message])"
    assert await page.evaluate(large) == [413, "the body is over 1,000 bytes"]
    assert await page.evaluate("session.upload('text').catch((e) => e.name)") == "TypeError"


async def test_the_example_sends_a_file_and_shows_an_erasure(page, open_bus, tmp_path):
    bus, name = await open_bus(tmp_path / "bus.db"), "<img src=x>.txt"
    async with Worker("examples.fastapi_chat:app", STATEBUS_STORE=str(tmp_path / "bus.db")) as app:
        await page.goto(app.url)
        file = {"name": name, "mimeType": "text/plain", "buffer": b"Tea"}
        await page.get_by_label("Files").set_input_files(file)
        await page.get_by_role("button", name="Send").click()
        reply = "You said: 1 file(s). Reload the page now, and this reply goes on growing. "
        await shows(page, name, reply, status="idle")
        async with page.expect_download() as started:
            await page.get_by_role("link", name=name).click()
        assert Path(await (await started.value).path()).read_bytes() == b"Tea"
        session = bus.session((await bus.sessions())[0].id)
        await session.erase((await session.snapshot()).messages[0].id)
        await shows(page, "This message was erased.", reply)


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
async def test_a_large_file_leaves_the_servers_memory_flat(open_bus, tmp_path):
    session = (await open_bus(tmp_path / "bus.db")).session("s")

    async def round_trip(client, megabytes):
        sent, received = hashlib.sha256(), hashlib.sha256()

        async def content():
            for _ in range(megabytes):
                sent.update(piece := os.urandom(2**20))
                yield piece

        id = (await client.post("/attachments?session=s", content=content())).json()["id"]
        await session.add_message(Message.user([await session.find_attachment(id)]))
        async with client.stream("GET", f"/attachments/{id}?session=s") as response:
            async for piece in response.aiter_bytes():
                received.update(piece)
        assert received.digest() == sent.digest()

    server = Worker("tests.web.host:alone", STATEBUS_STORE=str(tmp_path / "bus.db"))
    async with server, http(server.url) as client:
        await round_trip(client, 8)
        before = peak_megabytes(server.process)
        await round_trip(client, 1000 if os.environ.get("STATEBUS_LONG") else 120)
        assert peak_megabytes(server.process) - before < 40
