"""The frame of the state machine: two buses on one store, and the checks after every step."""

import collections
import contextlib
import functools
import itertools

import anyio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from statebus import ImmutableState, MessageWindow, StateBus
from tests.engine.support import DEADLINE, Failures, Tapped
from tests.faults.model import Model
from tests.faults.puppet import Follower
from tests.loop.support import check_window

_names = (f"session {number}" for number in itertools.count())


def step(when=lambda model: True, **strategies):
    """Make a rule of an async method. Each runs on either bus, whose memory may be out of date."""

    def decorate(method):
        def run(self, bus, **arguments):
            self.counts[method.__name__] += 1
            for machine in self.machines:
                machine.side = bus
                machine.call(functools.partial(method, machine, **arguments))

        run.__name__ = method.__name__
        applies = precondition(lambda self: bool(when(self.model)))
        return applies(rule(bus=st.integers(0, 1), **strategies)(run))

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
        self.model, self.unnamed, self.gates = Model(), {}, {}
        self.state = self.fold = ImmutableState(self.id)
        self.failures, self.follower = Failures(), Follower()
        self.stacks = [contextlib.ExitStack() for _ in range(3)]
        self.buses = [self.open(0, target), self.open(1, target)]
        #: It keeps nothing in memory, so each of its reads opens the session anew.
        self.cold = self.open(2, Tapped(target), max_idle_sessions=0).session(self.id)
        self.call(self.follower.connect, self.session)

    def open(self, index, store, **options):
        bus = StateBus(store, on_error=self.failures, flush_interval=0.001, **options)
        bus.subscribe(self.heard.append)
        return self.stacks[index].enter_context(self.portal.wrap_async_context_manager(bus))

    def call(self, fn, *args):
        async def in_time():
            with anyio.fail_after(DEADLINE):
                return await fn(*args)

        return self.portal.call(in_time)

    @property
    def session(self):
        return self.buses[self.side].session(self.id)

    @precondition(lambda self: self.state.seq)
    @rule(side=st.integers(0, 1))
    def reopen(self, side):
        for twin in self.machines[1:]:
            twin.reopen(side)
        if self.puppet and self.puppet_side == side:
            self.call(self.end_turn, self.abort_turn)
        self.call(self.follower.disconnect)
        self.stacks[side].close()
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
        ended, start = self.puppet.ended, len(self.model.lines)
        await how()
        await ended.wait()
        self.puppet, self.gates = None, {}
        self.model.end_turn()
        self.model.allow_any_order(start, await self.cold.snapshot())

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
        state = self.state = await self.session.snapshot()
        self.model.check(state, self.unnamed)
        for event in await self.cold.history(after=self.fold.seq):
            self.fold = self.fold.apply(event)
        assert state == self.fold == await self.cold.snapshot()
        check_window(state)
        check_window(state, MessageWindow(max_messages=8 + 5 * len(state.pinned)))
        assert not self.failures

    @step(lambda model: len(model.lines) > 1)
    async def catch_up(self):
        assert await self.follower.reach(self.state.cursor) == self.state

    def teardown(self):
        for twin in self.machines[1:]:
            twin.teardown()
        try:
            self.call(self.abort_turn)
            self.call(self.compare_follower)
            self.call(self.follower.disconnect)
        finally:
            for stack in self.stacks:
                stack.close()

    async def compare_follower(self):
        state = await self.cold.snapshot()
        assert await self.follower.reach(state.cursor) == state
