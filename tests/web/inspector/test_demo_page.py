"""Chatting with ``statebus demo`` in Chromium."""

import pytest

from statebus import StateBus
from statebus.cli._demo._script import STORY
from tests.web.inspector.support import HOLDS_STORY, running

pytestmark = pytest.mark.anyio


@pytest.fixture
async def url(tmp_path):
    (tmp_path / "hold").touch()
    with running(tmp_path, "demo", "--port", 0, prelude=HOLDS_STORY) as command:
        yield await command.url()
    assert "Traceback" not in command.output
    assert "statebus:" not in command.output


async def say(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


async def stored(tmp_path, session_id):
    async with StateBus(tmp_path / "statebus-demo.db") as bus:
        return await bus.session(session_id).snapshot()


async def test_two_tabs_and_a_reload_in_mid_reply_all_end_with_the_exact_text(
    url, page, expect, tmp_path
):
    other = await page.context.new_page()
    for tab in (page, other):
        await tab.goto(f"{url}#session=tale")
    await say(page, "Tell me a story")
    for tab in (page, other):
        await expect(tab.locator(".draft .prose")).to_contain_text("The lighthouse")
    await other.reload()
    await expect(other.locator(".draft .prose")).to_contain_text("The lighthouse")
    (tmp_path / "hold").unlink()
    for tab in (page, other):
        await expect(tab.locator("#status")).to_have_text("idle")
        paragraphs = await tab.locator("[data-role=assistant] .prose p").all_text_contents()
        assert "\n\n".join(paragraphs) == STORY


async def test_stop_keeps_the_text_so_far_and_the_chat_goes_on(url, page, expect, tmp_path):
    await page.goto(f"{url}#session=tale")
    await page.get_by_role("button", name="Tell me a story").click()
    await expect(page.locator(".draft .prose")).to_contain_text("two keepers")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".message .pill")).to_have_text("interrupted")
    kept = (await stored(tmp_path, "tale")).messages[-1].text
    assert STORY.startswith(kept) and kept != STORY
    assert await page.locator(".prose").last.inner_text() == kept

    await say(page, "what is 12 * (3 + 4)?")
    await expect(page.locator(".message").last).to_contain_text("is 84.")


async def test_the_opening_exchange_waits_for_approval(url, page, expect):
    await page.goto(url)
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_be_visible()
    await expect(page.locator(".tool .pill")).to_have_text(["done", "done", "timeout", "asking"])
    await expect(page.locator("#variables")).not_to_contain_text("booking")
    await approve.click()
    await expect(page.locator(".message").last).to_contain_text("a table for 2 at 19:30")
    await expect(page.locator("#variables")).to_contain_text("booking")


async def test_a_message_sent_in_mid_reply_cuts_that_reply_short(url, page, expect):
    await page.goto(f"{url}#session=tale")
    await say(page, "Tell me a story")
    await expect(page.locator(".draft .prose")).to_contain_text("The lighthouse")
    await say(page, "never mind, thanks")
    await expect(page.locator(".message").last).to_contain_text("You're welcome")
    await expect(page.locator(".message .pill")).to_have_text("interrupted")


async def test_a_double_click_sends_once_and_stop_takes_approve_away(url, page, expect, tmp_path):
    await page.goto(url)
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_be_visible()
    await page.get_by_role("button", name="Stop").dblclick()
    for _ in range(2):
        await expect(page.locator(".tool").last).to_contain_text("Its run has ended")
        await expect(approve).to_have_count(0)
        await page.reload()

    await page.goto(f"{url}#session=tale")
    await expect(page.locator("#blank")).to_contain_text("A new conversation")
    await page.get_by_role("button", name="Tell me a story").dblclick()
    await expect(page.locator(".draft .prose")).to_contain_text("two keepers")
    state = await stored(tmp_path, "tale")
    assert [message.text for message in (*state.messages, *state.inbox)] == ["Tell me a story"]
