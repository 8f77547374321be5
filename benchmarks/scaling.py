"""Whether the everyday calls on a session cost more when its history is long."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks._measure import (
    Row,
    async_micros,
    conversation,
    fill,
    interleave,
    micros,
    rows,
    texts,
)
from benchmarks._targets import Target
from statebus import MessageWindow, Session, StateBus

_SMALL, _LARGE = "1,000 messages", "100,000 messages"
_BATCH = 100
_LINES = texts(_BATCH)
_values = itertools.count(1)


async def _append(session: Session) -> float:
    return await async_micros(session.add_message, conversation(_LINES))


async def _set_variable(session: Session) -> float:
    keys = list((await session.snapshot()).variables)
    spread = [(keys[n * len(keys) // _BATCH], -next(_values)) for n in range(_BATCH)]
    return await async_micros(lambda pair: session.set_variable(*pair), spread)


async def _snapshot(session: Session) -> float:
    return await async_micros(lambda _: session.snapshot(), range(_BATCH * 5))


async def _window(session: Session) -> float:
    return micros(MessageWindow().select, [await session.snapshot()] * (_BATCH // 5))


_WORKS: dict[str, Callable[[Session], Awaitable[float]]] = {
    "A variable write": _set_variable,
    "A snapshot": _snapshot,
    "A window": _window,
    "An append": _append,
}
TARGETS = [
    Target(f"{work} at 100,000 messages, against 1,000", (work, _LARGE), (work, _SMALL), 1.5, 1.1)
    for work in _WORKS
]


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(*((20, 200, 1) if tiny else (1000, 100_000, 21))))


async def _run(small: int, large: int, rounds: int) -> list[Row]:
    messages = conversation(texts(large))
    async with StateBus() as bus:
        long = bus.session("long")
        await long.update(partial(fill, messages=messages))
        # Appends would soon double a short session, so each round has its own.
        shorts = [bus.session(f"short-{n}") for n in range(rounds)]
        for short in shorts:
            await short.update(partial(fill, messages=messages[:small]))
        found = []
        for work, measure in _WORKS.items():
            subjects = {
                _SMALL: partial(_warmed, measure, partial(next, iter(shorts))),
                _LARGE: partial(_warmed, measure, lambda: long),
            }
            found += rows(work, "µs", await interleave(subjects, rounds))
        return found


async def _warmed(
    measure: Callable[[Session], Awaitable[float]], pick: Callable[[], Session]
) -> float:
    session = pick()
    await measure(session)
    return await measure(session)
