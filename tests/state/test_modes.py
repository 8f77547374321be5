import copy
import dataclasses
import functools
import pickle
import tracemalloc

import pytest

from statebus import AppState, ImmutableState, Message, TextBlock, ToolUseBlock, Usage
from statebus.errors import (
    DuplicateMessageError,
    InvalidValueError,
    MisuseError,
    ToolStateError,
)
from statebus.events import Event


def recorded():
    state, events = AppState("s"), []
    state.subscribe(events.append)
    return state, events


def converse(state):
    call = ToolUseBlock("search", {"q": "otters"})
    state.add_message(Message.system("Be brief"))
    state.add_message(Message.user("Hello"))
    state.add_message(Message.assistant([TextBlock("Looking"), call], usage=Usage(9, 2)))
    state.add_message(Message.tool_result(call.id, "3 hits"))
    state.set_variable("city", "Oslo")


def test_changes_are_numbered_events():
    state, events = recorded()
    converse(state)
    assert [(event.seq, event.type) for event in events] == list(
        enumerate([*["message_added"] * 4, "tool_executed", "variable_changed"], 1)
    )
    assert (events[4].call.name, events[4].result.content) == ("search", "3 hits")
    assert state.token_count == sum(event.tokens for event in events[:4])
    assert (state.seq, state.current_turn, len(state.messages)) == (6, 1, 4)


def test_folding_the_events_gives_the_same_state():
    state, events = recorded()
    converse(state)
    state.reset()
    converse(state)
    assert functools.reduce(ImmutableState.apply, events, ImmutableState("s")) == state


def test_folding_uses_the_recorded_tokens_and_not_the_counter():
    state, events = AppState("s", count_tokens=lambda message: 1000), []
    state.subscribe(events.append)
    state.add_message(Message.user("Hi"))
    assert ImmutableState("s").apply(events[0]).token_count == 1000


def test_an_event_out_of_order_is_refused():
    state, events = recorded()
    converse(state)
    with pytest.raises(InvalidValueError, match="at seq 0, so event 2 is not next"):
        ImmutableState("s").apply(events[1])


def test_an_immutable_state_never_changes():
    state, _ = recorded()
    converse(state)
    old = state.snapshot()
    left, right = old.add_message(Message.user("left")), old.add_message(Message.user("right"))
    state.reset()
    assert (len(old.messages), old.variables) == (4, {"city": "Oslo"})
    assert (left.messages[-1].text, right.messages[-1].text) == ("left", "right")
    assert old.evolve(lambda draft: draft.set_variable("n", 1)).variables["n"] == 1
    assert old.delete_variable("city").variables == old.reset().variables == {}
    assert pickle.loads(pickle.dumps(old)) == copy.deepcopy(old) == old


def test_a_draft_refuses_changes_once_evolve_has_returned():
    drafts = []
    new = ImmutableState("s").evolve(drafts.append)
    with pytest.raises(MisuseError, match="has ended"):
        drafts[0].set_variable("n", 1)
    assert new.seq == 0


def test_what_is_read_cannot_be_assigned():
    state = AppState("s")
    for name in ("seq", "messages", "variables", "token_count", "current_turn"):
        with pytest.raises(AttributeError):
            setattr(state, name, 1)
    with pytest.raises(TypeError, match="set_variable"):
        state.variables["a"] = 1
    with pytest.raises(TypeError, match="frozen"):
        state.messages.append(Message.user("x"))


def test_variables_keep_the_order_of_adding():
    state, events = recorded()
    for key in "abc":
        state.set_variable(key, 0)
    state.set_variable("a", 1)
    state.delete_variable("b")
    state.delete_variable("never there")
    state.set_variable("b", 2)
    assert list(state.variables.items()) == [("a", 1), ("c", 0), ("b", 2)]
    assert [event.deleted for event in events] == [False] * 4 + [True, False]


def test_a_reset_keeps_only_seq_and_metadata():
    state, _ = recorded()
    converse(state)
    state.set_metadata(user="u1")
    state.add_task("a task")
    state.reset()
    assert (state.seq, state.metadata) == (9, {"user": "u1"})
    assert not (state.messages or state.variables or state.tasks or state.tool_calls)
    assert (state.token_count, state.current_turn, state.usage) == (0, 0, Usage())


def test_adding_a_message_again_does_nothing_unless_it_differs():
    state, events = recorded()
    for _ in range(2):
        state.add_message(Message.assistant([ToolUseBlock("f", id="c")], id="m"))
        state.add_message(Message.tool_result("c", "ok", id="r"))
    with pytest.raises(DuplicateMessageError, match="'m' with other content"):
        state.add_message(Message.assistant("other", id="m"))
    assert len(events) == 3


def test_a_result_answers_the_nearest_message_and_the_first_call_in_it():
    state, events = recorded()
    state.add_message(Message.assistant([ToolUseBlock("old", id="c")]))
    state.add_message(Message.assistant([ToolUseBlock("one", id="c"), ToolUseBlock("two", id="c")]))
    for _ in range(3):
        state.add_message(Message.tool_result("c", "ok"))
    assert [e.call.name for e in events if e.type == "tool_executed"] == ["one", "two", "old"]
    with pytest.raises(ToolStateError, match="answers no open call"):
        state.add_message(Message.tool_result("c", "again"))


def test_one_stray_result_refuses_the_whole_message():
    state, _ = recorded()
    state.add_message(Message.assistant([ToolUseBlock("f", id="c")]))
    results = [Message.tool_result(id, "ok").content[0] for id in ("c", "stray")]
    with pytest.raises(ToolStateError, match="'stray'"):
        state.add_message(Message.user(results))
    assert (state.seq, len(state.pending_calls)) == (1, 1)


def test_spend_adds_up_while_the_context_size_does_not():
    within = {"input_tokens": 100_000, "input_tokens_details": {"cached_tokens": 90_000}}
    beside = {"input_tokens": 10_000, "cache_read_input_tokens": 90_000}
    state = AppState("s")
    for usage in [within, beside] * 6:
        state.add_message(Message.assistant("ok", usage=usage))
        assert state.context_size == 100_000
    assert state.usage.input_tokens == 1_200_000
    assert state.token_count < 100


def test_a_kept_version_costs_the_same_memory_at_any_size():
    def bytes_a_version(size):
        state = AppState("s")
        for number in range(size):
            state.add_message(Message.user("x", id=str(number)))
            state.set_variable(str(number), 0)
        base, message = state.snapshot(), Message.user("new")
        tracemalloc.start()
        kept = [base.add_message(message).set_variable("7", n) for n in range(200)]
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return used / len(kept)

    assert bytes_a_version(20_000) < 2 * bytes_a_version(200)


def test_an_event_whose_fields_would_be_lost_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Noted(Event):
        type = "test.dataclass"
        note: str

    with pytest.raises(InvalidValueError, match=r"attrs\.frozen"):
        AppState("s").emit(Noted("lost"))
