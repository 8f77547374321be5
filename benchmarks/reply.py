"""What a streamed reply costs on SQLite, and how soon its first piece reaches a follower."""

import asyncio

from benchmarks._measure import Row, bytes_on_disk, database, expect, now, row, sleep_until, texts
from benchmarks._targets import Target
from statebus import Feed, StateBus
from statebus.events import ReplyDelta

WORK = "A reply of 1,000 tokens at 100 a second"
_COMMITS, _BYTES, _FIRST = "commits", "growth of the file", "first piece to a follower"
TARGETS = [
    Target(f"{WORK}, {subject}", (WORK, subject), must=most)
    # The first piece must not wait for the flush interval, which is 50 ms.
    for subject, most in {_COMMITS: 250, _BYTES: 60, _FIRST: 50}.items()
]


def run(tiny: bool) -> list[Row]:
    return asyncio.run(_run(texts(10 if tiny else 1000, size=4), 2 if tiny else 21))


async def _run(tokens: list[str], firsts: int) -> list[Row]:
    # These mostly sleep, so they run side by side, each on a file of its own.
    commits, sizes = zip(*await asyncio.gather(*(_cost(tokens) for _ in range(3))), strict=True)
    with database() as path:
        async with StateBus(path) as bus:
            waits = [await _first_piece(bus, f"session-{n}") for n in range(firsts)]
    return [
        row(WORK, _COMMITS, "commits", commits),
        row(WORK, _BYTES, "KB", sizes),
        row(WORK, _FIRST, "ms", waits),
    ]


async def _cost(tokens: list[str]) -> tuple[int, float]:
    with database() as path:
        async with StateBus(path):
            pass
        empty = bytes_on_disk(path)
        async with StateBus(path) as bus:
            async with bus.session("s").turn() as turn, turn.reply() as reply:
                start = now()
                for n, token in enumerate(tokens):
                    await sleep_until(start + n / 100)
                    await reply.text(token)
            expect("the reply", reply.message.text, "".join(tokens))
            commits = bus.stats().commits
        return commits, (bytes_on_disk(path) - empty) / 1000


async def _first_piece(bus: StateBus, name: str) -> float:
    async def arrival(feed: Feed) -> float:
        while not isinstance(await anext(feed), ReplyDelta):
            pass
        return now()

    session = bus.session(name)
    async with session.follow() as feed, session.turn() as turn, turn.reply() as reply:
        arrived = asyncio.create_task(arrival(feed))
        start = now()
        await reply.text("word")
        return (await arrived - start) * 1e3
