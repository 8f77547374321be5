"""The official client runs in node. `run_node` fails on any warning that it prints."""

import json

import anyio
import pytest

from statebus import ImageBlock, Message, StateBus, TextBlock, ToolResultBlock, ToolUseBlock
from statebus.web import Show, create_app
from tests.web.host import FIRST, SECOND, answer
from tests.web.story import tell
from tests.web.support import anyone, events, http, run_node, serving

pytestmark = pytest.mark.anyio

RUN = {"threadId": "s", "runId": "r", "messages": []}


async def run(node, client, text="", decision=None):
    return await run_node(
        node, "agui.mjs", client.base_url.join("/ag-ui"), text, json.dumps(decision)
    )


def said(result):
    return [(message["role"], message.get("content")) for message in result["messages"]]


async def test_the_client_completes_runs_with_text_a_tool_call_and_state(node, open_bus, serve):
    bus = await open_bus()
    await bus.session("s").add_message(Message.system("SECRET"))
    await bus.session("s").set_variable("secret", "SECRET")
    await bus.session("s").set_variable("go", True)
    client = await serve(bus, on_message=answer, show=Show(variables=["go", "a/sum~"]))
    first, second = await run(node, client, "A tool"), await run(node, client, "A tool")
    exchange = [("user", "A tool"), ("assistant", FIRST + SECOND), ("tool", "5")]
    assert (said(first), said(second)) == (exchange, exchange * 2)
    assert first["state"] == second["state"] == {"go": True, "a/sum~": {"n": 5}}
    assert second["messages"][:3] == first["messages"]
    (call,) = first["messages"][1]["toolCalls"]
    assert call["function"] == {"name": "add", "arguments": '{"a":2,"b":3}'}
    assert call["id"] == first["messages"][2]["toolCallId"] != second["messages"][5]["toolCallId"]
    assert first["events"][-1]["type"] == "RUN_FINISHED"
    assert "SECRET" not in str(second) and "Hm." not in str(second)


@pytest.mark.parametrize(
    ("decision", "result"),
    [
        ({"status": "resolved", "payload": {"approved": True}}, "5"),
        ({"status": "resolved", "payload": {"approved": False, "reason": "Not now"}}, "Not now"),
        ({"status": "cancelled"}, "denied"),
    ],
)
async def test_an_approval_is_an_interrupt(node, open_bus, serve, decision, result):
    bus = await open_bus()
    await bus.session("s").set_variable("go", True)
    await bus.session("s").set_permissions(mode="ask")
    client = await serve(bus, on_message=answer, show=Show(thinking=True))
    done = await run(node, client, "A tool", decision)
    *before, (role, content) = said(done)
    assert before == [("user", "A tool"), ("reasoning", "Hm."), ("assistant", FIRST + SECOND)]
    assert role == "tool" and result in content
    assert [event["type"] for event in done["events"]].count("RUN_FINISHED") == 2


async def test_a_client_that_joins_mid_reply_ends_like_one_that_comes_later(node, open_bus, serve):
    bus, attached = await open_bus(), anyio.Event()
    session = bus.session("s")
    await tell(session)

    async def speak():
        async with session.turn() as turn:
            async with turn.reply() as reply:
                await reply.thinking("Hm")
                await reply.text("Hel", part="a")
                await attached.wait()
                await reply.text("lo", part="a")
                await reply.block(TextBlock("!"))
                await session.add_message(
                    Message.user(["See", ImageBlock(data=b"x", media_type="image/png")])
                )
                await reply.text(" there", part="a")
                await reply.tool_call("look")
            await turn.run_tool(reply.tool_calls[0], lambda: "Seen")
            await turn.delete_variable("1")
            await turn.replace_message("system", "Be brief")
            await turn.add_message(Message.assistant([TextBlock("Bye"), ToolUseBlock("wave")]))

    async def wake_once_attached(scope, receive, send):
        async def sending(message):
            await send(message)
            if message["type"] == "http.response.body":
                attached.set()

        await app(scope, receive, sending)

    app = create_app(bus, authorize=anyone, show=Show.everything())
    bus.spawn(speak)
    async with serving(wake_once_attached) as url, http(url) as client:
        joined, later = await run(node, client), await run(node, client)
    assert any(event.get("delta") == "lo" for event in joined["events"])
    assert ("assistant", "Hello there!") in said(joined)
    assert joined["messages"] == later["messages"]
    assert joined["state"] == later["state"]


