"""Code that a user of the adapters might write. It is type-checked, and never run."""

from typing import Any, assert_type

import agents
import pydantic_ai
from langgraph.graph import MessagesState, StateGraph
from pydantic_ai.messages import ModelMessage

from statebus import StateBus
from statebus.integrations import langgraph, openai_agents
from statebus.integrations.pydantic_ai import Live


async def frameworks(bus: StateBus, assistant: agents.Agent[None]) -> None:
    live = Live(bus, stream=False)
    pydantic_ai.Agent("test", capabilities=[live])
    assert_type(await live.history("alice"), list[ModelMessage])
    assert_type(live.history_sync("alice"), list[ModelMessage])
    live.close()
    Live(3)  # type: ignore[arg-type]

    saver = langgraph.StateBusSaver("chat.db")
    assert_type(saver.session_id("thread"), str)
    graph = StateGraph(MessagesState).compile(checkpointer=saver)
    graph = langgraph.live(graph, saver)
    langgraph.live(graph, bus).no_such_method()  # type: ignore[attr-defined]

    history = openai_agents.StateBusSession(bus.session("alice"), max_bytes=9, keep_state=True)
    await agents.Runner.run(assistant, "Hi", session=history)
    runner = openai_agents.live(agents.Runner, "chat.db", stream=False)
    try:
        result = await runner.run(assistant, "Hi", session_id="alice")
        assert_type(result.last_agent, agents.Agent[Any])
    except openai_agents.RunStoppedError:
        await runner.run(assistant, "Hi")  # type: ignore[call-arg]
