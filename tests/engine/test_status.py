"""Each session's status in listings, and listing by it."""

import logging

import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.errors import InvalidValueError, StoreError, StoreUnavailableError
from statebus.stores import Append, MemoryStore, store_for
from tests.engine.support import Tapped, hand_over

pytestmark = pytest.mark.anyio


async def fail(session):
    with pytest.raises(RuntimeError, match="broken"):
        async with session.turn():
            raise RuntimeError("broken")


async def fill(bus):
    """Write twelve sessions. Every third one waits, and the odd ones belong to ann."""
    for n in range(12):
        await bus.session(f"s{n}").set_metadata(user="ann" if n % 2 else "bob")
        if not n % 3:
            await hand_over(bus.session(f"s{n}"))


async def ids(pages):
    return [info.id async for info in pages]


def forgetful(store):
    """Make a store drop each append's status, as it is for what release 1.0 wrote."""
    append = store.append
    store.__class__ = type("Forgetful", (type(store),), {})
    store.append = lambda appends: append([Append(*one) for one in appends])
    return store


async def test_the_listed_status_is_that_of_the_state_after_each_write(bus, session, elsewhere):
    async def listed():
        [info] = await bus.sessions()
        assert info.status == (await elsewhere.info()).status == (await session.snapshot()).status
        assert await bus.sessions(status=info.status) == [info]
        assert await bus.sessions(status="error" if info.status == "idle" else "idle") == []
        return info.status

    await session.add_message(Message.user("Hi"))
    assert await listed() == "idle"
    async with session.turn() as turn:
        await turn.add_message(Message.user("More"))
        assert await listed() == "running"
    call = await hand_over(session)
    await session.set_variable("n", 1)
    assert await listed() == "waiting"
    await session.finish_tool(call, "done")
    assert await listed() == "idle"
    await fail(session)
    assert await listed() == "error"


async def test_a_session_waits_while_any_of_its_open_calls_does(session, elsewhere):
    async def listed():
        return (await session.info()).status

    for n in range(3):
        await session.add_message(Message.assistant([ToolUseBlock("unanswered", id=f"u{n}")]))
        assert await listed() == "idle"
    first, second = await hand_over(session), await hand_over(elsewhere)
    await session.finish_tool(first, "done")
    assert await listed() == "waiting"
    await session.finish_tool(second, "done")
    assert await listed() == "idle"
    await hand_over(session)
    assert await listed() == "waiting"
    await session.remove_message((await session.snapshot()).messages[-1].id)
    assert await listed() == (await session.snapshot()).status == "idle"


async def test_a_fork_and_a_restored_session_have_their_own_status(bus, session):
    await hand_over(session)
    await bus.session("copy").restore(await session.history())
    await session.fork("fork")
    await session.fork("early", 1)
    assert await ids(bus.sessions(status="waiting")) == ["fork", "copy", "s"]


@pytest.mark.parametrize("wrap", [store_for, lambda at: forgetful(store_for(at)), Tapped])
async def test_pages_by_status_and_metadata_are_full(target, wrap):
    async with StateBus(wrap(target)) as bus:
        await fill(bus)
        first = await bus.sessions(3, status="waiting")
        assert [info.id for info in first] == ["s9", "s6", "s3"]
        assert await ids(bus.sessions(after=first[-1].position, status="waiting")) == ["s0"]
        assert await ids(bus.sessions(1, status="waiting", where={"user": "ann"})) == ["s9", "s3"]


async def test_a_missing_status_is_recorded_and_moves_nothing(target):
    store = forgetful(store_for(target))
    async with StateBus(store) as bus:
        await fill(bus)
        before = await store.sessions(20)
        assert {one.status for one in before} == {None}
        statuses = [info.status for info in await bus.sessions()]
        assert statuses == ["idle", "idle", "waiting"] * 4
        after = await store.sessions(20)
        assert (after, [one.status for one in after]) == (before, statuses)


async def test_a_store_that_keeps_no_status_reads_logs_only_to_filter_and_once():
    store = Tapped(forgetful(MemoryStore()))
    async with StateBus(store) as bus:
        await fill(bus)
        store.calls.clear()
        assert {info.status for info in await bus.sessions()} == {None}
        assert (await bus.session("s0").info()).status is None
        assert store.calls == {"sessions": 1, "describe": 1}
        store.fail("read", StoreUnavailableError("away"))
        with pytest.raises(StoreUnavailableError, match="away"):
            await bus.sessions(status="waiting")
        store.calls.clear()
        for _ in range(2):
            assert len(await bus.sessions(status="waiting")) == 4
        assert store.calls["read"] == 12


async def test_a_subclass_that_changes_the_listing_is_not_bypassed():
    class Hiding(MemoryStore):
        async def sessions(self, *args):
            return [one for one in await super().sessions(*args) if one.session_id != "s3"]

    async with StateBus(Hiding()) as bus:
        await fill(bus)
        assert await ids(bus.sessions(status="waiting")) == ["s9", "s6", "s0"]


async def test_a_damaged_log_or_a_failure_to_record_hides_nothing(caplog):
    async def refuse(statuses):
        raise StoreError("read-only")

    store = forgetful(MemoryStore())
    store.record_status = refuse
    async with StateBus(store) as bus:
        await hand_over(bus.session("s"))
        await store.append([Append("bad", "log", 0, [b"junk"], 1, 1, 0.0)])
        with caplog.at_level(logging.WARNING):
            listed = [(info.id, info.status) for info in await bus.sessions()]
            assert await ids(bus.sessions(status="waiting")) == ["s"]
    assert listed == [("bad", None), ("s", "waiting")]
    assert caplog.text.count("the status of session 'bad' is unknown") == 1


@pytest.mark.parametrize("status", ["", "Waiting", ["waiting"], 1])
async def test_an_unknown_status_is_refused(status):
    async with StateBus() as bus:
        with pytest.raises(InvalidValueError, match="status: expected one of idle, running"):
            bus.sessions(status=status)
