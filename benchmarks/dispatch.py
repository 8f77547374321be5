"""The cost of a write in memory, and of each plain subscriber that hears of it."""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio
import blinker
import psygnal

from benchmarks._measure import (
    US,
    Row,
    async_micros,
    conversation,
    interleave,
    micros,
    rows,
    texts,
)
from benchmarks._targets import Target
from statebus import Message, StateBus

EXTRA, ADD = "Each extra plain subscriber", "add_message in memory, 3 subscribers"
_PSYGNAL, _LOOP, _WIRING = "psygnal emit_fast", "a bare loop", "anyio.Lock + list + blinker"
TARGETS = [
    Target(f"{EXTRA}, against psygnal", (EXTRA, US), (EXTRA, _PSYGNAL), must=1),
    Target(f"{EXTRA}, against a bare loop", (EXTRA, US), (EXTRA, _LOOP), aim=1),
    Target(f"{ADD}, against a lock, a list and blinker", (ADD, US), (ADD, _WIRING), 0.7, 0.33),
]
_MORE = 200


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(50 if tiny else 2000, 1 if tiny else 15))


async def _run(count: int, rounds: int) -> list[Row]:
    emitters = {US: _statebus, _PSYGNAL: _psygnal, "blinker": _blinker, _LOOP: _loop}
    slopes = {name: partial(_slope, emit, range(count // 2)) for name, emit in emitters.items()}
    lines = texts(count)
    adders = {
        US: partial(_add, lines, build=False),
        f"{US}, building the message too": partial(_add, lines, build=True),
        _WIRING: partial(_wire, lines, fast_acquire=False),
        "the same with fast_acquire": partial(_wire, lines, fast_acquire=True),
    }
    extra = rows(EXTRA, "µs", await interleave(slopes, rounds))
    return extra + rows(ADD, "µs", await interleave(adders, rounds))


def _handlers(count: int) -> list[Callable[[object], None]]:
    return [lambda event: None for _ in range(count)]


async def _slope(emit: Callable, items: range) -> float:
    return (await emit(_handlers(1 + _MORE), items) - await emit(_handlers(1), items)) / _MORE


async def _statebus(handlers: list[Callable], items: range) -> float:
    async with StateBus() as bus:
        for handler in handlers:
            bus.subscribe(handler)
        return await async_micros(partial(bus.session("s").set_variable, "n"), items)


async def _psygnal(handlers: list[Callable], items: range) -> float:
    signal = psygnal.SignalInstance((object,))
    for handler in handlers:
        signal.connect(handler)
    return micros(signal.emit_fast, items)


async def _blinker(handlers: list[Callable], items: range) -> float:
    signal = blinker.Signal()
    for handler in handlers:
        signal.connect(handler, weak=False)
    return micros(signal.send, items)


async def _loop(handlers: list[Callable], items: range) -> float:
    def emit(item: object) -> None:
        for handler in handlers:
            handler(item)

    return micros(emit, items)


async def _add(lines: list[str], build: bool) -> float:
    async with StateBus() as bus:
        for handler in _handlers(3):
            bus.subscribe(handler)
        add = bus.session("s").add_message
        if build:
            return await async_micros(lambda line: add(Message.user(line)), lines)
        return await async_micros(add, conversation(lines))


async def _wire(lines: list[str], fast_acquire: bool) -> float:
    lock, history, signal = anyio.Lock(fast_acquire=fast_acquire), [], blinker.Signal()
    for handler in _handlers(3):
        signal.connect(handler, weak=False)

    async def add(message: Message) -> None:
        async with lock:
            history.append(message)
            signal.send(message)

    return await async_micros(add, conversation(lines))
