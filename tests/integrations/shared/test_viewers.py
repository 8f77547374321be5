"""Each framework's runs, as the inspector in Chromium and the real ``useChat`` show them."""

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from statebus import StateBus
from statebus.web import create_app
from tests.ai_sdk.support import Site, texts
from tests.integrations.script import USAGE, Outcome
from tests.integrations.shared.agent import agent_process, driver_of
from tests.integrations.shared.support import is_digging, until
from tests.web.inspector.support import running
from tests.web.support import anyone, http, serving

pytestmark = pytest.mark.anyio


async def test_both_viewers_follow_an_agent_in_another_process(
    framework, file, script, serve, page, expect, tmp_path
):
    with (
        agent_process(framework, file, script) as agent,
        running(tmp_path, "serve", "--store", file, "--port", 0) as inspector,
    ):
        site = await serve("no worker")
        await page.goto(f"{await inspector.url()}#session=s")
        agent.start("s", "story")
        await until(site.session, lambda state: state.draft)
        await expect(page.locator(".draft .prose")).to_contain_text("word2 ")
        await expect(page.locator("#status")).to_have_text("running")
        tab = await site.tab(resume=True)
        await tab.run("until(() => tab.chat.status === 'streaming')")
        await tab.shows("word3 ")
        await page.get_by_role("button", name="Stop").click()
        assert await agent.outcome() == Outcome("stopped")
        await tab.settles("word3 ")

        agent.start("s", "dig")
        await until(site.session, is_digging)
        await expect(page.locator(".tool .pill")).to_have_text(["running"])
        tab = await site.tab(resume=True)
        await tab.shows("tool-dig")
        script.open_gate()
        await tab.settles("The tool said: Dug 3")
        assert (await tab.messages())[-1] == (await site.history())[-1]
        assert (await tab.calls())[0]["output"] == "Dug 3"
        await agent.outcome()

        assert await agent.run("s", "pay") == Outcome("waiting")
        await expect(page.locator("#status")).to_have_text("waiting")
        await page.get_by_role("button", name="Approve").click()
        await until(site.session, lambda state: state.status == "idle")
        assert await agent.run("s", None) == Outcome("answered", "The tool said: Paid 5")
        await expect(page.locator(".tool .pill")).to_have_text(["done", "done"])
        totals = page.locator("#tokens dd")
        await expect(totals.nth(-2)).to_have_text(str(4 * USAGE[0]))
        await expect(totals.last).to_have_text(str(4 * USAGE[1]))


async def test_use_chat_drives_a_framework_through_the_apps_handlers(framework, file, script, node):
    driver, failures = driver_of(framework)(file, script), []

    async def on_message(turn, message, request):
        await driver.arun(turn.session.id, message.text)

    async def on_resume(turn, request):
        await driver.arun(turn.session.id, None)

    async with StateBus(file, on_error=lambda error, event: failures.append(error)) as bus:
        app = create_app(bus, anyone, on_message=on_message, on_resume=on_resume)
        async with (
            serving(Starlette(routes=[Mount("/chat", app)])) as url,
            http(f"{url}/chat") as client,
        ):
            await node.run("use(url)", url=url)
            site = Site(node, bus, file, client, None, "s")
            tab = await site.tab()
            await tab.say("Hi")
            await tab.do("regenerate")
            await tab.say("pay")
            (call,) = await tab.calls()
            await tab.do(
                "addToolApprovalResponse", {"id": call["approval"]["id"], "approved": True}
            )
            await tab.settles("The tool said: Paid 5")
            assert texts(await site.history()) == await tab.texts()
            assert (await tab.texts())[:3] == ["Hi", "You said Hi after 0 items.", "pay"]
            assert await node.run("close()") == []
    assert not failures
    assert [len(seen) for seen in script.requests] == [1, 1, 3, 6]
