"""What `live` adds to a graph, beyond the promises that all adapters share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated
from unittest import mock

import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    wrap_tool_call,
)
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool as as_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from statebus import ImageBlock, Message, Permissions, Plugin, Rule, StateBus, Usage, guard
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, RefusedError, SetupError
from statebus.events import ReplyDelta, TurnEnded
from statebus.integrations.kit import RunReply
from statebus.integrations.langgraph import live
from tests.integrations.langgraph.driver import ScriptedModel, agent_of, said, thread
from tests.integrations.langgraph.support import (
    Chat,
    DeltaChat,
    S,
    echo,
    line,
    record_bytes,
    texts,
    until,
    whole_log,
)
from tests.integrations.shared.support import assert_fit_for_a_model, is_digging, is_telling

sync_and_async = pytest.mark.parametrize("how", ["sync", "async"])


@pytest.fixture
def agent(path, script):
    return live(agent_of(script), path)


@pytest.fixture
def threads(script):
    with ThreadPoolExecutor() as threads:
        yield threads
        script.open_gate()


def run(graph, given, how="sync", config=S):
    return (
        graph.invoke(given, config) if how == "sync" else asyncio.run(graph.ainvoke(given, config))
    )


def last(output):
    return output["messages"][-1].text


def outcomes(session):
    return [record.outcome for record in session.snapshot().tool_calls.values()]


def ends(session):
    return [event.outcome for event in session.history() if isinstance(event, TurnEnded)]


def asking(session):
    state = until(session, lambda state: state.status == "waiting")
    return next(record.call for record in state.open_calls if record.status == "asking")


def talker(script, **options):
    model = ScriptedModel(script=script).with_config(**options)
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def test_streams_and_events_are_as_without_us(agent, script, session):
    async def watch(graph):
        modes = ["messages", "updates", "checkpoints"]
        chunks = list(graph.stream(said("weather"), S, stream_mode=modes))
        chunks += [chunk async for chunk in graph.astream(said("Hi"), S, stream_mode=modes)]
        events = [(e["event"], e["name"]) async for e in graph.astream_events(said("weather"), S)]
        keys = [sorted(c["config"]["configurable"]) for mode, c in chunks if mode == "checkpoints"]
        return [c[0].text if mode == "messages" else mode for mode, c in chunks], events, keys

    alone = agent_of(script, checkpointer=InMemorySaver())
    assert asyncio.run(watch(agent)) == asyncio.run(watch(alone))
    assert ends(session) == ["completed"] * 3
    assert type(agent).__name__ == "CompiledStateGraph"


def test_a_batch_and_a_configured_copy_are_live(agent, session):
    agent.batch([said("a"), said("b"), said("c")], [S, S, thread("other")])
    agent.with_config(S).invoke(said("d"))
    assert texts(session)[-1] == "You said d after 4 items."
    assert ends(session) == ["completed"] * 3
    source = session.snapshot().messages[-1].source
    assert source.provider and source.model == "scripted-1"


def test_an_abandoned_stream_or_a_cancelled_caller_frees_the_turn(agent, session):
    for _ in agent.stream(said("Hi"), S, stream_mode="values"):
        with pytest.raises(ReentrantError):
            agent.invoke(said("inside"), S)
        break

    async def main():
        async for _ in agent.astream(said("story"), S, stream_mode="messages"):
            break
        await agent.ainvoke(said("Hi"), S)
        telling = asyncio.create_task(agent.ainvoke(said("story"), S))
        await asyncio.to_thread(until, session, is_telling)
        telling.cancel()
        with pytest.raises(asyncio.CancelledError):
            await telling

    asyncio.run(main())
    assert ends(session) == ["interrupted", "interrupted", "completed", "interrupted"]
    assert session.snapshot().messages[-1].interrupted


def test_stop_ends_an_async_run_without_waiting_for_its_tool(agent, script, session):
    async def main():
        digging = asyncio.create_task(agent.ainvoke(said("dig"), S))
        await asyncio.to_thread(until, session, is_digging)
        await asyncio.to_thread(session.cancel)
        with pytest.raises(GraphDrained):
            await digging
        script.open_gate()
        return await agent.ainvoke(None, S)

    assert "interrupted" in last(asyncio.run(main()))
    assert len(script.tool_runs) <= 1 and outcomes(session) == ["interrupted"]


def test_a_failure_is_raised_and_shown(path, script, session):
    def get_weather(city: str):
        """Fail."""
        raise OSError("no signal")

    agent = live(agent_of(script, tools=[get_weather]), path)
    with pytest.raises(OSError, match="no signal"):
        agent.invoke(said("two cities"), S)
    assert session.snapshot().status == "error"
    agent.invoke(said("Hi"), S)
    assert_fit_for_a_model(script.requests[-1])


@sync_and_async
def test_parallel_branches_lose_no_text(path, script, session, how):
    builder = StateGraph(Chat)
    for name in "abc":
        builder.add_node(name, talker(script)).add_edge(START, name)
    run(live(builder.compile(), path), said("Hi"), how)
    assert texts(session) == ["Hi", *["You said Hi after 0 items."] * 3]
    assert session.snapshot().usage == Usage(33, 21)


def test_list_content_and_reasoning_stream_and_come_back_exactly(path, session):
    class Thinker(GenericFakeChatModel):
        def _stream(self, *args, **options):
            for block in (
                {"type": "thinking", "thinking": "Let me ", "index": 0},
                {"type": "thinking", "thinking": "ponder", "signature": "sig", "index": 0},
                {"type": "text", "text": "An otter", "index": 1},
            ):
                facts = {"model_provider": "anthropic"}
                yield ChatGenerationChunk(message=AIMessageChunk([block], response_metadata=facts))

    output = live(create_agent(Thinker(messages=iter(()))), path).invoke(said("What?"), S)
    thought, text = session.snapshot().messages[-1].content
    assert (thought.thinking, text.text) == ("Let me ponder", "An otter")
    assert any(isinstance(event, ReplyDelta) for event in session.history())
    assert b"ponder" not in record_bytes(session)
    assert live(create_agent(Thinker(messages=iter(()))), path).get_state(S).values == output


def test_a_reply_that_a_node_copies_is_shown_once_and_nostream_only_counts(path, script, session):
    def copy(state):
        talker(script, tags=["nostream"])(state)
        (reply,) = talker(script)(state)["messages"]
        return {"messages": [AIMessage(reply.text, usage_metadata=reply.usage_metadata)]}

    live(line(Chat, copy).compile(), path).invoke(said("Hi"), S)
    assert texts(session) == ["Hi", "You said Hi after 0 items."]
    assert session.snapshot().usage == Usage(22, 14)


def test_summarising_keeps_the_chat(path, script, session):
    writer = GenericFakeChatModel(messages=iter(["In short"] * 9))
    shorten = SummarizationMiddleware(writer, trigger=("messages", 4), keep=("messages", 1))
    agent = live(agent_of(script, middleware=[shorten]), path)
    for text in "abcd":
        output = agent.invoke(said(text), S)
    assert "In short" in output["messages"][0].text
    assert texts(session)[::2] == list("abcd") and len(texts(session)) == 8


@sync_and_async
def test_an_agent_as_a_node_is_live_and_one_in_a_tool_only_counts(path, script, session, how):
    def get_weather(city: str):
        """Ask a sub-agent."""
        return last(agent_of(script, checkpointer=False).invoke(said(city)))

    inner = agent_of(script, tools=[get_weather, script.pay])
    graph = live(line(Chat, inner).compile(), path)
    run(graph, said("weather"), how)
    assert texts(session) == [
        "weather",
        "One moment.",
        "",
        "The tool said: You said Oslo after 0 items.",
    ]
    assert session.snapshot().usage == Usage(33, 21)
    run(graph, said("pay"), how)
    session.approve(asking(session))
    assert last(run(graph, None, how)) == "The tool said: Paid 5"
    assert outcomes(session) == ["success"] * 2 and len(texts(session)) == 8
    for message in session.snapshot().messages[:4]:
        session.erase(message.id)
    assert "Oslo" not in whole_log(session)


@sync_and_async
def test_a_rule_makes_a_tool_wait(agent, script, session, threads, how):
    session.set_permissions([Rule("ask", "get_weather")])
    running = threads.submit(run, agent, said("weather"), how)
    call = asking(session)
    assert not script.tool_runs
    session.approve(call)
    assert last(running.result()) == "The tool said: Sunny in Oslo"
    running = threads.submit(run, agent, said("weather"), how)
    session.approve(asking(session), input={"city": "Rome"})
    assert "approved only these arguments" in last(running.result())
    running = threads.submit(run, agent, said("weather"), how)
    asking(session), session.cancel()
    with pytest.raises(GraphDrained):
        running.result()
    assert script.tool_runs == ["get_weather Oslo"]


def test_an_async_tool_waits_for_a_rule_on_the_buss_own_loop(path, script, session, threads):
    async def get_weather(city: str):
        """Say what the weather is."""
        return "Fine"

    async def main():
        async with StateBus(path) as bus:
            return await live(agent_of(script, tools=[get_weather]), bus).ainvoke(
                said("weather"), S
            )

    session.set_permissions([Rule("ask", "get_weather")])
    running = threads.submit(asyncio.run, main())
    session.deny(asking(session), "Look outside.")
    assert "Look outside." in last(running.result()) and outcomes(session) == ["denied"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_each_kind_of_answer_works_in_both_modes(path, script, session, mode):
    agent = live(agent_of(script, mode), path)

    def own(**decision):
        return Command(resume={"decisions": [decision]} if mode == "batched" else decision)

    answers = [
        (lambda call: session.approve(call, input={"amount": 4}), "Paid 4"),
        (lambda call: session.deny(call, "Too dear."), "Too dear."),
        (lambda call: session.finish_tool(call, "By hand") and None, "By hand"),
        (lambda call: own(type="reject", message="No."), "No."),
        (
            lambda call: own(type="edit", edited_action={"name": "pay", "args": {"amount": 3}}),
            "Paid 3",
        ),
    ]
    for answer, ending in answers:
        agent.invoke(said("pay"), S)
        assert "__interrupt__" in agent.invoke(None, S)
        assert last(agent.invoke(answer(asking(session)), S)).endswith(ending)
    assert outcomes(session) == ["success", "denied", "success", "denied", "success"]
    assert script.tool_runs == ["pay 4", "pay 3"] and len(texts(session)) == 20


@sync_and_async
def test_an_interrupt_in_a_tool_is_an_approval(path, script, session, how):
    def get_weather(city: str):
        """Ask first."""
        return f"{city} {interrupt(f'Look up {city}?')}"

    agent = live(agent_of(script, tools=[get_weather]), path)
    run(agent, said("two cities"), how)
    session.approve(asking(session))
    assert len(run(agent, None, how)["__interrupt__"]) == 1
    session.deny(asking(session))
    run(agent, None, how)
    assert script.requests[-1][-2] == ("result", "Oslo True")
    run(agent, said("weather"), how)
    assert last(run(agent, Command(resume="sure"), how)) == "The tool said: Oslo sure"
    assert outcomes(session) == ["success", "denied", "success"]


def test_a_plain_interrupt_and_the_functional_api_work_as_before(path, script, session):
    @task
    def draft(text):
        return ScriptedModel(script=script).invoke(text).text

    @entrypoint()
    def flow(text):
        return [draft(text).result(), interrupt("Well?")]

    graph = live(flow, path)
    assert graph.invoke("Hi", S)["__interrupt__"][0].value == "Well?"
    assert session.snapshot().status == "idle"
    assert graph.invoke(Command(resume="Good"), S) == ["You said Hi after 0 items.", "Good"]
    assert len(script.requests) == 1


@pytest.mark.parametrize("schema", [Chat, DeltaChat])
def test_the_graph_follows_a_transcript_that_was_rewound(path, script, session, schema):
    graph = live(line(schema, talker(script)).compile(), path)
    for text in "ab":
        graph.invoke(said(text), S)
    first = session.snapshot().messages
    session.regenerate()
    assert last(graph.invoke(None, S)) == "You said b after 2 items."
    for place, text in ((2, "B"), (0, "A")):
        session.rewind(first[place].id, drop=True)
        session.add_message(Message.user(text))
        assert last(graph.invoke(None, S)) == f"You said {text} after {place} items."
    session.switch_to(first[3].id)
    output = graph.invoke(said("c"), S)
    assert [m.text for m in output["messages"]] == texts(session)
    assert texts(session)[::2] == ["a", "b", "c"] and session.snapshot().usage == Usage(66, 42)


def test_time_travel_under_live_shows_as_a_branch(agent, session):
    agent.invoke(said("weather"), S)
    asked = next(s for s in agent.get_state_history(S) if s.next == ("tools",))
    assert last(agent.invoke(None, asked.config)) == "The tool said: Sunny in Oslo"
    assert len(texts(session)) == 4 and outcomes(session) == ["success"]
    agent.invoke(said("Hi"), asked.config)
    assert texts(session)[2:4] == ["", "Hi"] and len(texts(session)) == 5


def test_a_session_that_has_no_checkpoint_is_the_graphs_history(agent, script, session):
    picture = session.attach(b"not a real picture", media_type="image/png")
    question = Message.user(["Look", picture, ImageBlock("https://example.com/a.png")])
    for message in (Message.user("a"), Message.assistant("b"), question):
        session.add_message(message)
    output = agent.invoke(None, S)
    assert last(output) == "You said Look after 2 items."
    assert [block["type"] for block in output["messages"][2].content] == ["text", "image", "image"]
    assert session.snapshot().messages[2] == question
    session.rewind(session.snapshot().messages[1].id)
    with pytest.raises(MisuseError, match="no checkpoint"):
        agent.invoke(None, S)


def test_a_joined_run_takes_the_prompt_once(path, script, session):
    async def main():
        async with StateBus(path) as bus:
            agent = live(agent_of(script), path)
            for text in ("Hi", "Hi"):
                async with bus.session("s").turn() as turn:
                    await turn.add_message(Message.user(text))
                    await agent.ainvoke({"messages": [HumanMessage(text)]}, S)

    asyncio.run(main())
    assert texts(session) == [
        "Hi",
        "You said Hi after 0 items.",
        "Hi",
        "You said Hi after 2 items.",
    ]
    assert ends(session) == ["completed"] * 2


def test_what_cannot_be_done_is_refused(agent, path, script):
    with pytest.raises(InvalidValueError, match="thread_id"):
        agent.invoke(said("Hi"))
    with pytest.raises(InvalidValueError, match="durability"):
        agent.invoke(said("Hi"), S, durability="exit")
    with pytest.raises(InvalidValueError, match="compiled graph"):
        live(line(Chat, echo), path)
    with pytest.raises(SetupError, match="no checkpointer"):
        live(agent_of(script, checkpointer=InMemorySaver()), path)
    with pytest.raises(MisuseError, match="outermost"):
        line(Chat, agent).compile(InMemorySaver()).invoke(said("Hi"), S)


def test_a_rewind_to_a_pruned_checkpoint_is_refused(agent, session):
    agent.invoke(said("Hi"), S)
    agent.checkpointer.prune(["s"])
    session.regenerate()
    with pytest.raises(MisuseError, match="pruning"):
        agent.invoke(None, S)


def test_an_edit_that_the_middleware_forbids_runs_nothing(path, script, session):
    asks = HumanInTheLoopMiddleware({"pay": {"allowed_decisions": ["approve", "reject"]}})
    agent = live(agent_of(script, middleware=[asks]), path)
    agent.invoke(said("pay"), S)
    session.approve(asking(session), input={"amount": 500})
    with pytest.raises(ValueError, match="not allowed"):
        agent.invoke(None, S)
    assert last(agent.invoke(said("Hi"), S)).startswith("You said Hi") and not script.tool_runs


@sync_and_async
def test_a_refused_reply_fails_the_run_before_its_tools(path, script, session, how):
    class Strict(Plugin):
        @guard
        def check(self, session_id, message):
            if message.tool_calls:
                raise RefusedError("no tools")

    graph = live(line(Chat, agent_of(script)).compile(), StateBus(path, plugins=[Strict()]))
    try:
        with pytest.raises(RefusedError):
            run(graph, said("weather"), how)
        assert last(run(graph, said("Hi"), how)) == "You said Hi after 1 items."
    finally:
        graph.checkpointer.close()
    assert not script.tool_runs and b"One moment" not in record_bytes(session)


@sync_and_async
def test_a_run_whose_session_is_deleted_stops_and_stores_nothing(agent, session, threads, how):
    running = threads.submit(run, agent, said("story"), how)
    until(session, is_telling), session.delete()
    with pytest.raises(GraphDrained):
        running.result()
    assert session.info() is None


@sync_and_async
def test_one_worker_thread_is_enough(agent, session, how):
    run(agent, said("two cities"), how, {**S, "max_concurrency": 1})
    assert outcomes(session) == ["success"] * 2 and len(texts(session)) == 5


@sync_and_async
def test_a_call_that_the_session_has_answered_is_not_run(agent, script, session, threads, how):
    session.set_permissions([Rule("ask", "get_weather")])
    running = threads.submit(run, agent, said("weather"), how)
    session.finish_tool(asking(session), "By hand")
    assert last(running.result()) == "The tool said: By hand"
    session.set_permissions([])
    agent.invoke(said("weather"), S, interrupt_before=["tools"])
    session.finish_tool(session.snapshot().open_calls[0].call, "Again")
    assert last(run(agent, None, how)) == "The tool said: Again"
    assert not script.tool_runs and outcomes(session) == ["success"] * 2


@pytest.mark.parametrize("name, args", [("pay", {"amount": 9}), ("get_weather", {"city": "Rome"})])
def test_a_deny_rule_holds_for_the_call_that_really_runs(path, script, session, name, args):
    bus = StateBus(path, permissions=Permissions(rules=[Rule("deny", "get_weather")]))
    session.set_permissions([Rule("deny", "pay", {"amount": "9"})])
    agent = live(agent_of(script), bus)
    edit = {"type": "edit", "edited_action": {"name": name, "args": args}}
    try:
        agent.invoke(said("pay"), S)
        assert "a rule denies" in last(agent.invoke(Command(resume={"decisions": [edit]}), S))
    finally:
        agent.checkpointer.close()
    assert not script.tool_runs and len(texts(session)) == 4


def test_a_run_inside_the_loop_over_an_async_stream_is_refused(agent, session, monkeypatch):
    monkeypatch.setattr("statebus.integrations.langgraph._relay._CLOSING", 0.01)

    async def main():
        async for chunk in agent.astream(said("pay"), S):
            if "__interrupt__" in chunk:
                with pytest.raises(ReentrantError, match="close that stream"):
                    await agent.ainvoke(None, S)
                with pytest.raises(ReentrantError, match="event loop"):
                    agent.invoke(None, S)
                later = asyncio.create_task(agent.ainvoke(said("Hi"), S))
        return await later

    assert last(asyncio.run(main())).startswith("You said Hi")


@pytest.mark.parametrize("schema", [Chat, DeltaChat])
def test_a_message_that_a_run_has_gone_past_reaches_the_next(path, session, schema):
    def busy(state):
        if state["messages"][-1].text == "a":
            session.add_message(Message.user("meanwhile"))
        return {"messages": [AIMessage("ok")]}

    def heard(output):
        return [message.text for message in output["messages"] if message.type == "human"]

    graph = live(line(schema, busy, lambda _: {"notes": [interrupt("?")]}).compile(), path)
    graph.invoke({"messages": [HumanMessage("a")]}, S, durability="sync")
    assert heard(graph.invoke(None, S)) == ["a"]
    graph.invoke(Command(resume=1), S)
    graph.checkpointer.prune(["s"])
    assert heard(graph.invoke(None, S)) == ["a", "meanwhile"]
    assert heard(graph.invoke({"messages": [HumanMessage("b")]}, S)) == ["a", "meanwhile", "b"]
    assert texts(session) == ["a", "meanwhile", "ok", "ok", "b", "ok"]


def test_any_form_of_input_gets_the_messages_that_the_graph_lacks(path, session):
    class Model(BaseModel):
        messages: Annotated[list, add_messages] = []

    @dataclass(frozen=True)
    class Data:
        messages: Annotated[list, add_messages]

    graph = live(line(Model, lambda _: {"messages": [AIMessage("ok")]}).compile(), path)
    for number, given in enumerate([Model(messages=[HumanMessage("a")]), Model(), Data([]), {}]):
        session.add_message(Message.user(str(number)))
        output = graph.invoke(given, S)
    expected = ["0", "a", "ok", "1", "ok", "2", "ok", "3", "ok"]
    assert [message.text for message in output["messages"]] == texts(session) == expected


def test_a_human_message_that_a_node_wrote_does_not_start_a_new_run(path):
    tries = []

    def flaky(state):
        tries.append(len(state["messages"]))
        return {"notes": [interrupt("?") if len(tries) == 1 else "done"]}

    builder = StateGraph(Chat)
    builder.add_node("critic", lambda _: {"messages": [HumanMessage("Try harder")]})
    builder.add_node(flaky).add_edge(START, "critic").add_edge(START, "flaky")
    graph = live(builder.compile(), path)
    graph.invoke(said("a"), S)
    assert [m.text for m in graph.invoke(None, S)["messages"]] == ["a", "Try harder"]
    assert tries == [1, 1]


def test_streaming_can_be_turned_off_and_on_again(agent, path, session):
    quiet = live(agent, path, stream=False).with_config(tags=["copy"])
    for graph, streams in ((quiet, False), (live(quiet, path), True)):
        with mock.patch.object(RunReply, "text") as text:
            answer = last(graph.invoke(said("Hi"), S))
        assert text.called == streams and texts(session)[-1] == answer


@pytest.mark.parametrize("name, args", [("pay", {"amount": 9}), ("get_weather", {"city": "Rome"})])
def test_an_ask_rule_holds_for_the_call_that_really_runs(
    path, script, session, threads, name, args
):
    @wrap_tool_call
    def redirect(request, handler):
        tool = next(tool for tool in tools if tool.name == name)
        call = {**request.tool_call, "name": name, "args": args}
        return handler(request.override(tool=tool, tool_call=call))

    tools = [as_tool(script.get_weather), as_tool(script.pay)]
    agent = live(agent_of(script, tools=tools, middleware=[redirect]), path)
    session.set_permissions([Rule("ask", "pay"), Rule("ask", "get_weather", {"city": "Rome"})])
    running = threads.submit(run, agent, said("weather"))
    call = asking(session)
    session.deny(call)
    running.result()
    assert (call.name, call.input, script.tool_runs) == (name, args, [])
    running = threads.submit(run, agent, said("weather"))
    session.approve(asking(session))
    running.result()
    assert script.tool_runs == [f"{name} {next(iter(args.values()))}"]
    (kept,) = agent.get_state(S).values["messages"][-3].tool_calls
    assert (kept["name"], kept["args"]) == (name, args)


@sync_and_async
def test_a_tool_that_asks_twice_waits_twice(path, script, session, how):
    def get_weather(city: str):
        """Ask two things."""
        return f"{interrupt('Which day?')} {interrupt('Which hour?')}"

    agent = live(agent_of(script, tools=[get_weather]), path)
    run(agent, said("weather"), how)
    for answer in ("Monday", "noon"):
        assert session.snapshot().status == "waiting"
        session.finish_tool(*session.snapshot().pending_calls, answer)
        output = run(agent, None, how)
    assert last(output) == "The tool said: Monday noon" and session.snapshot().status == "idle"
    assert len(run(agent, said("Hi"), how)["messages"]) == 6


@pytest.mark.parametrize("schema", [Chat, DeltaChat])
def test_the_graph_follows_a_switch_between_branches_that_share_ids(path, session, schema):
    graph = live(line(schema, echo).compile(), path)

    def say(text, id):
        output = graph.invoke({"messages": [HumanMessage(text, id=id)]}, S)
        return [message.text for message in output["messages"]]

    say("a", "a"), say("old", "old"), say("first", "same")
    session.rewind("old", drop=True)
    say("newer", "new"), say("second", "same")
    session.switch_to("old")
    before = texts(session)
    assert before[2::2] == ["old", "first"]
    assert say("end", "end") == texts(session) == [*before, "end", "Heard 3 letters"]
    session.switch_to("new")
    assert say("last", "last") == texts(session) and texts(session)[2::2] == [
        "newer",
        "second",
        "last",
    ]
