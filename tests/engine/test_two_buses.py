"""A bus whose memory of a session is out of date never acts on it."""

import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.errors import ConflictError, DuplicateMessageError
from tests.engine.support import Tapped, counting, eventually, fill, increment, seqs, together

pytestmark = pytest.mark.anyio


async def test_updates_that_collide_run_again(session, elsewhere):
    results = await together(*[(session.update, increment), (elsewhere.update, increment)] * 15)
    assert sorted(results) == seqs(await session.history()) == counting(30)
    assert await session.snapshot() == await elsewhere.snapshot()


async def test_a_transaction_catches_up_on_entry_and_raises_if_overtaken(bus, session, elsewhere):
    heard = []
    await session.update(increment)
    await elsewhere.update(increment)
    bus.subscribe(heard.append)
    with pytest.raises(ConflictError, match="'s'"):
        async with session.transaction() as state:
            assert state.variables["n"] == 2
            state.set_variable("lost", True)
            await elsewhere.update(increment)
    assert (dict((await session.snapshot()).variables), heard) == ({"n": 3}, [])


async def test_a_write_that_seems_to_change_nothing_checks_first(session, elsewhere):
    message = Message.user("Hello")
    await session.add_message(message)
    await elsewhere.set_variable("k", 1)
    await session.delete_variable("k")
    assert "k" not in (await elsewhere.snapshot()).variables
    await elsewhere.reset()
    await session.add_message(message)
    assert list((await elsewhere.snapshot()).messages) == [message]
    await elsewhere.set_variable("k", 2)
    assert await session.update(lambda state: state.variables.get("k")) == 2


@pytest.mark.embedded
async def test_a_write_that_seems_refused_checks_first(session, elsewhere):
    call = ToolUseBlock("search")
    await session.add_message(Message.user("Find it"))
    await elsewhere.add_message(Message.assistant([call]))
    await session.add_message(Message.tool_result(call.id, "found"))
    assert (await elsewhere.snapshot()).open_calls == []


@pytest.mark.embedded
async def test_a_write_that_seems_allowed_is_checked_again(session, elsewhere):
    await session.update(increment)
    await elsewhere.add_message(Message.user("theirs", id="m"))
    with pytest.raises(DuplicateMessageError):
        await session.add_message(Message.user("ours", id="m"))


async def test_a_session_made_again_to_the_same_length_is_not_taken_for_the_old(session, elsewhere):
    await fill(session, 2)
    await elsewhere.delete()
    await elsewhere.set_variable("n", 100)
    await elsewhere.set_variable("new", True)
    assert await session.update(increment) == 101


@pytest.mark.embedded
async def test_subscribers_hear_only_what_their_own_bus_commits(bus, session, elsewhere):
    heard = []
    bus.subscribe(heard.append)
    for writer in (session, elsewhere, session):
        await writer.update(increment)
    assert seqs(heard) == [1, 3]


async def test_one_conflict_in_a_shared_commit_fails_no_other_session(target):
    async def write(name):
        async with bus.session(name).transaction() as state:
            increment(state)
            if name == "overtaken":
                await other.session(name).update(increment)
            if name != "first":
                await gate.reached.wait()

    async def release():
        await eventually(lambda: bus.stats().queued_appends == 3)
        gate.open()

    store = Tapped(target)
    gate = store.hold("append")
    async with StateBus(store) as bus, StateBus(Tapped(target)) as other:
        writes = [(write, name) for name in ("first", "a", "overtaken", "b")]
        outcomes = await together(*writes, (release,))
        assert [type(outcome) for outcome in outcomes if outcome] == [ConflictError]
        assert bus.stats().largest_commit == 3


@pytest.mark.embedded
async def test_a_slow_read_does_not_put_an_old_state_back(target):
    store = Tapped(target)
    async with StateBus(Tapped(target)) as other, StateBus(store) as bus:
        session = bus.session("s")
        await session.update(increment)
        await other.session("s").update(increment)
        gate = store.hold("read", after=True)

        async def delete_meanwhile():
            await gate.reached.wait()
            store.after = []
            await session.delete()
            gate.open()

        await together((session.snapshot,), (delete_meanwhile,))
        assert (await session.snapshot()).seq == 0
        assert await session.update(increment) == 1
