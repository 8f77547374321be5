"""Opening a long session that nothing in the process has seen, and reading all its text."""

import asyncio
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks._logs import Opener, agents, sourcing, statebus, write
from benchmarks._measure import US, Row, database, expect, interleave, now, rows, texts
from benchmarks._targets import Target

WORK = "Opening a 10,000-message session"
TARGETS = [
    Target(f"{WORK}, against SQLiteSession", (WORK, US), (WORK, agents.SQLITE), must=1.2, aim=0.5)
]
_LOGS = {US: statebus, agents.SQLITE: agents.sqlite, sourcing.NAME: sourcing.sqlite}


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(texts(20 if tiny else 10_000), 1 if tiny else 9))


async def _run(lines: list[str], rounds: int) -> list[Row]:
    async def sample(opener: Opener, path: Path) -> float:
        start = now()
        async with opener(path) as log:
            found = await log.read("long")
            seconds = now() - start
        expect("the texts", found, lines)
        return seconds * 1e3

    subjects = {}
    with ExitStack() as stack:
        for name, opener in _LOGS.items():
            path = stack.enter_context(database())
            async with opener(path) as log:
                await write(log, ["long"], lines)
            subjects[name] = partial(sample, opener, path)
        return rows(WORK, "ms", await interleave(subjects, rounds))
