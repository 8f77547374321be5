"""Finding one session among many."""

import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.plugins import Catalog
from statebus.plugins._catalog import _finder
from statebus.web._inspector import serve
from tests.web.inspector.support import running
from tests.web.inspector.test_past import add_notes
from tests.web.support import until

pytestmark = pytest.mark.anyio


async def add_users(bus, count):
    for n in range(count):
        await bus.session(f"user-{n}").add_message(Message.user(f"Hello from guest{n}"))


async def add_call(session, tool, result=None):
    await session.add_message(calling := Message.assistant([ToolUseBlock(tool)]))
    if result is not None:
        await session.add_message(Message.tool_result(calling.tool_calls[0], result))
    return calling.tool_calls[0]


async def test_every_session_is_found_by_id_title_text_and_tool(app, url, page, expect):
    old = app.session("old")
    await old.set_metadata(title="<b>Lost</b> luggage")
    await add_notes(old, 5)
    await add_call(old, "trace_bag", "It went to <i>Tromsø</i>")
    await old.add_message(Message.user("What is trace_bag?"))
    await old.update(lambda state: [state.add_message(Message.user("more")) for _ in range(300)])
    await add_users(app, 300)
    await page.goto(url)
    box, ids = page.get_by_label("Find a session"), page.locator("#sessions small")
    await expect(ids).to_have_count(100)
    await expect(page.locator("#sessions b").last).to_have_text("Hello from guest200")
    await page.get_by_role("button", name="Show more").click()
    await expect(ids).to_have_count(200)

    await box.fill("user-2")
    await box.press("Enter")
    await expect(page.locator("#title")).to_have_text("user-2")
    await expect(ids.first).to_have_text("user-2")
    await box.fill(" user-1 ")
    await box.press("Enter")
    await expect(page.locator("#title")).to_have_text("user-1")
    await box.fill("GUEST7 hello")
    await expect(ids).to_have_text(["user-7"])
    await box.fill("lugg")
    await expect(page.locator("#sessions b")).to_have_text(["<b>Lost</b> luggage"])
    await box.fill("tool:trace_bag")
    await expect(page.locator(".hits a")).to_have_text(["assistant trace_bag {}"])
    await box.fill("tromsø tool:other")
    await expect(page.locator("#coverage")).to_contain_text("Nothing matches")
    await box.fill("tromsø tool:trace_bag")
    await expect(page.locator(".hits a")).to_have_text(["tool It went to <i>Tromsø</i>"])
    await page.locator(".hits mark").click()
    await expect(page.locator("#title")).to_have_text("<b>Lost</b> luggage")
    await expect(page.locator(".sought dd").last).to_have_text("It went to <i>Tromsø</i>")
    await expect(page.locator(".sought dd").last).to_be_in_viewport()

    await old.erase((await old.snapshot()).messages[6].id)
    await app.session("new").add_message(Message.user("Is it in Tromsø?"))
    await expect(page.locator(".hits a")).to_have_count(0)
    await app.session("prompt").add_message(Message.system("Know all about Tromsø"))
    await box.fill("tromsø")
    await expect(ids).to_have_text(["new", "prompt"])
    await box.fill("")
    await expect(ids).to_have_count(200)


async def test_a_long_search_says_how_far_it_has_got(page, expect, monkeypatch):
    monkeypatch.setattr(_finder, "_PATIENCE", 0)
    monkeypatch.setattr(_finder, "_LOGS_A_STEP", 2)
    held = []
    async with StateBus() as bus, serve(bus, 0) as url:
        await add_users(bus, 5)
        await page.goto(url)

        async def hold_the_second(route):
            held.append(route)
            if len(held) != 2:
                await route.continue_()

        await page.route("**/inspect/search*", hold_the_second)
        await page.get_by_label("Find a session").fill("hello")
        await expect(page.locator("#coverage")).to_contain_text("3 older sessions still to read")
        await expect(page.locator("#sessions small")).to_have_text(["user-4", "user-3"])
        await until(lambda: len(held) == 2)
        await held[1].continue_()
        await expect(page.locator("#coverage")).to_have_text("5 sessions.")
        await page.goto("about:blank")


