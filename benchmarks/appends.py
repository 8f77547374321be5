"""Durable appends to SQLite, from one session and from a hundred at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from agents import SQLiteSession

from benchmarks import _traffic
from benchmarks._logs import Opener, agents, append_rate, check_durability, raw, sourcing, statebus
from benchmarks._logs.graph import GRAPHS
from benchmarks._measure import US, Row, database, expect, interleave, now, rows, texts
from benchmarks._targets import Target
from statebus import StateBus

ONE, MANY = "Durable appends, one session", "Durable appends, 100 sessions"
REAL = f"{MANY}, real messages"
_rate = partial(Target, at_least=True)
TARGETS = [
    _rate(f"{ONE}, against SQLiteSession", (ONE, US), (ONE, agents.SQLITE), must=1),
    _rate(f"{ONE}, against eventsourcing", (ONE, US), (ONE, sourcing.NAME), aim=1.5),
    _rate(f"{REAL}, against SQLiteSession", (REAL, US), (REAL, agents.SQLITE), must=12, aim=30),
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
        return (
            await _real(2, 4, 2, 1)
            + await _compare(ONE, 1, 5, 2, 1)
            + await _compare(MANY, 4, 5, 2, 1)
        )
    # A sample spans several of SQLite's checkpoints, so that one more or less does not decide it.
    plain = await _compare(ONE, 1, 1000, 50, 5) + await _compare(MANY, 100, 80, 2, 5)
    return await _real(100, 80, 30, 5) + plain


async def _real(sessions: int, each: int, warm: int, rounds: int) -> list[Row]:
    talk = _traffic.joined(warm + each)

    async def rate(appends: list[Callable[[dict[str, Any]], Awaitable[object]]]) -> float:
        async def write(append: Callable, messages: _traffic.Conversation) -> None:
            for message in messages:
                await append(message)

        await asyncio.gather(*(write(append, talk[:warm]) for append in appends))
        start = now()
        await asyncio.gather(*(write(append, talk[warm:]) for append in appends))
        return sessions * each / (now() - start)

    async def ours() -> float:
        with database() as path:
            async with StateBus(path) as bus:
                logs = [bus.session(f"session-{n}") for n in range(sessions)]
                found = await rate(
                    [lambda m, s=s: s.add_message(_traffic.as_message(m)) for s in logs]
                )
                await _traffic.check(logs[-1], talk)
                return found

    async def theirs() -> float:
        with database() as path, ExitStack() as stack:
            logs = [
                stack.enter_context(closing(SQLiteSession(f"session-{n}", path)))
                for n in range(sessions)
            ]
            found = await rate([lambda m, s=s: s.add_items(_traffic.as_items(m)) for s in logs])
            expect(
                "the items",
                len(await logs[-1].get_items()),
                sum(len(_traffic.as_items(m)) for m in talk),
            )
            return found

    return rows(REAL, "appends/s", await interleave({US: ours, agents.SQLITE: theirs}, rounds))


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
