"""The saver alone: the same state as LangGraph's own, and what the transcript shows of it."""

import asyncio
import random
import subprocess
import sys
from typing import Annotated, TypedDict

import pytest

pytest.importorskip("langchain")

from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
)
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send, interrupt

from statebus import Plugin, StateBus, Usage, guard
from statebus.errors import InvalidValueError, RefusedError, SetupError
from statebus.integrations.langgraph import StateBusSaver, _threads, live
from tests.integrations.langgraph.driver import agent_of, said
from tests.integrations.langgraph.support import (
    Chat,
    DeltaChat,
    PlainChat,
    S,
    echo,
    line,
    record_bytes,
    say,
    texts,
    whole_log,
)

both_channels = pytest.mark.parametrize("schema", [Chat, DeltaChat])


def past(graph):
    return [
        (one.values, one.next, one.metadata["source"], [i.value for i in one.interrupts])
        for one in graph.get_state_history(S)
    ]


def after(graph, count):
    """Return the config of the first checkpoint that has this many messages."""
    found = [s for s in graph.get_state_history(S) if len(s.values.get("messages", ())) == count]
    return found[-1].config


def travel(graph):
    for text in ("one", "two", "three"):
        say(graph, text)
    latest = graph.get_state(S).config
    say(graph, "other", after(graph, 2))
    graph.invoke(None, after(graph, 3))
    say(graph, "back", latest)


def edit(graph):
    for text in ("one", "two"):
        say(graph, text)
    graph.update_state(S, {"messages": [HumanMessage("uno", id="one")]})
    graph.update_state(S, {"messages": [RemoveMessage("two")], "notes": [{"a": (1, b"x" * 999)}]})
    graph.invoke(
        None, graph.update_state(after(graph, 1), {"messages": [HumanMessage("I", id="one")]})
    )
    graph.update_state(S, {"messages": Overwrite([HumanMessage("anew", id="anew")])})
    say(graph, "more")


def at_exit(graph):
    for number in range(7):
        say(graph, f"word {number}", durability="exit" if number % 3 else "sync")


def odd_messages(graph):
    call = {"name": "look", "args": {"a": [1.5, True, None], "$quote": 1}, "id": "c"}
    image = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    messages = [
        HumanMessage(["plain", {"type": "text", "text": "a\0b"}, image], id="x" * 300, name="Al"),
        AIMessage([thought], tool_calls=[call], id="a", unknown_field=1),
        ToolMessage("seen", tool_call_id="c", artifact={"at": (1, 2)}, id="t"),
        ToolMessage("again", tool_call_id="c", id="u"),
        ToolMessage("orphan", tool_call_id="none", status="error", id="v"),
        AIMessage("", id="empty"),
        ChatMessage("Why?", role="critic", id="w"),
    ]
    graph.invoke({"messages": messages}, S)
    say(graph, "more")


@both_channels
@pytest.mark.parametrize("story", [travel, edit, at_exit, odd_messages])
def test_every_checkpoint_is_as_with_langgraphs_own_saver(path, schema, story):
    ours, theirs = (line(schema, echo).compile(s) for s in (StateBusSaver(path), InMemorySaver()))
    story(ours), story(theirs)
    assert past(ours) == past(theirs)
    ours.checkpointer.close()
    assert past(line(schema, echo).compile(StateBusSaver(path))) == past(theirs)


@both_channels
def test_subgraphs_sends_and_interrupts_are_as_with_langgraphs_own_saver(path, session, schema):
    def ask(state):
        answer = interrupt({"about": state["messages"][-1]})
        return {"messages": [AIMessage(answer, id=answer)]}

    def run(saver):
        builder = line(schema, line(Chat, echo, ask).compile())
        builder.add_node("count", lambda given: {"notes": [given["n"], given["messages"][0].text]})
        builder.add_conditional_edges(
            "n0", lambda s: [Send("count", {**s, "n": n}) for n in (1, 2)]
        )
        graph, seen = builder.compile(saver), []
        for text in ("one", "two"):
            seen.append(say(graph, text)["__interrupt__"][0].value)
            seen.append(graph.get_state(S, subgraphs=True).tasks[0].state.values)
            seen.append(graph.invoke(Command(resume=f"yes to {text}"), S))
        return seen, past(graph)

    assert run(StateBusSaver(path)) == run(InMemorySaver())
    heard = "Heard 3 letters"
    assert texts(session) == ["one", heard, "yes to one", "two", heard, "yes to two"]
    assert session.snapshot().usage == Usage(6, 4)


