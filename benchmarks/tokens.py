"""The CPU that a streamed token costs on its way to a viewer, beside Redis Streams."""

import asyncio
from functools import partial

import psutil
from redis.asyncio import Redis as Client

from benchmarks import _live
from benchmarks._live import Model, Seen, carry
from benchmarks._measure import US, Row, database, interleave, now, rows
from benchmarks._targets import Target
from tests.servers import Redis

WORK = "CPU for a streamed token"
_PEER, _BUSY = "Redis Streams", f"{US}, 600 replies"
TARGETS = [
    Target(f"{WORK}, times less than {_PEER}", (WORK, _PEER), (WORK, US), 12, 30, at_least=True)
]


def run(tiny: bool) -> list[Row]:
    with Redis() as server:
        return asyncio.run(_run(server.address(), tiny))


async def _run(url: str, tiny: bool) -> list[Row]:
    few, many, seconds, rounds = (2, 4, 0.1, 1) if tiny else (50, 600, 5, 5)

    async def micros(count: int, subject: _live.Subject, other_cpu=lambda: 0.0) -> float:
        base, _ = await carry(Model(count, seconds), _live.nothing)
        before = other_cpu()
        cpu, seen = await carry(model := Model(count, seconds), subject)
        _live.check(model, seen)
        return (cpu + other_cpu() - before - base) / model.tokens * 1e6

    async def ours(count: int) -> float:
        with database() as path:
            async with _live.replying(path) as (_, reply):
                return await micros(count, reply)

    async def theirs() -> float:
        async with Client.from_url(url, decode_responses=True, max_connections=1000) as client:
            await client.flushall()
            await client.config_set("appendfsync", "everysec")  # Its usual setting, and cheaper.
            server = psutil.Process((await client.info())["process_id"])
            return await micros(few, partial(_streams, client), lambda: sum(server.cpu_times()[:2]))

    subjects = {US: partial(ours, few), _PEER: theirs, _BUSY: partial(ours, many)}
    return rows(WORK, "µs", await interleave(subjects, rounds))


async def _streams(client: Client, model: Model, n: int, seen: Seen) -> None:
    async def view() -> None:
        last = "0"
        while True:
            for _, entries in await client.xread({f"reply-{n}": last}, block=1000):
                for last, fields in entries:  # noqa: B007
                    if "text" not in fields:
                        return
                    seen.append((now(), fields["text"]))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(view())
        async for chunk in model.stream(n):
            if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                await client.xadd(f"reply-{n}", {"text": text})
        await client.xadd(f"reply-{n}", {"done": 1})
