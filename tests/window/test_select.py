import pytest

from statebus import (
    AppState,
    ImageBlock,
    Message,
    MessageWindow,
    OpaqueBlock,
    StateBus,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    estimate_tokens,
)
from statebus.errors import InvalidValueError, WindowTooSmallError
from tests.window.checker import check


def state_of(*messages, **options):
    state = AppState("s", **options)
    for message in messages:
        state.add_message(message)
    return state


def user(id):
    return Message.user(id, id=id)


def said(id, *blocks):
    return Message.assistant([*blocks, id], id=id)


def calls(id, *blocks):
    return Message.assistant([*blocks, ToolUseBlock("f", id=f"call_{id}")], id=id)


def answer(id, content="ok"):
    return Message.tool_result(f"call_{id}", content, id=f"{id}r")


def chat(turns):
    return [message for n in range(turns) for message in (user(f"u{n}"), said(f"a{n}"))]


def ids(window):
    return [message.id for message in window]


def signed(window):
    kinds = ("thinking", "redacted_thinking")
    return [m.id for m in window if any(block.type in kinds for block in m.content)]


THOUGHT = ThinkingBlock("hmm", "signature")


def test_a_valid_history_that_fits_is_sent_as_it_is():
    both = Message.user([*answer("a").content, TextBlock("and now this")])
    state = state_of(Message.system("Be brief"), user("u"), calls("a", THOUGHT), both, said("b"))
    assert MessageWindow().select(state) == list(state.messages)


def test_the_newest_messages_that_fit_start_at_a_user_message():
    assert ids(MessageWindow(5).select(state_of(*chat(9)))) == ["u7", "a7", "u8", "a8"]


def test_the_token_limit_uses_the_states_counter():
    state = state_of(*chat(9), count_tokens=lambda message: 100)
    assert len(MessageWindow(None, 650).select(state)) == 6


def test_the_system_prompt_is_outside_both_limits():
    state = state_of(Message.system("stored " * 500), *chat(3))
    window = MessageWindow(2, 30)
    assert [m.text[:6] for m in window.select(state)] == ["stored", "u2", "a2"]
    assert [m.text for m in window.select(state, system="given")] == ["given", "u2", "a2"]
    assert window.select(state, system="given") == window.select(state, system="given")


def test_a_turn_that_is_too_long_keeps_its_user_message_and_newest_steps():
    steps = [message for n in "abcd" for message in (calls(n), answer(n))]
    window = MessageWindow(6).select(state_of(*chat(1), user("u"), *steps))
    assert ids(window) == ["u", "c", "cr", "d", "dr"]


def test_a_pinned_result_brings_its_call():
    state = state_of(user("u"), calls("a"), answer("a"), *chat(5))
    state.pin_message("u")
    state.pin_message("ar")
    assert ids(MessageWindow(5).select(state)) == ["u", "a", "ar", "u4", "a4"]


def test_results_go_directly_after_their_call():
    state = state_of(user("u"), calls("a"), user("hurry"), answer("a"))
    assert ids(MessageWindow().select(state)) == ["u", "a", "ar", "hurry"]


@pytest.mark.anyio
async def test_a_message_sent_while_a_reply_streams_comes_after_its_results():
    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(user("u"))
        async with turn.reply(id="a") as reply:
            await reply.tool_call("f", id="call_a")
            await turn.session.add_message(user("meanwhile"))
        await turn.add_message(answer("a"))
        assert ids(MessageWindow().select(await turn.snapshot())) == ["u", "a", "ar", "meanwhile"]


def test_an_open_call_gets_a_stand_in_in_the_window_only():
    state = state_of(user("u"), calls("a"))
    (result,) = MessageWindow().select(state)[-1].content
    assert (result.tool_use_id, result.is_error) == ("call_a", True)
    assert (len(state.messages), len(state.pending_calls)) == (2, 1)


def test_blank_text_is_dropped():
    state = state_of(user("u"), calls("a", TextBlock("\n\n")), answer("a"), Message.assistant(" "))
    window = MessageWindow().select(state)
    assert [[block.type for block in m.content] for m in window[1:]] == [
        ["tool_use"],
        ["tool_result"],
    ]


def test_signed_thinking_goes_once_the_past_is_trimmed_or_edited():
    redacted = OpaqueBlock("redacted_thinking", extra={"data": "x"})
    state = state_of(user("u"), said("a", THOUGHT), user("v"), said("b", redacted), user("w"))
    assert signed(MessageWindow().select(state)) == ["a", "b"]
    assert signed(MessageWindow(3).select(state)) == []
    state.replace_message("v", "edited")
    assert signed(MessageWindow().select(state)) == ["a"]


