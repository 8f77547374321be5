"""The time from publishing until three async subscribers have all handled the event."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import bubus
from pyee.asyncio import AsyncIOEventEmitter

from benchmarks._measure import US, Row, async_micros, interleave, rows
from statebus import StateBus

Handler = Callable[[object], Awaitable[None]]
Publish = Callable[[int], Awaitable[object]]
_SUBSCRIBERS = 3
#: bubus refuses events once 100 are pending.
_BURSTS = {"3 async subscribers, one event at a time": 1, "3 async subscribers, bursts of 40": 40}


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(40 if tiny else 1000, 1 if tiny else 7))


async def _run(events: int, rounds: int) -> list[Row]:
    buses = {US: _statebus, "asyncio.Queue": _queues, "pyee": _pyee, "bubus": _bubus}
    found = []
    for work, burst in _BURSTS.items():
        subjects = {
            name: partial(
                _sample, bus, burst, max(burst, events // 10) if bus is _bubus else events
            )
            for name, bus in buses.items()
        }
        found += rows(work, "µs an event", await interleave(subjects, rounds))
    return found


async def _sample(bus: Callable, burst: int, events: int) -> float:
    owed, done = 0, asyncio.Event()

    def subscriber(name: str) -> Handler:
        async def handle(event: object) -> None:
            nonlocal owed
            owed -= 1
            if not owed:
                done.set()

        handle.__name__ = name  # bubus warns of handlers that share a name.
        return handle

    async def send(first: int) -> None:
        nonlocal owed
        owed = burst * _SUBSCRIBERS
        done.clear()
        for n in range(first, first + burst):
            await publish(n)
        await done.wait()

    async with bus([subscriber(f"handler_{n}") for n in range(_SUBSCRIBERS)]) as publish:
        await send(-burst)
        return await async_micros(send, range(0, events, burst)) / burst


@asynccontextmanager
async def _statebus(handlers: list[Handler]) -> AsyncIterator[Publish]:
    async with StateBus() as bus:
        for handler in handlers:
            bus.subscribe(handler)
        yield partial(bus.session("s").set_variable, "n")


@asynccontextmanager
async def _queues(handlers: list[Handler]) -> AsyncIterator[Publish]:
    queues: list[asyncio.Queue[int]] = [asyncio.Queue(1024) for _ in handlers]

    async def consume(queue: asyncio.Queue[int], handler: Handler) -> None:
        while True:
            await handler(await queue.get())

    async def publish(n: int) -> None:
        for queue in queues:
            await queue.put(n)

    async with asyncio.TaskGroup() as group:
        consumers = list(map(group.create_task, map(consume, queues, handlers)))
        yield publish
        for consumer in consumers:
            consumer.cancel()


@asynccontextmanager
async def _pyee(handlers: list[Handler]) -> AsyncIterator[Publish]:
    async def publish(n: int) -> None:
        emitter.emit("changed", n)

    emitter = AsyncIOEventEmitter()
    for handler in handlers:
        emitter.on("changed", handler)
    yield publish
    await emitter.wait_for_complete()


class Changed(bubus.BaseEvent):
    n: int


@asynccontextmanager
async def _bubus(handlers: list[Handler]) -> AsyncIterator[Publish]:
    async def publish(n: int) -> None:
        bus.dispatch(Changed(n=n))

    bus = bubus.EventBus()
    for handler in handlers:
        bus.on(Changed, handler)
    try:
        yield publish
    finally:
        await bus.stop(clear=True)
