"""The memory that an open session with ten short messages holds while nobody uses it."""

import asyncio
from pathlib import Path

from benchmarks._measure import Row, allocations, conversation, database, expect, row, texts
from benchmarks._targets import Target
from statebus import StateBus

WORK = "An idle session with 10 short messages"
_SQLITE = "SQLite"
TARGETS = [Target(WORK, (WORK, _SQLITE), must=16, aim=8)]


def run(tiny: bool) -> list[Row]:
    count = 10 if tiny else 500
    with database() as path:
        stores = {_SQLITE: path, "memory, which holds the log too": None}
        return [
            row(WORK, name, "KB", [asyncio.run(_each(store, count))])
            for name, store in stores.items()
        ]


async def _each(store: Path | None, count: int) -> float:
    async def chat(name: str, lines: list[str]) -> None:
        for message in conversation(lines):
            await bus.session(name).add_message(message)

    async def chats(prefix: str) -> None:
        lines = texts(count * 10, size=40)
        await asyncio.gather(*(chat(f"{prefix}-{n}", lines[n::count]) for n in range(count)))
        await asyncio.sleep(0)  # The loop holds the finished tasks until its next step.

    async with StateBus(store, max_idle_sessions=2 * count) as bus:
        await chats("warm-up")
        with allocations() as live:
            await chats("session")
            size = live()
        expect("sessions in memory", bus.stats().sessions_in_memory, 2 * count)
    return size / count / 1000