async def test_a_cancel_ends_the_run_and_leaving_does_not_cancel(open_bus, serve):
    bus = await open_bus()
    client = await serve(bus, on_message=answer)
    hello = [{"id": "m", "role": "user", "content": "Hi"}]
    for _ in range(2):
        async with events(client, "/ag-ui", "POST", json=RUN | {"messages": hello}) as stream:
            assert (await anext(stream))["type"] == "RUN_STARTED"
    async with events(client, "/ag-ui", "POST", json=RUN) as stream:
        assert await bus.session("s").cancel("m")
        assert [frame async for frame in stream][-1]["outcome"] == {"type": "cancelled"}


@pytest.mark.parametrize("errors", [False, True])
async def test_a_failed_turn_is_a_run_error_whose_text_is_private(node, errors):
    async with StateBus(on_error=lambda error, event: None) as bus:
        await bus.session("s").set_variable("go", True)
        app = create_app(bus, authorize=anyone, on_message=answer, show=Show(errors=errors))
        async with serving(app) as url, http(url) as client:
            last = (await run(node, client, "Now fail"))["events"][-1]
    assert (last["type"], "sk-123" in last["message"]) == ("RUN_ERROR", errors)


async def test_a_run_writes_only_the_users_new_messages_and_needs_each_right(open_bus, serve):
    bus, rights = await open_bus(), {"read"}
    session = bus.session("s")
    await session.add_message(Message.assistant(ToolUseBlock("pay", key="m:0"), id="m"))

    async def ignore(turn, message, request):
        pass

    client = await serve(bus, lambda request, id, action: action in rights, on_message=ignore)
    history = [
        {"id": str(n), "role": role, "content": role}
        for n, role in enumerate(["system", "user", "assistant", "user", "user"])
    ]
    sending = RUN | {"messages": history, "state": {"admin": True}}
    approving = RUN | {"resume": [{"interruptId": "m:0", "payload": {"approved": True}}]}
    for body in (sending, approving):
        assert (await client.post("/ag-ui", json=body)).status_code == 403
    assert (await session.snapshot()).seq == 1
    rights.add("send")
    assert (await client.post("/ag-ui", json=sending)).status_code == 200
    state = await session.snapshot()
    assert [m.id for m in state.messages if m.text] == ["3", "4"] and not state.variables


@pytest.mark.parametrize("named", [False, True])
async def test_each_of_a_calls_results_has_its_key_in_a_snapshot(open_bus, serve, named):
    bus = await open_bus()
    session = bus.session("s")
    keys = []
    for statuses in (["running", "running", "completed"], ["running", "completed"]):
        await session.add_message(Message.assistant(ToolUseBlock("f", id="x")))
        (call,) = (await session.snapshot()).pending_calls
        for status in statuses:
            key, extra = call.key if named else None, {"status": status}
            result = ToolResultBlock("x", f"Step {len(keys)}", call_key=key, extra=extra)
            await session.add_message(Message.user(result))
            keys.append(call.key)
    client = await serve(bus)
    lines = (await client.post("/ag-ui", json=RUN)).text.splitlines()
    sent = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    *_, shown = (event["messages"] for event in sent if event["type"] == "MESSAGES_SNAPSHOT")
    assert [m["toolCallId"] for m in shown if m["role"] == "tool"] == keys


async def test_a_message_that_was_refused_does_not_hold_up_the_next(open_bus, serve):
    bus = await open_bus()
    client = await serve(bus, inbox=True, max_body=1000)
    for number, refused in enumerate(("x" * 2000, " ", [{"type": "audio"}])):
        history = [{"id": f"bad{number}", "role": "user", "content": refused}]
        run = {"threadId": "s", "runId": "r", "messages": history}
        assert (await client.post("/ag-ui", json=run)).status_code in (400, 413)
        history.append({"id": f"good{number}", "role": "user", "content": "Hi"})
        async with events(client, "/ag-ui", "POST", json=run):
            pass
    inbox = (await bus.session("s").snapshot()).inbox
    assert [message.id for message in inbox] == ["good0", "good1", "good2"]
