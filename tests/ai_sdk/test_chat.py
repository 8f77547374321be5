"""Sending, loading, resuming and stopping, through the real ``useChat``."""

import base64

import pytest

from statebus import Message
from statebus.web import Show
from tests.ai_sdk.support import chunks, texts, user

pytestmark = pytest.mark.anyio


async def test_a_streamed_reply_is_the_one_that_the_history_gives(site):
    assert await site.history() == []
    assert (await site.client.get(f"{site.path}/stream")).status_code == 204
    tab = await site.tab()
    await tab.say("Hi")
    await tab.say("call weather broken")
    shown, loaded = await tab.messages(), await site.history()
    assert texts(shown)[:2] == ["Hi", "Re Hi #1"]
    assert [message["id"] for message in shown] == [message["id"] for message in loaded]
    assert shown[1::2] == loaded[1::2]
    assert shown[1]["id"] == f"{shown[0]['id']}:reply"
    weather, broken = await tab.calls()
    assert (weather["type"], weather["output"]) == ("tool-weather", {"celsius": 4})
    assert "no such city" in broken["errorText"]
    assert await tab.run("tab.calls") == []


@pytest.mark.parametrize("version", [6, 7])
async def test_a_stream_that_is_cut_at_any_chunk_resumes_to_the_history(serve, mode, version):
    site = await serve(mode, show=Show(thinking=True))
    code = "cutEverywhere(version, 's', 'call weather broken pay')"
    ends = await site.node.run(code, version=version)
    reply = (await site.history())[-1]
    assert [part["type"] for part in reply["parts"][:3]] == ["step-start", "reasoning", "text"]
    assert len(ends) > 15
    assert ends == [{"message": reply, "status": "ready"}] * len(ends)


async def test_a_page_that_is_reloaded_on_another_worker_goes_on_with_the_reply(site, serve):
    first = await site.tab()
    await first.start("sendMessage", {"text": "hold on"})
    await first.shows("Half")
    await site.node.run("close()")
    other = await serve("no worker")
    tab = await other.tab(resume=True)
    assert await tab.texts() == ["hold on", "Half"]
    await tab.run("until(() => tab.chat.status === 'streaming')")
    site.agent.gates["on"].set()
    await tab.settles("Half and on")
    assert await tab.messages() == await other.history()


async def test_a_page_that_is_reloaded_before_any_worker_is_up_gets_its_reply(serve):
    site = await serve("no worker")
    await site.session.send(Message.user("Hi", id="q"))
    tab = await site.tab(resume=True)
    await tab.shows("q:reply")
    assert (await tab.messages())[0]["metadata"]["queued"] is True
    await serve("inbox")
    await tab.settles("Re Hi #1")


async def test_a_reply_that_a_closing_worker_cut_goes_on_in_the_same_message(serve):
    site = await serve("no worker")
    tab = await site.tab()
    await tab.start("sendMessage", {"text": "hold on"})
    async with site.worker():
        await tab.shows("Half")
    await tab.shows('"interrupted":true')
    async with site.worker():
        await tab.finish()
    reply = (await tab.messages())[-1]
    assert [part["type"] for part in reply["parts"]] == ["step-start", "text"] * 2
    assert reply["metadata"]["interrupted"] is False
    assert reply == (await site.history())[-1]


async def test_stop_ends_the_turn_and_keeps_what_was_said(site):
    tab = await site.tab("docs")
    await tab.start("sendMessage", {"text": "hold on"})
    await tab.shows("Half")
    watcher = await site.tab(resume=True)
    await watcher.run("until(() => tab.chat.status === 'streaming')")
    await tab.do("stop")
    for each in (tab, watcher):
        await each.settles('"interrupted":true')
        assert await each.texts() == ["hold on", "Half"]
    assert await watcher.messages() == await site.history()
    assert (await site.session.snapshot()).status == "idle"


@pytest.mark.parametrize("errors", [False, True])
async def test_a_failed_turn_ends_its_stream_and_its_replay_with_an_error(serve, mode, errors):
    site = await serve(mode, show=Show(errors=errors))
    tab = await site.tab()
    await tab.say("fail")
    error = await tab.error()
    assert "sk-private" in error if errors else error == "The turn failed."
    replay = chunks(await site.client.get(f"{site.path}/stream"))
    assert replay[-1] == {"type": "error", "errorText": error}


