"""Approvals with edited arguments, and fields that a route must not ignore."""

import pytest

from statebus import Message, Rule, ToolUseBlock

pytestmark = pytest.mark.anyio


@pytest.fixture
async def bus(open_bus):
    bus = await open_bus()
    await bus.session("s").set_permissions([Rule("deny", "mail", {"to": "boss"})], mode="ask")
    call = ToolUseBlock("mail", {"to": "wrong"}, key="m:0")
    await bus.session("s").add_message(Message.assistant(call, id="m"))
    return bus


async def by_rest(client, approved, **fields):
    path = "/sessions/s/approve" if approved else "/sessions/s/deny"
    return await client.post(path, json={"key": "m:0", **fields})


async def by_ag_ui(client, approved, **fields):
    resume = [{"interruptId": "m:0", "payload": {"approved": approved, **fields}}]
    return await client.post("/ag-ui", json={"threadId": "s", "runId": "r", "resume": resume})


ROUTES = pytest.mark.parametrize(("answer", "name"), [(by_rest, "input"), (by_ag_ui, "editedArgs")])


@ROUTES
@pytest.mark.parametrize("edited", [{"to": "right"}, {}])
async def test_the_edited_arguments_are_what_runs(bus, serve, answer, name, edited):
    ran = []

    async def go_on(turn, request):
        await turn.run_tool("m:0", lambda **input: ran.append(input))

    client = await serve(bus, on_resume=go_on)
    assert (await answer(client, True, **{name: edited})).status_code == 200
    await bus.session("s").answered()
    assert ran == [edited]


async def test_arguments_that_a_view_tags_come_back_as_they_were(bus, serve):
    client, odd = await serve(bus), {"id": 2**80, "filter": {"$date": "soon"}}
    await bus.session("t").add_message(Message.assistant(ToolUseBlock("find", odd)))
    call = (await client.get("/sessions/t")).json()["open_calls"][0]["call"]
    for more, status in [({"when": {"$date": "2026-01-31"}}, 400), ({"n": 1}, 200)]:
        body = {"key": call["key"], "input": call["input"] | more}
        assert (await client.post("/sessions/t/approve", json=body)).status_code == status
    assert (await bus.session("t").snapshot()).pending_calls[0].input == odd | {"n": 1}


@ROUTES
async def test_an_edit_that_cannot_be_honoured_changes_nothing(bus, serve, answer, name):
    client, right = await serve(bus), {"to": "right"}
    no_editing = await serve(bus, lambda request, id, action: action != "edit_input")
    other = "input" if name == "editedArgs" else "editedArgs"
    for response, status, text in [
        (await answer(client, True, **{name: {"to": "boss"}}), 422, "denies"),
        (await answer(client, True, **{name: "right"}), 400, "expected an object"),
        (await answer(client, False, **{name: right}), 400, "only an approval"),
        (await answer(client, True, **{other: right}), 400, name),
        (await answer(client, True, arguments=right), 400, name),
        (await answer(no_editing, True, **{name: right}), 403, "not allowed"),
    ]:
        assert response.status_code == status and text in response.text
    assert (await bus.session("s").snapshot()).seq == 2


@ROUTES
async def test_an_edit_of_a_call_that_was_approved_as_it_was_is_refused(bus, serve, answer, name):
    client = await serve(bus)
    await bus.session("s").approve("m:0")
    assert (await answer(client, True, **{name: {"to": "right"}})).status_code == 409


async def test_an_ag_ui_edit_can_be_sent_again(bus, serve):
    client = await serve(bus)
    for _ in range(2):
        assert (await by_ag_ui(client, True, editedArgs={"to": "right"})).status_code == 200


@pytest.mark.parametrize(
    ("verb", "body"),
    [
        ("approve", {"key": "m:0", "approved": False}),
        ("deny", {"key": "m:0", "approved": True}),
        ("cancel", {"run_id": "an earlier one"}),
        ("cancel", {"key": "m:0"}),
    ],
)
async def test_a_field_that_asks_for_something_else_is_refused(bus, serve, verb, body):
    client = await serve(bus)
    async with bus.session("s").turn() as turn:
        assert (await client.post(f"/sessions/s/{verb}", json=body)).status_code == 400
        assert (await turn.snapshot()).seq == 3
