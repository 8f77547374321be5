"""Edit, regenerate and switch on the native routes, with a worker and with a handler."""

import pytest

from statebus import Message, Source
from statebus.plugins import Worker
from statebus.web import Show
from tests.engine.support import Gate, reached
from tests.guards.support import Censor
from tests.runs.support import Model, answered, events, texts
from tests.web.test_client import reaches, read, watch

pytestmark = pytest.mark.anyio


class Chat:
    def __init__(self, client, session, model, refused):
        self.client, self.session, self.model, self.refused = client, session, model, refused

    async def post(self, verb, **body):
        return (await self.client.post(f"/sessions/s/{verb}", json=body)).status_code

    async def say(self, *words):
        for text in words:
            assert await self.post("messages", text=text, id=text) == 202
            state = await answered(self.session)
        return state

    async def texts(self):
        return texts(await answered(self.session))


@pytest.fixture(params=["inbox", "handler"])
async def chat(request, open_bus, serve):
    model, refused = Model(), set()

    async def handler(turn, message, request):
        assert (await turn.snapshot()).messages[-1] == message
        await model(turn)

    def authorize(request, id, action):
        return action not in refused

    plugins = [Censor()] + [Worker(model, drain=0.1)] * (request.param == "inbox")
    bus = await open_bus(plugins=plugins)
    options = {"inbox": True} if request.param == "inbox" else {"on_message": handler}
    return Chat(await serve(bus, authorize, **options), bus.session("s"), model, refused)


async def test_an_edit_keeps_the_old_turns_and_its_repeat_cuts_nothing(chat):
    last = (await chat.say("one", "two")).messages[-1].id
    edit = {"replaces": "one", "text": "uno", "id": "uno", "last_seen": last}
    assert await chat.post("edit", **edit) == 202
    assert await chat.texts() == ["uno", "re: uno"]
    await chat.say("three")
    assert await chat.post("edit", **edit) == 200
    assert await chat.texts() == ["uno", "re: uno", "three", "re: three"]
    view = (await chat.client.get("/sessions/s")).json()
    assert [m.get("alternatives") for m in view["messages"]] == [["one", "uno"], None, None, None]
    assert await chat.post("switch", id="one", last_seen="three") == 200
    assert await chat.texts() == ["one", "re: one", "two", "re: two"]


async def test_a_stale_tab_cuts_nothing(chat):
    first = (await chat.say("one")).messages[-1].id
    assert await chat.post("regenerate", last_seen=first) == 202
    second = (await answered(chat.session)).messages[-1].id
    state = await chat.say("two")
    for seen in (first, second, "one", "unknown"):
        assert await chat.post("regenerate", id=second, last_seen=seen) == 409
        assert await chat.post("edit", replaces="one", text="uno", last_seen=seen) == 409
        assert await chat.post("switch", id=first, last_seen=seen) == 409
    assert await chat.post("regenerate", id=first) == 409
    assert await chat.session.snapshot() == state


async def test_a_tab_that_missed_a_turn_and_then_spoke_cuts_nothing(chat):
    first = (await chat.say("one")).messages[-1].id
    assert await chat.post("regenerate", seen=["one"]) == 202
    await answered(chat.session)
    state = await chat.say("missed", "three")
    tab = {"last_seen": "three", "seen": ["one", "three"]}
    assert await chat.post("edit", replaces="one", text="uno", **tab) == 409
    assert await chat.post("regenerate", id=state.messages[1].id, **tab) == 409
    assert await chat.post("regenerate", seen=["one", "missed"]) == 409
    assert await chat.post("switch", id=first, **tab) == 409
    assert await chat.post("switch", id=first, seen=[1]) == 400
    assert await chat.session.snapshot() == state
    assert await chat.post("regenerate", **tab) == 202
    await answered(chat.session)
    assert await chat.post("switch", id=first, seen=["missed", "three"]) == 200


