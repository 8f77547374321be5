"""Whole turns a second on PostgreSQL, with one worker process and with two."""

import asyncio
import itertools
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import psutil

from benchmarks import _traffic
from benchmarks._measure import Row, interleave, now, rows
from statebus import StateBus
from tests.servers import Postgres

WORK = "PostgreSQL, turns with one tool call"
_FIGURES = [
    ("turns a second", "turns/s"),
    ("CPU of the workers", "cores"),
    ("CPU of the whole machine", "cores"),
]


def run(tiny: bool) -> list[Row]:
    sessions, seconds, rounds = (2, 0.1, 1) if tiny else (100, 6, 3)
    with Postgres() as server, ProcessPoolExecutor(2, get_context("spawn")) as pool:

        def sample(count: int) -> tuple[float, float, float]:
            work = partial(_work, server.url(), sessions)
            list(pool.map(work, [0.1] * 2))  # Both processes have started after this.
            psutil.cpu_percent()
            rates, loads = zip(*pool.map(work, [seconds] * count), strict=True)
            return sum(rates), sum(loads), psutil.cpu_percent() / 100 * psutil.cpu_count()

        subjects = {"one worker": partial(sample, 1), "two workers": partial(sample, 2)}
        samples = asyncio.run(interleave(subjects, rounds))
    found = []
    for n, (what, unit) in enumerate(_FIGURES):
        values = {name: [one[n] for one in taken] for name, taken in samples.items()}
        found += rows(f"{WORK}: {what}", unit, values)
    return found


def _work(url: str, sessions: int, seconds: float) -> tuple[float, float]:
    """Return the turns a second, and the cores that this process used."""
    turns, done = itertools.cycle(_traffic.turns_with_one_call()), itertools.count()

    async def chat(bus: StateBus, end: float) -> None:
        session = bus.session(os.urandom(8).hex())
        while now() < end:
            await _traffic.play(session, next(turns), _traffic.at_once)
            next(done)

    async def work() -> tuple[float, float]:
        async with StateBus(url) as bus:
            start, cpu = now(), time.process_time()
            await asyncio.gather(*(chat(bus, start + seconds) for _ in range(sessions)))
            return next(done) / (now() - start), (time.process_time() - cpu) / (now() - start)

    return asyncio.run(work())