async def test_any_store_is_searched_and_followed_with_no_set_up(bus):
    async def found():
        assert await finder.read_on() == (0, None)
        return [hit.session_id for hit in await finder.search("hello", None, limit=9)]

    async with _finder.finder_of(bus) as finder:
        await add_users(bus, 2)
        assert await found() == ["user-1", "user-0"]
        await bus.session("user-1").delete()
        await bus.session("new").add_message(Message.user("Hello"))
        assert await found() == ["new", "user-0"]
    assert await bus.subscribers() == []


async def test_only_the_logs_that_a_catalog_lacks_are_read(tmp_path):
    async with StateBus(tmp_path / "app.db", plugins=[Catalog()]) as bus:
        await add_users(bus, 3)
        await bus.drain()
    async with StateBus(tmp_path / "app.db") as bus, _finder.finder_of(bus) as finder:
        await bus.session("user-0").add_message(Message.user("Hello again"))
        assert await finder.read_on() == (0, None)
        hits = await finder.search("hello", None, limit=9)
        assert [hit.session_id for hit in hits] == ["user-0", "user-2", "user-1", "user-0"]
        read = await finder._temporary.read("SELECT session_id FROM {t}sessions")
        assert read == [("user-0",)]


async def test_the_list_is_pushed_filtered_and_still_under_the_pointer(app, url, page, expect):
    await app.session("quiet").add_message(Message.user("hunter2", id="oops"))
    with pytest.raises(RuntimeError):
        async with app.session("broken").turn() as turn:
            await turn.add_message(Message.user("hunter2"))
            raise RuntimeError("no")
    async with app.session("asks").turn() as turn:
        await turn.submit_tool(await add_call(turn, "pay"))
    lists = []
    page.on("request", lambda request: "sessions?" in request.url and lists.append(request))
    await page.goto(url)
    ids, pills = page.locator("#sessions small"), page.locator("#sessions .pill")
    await expect(pills).to_have_text(["waiting", "failed", "idle"])
    await expect(page.locator("#sessions b").last).to_have_text("hunter2")

    await ids.last.hover()
    place = await ids.last.bounding_box()
    async with app.session("busy").turn():
        await app.session("quiet").erase("oops")
        await expect(page.locator("#sessions b").last).to_have_text("quiet")
        await expect(ids).to_have_text(["asks", "broken", "quiet"])
        assert await ids.last.bounding_box() == place
        await page.locator("#title").hover()
        await expect(ids).to_have_text(["quiet", "busy", "asks", "broken"])
        assert len(lists) == 1

        for name, id in ("Running", "busy"), ("Waiting", "asks"), ("Failed", "broken"):
            await page.get_by_role("button", name=name).click()
            await expect(ids).to_have_text([id])
        await page.get_by_role("button", name="Running").click()
        await expect(ids).to_have_text(["busy"])
    await expect(page.locator("#no-sessions")).to_have_text("None has this status.")
    await page.get_by_label("Find a session").fill("hunter2")
    await expect(page.locator("#coverage")).to_contain_text("Nothing matches")
    await page.get_by_role("button", name="Failed").click()
    await expect(ids).to_have_text(["broken"])


@pytest.mark.parametrize("has_catalog", [False, True], ids=["plain", "catalog"])
async def test_it_works_on_postgresql(postgres_server, has_catalog, page, expect, tmp_path):
    store = postgres_server.url()
    async with StateBus(store, plugins=[Catalog()] * has_catalog) as app:
        await add_users(app, 3)
        await app.drain()
        with running(tmp_path, "serve", "--store", store, "--port", 0) as command:
            await page.goto(await command.url())
            await expect(page.locator("#sessions b").first).to_have_text("Hello from guest2")
            await app.session("user-0").add_message(Message.assistant("Otters float"))
            await expect(page.locator("#sessions small").first).to_have_text("user-0")
            await page.get_by_label("Find a session").fill("otters")
            await page.keyboard.press("Enter")
            await expect(page.locator(".sought .prose")).to_have_text("Otters float")
            await page.keyboard.press("Escape")
            await page.get_by_role("button", name="Subscribers").click()
            text = "catalog" if has_catalog else "no durable subscribers"
            await expect(page.locator("#subscribers")).to_contain_text(text)
            await page.goto("about:blank")
        assert "Traceback" not in command.output
        assert [info.name for info in await app.subscribers()] == ["catalog"] * has_catalog
