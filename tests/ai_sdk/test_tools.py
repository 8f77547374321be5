"""Approvals, the page's own tools, progress and sub-agents, through the real ``useChat``."""

import json

import anyio
import pytest

from statebus import Message, ToolUseBlock
from statebus.web import Show
from tests.ai_sdk.support import calls

pytestmark = pytest.mark.anyio


async def asked(site, words="call pay"):
    tab = await site.tab()
    await tab.say(words)
    return tab, *[call["approval"]["id"] for call in await tab.calls() if "approval" in call]


async def test_an_approved_call_runs_and_the_same_message_goes_on(site):
    tab, key = await asked(site, "call pay weather")
    assert [call["state"] for call in await tab.calls()] == [
        "approval-requested",
        "output-available",
    ]
    assert site.agent.paid == []
    await tab.do("addToolApprovalResponse", {"id": key, "approved": True})
    await tab.settles("Got ")
    _, reply = await tab.messages()
    assert calls(reply)[0].pop("approval") == {"id": key, "approved": True}
    assert reply == (await site.history())[1]
    assert site.agent.paid == [100]


async def test_two_calls_are_asked_together_and_can_be_answered_after_a_reload(site):
    _, first, second = await asked(site, "call pay pay")
    tab = await site.tab()
    await tab.do("resumeStream")
    await tab.do("addToolApprovalResponse", {"id": first, "approved": True})
    await tab.do("addToolApprovalResponse", {"id": second, "approved": False, "reason": "Once."})
    await tab.settles("Got ")
    loaded = calls((await site.history())[-1])
    for each in (loaded, await tab.calls()):
        assert [call["state"] for call in each] == ["output-available", "output-denied"]
        assert each[1]["approval"]["reason"].endswith("Once.")
    assert site.agent.paid == [100]


@pytest.mark.parametrize("where", ["part", "body"])
async def test_an_approval_with_edited_arguments_runs_those(site, where):
    tab, key = await asked(site)
    answer = {"id": key, "approved": True}
    if where == "part":
        messages = await tab.messages()
        calls(messages[-1])[0]["input"] = {"amount": 5}
        await tab.do("setMessages", messages)
    else:
        answer["options"] = {"body": {"inputs": {key: {"amount": 5}}}}
    await tab.do("addToolApprovalResponse", answer)
    await tab.settles("Got paid 5")
    assert [call["input"] for call in await tab.calls()] == [{"amount": 5}]
    assert site.agent.paid == [5]


async def test_a_tab_that_answers_late_catches_up_unless_it_changed_the_arguments(site):
    first, key = await asked(site)
    late, editing = await site.tab(), await site.tab()
    answer = {"id": key, "approved": True}
    for tab in (first, late):
        await tab.do("addToolApprovalResponse", answer)
        await tab.settles("Got paid 100")
    options = {"body": {"inputs": {key: {"amount": 5}}}}
    await editing.do("addToolApprovalResponse", answer | {"options": options})
    await editing.run("until(() => tab.chat.error)")
    assert "cannot approve" in await editing.error()
    assert site.agent.paid == [100]


async def test_a_number_that_javascript_rounds_is_not_taken_for_an_edit(serve):
    site = await serve("on_message")
    await site.session.add_message(Message.user("Pay"))
    await site.session.add_message(Message.assistant([ToolUseBlock("pay", {"amount": 2**60 + 1})]))
    async with site.session.turn() as turn, anyio.create_task_group() as tasks:
        tasks.start_soon(site.agent, turn)
        key = (await site.reaches(lambda state: state.status == "waiting")).open_calls[0].call.key
        tab = await site.tab()
        await tab.do("addToolApprovalResponse", {"id": key, "approved": True})
    assert site.agent.paid == [2**60 + 1]


async def test_an_approval_after_stop_is_refused(serve):
    site = await serve()
    tab, key = await asked(site)
    await site.session.cancel()
    await tab.do("addToolApprovalResponse", {"id": key, "approved": True})
    await tab.run("until(() => tab.chat.error)")
    assert "its run has ended" in await tab.error()
    await tab.say("Hi")
    assert (await tab.texts())[-1] == "Re Hi #2"
    assert site.agent.paid == []


async def test_a_message_behind_an_approval_waits_for_it(serve):
    site = await serve()
    other = await site.tab()
    tab, key = await asked(site)
    await other.start("sendMessage", {"text": "Next"})
    await other.shows(":reply")
    await tab.do("addToolApprovalResponse", {"id": key, "approved": True})
    await other.finish()
    assert await other.texts() == ["Next", "Re Next #3"]


@pytest.mark.parametrize(
    ("output", "stored"),
    [
        ({"output": {"city": "Oslo"}}, '{"city":"Oslo"}'),
        ({"state": "output-error", "errorText": "No signal"}, "No signal"),
    ],
)
async def test_a_tool_of_the_page_runs_there_once(serve, mode, output, stored):
    site = await serve(mode, client_tools=["locate"])
    tab = await site.tab(output=output)
    await tab.say("call weather locate")
    await tab.settles("Got ")
    assert (await tab.texts())[-1] == f"Let me see.Got {stored}"
    assert (await tab.messages())[-1] == (await site.history())[-1]
    await tab.do("resumeStream")
    assert await tab.run("tab.calls") == ["locate"]


