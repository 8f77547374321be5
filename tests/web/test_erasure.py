"""Once erase() has returned, in whichever process, no route gives the text."""

import json

import anyio
import pytest

from statebus import Message, StateBus, ThinkingBlock, ToolUseBlock
from statebus.web import Show
from tests.web.support import events, run_node
from tests.web.test_client import reaches, read, watch

pytestmark = pytest.mark.anyio

SECRET = "hunter2"
RUN = {"threadId": "s", "runId": "r", "messages": []}


async def say_secret(session):
    """Return a cursor from before the secret, and one from after it."""
    await session.add_message(Message.user("Hello", id="first"))
    before = (await session.snapshot()).cursor
    await session.add_message(Message.user(SECRET, id="oops"))
    await session.add_message(Message.user("Bye", id="last"))
    return before, (await session.snapshot()).cursor


async def ignore(turn, message, request):
    pass


def marks(view):
    return [message.get("erased", False) for message in view["messages"]]


@pytest.mark.embedded
@pytest.mark.parametrize("is_watched", [True, False])
async def test_no_route_has_the_text_after_another_bus_erases(target, open_bus, serve, is_watched):
    session = (await open_bus(target)).session("s")
    client = await serve(await open_bus(target), show=Show.everything())
    async with events(client, f"/sessions/{'s' if is_watched else 'other'}/events") as tab:
        await anext(tab)
        before, after = await say_secret(session)
        if is_watched:  # The channel now keeps the frames.
            assert SECRET in str(await tab.through(seq=3))
        assert SECRET in (await client.get("/sessions/s?seq=2")).text
        await session.erase("oops")

        for cursor in (before, "0", after, ""):
            async with events(client, params={"after": cursor}) as stream:
                frames = await stream.through(type="snapshot")
            assert SECRET not in str(frames)
            assert (frames[-1]["seq"], marks(frames[-1]["state"])) == (4, [False, True, False])
        for query in ("", "?seq=2", "?seq=3&before=2"):
            response = await client.get(f"/sessions/s{query}")
            assert marks(response.json())[1] and SECRET not in response.text
            assert response.headers["cache-control"] == "no-store"
        assert SECRET not in (await client.post("/ag-ui", json=RUN)).text


async def test_a_channel_that_has_not_heard_of_the_erasure_keeps_its_frames_back(
    open_bus, serve, monkeypatch
):
    from statebus._engine.delivery.feeds import Follower

    bus, next_events, heard = await open_bus(), Follower.next_events, anyio.Event()

    async def late(follower):
        found = await next_events(follower)
        if found and found[0].type == "content_erased":
            await heard.wait()
        return found

    monkeypatch.setattr(Follower, "next_events", late)
    client = await serve(bus, heartbeat=0.05)
    async with events(client) as tab:
        await anext(tab)
        before, _ = await say_secret(bus.session("s"))
        await tab.through(seq=3)
        await bus.session("s").erase("oops")
        async with events(client, params={"after": before}) as stream:
            while (line := await stream.line()) != ":":
                assert SECRET not in line
            heard.set()
            assert marks((await anext(stream))["state"]) == [False, True, False]


async def test_an_open_stream_gets_a_snapshot_and_goes_on(open_bus, serve):
    session = (bus := await open_bus()).session("s")
    client = await serve(bus)
    await say_secret(session)
    async with events(client) as tab:
        await anext(tab)
        for message_id, seq in (("oops", 4), ("first", 6)):
            await session.erase(message_id)
            fresh = await anext(tab)
            assert (fresh["type"], fresh["seq"]) == ("snapshot", seq)
            assert fresh["state"] == (await client.get("/sessions/s")).json()
            cursor = tab.id
            await session.add_message(Message.user("More"))
            async with events(client, params={"after": cursor}) as resumed:
                for stream in (tab, resumed):
                    assert (await anext(stream))["type"] == "message_added"


async def test_a_page_that_is_open_or_away_loses_the_text(page, open_bus, serve):
    session = (bus := await open_bus()).session("s")
    client = await serve(bus)
    await say_secret(session)
    await watch(page, client)
    await session.erase("oops")
    await reaches(page, "view.messages[1].erased")
    await page.evaluate("leave()")
    await session.erase("last")
    await session.add_message(Message.user("More"))
    await page.evaluate("void session.subscribe(() => {})")
    await reaches(page, "view.seq === 6")
    view = await read(page)
    assert view == (await client.get("/sessions/s")).json()
    assert marks(view) == [False, True, True, False]


