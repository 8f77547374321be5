"""The frame of the state machine: two buses on one store, and the checks after every step."""

import collections
import contextlib
import functools
import itertools
from datetime import UTC, datetime

import anyio
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from statebus import ImmutableState, StateBus
from statebus.events import MessageAdded
from tests.engine.support import DEADLINE, Failures, Tapped
from tests.faults.logs import Log
from tests.faults.puppet import Follower

_names = (f"session {number}" for number in itertools.count())

texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
call_ids = st.sampled_from(["one", "two"])
picks = st.integers(0, 99)
flags = st.booleans()


def pick(items, number):
    return list(items)[number % len(items)]


def step(when=lambda model: True, **strategies):
    """Make a rule of an async method, which runs on either bus.

    A check of the other bus and the follower brings them up to date. So some steps leave that to
    a later check, and the next step may meet a memory that is out of date.
    """

    def decorate(method):
        def run(self, bus, leave_behind, **arguments):
            self.counts[method.__name__] += 1
            for machine in self.machines:
                machine.side, machine.leaves_behind = bus, leave_behind
                machine.tick()
                machine.call(functools.partial(method, machine, **arguments))

        run.__name__ = method.__name__
        applies = precondition(lambda self: bool(when(self.model)))
        seldom = st.sampled_from([False, False, True])
        return applies(rule(bus=st.integers(0, 1), leave_behind=seldom, **strategies)(run))

    return decorate


class Machine(RuleBasedStateMachine):
    """With a ``twin`` target, a second machine takes the same steps there, and must agree."""

    def __init__(self, portal, target, counts, twin=None):
        super().__init__()
        self.machines, self.heard, self.is_paired = [self], [], bool(twin)
        if twin:
            self.machines.append(type(self)(portal, twin, counts))
            self.machines[1].is_paired = True
        self.portal, self.target, self.counts = portal, target, counts
        self.id, self.side, self.puppet = next(_names), 0, None
        self.log, self.forks, self.deleted = Log(self.id), [], []
        self.unnamed, self.gates, self.contents, self.subscriptions = {}, {}, {}, {}
        self.state, self.leaves_behind = ImmutableState(self.id), False
        #: When each step began.
        self.times, self.numbers = [datetime.now(UTC)], itertools.count()
        self.failures, self.follower = Failures(), Follower()
        self.stacks = [contextlib.ExitStack() for _ in range(3)]
        self.buses = [self.open(0, target), self.open(1, target)]
        #: It keeps nothing in memory, so each of its reads opens the session anew.
        self.cold = self.open(2, Tapped(target), max_idle_sessions=0)
        self.call(self.follower.connect, self.session)

    def new_bus(self, store, **options):
        bus = StateBus(
            store, on_error=self.failures, flush_interval=0.001, catch_up_timeout=0.01, **options
        )
        bus.subscribe(self.heard.append)
        return bus

    def open(self, index, store, **options):
        bus = self.new_bus(store, **options)
        return self.stacks[index].enter_context(self.portal.wrap_async_context_manager(bus))

    def call(self, fn, *args):
        async def in_time():
            try:
                with anyio.fail_after(DEADLINE):
                    return await fn(*args)
            except pytest.fail.Exception as failure:  # That would end the portal.
                raise AssertionError(failure.msg) from failure

        return self.portal.call(in_time)

    @property
    def bus(self):
        return self.buses[self.side]

    @property
    def session(self):
        return self.bus.session(self.id)

    @property
    def model(self):
        return self.log.model

    @property
    def logs(self):
        return [self.log, *self.forks]

    def writer(self, in_turn):
        return self.puppet.turn if in_turn and self.puppet else self.session

    def secret(self):
        return f"secret{next(self.numbers)}x"

    def marked(self, text):
        """Put a secret in any text but a blank one."""
        return text + self.secret() if text.strip() else text

    def tick(self):
        for log in self.logs:
            log.model.clock = len(self.times)
        self.times.append(datetime.now(UTC))

    async def delete(self, log):
        await self.bus.session(log.id).delete()
        self.deleted.append(log)
        if log is self.log:
            await self.abort_turn()
            self.log = Log(self.id)
        else:
            self.forks.remove(log)

    @precondition(lambda self: self.state.seq)
    @rule(side=st.integers(0, 1))
    def reopen(self, side):
        for twin in self.machines[1:]:
            twin.reopen(side)
        self.tick()
        if self.puppet and self.puppet_side == side:
            self.call(self.end_turn, self.abort_turn)
        self.call(self.follower.disconnect)
        self.stacks[side].close()
        self.subscriptions.pop(side, None)
        self.side, self.buses[side] = side, self.open(side, self.target)
        self.counts["reopen"] += 1
        self.call(self.follower.connect, self.session)

    async def abort_turn(self):
        if self.puppet:
            self.puppet.scope.cancel()
            await self.puppet.ended.wait()
        self.puppet, self.gates = None, {}

    async def end_turn(self, how):
        """What is tidied up at the end of a turn may be stored in any order."""
        ended = self.puppet.ended
        await how()
        await ended.wait()
        self.puppet, self.gates = None, {}
        events = await self.cold.session(self.id).history(after=self.state.seq)
        self.model.end_turn(["".join(e.answers) for e in events if type(e) is MessageAdded])

    @invariant()
    def all_views_agree(self):
        for machine in self.machines:
            machine.call(machine.compare)
        for twin in self.machines[1:]:
            assert sorted(twin.outline()) == sorted(self.outline())
            self.counts["compared with its twin"] += 1
            if twin.outline() != self.outline():  # A turn's end was tidied up in another order.
                self.machines.pop().teardown()

    def outline(self):
        """The state and what subscribers heard, without ids, times or how pieces were grouped."""
        state = self.state
        variables = {key: value for key, value in state.variables.items() if key != "pair"}
        heard = collections.Counter(e.type for e in self.heard if e.type != "reply_delta")
        return [
            *(repr((m.role, m.text, m.interrupted, len(m.content))) for m in state.messages),
            *(record.outcome or record.status for record in state.tool_calls.values()),
            repr((state.status, state.usage, state.token_count, state.metadata, variables)),
            repr((state.draft and state.draft.text, state.summary and state.summary.text)),
            repr((list(state.tasks.values()), len(state.pinned), sorted(heard.items()))),
        ]

    async def compare(self):
        for log in self.logs:
            await log.check(self.bus, self.cold, self.unnamed)
            await log.check_files(self.bus, self.contents)
        self.state = self.log.state
        if self.state.seq not in self.log.past:
            self.log.past[self.state.seq] = self.model.copy()
        if not self.leaves_behind:
            await self.compare_others()
        assert not self.failures

    async def compare_others(self):
        other = self.buses[1 - self.side]
        for log in self.logs:
            assert await other.session(log.id).snapshot() == log.state
        assert await self.follower.reach(self.state.cursor) == self.state
        assert not self.follower.take_secrets() & self.model.gone

    def teardown(self):
        for twin in self.machines[1:]:
            twin.teardown()
        try:
            self.call(self.abort_turn)
            self.call(self.compare_follower)
            self.call(self.follower.disconnect)
            self.call(self.clean_up)
        finally:
            for stack in self.stacks:
                stack.close()

    async def compare_follower(self):
        state = await self.cold.session(self.id).snapshot()
        assert await self.follower.reach(state.cursor) == state

    async def clean_up(self):
        """The next machine has the same store, and its workers would find these sessions."""
        for log in self.logs:
            await self.bus.session(log.id).delete()
