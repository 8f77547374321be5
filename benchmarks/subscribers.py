"""A durable subscriber in another process, on SQLite and on a throwaway PostgreSQL.

The traffic is turns in many sessions: a question, and a reply that is streamed in pieces.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks._measure import (
    Row,
    database,
    expect,
    interleave,
    now,
    percentile,
    row,
    rows,
    sleep_until,
    texts,
)
from benchmarks._servers import populate
from benchmarks._subscriber import Ask, subscriber
from benchmarks._targets import Target
from statebus import Message, StateBus
from statebus.events import Event, ReplyDelta
from tests.servers import Postgres

NewStore = Callable[[], str]

_WRITERS = "{}, writers at full speed"
_LATENCY = "{}, from commit to handler at 1,000 events a second"
_CATCH_UP = "{}, catching up"
_MEMORY = "{}, peak memory of a subscriber that is added late"
_IDLE = "{}, a subscriber with 100,000 idle sessions"
_NONE, _ONE, _RATE = "no subscriber", "one subscriber", "events written"
_FEW, _SHORT, _LONG = (
    f"{n:,} sessions of {m} events" for n, m in [(500, 10), (5000, 10), (500, 100)]
)
#: Sessions, the turns of each, and the pieces of each reply.
_PASTS = {_FEW: (500, 1, 5), _SHORT: (5000, 1, 5), _LONG: (500, 4, 20)}
#: Besides its pieces, a turn stores its start and end, two messages and the start of its reply.
_FRAME, _PIECES = 5, 20
_QUESTION, _PIECE = texts(1)[0], texts(1, 25)[0]
#: A flush interval so short that no piece waits for it.
_AT_ONCE = 1e-9


def _targets(title: str) -> list[Target]:
    writers, latency, catch_up, idle = (
        work.format(title) for work in (_WRITERS, _LATENCY, _CATCH_UP, _IDLE)
    )
    return [
        Target(
            f"{writers}, with one subscriber against none",
            (writers, _ONE),
            (writers, _NONE),
            must=0.85,
            at_least=True,
        ),
        Target(f"{latency}, p99", (latency, "p99"), must=100),
        Target(
            f"{title}, the rate held meanwhile, in turns", (latency, _RATE), must=950, at_least=True
        ),
        *(
            Target(f"{catch_up}, {past}", (catch_up, past), must=10_000, at_least=True)
            for past in (_SHORT, _LONG)
        ),
        Target(idle, (idle, "CPU"), must=2),
    ]


TARGETS = [*_targets("SQLite"), *_targets("PostgreSQL")]


def run(tiny: bool) -> list[Row]:
    with ExitStack() as stack:
        server = stack.enter_context(Postgres())
        stores = {"SQLite": lambda: str(stack.enter_context(database())), "PostgreSQL": server.url}
        return asyncio.run(_run(stores, tiny))


async def _run(stores: dict[str, NewStore], tiny: bool) -> list[Row]:
    found = []
    for title, new_store in stores.items():
        for measure in _writers, _latency, _catching_up:
            found += await measure(title, new_store, tiny)
    # These take a minute, and next to no work, so they share that minute.
    return found + await asyncio.gather(*(_idle(*store, tiny) for store in stores.items()))


class _Agent:
    """Runs turns on a bus. It waits until each piece is stored, so that none are merged."""

    def __init__(self, bus: StateBus) -> None:
        self.bus = bus
        self._stored: dict[str, asyncio.Event] = {}
        bus.subscribe(lambda delta: self._stored[delta.session_id].set(), ReplyDelta)

    async def turn(self, name: str, pieces: int, moments: Iterator[float] | None = None) -> None:
        async with self.bus.session(name).turn() as turn:
            await turn.add_message(Message.user(_QUESTION))
            async with turn.reply(provider="openai", model="gpt-5") as reply:
                for _ in range(pieces):
                    if moments is not None:
                        await sleep_until(next(moments))
                    stored = self._stored[name] = asyncio.Event()
                    await reply.text(_PIECE)
                    await stored.wait()


async def _writers(title: str, new_store: NewStore, tiny: bool) -> list[Row]:
    sessions, turns, rounds = (4, 1, 1) if tiny else (100, 2, 7)
    fresh = (f"session-{n}" for n in itertools.count())

    async def talk(agent: _Agent, name: str) -> None:
        for _ in range(turns):
            await agent.turn(name, _PIECES)

    async def sample(agent: _Agent, ask: Ask | None) -> float:
        bus = agent.bus
        start, before = now(), bus.stats().events
        await asyncio.gather(*(talk(agent, next(fresh)) for _ in range(sessions)))
        rate = (bus.stats().events - before) / (now() - start)
        expect("events written", bus.stats().events - before, sessions * turns * (_FRAME + _PIECES))
        if ask is not None:  # What it has left to do must not slow the next sample.
            await ask(bus.stats().events, 0.3)
        return rate

    target = new_store()
    async with (
        StateBus(new_store(), flush_interval=_AT_ONCE) as alone,
        StateBus(target, flush_interval=_AT_ONCE) as heard,
        subscriber(target, "beginning") as ask,
    ):
        subjects = {
            _NONE: partial(sample, _Agent(alone), None),
            _ONE: partial(sample, _Agent(heard), ask),
        }
        return rows(_WRITERS.format(title), "events/s", await interleave(subjects, rounds))


async def _latency(title: str, new_store: NewStore, tiny: bool) -> list[Row]:
    sessions, turns, rounds = (5, 2, 1) if tiny else (40, 3, 3)
    period = sessions * (_FRAME + _PIECES) / 1000
    committed: dict[str, float] = {}

    def note(event: Event) -> None:
        committed[event.cursor] = time.monotonic()

    async def talk(n: int, start: float) -> None:
        moments = itertools.count(start + n * period / sessions, period / _PIECES)
        await sleep_until(next(moments))
        for _ in range(turns):
            await agent.turn(f"session-{n}", _PIECES, moments)

    async def sample() -> tuple[float, float, float]:
        committed.clear()
        start, full = now(), time.monotonic() + period
        await asyncio.gather(*(talk(n, start) for n in range(sessions)))
        arrivals = (await ask(bus.stats().events, 0))["arrivals"]
        # Sessions join during the first period and leave during the last. Between, all stream.
        steady = [
            cursor
            for cursor, at in committed.items()
            if full <= at < full + turns * period - period
        ]
        delays = [(arrivals[cursor] - committed[cursor]) * 1e3 for cursor in steady or committed]
        return percentile(delays, 50), percentile(delays, 99), len(steady) / (turns - 1) / period

    target = new_store()
    async with (
        StateBus(target, flush_interval=_AT_ONCE) as bus,
        subscriber(target, "beginning", timed=True) as ask,
    ):
        agent = _Agent(bus)
        bus.subscribe(note)
        p50, p99, rates = zip(*[await sample() for _ in range(rounds)], strict=True)
    work = _LATENCY.format(title)
    return [*rows(work, "ms", {"p50": p50, "p99": p99}), row(work, _RATE, "events/s", rates)]


async def _catching_up(title: str, new_store: NewStore, tiny: bool) -> list[Row]:
    rates, peaks = {}, {}
    for past, (sessions, turns, pieces) in _PASTS.items():
        target = new_store()
        events = await _write_past(target, sessions // 250 if tiny else sessions, turns, pieces)
        answers = []
        for _ in range(1 if tiny or past == _FEW else 3):
            async with subscriber(target, "beginning") as ask:
                answers.append(await ask(events, 0))
        rates[past] = [events / answer["seconds"] for answer in answers]
        peaks[past] = [answer["peak"] for answer in answers]
    return rows(_CATCH_UP.format(title), "events/s", rates) + rows(
        _MEMORY.format(title), "MB", peaks
    )


async def _write_past(target: str, sessions: int, turns: int, pieces: int) -> int:
    """Store copies of one conversation, and return how many events that makes."""
    async with StateBus(flush_interval=_AT_ONCE) as bus:
        agent = _Agent(bus)
        for _ in range(turns):
            await agent.turn("model", pieces)
        log = await bus.session("model").history()
    expect("events in a session", len(log), turns * (_FRAME + pieces))
    numbers = iter(range(sessions))

    async def copy() -> None:
        for n in numbers:
            await bus.session(f"session-{n}").restore(log)

    async with StateBus(target) as bus:
        await asyncio.gather(*(copy() for _ in range(100)))
    return sessions * len(log)


async def _idle(title: str, new_store: NewStore, tiny: bool) -> Row:
    target = new_store()
    async with StateBus(target) as bus:
        await populate(bus, 100 if tiny else 100_000)
    async with subscriber(target, "now", packs=False) as ask:
        cpu = (await ask(0, 0.1 if tiny else 65))["cpu"]
    return row(_IDLE.format(title), "CPU", "% of a core", [cpu])
