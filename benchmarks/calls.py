"""The longest stall of the event loop during each call on a session of 100,000 events.

The session is on SQLite, and is a loop of four messages: a question, a tool call, its result and
an answer. The collector's pauses depend on the whole process, so they are shown apart.
"""

import asyncio
from collections.abc import Awaitable, Callable

from benchmarks._measure import Row, database, expect, row, texts
from benchmarks._stalls import StallWatch
from benchmarks._targets import Target
from statebus import AppState, Message, Session, StateBus, ToolUseBlock

_OWN, _ALL = "longest stall, less the collections in it", "longest stall"
_EVENTS_A_ROUND = 5


async def _follow(session: Session) -> None:
    last = (await session.snapshot()).seq
    async with session.follow(after=0) as feed:
        while (await anext(feed)).seq < last:
            pass


async def _restore(session: Session) -> None:
    events = await session.history()
    await session.delete()
    await session.restore(events)


async def _rewind(session: Session) -> None:
    await session.rewind((await session.snapshot()).messages[0].id)


async def _remove(session: Session) -> None:
    await session.remove_message((await session.snapshot()).messages[1].id)


async def _past(session: Session) -> None:
    await session.snapshot((await session.snapshot()).seq - 1)


_CALLS: dict[str, Callable[[Session], Awaitable[object]]] = {
    "Opening": Session.snapshot,
    "A past state": _past,
    "Following from the start": _follow,
    "history(), delete() and restore()": _restore,
    "fork()": lambda session: session.fork(f"{session.id} fork"),
    "Removing an early message": _remove,
    "compact()": lambda session: session.compact(lambda messages: "In short"),
    "Rewinding to the start": _rewind,
}
TARGETS = [Target(f"Longest stall at 100,000 events: {c}", (c, _OWN), must=100) for c in _CALLS]


def run(tiny: bool) -> list[Row]:
    with database() as path:
        asyncio.run(_prepare(path, 100 if tiny else 100_000))
        return asyncio.run(_measure(path))


def _converse(state: AppState, lines: list[str]) -> None:
    for line in lines:
        asking = Message.assistant([ToolUseBlock("search", {"query": line[:40]})])
        state.add_message(Message.user(line))
        state.add_message(asking)
        state.add_message(Message.tool_result(asking.tool_calls[0], line))
        state.add_message(Message.assistant(line))


async def _prepare(path: object, events: int) -> None:
    async with StateBus(str(path)) as bus:
        lines = texts(events // _EVENTS_A_ROUND, 200)
        await bus.session("long").update(lambda state: _converse(state, lines))
        expect("events", (await bus.session("long").snapshot()).seq, events)


async def _measure(path: object) -> list[Row]:
    found = []
    async with StateBus(str(path)) as bus:
        for name, call in _CALLS.items():
            with StallWatch() as watch:
                await call(bus.session("long"))
                await asyncio.sleep(0.01)
            found.append(row(name, _OWN, "ms", [watch.own * 1e3]))
            found.append(row(name, _ALL, "ms", [watch.stall * 1e3]))
    return found
