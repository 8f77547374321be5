"""The size of a closed SQLite database, over the size of the text in it, and what packing saves."""

import asyncio
import random
import tracemalloc
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from agents import SQLiteSession

from benchmarks import _traffic
from benchmarks._logs import Opener, agents, sourcing, statebus, write
from benchmarks._logs.graph import GRAPHS
from benchmarks._measure import US, Row, allocations, bytes_on_disk, database, expect, row, texts
from benchmarks._targets import Target
from statebus import Message, StateBus
from statebus.stores.sqlite import SQLiteStore

SHORT, LONG = "Bytes on disk, 200 messages", "Bytes on disk, 5,000 messages"
STREAMED = "Bytes on disk, streamed turns with tools"
VARIABLE = "Bytes on disk, a 50 KB variable set 300 times"
FILES = "Memory to open a session with 200 attachments of 2 MB"
_LOOSE, _PACKED = f"{US}, loose", f"{US}, packed"
TARGETS = [
    Target(LONG, (LONG, US), must=1.6, aim=1.3),
    Target(f"{STREAMED}, packed", (STREAMED, _PACKED), must=1.8, aim=1.2),
    Target(FILES, (FILES, US), must=10),
]
_LOGS = {US: statebus, agents.SQLITE: agents.sqlite, sourcing.NAME: sourcing.sqlite}


def run(tiny: bool) -> list[Row]:
    # By default LangGraph stores the whole history at each step: gigabytes for the long session.
    works = [(SHORT, 3 if tiny else 200, _LOGS | GRAPHS), (LONG, 20 if tiny else 5000, _LOGS)]
    plain = [
        row(work, name, "× the text", [asyncio.run(_overhead(opener, texts(count)))])
        for work, count, logs in works
        for name, opener in logs.items()
    ]
    return [
        *plain,
        *asyncio.run(_streamed(tiny)),
        *asyncio.run(_variable(5 if tiny else 300)),
        row(FILES, US, "MB", [asyncio.run(_attachments(2 if tiny else 200))]),
    ]


async def _overhead(opener: Opener, lines: list[str]) -> float:
    with database() as path:
        async with opener(path) as log:
            await write(log, ["session"], lines)
            expect("the texts", await log.read("session"), lines)
        return bytes_on_disk(path) / sum(map(len, lines))


async def _growth(write: Callable[[StateBus], Awaitable[object]]) -> dict[str, int]:
    """Return the bytes beyond an empty store, as they were written and once they are packed."""

    async def histories(path: Path) -> list[object]:
        async with StateBus(SQLiteStore(path, create=False)) as bus:
            return [await bus.session(info.id).history() for info in await bus.sessions()]

    with database() as path:
        async with SQLiteStore(path):
            pass
        empty = bytes_on_disk(path)
        async with StateBus(SQLiteStore(path, create=False)) as bus:  # Which does not pack.
            await write(bus)
        loose, before = bytes_on_disk(path), await histories(path)
        async with SQLiteStore(path) as store:
            while await store.pack(0, 100):
                pass
            await store.reclaim()
        expect("the packed events", await histories(path), before)
        return {_LOOSE: loose - empty, _PACKED: bytes_on_disk(path) - empty}


async def _streamed(tiny: bool) -> list[Row]:
    talks = _traffic.made_up(2, 1) if tiny else _traffic.conversations()

    async def play(bus: StateBus) -> None:
        sessions = [bus.session(f"session-{n}") for n in range(len(talks))]
        await asyncio.gather(*map(_traffic.play, sessions, talks))
        await asyncio.gather(*map(_traffic.check, sessions, talks))

    sizes = await _growth(play)
    with database() as path:
        SQLiteSession("empty", path).close()
        empty = bytes_on_disk(path)
        for n, talk in enumerate(talks):
            with closing(SQLiteSession(f"session-{n}", path)) as session:
                for message in talk:
                    await session.add_items(_traffic.as_items(message))
        sizes[agents.SQLITE] = bytes_on_disk(path) - empty
    text = sum(map(_traffic.text_bytes, talks))
    return [row(STREAMED, name, "× the text", [size / text]) for name, size in sizes.items()]


async def _variable(count: int) -> list[Row]:
    async def edit(bus: StateBus) -> None:
        rng, lines = random.Random(0), texts(1000 + 3 * count, 50)
        for _ in range(count):
            for _ in range(3):
                lines[rng.randrange(1000)] = lines.pop()
            await bus.session("session").set_variable("draft", "".join(lines[:1000]))

    return [
        row(VARIABLE, name, "KB", [size / 1000]) for name, size in (await _growth(edit)).items()
    ]


async def _attachments(count: int) -> float:
    with database() as path:
        async with StateBus(path) as bus:
            session = bus.session("session")
            for n in range(count):
                block = await session.attach(random.randbytes(2_000_000), name=f"{n}.png")
                await session.add_message(Message.user(["Look at this.", block]))
        async with StateBus(path) as bus:
            with allocations():
                messages = (await bus.session("session").snapshot()).messages
                peak = tracemalloc.get_traced_memory()[1]
        expect("the sizes", [m.attachments[0].size for m in messages], [2_000_000] * count)
        return peak / 1e6
