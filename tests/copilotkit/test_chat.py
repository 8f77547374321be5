"""Loading, joining, Stop and what is private, with CopilotKit's real client."""

import base64
import json
import random

import pytest

from statebus import Message
from statebus.web import Show
from tests.copilotkit.support import said
from tests.engine.support import reached
from tests.web.story import tell
from tests.web.test_routes import RAW, damaged

pytestmark = pytest.mark.anyio

inbox_only = pytest.mark.parametrize("mode", ["inbox"])
AGENT = "/copilotkit/agent/default"
RUN = {"threadId": "s", "runId": "r"}


async def test_another_process_loads_the_thread_and_stores_nothing(open_site):
    first = await open_site(client_variables=["plan", "client_tools"], show=Show(thinking=True))
    tab = await first.loaded()
    assert await first.session.info() is None
    live = await tab.do("send", "Hi")
    assert said(live) == ["Hi", "SECRET thought", "re: Hi"]

    second = await open_site(client_variables=["plan", "client_tools"], show=Show(thinking=True))
    before = await second.session.answered()
    later = await second.loaded(tools={"paint": {}})
    await later.start("add", {"role": "user", "content": "Not sent"})
    await later.start("setState", {"plan": "not sent"})
    assert (await later.do("connect"))["messages"] == live["messages"]
    assert (await second.session.snapshot()).seq == before.seq


async def test_a_tab_that_connects_mid_reply_joins_it(site):
    sender = await site.loaded()
    await sender.start("send", "hold")
    await sender.until(lambda view: said(view) == ["hold", "re: "])
    joiner = await site.tab()
    await joiner.until(lambda view: said(view) == ["hold", "re: "])
    await site.session.set_variable("go", True)
    assert said(await sender.done()) == said(await joiner.done()) == ["hold", "re: hold"]


@pytest.mark.parametrize("by", ["sender", "joiner"])
async def test_stop_ends_the_run_for_every_tab(site, by):
    tabs = {"sender": await site.loaded(thread="a/b?")}
    await tabs["sender"].start("send", "hold")
    await tabs["sender"].until(lambda view: "re: " in said(view))
    tabs["joiner"] = await site.tab(thread="a/b?")
    await tabs["joiner"].until(lambda view: "re: " in said(view))
    await tabs[by].start("stop")
    for tab in tabs.values():
        assert (await tab.done())["events"][-1]["outcome"] == {"type": "cancelled"}
    reply = (await site.bus.session("a/b?").answered()).messages[-1]
    assert (reply.text, reply.interrupted) == ("re: ", True)
    assert said(await tabs[by].do("send", "Hi")) == ["hold", "re: ", "Hi", "re: Hi"]


@inbox_only
async def test_stop_withdraws_only_this_tabs_queued_message_in_any_process(open_site):
    site, elsewhere = await open_site(), await open_site(works=False)
    running, leaving, staying = tabs = [await site.loaded() for _ in range(3)]
    await running.start("send", "hold")
    await running.until(lambda view: "re: " in said(view))
    await leaving.start("send", "Never mind")
    await leaving.until(lambda view: "re: " in said(view))
    await staying.start("send", "Next")
    await staying.until(lambda view: "re: " in said(view))
    starts = [e for e in (await leaving.start("view"))["events"] if e["type"] == "RUN_STARTED"]
    await elsewhere.client.post(f"{AGENT}/stop/s", json={"runId": starts[-1]["runId"]})
    assert (await leaving.done())["events"][-1]["outcome"] == {"type": "cancelled"}
    state = await site.session.snapshot()
    assert [message.text for message in state.inbox] == ["Next"] and state.draft.text == "re: "

    await running.start("stop")
    views = [await tab.done() for tab in tabs]
    assert said(views[-1]) == await site.texts() == ["hold", "re: ", "Next", "re: Next"]


@inbox_only
@pytest.mark.parametrize("reloads", [False, True])
async def test_stop_withdraws_a_message_that_no_worker_has_taken(open_site, reloads):
    site = await open_site(works=False)
    tab = await site.loaded()
    await tab.start("send", "Hi")
    await tab.until(lambda view: view["messages"][0].get("metadata"))
    if reloads:
        tab = await site.tab()
        await tab.until(said)
    await tab.start("stop")
    assert said(await tab.done()) == [] and not (await site.session.snapshot()).inbox


async def test_nothing_hidden_reaches_the_page(open_site):
    # No worker runs yet, since one could take the story's queued secret and repeat it aloud.
    await tell((await open_site(works=False)).session)
    site = await open_site(client_variables=True)
    tab = await site.loaded()
    view = await tab.do("send", "use add")
    assert said(view)[-1] == "re: sum 2" and "SECRET" not in str(view)


