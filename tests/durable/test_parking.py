"""An event that fails holds up its own session, until an operator deals with it."""

import pytest

from statebus import StateBus
from statebus.errors import CorruptLogError, InvalidValueError, NotFoundError
from statebus.stores import Append
from tests.durable.support import Heard, write
from tests.engine.support import eventually

pytestmark = pytest.mark.anyio


async def parked(bus):
    async def found():
        return (await bus.subscriber("n").info()).parked

    return await eventually(found)


async def test_a_poisoned_event_parks_one_session_and_the_others_go_on(target, failures):
    heard = Heard("bad")
    async with StateBus(target, on_error=failures) as bus:
        bus.subscribe(heard, durable="n", retries=2, backoff=0.001)
        await write(bus, "s", 1, "bad", 3)
        await write(bus, "other", 1)
        assert await parked(bus) == (("s", 2, "ValueError: cannot take bad"),)
        await write(bus, "other", 2)
        await bus.drain()
        # A late notice of a write that was heard counts as lag until the store has been asked.
        await eventually(lambda: bus.stats().subscribers[0].lag == 2)
        [stats] = bus.stats().subscribers
        assert (stats.name, stats.lag, stats.parked, stats.durable) == ("n", 2, ("s",), True)
    assert (heard.seqs(), heard.seqs("other")) == ([1], [1, 2])
    assert [event.seq for _, event in failures] == [2, 2, 2]
    async with StateBus(target, on_error=failures) as bus, StateBus(target) as operator:
        bus.subscribe(heard, durable="n")
        await bus.drain()
        assert (len(failures), (await bus.subscriber("n").info()).lag) == (3, 2)
        heard.poison.clear()
        assert await operator.subscriber("n").retry() == 1
        await eventually(lambda: heard.seqs() == [1, 2, 3])


async def test_an_event_that_fails_for_a_while_is_delivered_in_order(target, failures):
    heard = Heard("bad")
    async with StateBus(target, on_error=failures) as bus:
        bus.subscribe(heard, durable="n", retries=1000, backoff=0.001)
        await write(bus, "s", "bad", 2)
        await eventually(lambda: len(failures) >= 3)
        await bus.drain()
        heard.poison.clear()
        await heard.reaches(2)
    assert heard.seqs() == [1, 2]


@pytest.mark.parametrize("retries", [0, 2])
async def test_a_batch_parks_at_the_event_that_fails_and_that_alone_is_skipped(target, retries):
    async def take(events):
        if any(event.value == "bad" for event in events):
            raise ValueError
        values.extend(event.value for event in events)

    values = []
    async with StateBus(target, on_error=lambda *_: None) as bus:
        await write(bus, "s", 1, 2, "bad", 4, 5)
        bus.subscribe(take, durable="n", batch=True, retries=retries, backoff=0.001)
        await bus.drain()
        assert values == [1, 2]
        assert [event.seq for event in await parked(bus)] == [3]
        await bus.subscriber("n").skip("s")
        await bus.drain()
        with pytest.raises(NotFoundError, match="parked no event"):
            await bus.subscriber("n").skip("s")
    assert values == [1, 2, 4, 5]


async def test_a_damaged_record_is_parked_and_can_be_skipped(target, failures):
    async with StateBus(target, on_error=failures) as bus:
        await write(bus, "s", 1, 2, 3)
        log_id = (await bus.store.describe("s")).log_id
        await bus.store.append([Append("s", log_id, 3, [b"garbage"], 1, 1, 0.0)])
        bus.subscribe(heard := Heard(), durable="n", retries=0)
        assert [event.seq for event in await parked(bus)] == [4]
        await bus.subscriber("n").skip("s")
        await bus.drain()
        assert (await bus.subscriber("n").info()).lag == 0
        await eventually(lambda: bus.stats().subscribers[0].lag == 0)
    assert (heard.seqs(), failures.kinds) == ([1, 2, 3], [CorruptLogError])


async def test_events_that_are_not_parked_can_be_skipped_by_their_seq(bus):
    await bus.store.add_subscriber("n", False)
    await write(bus, "s", 1, "kills its process", 3)
    with pytest.raises(InvalidValueError, match="cannot skip to 4"):
        await bus.subscriber("n").skip("s", through=4)
    await bus.subscriber("n").skip("s", through=2)
    bus.subscribe(heard := Heard(), durable="n")
    await bus.drain()
    assert heard.seqs() == [3]


async def test_a_rewind_delivers_one_session_or_all_again(bus):
    bus.subscribe(heard := Heard(), durable="n")
    await write(bus, "s", 1, 2)
    await write(bus, "t", 1)
    await bus.drain()
    assert await bus.subscriber("n").rewind("s") == 1
    await bus.drain()
    assert await bus.subscriber("n").rewind() == 2
    await bus.drain()
    assert (heard.seqs(), heard.seqs("t")) == ([1, 2] * 3, [1] * 2)
    with pytest.raises(NotFoundError, match="no session"):
        await bus.subscriber("n").rewind("absent")


async def test_a_worker_whose_name_is_removed_says_so_and_stops(target, failures):
    async with StateBus(target, on_error=failures, lease=0.6) as bus:
        bus.subscribe(Heard(), durable="n")
        await bus.drain()
        await bus.subscriber("n").remove()
        await eventually(lambda: not bus.stats().subscribers)
        with pytest.raises(NotFoundError, match="no subscriber 'n'"):
            await bus.subscriber("n").info()
    assert failures.kinds == [NotFoundError]
