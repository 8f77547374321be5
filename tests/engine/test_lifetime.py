"""Opening and closing a bus, the work that it spawns, and the loop that it belongs to."""

import asyncio
import contextvars

import anyio
import anyio.to_thread
import pytest

from statebus import StateBus
from statebus.errors import InvalidValueError, MisuseError, SubscriberTimeoutError
from tests.engine.support import (
    Tapped,
    at_every_await,
    collector,
    counting,
    eventually,
    fill,
    increment,
    reopened,
    resources,
    seqs,
    together,
)

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def test_leaving_waits_for_subscribers_their_answers_and_spawned_work(target):
    async def answer(event):
        await anyio.sleep(0.001)
        heard.append(event)
        if event.seq < 3:
            await session.update(increment)

    async def later():
        await anyio.sleep(0.01)
        await session.update(increment)

    heard = []
    async with StateBus(target, close_timeout=30) as bus:
        session = bus.session("s")
        bus.subscribe(answer)
        bus.spawn(later)
    assert seqs(heard) == [1, 2, 3]


async def test_spawned_work_outlives_its_request_and_keeps_its_context(bus, session):
    request = contextvars.ContextVar("request")

    async def work(key):
        await anyio.sleep(0.001)
        await session.set_variable(key, request.get())

    with anyio.CancelScope() as scope:
        request.set("r1")
        bus.spawn(work, "k")
        scope.cancel()
    assert [event.value for event in await eventually(session.history)] == ["r1"]


async def test_spawned_work_that_fails_or_hangs_is_reported(target, failures):
    async def fails():
        raise KeyError

    async def hangs():
        try:
            await anyio.sleep_forever()
        finally:
            tidied.append(True)

    tidied = []
    async with StateBus(target, on_error=failures, close_timeout=0.02) as bus:
        bus.spawn(fails)
        bus.spawn(hangs)
        await eventually(lambda: failures)
    assert (failures.kinds, tidied) == ([KeyError, SubscriberTimeoutError], [True])
    assert "hangs" in str(failures[1][0])


async def test_an_exception_from_the_block_comes_out_as_itself_after_the_drain(target):
    async def slow(event):
        await anyio.sleep(0.001)
        heard.append(event)

    store, error, heard = Tapped(target), KeyError("mine"), []
    with pytest.raises(KeyError) as caught:
        async with StateBus(store, close_timeout=30) as bus:
            bus.subscribe(slow)
            await fill(bus.session("s"), 3)
            raise error
    assert caught.value is error
    assert (seqs(heard), store.calls["close"]) == ([1, 2, 3], 1)


async def test_a_bus_cancelled_at_any_await_closes_its_store_and_leaves_no_task(target):
    async def attempt(name, cut):
        async def use():
            async with StateBus(store) as bus:
                opened.append(True)
                bus.subscribe(collector([]))
                async with bus.session(name).follow():
                    await bus.session(name).update(increment)

        store, opened = Tapped(target), []
        before = len(anyio.get_running_tasks())
        await cut(use)
        assert store.calls["close"] >= len(opened), name
        await eventually(lambda: len(anyio.get_running_tasks()) <= before)

    await at_every_await(attempt)


async def test_closing_ends_a_feed_that_is_waiting(target):
    async def follow(task_status):
        async with bus.session("s").follow(after=0) as feed:
            task_status.started()
            async for event in feed:
                heard.append(event)

    heard = []
    async with anyio.create_task_group() as tasks, StateBus(target) as bus:
        await tasks.start(follow)
        await fill(bus.session("s"), 3)
        await eventually(lambda: len(heard) == 3)
    assert seqs(heard) == [1, 2, 3]


async def test_a_spawned_follower_gets_every_event_and_does_not_hold_up_closing(target, failures):
    async def follow():
        async with bus.session("s").follow(after=0) as feed:
            heard.extend([event async for event in feed])

    heard = []
    async with StateBus(target, on_error=failures, close_timeout=30) as bus:
        bus.spawn(follow)
        await fill(bus.session("s"), 600)
    assert (seqs(heard), failures) == (counting(600), [])


async def test_writes_that_race_with_closing_are_stored_or_refused(target):
    async def write_until_closed():
        with pytest.raises(MisuseError, match=r"closed|not open"):
            while True:
                stored.append(await bus.session("s").update(increment))

    stored = []
    async with anyio.create_task_group() as tasks, StateBus(target, close_timeout=0.02) as bus:
        for _ in range(5):
            tasks.start_soon(write_until_closed)
        await eventually(lambda: stored)
    assert sorted(stored) == counting((await reopened(target)).seq)


def every_call(bus, session):
    async def enter(make):
        async with make():
            pass

    async def plain(fn, *args):
        fn(*args)

    async def listing():
        await bus.sessions()

    return [
        (session.update, increment),
        *[(fn,) for fn in (session.snapshot, session.history, session.info, session.delete)],
        *[(fn,) for fn in (session.cancel, session.recover, bus.drain, listing)],
        *[(enter, make) for make in (session.transaction, session.follow, session.turn)],
        (plain, bus.spawn, anyio.sleep, 0),
        (plain, bus.subscribe, print),
    ]


async def test_a_bus_refuses_calls_before_it_opens_and_after_it_closes(target):
    bus = StateBus(target)
    with pytest.raises(MisuseError, match="async with"):
        bus.session("s")
    async with bus:
        session = bus.session("s")
    assert {type(outcome) for outcome in await together(*every_call(bus, session))} == {MisuseError}
    with pytest.raises(MisuseError, match="once"):
        await bus.__aenter__()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_a_call_from_another_loop_raises_and_wedges_nothing(bus, session, backend):
    def in_thread():
        run = contextvars.Context().run
        return run(anyio.run, together, *every_call(bus, session), backend=backend)

    await session.update(increment)
    outcomes = await anyio.to_thread.run_sync(in_thread)
    assert {type(outcome) for outcome in outcomes} == {MisuseError}
    assert "statebus.blocking" in str(outcomes[0])
    assert await session.update(increment) == 2


async def test_opening_and_closing_leaves_no_task_or_descriptor(durable):
    async def use():
        async with StateBus(durable) as bus, bus.session("s").follow(), bus.session("s").turn():
            pass

    await use()
    before = resources()
    for _ in range(3):
        await use()
    after = resources()
    assert after["tasks"] <= before["tasks"]
    assert after["descriptors"] <= before["descriptors"]


@pytest.mark.parametrize(
    "options",
    [
        {"lease": 0},
        {"lease": float("nan")},
        {"flush_interval": -1},
        {"close_timeout": "5"},
        {"ttl": 0},
        {"count_tokens": 4},
        {"on_error": asyncio.sleep},
        {"plugins": "token_counter"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(InvalidValueError, match=next(iter(options))):
        StateBus(**options)