async def test_a_tool_of_the_page_runs_after_a_reload(serve, mode):
    site = await serve(mode, client_tools=True)
    await (await site.tab()).say("call locate")
    tab = await site.tab(resume=True, output={"output": "Oslo"})
    await tab.settles("Got Oslo")


async def test_a_page_cannot_answer_the_call_of_another_executor(serve):
    site = await serve(client_tools=False)
    tab = await site.tab(output={"output": "Forged"})
    await tab.start("sendMessage", {"text": "call locate"})
    await tab.shows("tool-locate")
    question, reply = await tab.messages()
    (call,) = calls(reply)
    call |= {"state": "output-available", "output": "Forged"}
    assert (await site.post(question, reply)).status_code == 403
    await site.session.finish_tool(call["toolCallId"], "Oslo")
    await tab.settles("Got Oslo")
    assert await tab.run("tab.calls") == []


async def test_a_running_tool_shows_its_progress_and_its_child_session(site):
    tab = await site.tab()
    await tab.start("sendMessage", {"text": "call slow"})
    await tab.shows("1 of 2")
    reply = (await tab.messages())[-1]
    assert reply == (await site.history())[-1]
    (call,) = calls(reply)
    assert (call["output"], call["preliminary"]) == ("1 of 2", True)
    assert reply["metadata"]["children"] == dict((await site.session.snapshot()).children) != {}
    site.agent.gates["slow"].set()
    await tab.finish()
    assert (await tab.messages())[-1] == (await site.history())[-1]
    assert "preliminary" not in (await tab.calls())[0]


async def test_a_loop_that_runs_one_call_at_a_time_gets_each_answer(serve):
    site = await serve("on_message")

    async def one_by_one(turn):
        async with turn.reply() as reply:
            await reply.tool_call("pay", {"amount": 1})
            await reply.tool_call("pay", {"amount": 2})
        for call in reply.message.tool_calls:
            await turn.run_tool(call, site.agent.pay)

    site.agent.loop = one_by_one
    tab, first = await asked(site)
    await tab.do("addToolApprovalResponse", {"id": first, "approved": True})
    await tab.settles('"amount":2')
    second = (await tab.calls())[1]["toolCallId"]
    await tab.do("addToolApprovalResponse", {"id": second, "approved": True})
    await tab.settles("paid 2")
    assert site.agent.paid == [1, 2]


@pytest.mark.parametrize("text", ['{"__proto__":{}}', "[1] is the source", '{"a": 1}', "42"])
async def test_a_result_that_only_looks_like_an_object_stays_text(serve, text):
    site = await serve()
    step = Message.assistant([ToolUseBlock("read")])
    for message in (step, Message.tool_result(step.tool_calls[0], text)):
        await site.session.add_message(message)
    tab = await site.tab()
    await tab.do("resumeStream")
    assert (await tab.error(), (await tab.calls())[0]["output"]) == (None, text)


@pytest.mark.parametrize("odd", [{"__proto__": 1}, {"constructor": {"prototype": 1}}])
async def test_keys_that_the_client_refuses_spoil_neither_the_stream_nor_the_call(serve, odd):
    async def pays(turn):
        async for window in turn.steps({"pay": site.agent.pay}):
            if window[-1].tool_results:
                await turn.add_message(Message.assistant("Done"))
            else:
                call = ToolUseBlock("pay", {"amount": odd})
                await turn.add_message(Message.assistant([call], metadata={"note": [odd]}))

    site = await serve(show=Show(metadata=True))
    site.agent.loop = pays
    tab, key = await asked(site)
    wrapped = {"json": json.dumps(odd, separators=(",", ":"))}
    assert (await tab.calls())[0]["input"] == {"amount": wrapped}
    assert (await tab.messages())[1]["metadata"]["custom"] == {"note": [wrapped]}
    await tab.do("addToolApprovalResponse", {"id": key, "approved": True})
    await tab.settles("Done")
    assert (await tab.error(), site.agent.paid) == (None, [odd])


@pytest.mark.parametrize("version", [6, 7])
async def test_each_version_goes_on_after_an_approval_a_denial_and_a_result(serve, version):
    site = await serve(client_tools=True)
    tab = await site.tab()
    await tab.run("void (tab.bare = bareChat(version, 's', []))", version=version)
    await tab.run("tab.bare.sendMessage({text: 'call pay pay locate'})")
    yes, no, own = (call["toolCallId"] for call in calls(await tab.run("tab.bare.lastMessage")))
    for key in (yes, no):
        await tab.run(
            "tab.bare.addToolApprovalResponse({id, approved})", id=key, approved=key == yes
        )
    await tab.run("tab.bare.addToolOutput({toolCallId, output: 'Oslo'})", toolCallId=own)
    await tab.run("tab.bare.sendMessage()")
    reply, loaded = await tab.run("tab.bare.lastMessage"), (await site.history())[-1]
    for call in calls(reply) + calls(loaded):
        call.pop("approval", None)
    assert reply == loaded
    assert [call.get("output") for call in calls(reply)] == ["paid 100", None, "Oslo"]
