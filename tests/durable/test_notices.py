"""Subscribers hear of deletion and expiry, and can tell what a fork inherited."""

import anyio
import pytest

from statebus import Message, StateBus, Usage
from statebus.errors import InvalidValueError, SessionDeleted, TurnLostError
from statebus.events import Event, MessageAdded, SessionRemoved
from tests.durable.support import Heard, write
from tests.engine.support import DEADLINE, Gate, eventually

pytestmark = pytest.mark.anyio


async def test_delete_waits_for_a_subscriber_in_another_process(target):
    async def slow(event):
        await anyio.sleep(0.02)
        await heard(event)

    heard, unnamed = Heard(), Heard()
    async with StateBus(target) as bus, StateBus(target, catch_up_timeout=DEADLINE) as writer:
        bus.subscribe(slow, Event, SessionRemoved, durable="n")
        bus.subscribe(unnamed, durable="unnamed")
        await bus.drain()
        for _ in range(2):
            await write(writer, "s", 1, 2, 3)
            await writer.session("s").delete()
        await heard.reaches(8)
    assert (heard.seqs(), unnamed.seqs()) == ([1, 2, 3, "removed"] * 2, [1, 2, 3] * 2)
    assert (heard[3].seq, heard[3].reason, heard[3].missed) == (3, "deleted", 0)
    assert len({event.cursor for event in heard}) == 8


async def test_a_name_that_nobody_runs_is_told_later_what_it_missed(target):
    async with StateBus(target) as bus:
        bus.subscribe(Heard(), durable="n")
        await write(bus, "s", 1)
    async with StateBus(target, catch_up_timeout=0.05) as bus:
        await write(bus, "s", 2, 3)
        await write(bus, "unseen", 1)
        for id in ("s", "unseen"):
            await bus.session(id).delete()
        await write(bus, "s", 1)
        bus.subscribe(heard := Heard(), Event, SessionRemoved, durable="n")
        await bus.drain()
        assert (await bus.subscriber("n").info()).lag == 0
    assert heard.seqs() == ["removed", 1]
    missed = {e.session_id: e.missed for e in heard if isinstance(e, SessionRemoved)}
    assert missed == {"s": 2, "unseen": 1}


async def test_an_abandoned_name_is_not_waited_for_at_all(target):
    async with StateBus(target, lease=0.01, catch_up_timeout=3600) as bus:
        await bus.store.add_subscriber("abandoned", False)
        await write(bus, "s", 1)
        await anyio.sleep(0.06)
        with anyio.fail_after(DEADLINE):
            assert await bus.session("s").delete()


async def test_a_handler_can_delete_its_own_session_without_waiting_for_itself(target):
    async def purge(event):
        await bus.session(event.session_id).delete()
        gate.reached.set()

    gate = Gate()
    async with StateBus(target, catch_up_timeout=3600) as bus:
        bus.subscribe(purge, durable="n")
        await write(bus, "s", 1)
        with anyio.fail_after(DEADLINE):
            await gate.reached.wait()


async def test_a_deletion_ends_the_wait_for_a_retry(target, failures):
    heard = Heard("bad")
    async with StateBus(target, on_error=failures, catch_up_timeout=0.01) as bus:
        bus.subscribe(heard, Event, SessionRemoved, durable="n", backoff=3600)
        await write(bus, "s", "bad")
        await eventually(lambda: failures)
        await bus.session("s").delete()
        await write(bus, "s", 1)
        await bus.drain()
        assert heard.seqs() == ["removed", 1]


async def test_a_handler_that_deletes_another_session_lets_itself_hear_it_first(target):
    async def handle(event):
        if event.session_id == "order":
            await write(bus, "s", 1, 2, 3)
            await bus.session("s").delete()
        else:
            await anyio.sleep(0.01)
            await heard(event)

    heard = Heard()
    async with StateBus(target, catch_up_timeout=DEADLINE) as bus:
        bus.subscribe(handle, Event, SessionRemoved, durable="n", concurrency=2)
        await write(bus, "order", 1)
        await heard.reaches(4)
    assert heard.seqs() == [1, 2, 3, "removed"]


