"""What a rewind cuts off is kept, and comes back as it was."""

import pickle
import random

import pytest

from statebus import AppState, ImmutableState, Message, ToolUseBlock, Usage
from statebus.errors import InvalidValueError, NotFoundError
from statebus.events import BranchSwitched


def saying(*ids):
    state = AppState("s")
    say(state, *ids)
    return state


def say(state, *ids):
    for id in ids:
        make = Message.user if id.startswith("u") else Message.assistant
        state.add_message(make(f"text of {id}", id=id))


def ids(state):
    return [message.id for message in state.messages]


def test_alternatives_are_oldest_first_whichever_is_shown():
    state = saying("u1", "a1")
    for id in ("a2", "a3"):
        state.rewind("u1")
        say(state, id)
    state.switch_to("a2")
    assert ids(state) == ["u1", "a2"]
    assert [state.alternatives(id) for id in ("a1", "a2", "a3")] == [["a1", "a2", "a3"]] * 3
    assert (state.alternatives("u1"), state.alternatives(None)) == (["u1"], [])
    state.rewind("u1")
    assert state.alternatives(None) == ["a1", "a2", "a3"]


def test_a_switch_brings_back_what_led_to_a_message_and_what_followed_it():
    state = saying("u1", "a1", "u2", "a2")
    state.rewind("a1", drop=True)
    say(state, "a1b", "u2b")
    state.rewind("u1", drop=True)
    say(state, "u1c")
    heard = []
    state.subscribe(heard.append)
    state.switch_to("u2")
    assert ids(state) == ["u1", "a1", "u2", "a2"]
    assert [(type(e), e.message_id, e.after) for e in heard] == [(BranchSwitched, "u2", None)]
    state.switch_to("u1")  # It is there already.
    assert len(heard) == 1
    state.switch_to("a1b")
    assert (ids(state), heard[-1].after) == (["u1", "a1b", "u2b"], "u1")


@pytest.mark.parametrize("call", [AppState.switch_to, AppState.alternatives, AppState.regenerate])
def test_an_unknown_or_removed_message_is_refused(call):
    state = saying("u1", "a1")
    state.remove_message("a1")
    for id in ("a1", "never"):
        with pytest.raises(NotFoundError, match=f"no message '{id}'"):
            call(state, id)
    with pytest.raises(InvalidValueError, match="message_id"):
        call(state, 5)


def test_a_reset_forgets_the_branches():
    state = saying("u1", "a1")
    state.rewind("u1", drop=True)
    state.reset()
    assert state.alternatives(None) == []


def test_an_id_that_is_used_again_names_its_latest_message():
    state = saying("u1", "a1")
    state.rewind("u1", drop=True)
    say(state, "u1", "a2")
    assert state.alternatives("u1") == ["u1"]
    state.rewind("u1", drop=True)
    state.switch_to("u1")
    assert ids(state) == ["u1", "a2"]
    state.switch_to("a1")
    assert ids(state) == ["u1", "a1"]


def test_results_pins_and_usage_come_back_and_nothing_is_counted_twice():
    state = saying("u1")
    state.add_message(Message.assistant(ToolUseBlock("pay"), id="a1", usage=Usage(10, 2)))
    (call,) = state.pending_calls
    state.finish_tool(call, "paid")
    state.pin_message("a1")
    before = state.snapshot()
    state.rewind("u1")
    assert (dict(state.tool_calls), state.pinned) == ({}, [])
    state.switch_to("a1")
    for name in ("usage", "token_count", "tokens_by_role", "pinned", "current_turn", "open_calls"):
        assert getattr(state, name) == getattr(before, name)
    assert dict(state.tool_calls) == dict(before.tool_calls)
    assert state.tool_calls[call.key].outcome == "success"


def test_a_call_stays_finished_while_its_result_is_on_another_branch():
    state = saying("u1")
    state.add_message(Message.assistant(ToolUseBlock("pay"), id="a1"))
    (call,) = state.pending_calls
    state.add_message(Message.tool_result(call, "paid", id="r1"))
    state.rewind("a1")
    assert state.pending_calls == []
    state.switch_to("r1")
    assert (state.open_calls, state.tool_calls[call.key].result_message_id) == ([], "r1")


def test_an_approval_does_not_outlive_its_branch():
    state = saying("u1")
    state.add_message(Message.assistant([ToolUseBlock("pay"), ToolUseBlock("look")], id="a1"))
    pay, look = state.pending_calls
    state.approve(pay)
    state.rewind("u1")
    state.switch_to("a1")
    assert (state.tool_calls[pay.key].outcome, state.pending_calls) == ("not_run", [look])


def test_regenerating_goes_back_to_the_question_of_that_answer():
    state = saying("u1", "a1", "u2", "a2")
    assert state.regenerate().id == state.run_id == "u2"
    assert state.regenerate("a1").id == state.run_id == "u1"
    assert (ids(state), state.alternatives(None)) == (["u1"], ["a1"])
    with pytest.raises(InvalidValueError, match="no question to answer again"):
        saying("a1").regenerate()


def test_an_event_that_misplaces_its_branch_is_refused():
    state = saying("u1", "a1")
    state.rewind("u1")
    for wrong in (("a1", None), ("u1", None), ("never", "u1")):
        with pytest.raises(InvalidValueError, match="does not fit"):
            state.snapshot().apply(BranchSwitched(*wrong, session_id="s", seq=state.seq + 1))


class Tree:
    """The same rules, said another way: each message has a parent and a latest successor."""

    def __init__(self):
        self.parent, self.next = {}, {None: None}

    def path(self):
        found, id = [], self.next[None]
        while id is not None:
            found.append(id)
            id = self.next[id]
        return found

    def add(self, id):
        parent = self.parent[id] = [None, *self.path()][-1]
        self.next[parent], self.next[id] = id, None

    def rewind(self, id, drop):
        self.next[self.parent[id] if drop else id] = None

    def switch_to(self, id):
        while id is not None:
            self.next[self.parent[id]] = id
            id = self.parent[id]

    def remove(self, id):
        parent = self.parent.pop(id)
        self.next[parent] = self.next.pop(id)
        self.parent = {child: parent if of == id else of for child, of in self.parent.items()}

    def children(self, parent):
        return [child for child, of in self.parent.items() if of == parent]


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_changes_agrees_with_a_plain_tree(seed):
    rng, state, tree, log = random.Random(seed), AppState("s"), Tree(), []
    state.subscribe(log.append)
    for step in range(120):
        roll, path = rng.random(), tree.path()
        if roll < 0.5 or not path:
            say(state, id := f"{rng.choice('ua')}{step}")
            tree.add(id)
        elif roll < 0.7:
            state.rewind(id := rng.choice(path), drop=(drop := roll < 0.6))
            tree.rewind(id, drop)
        elif roll < 0.9:
            state.switch_to(id := rng.choice([*tree.parent]))
            tree.switch_to(id)
        else:
            state.remove_message(id := rng.choice(path))
            tree.remove(id)
        assert ids(state) == tree.path()
        for id in rng.sample([*tree.parent], min(5, len(tree.parent))):
            assert state.alternatives(id) == tree.children(tree.parent[id])
        assert state.alternatives(None) == tree.children([None, *tree.path()][-1])
        fresh = saying(*tree.path())
        assert state.tokens_by_role == fresh.tokens_by_role
        assert state.current_turn == fresh.current_turn
    folded = ImmutableState("s")
    for event in log:
        folded = folded.apply(event)
    copy = pickle.loads(pickle.dumps(folded))
    assert copy == state
    assert [*map(copy.alternatives, tree.parent)] == [*map(state.alternatives, tree.parent)]
