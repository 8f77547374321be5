"""Four workers share sessions while their server restarts and their connections are cut."""

import contextlib
import json
from collections import Counter

import anyio
import pytest

from statebus import StateBus
from statebus.stores import store_for
from tests.servers import PgBouncer, Postgres, Proxy, Redis
from tests.stores.support import children, output, start_together, until

pytestmark = pytest.mark.anyio

SESSIONS = ["a", "b", "c"]

# Variables have no protection of their own against a repeat: one stored twice shows in the log.
WORKER = """
import asyncio, itertools, json, logging, sys
from statebus import StateBus
from statebus.errors import CommitUnknownError, StoreUnavailableError

url, name, *ids = sys.argv[1:]
report = {"stored": [], "refused": [], "unknown": [], "followed": {id: [] for id in ids}}
logging.disable()

async def write(session, id, stop):
    for n in itertools.count():
        value = f"written {id} {name} {n}"
        try:
            await session.set_variable("last", value)
            report["stored"].append(value)
        except CommitUnknownError:
            report["unknown"].append(value)
        except StoreUnavailableError:
            report["refused"].append(value)
        if stop.done():
            return
        await asyncio.sleep(0.01)

async def follow(session, id):
    async with session.follow(after=1) as feed:
        async for event in feed:
            report["followed"][id].append([event.seq, event.value])
            if event.value == "end":
                return

async def main():
    async with StateBus(url) as bus, asyncio.TaskGroup() as tasks:
        for id in ids:
            tasks.create_task(follow(bus.session(id), id))
        print(flush=True)
        await asyncio.to_thread(input)
        stop = asyncio.create_task(asyncio.to_thread(input))
        await asyncio.gather(*(write(bus.session(id), id, stop) for id in ids))
        print(flush=True)
    print(json.dumps(report))

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "pgbouncer", "redis"])
def servers(request):
    """The server that holds the data, and the one that workers talk to."""
    with contextlib.ExitStack() as stack:
        server = front = stack.enter_context(Redis() if request.param == "redis" else Postgres())
        if request.param == "pgbouncer":
            front = stack.enter_context(PgBouncer(server))
        yield server, front


async def make_trouble(server, proxy, url):
    async def progress():
        async with store_for(url) as store:

            async def total():
                return sum(head.seq for head in (await store.heads(SESSIONS)).values())

            goal = await total() + 40
            with anyio.fail_after(60):
                while await total() < goal:
                    await anyio.sleep(0.02)

    for crash in (False, True):
        await progress()
        for _ in range(5):
            lost = proxy.lost_replies
            proxy.lose_reply(b"written")
            await until(lambda lost=lost: proxy.lost_replies > lost)
        proxy.cut()
        await progress()
        server.restart(crash)
    await progress()


async def test_every_acknowledged_write_is_there_once_and_followers_miss_none(servers):
    server, front = servers
    url = front.url()
    direct = url.replace(f":{front.port}/", f":{server.port}/")
    async with StateBus(direct) as bus:
        for id in SESSIONS:
            await bus.session(id).set_variable("last", "start")

    with Proxy(front) as proxy, children() as start:
        workers = [start(WORKER, proxy.route(url), n, *SESSIONS) for n in range(4)]
        start_together(*workers)
        await make_trouble(server, proxy, direct)
        for worker in workers:
            print(file=worker.stdin, flush=True)
        for worker in workers:
            worker.stdout.readline()
        async with StateBus(direct) as bus:
            logs = {}
            for id in SESSIONS:
                await bus.session(id).set_variable("last", "end")
                logs[id] = [[e.seq, e.value] for e in await bus.session(id).history(after=1)]
        reports = [json.loads(output(worker)) for worker in workers]

    counts = Counter(value for log in logs.values() for _, value in log[:-1])
    assert set(counts.values()) == {1}
    for log in logs.values():
        assert [seq for seq, _ in log] == list(range(2, len(log) + 2))
    for report in reports:
        assert report["stored"]
        assert set(report["stored"]) <= set(counts)
        assert not set(report["refused"]) & set(counts)
        assert report["followed"] == logs
