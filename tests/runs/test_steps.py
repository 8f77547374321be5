"""`turn.steps`, in turns that the app starts itself."""

import pytest

from statebus import Message, MessageWindow, OpaqueBlock, Rule, ToolUseBlock
from statebus.errors import InvalidValueError, MisuseError, StepLimitError
from statebus.formats import anthropic
from tests.engine.support import Gate, reached
from tests.loop.support import statuses
from tests.provider_rules import check_anthropic
from tests.runs.support import Counted, Model, say, texts

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def run(session, model, text=None):
    async with session.turn() as turn:
        if text is not None:
            await turn.add_message(Message.user(text))
        await model(turn)
    return await session.snapshot()


async def test_calls_run_in_parallel_and_a_finished_answer_ends_the_loop(session):
    first, second = Gate(), Gate()

    async def meet(mine, other):
        mine.open()
        await other()
        return "ok"

    tools = {"a": lambda n: meet(first, second), "b": lambda n: meet(second, first)}
    model = Model(tools, system="Be brief")
    state = await run(session, model, "use a b")
    assert texts(state) == ["use a b", "a() b()", "ok", "ok", "re: use a b"]
    assert [window[0].text for window in model.windows] == ["Be brief"] * 2
    assert (await run(session, model)).messages == state.messages


async def test_a_session_with_nothing_to_answer_gives_no_window(session):
    await session.add_message(Message.system("Be brief"))
    assert texts(await run(session, Model(), " ")) == ["Be brief", " "]


async def test_steering_joins_at_the_next_step_and_queued_messages_stay(session):
    async def tool(n):
        await say(session, "later")
        await say(session, "instead", "steer")
        return "ok"

    state = await run(session, Model({"a": tool}), "use a")
    assert texts(state) == ["use a", "a()", "ok", "instead", "re: instead"]
    assert [message.text for message in state.inbox] == ["later"]


@pytest.mark.parametrize("how", ["steer", "add"])
async def test_a_message_that_came_during_the_answer_is_answered_too(session, how):
    async def speak():
        if how == "steer":
            await say(session, "and?", "steer")
        else:
            await session.add_message(Message.user("and?", id="and?"))

    state = await run(session, Model(before_end=speak), "hi")
    assert sorted(texts(state)) == ["and?", "hi", "re: and?", "re: hi"]


async def test_a_cut_reply_is_continued_and_the_request_stays_in_later_windows(session):
    await session.add_message(Message.user("hi"))
    await session.add_message(Message.assistant("Well,", interrupted=True))
    model = Model()
    await run(session, model)
    state = await run(session, model, "more")
    assert texts(state) == ["hi", "Well,", "re: hi", "more", "re: more"]
    first, second = model.windows
    assert "cut off" in first[2].text and second[:3] == first


async def test_the_answer_is_whole_however_often_it_was_cut(session):
    story = [
        (Message.user("Hi"), None),
        (Message.assistant("Hello."), "Hello."),
        (Message.assistant("It ", interrupted=True), None),
        (Message.assistant("is ", stop_reason="pause_turn"), None),
        (Message.assistant("4."), "It is 4."),
        (Message.system("Be brief."), "It is 4."),
        (Message.assistant("Also", interrupted=True), None),
        (Message.user("Stop. And 2 + 3?"), None),
        (Message.assistant("5."), "5."),
    ]
    assert (await session.snapshot()).answer is None
    for message, answer in story:
        await session.add_message(message)
        assert (await session.snapshot()).answer == answer


async def test_the_request_to_continue_counts_against_the_window(session):
    for message in (Message.user("a"), Message.assistant("b"), Message.user("c")):
        await session.add_message(message)
    await session.add_message(Message.assistant("d", interrupted=True))
    model = Model(window=MessageWindow(max_messages=4))
    await run(session, model)
    assert [message.text[:1] for message in model.windows[0]] == ["c", "d", "["]


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_provider_s_open_call_is_sent_back_only_after_a_pause(session, is_cut):
    search = OpaqueBlock("server_tool_use", extra={"id": "s1", "name": "web_search", "input": {}})
    ending = {"interrupted": True} if is_cut else {"stop_reason": "pause_turn"}
    await session.add_message(Message.user("hi"))
    await session.add_message(Message.assistant(["Looking", search], **ending))
    async with session.turn() as turn:
        window = await anext(turn.steps())
    assert (search in window[1].content, len(window)) == ((False, 3) if is_cut else (True, 2))
    if is_cut:
        check_anthropic(anthropic.to_request(window))


async def test_an_empty_reply_is_an_answer_but_a_failed_one_is_asked_for_again(session):
    rounds = 0
    async with session.turn() as turn:
        await turn.add_message(Message.user("hi"))
        async for _ in turn.steps():
            rounds += 1
            try:
                async with turn.reply():
                    1 / (rounds - 1)
            except ZeroDivisionError:
                continue
    assert rounds == 2


@pytest.mark.parametrize("is_cut", [False, True])
async def test_the_limit_on_steps_holds_across_turns(session, is_cut):
    async def forever(turn):
        async for _ in turn.steps({"a": tool}, max_steps=3):
            await turn.add_message(Message.assistant([ToolUseBlock("a")], interrupted=is_cut))
            if len(tool.inputs) == 1:
                break

    tool = Counted()
    await run(session, forever, "go")
    with pytest.raises(StepLimitError, match="max_steps=3"):
        await run(session, forever)
    assert (len(tool.inputs), (await session.snapshot()).status) == (3, "error")


async def test_an_approved_call_starts_while_another_is_still_running(bus, session):
    slow, asked = Counted(Gate()), Counted()
    await session.set_permissions(rules=[Rule("ask", "b")])
    bus.spawn(run, session, Model({"a": slow, "b": asked}), "use a b")
    state = await reached(session, lambda s: statuses(s) == {"a": "running", "b": "asking"})
    await session.approve(state.pending_calls[0].key)
    await reached(session, lambda s: statuses(s) == {"a": "running", "b": "success"})
    slow.gate.open()
    await reached(session, lambda s: texts(s)[-1] == "re: use a b")


async def test_an_outside_tool_is_waited_for_until_the_user_moves_on(bus, session):
    model = Model(outside=["pick"])
    bus.spawn(run, session, model, "use pick")
    (record,) = (await reached(session, lambda s: s.status == "waiting")).open_calls
    await session.cancel()
    assert texts(await run(session, model, "never mind"))[-1] == "re: never mind"
    await session.finish_tool(record.call.key, "late")
    assert texts(await run(session, model))[-2:] == ["re: never mind", "late"]


async def test_unknown_and_slow_tools_give_error_results(session):
    state = await run(session, Model({"a": Counted(Gate())}, timeout=0.01), "use a b")
    assert texts(state) == ["use a b", "a() b()", "unknown_tool", "timeout", "re: use a b"]


async def test_bad_arguments_fail_before_any_step(session):
    async with session.turn() as turn:
        for options in (
            {"tools": [len]},
            {"tools": {"a": 1}},
            {"retry_safe": ["a"]},
            {"retry_safe": "a"},
            {"tools": {"a": len}, "outside": ["a"]},
            {"window": 8000},
            {"max_steps": 0},
            {"timeout": -1},
        ):
            with pytest.raises(InvalidValueError, match=[*options][-1]):
                turn.steps(**options)
        async with turn.reply():
            with pytest.raises(MisuseError, match="end the reply"):
                await anext(turn.steps())