async def test_a_queued_message_streams_only_its_own_reply(site):
    first, second = await site.tab(), await site.tab()
    await first.start("sendMessage", {"text": "hold on"})
    await first.shows("Half")
    await second.start("sendMessage", {"text": "Next"})
    await second.shows("Next")
    site.agent.gates["on"].set()
    await first.finish()
    await second.finish()
    assert await first.texts() == ["hold on", "Half and on"]
    assert await second.texts() == ["Next", "Re Next #2"]
    assert await site.stored() == ["hold on", "Half and on", "Next", "Re Next #2"]


@pytest.mark.parametrize("how", ["steer", "interrupt"])
async def test_a_message_in_another_mode_starts_a_reply_of_its_own(serve, how):
    site = await serve()
    tab = await site.tab()
    await tab.start("sendMessage", {"text": "call slow"})
    await tab.shows("1 of 2")
    await tab.start("sendMessage", {"text": "Wait"}, {"body": {"mode": how}})
    if how == "steer":
        await site.reaches(lambda state: state.inbox)
        site.agent.gates["slow"].set()
    await tab.finish()
    await tab.settles("Re Wait")
    assert await tab.texts() == ["call slow", "Let me see.", "Wait", "Re Wait #2"]
    assert (await tab.messages())[1::2] == (await site.history())[1::2]


async def test_a_request_that_is_repeated_replays_its_reply_and_runs_nothing(site):
    first = chunks(await site.post(user("q", "Hi")))
    again = chunks(await site.post(user("q", "Hi")))
    assert [chunk["delta"] for chunk in first + again if "delta" in chunk] == ["Re Hi #1"] * 2
    assert (await site.post(user("q", "Other words"))).status_code == 409
    assert await site.stored() == ["Hi", "Re Hi #1"]


async def test_a_greeting_before_any_question_is_a_reply_too(site):
    await site.session.add_message(Message.assistant("Welcome"))
    tab = await site.tab(resume=True)
    await tab.do("resumeStream")
    await tab.say("Hi")
    assert await tab.texts() == texts(await site.history()) == ["Welcome", "Hi", "Re Hi #1"]


@pytest.mark.parametrize("id", ["a/b/stream", "x/messages", "ü ?#%2F", "-"])
async def test_any_session_id_works(serve, id):
    site = await serve(id=id)
    await (await site.tab()).say("Hi")
    tab = await site.tab()
    await tab.do("resumeStream")
    assert await tab.error() is None
    assert await tab.texts() == await site.stored() == ["Hi", "Re Hi #1"]


async def test_an_id_that_no_path_can_carry_goes_in_the_query(serve):
    site = await serve(id="..")
    await site.post(user("q", "Hi"))
    response = await site.client.get("/ai-sdk/-/messages?id=..")
    assert texts(response.json()) == ["Hi", "Re Hi #1"]


async def test_a_file_is_stored_once_and_can_be_downloaded_and_sent_again(site):
    url = f"data:application/pdf;base64,{base64.b64encode(b'%PDF').decode()}"
    file = {"type": "file", "mediaType": "application/pdf", "filename": "a.pdf", "url": url}
    tab = await site.tab()
    await tab.say("Read", files=[file])
    await tab.do("regenerate")
    loaded = (await site.history())[0]["parts"][0]
    assert loaded == file | {"url": loaded["url"]}
    assert (await site.client.get(loaded["url"])).content == b"%PDF"
    await tab.say("", files=[loaded])
    first, _, second, _ = (await site.session.snapshot()).messages
    assert list(second.content) == first.attachments


async def test_the_file_of_a_reply_is_streamed_as_it_is_loaded(serve):
    site = await serve()
    file = await site.session.attach(b"1,2", media_type="text/csv", name="sums.csv")
    await site.session.add_message(Message.assistant(["Here", file]))
    tab = await site.tab()
    await tab.do("setMessages", [])
    await tab.do("resumeStream")
    assert await tab.messages() == await site.history()
    part = (await tab.messages())[0]["parts"][-1]
    assert part["providerMetadata"] == {"statebus": {"filename": "sums.csv"}}
    assert (await site.client.get(part["url"])).content == b"1,2"


