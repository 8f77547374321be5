"""Many replies that stream at once, each in its own task and with one viewer."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import _traffic
from benchmarks._measure import expect, now, percentile, sleep_until
from benchmarks._traffic import TOKEN, TOKENS_A_SECOND, Chunk
from statebus import Feed, StateBus
from statebus.events import ReplyDelta, TurnEnded
from statebus.formats import openai_chat

#: The replies are spread over this many moments of a token's time.
_SLOTS = 4
_TICK = 1 / TOKENS_A_SECOND / _SLOTS


class Model:
    """Has ``count`` streams of ``seconds`` each, which begin together once all are asked for.

    A token has its time whether or not anyone reads it, as one in a socket's buffer does. One
    timer serves all streams, which keeps the load generator cheap. They end once ``over`` is set,
    since real replies do not all end in the same instant.
    """

    def __init__(self, count: int, seconds: float) -> None:
        said = (m["content"] or "" for m in _traffic.joined(2000) if m["role"] == "assistant")
        self.text = "".join(said)[: round(seconds * TOKENS_A_SECOND) * TOKEN]
        *self._tokens, ending, usage = _traffic.chunks_of({"content": self.text})
        self._ending = ending, usage
        self.count, self.tokens = count, count * len(self._tokens)
        self._waiting: list[list[asyncio.Future[None]]] = [[] for _ in range(_SLOTS)]
        self._ready = asyncio.Barrier(count + 1)
        self._ticks = -1
        self.start = 0.0
        self.started, self.over = asyncio.Event(), asyncio.Event()

    async def stream(self, n: int) -> AsyncGenerator[Chunk, None]:
        loop, waiting = asyncio.get_running_loop(), self._waiting[n % _SLOTS]
        await self._ready.wait()
        for tick, chunk in zip(itertools.count(n % _SLOTS, _SLOTS), self._tokens):
            if tick > self._ticks:
                waiting.append(due := loop.create_future())
                await due
            yield chunk
        await self.over.wait()
        for chunk in self._ending:
            yield chunk

    async def run(self) -> float:
        """Give out the tokens, and return the CPU time that the process had used before them."""
        await self._ready.wait()
        self.start, cpu = now(), time.process_time()
        self.started.set()
        while self._ticks < len(self._tokens) * _SLOTS:
            await sleep_until(self.start + (self._ticks + 1) * _TICK)
            first, self._ticks = self._ticks + 1, int((now() - self.start) / _TICK)
            for tick in range(max(first, self._ticks - _SLOTS + 1), self._ticks + 1):
                for due in self._waiting[tick % _SLOTS]:
                    if not due.done():
                        due.set_result(None)
                self._waiting[tick % _SLOTS].clear()
        return cpu

    def delays(self, seen: list["Seen"], part: slice = slice(None)) -> list[float]:
        """Return the milliseconds from each token's time until its viewer had it."""
        found = []
        for n, arrivals in enumerate(seen):
            times = [at for at, text in arrivals for _ in range(0, len(text), TOKEN)]
            first = self.start + n % _SLOTS * _TICK
            found += [(at - first - k / TOKENS_A_SECOND) * 1e3 for k, at in enumerate(times)][part]
        return found


#: The pieces that one viewer got, with their times.
Seen = list[tuple[float, str]]
Subject = Callable[[Model, int, Seen], Awaitable[object]]


async def carry(model: Model, subject: Subject) -> tuple[float, list[Seen]]:
    """Return the CPU seconds from the first token until all are seen, and what each viewer saw."""
    seen: list[Seen] = [[] for _ in range(model.count)]
    async with asyncio.TaskGroup() as tasks:
        replies = [tasks.create_task(subject(model, n, one)) for n, one in enumerate(seen)]
        before = await model.run()
        for reply, one in zip(replies, seen, strict=True):
            while not reply.done() and sum(len(text) for _, text in one) < len(model.text):
                await asyncio.sleep(0.02)
        cpu = time.process_time() - before
        model.over.set()
    return cpu, seen


def check(model: Model, seen: list[Seen]) -> None:
    expect("the viewers' texts", {"".join(text for _, text in one) for one in seen}, {model.text})


def p99(delays: list[float]) -> float:
    return percentile(delays, 99)


async def nothing(model: Model, n: int, seen: Seen) -> None:
    """The load generator alone."""
    stream = model.stream(n)
    for _ in range(model.tokens // model.count):
        await anext(stream)
    await stream.aclose()


@asynccontextmanager
async def replying(path: Path) -> AsyncIterator[tuple[StateBus, Subject]]:
    async def view(feed: Feed, seen: Seen) -> None:
        async for event in feed:
            if type(event) is ReplyDelta:
                seen.append((now(), event.text))
            elif type(event) is TurnEnded:
                return

    async def reply(model: Model, n: int, seen: Seen) -> None:
        session = bus.session(f"session-{n}")
        async with session.follow() as feed, asyncio.TaskGroup() as tasks:
            tasks.create_task(view(feed, seen))
            async with session.turn() as turn:
                await openai_chat.record(turn, model.stream(n))

    async with StateBus(path) as bus:
        yield bus, reply
