"""Closing and draining a bus while other workers keep writing, as in every deploy."""

import time
from contextlib import asynccontextmanager

import anyio
import pytest

from statebus import Message, Plugin, StateBus, blocking, on
from statebus._engine.durable import registry
from statebus.errors import MisuseError
from statebus.events import Event, MessageAdded, SessionRemoved, VariableChanged
from tests.durable.support import Heard, write
from tests.engine.support import eventually

pytestmark = pytest.mark.anyio


class Client(Plugin):
    """Stands for a connection, which is slow to close."""

    is_closed = False

    async def stop(self):
        self.is_closed = True
        await anyio.sleep(0.1)


@asynccontextmanager
async def busy(target):
    async def chat(session):
        while not enough.is_set():
            await session.add_message(Message.user("Hi"))
            await anyio.sleep(0.05)

    enough = anyio.Event()
    async with StateBus(target) as other, anyio.create_task_group() as tasks:
        for n in range(2):
            tasks.start_soon(chat, other.session(f"s{n}"))
        yield other
        enough.set()


@pytest.mark.parametrize("how", ["marked", "in start", "outside"])
async def test_a_handler_has_the_whole_bus_for_as_long_as_it_runs(target, failures, how):
    async def work(event):
        await anyio.sleep(0.1)
        finished.append(event.cursor)

    async def handle(event):
        assert not client.is_closed
        bus.spawn(work, event)
        begun.append(event.cursor)
        async with bus.session(f"about {event.session_id}").turn():
            pass
        assert not client.is_closed

    class Marked(Plugin):
        @on(MessageAdded, durable="n", concurrency=2)
        async def hear(self, event):
            await handle(event)

    class Subscribing(Plugin):
        async def start(self):
            self.bus.subscribe(handle, MessageAdded, durable="n", concurrency=2)

    begun, finished, client = [], [], Client()
    plugin = {"marked": Marked, "in start": Subscribing, "outside": Plugin}[how]()
    bus = StateBus(target, plugins=[plugin, client], on_error=failures, close_timeout=60)
    async with busy(target), bus:
        if how == "outside":
            bus.subscribe(handle, MessageAdded, durable="n", concurrency=2)
        await eventually(lambda: len(begun) > 2)
    assert (failures, sorted(finished)) == ([], sorted(begun))


async def test_a_blocking_handler_has_the_bus_for_as_long_as_it_runs(tmp_path):
    def handle(event):
        bus.session(event.session_id).info()
        heard.append(event)

    def serve():
        with bus:
            bus.subscribe(handle, durable="n")
            while not heard:
                time.sleep(0.01)

    heard, failures, path = [], [], tmp_path / "chat.db"
    async with busy(path):
        bus = blocking.StateBus(
            path, plugins=[Client()], on_error=lambda error, _: failures.append(error)
        )
        await anyio.to_thread.run_sync(serve)
    assert not failures


async def test_what_is_written_late_in_closing_is_left_for_the_next_worker(target):
    class Farewell(Plugin):
        async def stop(self):
            await write(self.bus, "s", 2)
            with pytest.raises(MisuseError, match="closing"):
                self.bus.subscribe(Heard(), durable="late")
            self.was_refused = True

    first, second = Heard(), Heard()
    async with StateBus(target, plugins=[farewell := Farewell()]) as bus:
        bus.subscribe(first, durable="n")
        await write(bus, "s", 1)
    async with StateBus(target) as bus:
        bus.subscribe(second, durable="n")
    assert (first.seqs(), second.seqs(), farewell.was_refused) == ([1], [2], True)


async def test_what_spawned_work_goes_on_to_spawn_is_heard_before_closing(target):
    async def work(left):
        await anyio.sleep(0.05)
        await write(bus, "s", left)
        if left:
            bus.spawn(work, left - 1)

    async with StateBus(target, close_timeout=60) as bus:
        bus.subscribe(heard := Heard(), durable="n")
        bus.spawn(work, 3)
    assert heard.seqs() == [1, 2, 3, 4]


class Tidier(Plugin):
    async def stop(self):
        await write(self.bus, "s", 1)
        await self.bus.session("s").delete()


async def test_a_late_deletion_does_not_wait_for_a_subscriber_that_has_stopped(target, failures):
    options = {"on_error": failures, "close_timeout": 20, "catch_up_timeout": 60}
    async with StateBus(target, plugins=[Tidier()], **options) as bus:
        bus.subscribe(Heard(), durable="n")
    async with StateBus(target) as bus:
        bus.subscribe(heard := Heard(), SessionRemoved, durable="n")
    assert (failures, [notice.missed for notice in heard]) == ([], [1])


async def test_a_late_deletion_waits_for_a_subscriber_that_runs_elsewhere(target):
    async with StateBus(target) as other:
        other.subscribe(heard := Heard(), Event, SessionRemoved, durable="n")
        await other.drain()
        async with StateBus(target, plugins=[Tidier()], close_timeout=60, catch_up_timeout=60):
            pass
    assert (heard.seqs(), heard[-1].missed) == ([1, "removed"], 0)


@pytest.mark.embedded
@pytest.mark.parametrize("kinds", ["ddadd", "ddpdd", "ddada", "dadad"])
async def test_a_drain_follows_a_chain_of_durable_async_and_plain_handlers(bus, kinds):
    def add_step(place, kind):
        async def step(event):
            if event.value == place:
                await anyio.sleep(0.02)
                await write(bus, "s", place + 1)

        handler = (lambda event: bus.spawn(step, event)) if kind == "p" else step
        bus.subscribe(handler, durable=f"n{place}" if kind == "d" else None)

    for place, kind in reversed(list(enumerate(kinds))):
        add_step(place, kind)
    await bus.drain()
    await write(bus, "s", 0)
    await bus.drain()
    assert (await bus.session("s").snapshot()).variables["k"] == len(kinds)


@pytest.mark.embedded
async def test_a_drain_waits_for_handlers_of_an_answer_that_came_early(bus):
    async def slow(event):
        await anyio.sleep(0.2)
        heard.append(event.value)

    async def answer(event):
        if event.value == 1:
            await write(bus, "s", 2)

    heard = []
    bus.subscribe(slow)
    bus.subscribe(answer, durable="n")
    await bus.drain()
    await write(bus, "s", 1)
    await bus.drain()
    assert heard == [1, 2]


async def test_a_drain_follows_answers_to_their_end_but_not_new_events(target, monkeypatch):
    async def answer(event):
        if isinstance(event, MessageAdded):
            await other.session("s").add_message(Message.user("And another"))
            await write(bus, "notes", 0)
        elif event.session_id == "chain" and event.value < 8:
            await write(bus, "chain", event.value + 1)

    monkeypatch.setattr(registry, "_MOST_ROUNDS", 10**9)
    async with StateBus(target) as other, StateBus(target) as bus:
        await other.session("s").add_message(Message.user("Hi"))
        await write(bus, "chain", 1)
        with bus.subscribe(answer, MessageAdded, VariableChanged, durable="n"):
            with anyio.fail_after(30):
                await bus.drain()
            assert (await bus.session("chain").snapshot()).variables["k"] == 8
