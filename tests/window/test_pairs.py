"""Providers' own tools, running results, providers' summaries and system messages, in a window."""

import pytest

from statebus import Message, MessageWindow, StateBus, ThinkingBlock, ToolUseBlock
from statebus.errors import ToolStateError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.support import valid
from tests.window.checker import check, check_requests
from tests.window.test_select import THOUGHT, chat, ids, said, signed, state_of, user

pytestmark = pytest.mark.anyio
TASK = {"role": "user", "content": "The task"}
MORE = {"role": "user", "content": "More"}


def sent(module, history, *limits, before=(), **options):
    state = state_of(*before, *module.from_request(history))
    window = MessageWindow(*limits, **options).select(state)
    check(window, *limits)
    check_requests(window)
    return next(iter(valid(module, window).values()))


def built_in(kind, n=0, **fields):
    return [
        {"type": kind, "id": f"item{n}", "call_id": f"c{n}"},
        {"type": f"{kind}_output", "id": f"out{n}", "call_id": f"c{n}", **fields},
    ]


def reasoning(n=0):
    return {"type": "reasoning", "id": f"rs{n}", "summary": []}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(id, **fields):
    return {"type": "tool_use", "id": id, "name": "f", "input": {}, **fields}


def result(id, text="ok", **fields):
    block = {"type": "tool_result", "tool_use_id": id, "content": text, **fields}
    return {"role": "user", "content": [block]}


