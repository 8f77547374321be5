"""The size of a closed SQLite database, over the size of the text in it."""

import asyncio

from benchmarks._logs import Opener, agents, sourcing, statebus, write
from benchmarks._logs.graph import GRAPHS
from benchmarks._measure import US, Row, bytes_on_disk, database, expect, row, texts
from benchmarks._targets import Target

SHORT, LONG = "Bytes on disk, 200 messages", "Bytes on disk, 5,000 messages"
TARGETS = [Target(LONG, (LONG, US), must=1.6, aim=1.3)]
_LOGS = {US: statebus, agents.SQLITE: agents.sqlite, sourcing.NAME: sourcing.sqlite}


def run(tiny: bool) -> list[Row]:
    # By default LangGraph stores the whole history at each step: gigabytes for the long session.
    works = [(SHORT, 3 if tiny else 200, _LOGS | GRAPHS), (LONG, 20 if tiny else 5000, _LOGS)]
    return [
        row(work, name, "× the text", [asyncio.run(_overhead(opener, texts(count)))])
        for work, count, logs in works
        for name, opener in logs.items()
    ]


async def _overhead(opener: Opener, lines: list[str]) -> float:
    with database() as path:
        async with opener(path) as log:
            await write(log, ["session"], lines)
            expect("the texts", await log.read("session"), lines)
        return bytes_on_disk(path) / sum(map(len, lines))
