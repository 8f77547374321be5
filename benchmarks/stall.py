"""The longest stall of the event loop while 1,000 sessions stream and a long one opens.

Nothing is frozen or tuned here: the collector's pauses count, as they would in an app.
"""

import asyncio
import gc
import shutil
from functools import partial
from pathlib import Path

from benchmarks._measure import (
    Row,
    conversation,
    database,
    expect,
    fill,
    now,
    row,
    sleep_until,
    texts,
)
from benchmarks._stalls import StallWatch
from benchmarks._targets import Target
from statebus import StateBus

_WORKS = {rate: f"1,000 sessions stream {rate} pieces a second each" for rate in (2, 30)}
_STALL = "longest stall of the loop"
_FIGURES = [
    (_STALL, "ms"),
    ("longest garbage collection", "ms"),
    ("longest stall, less the collections in it", "ms"),
    ("opening 10,000 messages meanwhile", "ms"),
    ("pieces taken", "pieces/s"),
]
TARGETS = [Target(f"Longest stall, {work}", (work, _STALL), must=20) for work in _WORKS.values()]


def run(tiny: bool) -> list[Row]:
    sessions, history, seconds, rounds = (10, 50, 0.1, 1) if tiny else (1000, 10_000, 2.0, 3)
    found = []
    with database() as template:
        asyncio.run(_prepare(template, history))
        for rate, work in _WORKS.items():
            samples = []
            for _ in range(rounds):
                with database() as path:
                    shutil.copy(template, path)
                    gc.collect()
                    samples.append(asyncio.run(_sample(path, sessions, rate, seconds, history)))
            for (subject, unit), values in zip(_FIGURES, zip(*samples, strict=True), strict=True):
                found.append(row(work, subject, unit, values))
    return found


async def _prepare(path: Path, history: int) -> None:
    async with StateBus(path) as bus:
        await bus.session("long").update(partial(fill, messages=conversation(texts(history))))


async def _sample(path: Path, sessions: int, rate: int, seconds: float, history: int) -> tuple:
    """Measure from when every reply is under way, and until before the first one ends."""
    ready, stop, pieces = asyncio.Barrier(sessions + 1), False, 0

    async def stream(n: int) -> None:
        nonlocal pieces
        async with bus.session(f"session-{n}").turn() as turn, turn.reply() as reply:
            await reply.text("word ")
            await ready.wait()
            due = now() + n / sessions / rate
            while not stop:
                await sleep_until(due)
                await reply.text("word ")
                pieces += 1
                due = max(due + 1 / rate, now())

    async with StateBus(path) as bus, asyncio.TaskGroup() as group:
        for n in range(sessions):
            group.create_task(stream(n))
        await ready.wait()
        await asyncio.sleep(seconds / 4)
        with StallWatch() as watch:
            start, before = now(), pieces
            await asyncio.sleep(seconds / 4)
            opening = now()
            state = await bus.session("long").snapshot()
            opened = now() - opening
            await sleep_until(start + seconds)
        taken = (pieces - before) / (now() - start)
        stop = True
    expect("messages in the long session", len(state.messages), history)
    return watch.stall * 1e3, watch.collection * 1e3, watch.own * 1e3, opened * 1e3, taken
