"""Sessions stream while followers come and go, and nothing piles up.

With STATEBUS_LONG=1 it is 1,000 sessions at a time for ten minutes; pick a store with ``-k``.
"""

import itertools
import random

import anyio
import pytest

from statebus import Message, StateBus
from tests.engine.support import LONG, resources, seqs
from tests.loop.support import done

pytestmark = [pytest.mark.anyio] if LONG else [pytest.mark.anyio, pytest.mark.embedded]

SESSIONS, PIECES, SECONDS = (1000, 50, 600) if LONG else (20, 4, 0)
WARM_UP, FEWEST_ROUNDS = 2, 8


async def converse(session, chance):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hello"))
        async with turn.reply() as reply:
            for _ in range(PIECES):
                await reply.text("word ")
                await anyio.sleep(chance.uniform(0, PIECES / 500))
            await reply.tool_call("search")
        if chance.random() < 0.2:
            await session.cancel()
        await turn.run_tool(reply.tool_calls[0], done)


async def come_and_go(session, chance):
    """Reconnect again and again from the last cursor, until the turn has ended."""
    seen = []
    while not seen or seen[-1].type != "turn_ended":
        async with session.follow(after=seen[-1].cursor if seen else 0) as feed:
            with anyio.move_on_after(chance.uniform(0.01, PIECES / 25)):
                for _ in range(chance.randint(1, PIECES)):
                    seen.append(await anext(feed))
                    if seen[-1].type == "turn_ended":
                        break
    assert seqs(seen) == list(range(1, len(seen) + 1))


@pytest.mark.timeout(SECONDS + 600)
async def test_memory_tasks_and_descriptors_stay_flat(durable, failures):
    async def listen(event):
        await anyio.sleep(0)

    chance, samples, end = random.Random(1), [], anyio.current_time() + SECONDS
    options = {"on_error": failures, "max_idle_sessions": SESSIONS // 2}
    async with StateBus(durable, **options) as bus, StateBus(durable, **options) as other:
        bus.subscribe(listen, concurrency=4, buffer=SESSIONS)
        for round in itertools.count():
            async with anyio.create_task_group() as tasks:
                for name in (f"{round} {number}" for number in range(SESSIONS)):
                    tasks.start_soon(converse, bus.session(name), chance)
                    tasks.start_soon(come_and_go, chance.choice([bus, other]).session(name), chance)
            await bus.drain()
            await anyio.wait_all_tasks_blocked()
            assert bus.stats().followed_sessions == other.stats().followed_sessions == 0
            samples.append(resources())
            if len(samples) >= FEWEST_ROUNDS and anyio.current_time() > end:
                break
        print(f"{len(samples)} rounds, {bus.stats().events} events:", *samples, sep="\n")
    early, late = samples[WARM_UP : WARM_UP + 2], samples[-2:]
    # A pool may still open a few connections. A leak of 20 blocks a session would show.
    for name, slack in {"tasks": 8, "descriptors": 8, "blocks": 60 * SESSIONS}.items():
        assert min(s[name] for s in late) <= max(s[name] for s in early) + slack, name
    assert not failures
