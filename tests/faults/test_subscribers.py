"""Four writers and two subscribing workers are killed at random, and the server crashes.

Meanwhile sessions are forked, deleted and made again. In each round every process is killed once,
and so is the server; with SQLite, all six are killed together. STATEBUS_LONG=1 makes it 20 rounds.
"""

import collections
import contextlib
import random
import sqlite3

import anyio
import pytest

from statebus import StateBus
from statebus.plugins import Catalog
from tests.engine.support import LONG, Child, eventually
from tests.faults import crowd
from tests.faults.crowd import Fact, Journal
from tests.servers import Postgres, Redis
from tests.stores.support import sql

ROUNDS = 20 if LONG else 1


class Crowd:
    """The six processes. Two of the writers delete without waiting for subscribers."""

    def __init__(self, target, journal, catalog):
        writers = [(crowd.write, target, journal, wait) for wait in (2, 2, 0.001, 0.001)]
        self.jobs = [(crowd.listen, target, journal, catalog)] * 2 + writers
        self.children = {}

    def close(self):
        for child in self.children.values():
            child.__exit__(None, None, None)

    def start(self, *places):
        self.children |= {place: Child(*self.jobs[place]) for place in places}

    async def ready(self, *places):
        for place in places:
            assert await self.children[place].line() == "ready"

    def kill(self, *places):
        for place in places:
            with self.children.pop(place) as child:
                assert child.is_running, "a worker failed by itself"


async def wreak_havoc(workers, server, journal):
    chance, everyone = random.Random(), range(6)

    async def see_writes():
        size = journal.size
        await eventually(lambda: journal.size > size + 5000)

    async def has_forked_and_deleted():
        await anyio.sleep(0.1)
        heard = [Fact(*row) for row in journal.read("heard")]
        return any(fact.copied for fact in heard) and any(fact.missed == 0 for fact in heard)

    for places in (everyone[:2], everyone[2:]):  # The names are there before the first deletion.
        workers.start(*places)
        await workers.ready(*places)
    for _ in range(ROUNDS):
        for victim in chance.sample([*everyone, None], 7):
            await see_writes()
            await anyio.sleep(chance.uniform(0, 0.7))
            if victim is None and server:
                server.restart(crash=True)
            else:
                places = everyone if victim is None else [victim]
                workers.kill(*places)
                workers.start(*places)
    await see_writes()
    await eventually(has_forked_and_deleted)
    workers.kill(*everyone[2:])


async def read_logs(target):
    """Wait for the running workers to catch up, and return the events of the logs that are left."""

    async def caught_up():
        await anyio.sleep(0.1)
        return [(info.lag, info.parked) for info in await bus.subscribers()] == [(0, ())] * 2

    async with StateBus(target) as bus:
        await eventually(caught_up)
        events = []
        for info in await bus.sessions():
            events += await bus.session(info.id).history()
            listed = await bus.store.describe(info.id)
            assert listed.status == (await bus.session(info.id).snapshot()).status
        await eventually(caught_up)
    return [Fact.of(event) for event in events]


def check_order(heard):
    """Return how far each log was heard, and its first notice. Only repeats may be out of order."""
    reached, notices, present = collections.Counter(), {}, {}
    for fact in heard:
        log = fact.log_id
        if fact.missed is not None:
            assert fact.seq - fact.missed <= reached[log] <= fact.seq, fact
            if log not in notices:
                assert present.pop(fact.session_id, log) == log, fact
            assert notices.setdefault(log, fact).seq == fact.seq, fact
        elif fact.seq > reached[log]:
            assert fact.seq == reached[log] + 1 and log not in notices, fact
            assert present.setdefault(fact.session_id, log) == log, fact
            reached[log] = fact.seq
    return reached, notices


def catalog_rows(database, query):
    if database.startswith("postgres"):
        return sql(database, query.replace("FROM ", "FROM {s}.statebus_catalog_"))
    with contextlib.closing(sqlite3.connect(database)) as db:
        return db.execute(query.replace("FROM ", "FROM statebus_catalog_")).fetchall()


def check_catalog(database, facts, heads, notices):
    """Return the tokens that the catalog must hold, and how many it has that no journal knows of.

    Those come from a writer that was killed as it committed, just before a deletion.
    """
    rows = catalog_rows(database, "SELECT log_id, seq, removed, missed FROM sessions")
    assert {log for log, _, removed, _ in rows if removed} == notices.keys()
    assert {log: seq for log, seq, removed, _ in rows if not removed} == heads
    reached = heads | {log: notices[log].seq - missed for log, _, gone, missed in rows if gone}
    spent = [
        (log, seq, fact.tokens)
        for (log, seq), fact in facts.items()
        if fact.tokens and not fact.copied and seq <= reached[log]
    ]
    billed = catalog_rows(database, "SELECT log_id, seq, input_tokens + output_tokens FROM usage")
    assert sorted(row for row in billed if row[:2] in facts) == sorted(spent)
    unknown = [row for row in billed if row[:2] not in facts]
    assert all(log in notices and seq <= reached[log] for log, seq, _ in unknown)
    return sum(row[2] for row in spent), sum(row[2] for row in unknown)


async def catalog_total(target, database):
    async with StateBus(target, plugins=[catalog := Catalog(database)]):
        [total] = await catalog.usage()
    return total.usage.total_tokens


@pytest.mark.timeout(3600 if LONG else 240)
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "redis"])
def test_every_event_is_heard_in_order_and_the_catalog_equals_the_logs(kind, tmp_path):
    path = tmp_path / "journal"
    catalog = str(tmp_path / "catalog.db") if kind == "redis" else None
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(Journal(path)))
        server = {"postgres": Postgres, "redis": Redis}.get(kind, contextlib.nullcontext)()
        server = stack.enter_context(server)
        target = server.url() if server else str(tmp_path / "bus.db")
        with contextlib.closing(Crowd(target, str(path), catalog)) as workers:
            anyio.run(wreak_havoc, workers, server, journal)
            left = anyio.run(read_logs, target)
            workers.kill(0, 1)
        assert journal.read("error") == []
        heard, stored = ([Fact(*row) for row in journal.read(one)] for one in ("heard", "stored"))
        reached, notices = check_order(heard)

        # Whoever saw an event saw the same one, and each message is original in only one log.
        facts, originals = {}, {}
        for fact in (*left, *stored, *(fact for fact in heard if fact.missed is None)):
            assert facts.setdefault((fact.log_id, fact.seq), fact) == fact
            if fact.message_id and not fact.copied:
                assert originals.setdefault(fact.message_id, fact) == fact
        heads = {fact.log_id: fact.seq for fact in left}
        ends = heads | {log: notice.seq for log, notice in notices.items()}
        assert not heads.keys() & notices.keys()
        assert [fact for fact in facts.values() if fact.seq > ends.get(fact.log_id, 0)] == []
        assert {log: reached[log] for log in heads} == heads

        tokens, unknown = check_catalog(catalog or target, facts, heads, notices)
        assert anyio.run(catalog_total, target, catalog) == tokens + unknown

    counts = {
        "logs": len(ends),
        "forks": len({fact.log_id for fact in facts.values() if fact.copied}),
        "deleted": len(notices),
        "events": sum(ends.values()),
        "heard": reached.total(),
        "counted as missed": sum(notice.missed for notice in notices.values()),
        "repeats": len(heard) - reached.total() - len(notices),
        "tokens": tokens,
        "tokens that no journal knows of": unknown,
    }
    print(kind, counts)
    assert tokens
