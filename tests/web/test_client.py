"""The served client, in Chromium, held equal to the server."""

import json
import re

import anyio
import pytest
from starlette.middleware.cors import CORSMiddleware

from statebus import Message, ToolUseBlock
from statebus.web import Show, create_app
from tests.conftest import ROOT
from tests.web.story import edit_at_random, tell_all
from tests.web.support import anyone, events, http, serving, until

pytestmark = pytest.mark.anyio

WATCH = """async (id) => {
    window.client = await import("/client.js");
    window.views = [];
    window.session = client.openSession(id, { onEvent: (event, view) => views.push(view) });
    window.before = session.getSnapshot();
    window.leave = session.subscribe(() => {});
}"""


async def watch(page, client, id="s"):
    await page.goto(str(client.base_url.join("/client.d.ts")))
    await page.evaluate(WATCH, id)
    await reaches(page, "view.connection !== 'connecting'")


async def reaches(page, condition):
    await page.wait_for_function(f"((view) => {condition})(session.getSnapshot())", polling=20)


async def read(page, expression="session.getSnapshot()"):
    """Through JSON text, which keeps a key such as __proto__."""
    text = f"JSON.stringify(await ({expression}), (k, v) => k === 'connection' ? undefined : v)"
    return json.loads(await page.evaluate(f"async () => {text}"))


def exactly(data):
    return json.dumps(data, sort_keys=True)  # Unlike ==, this tells 1 from true.


@pytest.mark.parametrize("show", [Show(), Show(thinking=True, variables=["1"]), Show.everything()])
async def test_the_view_equals_the_servers_after_every_event(page, open_bus, serve, show):
    bus = await open_bus()
    client = await serve(bus, show=show)
    await watch(page, client)
    log = await tell_all(bus.session("s"))
    await reaches(page, f"view.seq === {len(log)}")
    empty, *views = await read(page, "views")
    assert (await read(page, "before")).keys() == empty.keys()
    assert len(views) == len(log)
    for view in views:
        server = await client.get("/sessions/s", params={"seq": view["seq"]})
        assert exactly(view) == exactly(server.json())
        state = await bus.session("s").snapshot(view["seq"])
        assert (view["status"], view["run_id"]) == (state.status, state.run_id)
        assert [queued["id"] for queued in view["inbox"]] == [queued.id for queued in state.inbox]
        assert view["tool_progress"] == state.tool_progress
    assert any(view["tool_progress"] and view["children"] for view in views)


CUT_EVERYWHERE = """async (urls) => {
    const { openSession } = await import("/client.js");
    const options = { url: urls[0] }, seen = [];
    const session = openSession("s", options);
    for (let last = 1; session.getSnapshot().seq < last; ) {
        await new Promise((resolve) => {
            options.onEvent = (event) => {
                seen.push(event.seq);
                leave();
                resolve();
            };
            const leave = session.subscribe(() => {});
        });
        if (seen.length === 1) last = await writeStory();
        options.url = urls[seen.length % 2];
    }
    return { seen, view: session.getSnapshot() };
}"""


async def test_a_stream_cut_after_each_event_ends_equal_to_the_server(page, open_bus, tmp_path):
    buses = [await open_bus(tmp_path / "bus.db"), await open_bus(tmp_path / "bus.db")]
    apps = [create_app(bus, authorize=anyone, show=Show.everything()) for bus in buses]
    second = CORSMiddleware(apps[1], allow_origins=["*"])

    async def write_story():
        return len(await tell_all(buses[0].session("s")))

    async with serving(apps[0]) as one, serving(second) as two, http(one) as client:
        await page.goto(f"{one}/client.d.ts")
        await page.expose_function("writeStory", write_story)
        async with events(client):  # So one worker resumes from memory, and the other from the log.
            result = await read(page, f"({CUT_EVERYWHERE})({json.dumps([one, two])})")
        server = (await client.get("/sessions/s")).json()
    assert result["seen"] == list(range(server["seq"] + 1))
    assert exactly(result["view"]) == exactly(server)


async def test_earlier_pages_load_while_the_transcript_is_being_edited(page, open_bus, serve):
    bus = await open_bus()
    session = bus.session("s")
    await edit_at_random(session, 0, 900)

    async def edit_meanwhile(request, session_id, action):
        if "before" in request.query_params:
            await edit_at_random(session, int(request.query_params["seq"]), 15)
            await reaches(page, f"view.seq === {(await session.snapshot()).seq}")
        return True

    await watch(page, await serve(bus, edit_meanwhile))
    more, pages = True, 0
    while more:
        more, pages = await page.evaluate("session.loadEarlier(10)"), pages + 1
        view, state = await read(page), await session.snapshot()
        for shown, stored in zip(
            view["messages"], state.messages[view["first_index"] :], strict=True
        ):
            assert shown.pop("alternatives", [stored.id]) == state.alternatives(stored.id)
            assert shown == stored.to_dict()
        assert view["message_count"] == len(state.messages)
    assert pages > 3 and view["first_index"] == 0


async def test_a_rewind_past_the_loaded_page_loads_another(page, open_bus, serve):
    bus = await open_bus()
    for n in range(300):
        await bus.session("s").add_message(Message.user(str(n), id=str(n)))
    await watch(page, await serve(bus))
    await bus.session("s").rewind("149")
    await reaches(page, "view.first_index === 50 && view.messages.at(-1).id === '149'")


