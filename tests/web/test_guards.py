"""What a web client sees of the guards."""

import pytest

from statebus import StateBus
from statebus.web import create_app
from tests.guards.support import Censor, logged, texts
from tests.web.support import anyone, events, http, serving
from tests.web.test_agui import RUN, run, said
from tests.web.test_client import read, watch

pytestmark = pytest.mark.anyio


async def echo(turn, message, request):
    await turn.set_variable("heard", message.text)


@pytest.fixture
async def bus(setup):
    async with StateBus(plugins=[Censor()]) as bus:
        yield bus


def history(*texts):
    return RUN | {"messages": [{"id": f"m{len(t)}", "role": "user", "content": t} for t in texts]}


@pytest.mark.parametrize(
    ("path", "body"), [("/sessions/s/messages", {"text": "banned"}), ("/ag-ui", history("banned"))]
)
async def test_a_refusal_is_a_422_that_makes_no_session_and_stops_no_turn(bus, path, body):
    app = create_app(bus, anyone, on_message=echo, if_busy="interrupt")
    async with serving(app) as url, http(url) as client:
        response = await client.post(path, json=body)
        assert (response.status_code, response.json()) == (422, {"error": "not here"})
        assert await bus.sessions() == []
        async with bus.session("s").turn() as turn:
            assert (await client.post(path, json=body)).status_code == 422
        assert not turn.cancelled


async def test_the_handler_gets_the_guarded_message_and_a_repeat_is_harmless(bus):
    async with serving(create_app(bus, anyone, on_message=echo)) as url, http(url) as client:
        for text, status in ("secret", 202), ("secret", 200), ("other", 409):
            response = await client.post("/sessions/s/messages", json={"text": text, "id": "m"})
            assert response.status_code == status
    async with bus.session("s").turn() as turn:
        assert (await turn.snapshot()).variables == {"heard": "#"}
    assert "secret" not in await logged(bus.session("s"))


async def test_a_refused_message_that_an_ag_ui_client_kept_does_not_block_the_next(bus):
    async with serving(create_app(bus, anyone, on_message=echo)) as url, http(url) as client:
        body = history("banned", "Hi", "a secret")
        async with events(client, "/ag-ui", "POST", json=body) as stream:
            frames = await stream.through(type="RUN_FINISHED")
    *_, snapshot = [frame for frame in frames if frame["type"] == "MESSAGES_SNAPSHOT"]
    shown = [message["content"] for message in snapshot["messages"]]
    assert shown == await texts(bus.session("s")) == ["Hi", "a #"]


async def test_the_ag_ui_client_ends_with_the_guarded_reply(bus, node):
    async def speak(turn, message, request):
        async with turn.reply() as reply:
            await reply.text("a secret")
            await reply.tool_call("f", {"word": "secret"})

    async with serving(create_app(bus, anyone, on_message=speak)) as url, http(url) as client:
        result = await run(node, client, "my secret")
    assert said(result) == [("user", "my #"), ("assistant", "a #")]
    (call,) = result["messages"][1]["toolCalls"]
    assert call["function"]["arguments"] == '{"word":"#"}'


async def test_the_browser_client_rejects_with_the_reason(bus, page):
    async with serving(create_app(bus, anyone, on_message=echo)) as url, http(url) as client:
        await watch(page, client)
        sent = "session.send('banned').catch((error) => [error.name, error.status, error.message])"
        assert await read(page, sent) == ["RequestError", 422, "not here"]
        await page.close()
