"""Opening a session of real turns that nothing in the process has seen."""

import asyncio
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from agents import SQLiteSession

from benchmarks import _traffic
from benchmarks._logs.agents import SQLITE
from benchmarks._measure import US, Row, database, expect, interleave, now, row, rows
from benchmarks._targets import Target
from statebus import MessageWindow, StateBus
from statebus.stores.sqlite import SQLiteStore

SHORT, LONG = "Opening 60 messages", "Opening 10,000 messages, up to the first window"
_LOOSE, _RUNNING = f"{US}, before it is packed", f"{US}, on a bus that is open"
TARGETS = [
    Target(f"{SHORT}, against {SQLITE}", (SHORT, US), (SHORT, SQLITE), must=4, aim=1.5),
    Target(f"{LONG}, against {SQLITE}", (LONG, US), (LONG, SQLITE), must=2, aim=0.5),
]


def run(tiny: bool) -> list[Row]:
    short = asyncio.run(_compare(SHORT, 8 if tiny else 60, 1 if tiny else 41))
    return short + asyncio.run(_compare(LONG, 12 if tiny else 10_000, 1 if tiny else 7))


async def _compare(work: str, count: int, rounds: int) -> list[Row]:
    conversation = _traffic.joined(count)
    items = [item for message in conversation for item in _traffic.as_items(message)]
    events = await _traffic.events_of(conversation)

    async def read(bus: StateBus, start: float) -> float:
        state = await bus.session("s").snapshot()
        found = MessageWindow().select(state) if work == LONG else state.messages
        said = [message.text for message in found]
        seconds = now() - start
        expect("the messages", len(state.messages), count)
        expect("the last text", said[-1], _traffic.as_message(conversation[-1]).text)
        return seconds * 1e3

    async def ours(path: Path, is_open: bool = False) -> float:
        start = now()
        async with StateBus(path) as bus:
            if is_open:
                await bus.session("another").snapshot()
            return await read(bus, now() if is_open else start)

    async def theirs(path: Path) -> float:
        start = now()
        with closing(SQLiteSession("s", path)) as session:
            found = await session.get_items()
            seconds = now() - start
        expect("the items", found, items)
        return seconds * 1e3

    with ExitStack() as stack:
        loose, packed, peer = (stack.enter_context(database()) for _ in range(3))
        for path in loose, packed:
            async with StateBus(path) as bus:
                await bus.session("s").restore(events)
        async with SQLiteStore(packed) as store:
            while await store.pack(0, 100):
                pass
            await store.reclaim()
        with closing(SQLiteSession("s", peer)) as session:
            await session.add_items(items)
        subjects = {
            US: partial(ours, packed),
            _RUNNING: partial(ours, packed, is_open=True),
            _LOOSE: partial(ours, loose),
            SQLITE: partial(theirs, peer),
        }
        if work == LONG:  # No session stays loose for that long, and connecting is a small part.
            del subjects[_LOOSE], subjects[_RUNNING]
        found = rows(work, "ms", await interleave(subjects, rounds))
    return [*found, row(work, "records in the log", "records", [len(events)])]
