"""An app that hands its messages to the inbox, with the worker on another bus."""

import json

import pytest

from statebus import Message, Source, StateBus
from statebus.errors import InvalidValueError
from statebus.web import Show, create_app
from tests.engine.support import Gate, reached
from tests.guards.support import Censor
from tests.runs.support import Counted, Model, answered, run_endings, say, texts, working
from tests.web.support import anyone, events, http, run_node, serving
from tests.web.test_client import reaches, read, watch

pytestmark = pytest.mark.anyio

APPROVED = json.dumps({"status": "resolved", "payload": {"approved": True}})


@pytest.fixture
def store(tmp_path):
    return tmp_path / "bus.db"


@pytest.fixture
async def bus(open_bus, store):
    return await open_bus(store)


@pytest.fixture
async def client(bus, serve):
    return await serve(bus, inbox=True)


@pytest.fixture
def session(bus):
    return bus.session("s")


async def post(client, verb="messages", **body):
    return (await client.post(f"/sessions/s/{verb}", json=body)).status_code


def saying(text, **more):
    message = {"id": text, "role": "user", "content": text}
    return {"threadId": "s", "runId": "r", "messages": [message], **more}


def streamed(frames):
    return [frame["delta"] for frame in frames if frame["type"] == "TEXT_MESSAGE_CONTENT"]


async def handler(*arguments):
    pass


@pytest.mark.parametrize(
    "options",
    [{"on_message": handler}, {"on_resume": handler}, {"if_busy": "reject"}, {"inbox": "yes"}],
)
def test_options_that_an_inbox_cannot_honour_fail_at_the_start(options):
    with pytest.raises(InvalidValueError, match=f"^{next(iter(options))}"):
        create_app(StateBus(), anyone, **{"inbox": True} | options)


async def test_a_message_is_stored_at_once_and_answered_when_a_worker_starts(
    client, session, store
):
    assert await post(client, text="One", id="1") == 202
    assert await post(client, text="One", id="1") == 200
    assert await post(client, text="Other", id="1") == 409
    assert await post(client, text="Two", id="2") == 202
    assert await post(client, text="Three", id="3", mode="interrupt") == 202
    for expected in (True, False):
        response = await client.post("/sessions/s/withdraw", json={"id": "2"})
        assert response.json() == {"withdrawn": expected}
    assert await post(client, text="Two", id="2") == 200
    view = (await client.get("/sessions/s")).json()
    assert ([queued["id"] for queued in view["inbox"]], view["messages"]) == (["3", "1"], [])
    async with working(store, Model()):
        assert texts(await answered(session)) == ["Three", "re: Three", "One", "re: One"]
    assert await post(client, text="One", id="1") == 200


async def test_what_an_inbox_cannot_take_is_refused_and_not_stored():
    async with StateBus(plugins=[Censor()]) as bus:
        app = create_app(bus, anyone, inbox=True)
        async with serving(app) as url, http(url) as client:
            assert await post(client, text="banned") == 422
            for more in ({"mode": "fast"}, {"mode": []}, {"mode": ""}, {"model": "large"}):
                assert await post(client, text="Hi", **more) == 400
            assert await bus.session("s").info() is None
            for n in range(100):
                await say(bus.session("s"), str(n))
            assert await post(client, text="One more") == 409


async def test_without_an_inbox_its_fields_and_its_route_are_refused(bus, serve, session):
    assert await post(await serve(bus), text="Hi") == 404
    client = await serve(bus, on_message=handler)
    assert await post(client, "withdraw", id="1") == 404
    assert await post(client, text="Hi", mode="steer") == 400
    steering = saying("Hi", forwardedProps={"mode": "steer"})
    assert (await client.post("/ag-ui", json=steering)).status_code == 400
    assert await session.info() is None
    assert await post(client, text="Hi", mode="the handler's own") == 202


