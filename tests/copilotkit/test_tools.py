"""Front-end tools, approvals and streamed arguments."""

import json

import pytest

from statebus import Message, Rule, ToolResultBlock, ToolUseBlock
from tests.copilotkit.support import calls, said
from tests.engine.support import reached

pytestmark = pytest.mark.anyio

either_client = pytest.mark.parametrize("plain", [False, True], ids=["copilotkit", "ag-ui"])
PAINT = {"paint": {"result": "painted"}}


async def submitted(session):
    state = await reached(session, lambda s: [r.status for r in s.open_calls] == ["submitted"])
    return state.open_calls[0].call.key


async def test_a_front_end_tool_runs_once_and_the_model_gets_its_result(site):
    view = await (await site.loaded(tools=PAINT)).do("send", "use paint")
    assert view["handled"] == [["paint", {"n": 1}]]
    assert said(view) == ["use paint", "re: ", "painted", "re: painted"]
    assert (await (await site.tab(tools=PAINT)).done())["messages"] == view["messages"]


async def test_each_of_several_calls_in_a_reply_runs_once(site):
    tab = await site.loaded(tools=PAINT | {"ring": {"result": {"rang": True}}})
    view = await tab.do("send", "use paint add ring paint")
    assert sorted(name for name, _ in view["handled"]) == ["paint", "paint", "ring"]
    assert sorted(said(view)[2:-1]) == ["painted", "painted", "sum 2", '{"rang":true}']
    assert not (await site.session.answered()).open_calls


async def test_a_failed_tools_error_goes_with_the_next_message(site):
    tab = await site.loaded(tools={"paint": {"fails": "No brush"}})
    await tab.do("send", "use paint")
    assert said(await tab.do("send", "Hi"))[-3:] == ["re: Error: No brush", "Hi", "re: Hi"]
    assert (await site.session.snapshot()).messages[2].tool_results[0].is_error


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_call_that_waits_through_a_reload_does_not_block_the_chat(site, resumes):
    await (await site.loaded(plain=True, tools=PAINT)).do("send", "use paint")
    options = {"reconnectBehavior": "resume-pending"} if resumes else {}
    tab = await site.loaded(tools={"paint": PAINT["paint"] | options})
    if resumes:
        await tab.until(lambda view: said(view)[-1] == "re: painted")
    else:
        view = await tab.do("send", "Hi")
        assert "gave no result" in said(view)[2] and said(view)[-2:] == ["Hi", "re: Hi"]


async def test_an_ag_ui_run_ends_at_its_own_tool_and_takes_the_result(site):
    tab = await site.loaded(plain=True, tools=PAINT)
    view = await tab.do("send", "use paint")
    key = await submitted(site.session)
    assert view["events"][-1]["outcome"] == {"type": "success", "pendingToolCallIds": [key]}
    assert view["messages"][-1]["toolCalls"][0]["id"] == key
    await tab.start("add", {"role": "tool", "toolCallId": key, "content": "blue"})
    assert said(await tab.do("run")) == ["use paint", "re: ", "blue", "re: blue"]


@either_client
@pytest.mark.parametrize("why", ["not offered", "not allowed"])
async def test_any_other_submitted_call_waits_for_its_outside_executor(open_site, plain, why):
    site = await open_site(client_tools=["ring"] if why == "not allowed" else True)
    tab = await site.loaded(plain=plain, tools=PAINT if why == "not allowed" else {})
    await tab.start("send", "use paint")
    await site.session.finish_tool(await submitted(site.session), "outside")
    view = await tab.done()
    assert said(view)[-1] == "re: outside" and not view["handled"]


async def test_a_result_takes_the_right_to_give_it(open_site):
    site = await open_site(lambda request, id, action: action != "result")
    view = await (await site.loaded(tools=PAINT)).do("send", "use paint")
    assert "403" in view["errors"][0] and await submitted(site.session)


@pytest.mark.parametrize("mode", ["inbox"])
async def test_a_stored_result_that_says_running_is_not_taken_for_the_pages(site):
    async with site.session.turn() as turn:
        await turn.add_message(message := Message.assistant(ToolUseBlock("paint", id="x")))
        await turn.submit_tool(message.tool_calls[0])
        await turn.add_message(Message.user(ToolResultBlock("x", "…", extra={"status": "running"})))
    before = await site.session.snapshot()
    assert said(await (await site.loaded(plain=True, tools=PAINT)).do("run")) == ["", "…"]
    assert (await site.session.snapshot()).seq == before.seq


@pytest.mark.parametrize(
    ("payload", "result"),
    [
        ({"approved": True, "editedArgs": {"n": 6}}, "sum 7"),
        ({"approved": False, "reason": "Not now"}, "Not now"),
    ],
)
async def test_an_approval_can_edit_or_deny_a_call_after_a_reload(site, payload, result):
    await site.session.set_permissions(mode="ask")
    await (await site.loaded()).do("send", "use add")
    tab = await site.loaded()
    view = await tab.do("answer", payload)
    assert len(said(view)) == 4 and result in said(view)[2] and not view["interrupts"]
    assert json.loads(calls(view)[0][1]) == payload.get("editedArgs", {"n": 1})


