"""``statebus serve`` in Chromium, while this process plays the app."""

import signal
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import anyio
import pytest

from statebus import Message, ToolUseBlock
from tests.web.inspector.support import running

pytestmark = pytest.mark.anyio


async def test_sessions_and_their_state_follow_another_process(app, url, page, expect):
    await page.goto(url)
    await expect(page.locator("#blank")).to_contain_text("No sessions yet")
    session = app.session("alice")
    async with session.turn() as turn, turn.reply() as reply:
        await reply.thinking("Pondering")
        await expect(page.get_by_text("Pondering")).to_be_visible()
        await reply.text("Half")
        await expect(page.locator(".draft .prose")).to_have_text("Half")
        await page.reload()
        await expect(page.locator(".draft .prose")).to_have_text("Half")
        await reply.text(" and whole")
    await expect(page.locator(".message:not(.draft) .prose")).to_have_text("Half and whole")
    await expect(page.locator("#composer")).to_be_hidden()

    await session.add_task("Feed the otters")
    await session.set_variable("n", 2**70)
    await app.session("bob").add_message(Message.user("Hi"))
    await expect(page.locator("#tasks")).to_have_text("Feed the otters")
    await expect(page.locator("#variables")).to_contain_text(str(2**70))
    await expect(page.locator("#tokens b")).to_have_text(
        str((await session.snapshot()).token_count)
    )
    await expect(page.locator("#sessions small")).to_have_text(["bob", "alice"])

    await session.delete()
    await expect(page.locator("#blank")).to_contain_text("No such session")
    await expect(page.locator("#sessions small")).to_have_text(["bob"])


async def test_approve_deny_and_stop_reach_a_turn_in_another_process(app, url, page, expect):
    session, ran = app.session("s"), []
    await session.set_permissions(mode="ask")
    calls = Message.assistant([ToolUseBlock("send", {"to": to}, id="same") for to in "ab"])
    turn = session.turn()

    async def agent():
        async with turn:
            await turn.add_message(calls)
            for call in calls.tool_calls:
                await turn.run_tool(call, lambda to: ran.append(to))
            await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent)
        await page.goto(url)
        await page.get_by_role("button", name="Deny").click()
        await expect(page.locator(".tool .pill")).to_have_text(["denied", "asking"])
        await page.get_by_role("button", name="Approve").press("Enter")
        await expect(page.locator(".tool .pill")).to_have_text(["denied", "done"])
        await expect(page.locator(".tool summary").last).to_be_focused()
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#status")).to_have_text("idle")
    assert ran == ["b"] and turn.cancelled


async def test_a_damaged_session_shows_its_cause_and_what_came_before(
    app, url, page, expect, console, tmp_path
):
    for n in range(1, 6):
        await app.session("hurt").add_message(Message.user(f"note {n}"))
    with closing(sqlite3.connect(tmp_path / "app.db")) as database, database:
        database.execute("UPDATE statebus_records SET record = x'00' WHERE seq = 4")
    await app.session("sound").add_message(Message.user("fine"))

    await page.goto(f"{url}#session=hurt")
    await expect(page.locator("#blank")).to_contain_text("record 4")
    await page.get_by_role("button", name="Show the state at seq 3").click()
    await expect(page.locator(".prose")).to_have_text(["note 1", "note 2", "note 3"])
    await page.get_by_role("link", name="sound").click()
    await expect(page.locator(".prose")).to_have_text("fine")
    await expect(page.locator("#notices")).to_be_empty()
    await page.get_by_label("Find a session").fill("fine")
    await expect(page.locator("#sessions small")).to_have_text(["sound"])
    await expect(page.locator("#coverage")).to_contain_text("record 4")
    assert all("status of 500" in line for line in console)
    console.clear()


async def test_a_lost_server_and_a_new_token_are_each_explained(
    app, server, url, page, expect, console, tmp_path
):
    await app.session("s").add_message(Message.user("Still here"))
    await page.goto(url)
    await expect(page.locator(".prose")).to_have_text("Still here")
    await server.stop(signal.SIGTERM)
    await expect(page.locator("#notices")).to_contain_text("The connection was lost")
    await expect(page.locator(".prose")).to_have_text("Still here")
    with running(tmp_path, "serve", "--store", "app.db", "--port", urlsplit(url).port):
        await expect(page.locator("#notices")).to_contain_text("has a new token")
        await page.close()
    assert all("Failed to load resource" in line for line in console)
    console.clear()


async def test_a_narrow_screen_reaches_every_pane_and_the_theme_is_kept(app, url, page, expect):
    name = "long-" * 40
    await app.session(name).add_message(Message.user("w" * 500))
    await app.session(name).set_variable("k" * 200, "v" * 500)
    await page.set_viewport_size({"width": 340, "height": 640})
    await page.goto(url)
    panes = {
        "State": ".entry",
        "Log": "#events li",
        "Transcript": ".prose",
        "Subscribers": "#subscribers .hint",
        "Sessions": "#sessions a",
    }
    for tab, content in panes.items():
        await page.get_by_role("button", name=tab, exact=True).click()
        await expect(page.locator(content).first).to_be_visible()
        box = await page.locator(content).first.bounding_box()
        assert box["x"] + box["width"] <= 340

    async def background():
        return await page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = await background()
    await page.get_by_label("Switch between light and dark").click()
    dark = await background()
    await page.reload()
    assert light != dark == await background()
