"""A second process with one durable subscriber, whose handler counts events.

The two processes compare readings of the monotonic clock, which the whole machine shares.
"""

import asyncio
import json
import re
import resource
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks._measure import expect, now
from statebus import StateBus
from statebus.events import Event
from statebus.stores import store_for

#: Asks the subscriber to wait until it has heard that many events in all, and then some seconds.
Ask = Callable[[int, float], Awaitable[dict[str, Any]]]


@asynccontextmanager
async def subscriber(
    target: str, start: str, *, timed: bool = False, packs: bool = True
) -> AsyncIterator[Ask]:
    """Subscribe under a new name, which is removed at the end.

    An answer has ``seconds`` from subscribing until it had caught up, ``cpu`` during the wait, the
    process's ``peak`` memory and, if ``timed``, the ``arrivals`` since the last answer.
    """

    async def ask(events: int, seconds: float) -> dict[str, Any]:
        child.stdin.write(f"{events} {seconds}\n".encode())
        line = await asyncio.wait_for(child.stdout.readline(), 100)
        expect("the subscriber is alive", bool(line), True)
        answer = json.loads(line)
        expect("events heard", answer["heard"], events)
        return answer

    pipe, words = (
        asyncio.subprocess.PIPE,
        [target, start, "timed" if timed else "", "packs" if packs else ""],
    )
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, *words, stdin=pipe, stdout=pipe, limit=2**26
    )
    try:
        expect("the subscriber has started", await child.stdout.readline(), b"\n")
        yield ask
        child.stdin.close()
        expect("the subscriber's exit status", await asyncio.wait_for(child.wait(), 30), 0)
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


def _peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Not getrusage, whose peak on Linux starts from that of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


async def _serve(target: str, start: str, timed: str, packs: str) -> None:
    heard, arrivals = 0, {}

    async def count(event: Event) -> None:
        nonlocal heard
        heard += 1
        if timed:
            arrivals[event.cursor] = time.monotonic()

    async with StateBus(store_for(target, create=bool(packs))) as bus:
        began = now()
        with bus.subscribe(count, durable="benchmark", start=start):
            await bus.drain()
            caught_up = now() - began
            print(flush=True)
            while request := await asyncio.to_thread(sys.stdin.readline):
                events, seconds = map(float, request.split())
                while heard < events:
                    await asyncio.sleep(0.01)
                began, used = now(), time.process_time()
                await asyncio.sleep(seconds)
                cpu = (time.process_time() - used) / (now() - began) * 100
                answer = {"heard": heard, "seconds": caught_up, "cpu": cpu, "arrivals": arrivals}
                print(json.dumps(answer | {"peak": _peak_megabytes()}), flush=True)
                arrivals.clear()
    async with StateBus(store_for(target, create=bool(packs))) as bus:
        await bus.subscriber("benchmark").remove()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