def test_an_unfinished_tool_loop_keeps_its_thinking():
    loop = [calls("b", THOUGHT), answer("b"), calls("c"), answer("c"), calls("d"), answer("d")]
    state = state_of(*chat(2), user("u"), said("a", THOUGHT), user("v"), *loop)
    assert signed(MessageWindow(9).select(state)) == ["b"]
    assert ids(MessageWindow(5).select(state)) == ["v", "b", "br", "d", "dr"]


def test_an_oversized_result_is_shortened_with_a_mark():
    huge = "start " + "filler " * 50_000 + "end"
    state = state_of(user("u"), calls("a"), answer("a", huge))
    window = MessageWindow(max_tokens=1000).select(state)
    text = window[-1].content[0].content
    assert text.startswith("start ") and text.endswith("end") and "characters left out" in text
    assert 150 < estimate_tokens(window[-1]) <= 250
    assert state.messages[-1].content[0].content == huge


def test_old_images_are_left_out_with_a_mark():
    image = ImageBlock(data=b"png", media_type="image/png")
    state = state_of(Message.user([image]), said("a"), Message.user([image, image]))
    first, _, latest = MessageWindow(max_images=1).select(state)
    assert (first.text, latest.content) == ("[image left out]", (image, image))


def test_more_parallel_results_than_messages_allowed_share_one_message():
    message = Message.assistant([ToolUseBlock("f") for _ in range(60)])
    results = [Message.tool_result(call, "ok") for call in message.tool_calls]
    window = MessageWindow().select(state_of(user("u"), message, *results))
    check(window, 50)
    assert len(window[-1].content) == 60


def test_a_minimum_that_cannot_fit_says_by_how_much():
    state = state_of(*chat(2), Message.user("word " * 400))
    needed = estimate_tokens(state.messages[-1])
    with pytest.raises(WindowTooSmallError, match=f"{needed - 100} more than") as caught:
        MessageWindow(max_tokens=100).select(state)
    assert len(MessageWindow(max_tokens=100 + caught.value.excess).select(state)) == 1


@pytest.mark.parametrize("limits", [(40, None), (None, 200), (40, 200)])
def test_trimming_in_large_steps_keeps_the_start_for_many_turns(limits):
    state, starts = AppState("s"), {None: set(), 0.5: set()}
    for message in chat(120):
        state.add_message(message)
        for trim_by, seen in starts.items():
            window = MessageWindow(*limits, trim_by=trim_by).select(state)
            check(window, *limits)
            seen.add(window[0].id)
    assert len(starts[0.5]) * 4 < len(starts[None])


@pytest.mark.parametrize(
    "options",
    [{"max_messages": 0}, {"max_tokens": -1}, {"max_tokens": 1.5}, {"trim_by": 1.0}],
    ids=str,
)
def test_a_senseless_limit_is_refused(options):
    with pytest.raises(InvalidValueError, match=next(iter(options))):
        MessageWindow(**options)


def test_a_short_answer_after_a_long_turn_is_not_sent_alone():
    steps = [message for n in range(30) for message in (calls(f"s{n}"), answer(f"s{n}"))]
    state = state_of(*chat(2), user("task"), *steps, said("shall_i"), user("yes"))
    window = MessageWindow(8).select(state)
    assert ids(window) == ["task", "s28", "s28r", "s29", "s29r", "shall_i", "yes"]


def test_a_message_in_the_middle_of_a_loop_costs_it_neither_task_nor_thinking():
    steps = [message for n in "bcdef" for message in (calls(n), answer(n))]
    state = state_of(user("task"), calls("a", THOUGHT), answer("a"), *steps, user("hurry"))
    window = MessageWindow(8).select(state)
    assert (ids(window), signed(window)) == (
        ["task", "a", "ar", "e", "er", "f", "fr", "hurry"],
        ["a"],
    )


@pytest.mark.anyio
async def test_a_message_sent_after_the_window_was_chosen_comes_after_the_reply():
    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(user("u"))
        await turn.snapshot()
        await turn.session.add_message(user("unseen"))
        async with turn.reply(id="a") as reply:
            await reply.text("An answer to u")
        assert ids(MessageWindow().select(await turn.snapshot())) == ["u", "a", "unseen"]
