"""Files, and messages that were erased."""

import io
from base64 import b64decode
from pathlib import Path

import httpx
import pytest
from PIL import Image

from statebus import Message, StateBus, ToolUseBlock
from statebus.web._inspector import serve
from tests.web.inspector.test_past import add_notes
from tests.web.inspector.test_text import DOT
from tests.web.support import http

pytestmark = pytest.mark.anyio


async def test_a_file_has_its_name_type_size_and_a_link(app, url, page, expect):
    session, content = app.session("a/b"), b"<script>alert(1)</script>" * 100
    block = await session.attach(content, name="<b>plan.html")
    await session.add_message(Message.system([block]))
    await page.goto(url)
    await expect(page.locator("#files .file > *")).to_have_text(
        ["<b>plan.html", "text/html, 2.5 kB"]
    )
    await expect(page.locator("#messages .file > *")).to_have_text(
        ["<b>plan.html", "text/html, 2.5 kB"]
    )
    link = page.locator("#messages").get_by_role("link", name="<b>plan.html")
    async with page.expect_download() as started:
        await link.click()
    assert Path(await (await started.value).path()).read_bytes() == content
    address = httpx.URL(await link.get_attribute("href"))
    async with http(url) as client:
        assert "sandbox" in (await client.get(address)).headers["content-security-policy"]
        assert (await client.get(address.copy_remove_param("token"))).status_code == 403


async def test_the_end_stays_in_view_when_a_picture_loads(app, url, page, expect):
    session = app.session("s")
    Image.new("RGB", (300, 300)).save(png := io.BytesIO(), "PNG")
    await add_notes(session, 20)
    await session.add_message(Message.user([await session.attach(png.getvalue(), name="a.png")]))
    await session.add_message(Message.assistant("A black square"))
    await page.goto(url)
    await expect(page.locator("#messages img")).to_have_js_property("naturalWidth", 300)
    await expect(page.get_by_text("A black square")).to_be_in_viewport()


async def test_an_attached_picture_shows_and_an_early_file_is_listed(app, url, page, expect):
    session = app.session("s")
    await session.add_message(Message.user([await session.attach(b"x", name="early.txt")]))
    await add_notes(session, 150)
    await session.add_message(Message.user([await session.attach(b64decode(DOT), name="dot.gif")]))
    await page.goto(url)
    await expect(page.locator("#messages img")).to_have_js_property("naturalWidth", 1)
    await expect(page.locator("#files a")).to_have_text(["early.txt", "dot.gif"])


async def test_an_erasure_reaches_the_past_and_the_log_that_are_open(app, url, page, expect):
    session = app.session("s")
    await session.add_message(Message.user("hunter2"))
    await session.add_message(call := Message.assistant(ToolUseBlock("use", {"key": "hunter2"})))
    await session.finish_tool(call.tool_calls[0], "hunter2")
    seq = (await session.snapshot()).seq
    await session.set_variable("later", 1)
    await page.goto(f"{url}#session=s&seq={seq}")
    await page.get_by_role("button", name="Log", exact=True).click()
    for part in ("#events", "#event", "#messages"):
        await expect(page.locator(part)).to_contain_text("hunter2")
    for message in (await session.snapshot()).messages:
        await session.erase(message.id)
    await expect(page.locator(".message > header .pill")).to_have_text(["erased"] * 2)
    await expect(page.locator(".tool dd")).to_have_text(["This was erased."] * 2)
    await expect(page.locator("#events")).to_contain_text("user: (erased)")
    await expect(page.locator("body")).not_to_contain_text("hunter2")


async def test_the_states_that_the_server_keeps_lose_the_text():
    async with StateBus() as bus, serve(bus, 0) as link:
        url, _, token = link.partition("/?token=")
        session = bus.session("s")
        await session.add_message(Message.user("hunter2", id="oops"))
        await session.update(lambda state: [state.set_variable("n", n) for n in range(600)])
        async with http(url, params={"token": token, "id": "s", "head": 601}) as client:

            async def leaks():
                asked = [("state", 1), ("state", 260), ("state", 601), ("log", 1)]
                pages = [await client.get(f"/inspect/{to}", params={"seq": n}) for to, n in asked]
                return ["hunter2" in page.raise_for_status().text for page in pages]

            assert await leaks() == [True] * 4
            await session.erase("oops")
            assert await leaks() == [False] * 4
