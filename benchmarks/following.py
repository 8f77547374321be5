"""Following a SQLite file from another process: how late events come, and the cost of waiting."""

import asyncio

from benchmarks._follower import P99, follower, latency
from benchmarks._measure import Row, database, row
from benchmarks._targets import Target

BUSY = "SQLite, to a follower in another process at 100 events a second"
IDLE, _CPU = "SQLite, following 100 idle sessions", "CPU"
TARGETS = [Target(f"{BUSY}, p99", (BUSY, P99), must=50), Target(IDLE, (IDLE, _CPU), must=1)]


def run(tiny: bool) -> list[Row]:
    with database() as path:
        return asyncio.run(_run(str(path), tiny))


async def _run(path: str, tiny: bool) -> list[Row]:
    found = await latency(BUSY, path, 100, tiny)
    async with follower(path, 5 if tiny else 100) as ask:
        await ask(0, 0 if tiny else 0.5)
        used = [(await ask(0, seconds))["cpu"] for seconds in ([0.1] if tiny else [1.5] * 3)]
    return [*found, row(IDLE, _CPU, "% of a core", used)]