async def test_a_deletion_frees_a_parked_session_and_expiry_gives_notice(target, failures):
    heard = Heard("bad")
    async with StateBus(target, on_error=failures, ttl=0.5) as bus:
        bus.subscribe(heard, Event, SessionRemoved, durable="n", retries=0)
        await write(bus, "s", "bad", 2)
        await bus.session("s").delete()
        await write(bus, "s", 1)
        await heard.reaches(3)
    assert heard.seqs() == ["removed", 1, "removed"]
    assert [(e.reason, e.missed) for e in heard[::2]] == [("deleted", 2), ("expired", 0)]


async def test_ordinary_subscribers_hear_this_buss_deletions_if_they_name_them(bus, session):
    async def revive(notice):
        with pytest.raises(SessionDeleted):
            await write(bus, "s", "again")
        late.append(notice)

    plain, late, unnamed = [], [], Heard()
    bus.subscribe(plain.append, SessionRemoved)
    bus.subscribe(revive, SessionRemoved)
    bus.subscribe(unnamed)
    bus.subscribe(unnamed.append, Event)
    await write(bus, "s", 1)
    log_id = (await session.history())[0].log_id
    assert [await session.delete() for _ in range(2)] == [True, False]
    await bus.drain()
    assert ([notice.log_id for notice in plain], plain, unnamed.seqs()) == ([log_id], late, [1, 1])
    with pytest.raises(InvalidValueError, match="of a log"):
        await session.restore(plain)


async def test_a_fork_is_not_billed_for_what_it_inherited(bus, session):
    def bill(events):
        paid = [e for e in events if isinstance(e, MessageAdded) and not e.copied]
        return sum(event.message.usage.total_tokens for event in paid)

    bus.subscribe(durable := Heard(), durable="n")
    bus.subscribe((local := []).append)
    async with session.turn() as turn, turn.reply() as reply:
        await reply.text("Half")
        await reply.usage(Usage(100, 0))
        fork = await session.fork("fork")
    await fork.add_message(Message.assistant("Own", usage=Usage(10, 0)))
    again = await fork.fork("again")
    await bus.drain()
    exported = [Event.from_dict(event.to_dict()) for event in await fork.history()]
    assert [bill(events) for events in (durable, local, exported)] == [110, 110, 10]
    assert [event.copied for event in await again.history()][-2:] == [True, False]


async def test_a_fork_that_release_1_made_is_known_by_its_metadata(bus, session):
    await write(bus, "s", 1, 2)
    fork = await session.fork("fork")
    await bus.session("old").restore(e.replace(log_id="0" * 16) for e in await fork.history())
    bus.subscribe(heard := Heard(), durable="n")
    await bus.drain()
    assert [event.copied for event in heard if event.session_id == "old"] == [True, True, False]


async def test_a_restore_is_a_copy_to_this_bus_but_the_log_is_the_same_log(bus, session):
    await write(bus, "s", 1, 2, 3)
    bus.subscribe(heard := Heard(), buffer=1)
    await bus.session("copy").restore(await session.history())
    await write(bus, "copy", 4)
    await eventually(lambda: len(heard) == 4)
    assert [event.copied for event in heard] == [True, True, True, False]
    assert not any(event.copied for event in await bus.session("copy").history())


@pytest.mark.parametrize("how", ["delete", "reset"])
async def test_the_usage_of_a_reply_is_heard_though_its_session_goes_in_mid_reply(bus, how):
    async def charge(event):
        spent.extend(filter(None, [event.spent]))

    spent, session = [], bus.session("s")
    bus.subscribe(charge, durable="billing")
    with pytest.raises(TurnLostError):
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("Half")
            await reply.usage(Usage(90, 1))
            await getattr(session, how)()
    await bus.drain()
    assert spent == [Usage(90, 1)]