@pytest.mark.parametrize("plain", [False, True], ids=["copilotkit", "ag-ui"])
async def test_a_thread_past_the_body_limit_goes_on(site, plain):
    for _ in range(5):
        await site.session.add_message(Message.user("Say a lot"))
        await site.session.add_message(Message.assistant("x" * 2**20))
    tab = await site.loaded(plain=plain)
    view = await tab.do("send", "Hi")
    assert said(view)[10:] == ["Hi", "re: Hi"] and not view["errors"]


async def test_a_file_in_the_message_becomes_an_attachment(open_site):
    site = await open_site(max_upload=100)
    source = {"type": "data", "value": base64.b64encode(b"a,b").decode(), "mimeType": "text/csv"}
    file = {"type": "document", "source": source, "metadata": {"filename": "a.csv"}}
    view = await (await site.loaded()).do("send", [{"type": "text", "text": "See"}, file])
    _, shown = said(view)[0]
    assert shown["metadata"] == {"size": 3, "filename": "a.csv"}
    assert (await site.client.get(shown["source"]["value"])).content == b"a,b"


async def test_a_refused_user_reaches_nothing(open_site):
    site, closed = await open_site(), await open_site(lambda *args: False)
    owner = await site.loaded()
    await owner.start("send", "hold")
    await owner.until(lambda view: "re: " in said(view))
    seq = (await site.session.snapshot()).seq
    view = await (await closed.loaded()).do("send", "Mine")
    assert said(view) == ["Mine"] and ["403" in error for error in view["errors"]] == [True] * 2
    for path in (f"{AGENT}/stop/s", "/ag-ui"):
        assert (await closed.client.post(path, json=RUN)).status_code == 403
    assert (await site.session.snapshot()).seq == seq
    await owner.do("stop")


@inbox_only
async def test_to_withdraw_by_stop_takes_that_right(open_site):
    site = await open_site(lambda request, id, action: action != "withdraw", works=False)
    await site.session.send(Message.user("Hi"))
    assert (await site.client.post(f"{AGENT}/stop/s")).status_code == 403
    assert (await site.session.snapshot()).inbox


@inbox_only
async def test_what_the_app_does_not_offer_is_refused_by_name(site):
    other = await site.client.post("/copilotkit/agent/other/run", json=RUN)
    assert other.status_code == 404 and "'default'" in other.json()["error"]
    body = {"messages": [{"id": "m", "role": "user", "content": "Suggest"}]}
    body |= RUN | {"tools": [{"name": "copilotkitSuggest"}]}
    suggest = await site.client.post(f"{AGENT}/run", json=body)
    assert suggest.status_code == 400 and "suggestions" in suggest.json()["error"]
    assert await site.session.info() is None


@inbox_only
async def test_no_body_causes_a_server_error(open_site):
    site = await open_site(client_variables=True, show=Show.everything(), max_upload=100)
    rng, seen = random.Random(17), set()
    source = {"type": "data", "value": "AA==", "mimeType": "image/png"}
    parts = [{"type": "text", "text": "Hi"}, {"type": "image", "source": source}]
    for n in range(300):
        session = site.bus.session(f"s{n // 10}")
        if n % 10 == 0:
            await session.send(Message.user("use paint", id="u"))
            state = await reached(session, lambda state: state.open_calls and not state.turn_id)
            key = state.open_calls[0].call.key
        mark = {"statebus": {"lastSeen": "u", "variables": {"plan": "0"}}}
        history = [
            {"id": "u", "role": "user", "content": rng.choice(["Hi", parts]), "metadata": mark},
            {"id": "a", "role": "assistant", "toolCalls": [{"id": key}]},
            {"id": "t", "role": "tool", "toolCallId": key, "content": rng.choice(["Ok", parts])},
            {"id": f"u{n}", "role": "user", "content": [{"type": "document", "source": source}]},
        ]
        body = {"runId": "r", "messages": history[: rng.randint(1, 4)], "state": {"plan": n % 2}}
        body["tools"] = [{"name": "paint", "description": "", "parameters": {}}]
        body["context"] = [{"description": "", "value": ""}]
        body = damaged(rng, body | {"forwardedProps": {}, "resume": []})
        raw = json.dumps(body | {"threadId": session.id}) if type(body) is dict else rng.choice(RAW)
        path = rng.choice(["/ag-ui", f"{AGENT}/connect", f"{AGENT}/stop/s", *[f"{AGENT}/run"] * 4])
        headers = {"content-type": "application/json"}
        async with site.client.stream("POST", path, content=raw, headers=headers) as response:
            seen.add(response.status_code)
            assert response.status_code < 500, (path, raw)
    assert seen >= {200, 400, 409}
