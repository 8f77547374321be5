"""One LangGraph thread on our saver and on its own, with and without DeltaChannel."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks._logs.graph import DeltaState
from benchmarks._measure import Row, bytes_on_disk, database, expect, interleave, now, rows, texts
from benchmarks._targets import Target
from statebus.integrations.langgraph import StateBusSaver

DISK, STEP, READ = (f"LangGraph at 300 messages, {w}" for w in ("on disk", "a step", "a cold read"))
OURS, THEIRS, DELTA = "StateBusSaver", "SqliteSaver", ", DeltaChannel"
TARGETS = [
    Target(f"{DISK}, against {THEIRS}{DELTA}", (DISK, OURS), (DISK, THEIRS + DELTA), must=1),
    Target(f"{STEP}, against {THEIRS}", (STEP, OURS), (STEP, THEIRS), must=1),
]
_THREAD: Any = {"configurable": {"thread_id": "long"}}

Saver = Callable[[str], AbstractContextManager[Any]]


@contextmanager
def _ours(path: str) -> Iterator[StateBusSaver]:
    saver = StateBusSaver(path)
    try:
        yield saver
    finally:
        saver.close()


class _Subject:
    def __init__(self, saver: Saver, schema: type, path: Path, lines: list[str]) -> None:
        self.path, self._saver, self._lines, self._count = path, saver, lines, 0
        self._builder = StateGraph(schema).add_node("agent", self._answer).add_edge(START, "agent")

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self._saver(str(self.path)) as saver:
            yield self._builder.compile(checkpointer=saver)

    def _next(self, kind: type) -> dict[str, Any]:
        self._count += 1
        return {"messages": [kind(self._lines[self._count - 1], id=f"m{self._count}")]}

    def _answer(self, state: object) -> dict[str, Any]:
        return self._next(AIMessage)

    def step(self, graph: Any) -> float:
        start = now()
        graph.invoke(self._next(HumanMessage), _THREAD)
        return (now() - start) * 1e3

    def read(self) -> float:
        start = now()
        with self.opened() as graph:
            found = [message.content for message in graph.get_state(_THREAD).values["messages"]]
            seconds = now() - start
        expect("the texts", found, self._lines[: self._count])
        return seconds * 1e3


def run(tiny: bool) -> list[Row]:
    messages, steps, reads = (6, 1, 1) if tiny else (300, 40, 9)
    lines = texts(messages + 2 * steps + 2)
    with ExitStack() as stack:
        subjects = {
            name + suffix: _Subject(saver, schema, stack.enter_context(database()), lines)
            for name, saver in ((OURS, _ours), (THEIRS, SqliteSaver.from_conn_string))
            for suffix, schema in (("", MessagesState), (DELTA, DeltaState))
        }
        for subject in subjects.values():
            with subject.opened() as graph:
                for _ in range(messages // 2):
                    subject.step(graph)
        sizes = {name: [bytes_on_disk(one.path) / 1e6] for name, one in subjects.items()}
        cold = asyncio.run(interleave({name: one.read for name, one in subjects.items()}, reads))
        stepping = {
            name: partial(one.step, stack.enter_context(one.opened()))
            for name, one in subjects.items()
        }
        for step in stepping.values():  # The first one is a cold read too.
            step()
        warm = asyncio.run(interleave(stepping, steps))
        return rows(DISK, "MB", sizes) + rows(STEP, "ms", warm) + rows(READ, "ms", cold)
