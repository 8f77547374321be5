"""One sample of work, on whichever release of statebus this process imports."""

import asyncio
import json
import sys
import time
from functools import partial

from benchmarks import _traffic
from benchmarks._measure import database, expect, micros
from statebus import AppState, Session, StateBus


async def turns(sessions: int, each: int, pace: _traffic.Pace) -> tuple[float, float]:
    """Return the milliseconds of CPU and the commits of a turn, with a viewer on each session."""
    turns = _traffic.turns_with_one_call()
    talks = [
        [message for k in range(each) for message in turns[(n * each + k) % len(turns)]]
        for n in range(sessions)
    ]

    async def generate(talk: _traffic.Conversation) -> None:
        for message in talk:
            if message["role"] == "assistant":
                async for _ in pace(_traffic.chunks_of(message)):
                    pass

    async def view(session: Session) -> None:
        async with session.follow() as feed:
            async for _ in feed:
                pass

    start = time.process_time()
    await asyncio.gather(*map(generate, talks))
    generator = time.process_time() - start
    with database() as path:
        async with StateBus(path) as bus:
            await _traffic.play(bus.session("warm"), turns[0], _traffic.at_once)
            handles = [bus.session(f"session-{n}") for n in range(sessions)]
            viewers = [asyncio.create_task(view(session)) for session in handles]
            start, before = time.process_time(), bus.stats().commits
            await asyncio.gather(*map(partial(_traffic.play, pace=pace), handles, talks))
            cpu, commits = time.process_time() - start, bus.stats().commits - before
            await asyncio.gather(*map(_traffic.check, handles, talks))
        await asyncio.gather(*viewers)
    return (cpu - generator) / sessions / each * 1e3, commits / sessions / each


def adding(count: int) -> float:
    """Return the microseconds of adding a reply that has a provider and usage."""
    replies = [m for m in _traffic.joined(4 * count) if m["role"] == "assistant"]
    messages = [_traffic.as_message(message) for message in replies[:count]]
    state = AppState("s")
    for _ in range(3):
        state.subscribe(lambda event: None)
    taken = micros(state.add_message, messages)
    expect("the messages", list(state.messages), messages)
    return taken


if __name__ == "__main__":
    work, *sizes = sys.argv[1:]
    if work == "adding":
        print(json.dumps([adding(*map(int, sizes))]))
    else:
        print(json.dumps(asyncio.run(turns(*map(int, sizes), getattr(_traffic, work)))))
