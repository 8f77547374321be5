"""Two workers are in their tools when the store goes away for longer than their lease.

STATEBUS_LONG=1 makes that 30 seconds, with the default lease.
"""

import contextlib
import os
import signal
import sqlite3
import subprocess

import anyio
import pytest

from statebus import Message, StateBus
from tests.engine.support import LONG
from tests.faults.fleet import Fleet, answer_to
from tests.runs.support import answered, events, texts
from tests.servers import Postgres, Redis, program

#: The lease, the outage, and how much later than the other one worker finds the store again.
LEASE, OUTAGE, LATE = (15, 30, 10) if LONG else (0.8, 2.2, 0.8)


@contextlib.contextmanager
def stopped(server):
    server.stop()
    yield
    server.start()


@contextlib.contextmanager
def frozen(server):
    """PostgreSQL has a process for each connection, and those are frozen too."""
    pids, ps = [server.process.pid], program("ps", "procps")
    try:
        os.kill(pids[0], signal.SIGSTOP)
        table = subprocess.check_output([ps, "-A", "-o", "pid=", "-o", "ppid="], text=True)
        for pid, parent in (map(int, line.split()) for line in table.splitlines()):
            if parent == pids[0]:
                pids.append(pid)
                os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


async def go_through(outage, target, fleet):
    """In each worker, two tools return during the outage and one after it."""
    for _ in range(2):
        await fleet.start(concurrency=3)
    async with StateBus(target) as bus:
        for n in range(6):
            await bus.session(f"s{n}").send(Message.user("hold", id="m"))
    await fleet.has_noted("tool", 6)
    ids = [session_id for _, session_id, _ in sorted(fleet.noted("tool"))]
    with outage:
        for session_id in ids[0::3]:
            fleet.release(session_id)
        await anyio.sleep(OUTAGE)
        for session_id in ids[1::3]:
            fleet.release(session_id)
        await fleet.has_noted("tool done", 4)
        os.kill(fleet.workers[0].pid, signal.SIGSTOP)
    await anyio.sleep(LATE)
    os.kill(fleet.workers[0].pid, signal.SIGCONT)
    async with StateBus(target) as bus:
        for session_id in ids[0::3] + ids[1::3] + ids[2::3]:
            session = bus.session(session_id)
            fleet.release(session_id)
            state = await answered(session)
            assert texts(state)[:3] == ["hold", "hold()", "receipt m"]
            assert "".join(texts(state)[3:]) == answer_to("m")
            assert not await events(session, "late_tool_result")
    assert len(fleet.noted("tool")) == 6


@pytest.mark.parametrize(
    ("kind", "outage"),
    [(None, locked), *((kind, way) for kind in (Postgres, Redis) for way in (stopped, frozen))],
)
def test_an_outage_longer_than_the_lease_loses_no_finished_tools_result(kind, outage, tmp_path):
    with (kind or contextlib.nullcontext)() as server:
        target = server.url() if server else str(tmp_path / "bus.db")
        with Fleet(target, tmp_path, lease=LEASE) as fleet:
            anyio.run(go_through, outage(server or target), target, fleet)
