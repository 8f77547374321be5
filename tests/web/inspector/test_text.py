"""What a session holds is shown, and never run or fetched."""

import pytest

from statebus import (
    ImageBlock,
    Message,
    OpaqueBlock,
    Source,
    Task,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)

pytestmark = pytest.mark.anyio

MARKUP = "<script>ran=1</script><img src=x onerror=ran=1><a href=javascript:ran=1>a</a> [b](javascript:ran=1)"  # noqa: E501
DOT = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


async def test_markup_stays_text_everywhere(app, url, page, expect):
    session = app.session(MARKUP)
    call = ToolUseBlock(MARKUP, {MARKUP: MARKUP})
    blocks = [ThinkingBlock(MARKUP), TextBlock(MARKUP), OpaqueBlock(MARKUP), call]
    await session.add_message(Message.assistant(blocks, source=Source("model", model=MARKUP)))
    await session.add_message(Message.tool_result(call.id, MARKUP, True, error_type=MARKUP))
    await session.set_variable(MARKUP, MARKUP)
    await session.set_metadata({MARKUP: MARKUP})
    await session.add_task(Task(MARKUP, owner=MARKUP, description=MARKUP))
    with pytest.raises(RuntimeError):
        async with session.turn():
            raise RuntimeError(MARKUP)

    await page.goto(url)
    places = "#title, #sessions :is(b, small), .prose, .thinking p, .tool :is(b, .pill, dd)"
    places += ", .task span"
    places += ", .task small, .entry code, .entry pre, .notice, .message header span"
    await expect(page.locator(places)).to_contain_text([MARKUP] * 17)
    await page.get_by_role("button", name="Log", exact=True).click()
    await page.get_by_role("button", name="task_changed").click()
    await expect(page.locator("#event")).to_contain_text(MARKUP)
    assert await page.locator("body :is(script, [onerror], [href^=javascript])").count() == 0
    assert await page.evaluate("globalThis.ran") is None


async def test_only_inline_images_load_and_only_web_links_are_links(app, url, page, expect):
    # The policy would let this address through, so only the page's own care can keep it unasked.
    picture = f"{url.partition('?')[0]}static/picture.svg"
    text = f"![alt]({picture}) [docs]({picture}) **bold**\n```\n**code**\n```\n- item"
    images = [ImageBlock(picture), ImageBlock(data=DOT, media_type="image/gif")]
    await app.session("s").add_message(Message.user([text, *images]))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(url)
    await expect(page.locator(".message img")).to_have_js_property("naturalWidth", 1)
    await expect(page.locator(".message")).to_contain_text(f"Image, not loaded: {picture}")
    await expect(page.locator(".prose :is(a, strong, pre, li)")).to_have_text(
        ["docs", "bold", "**code**", "item"]
    )
    assert url in requests and picture not in requests


async def test_bold_may_hold_a_star_or_code_and_a_power_is_not_bold(app, url, page, expect):
    await app.session("s").add_message(Message.user("**3 * 4?** and **`f`**, but 2 ** 3 ** 4"))
    await page.goto(url)
    await expect(page.locator(".prose strong")).to_have_text(["3 * 4?", "f"])
    await expect(page.locator(".prose")).to_have_text("3 * 4? and f, but 2 ** 3 ** 4")


async def test_awkward_ids_open_and_a_huge_result_waits_for_a_click(app, url, page, expect):
    names = ["..", "a/events", "50% & more?#", "__proto__", "två 🦦"]
    for name in names:
        await app.session(name).add_message(Message.user(f"in {name}"))
    await page.goto(url)
    for name in names:
        await page.get_by_title(name, exact=True).click()
        await expect(page.locator(".prose")).to_have_text(f"in {name}")

    call = ToolUseBlock("dump")
    await app.session(name).add_message(Message.assistant([call]))
    await app.session(name).add_message(Message.tool_result(call.id, "line\n" * 20_000 + "END"))
    await page.locator(".tool summary").click()
    await expect(page.locator(".tool .pill")).to_have_text("done")
    await expect(page.locator(".tool")).not_to_contain_text("END")
    await page.get_by_role("button", name="Show all 100,003 characters").click()
    await expect(page.locator(".tool")).to_contain_text("END")
