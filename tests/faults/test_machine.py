"""Random sequences of every public write, against a simple model.

STATEBUS_LONG=1 runs many. STATEBUS_SEED chooses the steps, and STATEBUS_EXAMPLES how many runs.
"""

import collections
import os

import anyio.from_thread
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, run_state_machine_as_test

from statebus.stores import MemoryStore
from tests.engine.support import LONG
from tests.faults.machine import flags
from tests.faults.rules_branches import Branches
from tests.faults.rules_erasure import Erasure
from tests.faults.rules_inbox import Inbox
from tests.faults.rules_storage import Storage
from tests.faults.rules_subscriber import Subscriber


class Everything(Branches, Erasure, Inbox, Storage, Subscriber):
    @initialize(calls=st.integers(0, 3), has_past=flags)
    def begin(self, calls, has_past):
        """Start near the deep states, which short runs would seldom reach from nothing."""
        for machine in self.machines:
            if has_past:
                machine.call(machine.make_past)
            if calls:
                machine.call(machine.take_turn)
                machine.call(machine.ask_for, ["one"] * calls)

    async def make_past(self):
        """Leave a file, an answer on a branch, a run, a fork and a message in the inbox."""
        await self.say_with(await self.upload(10), "queue")
        await self.work(with_tools=True)
        await self.ask_again(None, in_turn=False)
        await self.compare()
        await self.make_fork(self.log, self.state.seq)
        await self.send_new(self.secret(), "steer")


def run_machine(target, loop_name, name, twin=None):
    """Each ``name`` takes other steps, and the same ones every time, unless the run is long."""
    counts = collections.Counter()
    chosen = os.environ.get("STATEBUS_SEED") or (os.urandom(4).hex() if LONG else "")
    print(f"STATEBUS_SEED={chosen}")
    options = settings(
        max_examples=int(os.environ.get("STATEBUS_EXAMPLES", 100 if LONG else 5)),
        stateful_step_count=60 if LONG else 35,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking real tasks' runs is slow, and seldom repeats them.
        suppress_health_check=list(HealthCheck),
    )
    with anyio.from_thread.start_blocking_portal(loop_name) as portal:
        make = seed(f"{name} {chosen}")(lambda: Everything(portal, target, counts, twin))
        run_state_machine_as_test(make, settings=options)
    print(f"{counts.total()} steps: {dict(counts)}")
    return counts


@pytest.mark.timeout(3600 if LONG else 180)
def test_the_live_reopened_folded_and_followed_states_match_the_model(target, loop_name, setup):
    assert run_machine(target, loop_name, setup).total() > 50


@pytest.mark.timeout(3600 if LONG else 180)
def test_memory_and_sqlite_behave_alike(tmp_path):
    counts = run_machine(MemoryStore(), "asyncio", "twins", twin=str(tmp_path / "twin.db"))
    assert counts["compared with its twin"] > 50
