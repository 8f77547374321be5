"""Queued messages, progress and dead turns in the page."""

import sys

import anyio
import pytest

from statebus import Message, StateBus, current_tool
from statebus.plugins import Worker
from statebus.web._inspector import Chat, serve
from tests.runs.support import Model, answered, say, texts, working
from tests.web.support import leave_dead_turn

pytestmark = pytest.mark.anyio

HOLD = """
import anyio, statebus, sys
async def hold():
    async with statebus.StateBus(sys.argv[1], lease=2) as bus, bus.session("s").turn():
        await anyio.sleep(60)
anyio.run(hold)
"""


async def test_a_run_shows_its_progress_and_the_queue(app, url, page, expect, tmp_path):
    gate, session = anyio.Event(), app.session("s")

    async def dig(n):
        await current_tool().child_session()
        await current_tool().progress("<b>3</b> of 10")
        await gate.wait()

    await say(session, "use dig")
    await say(session, "<i>Next</i>")
    await page.goto(f"{url}#session=s")
    await expect(page.locator("#inbox .prose")).to_have_text(["use dig", "<i>Next</i>"])
    await expect(page.locator("#facts")).to_contain_text("2 queued")
    async with working(tmp_path / "app.db", Model({"dig": dig})):
        await expect(page.locator(".tool .progress")).to_have_text("<b>3</b> of 10")
        await expect(page.locator("#inbox .prose")).to_have_text(["<i>Next</i>"])
        gate.set()
        await expect(page.locator("#messages .prose").last).to_have_text("re: <i>Next</i>")
        await answered(session)
    await expect(page.locator("#inbox .message")).to_have_count(0)
    await expect(page.locator(".tool .progress")).to_be_hidden()
    await page.get_by_role("button", name="Log", exact=True).click()
    await expect(page.locator("#events")).to_contain_text("run_endedcompleted")

    (child,) = (await session.snapshot()).children.values()
    await expect(page.locator("#children a")).to_have_text(child)
    await page.locator(".tool").get_by_role("link", name=child).click()
    await expect(page.locator("#title")).to_have_text(child)
    await expect(page.locator("#subtitle")).to_have_text("child of s")
    await page.locator("#subtitle a").click()
    await expect(page.locator("#title")).to_have_text("s")


async def test_a_dead_turn_is_marked_and_left_alone_until_stop(page, expect):
    async with StateBus(lease=0.1) as bus, serve(bus, 0) as url:
        await leave_dead_turn(session := bus.session("s"))
        await session.send(Message.user("Hello?"))
        await page.goto(url)
        await expect(page.locator("#status")).to_have_text("abandoned")
        await expect(page.locator("#sessions .pill")).to_contain_text("abandoned")
        await anyio.sleep(0.4)
        assert (await session.info()).abandoned
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#status")).to_have_text("idle")
        await page.goto("about:blank")


async def test_a_process_that_dies_while_the_list_is_open_is_marked(url, page, expect, tmp_path):
    await page.goto(url)
    async with await anyio.open_process(
        [sys.executable, "-c", HOLD, tmp_path / "app.db"]
    ) as holder:
        try:
            await expect(page.locator("#sessions .pill")).to_have_text("running")
        finally:
            holder.kill()
    await expect(page.locator("#sessions .pill")).to_have_text("abandoned")


async def test_a_chat_on_a_worker_marks_a_new_session_for_it(page, expect):
    worker = Worker(Model(), where={"mine": True})
    async with StateBus(plugins=[worker]) as bus, serve(bus, 0, Chat("mine", ["Hi"])) as url:
        await page.goto(f"{url}#session=s")
        await page.get_by_role("button", name="Hi", exact=True).click()
        await expect(page.locator("#messages .prose")).to_have_text(["Hi", "re: Hi"])
        assert texts(await answered(bus.session("s"))) == ["Hi", "re: Hi"]
        await page.goto("about:blank")