async def test_a_client_cannot_withdraw_a_message_that_is_hidden_from_it(client, session):
    await session.send(Message.user("Audit this chat", id="own", source=Source("system")))
    await session.send(Message.user("Hi", id="shown"))
    for id, withdrawn in (("own", False), ("shown", True), ("shown", False)):
        answer = await client.post("/sessions/s/withdraw", json={"id": id})
        assert answer.json() == {"withdrawn": withdrawn}
    assert [message.id for message in (await session.snapshot()).inbox] == ["own"]


async def test_an_id_may_still_end_in_withdraw(bus, client):
    await bus.session("s/withdraw").set_variable("a", 1)
    assert (await client.get("/sessions/s/withdraw")).json()["session_id"] == "s/withdraw"


@pytest.mark.parametrize("if_busy", ["wait", "interrupt"])
async def test_to_interrupt_or_withdraw_needs_its_own_right(bus, serve, session, if_busy):
    rights = {"read", "send"}
    client = await serve(
        bus, lambda request, id, action: action in rights, inbox=True, if_busy=if_busy
    )
    mode = {"mode": "interrupt"} if if_busy == "wait" else {}
    assert await post(client, text="Hi", id="1", mode="queue") == 202
    assert await post(client, text="Now", **mode) == 403
    assert (await client.post("/ag-ui", json=saying("Now", forwardedProps=mode))).status_code == 403
    assert await post(client, "withdraw", id="1") == 403
    assert (await session.snapshot()).seq == 1
    rights |= {"cancel", "withdraw"}
    assert await post(client, text="Now", **mode) == 202
    assert await post(client, "withdraw", id="1") == 200
    assert [getattr(e, "mode", None) for e in await session.history()] == [
        "queue",
        "interrupt",
        None,
    ]


async def test_the_browser_client_queues_steers_withdraws_edits_and_stops(
    page, client, session, store
):
    tool = Counted()
    await session.set_permissions(mode="ask")
    await watch(page, client)
    async with working(store, Model({"t": tool})):
        run_id = await page.evaluate("session.send('use t')")
        await reaches(page, "view.status === 'waiting' && !view.turn_id")
        await page.evaluate("session.send('Never', {id: 'never'})")
        await page.evaluate("session.send('Also', {mode: 'steer'})")
        await reaches(page, "view.inbox.map(client.textOf).join() === 'Never,Also'")
        assert (await read(page))["run_id"] == run_id
        assert await page.evaluate("session.withdraw('never')")
        key = "session.getSnapshot().open_calls[0].call.key"
        refused = f"session.deny({key}, {{input: {{}}}}).catch((error) => error.status)"
        assert await page.evaluate(refused) == 400
        await page.evaluate(f"session.approve({key}, {{input: {{n: 2}}}})")
        assert texts(await answered(session)) == ["use t", "t()", "ok", "Also", "re: Also"]

        await page.evaluate("session.send('use t', {id: 'again'})")
        await reaches(page, "view.run_id === 'again' && !view.turn_id")
        assert await page.evaluate("session.cancel()")
        await reaches(page, "view.status === 'idle' && !view.run_id && !view.inbox.length")
    assert tool.inputs == [{"n": 2}]
    assert await run_endings(session) == [(run_id, "completed"), ("again", "cancelled")]


async def test_the_ag_ui_client_completes_a_run_with_an_edited_approval(
    node, client, session, store
):
    tool = Counted()
    await session.set_permissions(mode="ask")
    edit = {"status": "resolved", "payload": {"approved": True, "editedArgs": {"n": 2}}}
    async with working(store, Model({"t": tool})):
        done = await run_node(
            node, "agui.mjs", client.base_url.join("/ag-ui"), "use t", json.dumps(edit)
        )
    user, asking, result, reply = done["messages"]
    assert [m["content"] for m in (user, result, reply)] == ["use t", "ok", "re: use t"]
    assert asking["toolCalls"][0]["function"]["arguments"] == '{"n":2}'
    assert tool.inputs == [{"n": 2}]
    assert [event["type"] for event in done["events"]].count("MESSAGES_SNAPSHOT") == 2


