"""Messages that are sent to a worker in another process, on SQLite and on throwaway servers."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack

from benchmarks._measure import (
    Row,
    database,
    expect,
    now,
    percentile,
    row,
    rows,
    sleep_until,
    texts,
)
from benchmarks._targets import Target
from benchmarks._worker import CHAT, Process, worker
from statebus import Message, StateBus
from tests.servers import Postgres, Redis

NewStore = Callable[[], str]

_START = "{}, from send to the turn's start at 50 messages a second"
_HANDOVER = "{}, the gap in a handover of 20 runs"
_WAITING = "{}, a worker with 10,000 sessions that wait for approval"
_RATE = 50
_QUESTION = texts(1)[0]


def _targets(title: str) -> list[Target]:
    start, handover, waiting = (work.format(title) for work in (_START, _HANDOVER, _WAITING))
    return [
        Target(f"{start}, p99", (start, "p99"), must=100),
        Target(handover, (handover, "longest"), must=1000),
        Target(f"{waiting}, memory added", (waiting, "memory added"), must=20),
        Target(f"{waiting}, CPU", (waiting, "CPU"), must=2),
    ]


TARGETS = [*_targets("SQLite"), *_targets("PostgreSQL"), *_targets("Redis")]


def run(tiny: bool) -> list[Row]:
    with ExitStack() as stack:
        stores = {
            "SQLite": lambda: str(stack.enter_context(database())),
            "PostgreSQL": stack.enter_context(Postgres()).url,
            "Redis": stack.enter_context(Redis()).url,
        }
        return asyncio.run(_run(stores, tiny))


async def _run(stores: dict[str, NewStore], tiny: bool) -> list[Row]:
    found = []
    for title, new_store in stores.items():
        found += await _start(title, new_store(), tiny)
        found += await _handover(title, new_store(), tiny)
    count, seconds = (5, 0.1) if tiny else (10_000, 20)
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        # Parking is not timed, and waiting takes next to no work, so the stores share both.
        parked = []
        for new_store in stores.values():
            process = await stack.enter_async_context(worker(target := new_store()))
            parked.append((process, tasks.create_task(_park(target, process, count))))
        befores = [await parking for _, parking in parked]
        afters = await asyncio.gather(*(one.report(1 + count, seconds) for one, _ in parked))
    for title, before, after in zip(stores, befores, afters, strict=True):
        work = _WAITING.format(title)
        found.append(row(work, "memory added", "MB", [after["resident"] - before]))
        found.append(row(work, "CPU", "% of a core", [after["cpu"]]))
    return found


async def _start(title: str, target: str, tiny: bool) -> list[Row]:
    messages, rounds = (3, 1) if tiny else (200, 3)
    fresh = (f"{CHAT}{n}" for n in itertools.count())

    async def send(name: str, moment: float) -> float:
        await sleep_until(moment)
        sent = time.monotonic()
        await bus.session(name).send(Message.user(_QUESTION))
        return sent

    async def sample(number: int) -> tuple[float, float]:
        names, start = list(itertools.islice(fresh, messages)), now()
        sent = await asyncio.gather(*(send(id, start + n / _RATE) for n, id in enumerate(names)))
        began = (await process.report(messages * number))["began"]
        for name in names:
            expect("messages", len((await bus.session(name).answered()).messages), 2)
        delays = [(began[name] - at) * 1e3 for name, at in zip(names, sent, strict=True)]
        return percentile(delays, 50), percentile(delays, 99)

    async with StateBus(target) as bus, worker(target, timed=True) as process:
        p50, p99 = zip(*[await sample(n + 1) for n in range(rounds)], strict=True)
    return rows(_START.format(title), "ms", {"p50": p50, "p99": p99})


async def _handover(title: str, target: str, tiny: bool) -> list[Row]:
    runs, rounds = (2, 1) if tiny else (20, 5)
    longest = []
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(worker(target, timed=True))
        async with StateBus(target) as bus:
            for n in range(runs):
                await bus.session(f"task-{n}").send(Message.user(_QUESTION))
        await old.report(runs)
        for _ in range(rounds):
            new = await stack.enter_async_context(worker(target, timed=True))
            worked = (await old.stop())["worked"]
            began = (await new.report(runs))["began"]
            expect("runs handed over", sorted(began), sorted(worked))
            longest.append(max(began[name] - worked[name] for name in began) * 1e3)
            old = new
    return [row(_HANDOVER.format(title), "longest", "ms", longest)]


async def _park(target: str, process: Process, count: int) -> float:
    """Have the worker park one session and then ``count`` more, and return its memory between."""

    async def send(name: str) -> None:
        await bus.session(name).set_permissions(mode="ask")
        await bus.session(name).send(Message.user(_QUESTION))

    async def send_all() -> None:
        for n in numbers:
            await send(f"task-{n}")

    async def count_waiting() -> int:
        return len([info async for info in bus.sessions(500, status="waiting")])

    numbers = iter(range(count))
    async with StateBus(target) as bus:
        await send("first")
        before = (await process.report(1, 0.1))["resident"]
        await asyncio.gather(*(send_all() for _ in range(100)))
        await process.report(1 + count)
        async with asyncio.timeout(30):
            while await count_waiting() != 1 + count:
                await asyncio.sleep(0.1)
        while await bus.store.pack(0, 500):  # Or else the worker would, during the sample.
            pass
    return before