@pytest.mark.parametrize("kind", ["shell_call", "apply_patch_call", "computer_call", "clock_call"])
@pytest.mark.parametrize("limit", [3, 4, 50])
def test_a_long_loop_of_a_built_in_tool_keeps_the_task_and_whole_steps(kind, limit):
    steps = [item for n in range(30) for item in (reasoning(n), *built_in(kind, n))]
    assert sent(openai_responses, [TASK, *steps], limit) == [
        TASK,
        *steps[-((limit - 1) // 2) * 3 :],
    ]


@pytest.mark.parametrize(
    ("call", "output"),
    [
        built_in("shell_call"),
        built_in("program"),
        (
            {"type": "local_shell_call", "call_id": "c"},
            {"type": "local_shell_call_output", "id": "c"},
        ),
        (
            {"type": "tool_search_call", "call_id": None},
            {"type": "tool_search_output", "call_id": None},
        ),
        (
            {"type": "mcp_approval_request", "id": "m"},
            {"type": "mcp_approval_response", "approval_request_id": "m"},
        ),
    ],
)
def test_a_built_in_call_and_its_output_are_sent_together_or_not_at_all(call, output):
    assert sent(openai_responses, [TASK, call, output, MORE]) == [TASK, call, output, MORE]
    assert sent(openai_responses, [TASK, reasoning(), call, MORE]) == [TASK, MORE]
    assert sent(openai_responses, [TASK, output, MORE]) == [TASK, MORE]


def test_geminis_hosted_parts_follow_the_same_rule():
    code, ran = {"executableCode": {"code": "1"}}, {"codeExecutionResult": {"output": "1"}}
    ask = {"role": "user", "parts": [{"text": "Hi"}]}
    history = [ask, {"role": "model", "parts": [code, ran, {"toolCall": {"id": "t"}}]}, ask]
    assert sent(gemini, history)[1]["parts"] == [code, ran]


def test_a_pin_brings_the_other_half():
    for pinned in 1, 2:
        state = state_of(*openai_responses.from_request([TASK, *built_in("shell_call")]), *chat(9))
        state.pin_message(state.messages[pinned].id)
        request = valid(openai_responses, MessageWindow(5).select(state))
        assert request["input"][1:3] == built_in("shell_call")


def test_what_a_built_in_tool_printed_is_shortened():
    printed = [{"stdout": "line\n" * 9000, "stderr": "", "outcome": {"type": "exit"}}]
    *_, output = sent(openai_responses, [TASK, *built_in("shell_call", output=printed)], 9, 900)
    assert "characters left out" in output["output"][0]["stdout"]
    assert output["output"][0]["outcome"] == {"type": "exit"}


def test_the_reasoning_that_a_built_in_call_needs_outlasts_a_trim():
    items = [TASK, reasoning(), *built_in("program"), MORE]
    assert sent(openai_responses, items, before=chat(30))[-5:] == items


async def test_a_built_in_tools_output_does_not_close_the_other_calls_of_its_reply():
    call, output = built_in("shell_call")
    function = {"type": "function_call", "call_id": "f", "name": "f", "arguments": "{}"}
    async with StateBus() as bus, bus.session("s").turn() as turn:
        for message in openai_responses.from_request([TASK, call, function, output]):
            await turn.add_message(message)
        assert [call.id for call in (await turn.snapshot()).pending_calls] == ["f"]


async def test_compaction_never_cuts_between_a_built_in_call_and_its_output():
    async def summarize(messages):
        check_requests(messages)
        return "So far"

    steps = [item for n in range(9) for item in built_in("shell_call", n)]
    async with StateBus() as bus:
        session = bus.session("s")
        for message in openai_responses.from_request([TASK, *steps]):
            await session.add_message(message)
        await session.compact(summarize, keep=3)
        window = MessageWindow().select(await session.snapshot())
    assert valid(openai_responses, window)["input"][1:] == steps[-4:]


CODE = {"type": "server_tool_use", "id": "srv", "name": "code_execution", "input": {}}
DONE = {"type": "code_execution_tool_result", "tool_use_id": "srv", "content": {}}
CALLER = {"caller": {"type": "code_execution_20260120", "tool_id": "srv"}}


def test_a_paused_server_call_stays_until_the_user_speaks():
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    paused = [TASK, assistant({"type": "text", "text": "So"}, thinking, CODE)]
    assert sent(anthropic, paused) == paused
    assert sent(anthropic, [*paused, MORE]) == [TASK, {"role": "assistant", "content": "So"}, MORE]


def test_code_that_calls_tools_keeps_its_call_while_it_runs_and_has_no_caller_without_it():
    history = [
        TASK,
        assistant(use("first")),
        result("first"),
        assistant(CODE, use("t")),
        result("t"),
    ]
    for n in range(30):
        history += [assistant(use(f"t{n}", **CALLER)), result(f"t{n}")]
    assert sent(anthropic, history, 5) == [TASK, *history[3:5], *history[-2:]]
    history.append(assistant(DONE))
    assert sent(anthropic, history, 4) == [TASK, *history[3:5], history[-1]]
    assert sent(anthropic, [*history, MORE], 20)[1] == history[3]
    later = sent(anthropic, [*history[:-1], MORE], 20)
    assert "srv" not in str(later) and "t29" in str(later)


RUNNING = [TASK, assistant(use("t")), result("t", "started", status="running")]
RUNNING += [{"role": "assistant", "content": "Under way"}]


def test_later_results_stay_in_their_place_and_are_text_for_other_providers():
    history = [*RUNNING, MORE, assistant(use("wait")), result("wait")]
    history[-1]["content"] += result("t", "built", status="completed")["content"]
    assert sent(anthropic, history) == history
    window = MessageWindow().select(state_of(*anthropic.from_request(history)))
    last = valid(openai_chat, window)["messages"][-1]
    assert [part["text"] for part in last["content"]] == [
        "Later result of the call to f:\n",
        "built",
    ]


def test_the_newest_result_brings_back_its_call_and_an_older_one_goes_with_it():
    state = state_of(*anthropic.from_request(RUNNING), *chat(9), Message.tool_result("t", "built"))
    request = valid(anthropic, MessageWindow(6).select(state))["messages"]
    assert request[1:3] == RUNNING[1:3] and request[-1] == result("t", "built")
    state.add_message(said("done"))
    assert "built" not in str(valid(anthropic, MessageWindow(6).select(state)))


def test_a_call_takes_results_until_one_is_not_running_and_again_after_a_rewind():
    state = state_of(*anthropic.from_request(RUNNING))
    (call,) = state.messages[1].tool_calls
    assert not state.open_calls
    state.add_message(Message.tool_result(call, "failed", is_error=True, id="last"))
    assert state.tool_calls[call.key].outcome == "error"
    for again in call, call.id:
        with pytest.raises(ToolStateError, match=r"finished|no open call"):
            state.add_message(Message.tool_result(again, "more"))
    state.rewind("last", drop=True)
    state.add_message(Message.tool_result(call, "built"))
    assert state.tool_calls[call.key].result.text == "built"


SUMMARY = {"type": "compaction", "content": "They chose blue.", "signature": "s"}


@pytest.mark.parametrize("limit", [5, 50])
def test_a_signed_compaction_comes_first_however_much_is_trimmed(limit):
    (summary,) = anthropic.from_request([assistant(SUMMARY)])
    state = state_of(user("pin"), said("old"), summary, *chat(9))
    state.pin_message("pin")
    window = MessageWindow(limit).select(state)
    request = valid(anthropic, window)["messages"]
    assert request[:2] == [assistant(SUMMARY), {"role": "user", "content": "pin"}]
    assert "old" not in ids(window) and ids(window)[-2:] == ["u8", "a8"]
    assert "They chose blue." in valid(openai_chat, window)["messages"][1]["content"]
    assert anthropic.to_request(state.messages)["messages"][0] == assistant(SUMMARY)


def test_thinking_after_a_signed_compaction_is_not_stale():
    summary = anthropic.from_request([assistant(SUMMARY)])
    state = state_of(*chat(30), *summary, user("u"), said("a", THOUGHT), user("v"))
    assert signed(MessageWindow().select(state)) == ["a"]


@pytest.mark.parametrize(
    ("module", "summary", "kept"),
    [
        (anthropic, assistant({"type": "compaction", "content": "Blue"}), True),
        (anthropic, assistant({"type": "compaction", "content": None}), False),
        (openai_responses, {"type": "compaction", "encrypted_content": "e"}, True),
    ],
)
def test_other_compactions_are_kept_like_pins_if_there_is_room(module, summary, kept):
    state = state_of(user("u"), *module.from_request([summary]), *chat(9))
    assert ("compaction" in str(valid(module, MessageWindow(6).select(state)))) == kept
    assert ids(MessageWindow(2).select(state)) == ["u8", "a8"]


def test_a_system_message_with_only_settings_passes_through_a_window():
    effort = {"role": "system", "output_config": {"effort": "low"}}
    history = [TASK, {"role": "assistant", "content": "Ok"}, effort, MORE]
    assert sent(anthropic, history) == history


def test_an_edit_of_metadata_keeps_later_thinking_and_one_of_content_does_not():
    reply = Message.assistant([ThinkingBlock("Hm", "s"), ToolUseBlock("f", id="c")], id="a")
    state = state_of(user("u"), reply, Message.tool_result("c", "1"), said("b", THOUGHT), user("v"))
    for message in state.messages:
        state.replace_message(message.replace(metadata={"thumb": "up"}))
    assert signed(MessageWindow().select(state)) == ["a", "b"]
    state.replace_message("u", "Other")
    assert signed(MessageWindow().select(state)) == []
