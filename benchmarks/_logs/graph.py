"""LangGraph's SQLite checkpointer, under the smallest graph that can hold messages."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer

from benchmarks._logs import Log


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


async def _nothing(state: object) -> None:
    return None


@asynccontextmanager
async def _open(schema: type, path: Path) -> AsyncIterator[Log]:
    async def append(session: str, text: str) -> None:
        config = {"configurable": {"thread_id": session}}
        # "exit" stores one checkpoint before it returns; the other modes store one for each step.
        await graph.ainvoke({"messages": [HumanMessage(text)]}, config, durability="exit")

    async def read(session: str) -> list[str]:
        state = await graph.aget_state({"configurable": {"thread_id": session}})
        return [message.content for message in state.values["messages"]]

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        builder = StateGraph(schema).add_node("agent", _nothing).add_edge(START, "agent")
        graph = builder.compile(checkpointer=saver)
        yield Log(append, read)


GRAPHS = {
    "LangGraph": functools.partial(_open, MessagesState),
    "LangGraph, DeltaChannel": functools.partial(_open, DeltaState),
}