@both_channels
def test_time_travel_shows_as_a_branch_and_counts_no_usage_again(path, session, schema):
    graph = line(schema, echo).compile(StateBusSaver(path))
    for text in ("a", "bb"):
        say(graph, text)
    latest = graph.get_state(S).config
    say(graph, "ccc", after(graph, 2))
    assert texts(session) == ["a", "Heard 1 letters", "ccc", "Heard 3 letters"]
    assert session.snapshot().alternatives("ccc") == ["bb", "ccc"]
    say(graph, "dddd", latest)
    assert texts(session)[::2] == ["a", "bb", "dddd"]
    assert session.snapshot().usage == Usage(12, 8)


@both_channels
def test_the_chat_stays_when_the_graph_removes_or_summarises_it(path, session, schema):
    graph = line(schema, echo).compile(StateBusSaver(path))
    say(graph, "a")
    kept = say(graph, "bb")["messages"][2:]
    summary = HumanMessage("So far", id="summary")
    graph.update_state(S, {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), summary, *kept]})
    graph.update_state(S, {"messages": [HumanMessage("BB", id="bb")]})
    for text in ("ccc", "dddd"):
        output = say(graph, text)
    assert [message.text for message in output["messages"][:2]] == ["So far", "BB"]
    assert texts(session)[::2] == ["a", "BB", "ccc", "dddd"]


def test_a_message_that_is_changed_in_place_is_stored_and_reads_are_copies(path):
    def shout(state):
        state["messages"][0].additional_kwargs.setdefault("seen", []).append(1)
        return echo(state)

    graph = line(Chat, shout).compile(StateBusSaver(path))
    say(graph, "a", durability="sync"), say(graph, "b", durability="sync")
    graph.get_state(S).values["messages"][0].additional_kwargs["seen"].append("mine")
    assert graph.get_state(S).values["messages"][0].additional_kwargs == {"seen": [1, 1]}
    assert graph.get_state(after(graph, 2)).values["messages"][0].additional_kwargs == {"seen": [1]}


@both_channels
def test_no_record_repeats_a_message_and_each_step_adds_the_same(path, session, schema):
    graph, sizes = line(schema, lambda s: {"messages": echo(s)["messages"]}), []
    graph = graph.compile(StateBusSaver(path))
    for number in range(45):
        say(graph, f"{number:08} is a long question")
        if number % 15 == 14:
            sizes.append(len(record_bytes(session)))
    assert b"long question" not in record_bytes(session) and b"Heard" not in record_bytes(session)
    assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])
    assert texts(session)[1::2] == ["Heard 27 letters"] * 45


def test_messages_with_no_ids_are_shown_and_erased(path, session):
    reply = {"role": "assistant", "content": "Yes"}
    graph = line(PlainChat, lambda state: {"messages": [reply]}).compile(StateBusSaver(path))
    for text in ("hi", "hi", "hunter2"):
        graph.invoke(said(text), S)
    assert texts(session) == ["hi", "Yes", "hi", "Yes", "hunter2", "Yes"]
    session.erase(session.snapshot().messages[4].id)
    messages = graph.invoke({"messages": [("user", "on")]}, S)["messages"]
    assert messages[3:6] == [
        reply,
        {"role": "user", "content": "[This message was erased.]"},
        reply,
    ]
    assert texts(session)[3:] == ["Yes", "", "Yes", "on", "Yes"]
    assert "hunter2" not in whole_log(session)


@both_channels
def test_erasing_reaches_input_sends_interrupts_and_subgraphs(path, session, schema):
    def hand_on(state):
        return Send("ask", {"text": state["messages"][-1].text})

    builder = line(schema, line(Chat, echo).compile())
    builder.add_node("ask", lambda given: {"notes": [interrupt(given["text"])]})
    graph = builder.add_conditional_edges(START, hand_on).compile(StateBusSaver(path))
    graph.invoke(said("hunter2"), S)
    notes = graph.invoke(Command(resume="kept"), S)["notes"]
    graph.update_state(
        S, {"messages": [HumanMessage("hunter2!", id=session.snapshot().messages[0].id)]}
    )
    session.erase(session.snapshot().messages[0].id)
    assert "hunter2" not in whole_log(session) + repr(past(graph))
    output = say(graph, "on")
    assert output["messages"][0].text == "[This message was erased.]"
    assert output["notes"][: len(notes)] == notes and "kept" in notes
    assert texts(session) == ["", "Heard 7 letters", "on", "Heard 2 letters"]


