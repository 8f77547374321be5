"""The small chat example in Chromium. test_browser.py has its reloads and restarts."""

import shutil

import pytest

from statebus import Message
from tests.web.support import CHROMIUM_FLAGS, Worker
from tests.web.test_browser import say

pytestmark = pytest.mark.anyio
AT_END = (
    "scrollY > 0 && document.querySelector('form').getBoundingClientRect().bottom <= innerHeight"
)


@pytest.fixture
async def server(tmp_path):
    async with Worker("tests.web.held_chat:app", STATEBUS_STORE=str(tmp_path / "bus.db")) as app:
        yield app


async def test_the_chat_is_there_when_the_browser_is_opened_again(browser, server, tmp_path):
    async def reopened():
        return await browser.browser_type.launch_persistent_context(
            tmp_path / "profile",
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser"),
            args=CHROMIUM_FLAGS,
        )

    async with await reopened() as context:
        await context.pages[0].goto(server.url)
        await say(context.pages[0], "Hi")
        await context.pages[0].get_by_text("You said: Hi").wait_for()
    async with await reopened() as context:
        tab = context.pages[0]
        await tab.goto(server.url)
        await tab.get_by_text("You said: Hi").wait_for()
        await context.clear_cookies()
        await tab.goto("about:blank")
        await tab.goto(server.url)
        await say(tab, "Anew")
        await tab.get_by_text("You said: Anew").wait_for()


async def test_a_double_click_approves_once_and_a_cut_reply_is_marked(page, server):
    approvals = []
    page.on("request", lambda sent: sent.url.endswith("/approve") and approvals.append(sent))
    await page.goto(server.url)
    await say(page, "save")
    await page.get_by_role("button", name="Approve").evaluate("(b) => { b.click(); b.click(); }")
    await page.get_by_text("Anything else?").wait_for()
    assert len(approvals) == 1

    await say(page, "hold")
    await page.get_by_text("Holding").wait_for()
    await page.get_by_role("button", name="Stop").click()
    await page.wait_for_function(
        """() => [...document.querySelectorAll(".cut")].some(
            (row) => getComputedStyle(row, "::after").content.includes("cut short"))"""
    )


async def test_the_page_follows_new_text_unless_the_reader_has_scrolled_up(
    page, server, open_bus, tmp_path
):
    await page.goto(server.url)
    (cookie,) = await page.context.cookies()
    session = (await open_bus(tmp_path / "bus.db")).session(cookie["value"])
    await session.add_message(Message.assistant("A line\n" * 100))
    await page.wait_for_function(AT_END)
    await page.evaluate("scrollTo(0, 0)")
    await session.add_message(Message.assistant("More"))
    await page.get_by_text("More", exact=True).wait_for()
    assert await page.evaluate("scrollY") == 0


async def test_a_second_click_neither_withdraws_nor_stops_the_next_message(page, server):
    posts = []
    await page.goto(server.url)
    await say(page, "save")
    await page.get_by_role("button", name="Approve").wait_for()
    await say(page, "Next")
    page.on("request", lambda sent: posts.append(sent.url.rpartition("/")[2]))
    for name in ("Withdraw", "Stop"):
        await page.get_by_role("button", name=name).hover()
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)
    await say(page, "Last")
    await page.get_by_text("Last").first.wait_for()
    assert set(posts) == {"messages"}
