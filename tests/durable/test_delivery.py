"""A durable subscriber hears every session, in order, whichever process wrote and when."""

import anyio
import pytest

from statebus import Message, Plugin, StateBus, Usage, blocking, on
from statebus._engine.durable.shares import share_of
from statebus.errors import InvalidValueError, ReentrantError, SetupError, StoreUnavailableError
from statebus.events import Event, MessageAdded, VariableChanged
from statebus.stores import MemoryStore
from tests.durable.support import Heard, write
from tests.engine.support import Gate, Tapped, counting, eventually, fill, increment, together

pytestmark = pytest.mark.anyio


async def test_it_hears_the_past_and_other_processes_and_goes_on_where_it_stopped(target):
    async with StateBus(target) as writer:
        await fill(writer.session("long"), 1200)
        await write(writer, "s", 1, 2)
        async with StateBus(target) as bus:
            bus.subscribe(first := Heard(), durable="n")
            await first.reaches(1202)
            await write(writer, "s", 3)
            await write(writer, "new", 1)
            await first.reaches(1204)
        await write(writer, "s", 4)
        async with StateBus(target) as bus:
            bus.subscribe(second := Heard(), durable="n")
            await bus.drain()
        assert [e for e in first + second if e.session_id == "s"] == await writer.session(
            "s"
        ).history()
    assert (first.seqs("long"), first.seqs("new"), len(second)) == (counting(1200), [1], 1)


async def test_start_now_skips_the_past_but_not_the_very_next_write(bus):
    await write(bus, "s", 1)
    bus.subscribe(heard := Heard(), durable="n", start="now")
    await write(bus, "s", 2)
    await bus.drain()
    assert heard.seqs() == [2]


async def test_a_plugin_is_named_after_its_method_and_hears_all_before_it_stops(target):
    class Billing(Plugin):
        total = 0

        @on(MessageAdded, durable=True)
        async def charge(self, event):
            await anyio.sleep(0.001)
            self.total += event.message.usage.total_tokens

        async def stop(self):
            self.at_stop = self.total

    async with StateBus(target, plugins=[billing := Billing()]) as bus:
        for _ in range(5):
            await write(bus, "s", 1)
            await bus.session("s").add_message(Message.assistant("Hi", usage=Usage(3, 4)))
    async with StateBus(target) as bus:
        [info] = await bus.subscribers()
    assert (billing.at_stop, info.name, info.lag, info.workers) == (35, "billing.charge", 0, 0)


async def test_drain_waits_for_what_a_durable_handler_writes_back(bus, session):
    async def answer(event):
        with pytest.raises(ReentrantError):
            await bus.drain()
        if event.value < 4:
            await session.update(increment)

    bus.subscribe(answer, durable="n")
    await session.update(increment)
    await bus.drain()
    assert (await session.snapshot()).variables["n"] == 4


async def test_a_batch_is_consecutive_events_of_one_session(bus):
    async def take(events):
        batches.append(events)

    batches = []
    for id in "ab":
        await fill(bus.session(id), 700)
    await bus.session("a").add_message(Message.user("Not asked for"))
    bus.subscribe(take, VariableChanged, durable="n", batch=True)
    await bus.drain()
    assert sorted((b[0].session_id, b[0].seq, len(b)) for b in batches) == [
        (id, first, size) for id in "ab" for first, size in ((1, 500), (501, 200))
    ]


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_concurrency_bounds_the_sessions_that_are_handled_at_once(bus, concurrency):
    async def slow(event):
        running.append(event.session_id)
        assert len(set(running)) == len(running)
        peaks.append(len(running))
        await anyio.sleep(0.02)
        running.remove(event.session_id)

    running, peaks = [], []
    await together(*[(write, bus, str(n), 1, 2) for n in range(6)])
    bus.subscribe(slow, durable="n", concurrency=concurrency)
    await bus.drain()
    assert (max(peaks), len(peaks)) == (concurrency, 12)


async def test_workers_share_the_sessions_and_take_over_without_a_repeat(target):
    async def are_two():
        return (await one.subscriber("n").info()).workers == 2

    async def write_all(value):
        await together(*[(write, one, id, value) for id in ids])

    async def a_round_is_shared():
        """Whichever worker comes first has every session, until it notices the other."""
        nonlocal rounds
        await write_all(rounds := rounds + 1)
        await eventually(lambda: len(first) + len(second) >= 40 * rounds)
        return all(sum(event.seq == rounds for event in heard) >= 10 for heard in (first, second))

    ids, first, second, rounds = [f"s{n}" for n in range(40)], Heard(), Heard(), 0
    async with StateBus(target) as one:
        one.subscribe(first, durable="n")
        async with StateBus(target) as two:
            two.subscribe(second, durable="n")
            await eventually(are_two)
            await eventually(a_round_is_shared)
        await write_all(0)
        await eventually(lambda: len(first) + len(second) >= 40 * (rounds + 1))
    for id in ids:
        assert sorted(first.seqs(id) + second.seqs(id)) == counting(rounds + 1)