def test_an_erased_call_and_result_keep_their_pairing(path, session, script):
    agent = agent_of(script, checkpointer=StateBusSaver(path))
    agent.invoke(said("weather"), S)
    for message in session.snapshot().messages[1:]:
        session.erase(message.id)
    agent.invoke(said("Hi"), S)
    assert "Oslo" not in whole_log(session)
    kinds = [kind for kind, _ in script.requests[-1]]
    assert kinds == ["user", "assistant", "call", "result", "assistant", "user"]


@both_channels
def test_pruning_frees_space_and_the_thread_goes_on(path, session, schema):
    ours, theirs = (line(schema, echo).compile(s) for s in (StateBusSaver(path), InMemorySaver()))
    for number in range(12):
        config = {**S, "metadata": {"run_id": f"run {number}"}}
        say(ours, f"word {number}", config), say(theirs, f"word {number}", config)
    size = len(record_bytes(session))
    StateBusSaver(path).delete_for_runs([f"run {number}" for number in range(1, 11, 2)])
    assert len(past(ours)) == 21 and all(one in past(theirs) for one in past(ours))
    assert len(record_bytes(session)) < size
    StateBusSaver(path).prune(["s"])
    assert past(ours) == past(theirs)[:1] and len(record_bytes(session)) < size / 3
    assert say(ours, "more") == say(theirs, "more") and len(texts(session)) == 26


def test_savers_see_each_others_writes_and_forget_old_threads(path, session, monkeypatch):
    monkeypatch.setattr(_threads, "_MAX_THREADS", 2)
    one, two = (line(Chat, echo).compile(StateBusSaver(path)) for _ in range(2))
    say(one, "a"), say(two, "b")
    session.replace_message("a", "edited")
    assert [m.text for m in say(one, "c")["messages"][::2]] == ["edited", "b", "c"]
    for forget in (session.reset, session.delete):
        forget()
        assert len(say(one, "a")["messages"]) == 2 and texts(session) == ["a", "Heard 1 letters"]
    for number in range(4):
        say(one, "a", {"configurable": {"thread_id": number}})
    assert len(one.checkpointer._threads._threads) == 2


@pytest.mark.parametrize("thread_id", ["x" * 300, "a\0b", "a/b c"], ids=["long", "nul", "slash"])
def test_any_thread_id_works(path, thread_id):
    saver, config = StateBusSaver(path), {"configurable": {"thread_id": thread_id}}
    graph = line(Chat, echo).compile(saver)
    say(graph, "a", config)
    saver.copy_thread(thread_id, thread_id + "2")
    listed = {one.config["configurable"]["thread_id"] for one in saver.list(None)}
    assert listed == {thread_id, thread_id + "2"}
    assert len(say(graph, "b", {"configurable": {"thread_id": thread_id + "2"}})["messages"]) == 4


class Flip:
    def encrypt(self, plain):
        return "flip", bytes(byte ^ 255 for byte in plain)

    def decrypt(self, name, secret):
        return self.encrypt(secret)[1]


def test_an_encrypting_serde_leaves_no_plain_text_and_live_refuses_it(path, session, script):
    saver = StateBusSaver(path, serde=EncryptedSerializer(Flip()))
    agent = agent_of(script, checkpointer=saver)
    for text in ("hunter2", "weather", "pay"):
        output = agent.invoke(said(text), {**S, "metadata": {"note": "hunter2"}})
    assert agent.get_state(S).values["messages"] == output["messages"]
    assert not any(word in whole_log(session) for word in ("hunter2", "Oslo", "amount"))
    assert not texts(session)
    with pytest.raises(SetupError, match="plain text"):
        live(agent, path)


class Strict(Plugin):
    @guard
    def check(self, session_id, message):
        if "forbidden" in message.text:
            raise RefusedError("not here")
        return message.replace(content="[hidden]") if "hunter2" in message.text else None


