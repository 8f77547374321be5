"""Every way of closing ends turns, frees leases and stops every plugin."""

import asyncio
import gc
import itertools
import signal
import sys
import time

import anyio
import pytest

from statebus import Message, Plugin, StateBus
from statebus.errors import MisuseError
from statebus.stores import MemoryStore
from tests.engine.support import (
    Child,
    Gate,
    Tapped,
    at_every_await,
    collector,
    eventually,
    reopened,
)
from tests.loop.support import asked, done, endings, hangs, statuses

pytestmark = pytest.mark.anyio


async def check_free(target, name="s"):
    """The session is in no turn, and a turn that will not wait gets it."""
    async with StateBus(target) as bus:
        state = await bus.session(name).snapshot()
        assert (state.turn_id, state.draft) == (None, None)
        async with bus.session(name).turn("reject"):
            return await endings(bus.session(name))


class Stops(Plugin):
    def __init__(self, stopped, error=None):
        self.stopped, self.error = stopped, error

    async def stop(self):
        self.stopped.append(self)
        if self.error is not None:
            raise self.error


async def test_closing_ends_other_tasks_turns_and_refuses_those_that_wait(target):
    async def stream():
        with pytest.raises(MisuseError, match="closed during the turn"):
            async with session.turn() as turn, turn.reply() as reply:
                await reply.text("Stored, ")
                await reply.text("and not yet")
                await gate()

    async def wait():
        with pytest.raises(MisuseError, match="closed"):
            async with session.turn():
                raise AssertionError("this turn must not start")

    gate, heard = Gate(), []
    async with anyio.create_task_group() as tasks, StateBus(target, flush_interval=60) as bus:
        session = bus.session("s")
        bus.subscribe(collector(heard))
        tasks.start_soon(stream)
        await gate.reached.wait()
        tasks.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
    assert (await check_free(target), heard[-1].type) == (["interrupted"], "turn_ended")
    assert (await reopened(target)).messages[0].text == "Stored, and not yet"


@pytest.mark.embedded
async def test_closing_ends_a_turn_whose_body_will_not_leave(target):
    async def stubborn():
        with pytest.raises(MisuseError, match="closed during the turn"):
            async with session.turn():
                with anyio.CancelScope(shield=True):
                    await gate()

    gate = Gate()
    async with anyio.create_task_group() as tasks:
        async with StateBus(target) as bus:
            session = bus.session("s")
            tasks.start_soon(stubborn)
            await gate.reached.wait()
        assert await check_free(target) == ["interrupted"]
        gate.open()


async def test_a_task_that_takes_turn_after_turn_does_not_keep_the_bus_open():
    async def for_ever():
        with pytest.raises(MisuseError, match="before the turn could start"):
            while True:
                try:
                    async with session.turn():
                        await gate()
                except MisuseError as error:
                    if "during" not in str(error):
                        raise

    gate = Gate()
    async with anyio.create_task_group() as tasks, StateBus() as bus:
        session = bus.session("s")
        tasks.start_soon(for_ever)
        await gate.reached.wait()


async def test_a_plugin_may_run_a_turn_as_it_stops(target):
    class Farewell(Plugin):
        async def stop(self):
            async with self.bus.session("s").turn() as turn:
                await turn.add_message(Message.assistant("Goodbye"))

    async with StateBus(target, plugins=[Farewell()]):
        pass
    assert await check_free(target) == ["completed"]


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
async def test_every_plugin_stops_whatever_one_of_them_raises(kind):
    stopped = []
    plugins = [Stops(stopped), Stops(stopped, kind()), Stops(stopped)]
    with pytest.raises(kind):
        async with StateBus(plugins=plugins):
            pass
    assert stopped == plugins[::-1]


@pytest.mark.embedded
async def test_a_close_that_is_cancelled_at_any_await_still_does_all_of_that(target):
    async def attempt(name, cut):
        async def run(session):
            async with session.turn():
                await gate()

        async def use():
            async with StateBus(target, plugins=plugins, on_error=lambda *_: None) as bus:
                opened.append(True)
                outside.start_soon(guarded, run, bus.session(name))
                await gate.reached.wait()

        async def guarded(fn, *args):
            try:
                await fn(*args)
            except MisuseError:
                gate.reached.set()

        gate, stopped, opened = Gate(), [], []
        plugins = [Stops(stopped), Stops(stopped)]
        async with anyio.create_task_group() as outside:
            await cut(use)
        assert len(stopped) >= 2 * len(opened), name
        await check_free(target, name)

    await at_every_await(attempt)


@pytest.fixture
def no_automatic_gc():
    """CPython fails to warn of a coroutine that it collects while it builds a named tuple."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_every_task_may_be_cancelled_at_any_step_of_a_turn(no_automatic_gc):
    async def work(store, steps):
        def count_down(left):
            if left:
                asyncio.get_running_loop().call_soon(count_down, left - 1)
                return
            for task in asyncio.all_tasks():
                task.cancel()

        async with StateBus(Tapped(store), close_timeout=600, lease=600) as bus:
            count_down(steps)
            async with bus.session("s").turn() as turn:
                await turn.run_tool(*await asked(turn, "tool"), done)
            finished.append(steps)
            await anyio.sleep_forever()

    finished = []
    for steps in itertools.takewhile(lambda _: not finished, itertools.count(1)):
        store, began = MemoryStore(), time.monotonic()
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(work(store, steps))
        assert time.monotonic() - began < 5, steps  # No wait ran to its deadline.
        anyio.run(check_free, store)
    gc.collect()


async def exits_in_spawned_work():
    async def busy():
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    async with StateBus(on_error=lambda *_: print("swallowed")) as bus:
        bus.spawn(busy)
        await anyio.sleep_forever()


async def test_a_signal_handlers_exit_is_not_taken_for_a_failure_of_the_work():
    with Child(exits_in_spawned_work) as child:
        assert await child.output() == []


async def exits_in_a_turn(target, way):
    def cancel_all():
        for task in asyncio.all_tasks():
            task.cancel()

    async def run(name):
        async with bus.session(name).turn() as turn:
            (call,) = await asked(turn, "slow")
            async with anyio.create_task_group() as tasks, turn.reply() as reply:
                tasks.start_soon(turn.run_tool, call, hangs)
                await reply.text("Stored, ")
                await reply.text("and not yet")
                await eventually(lambda: [e.type for e in heard].count("tool_started") == 2)
                if name == "main":
                    print("ready")
                await anyio.sleep_forever()

    if way == "sys.exit":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    else:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, cancel_all)
    heard = []
    try:
        async with StateBus(target, flush_interval=60, lease=600, close_timeout=600) as bus:
            bus.subscribe(collector(heard))
            bus.spawn(run, "spawned")
            await run("main")
    finally:
        print(*[event.type for event in heard[-1:]])


@pytest.mark.parametrize("way", ["sys.exit", "cancel every task"])
def test_a_program_that_exits_in_a_turn_stores_its_work_and_frees_the_session(durable, way):
    async def main():
        with Child(exits_in_a_turn, durable, way) as child:
            assert await child.line() == "ready"
            await anyio.sleep(0.1)
            child._process.terminate()
            assert await child.output() == ["turn_ended"]
        for name in ("main", "spawned"):
            assert await check_free(durable, name) == ["interrupted"]
            state = await reopened(durable, name)
            assert statuses(state) == {"slow": "interrupted"}
            assert "Stored, and not yet" in [message.text for message in state.messages]

    anyio.run(main)
