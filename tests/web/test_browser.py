"""The example's page in Chromium, against uvicorn in processes of its own."""

import signal

import pytest
from starlette.responses import HTMLResponse

from statebus import Message
from tests.web.host import FIRST, SECOND
from tests.web.support import Worker, serving

pytestmark = pytest.mark.anyio


def worker(store):
    return Worker("tests.web.host:mounted", STATEBUS_STORE=str(store))


async def shows(page, *texts, status=None):
    await page.wait_for_function(
        """([texts, status]) => {
            const shown = [...document.querySelectorAll("#messages p")].map((p) => p.textContent);
            const now = document.querySelector("#status").textContent;
            return JSON.stringify(shown) === JSON.stringify(texts) && (!status || status === now);
        }""",
        arg=[list(texts), status],
        polling=20,
    )


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def test_two_tabs_a_reload_and_restarts_all_end_with_the_exact_text(page, open_bus, tmp_path):
    session = (await open_bus(tmp_path / "bus.db")).session("s")
    async with worker(tmp_path / "bus.db") as server:
        await page.goto(server.url)
        await say(page, "Hi")
        await shows(page, "Hi", FIRST, status="running")
        await page.reload()
        tabs = [page, await page.context.new_page()]
        await tabs[1].goto(server.url)
        for tab in tabs:
            await shows(tab, "Hi", FIRST, status="running")
        await session.set_variable("go", True)
        await page.reload()
        said = ["Hi", FIRST + SECOND]
        for tab in tabs:
            await shows(tab, *said, status="idle")

        # A restart cuts short the server's own turn, and what was seen of it stays.
        await session.delete_variable("go")
        await say(tabs[1], "Again")
        said += ["Again", FIRST]
        await shows(page, *said, status="running")
        await server.stop()
        await shows(page, *said, status="reconnecting")

        # A turn in another process goes on through one, even after kill -9.
        await server.start()
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("One, ")
            await shows(page, *said, "One, ", status="running")
            await server.stop(signal.SIGKILL)
            await reply.text("two, ")
            await server.start()
            await shows(page, *said, "One, two, ", status="running")
            await reply.text("three.")
        for tab in tabs:
            await shows(tab, *said, "One, two, three.", status="idle")


async def test_a_turn_on_one_worker_is_watched_approved_and_stopped_through_another(
    page, durable, open_bus
):
    session = (await open_bus(durable)).session("s")
    await session.set_permissions(mode="ask")
    async with worker(durable) as runner, worker(durable) as other:

        async def send(text):
            url = f"{runner.url}/chat/sessions/s/messages"
            assert (await page.request.post(url, data={"text": text})).status == 202

        await page.goto(other.url)
        await send("Hi")
        await shows(page, "Hi", FIRST, status="running")
        await page.get_by_role("button", name="Stop").click()
        await shows(page, "Hi", FIRST, status="idle")
        assert (await session.history())[-1].outcome == "cancelled"

        await session.set_variable("go", True)
        await send("A tool")
        await page.get_by_role("button", name="Approve").click()
        await shows(page, "Hi", FIRST, "A tool", FIRST + SECOND, "5", status="idle")


async def test_the_example_answers_queues_asks_and_keeps_markup_as_text(page):
    markup = (
        "save <script>window.hit=1</script> <img src=x onerror=window.hit=1> "
        "<a href=javascript:window.hit=1>x</a> [x](javascript:window.hit=1)"
    )
    reply = f"You said: {markup}. Reload the page now, and this reply goes on growing. "
    async with Worker("examples.fastapi_chat:app", STATEBUS_STORE="chat.db") as server:
        await page.goto(server.url)
        await say(page, markup)
        await shows(page, markup, reply, status="waiting")
        assert await page.locator("div :is(script, img, a)").count() == 0
        await say(page, "Never mind")
        other = await page.context.new_page()
        await other.goto(server.url)
        await page.get_by_text("Queued: Never mind").wait_for()
        await other.get_by_role("button", name="Withdraw").click()
        await page.get_by_text("Queued: Never mind").wait_for(state="detached")
        await server.stop()
        await server.start()
        await page.get_by_role("button", name="Approve").click()
        await shows(page, markup, reply, "Saved.", "Anything else?", status="idle")
        assert await page.evaluate("window.hit") is None
        assert (await page.request.get(f"{server.url}/chat/sessions/other")).status == 403


async def test_the_examples_buttons_outlast_other_changes_and_go_with_their_run(page):
    async with Worker("examples.fastapi_chat:app", STATEBUS_STORE="chat.db") as server:
        await page.goto(server.url)
        await say(page, "save")
        await page.get_by_text("You said").wait_for()  # Until then it too can be withdrawn.
        await say(page, "First")
        await page.get_by_role("button", name="Withdraw").wait_for()
        button = await page.get_by_role("button", name="Withdraw").element_handle()
        await page.get_by_role("button", name="Approve").wait_for()
        await say(page, "Second")
        await page.get_by_text("Queued: Second").wait_for()
        await button.click()
        await page.get_by_text("Queued: First").wait_for(state="detached")
        await page.get_by_role("button", name="Withdraw").click()
        await page.get_by_text("Queued: Second").wait_for(state="detached")
        await page.get_by_role("button", name="Stop").click()
        await page.get_by_role("button", name="Approve").wait_for(state="detached")


async def test_another_sites_page_cannot_post(page, open_bus, serve):
    bus = await open_bus()
    client = await serve(bus)
    async with serving(other_site) as url, bus.session("s").turn() as turn:
        await page.goto(url)
        async with page.expect_response("**/cancel") as answer:
            await page.evaluate(
                "(url) => fetch(url, {method: 'POST', mode: 'no-cors'}).then(() => {})",
                str(client.base_url.join("/sessions/s/cancel")),
            )
        assert (await answer.value).status == 403
        await turn.add_message(Message.user("Still here"))
    assert not turn.cancelled


async def other_site(scope, receive, send):
    if scope["type"] == "http":
        await HTMLResponse("<title>Another site</title>")(scope, receive, send)
