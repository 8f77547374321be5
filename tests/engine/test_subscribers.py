"""Subscribers cannot break writers or each other."""

import asyncio
import functools

import anyio
import pytest

from statebus import AppState, Message, StateBus
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, SubscriberTimeoutError
from statebus.events import MessageAdded, StateReset, VariableChanged
from tests.engine.support import (
    DEADLINE,
    Gate,
    collector,
    counting,
    eventually,
    fill,
    increment,
    on_asyncio,
    seqs,
)

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


def plain(fn):
    return fn


def awaited(fn):
    async def handler(event):
        await anyio.sleep(0)
        fn(event)

    return handler


both_kinds = pytest.mark.parametrize("kind", [plain, awaited])


def broken(event):
    raise ValueError(event.seq)


@both_kinds
async def test_one_that_raises_is_reported_once_each_time_and_stays(target, failures, kind):
    first, third = [], []
    async with StateBus(target, on_error=failures) as bus:
        for fn in (first.append, broken, third.append):
            bus.subscribe(kind(fn))
        for _ in range(3):
            await bus.session("s").update(increment)
    assert seqs(first) == seqs(third) == [1, 2, 3]
    assert [(error.args[0], event.seq) for error, event in failures] == [(1, 1), (2, 2), (3, 3)]


async def test_one_that_hangs_holds_up_nobody_and_is_named_at_the_deadline(target, failures):
    async def stuck(event):
        await anyio.sleep_forever()

    first, third = [], []
    async with StateBus(target, on_error=failures, close_timeout=0.02) as bus:
        for handler in (collector(first), stuck, collector(third)):
            bus.subscribe(handler)
        for _ in range(3):
            await bus.session("s").update(increment)
        await eventually(lambda: seqs(first) == seqs(third) == [1, 2, 3])
    assert failures.kinds == [SubscriberTimeoutError]
    assert "stuck" in str(failures[0][0])


@both_kinds
async def test_an_on_error_that_raises_is_called_once_and_logged(target, caplog, kind):
    calls = []

    def on_error(error, event):
        calls.append(event.seq)
        raise RuntimeError("worse")

    async with StateBus(target, on_error=on_error) as bus:
        bus.subscribe(kind(broken))
        await fill(bus.session("s"), 2)
    assert calls == [1, 2]
    assert "worse" in caplog.text
    caplog.clear()


@both_kinds
async def test_failures_are_logged_by_default(caplog, kind):
    async with StateBus() as bus:
        bus.subscribe(kind(broken))
        await bus.session("alice").update(increment)
    (record,) = caplog.records
    assert "'alice'" in record.getMessage()
    assert record.exc_info[0] is ValueError
    caplog.clear()


@both_kinds
async def test_an_exit_or_a_stray_cancellation_in_a_handler_stops_nothing(target, failures, kind):
    errors = [SystemExit(1), asyncio.CancelledError() if on_asyncio() else SystemExit(2)]

    def odd(event):
        if event.seq <= 2:
            raise errors[event.seq - 1]
        heard.append(event)

    heard = []
    async with StateBus(target, on_error=failures) as bus:
        bus.subscribe(kind(odd))
        for _ in range(3):
            await bus.session("s").update(increment)
    assert ([error for error, _ in failures], seqs(heard)) == (errors, [3])


@both_kinds
async def test_filters_choose_event_classes_and_a_session(bus, kind):
    some, alices = [], []
    bus.subscribe(kind(some.append), MessageAdded, StateReset)
    bus.subscribe(kind(alices.append), VariableChanged, session_id="alice")
    for session in map(bus.session, ("alice", "bob")):
        await session.add_message(Message.user("Hello"))
        await session.update(increment)
        await session.reset()
    await bus.drain()
    assert seqs(some) == [1, 3, 1, 3]
    assert [(event.session_id, event.seq) for event in alices] == [("alice", 2)]


async def test_plain_handlers_run_in_the_order_of_subscribing_before_the_write_returns(bus):
    order = []
    for index, session_id in enumerate([None, "s", None, "s"]):
        bus.subscribe(lambda event, index=index: order.append(index), session_id=session_id)
    await bus.session("s").update(increment)
    assert order == [0, 1, 2, 3]


