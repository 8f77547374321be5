"""A write is stored before it returns or is seen, in one order, whole and exact."""

from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.errors import DuplicateMessageError, InvalidValueError, MisuseError
from tests.engine.support import (
    Tapped,
    collector,
    counting,
    fill,
    folded,
    increment,
    reopened,
    seqs,
    take,
    together,
)

pytestmark = pytest.mark.anyio


async def test_a_write_that_returned_is_in_the_store(session, elsewhere):
    message = Message.user("Hello")
    await session.add_message(message)
    assert list((await elsewhere.snapshot()).messages) == [message]


@pytest.mark.embedded
async def test_nobody_sees_an_event_before_the_store_has_it(target):
    store, heard = Tapped(target), []
    async with StateBus(store) as bus, anyio.create_task_group() as tasks:
        session = bus.session("s")
        bus.subscribe(heard.append)
        bus.subscribe(collector(heard))
        gate = store.hold("append")
        async with session.follow(after=0) as feed:
            tasks.start_soon(session.set_variable, "k", 1)
            await gate.reached.wait()
            with anyio.move_on_after(0.02):
                heard.append(await anext(feed))
            assert (heard, (await session.snapshot()).seq, await session.history()) == ([], 0, [])
            gate.open()
            assert seqs(await take(feed, 1)) == [1]
    assert seqs(heard) == [1, 1]


@pytest.mark.embedded
async def test_seq_starts_at_one_in_each_session_and_survives_a_reset(bus, target):
    for session in map(bus.session, "ab"):
        await session.set_metadata(user="ann")
        await session.set_variable("k", 1)
        await session.reset()
        await session.add_message(Message.user("again"))
    for name in "ab":
        state, events = await reopened(target, name), await bus.session(name).history()
        assert seqs(events) == [1, 2, 3, 4]
        assert (dict(state.variables), state.metadata) == ({}, {"user": "ann"})
        assert state == folded(name, events)


async def test_every_observer_sees_concurrent_writes_in_the_stored_order(bus, session):
    plain, queued = [], []
    bus.subscribe(plain.append)
    bus.subscribe(collector(queued))
    async with session.follow(after=0) as feed:
        results = await together(*[(session.update, increment)] * 30)
        followed = await take(feed, 30)
    await bus.drain()
    assert sorted(results) == seqs(plain) == counting(30)
    assert plain == queued == followed == await session.history()


@pytest.mark.embedded
async def test_plain_writes_emit_exactly_their_events(bus, session):
    heard, call = [], ToolUseBlock("search")
    bus.subscribe(heard.append)
    await session.add_message(Message.assistant([call]))
    await session.add_message(Message.tool_result(call.id, "3 hits"))
    await session.set_variable("k", 1)
    await session.delete_variable("k")
    await session.reset()
    assert [event.type for event in heard] == [
        *("message_added", "message_added", "tool_executed"),
        *("variable_changed", "variable_changed", "state_reset"),
    ]


@pytest.mark.embedded
async def test_a_write_that_raises_changes_and_emits_nothing(bus, session):
    await session.set_variable("k", 1)
    before, heard = await session.snapshot(), []
    bus.subscribe(heard.append)

    def half(state):
        state.set_variable("k", 2)
        state.add_message(Message.user("lost"))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await session.update(half)
    assert (await session.snapshot(), heard) == (before, [])
    await session.set_variable("k", 3)
    assert seqs(heard) == [2]


@pytest.mark.embedded
async def test_adding_a_message_again_is_harmless_unless_it_differs(session):
    await session.add_message(Message.user("Hello", id="m"))
    await session.add_message(Message.user("Hello", id="m"))
    with pytest.raises(DuplicateMessageError, match="'m'"):
        await session.add_message(Message.user("Other", id="m"))
    assert len(await session.history()) == 1


async def test_values_come_back_with_their_types(session, target):
    values = {
        "big": 2**70,
        "moment": datetime(2031, 5, 6, 7, 8, 9, 10, timezone(timedelta(hours=5, minutes=45))),
        "mixed": [date(2031, 5, 6), Decimal("1.10"), UUID(int=7), b"\0\xff", 1.0, True, None],
        "looks tagged": {"$bytes": "AA==", "$datetime": "no"},
        "text": "nul \0, emoji \U0001f9a6",
    }
    for key, value in values.items():
        await session.set_variable(key, value)
    found = dict((await reopened(target)).variables)
    assert found == values
    assert found["moment"].utcoffset() == values["moment"].utcoffset()
    assert list(map(repr, found["mixed"])) == list(map(repr, values["mixed"]))


@pytest.mark.embedded
async def test_values_that_cannot_be_kept_are_refused_with_their_path(session):
    cycle = []
    cycle.append(cycle)
    for bad in (float("nan"), {1: "a"}, {"a set"}, cycle):
        with pytest.raises(InvalidValueError) as caught:
            await session.set_variable("cart", {"items": [0, bad]})
        assert all(part in caught.value.path for part in ("cart", "items", "1"))
    assert await session.info() is None


@pytest.mark.embedded
async def test_a_stored_value_changes_neither_from_outside_nor_from_inside(session, target):
    cart = {"items": ["tea"]}
    await session.set_variable("cart", cart)
    cart["items"].append("milk")
    for state in (await session.snapshot(), await reopened(target)):
        with pytest.raises(TypeError, match="set_variable"):
            state.variables["cart"]["items"].append("jam")
        assert state.variables["cart"] == {"items": ["tea"]}
    assert (await session.history())[0].value == {"items": ["tea"]}


@pytest.mark.embedded
async def test_update_refuses_an_async_function_and_a_state_kept_for_later(session):
    async def change(state):
        state.set_variable("k", 1)

    with pytest.raises(MisuseError, match="plain"):
        await session.update(change)
    kept = await session.update(lambda state: state)
    with pytest.raises(MisuseError, match="ended"):
        kept.set_variable("k", 1)
    assert await session.history() == []


@pytest.mark.embedded
async def test_tokens_come_from_the_bus_and_are_never_counted_again(target):
    async with StateBus(target, count_tokens=lambda message: 7) as bus:
        await bus.session("s").add_message(Message.user("Hello"))
    assert (await reopened(target)).token_count == 7


@pytest.mark.embedded
async def test_history_takes_a_seq_or_a_cursor_and_a_limit(session):
    await fill(session, 1100)
    events = await session.history()
    assert seqs(events) == counting(1100)
    assert await session.history(after=events[9].cursor, limit=600) == events[10:610]
    assert await session.history(after=1098) == events[1098:]
    assert await session.history(after=5000) == await session.history(limit=0) == []
    for bad in (-1, "nonsense", 1.5):
        with pytest.raises(InvalidValueError):
            await session.history(after=bad)


async def test_reads_never_write():
    store = Tapped()
    async with StateBus(store) as bus:
        session = bus.session("s")
        assert (await session.snapshot()).seq == 0
        assert (await session.history(), await session.info()) == ([], None)
        async with session.watch(lambda state: state.seq) as values:
            assert await take(values, 1) == [0]
        assert await bus.sessions() == []
    assert not store.calls.keys() & {"append", "lease", "write_checkpoint"}


async def test_a_loop_of_writes_to_memory_lets_other_tasks_run():
    async with StateBus() as bus:
        with anyio.move_on_after(0.01) as scope:
            for _ in range(1_000_000):
                await bus.session("s").update(increment)
    assert scope.cancelled_caught