@pytest.mark.parametrize("approved", [False, True])
async def test_a_front_end_tool_that_must_be_approved_does_not_run_before(site, approved):
    await site.session.set_permissions(rules=[Rule("ask", "paint")])
    tab = await site.loaded(tools=PAINT)
    view = await tab.do("send", "use paint")
    assert view["interrupts"][0]["metadata"] == {"toolName": "paint", "args": {"n": 1}}
    assert said(view) == ["use paint", "re: "] and not view["handled"]
    view = await tab.do(
        "answer", {"approved": approved, "editedArgs": {"n": 2} if approved else None}
    )
    assert view["handled"] == ([["paint", {"n": 2}]] if approved else [])
    assert len(said(view)) == 4 and ("painted" in said(view)) == approved


async def test_a_front_end_tool_beside_a_call_that_asks(site):
    await site.session.set_permissions(rules=[Rule("ask", "add")])
    tab = await site.loaded(tools=PAINT)
    await tab.do("send", "use paint add")
    view = await tab.do("answer", {"approved": True})
    assert len(view["handled"]) == 1 and sorted(said(view)[2:-1]) == ["painted", "sum 2"]


@either_client
async def test_arguments_stream_to_the_sender_and_to_a_tab_that_joins(site, plain):
    sender = await site.loaded(plain=plain)
    await sender.start("send", "use hold add")
    await sender.until(lambda view: calls(view) == [("add", '{"n":')])
    joiner = await site.tab(plain=plain)
    await joiner.until(lambda view: calls(view) == [("add", '{"n":')])
    await site.session.send(Message.user("Late", id="late"))  # Its snapshot comes mid-call.
    await site.session.withdraw("late")
    await site.session.set_variable("go", True)
    views = [await sender.done(), await joiner.done()]
    pieces = [e["delta"] for e in views[0]["events"] if e["type"] == "TOOL_CALL_ARGS"]
    assert pieces == ['{"n":', " 1}"]
    [key] = (await site.session.snapshot()).tool_calls
    for view in views:
        assert said(view) == ["use hold add", "re: ", "sum 2", "re: sum 2"]
        [call] = view["messages"][1]["toolCalls"]
        assert call["id"] == view["messages"][2]["toolCallId"] == key
        assert json.loads(call["function"]["arguments"]) == {"n": 1}


@either_client
async def test_a_reply_that_is_cut_takes_back_its_unfinished_call(site, plain):
    tab = await site.loaded(plain=plain, tools=PAINT)
    await tab.start("send", "use hold paint")
    await tab.until(calls)
    await site.session.cancel()
    view = await tab.done()
    assert (said(view), calls(view), view["handled"]) == (["use hold paint", "re: "], [], [])


async def test_a_whole_call_of_a_stopped_reply_does_not_run_in_the_page(site):
    await site.session.set_permissions(rules=[Rule("ask", "paint")])
    tab = await site.loaded(tools=PAINT)
    await tab.start("send", "use paint pause")
    await reached(site.session, lambda s: s.draft and any(c.input for c in s.draft.tool_calls))
    await site.session.cancel()
    assert not (await tab.done())["handled"]
    view = await tab.do("send", "Hi")
    assert said(view)[1:] == ["re: ", "The tool was not run.", "Hi", "re: Hi"]
    assert calls(view) == [("paint", '{"n":1}')] and not view["handled"]


@pytest.mark.parametrize("mode", ["inbox"])
async def test_a_tab_whose_message_is_withdrawn_leaves_a_streaming_call_alone(site):
    tab = await site.loaded(tools=PAINT)
    await site.session.send(Message.user("use hold paint"))
    await tab.start("send", "Hi")
    await tab.until(calls)
    await site.session.withdraw((await site.session.snapshot()).inbox[0].id)
    view = await tab.done()
    assert (calls(view), view["errors"]) == ([], [])
    await site.session.cancel()


@pytest.mark.parametrize("words", ["use paint pause", "use hold paint"], ids=["whole", "half"])
async def test_a_stream_that_is_cut_off_takes_back_the_pages_calls(open_site, words):
    refused = set()
    site = await open_site(lambda request, id, action: action not in refused, heartbeat=0.05)
    await site.session.set_permissions(rules=[Rule("ask", "paint")])
    tab = await site.loaded(tools=PAINT)
    await tab.start("send", words)
    await tab.until(calls)
    refused.add("read")
    view = await tab.done()
    assert (view["handled"], view["errors"]) == ([], ["The stream was cut off."])
    assert said(view) == [words, "re: "]

    refused.clear()
    await site.session.set_variable("go", True)
    await tab.do("connect")
    view = await tab.do("answer", {"approved": True})
    assert view["handled"] == [["paint", {"n": 1}]] and said(view)[-1] == "re: painted"
