import gc
import logging

import pytest

from statebus import AppState, Message, ToolUseBlock, events, signals
from statebus.errors import FeedbackLoopError, InvalidValueError, MisuseError
from statebus.events import MessageAdded, VariableChanged


def broken(*args, **kwargs):
    raise ValueError("broken")


def test_a_subscription_filters_by_class_and_ends_when_closed():
    state, seen = AppState("s"), []
    with state.subscribe(seen.append, MessageAdded):
        state.set_variable("a", 1)
        state.add_message(Message.user("heard"))
    state.add_message(Message.user("not heard"))
    assert [event.message.text for event in seen] == ["heard"]


def test_one_that_raises_is_reported_and_stays_subscribed():
    failures, before, after = [], [], []
    state = AppState("s", on_error=lambda error, event: failures.append((str(error), event.seq)))
    for handler in (before.append, broken, after.append):
        state.subscribe(handler)
    state.set_variable("a", 1)
    state.reset()
    assert [event.seq for event in before] == [event.seq for event in after] == [1, 2]
    assert failures == [("broken", 1), ("broken", 2)]


def test_an_on_error_that_raises_is_logged_once(caplog):
    state = AppState("s", on_error=broken)
    state.subscribe(broken)
    with caplog.at_level(logging.ERROR, "statebus"):
        state.set_variable("a", 1)
    assert [record.getMessage() for record in caplog.records] == [
        "on_error failed",
        "broken failed on variable_changed 1 of session 's'",
    ]


def test_everyone_sees_an_event_before_the_answer_to_it():
    state, first, last = AppState("s"), [], []
    state.subscribe(lambda event: first.append(event.type))
    state.subscribe(lambda event: state.set_variable("seen", event.seq), MessageAdded)
    state.add_message(Message.assistant([ToolUseBlock("f", id="c")]))
    state.subscribe(lambda event: last.append(event.type))
    state.add_message(Message.tool_result("c", "ok"))
    assert first[2:] == last == ["message_added", "tool_executed", "variable_changed"]


@pytest.mark.parametrize("writes", [1, 2])
def test_a_handler_that_feeds_itself_is_stopped_and_named(writes):
    failures = []
    state = AppState("s", on_error=lambda error, event: failures.append(error))

    def echo(event):
        for _ in range(writes):
            state.set_variable("n", event.seq)

    subscription = state.subscribe(echo, VariableChanged)
    state.set_variable("n", 0)
    assert [type(error) for error in failures] == [FeedbackLoopError]
    assert "echo" in str(failures[0])
    subscription.close()
    state.set_variable("n", "works")
    assert state.variables["n"] == "works"


def test_misplaced_arguments_are_refused():
    async def handler(event): ...

    state = AppState("s")
    with pytest.raises(MisuseError, match=r"bus\.subscribe"):
        state.subscribe(handler)
    with pytest.raises(InvalidValueError, match=r"class from statebus\.events"):
        state.subscribe(print, "message_added")
    with pytest.raises(InvalidValueError, match="before the event classes"):
        state.subscribe(MessageAdded)


def test_every_event_type_has_a_signal():
    types = {getattr(events, name).type for name in set(events.__all__) - {"Event", "UnknownEvent"}}
    assert {getattr(signals, name).name for name in types} == types


def test_signals_follow_subscriptions_and_isolate_failures():
    order, failures = [], []
    state, other = AppState("s", on_error=lambda *args: failures.append(args)), AppState("other")

    def receiver(sender, event):
        order.append((sender.session_id, event.key))

    signal = signals.variable_changed
    with signal.connected_to(broken, state), signal.connected_to(receiver, state):
        state.subscribe(lambda event: order.append("subscription"))
        state.set_variable("heard", 1)
        other.set_variable("another sender", 1)
        with signal.muted():
            state.set_variable("muted", 1)
    assert order == ["subscription", ("s", "heard"), "subscription"]
    assert len(failures) == 1


def test_a_signal_holds_its_receiver_weakly():
    state, seen = AppState("s"), []

    def receiver(sender, event):
        seen.append(event.seq)

    signals.state_reset.connect(receiver, sender=state)
    state.reset()
    del receiver
    gc.collect()
    state.reset()
    assert seen == [1]