@pytest.mark.parametrize("change", ["a worker joins", "the subscription closes"])
async def test_a_call_that_hangs_strands_no_other_session(target, change):
    async def handle(event):
        if event.value == "hangs":
            hanging.append(event)
            await gate()
        await heard(event)

    async def are_two():
        return (await one.subscriber("n").info()).workers == (2 if "joins" in change else 1)

    gate, heard, hanging = Gate(), Heard(), []
    ids = [f"s{n}" for n in range(60)]
    async with StateBus(target) as one, StateBus(target) as two:
        subscription = one.subscribe(handle, durable="n", concurrency=50)
        await together(*[(write, one, id, "hangs") for id in ("a", "b", "c", "d", "h", "i")])
        await eventually(lambda: len(hanging) == 6)
        two.subscribe(handle, durable="n")
        if "closes" in change:
            subscription.close()
            ids = [id for id in ids if share_of(id) not in set(map(share_of, "abcdhi"))]
        await eventually(are_two)
        await anyio.sleep(1.2)
        await together(*[(write, two, id, 1) for id in ids])
        await eventually(lambda: {event.session_id for event in heard} >= set(ids))
        gate.open()


async def test_a_drain_waits_for_the_lease_of_a_worker_that_died(target):
    async with StateBus(target, lease=1.5) as bus:
        await write(bus, "s", 1)
        assert await bus.store.lease(f"\x1fsubscriber {share_of('s')} n", "dead", 0.5)
        bus.subscribe(heard := Heard(), durable="n")
        await bus.drain()
        assert heard.seqs() == [1]


async def test_a_handler_that_is_cut_off_by_closing_gets_its_event_again(target):
    gate = Gate()
    async with StateBus(target, close_timeout=0.05) as bus:
        bus.subscribe(gate, durable="n")
        await write(bus, "s", 1)
        await gate.reached.wait()
    async with StateBus(target) as bus:
        bus.subscribe(heard := Heard(), durable="n")
        await bus.drain()
    assert heard.seqs() == [1]


class Unreliable(MemoryStore):
    """Sends no notifications, and while ``away`` fails what a subscriber calls."""

    away = False

    async def listen(self, moved):
        moved(None)
        await anyio.sleep_forever()

    async def read(self, *args):
        self.check()
        return await super().read(*args)

    async def progress(self, *args):
        self.check()
        return await super().progress(*args)

    async def advance(self, *args):
        outcomes = await super().advance(*args)
        self.check()
        return outcomes

    def check(self):
        if self.away:
            raise StoreUnavailableError("away")


async def test_lost_notifications_and_an_outage_lose_nothing():
    store = Unreliable()
    async with StateBus(store) as bus, StateBus(Tapped(store)) as writer:
        bus.subscribe(heard := Heard(), durable="n", retries=0)
        await bus.drain()
        await write(writer, "s", 1)
        await heard.reaches(1)
        store.away = True
        await write(writer, "s", 2, 3)
        await anyio.sleep(0.3)
        store.away = False
        await eventually(lambda: 3 in heard.seqs())
    assert sorted(set(heard.seqs())) == [1, 2, 3]


async def test_a_late_subscriber_keeps_only_some_of_a_long_backlog_in_memory():
    async def count(event):
        await gate()
        seen.add(event.session_id)

    gate, seen = Gate(), set()
    async with StateBus() as bus:
        for n in range(12_000):
            await write(bus, str(n), 1)
        bus.subscribe(count, durable="n")
        await eventually(lambda: bus.stats().subscribers[0].lag == 12_000)
        queue = bus._core.durables.workers["n"].queue
        assert len(queue.due) + len(queue._places) < 6000
        gate.open()
        await bus.drain()
        assert (len(seen), bus.stats().subscribers[0].lag, queue._places) == (12_000, 0, {})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"durable": ""}, "durable"),
        ({"durable": True}, "durable"),
        ({"durable": "taken"}, "already"),
        ({"durable": "n", "start": "end"}, "start"),
        ({"durable": "n", "retries": -1}, "retries"),
        ({"durable": "n", "session_id": "s"}, "session_id"),
        ({"start": "now"}, "need durable"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    bus = StateBus()
    bus.subscribe(Heard(), durable="taken")
    with pytest.raises(InvalidValueError, match=words):
        bus.subscribe(Heard(), **options)
    with pytest.raises(InvalidValueError, match="async"):
        bus.subscribe(print, durable="plain")


async def test_a_store_without_the_methods_names_what_it_lacks():
    bus = StateBus(Tapped())
    bus.subscribe(Heard(), durable="n")
    with pytest.raises(SetupError, match="add_subscriber"):
        await bus.__aenter__()
    async with StateBus(Tapped()) as bus:
        with pytest.raises(SetupError, match="add_subscriber"):
            bus.subscribe(Heard(), durable="n")
        assert await bus.subscribers() == []


def test_the_blocking_bus_has_them_too():
    def handle(event):
        if event.value == "bad":
            raise ValueError
        heard.append(event.value)

    heard = []
    with blocking.StateBus(on_error=lambda *_: None) as bus:
        bus.subscribe(handle, Event, durable="n", retries=0)
        for value in ("good", "bad", "later"):
            bus.session("s").set_variable("k", value)
        bus.drain()
        assert [len(info.parked) for info in bus.subscribers()] == [1]
        bus.subscriber("n").skip("s")
        bus.drain()
    assert heard == ["good", "later"]
