"""How long a token takes to reach its viewer as one process carries more live replies."""

import asyncio
import gc
import statistics

import psutil

from benchmarks import _live
from benchmarks._live import Model, carry, p99
from benchmarks._measure import Row, database, expect, now, row, sleep_until
from benchmarks._targets import Target
from statebus.events import TurnEnded

WORK, OVERLOAD = "From token to viewer, p99", "Twice the least load that takes over 250 ms"
_STOP = "from Stop to the end of the turn, slowest of 10"
_LOST = "leases lost"
_BOUND = 250
TARGETS = [
    Target(f"{WORK}, 600 live replies", (WORK, "600 live replies"), must=_BOUND),
    Target(f"{WORK}, 1,500 live replies", (WORK, "1,500 live replies"), aim=_BOUND),
    Target(f"{OVERLOAD}: {_STOP}", (OVERLOAD, _STOP), must=1000),
    Target(f"{OVERLOAD}: {_LOST}", (OVERLOAD, _LOST), must=0),
]


def run(tiny: bool) -> list[Row]:
    scale, seconds, rounds = (100, 0.1, 1) if tiny else (1, 8, 3)
    found, too_many = [], []
    for count in 100, 600, 1000, 1500:
        delays = [asyncio.run(_delay(count // scale, seconds)) for _ in range(rounds)]
        found.append(row(WORK, f"{count:,} live replies", "ms", delays))
        too_many += [count] * (statistics.median(delays) > _BOUND)
    delays = [
        asyncio.run(_delay_with_rare_collections(600 // scale, seconds)) for _ in range(rounds)
    ]
    found.append(row(WORK, "600 live replies, gc.set_threshold(50_000)", "ms", delays))
    most = min(too_many, default=count)
    # This lasts longer than a lease, which therefore has to be renewed.
    return found + asyncio.run(_overload(10 + 2 * most // scale if tiny else 2 * most, 5 * seconds))


async def _delay(count: int, seconds: float) -> float:
    gc.collect()
    with database() as path:
        async with _live.replying(path) as (_, reply):
            _, seen = await carry(model := Model(count, seconds), reply)
    _live.check(model, seen)
    return p99(model.delays(seen))


async def _delay_with_rare_collections(count: int, seconds: float) -> float:
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        return await _delay(count, seconds)
    finally:
        gc.set_threshold(*usual)


async def _overload(count: int, seconds: float) -> list[Row]:
    model, memory = Model(count, seconds), psutil.Process().memory_info
    stopped, names = range(count - 10, count), [f"session-{n}" for n in range(count - 10)]
    sizes, stops, lost = [], [], set()

    async def stop(n: int) -> None:
        async with bus.session(f"session-{n}").follow() as feed:
            start = now()
            if await bus.session(f"session-{n}").cancel():
                while type(await anext(feed)) is not TurnEnded:
                    pass
            stops.append((now() - start) * 1e3)

    async def watch() -> None:
        await model.started.wait()
        async with asyncio.TaskGroup() as tasks:
            for step, n in enumerate(stopped):
                await sleep_until(model.start + seconds * (0.2 + 0.07 * step))
                sizes.append(memory().rss / 1e6)
                tasks.create_task(stop(n))
                lost.update(set(names) - await bus.store.leased(names))

    with database() as path:
        async with _live.replying(path) as (bus, reply):
            (_, seen), _ = await asyncio.gather(carry(model, reply), watch())
    _live.check(model, seen := seen[: len(names)])
    expect("the stops", len(stops), len(stopped))
    half = round(seconds * 25)
    figures = [
        ("live replies", "replies", count),
        ("p99 from token to viewer, first half", "ms", p99(model.delays(seen, slice(half)))),
        ("p99 from token to viewer, second half", "ms", p99(model.delays(seen, slice(half, None)))),
        ("memory after 8 seconds", "MB", sizes[0]),
        ("memory after 33 seconds", "MB", sizes[-1]),
        (_STOP, "ms", max(stops)),
        (_LOST, "leases", len(lost)),
    ]
    return [row(OVERLOAD, subject, unit, [value]) for subject, unit, value in figures]
