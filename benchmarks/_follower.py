"""A second process that follows sessions, and the measurements taken with it.

The two processes compare readings of the monotonic clock, which the whole machine shares.
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from benchmarks._measure import Row, expect, now, percentile, row, sleep_until, texts
from statebus import Feed, Message, StateBus
from statebus.events import MessageAdded

P99 = "p99 from the commit"
RATE = "events written"
#: Asks the follower to wait for that many more messages and then that many seconds.
Ask = Callable[[int, float], Awaitable[dict[str, Any]]]


@asynccontextmanager
async def follower(target: str, sessions: int) -> AsyncIterator[Ask]:
    """Follow ``session-0`` and onwards. Answers give ``arrivals``, and ``cpu`` during the wait."""

    async def ask(messages: int, seconds: float) -> dict[str, Any]:
        child.stdin.write(f"{messages} {seconds}\n".encode())
        answer = await asyncio.wait_for(child.stdout.readline(), 60)
        expect("the follower is alive", bool(answer), True)
        return json.loads(answer)

    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, target, str(sessions), stdin=pipe, stdout=pipe, limit=2**26
    )
    try:
        await ask(0, 0)
        yield ask
        child.stdin.close()
        expect("the follower's exit status", await asyncio.wait_for(child.wait(), 15), 0)
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


async def latency(work: str, target: str, rate: int, tiny: bool) -> list[Row]:
    """Write ``rate`` messages a second over 100 sessions that another process follows."""
    sessions, count, rounds = (5, 20, 1) if tiny else (100, 2 * rate, 3 if rate < 1000 else 5)
    async with StateBus(target) as bus, follower(target, sessions) as ask:
        await _sample(bus, ask, sessions, sessions, rate)
        samples = [await _sample(bus, ask, sessions, count, rate) for _ in range(rounds)]
    committed, called, rates = zip(*samples, strict=True)
    return [
        row(work, "p50 from the commit", "ms", [percentile(one, 50) for one in committed]),
        row(work, P99, "ms", [percentile(one, 99) for one in committed]),
        row(work, "p99 from the call", "ms", [percentile(one, 99) for one in called]),
        row(work, RATE, "events/s", rates),
    ]


async def _sample(bus: StateBus, ask: Ask, sessions: int, count: int, rate: int) -> tuple:
    lines, called, committed = texts(count), {}, {}

    async def write(first: int) -> None:
        session = bus.session(f"session-{first}")
        for n in range(first, count, sessions):
            await sleep_until(start + (n + 1) / rate)
            message = Message.user(lines[n])
            called[message.id] = time.monotonic()
            await session.add_message(message)

    def note(event: MessageAdded) -> None:
        committed[event.message.id] = time.monotonic()

    with bus.subscribe(note, MessageAdded):
        start = now()
        await asyncio.gather(*map(write, range(sessions)))
        reached = count / (now() - start)
    arrivals = (await ask(count, 0))["arrivals"]
    expect("the messages that arrived", arrivals.keys(), called.keys())
    delays = (
        [(arrivals[id] - at) * 1e3 for id, at in since.items()] for since in (committed, called)
    )
    return *delays, reached


async def _serve(target: str, sessions: int) -> None:
    arrivals: dict[str, float] = {}

    async def listen(feed: Feed) -> None:
        async for event in feed:
            if isinstance(event, MessageAdded):
                arrivals[event.message.id] = time.monotonic()

    async with StateBus(target) as bus, AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        feeds = (bus.session(f"session-{n}").follow() for n in range(sessions))
        entered = await asyncio.gather(*map(stack.enter_async_context, feeds))
        listeners = [group.create_task(listen(feed)) for feed in entered]
        while request := await asyncio.to_thread(sys.stdin.readline):
            messages, seconds = map(float, request.split())
            while len(arrivals) < messages:
                await asyncio.sleep(0.01)
            start, used = now(), time.process_time()
            await asyncio.sleep(seconds)
            cpu = (time.process_time() - used) / (now() - start) * 100
            print(json.dumps({"arrivals": arrivals, "cpu": cpu}), flush=True)
            arrivals.clear()
        for listener in listeners:
            listener.cancel()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))
