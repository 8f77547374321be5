"""Small graphs, and ways to look at a session."""

import json
import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph, add_messages

from statebus.events import RecordStored

S = {"configurable": {"thread_id": "s"}}
USED = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5}


def add_batches(messages, batches):
    for batch in batches:
        messages = add_messages(messages, batch)
    return messages


class Chat(MessagesState):
    notes: Annotated[list, operator.add]


class DeltaChat(TypedDict):
    messages: Annotated[list, DeltaChannel(add_batches, snapshot_frequency=5)]
    notes: Annotated[list, operator.add]


class PlainChat(TypedDict):
    messages: Annotated[list, operator.add]


def echo(state):
    last = state["messages"][-1]
    reply = AIMessage(f"Heard {len(last.text)} letters", id=f"re-{last.id}", usage_metadata=USED)
    return {"messages": [reply], "notes": [len(state["messages"])]}


def line(schema, *nodes):
    builder, before = StateGraph(schema), START
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node, input_schema=schema).add_edge(before, f"n{number}")
        before = f"n{number}"
    return builder


def say(graph, text, config=S, **options):
    return graph.invoke({"messages": [HumanMessage(text, id=text[:8])]}, config, **options)


def texts(session):
    return [message.text for message in session.snapshot().messages]


def record_bytes(session):
    return b"".join(event.value for event in session.history() if isinstance(event, RecordStored))


def whole_log(session):
    return json.dumps([e.to_dict() for e in session.history()]) + repr(record_bytes(session))


def until(session, test):
    with session.watch(lambda state: state) as states:
        return next(state for state in states if test(state))
