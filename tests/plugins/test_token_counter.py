import random
from functools import partial

import anyio
import pytest

from statebus import ImmutableState, Message, Usage
from statebus.errors import InvalidValueError
from statebus.plugins import TokenCounter
from tests.plugins.support import running, until

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def test_totals_follow_edits_resets_restarts_and_other_writers(target):
    counter = TokenCounter()
    async with running(target, counter) as bus:
        session = bus.session("a")
        await session.add_message(Message.user("12345", id="q"))
        await session.add_message(Message.assistant("123", usage=Usage(70, 7)))
        await bus.session("b").add_message(Message.system("12"))
        totals = await counter.totals("a")
        assert (totals.total, totals.usage) == (8, Usage(70, 7))
        assert totals.by_role == {"user": 5, "assistant": 3, "system": 0}
    counter = TokenCounter()
    async with running(target, counter) as bus, running(target) as other:
        assert [(await counter.totals(name)).total for name in "abc"] == [8, 2, 0]
        await other.session("a").replace_message("q", "1")
        assert (await counter.totals("a")).total == 4
        await bus.session("a").rewind("q")
        assert (await counter.totals("a")).by_role == {"user": 1, "assistant": 0, "system": 0}
        await bus.session("a").reset()
        assert (await counter.totals("a")).total == 0


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_the_callback_fires_once_for_each_crossing_even_over_a_restart(target, kind):
    calls = []

    async def later(*args):
        await anyio.sleep(0)
        calls.append(args)

    callback = later if kind == "async" else lambda *args: calls.append(args)
    async with running(target, TokenCounter(10, callback)) as bus:
        for text in "12345", "12345", "1", "1":
            await bus.session("a").add_message(Message.user(text))
    assert calls == [("a", 11)]
    async with running(target, TokenCounter(10, callback)) as bus:
        await bus.session("a").add_message(Message.user("still over"))
        await bus.session("a").reset()
        await bus.session("a").add_message(Message.user("1", id="m"))
        await bus.session("a").replace_message("m", "x" * 20)
    assert calls == [("a", 11), ("a", 20)]


@pytest.mark.parametrize("seed", range(3))
async def test_two_buses_report_exactly_the_crossings_in_the_log(target, seed):
    rng, calls = random.Random(seed), []

    def change(step, state):
        dice = random.Random(f"{seed} {step}")  # A change that runs again does the same.
        text, roll = "x" * dice.randint(1, 30), dice.random()
        if roll < 0.5 or not state.messages:
            return state.add_message(Message.user(text))
        chosen = dice.choice(state.messages).id
        if roll < 0.65:
            return state.replace_message(chosen, text)
        if roll < 0.75:
            return state.set_variable("n", roll)
        return state.remove_message(chosen) if roll < 0.9 else state.rewind(chosen, drop=True)

    counters = [TokenCounter(40, lambda _, total: calls.append(total)) for _ in range(2)]
    async with running(target, counters[0]) as one, running(target, counters[1]) as two:
        for step in range(150):
            await rng.choice([one, one, one, two]).session("a").update(partial(change, step))
        state, expected = ImmutableState("a"), []
        for event in await one.session("a").history():
            before, state = state.token_count, state.apply(event)
            expected += [state.token_count] if before <= 40 < state.token_count else []
    assert len(expected) > 2
    assert sorted(calls) == sorted(expected)


async def test_a_fork_or_a_restore_does_not_cross_the_budget_again(target):
    calls = []
    async with running(target, TokenCounter(10, lambda *args: calls.append(args))) as bus:
        for text in "12345678", "123":
            await bus.session("a").add_message(Message.user(text))
        await bus.session("a").fork("whole")
        await bus.session("copy").restore(await bus.session("a").history())
        early = await bus.session("a").fork("early", seq=1)
        await early.add_message(Message.user("1234"))
    assert sorted(calls) == [("a", 11), ("early", 12)]


async def test_a_callback_that_hangs_delays_no_other_session(target):
    release, calls = anyio.Event(), []

    async def callback(session_id, total):
        calls.append(session_id)
        await release.wait()

    async with running(target, TokenCounter(1, callback)) as bus:
        for name in "ab":
            await bus.session(name).add_message(Message.user("123"))
        await until(lambda: len(calls) == 2)
        release.set()
    assert sorted(calls) == ["a", "b"]


@pytest.mark.parametrize("args", [(5,), (None, print), (-1, print), ("5", print), (5, "print")])
def test_a_bad_budget_is_refused(args):
    with pytest.raises(InvalidValueError, match="budget"):
        TokenCounter(*args)