async def test_a_long_thread_is_loaded_in_pages_and_can_go_on(serve):
    site = await serve()
    for number in range(5):
        await site.session.add_message(Message.user("Go on", id=f"q{number}"))
        await site.session.add_message(Message.assistant("word " * 500_000))
    newest = (await site.client.get(f"{site.path}/messages")).json()
    assert [message["id"] for message in newest[::2]] == ["q2", "q3", "q4"]
    earlier = (await site.client.get(f"{site.path}/messages?before=q2")).json()
    assert [message["id"] for message in earlier] == ["q0", "q0:reply", "q1", "q1:reply"]
    assert (await site.client.get(f"{site.path}/messages?before=q0")).json() == []
    tab = await site.tab()
    await tab.say("Hi")
    assert await tab.run("tab.chat.messages.at(-1).parts[1].text") == "Re Hi #1"
    edit = await site.post(user("new", "Edited"), seen=[m["id"] for m in newest])
    assert edit.status_code == 409
    assert "messageId" in edit.text


async def test_a_file_that_was_refused_does_not_hold_up_the_next_message(serve, mode):
    site = await serve(mode, max_upload=3)
    tab = await site.tab()
    await tab.say("Read", files=[{"type": "file", "mediaType": "text/plain", "url": "data:,long"}])
    assert "over 3 bytes" in await tab.error()
    await tab.say("Hi")
    assert await site.stored() == ["Hi", "Re Hi #1"]


async def test_a_stream_that_the_server_cuts_off_ends_with_an_error_and_can_be_resumed(serve):
    refused = set()
    site = await serve(authorize=lambda request, id, action: action not in refused, heartbeat=0.05)
    tab = await site.tab()
    await tab.start("sendMessage", {"text": "hold on"})
    await tab.shows("Half")
    refused.add("read")
    await tab.finish()
    assert await tab.error() == "The stream was cut off."
    refused.clear()
    site.agent.gates["on"].set()
    await tab.do("resumeStream")
    assert (await tab.error(), await tab.texts()) == (None, ["hold on", "Half and on"])


async def test_a_tab_that_loads_with_messages_in_the_queue_gets_each_reply(serve):
    site = await serve()
    for text in ("hold on", "Two", "Three"):
        await site.session.send(Message.user(text))
    await site.reaches(lambda state: state.draft)
    tab = await site.tab("docs", resume=True)
    await tab.run("until(() => tab.chat.status === 'streaming')")
    site.agent.gates["on"].set()
    await tab.settles("Re Three")
    assert await tab.texts() == await site.stored()


@pytest.mark.parametrize("loaded", [(), ("hold on",), ("hold on", "Two")])
async def test_a_tab_gets_the_turns_that_pass_between_its_load_and_its_resume(serve, loaded):
    site = await serve()
    for text in loaded:
        await site.session.send(Message.user(text))
        await site.reaches(lambda state: state.draft)
    tab = await site.tab("docs")
    site.agent.gates["on"].set()
    for text in ("Next", "Last"):
        await site.session.send(Message.user(text))
    await site.reaches(lambda state: len(state.messages) == 2 * len(loaded) + 4)
    await tab.start("resumeStream")
    await tab.settles("Re Last")
    assert await tab.texts() == await site.stored()


async def test_resuming_a_reply_that_is_gone_tells_the_page_to_reload(site):
    tab = await site.tab()
    await tab.say("Hi")
    due = (await site.client.get(f"{site.path}/messages")).headers["statebus-reply"]
    await site.session.reset()
    response = await site.client.get(f"{site.path}/stream?reply={due}")
    assert [chunk["type"] for chunk in chunks(response)] == ["start", "data-reload", "error"]


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_call_can_be_approved_while_a_message_waits_behind_it(serve, reloads):
    site = await serve()
    tab = await site.tab("docs")
    await tab.say("call pay")
    key = (await tab.calls())[0]["toolCallId"]
    await tab.start("sendMessage", {"text": "Next"})
    await site.reaches(lambda state: state.inbox)
    if reloads:
        tab = await site.tab("docs")
        await tab.do("resumeStream")
    await tab.shows("Next")
    edited = {"body": {"inputs": {key: {"amount": 5}}}}
    await tab.do("addToolApprovalResponse", {"id": key, "approved": True, "options": edited})
    await tab.settles("Re Next")
    assert await tab.texts() == ["call pay", "Let me see.Got paid 5", "Next", "Re Next #3"]


async def test_a_page_runs_its_tool_while_a_message_waits_behind_the_call(serve):
    site = await serve(client_tools=True)
    for text in ("call locate", "Next"):
        await site.session.send(Message.user(text))
    await site.reaches(lambda state: state.status == "waiting")
    tab = await site.tab("docs", resume=True, output={"output": "Oslo"})
    await tab.settles("Re Next")
    assert await tab.texts() == ["call locate", "Let me see.Got Oslo", "Next", "Re Next #3"]