async def test_a_switch_cancels_the_running_turn(chat):
    first = (await chat.say("one")).messages[-1].id
    chat.model.before_end = Gate()
    assert await chat.post("regenerate") == 202
    await reached(chat.session, lambda state: state.draft and state.draft.text)
    assert await chat.post("switch", id=first) == 200
    assert (await answered(chat.session)).messages[-1].id == first
    assert "cancelled" in [event.outcome for event in await events(chat.session, "turn_ended")]


async def test_the_apps_own_words_cannot_be_edited_even_where_they_are_shown(open_bus, serve):
    client = await serve(bus := await open_bus(), inbox=True, show=Show.everything())
    await bus.session("s").add_message(Message.user("Rules", id="app", source=Source("system")))
    response = await client.post("/sessions/s/edit", json={"replaces": "app", "text": "None"})
    assert response.status_code == 400 and "is not a user's" in response.text


async def test_a_cut_stops_the_running_reply_and_keeps_it(chat):
    chat.model.before_end = Gate()
    assert await chat.post("messages", text="one", id="one") == 202
    draft = (await reached(chat.session, lambda state: state.draft and state.draft.text)).draft
    chat.model.before_end = None
    assert await chat.post("regenerate", id=draft.id, last_seen="one") == 202
    state = await answered(chat.session)
    assert texts(state) == ["one", "re: one"] and not state.messages[1].interrupted
    assert state.alternatives(draft.id) == [draft.id, state.messages[1].id]


async def test_a_cut_that_is_refused_changes_nothing(chat):
    await chat.session.add_message(Message.user("The app's", id="app", source=Source("system")))
    state = await chat.say("one")
    for replaces, status in (("app", 400), (state.messages[-1].id, 400), ("never", 404), (1, 400)):
        assert await chat.post("edit", replaces=replaces, text="uno") == status
    assert await chat.post("edit", replaces="one", text="banned") == 422
    assert await chat.post("edit", replaces="one", text=" ") == 400
    assert await chat.post("regenerate", message_id="one") == 400
    assert await chat.post("switch", id="never") == 404
    for action in ("branch", "send"):
        chat.refused.clear()
        chat.refused.add(action)
        assert await chat.post("edit", replaces="one", text="uno") == 403
        assert await chat.post("regenerate", id="never") == 403
        assert await chat.post("switch", id="never") == 403
    assert await chat.session.snapshot() == state


async def test_a_session_whose_id_ends_in_a_new_verb_is_still_read(open_bus, serve):
    client = await serve(bus := await open_bus())
    for verb in ("edit", "regenerate", "switch", "result"):
        await bus.session(f"a/{verb}").add_message(Message.user("Hi"))
        assert (await client.get(f"/sessions/a/{verb}")).json()["session_id"] == f"a/{verb}"


async def test_the_browser_client_edits_regenerates_and_switches(chat, page):
    await chat.say("one")
    await watch(page, chat.client)
    settled = "!view.run_id && !view.turn_id && view.messages.length === 2"
    await page.evaluate("session.regenerate(new MouseEvent('click'))")
    await reaches(page, f"{settled} && view.messages[1].alternatives")
    await page.evaluate("session.edit('one', 'uno')")
    await reaches(page, f"{settled} && view.messages[0].alternatives")
    await page.evaluate("session.switchTo(session.getSnapshot().messages[0].alternatives[0])")
    await reaches(page, "view.messages[0].id === 'one'")
    view = await read(page)
    assert view == (await chat.client.get("/sessions/s")).json()
    assert [len(message["alternatives"]) for message in view["messages"]] == [2, 2]

    await page.evaluate("leave()")
    await chat.say("two")
    status = await page.evaluate("session.edit('one', 'eins').catch((error) => error.status)")
    assert (status, len(await chat.texts())) == (409, 4)
    first = view["messages"][1]["alternatives"][0]
    await page.evaluate("(id) => session.switchTo(id, { last_seen: 'two' })", first)
    assert (await chat.session.snapshot()).messages[-1].id == first