def test_nothing_is_stored_of_what_a_guard_refuses_or_redacts(path, session):
    saver = StateBusSaver(StateBus(path, plugins=[Strict()]))
    graph = line(Chat, echo).compile(saver)
    try:
        with pytest.raises(RefusedError):
            say(graph, "This is forbidden")
        say(graph, "My word is hunter2")
        assert asyncio.run(graph.ainvoke(said("on"), S))["messages"][0].text == "[hidden]"
    finally:
        saver.close()
    assert "hunter2" not in whole_log(session) and "forbidden" not in whole_log(session)


def test_a_transcript_channel_is_refused(path):
    class State(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    graph = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n")
    with pytest.raises(TypeError, match="does not store transcripts"):
        say(graph.compile(StateBusSaver(path)), "a")


def test_importing_without_langgraph_names_the_extra():
    code = "import sys; sys.modules['langgraph'] = None; import statebus.integrations.langgraph"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "SetupError" in done.stderr and "`langgraph` extra" in done.stderr


@both_channels
@pytest.mark.parametrize("seed", [6])
def test_random_histories_are_as_with_langgraphs_own_saver(path, session, schema, seed):
    def run(*savers):
        graphs, dice = [line(schema, echo).compile(s) for s in savers], random.Random(seed)
        say(graphs[0], "first")
        for number in range(14):
            graph, kind = graphs[dice.randrange(2)], dice.random()
            done = [one for one in graph.get_state_history(S) if not one.next]
            base = dice.choice(done) if dice.random() < 0.4 else graph.get_state(S)
            old = dice.choice(base.values["messages"])
            if kind < 0.25:
                change = old.model_copy(update={"content": f"edit {number}"})
                graph.update_state(base.config, {"messages": [change]}, "n0")
            elif kind < 0.4 and len(base.values["messages"]) > 1:
                graph.update_state(base.config, {"messages": [RemoveMessage(old.id)]}, "n0")
            else:
                say(graph, f"word {number}", base.config)
        return past(graphs[0])

    ours = run(StateBusSaver(path), StateBusSaver(path))
    assert ours == run(*[InMemorySaver()] * 2)
    held = [(message.id, message.text) for message in ours[0][0]["messages"]]
    shown = [(message.id, message.text) for message in session.snapshot().messages]
    assert [one for one in shown if one[0] in dict(held)] == held


@both_channels
def test_a_message_that_changes_its_kind_leaves_the_past_as_it_was(path, schema):
    versions = [
        ToolMessage("first", id="m", tool_call_id="c1"),
        ToolMessage("second", id="m", tool_call_id="c2"),
        AIMessage("third", id="m"),
        ToolMessage("fourth", id="m", tool_call_id="c3"),
    ]
    builder = line(schema, *(lambda _, one=one: {"messages": [one]} for one in versions))
    ours, theirs = builder.compile(StateBusSaver(path)), builder.compile(InMemorySaver())
    say(ours, "a"), say(theirs, "a")
    assert past(builder.compile(StateBusSaver(path))) == past(theirs)


def test_pruning_keeps_only_the_writes_that_a_delta_channel_replays(path, session):
    class Drafts(DeltaChat):
        draft: str

    def write(state):
        return {**echo(state), "draft": f"draft of {state['messages'][-1].text}"}

    graph = line(Drafts, write).compile(StateBusSaver(path))
    say(graph, "one")
    output = say(graph, "two")
    graph.checkpointer.prune(["s"])
    assert b"draft of one" not in record_bytes(session)
    assert graph.get_state(S).values == output


def test_one_string_is_not_taken_for_a_list_of_ids(path, session):
    saver = StateBusSaver(path)
    say(line(Chat, echo).compile(saver), "a")
    with pytest.raises(InvalidValueError, match="thread_ids"):
        saver.prune("users", strategy="delete")
    with pytest.raises(InvalidValueError, match="run_ids"):
        saver.delete_for_runs("run")
    assert len(texts(session)) == 2


@both_channels
def test_an_id_that_two_branches_use_keeps_the_text_of_each(path, schema):
    def travel(graph):
        say(graph, "a"), say(graph, "b")
        first = list(graph.get_state_history(S))
        graph.update_state(first[4].config, {"messages": [AIMessage("other", id="re-a")]}, "n0")
        say(graph, "c", first[0].config)
        return past(graph)

    ours, theirs = (line(schema, echo).compile(s) for s in (StateBusSaver(path), InMemorySaver()))
    assert travel(ours) == travel(theirs)
