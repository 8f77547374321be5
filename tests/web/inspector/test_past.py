"""The slider, the log, forks, and a transcript too long to draw."""

import pytest

from statebus import Message, StateBus
from statebus.web._inspector._history import Histories

pytestmark = pytest.mark.anyio


async def add_notes(session, count):
    async with session.transaction() as state:
        for n in range(1, count + 1):
            state.add_message(Message("user" if n % 2 else "assistant", f"note {n}"))


async def test_the_slider_and_the_log_show_any_seq_and_fork_from_it(
    app, url, page, expect, console
):
    session = app.session("s")
    await add_notes(session, 3)
    await session.set_variable("city", "Oslo")
    await session.reset()
    await session.add_message(Message.user("afresh"))
    await page.goto(url)
    await expect(page.locator(".prose")).to_have_text("afresh")

    await page.get_by_role("slider").fill("4")
    await expect(page.locator(".prose")).to_have_text(["note 1", "note 2", "note 3"])
    await expect(page.locator("#variables")).to_contain_text("Oslo")
    await page.keyboard.press("[")
    await expect(page.locator("#variables")).to_have_text("None")
    await page.get_by_role("button", name="Log", exact=True).click()
    await page.get_by_role("button", name="user: note 1").click()
    await page.keyboard.press("ArrowDown")
    await expect(page.locator("#event")).to_contain_text('"text": "note 2"')

    await session.add_message(Message.user("meanwhile"))
    await expect(page.locator("#head")).to_have_text("of 7")
    await page.wait_for_url("**seq=2")
    await page.reload()
    await expect(page.locator(".prose")).to_have_text(["note 1", "note 2"])

    await page.get_by_role("button", name="Fork here").click()
    await page.get_by_label("Id of the new session").fill("s")
    await page.keyboard.press("Enter")
    await expect(page.locator("#fork-error")).to_contain_text("'s' exists")
    assert "status of 409" in console.pop()
    await page.get_by_label("Id of the new session").fill("branch")
    await page.keyboard.press("Enter")
    await expect(page.locator("#title")).to_have_text("branch")
    await expect(page.locator("#subtitle")).to_have_text("fork of s")
    fork = await app.session("branch").snapshot()
    assert [message.text for message in fork.messages] == ["note 1", "note 2"]

    await page.go_back()
    await expect(page.locator("#notices")).to_contain_text("seq 2")
    await page.keyboard.press("l")
    await expect(page.locator(".prose")).to_have_text(["afresh", "meanwhile"])


async def test_ten_thousand_messages_keep_the_page_small_and_the_reader_in_place(
    app, url, page, expect
):
    session = app.session("long")
    await add_notes(session, 10_000)
    await page.goto(url)
    await page.get_by_role("button", name="Log", exact=True).click()
    await expect(page.locator(".prose").last).to_have_text("note 10000")
    await expect(page.locator(".prose").last).to_be_in_viewport()

    async def shown():
        assert await page.locator("*").count() < 2500
        numbers = [int(text[5:]) for text in await page.locator(".prose").all_text_contents()]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        return numbers

    async def scroll(to, edge):
        """Scroll to an end of the rows, and see that they move on while that row stays in view."""
        text = f"note {(await shown())[edge]}"
        await page.locator("#transcript").evaluate("(box, to) => (box.scrollTop = to)", to)
        await expect(page.locator(".prose").nth(edge)).not_to_have_text(text)
        await expect(page.get_by_text(text, exact=True)).to_be_in_viewport()
        return page.get_by_text(text, exact=True)

    for _ in range(8):
        await scroll(0, 0)
    reading = await scroll(10**6, -1)
    place = await reading.bounding_box()
    await session.add_message(Message.user("note 10001"))
    await expect(page.locator("#facts")).to_contain_text("10,001 messages")
    assert await reading.bounding_box() == place
    await page.get_by_role("button", name="Jump to the latest").click()
    await expect(page.get_by_text("note 10001", exact=True)).to_be_in_viewport()

    await page.get_by_role("slider").fill("5000")
    await expect(page.locator(".prose").last).to_have_text("note 5000")
    await expect(page.locator("#events [aria-current=true]")).to_contain_text("note 5000")
    for _ in range(3):
        await scroll(0, 0)


async def test_home_and_end_reach_the_ends_now_and_in_the_past(app, url, page, expect):
    await add_notes(app.session("long"), 2500)
    for place, last in ("", 2500), ("&seq=1300", 1300):
        await page.goto(f"{url}#session=long{place}")
        await expect(page.locator(".prose").last).to_have_text(f"note {last}")
        for key, n in ("Home", 1), ("End", last):
            await page.keyboard.press(key)
            await expect(page.get_by_text(f"note {n}", exact=True).last).to_be_in_viewport()
            await expect(page.locator(".prose").nth(0 if n == 1 else -1)).to_have_text(f"note {n}")


async def test_a_past_that_cannot_be_had_is_not_asked_for_again(app, url, page, expect, console):
    session, asked = app.session("s"), []
    await add_notes(session, 5)
    await page.goto(f"{url}#session=s&seq=2")
    await expect(page.locator(".prose")).to_have_count(2)
    page.on("request", lambda request: "inspect/state" in request.url and asked.append(request))

    await page.route("**/inspect/state*", lambda route: route.abort())
    await page.keyboard.press("]")
    await expect(page.locator("#notices")).to_contain_text("did not answer")
    await expect(page.locator("#seq")).to_have_value("2")
    await page.get_by_role("button", name="Dismiss").click()
    await page.unroute("**/inspect/state*")
    assert "Failed to load" in console.pop()

    await session.delete()
    await expect(page.locator("#blank")).to_contain_text("No such session")
    await expect(page.locator("#notices")).to_be_empty()
    await session.add_message(Message.user("again"))
    await expect(page.locator(".prose")).to_have_text("again")
    assert len(asked) == 1


async def test_history_agrees_with_the_bus_and_knows_a_session_made_again():
    async with StateBus() as bus:
        session, histories = bus.session("s"), Histories()
        await add_notes(session, 1001)
        history = await histories.of(session)
        for seq in (0, 1, 249, 250, 251, 1000, 1001):
            assert await history.state_at(seq) == await session.snapshot(seq)
        assert len(history.chart()) <= 401 and history.chart()[-1][0] == 1001
        for seq, *tokens in history.chart()[::40]:
            assert tokens == list((await session.snapshot(seq)).tokens_by_role.values())

        await session.delete()
        await session.add_message(Message.user("again"))
        history = await histories.of(session)
        assert history.seq == 1 and await history.state_at(1) == await session.snapshot()
