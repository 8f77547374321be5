"""Durable appends to SQLite, from one session and from a hundred at once."""

import asyncio
from functools import partial

from benchmarks._logs import Opener, agents, append_rate, check_durability, raw, sourcing, statebus
from benchmarks._logs.graph import GRAPHS
from benchmarks._measure import US, Row, database, interleave, rows, texts
from benchmarks._targets import Target

ONE, MANY = "Durable appends, one session", "Durable appends, 100 sessions"
_rate = partial(Target, at_least=True)
TARGETS = [
    _rate(f"{ONE}, against SQLiteSession", (ONE, US), (ONE, agents.SQLITE), must=1),
    _rate(f"{ONE}, against eventsourcing", (ONE, US), (ONE, sourcing.NAME), aim=1.5),
    _rate(f"{MANY}, against SQLiteSession", (MANY, US), (MANY, agents.SQLITE), must=12, aim=30),
    _rate(f"{MANY}, against one session", (MANY, US), (ONE, US), must=6),
]
_LOGS = {
    US: statebus,
    agents.SQLITE: agents.sqlite,
    sourcing.NAME: sourcing.sqlite,
    raw.NAME: raw.sqlite,
}


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(tiny))


async def _run(tiny: bool) -> list[Row]:
    for name, opener in (_LOGS | GRAPHS).items():
        await check_durability(name, opener)
    if tiny:
        return await _compare(ONE, 1, 5, 2, 1) + await _compare(MANY, 4, 5, 2, 1)
    # A sample spans several of SQLite's checkpoints, so that one more or less does not decide it.
    return await _compare(ONE, 1, 1000, 50, 5) + await _compare(MANY, 100, 80, 2, 5)


async def _compare(work: str, sessions: int, each: int, graph_each: int, rounds: int) -> list[Row]:
    names = [f"session-{n}" for n in range(sessions)]

    async def sample(opener: Opener, lines: list[str], warm_up: int) -> float:
        with database() as path:
            async with opener(path) as log:
                return await append_rate(log, names, lines, warm_up)

    # SQLiteSession connects once for each session in each thread, so it needs many warm-ups.
    warm = 30 if rounds > 1 else 2
    subjects = {name: partial(sample, log, texts(warm + each), warm) for name, log in _LOGS.items()}
    # LangGraph slows as a thread grows, so its shorter run is in its favour.
    for name, graph in GRAPHS.items():
        subjects[name] = partial(sample, graph, texts(1 + graph_each), 1)
    return rows(work, "appends/s", await interleave(subjects, rounds))