async def test_the_client_is_a_store_that_react_can_use(page, open_bus, serve):
    bus = await open_bus()
    await bus.session("s").add_message(Message.user("One"))
    await watch(page, await serve(bus))
    await bus.session("s").add_message(Message.user("Two"))
    await bus.session("s").add_task("Three")
    await reaches(page, "view.seq === 3")
    assert await page.evaluate("""() => {
        const { getSnapshot } = session, [a, b, c] = views;
        return getSnapshot() === getSnapshot() && a.messages.length === 1
            && a.messages[0] === b.messages[0] && b.messages === c.messages;
    }""")
    await page.evaluate("leave()")
    await until(lambda: not bus.stats().followed_sessions)


async def test_cancel_and_load_earlier_work_as_click_handlers(page, open_bus, serve):
    bus = await open_bus()
    for n in range(101):
        await bus.session("s").add_message(Message.user(str(n)))
    await watch(page, await serve(bus))
    await page.evaluate("session.loadEarlier(new MouseEvent('click'))")
    assert (await read(page))["first_index"] == 0
    async with bus.session("s").turn() as turn:
        await reaches(page, "view.turn_id")
        await page.evaluate("void session.cancel(new MouseEvent('click'))")
        await anyio.sleep(60)
    assert turn.cancelled


async def test_the_client_works_in_a_bundle_and_refuses_a_missing_id(page, open_bus, serve):
    client = await serve(await open_bus())
    await watch(page, client)
    source = (await client.get("/client.js")).text
    await page.add_script_tag(content=source.replace("import.meta", "({})").replace("export ", ""))
    assert await page.evaluate("listSessions({ url: '/' })") == {"sessions": [], "next": None}
    with pytest.raises(Exception, match="needs a session id"):
        await page.evaluate("openSession(undefined)")


async def test_the_client_starts_afresh_when_its_session_is_deleted(page, open_bus, serve):
    bus = await open_bus()
    await bus.session("s").add_message(Message.user("Old"))
    await watch(page, await serve(bus))
    await bus.session("s").delete()
    await bus.session("s").add_message(Message.user("New"))
    await reaches(page, "view.messages.map(client.textOf).join() === 'New'")


async def test_the_client_stops_at_a_refusal_and_says_why(page, open_bus, serve):
    await watch(page, await serve(await open_bus(), lambda *args: False))
    await reaches(page, "view.connection === 'refused'")
    problem = await page.evaluate("session.send('Hi').catch((e) => [e.status, e.message])")
    assert problem == [403, "not allowed"]


async def test_the_client_reconnects_when_the_stream_goes_silent(page, open_bus, serve):
    seen = []
    client = await serve(await open_bus(), lambda r, *args: not seen.append(r.headers.get("token")))
    await watch(page, client)
    await page.evaluate("""() => {
        let n = 0;
        const headers = async () => ({ token: ++n });
        client.openSession("s", { silence: 300, headers }).subscribe(() => {});
    }""")
    await until(lambda: "3" in seen)


async def test_a_send_whose_answer_is_lost_is_repeated_and_runs_once(page, open_bus, serve):
    bus, runs = await open_bus(), []

    async def count(turn, message, request):
        runs.append(message.id)

    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    await watch(page, await serve(bus, on_message=count))
    await page.route("**/messages", lose_the_answer, times=2)
    assert [await page.evaluate("session.send('Hi')")] == runs


async def test_the_client_reaches_a_session_of_any_name(page, open_bus, serve):
    bus = await open_bus()
    client = await serve(bus)
    ids = ["..", ".", "-", "a/events", "../x", "a\nb", "50% ?#&+\\🦦"]
    for id in ids:
        await bus.session(id).set_variable("k", 1)
        await watch(page, client, id)
        view = await read(page)
        assert (view["session_id"], view["seq"]) == (id, 1)
    listed = await read(page, "client.listSessions()")
    assert [info["id"] for info in listed["sessions"]] == ids[::-1]


async def test_the_declarations_fit_real_views_and_their_use(node, open_bus, serve, tmp_path):
    bus = await open_bus()
    client = await serve(bus, show=Show(thinking=True, variables=True, summaries=True))
    await bus.session("s").add_message(Message.assistant(ToolUseBlock("pay")))
    await bus.session("s").add_task("Look")
    async with bus.session("s").turn() as turn, turn.reply() as reply:
        await reply.thinking("Hm")
        state = (await client.get("/sessions/s")).text
    (tmp_path / "client.d.ts").write_text((await client.get("/client.d.ts")).text)
    script = (await client.get("/client.js")).text
    exported = re.findall(r"^export (?:async )?\w+ (\w+)", script, re.MULTILINE)
    (tmp_path / "use.ts").write_text(f"""
        import {{ {", ".join(exported)} }} from "./client.js";
        import type {{ ListView, SessionState, View }} from "./client.js";
        export const state: SessionState = {state};
        export const page: Omit<ListView, "connection"> = {(await client.get("/sessions")).text};
        declare function useSyncExternalStore<T>(s: (f: () => void) => () => void, g: () => T): T;
        const session = openSession("s", {{ headers: async () => ({{ token: "t" }}) }});
        const view: View = useSyncExternalStore(session.subscribe, session.getSnapshot);
        session.send(textOf(view.draft)).then(() => session.approve(view.open_calls[0].call.key));
        const list = watchSessions({{ status: "waiting", limit: 5 }});
        useSyncExternalStore(list.subscribe, list.getSnapshot).sessions[0].status === "idle";
        searchSessions("refund", {{ limit: 5 }}).then((hits) => hits[0].metadata.title);
        // @ts-expect-error: views are read-only.
        view.messages.push(view.messages[0]);
    """)
    tsc = ROOT / "tests/web/node_modules/typescript/bin/tsc"
    command = [node, tsc, "--strict", "--noEmit", "--target", "es2022", "use.ts"]
    done = await anyio.run_process(command, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stdout.decode()