@pytest.mark.parametrize(
    "options", [{"inbox": True}, {"on_message": ignore}], ids=["inbox", "handler"]
)
@pytest.mark.parametrize("fate", ["stays", "removed", "reset"])
async def test_a_history_that_is_posted_again_brings_nothing_back(open_bus, serve, options, fate):
    session = (bus := await open_bus()).session("s")
    client = await serve(bus, **options)
    old = {"id": "oops", "role": "user", "content": SECRET}

    async def run(*messages):
        async with events(client, "/ag-ui", "POST", json=RUN | {"messages": messages}) as stream:
            return await stream.through(type="STATE_SNAPSHOT")

    await session.add_message(Message.user(SECRET, id="oops"))
    await run(old, {"id": "a", "role": "user", "content": "Before"})
    if fate != "stays":
        await (session.reset() if fate == "reset" else session.remove_message("oops"))
    await session.erase("oops")
    frames = [*await run(old), *await run(old, {"id": "b", "role": "user", "content": "After"})]
    log = str([event.to_dict() for event in await session.history()])
    assert SECRET not in log + str(frames)
    assert "After" in log and ("[erased]" in str(frames)) == (fate == "stays")


@pytest.mark.parametrize(
    "options", [{"inbox": True}, {"on_message": ignore}], ids=["inbox", "handler"]
)
async def test_a_repeat_of_an_erased_message_is_a_repeat(open_bus, serve, options):
    session = (bus := await open_bus()).session("s")
    client = await serve(bus, max_upload=100, **options)
    file = (await client.post("/attachments?session=s", content=SECRET)).json()
    for body in ({"id": "a", "text": SECRET}, {"id": "b", "attachments": [file["id"]]}):
        assert (await client.post("/sessions/s/messages", json=body)).status_code == 202
        await session.erase(body["id"])
        seq = (await session.snapshot()).seq
        assert (await client.post("/sessions/s/messages", json=body)).status_code == 200
        assert (await session.snapshot()).seq == seq


async def test_an_agui_run_goes_on_through_an_erasure(open_bus, serve):
    session = (bus := await open_bus()).session("s")
    client = await serve(bus, inbox=True)
    await say_secret(session)
    body = RUN | {"messages": [{"id": "new", "role": "user", "content": "Waiting"}]}
    async with events(client, "/ag-ui", "POST", json=body) as stream:
        assert SECRET in str(await stream.through(type="STATE_SNAPSHOT"))
        await session.erase("oops")
        await session.withdraw("new")
        frames = await stream.through(type="RUN_FINISHED")
    texts = [message["content"] for message in frames[1]["messages"]]
    assert texts == ["Hello", "[erased]", "Bye", "Waiting"] and SECRET not in str(frames)


async def test_the_agui_client_drops_its_own_copy(node, open_bus, serve):
    session = (bus := await open_bus()).session("s")
    url = (await serve(bus, show=Show(thinking=True))).base_url.join("/ag-ui")
    await session.add_message(Message.user(SECRET))
    call = ToolUseBlock("log_in", {"password": SECRET})
    await session.add_message(reply := Message.assistant([ThinkingBlock(SECRET), SECRET, call]))
    await session.finish_tool((await session.snapshot()).open_calls[0].call, SECRET)
    held = (await run_node(node, "agui.mjs", url, ""))["messages"]
    assert [SECRET in str(message) for message in held] == [True] * 4
    for message in (await session.snapshot()).messages:
        await session.erase(message.id)
    result = await run_node(node, "agui.mjs", url, "", "null", json.dumps(held))
    assert SECRET not in str(result) and reply.id in str(result)
    assert [m["content"] for m in result["messages"] if m["content"]] == ["[erased]"] * 3


async def test_an_erasure_is_no_sign_that_a_dead_turn_lives(open_bus, serve):
    resumed = anyio.Event()

    async def go_on(turn, request):
        resumed.set()

    bus = await open_bus()
    session = bus.session("s")
    async with StateBus() as gone, gone.session("s").turn() as turn:
        await turn.set_permissions(mode="ask")
        await turn.add_message(Message.user(SECRET, id="oops"))
        await turn.add_message(message := Message.assistant(ToolUseBlock("pay")))
        await session.restore(await turn.session.history())
    client = await serve(bus, on_resume=go_on)
    key = message.tool_calls[0].key
    assert (await client.post("/sessions/s/approve", json={"key": key})).status_code == 200
    await session.erase("oops")
    with anyio.fail_after(30):
        await resumed.wait()