async def test_the_ag_ui_client_answers_the_run_ahead_and_then_gets_its_own(
    node, client, session, store
):
    await session.set_permissions(mode="ask")
    await say(session, "use t")
    async with working(store, Model({"t": Counted()})):
        done = await run_node(node, "agui.mjs", client.base_url.join("/ag-ui"), "Hi", APPROVED)
    said = [message.get("content") or None for message in done["messages"]]
    assert said == ["use t", None, "ok", "re: use t", "Hi", "re: Hi"]


async def test_an_ag_ui_run_lasts_across_a_handover(client, session, store):
    tool = Counted(Gate())
    async with events(client, "/ag-ui", "POST", json=saying("use t")) as stream:
        async with working(store, Model({"t": tool}, retry_safe=["t"])):
            await tool.gate.reached.wait()
        async with working(store, Model({"t": Counted()})):
            frames = [frame async for frame in stream]
    assert streamed(frames) == ["re: use t"]
    assert frames[-1] == {"type": "RUN_FINISHED", "threadId": "s", "runId": "r"}


@pytest.mark.parametrize("mode", ["interrupt", "queue"])
async def test_an_ag_ui_run_is_not_asked_about_the_calls_of_a_stopped_run(
    client, session, store, mode
):
    await session.set_permissions(mode="ask")
    async with working(store, Model({"t": Counted()})):
        await say(session, "use t")
        await reached(session, lambda state: state.status == "waiting" and not state.turn_id)
        if mode == "queue":
            await session.cancel()
        body = saying("Hi", forwardedProps={"mode": mode})
        async with events(client, "/ag-ui", "POST", json=body) as stream:
            frames = [frame async for frame in stream]
    assert streamed(frames) == ["re: Hi"] and "outcome" not in frames[-1]


async def test_a_call_of_a_stopped_run_cannot_be_approved(bus, client, session, store):
    await session.set_permissions(mode="ask")
    async with working(store, Model({"t": Counted()})):
        await say(session, "use t")
        await reached(session, lambda state: state.status == "waiting" and not state.turn_id)
    assert await post(client, "cancel") == 200
    await session.update(lambda state: [state.set_variable("n", n) for n in range(250)])
    before = await session.snapshot()
    key = before.open_calls[0].call.key
    response = await client.post("/sessions/s/approve", json={"key": key})
    assert response.status_code == 409 and "its run has ended" in response.json()["error"]
    assert (await session.snapshot()).seq == before.seq
    assert await post(client, "deny", key=key) == 200

    # A call from a turn of the program's own is for that program to go on with.
    async def own_turn():
        async with session.turn() as turn:
            await turn.add_message(Message.user("use t"))
            await Model({"t": Counted()})(turn)

    bus.spawn(own_turn)
    await reached(session, lambda state: state.status == "waiting")
    await session.cancel()
    await reached(session, lambda state: not state.turn_id)
    [record] = (await session.snapshot()).open_calls
    assert (record.status, await post(client, "approve", key=record.call.key)) == ("asking", 200)


async def test_an_ag_ui_run_whose_message_is_withdrawn_is_cancelled(client, session):
    async with events(client, "/ag-ui", "POST", json=saying("Hi")) as stream:
        assert await session.withdraw("Hi")
        *_, shown, last = [frame async for frame in stream]
    assert (shown["messages"], last["outcome"]) == ([], {"type": "cancelled"})


@pytest.mark.parametrize("errors", [False, True])
async def test_an_ag_ui_run_fails_only_when_its_last_try_has(bus, serve, store, errors):
    failures = []

    async def agent(turn):
        await turn.add_message(Message.assistant(f"Try {len(failures)}", interrupted=True))
        raise RuntimeError("the key sk-123 is wrong")

    client = await serve(bus, inbox=True, show=Show(errors=errors))
    async with (
        working(store, agent, lambda error, event: failures.append(error), retries=1),
        events(client, "/ag-ui", "POST", json=saying("Hi")) as stream,
    ):
        frames = [frame async for frame in stream]
    assert len(streamed(frames)) == 2
    assert (frames[-1]["type"], "sk-123" in str(frames)) == ("RUN_ERROR", errors)
