"""Status in the listing, and the live listing with its client."""

import anyio
import pytest

from statebus.web import Show
from tests.engine.support import hand_over
from tests.web.support import events

pytestmark = pytest.mark.anyio

LIVE = "/watch/sessions"


async def shows(stream, *ids):
    with anyio.fail_after(30):
        async for page in stream:
            if [info["id"] for info in page["sessions"]] == list(ids):
                return page
    raise AssertionError("the stream ended")


async def test_the_listing_shows_and_filters_by_status(open_bus, serve):
    bus = await open_bus()
    await hand_over(bus.session("waits"))
    await bus.session("idles").set_variable("n", 1)
    client = await serve(bus)
    for query, statuses in ({}, ["idle", "waiting"]), ({"status": "waiting"}, ["waiting"]):
        page = (await client.get("/sessions", params=query)).json()
        assert [info["status"] for info in page["sessions"]] == statuses


@pytest.mark.parametrize(
    "url", ["/sessions?status=x", f"{LIVE}?status=x", f"{LIVE}?limit=0", f"{LIVE}?after=5"]
)
async def test_a_bad_query_is_refused_by_name(open_bus, serve, url):
    response = await (await serve(await open_bus())).get(url)
    assert response.status_code == 400
    assert response.json()["error"].startswith(url.partition("?")[2].partition("=")[0])


async def test_the_live_page_is_the_listing_after_each_change(open_bus, serve):
    bus = await open_bus()
    for id in ("old", "mine", *(f"hidden{n}" for n in range(120))):
        await bus.session(id).set_metadata(team="a", title=id, secret="x")
    client = await serve(
        bus,
        lambda request, id, action: not (id or "").startswith("hidden"),
        list_where=lambda request: {"team": request.headers["team"]},
        show=Show(metadata=["title"]),
    )
    asking = {"params": {"limit": 1}, "headers": {"team": "a"}}

    async def check(*ids):
        page = await anext(stream)
        assert [info["id"] for info in page["sessions"]] == list(ids)
        assert page == (await client.get("/sessions", **asking)).json()

    async with events(client, LIVE, **asking) as stream:
        await check("mine")
        await bus.session("hidden0").set_variable("n", 1)
        await bus.session("theirs").set_metadata(team="b")
        await anyio.sleep(0.4)  # No frame may tell of those.
        await bus.session("mine").delete()
        await check("old")
        await bus.session("watch/sessions").set_metadata(team="a")
        await check("watch/sessions")


@pytest.mark.parametrize("change", [{"may_list": False}, {"team": "b"}])
async def test_a_stream_ends_when_its_user_may_list_no_longer(open_bus, serve, change):
    bus, user = await open_bus(), {"may_list": True, "team": "a"}
    client = await serve(
        bus,
        lambda request, id, action: action != "list" or user["may_list"],
        list_where=lambda request: {"team": user["team"]},
    )
    async with events(client, LIVE) as stream:
        await shows(stream)
        user.update(change)
        await bus.session("s").set_metadata(team="a")
        assert [page async for page in stream] == []
    if not user["may_list"]:
        assert (await client.get(LIVE)).status_code == 403


WATCH = """async () => {
    window.client = await import("/client.js");
    window.list = client.watchSessions({ status: "waiting", limit: 5 });
    window.connections = [list.getSnapshot().connection];
    window.leave = list.subscribe(() => connections.push(list.getSnapshot().connection));
}"""


async def test_the_client_keeps_a_list_live(page, open_bus, serve):
    async def lists(ids, connection="live"):
        view = "(({ sessions, connection }) => `${sessions.map((s) => s.id)} ${connection}`)"
        wanted = f"{view}(list.getSnapshot()) === '{ids} {connection}'"
        await page.wait_for_function(f"() => {wanted}", polling=20)

    bus, user = await open_bus(), {"allowed": True, "where": None}
    client = await serve(bus, lambda *_: user["allowed"], list_where=lambda _: user["where"])
    await bus.session("idles").set_variable("n", 1)
    await page.goto(str(client.base_url.join("/client.d.ts")))
    await page.evaluate(WATCH)
    await lists("")
    call = await hand_over(bus.session("a"))
    await lists("a")
    await page.evaluate("void (window.a = list.getSnapshot().sessions[0])")
    await hand_over(bus.session("b"))
    await lists("b,a")
    assert await page.evaluate("a === list.getSnapshot().sessions[1]")
    once = await page.evaluate("client.listSessions({ status: 'waiting' })")
    assert once["sessions"] == await page.evaluate("list.getSnapshot().sessions")
    user["where"] = {}  # This ends the stream, and the client comes back.
    await bus.session("a").finish_tool(call, "done")
    await lists("b")
    user["allowed"] = False
    await bus.session("b").set_variable("n", 1)
    await lists("b", "refused")
    seen = await page.evaluate("connections.filter((c, at) => c !== connections[at - 1])")
    assert seen == ["connecting", "live", "reconnecting", "live", "reconnecting", "refused"]


async def test_the_live_list_refuses_head_to_which_its_answer_would_never_end(open_bus, serve):
    response = await (await serve(await open_bus())).head("/watch/sessions")
    assert (response.status_code, response.headers["allow"]) == (405, "GET")