@both_kinds
async def test_a_handler_may_close_its_own_subscription(bus, session, kind):
    def once(event):
        heard.append(event)
        subscription.close()

    heard, others = [], []
    subscription = bus.subscribe(kind(once))
    bus.subscribe(kind(others.append))
    await fill(session, 3)
    await bus.drain()
    subscription.close()
    assert (seqs(heard), seqs(others)) == ([1], [1, 2, 3])


async def test_partials_and_callable_objects_may_be_async_and_subscribe_before_opening():
    class Keeper(list):
        async def __call__(self, event):
            self.append(event.seq)

    bus, first, second = StateBus(), Keeper(), Keeper()
    bus.subscribe(first)
    bus.subscribe(functools.partial(Keeper.__call__, second))
    async with bus:
        await bus.session("s").update(increment)
    assert first == second == [1]


async def test_a_lambda_that_returns_a_coroutine_is_reported(failures):
    async with StateBus(on_error=failures) as bus:
        bus.subscribe(lambda event: anyio.sleep(0))
        await bus.session("s").update(increment)
    assert failures.kinds == [MisuseError]


async def test_bad_arguments_are_refused_and_leave_no_subscriber():
    async with StateBus() as bus:
        for args, options in [
            ((MessageAdded,), {}),
            (("print",), {}),
            ((print, "message_added"), {}),
            ((print,), {"concurrency": 2}),
            ((collector([]),), {"concurrency": 0}),
            ((collector([]),), {"buffer": 0}),
            ((collector([]),), {"session_id": ""}),
        ]:
            with pytest.raises(InvalidValueError):
                bus.subscribe(*args, **options)
        assert bus.stats().subscribers == ()


@pytest.mark.parametrize("inline", [True, False])
async def test_an_answer_comes_after_its_cause_for_everyone(bus, session, inline):
    async def answer(event):
        await session.set_variable("answered", event.seq)

    before, after, queued = [], [], []
    bus.subscribe(before.append)
    bus.subscribe((lambda event: bus.spawn(answer, event)) if inline else answer, MessageAdded)
    bus.subscribe(after.append)
    bus.subscribe(collector(queued))
    await session.add_message(Message.user("Hello"))
    await bus.drain()
    assert seqs(before) == seqs(after) == seqs(queued) == [1, 2]


def test_an_answer_comes_after_its_cause_on_a_bare_state():
    state, before, after = AppState("s"), [], []
    state.subscribe(before.append)
    state.subscribe(lambda event: state.set_variable("answered", True), MessageAdded)
    state.subscribe(after.append)
    state.add_message(Message.user("Hello"))
    assert seqs(before) == seqs(after) == [1, 2]


async def test_concurrency_takes_that_many_sessions_at_a_time_each_in_order(bus):
    gate, busy, peaks, heard = Gate(), set(), [], {name: [] for name in "abcdef"}

    async def handler(event):
        assert event.session_id not in busy
        busy.add(event.session_id)
        peaks.append(len(busy))
        await gate()
        heard[event.session_id].append(event.seq)
        busy.remove(event.session_id)

    bus.subscribe(handler, concurrency=3, buffer=8)
    for name in heard:
        await fill(bus.session(name), 5)
    await eventually(lambda: len(busy) == 3)
    gate.open()
    await bus.drain()
    assert max(peaks) == 3
    assert heard == {name: counting(5) for name in heard}


async def test_with_concurrency_a_stuck_session_holds_up_no_other(bus):
    gate, heard = Gate(), []

    async def handler(event):
        await gate() if event.session_id == "stuck" else heard.append(event)

    bus.subscribe(handler, concurrency=2, buffer=4)
    await fill(bus.session("stuck"), 10)
    await fill(bus.session("free"), 10)
    await eventually(lambda: seqs(heard) == counting(10))
    gate.open()


async def test_drain_returns_although_others_keep_writing(bus, session):
    async def write_for_ever():
        while True:
            await fill(session, 3)
            await anyio.sleep(0)

    heard = []
    bus.subscribe(awaited(heard.append))
    await fill(session, 20)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write_for_ever)
        with anyio.fail_after(DEADLINE):
            await bus.drain()
        assert seqs(heard[:20]) == counting(20)
        tasks.cancel_scope.cancel()


async def test_drain_in_a_handler_is_refused(failures):
    async def impatient(event):
        await bus.drain()

    async with StateBus(on_error=failures) as bus:
        bus.subscribe(impatient)
        await bus.session("s").update(increment)
    assert failures.kinds == [ReentrantError]
