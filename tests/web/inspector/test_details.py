"""Branches, cost, subscribers and results in the page."""

import pytest

from statebus import Message, StateBus, ToolUseBlock, Usage
from statebus.formats import openai_chat
from tests.plugins.catalog.support import answer
from tests.web.inspector.test_past import add_notes

pytestmark = pytest.mark.anyio


async def test_each_branch_can_be_read_and_nothing_is_switched(app, url, page, expect):
    session, texts = app.session("s"), page.locator(".prose")
    await session.add_message(Message.user("Where?", id="q"))
    await session.add_message(Message.assistant("In kelp", id="kelp"))
    await session.add_message(Message.user("Why?", id="why"))
    await session.rewind("kelp")
    await add_notes(session, 200)
    await session.rewind("q")
    await page.goto(url)
    await page.get_by_role("button", name="Branch 1").click()
    await expect(page.locator(".sought .prose")).to_have_text("In kelp")
    await expect(page.locator(".sought")).to_be_in_viewport()
    await page.get_by_role("button", name="Back to the transcript").click()
    await session.add_message(Message.assistant("In holts"))
    await expect(page.locator(".stepper span")).to_have_text(["2 of 2"])
    seq = (await session.info()).seq

    await page.get_by_label("Previous alternative").click()
    await expect(page.locator(".stepper span")).to_have_text(["1 of 2", "2 of 2"])
    await page.get_by_label("Previous alternative").last.click()
    await expect(texts).to_have_text(["Where?", "In kelp", "Why?"])
    await page.wait_for_url("**branch=why")
    await page.reload()
    await expect(texts).to_have_text(["Where?", "In kelp", "Why?"])
    await expect(page.locator("#notices")).to_contain_text("This branch is cut off")
    assert (await session.info()).seq == seq

    await session.erase("why")
    await expect(texts).to_have_text(["Where?", "In kelp"])
    await page.get_by_label("Next alternative").first.click()
    await expect(texts).to_have_text(["Where?", "In holts"])
    await expect(page.locator("#notices")).to_be_empty()
    await session.switch_to("why")
    await expect(texts).to_have_text(["Where?", "In kelp"])


async def test_the_cost_is_in_dollars_or_unknown(app, url, page, expect):
    prices = pytest.importorskip("genai_prices")
    used = prices.Usage(input_tokens=1000, output_tokens=100)
    dollars = f"${prices.calc_price(used, 'gpt-4o', provider_id='openai').total_price:.4f}"
    session, cost = app.session("s"), page.locator("#cost b")
    await session.add_message(Message.user("Hi"))
    await page.goto(url)
    await expect(cost).to_have_text("unknown")
    await session.add_message(answer("Hello", (1000, 100)))
    await expect(cost).to_have_text(dollars)
    await session.record_usage(Usage(5, 5))
    await expect(cost).to_have_text("unknown")
    await expect(page.locator("#cost")).to_contain_text(f"1 of 2 calls. The rest cost {dollars}.")
    await page.keyboard.press("[")
    await expect(cost).to_have_text(dollars)


async def test_subscribers_show_their_lag_and_parked_events(app, url, page, expect, tmp_path):
    async def bill(event):
        if event.seq == 2:
            raise ValueError("<b>no</b> such customer")

    async with StateBus(tmp_path / "app.db", on_error=lambda error, event: None) as worker:
        worker.subscribe(bill, durable="invoices", retries=0)
        await add_notes(worker.session("s"), 4)
        await page.goto(url)
        await page.get_by_role("button", name="Subscribers").click()
        panel = page.locator("#subscribers")
        await expect(panel.locator("h2, .pill, dd, pre")).to_have_text(
            ["invoices", "1 parked", "3 events", "1", "now", "ValueError: <b>no</b> such customer"]
        )
        await panel.get_by_role("link", name="s, seq 2").click()
        await expect(page.locator(".prose")).to_have_text(["note 1", "note 2"])
        await app.subscriber("invoices").skip("s")
        await expect(panel.locator(".pill")).to_have_text("up to date")


async def test_a_json_result_is_indented_and_an_imported_one_is_only_done(app, url, page, expect):
    results = [
        '{"n":12345678901234567890,"a":[1.0,{}],"s":"x\\", {y}: "}',
        "Error: no such user",
        "[this is not JSON, though it begins like some]",
    ]
    calls = [ToolUseBlock("look", id=f"c{n}") for n in range(3)]
    await app.session("s").add_message(Message.assistant(calls))
    body = [{"role": "tool", "tool_call_id": f"c{n}", "content": r} for n, r in enumerate(results)]
    for message in openai_chat.from_request({"messages": body}):
        await app.session("s").add_message(message)
    await page.goto(url)
    await expect(page.locator(".tool .pill")).to_have_text(["done"] * 3)
    lines = ["{", '  "n": 12345678901234567890,', '  "a": [', "    1.0,", "    {}", "  ],"]
    lines += ['  "s": "x\\", {y}: "', "}"]
    shown = await page.locator(".tool dd:last-child").all_text_contents()
    assert shown == ["\n".join(lines), *results[1:]]
