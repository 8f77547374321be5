import anyio
import pytest

from statebus import Message
from statebus.errors import MisuseError, ReentrantError
from tests.engine.support import DEADLINE, eventually, increment, seqs, together

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def test_changes_are_stored_and_emitted_together_after_the_block(bus, session):
    heard, own = [], []
    bus.subscribe(heard.append)
    async with session.transaction() as state:
        state.subscribe(own.append)
        state.add_message(Message.user("Hello"))
        state.set_variable("k", 1)
        assert (state.seq, (await session.snapshot()).seq, heard, own) == (2, 0, [], [])
    assert seqs(heard) == seqs(own) == [1, 2]
    assert bus.stats().appends == 1
    with pytest.raises(MisuseError, match="ended"):
        state.set_variable("k", 2)
    assert (await session.snapshot()).variables["k"] == 1


async def test_an_exception_or_a_cancel_in_the_block_rolls_back(session):
    with pytest.raises(KeyError):
        async with session.transaction() as state:
            state.set_variable("k", 1)
            raise KeyError
    with anyio.CancelScope() as scope:
        async with session.transaction() as state:
            state.set_variable("k", 2)
            scope.cancel()
            await anyio.sleep_forever()
    assert await session.info() is None
    assert await session.update(increment) == 1


async def test_no_update_is_lost_when_bodies_await(session):
    async def slowly():
        async with session.transaction() as state:
            seen = state.variables.get("n", 0)
            await anyio.sleep(0)
            state.set_variable("n", seen + 1)

    await together(*[(slowly,), (session.update, increment)] * 10)
    assert (await session.snapshot()).variables["n"] == 20


async def test_an_open_transaction_holds_up_neither_reads_nor_other_sessions(bus, session):
    await session.update(increment)
    async with session.transaction() as state:
        increment(state)
        with anyio.fail_after(DEADLINE):
            assert (await session.snapshot()).variables["n"] == 1
            assert len(await session.history()) == 1
            assert await bus.session("other").update(increment) == 1


async def test_whatever_would_wait_for_the_open_transaction_is_refused(bus, session):
    async def enter(manager):
        async with manager:
            pass

    async with session.transaction() as state:
        state.set_variable("k", 1)
        with pytest.raises(ReentrantError, match="'s'"):
            await bus.session("s").set_variable("k", 2)
        with anyio.fail_after(DEADLINE):
            from_tasks = await together(
                (session.update, increment),
                (enter, session.transaction()),
                (enter, session.turn()),
                (session.cancel,),
                (session.delete,),
                (bus.drain,),
            )
    assert {type(outcome) for outcome in from_tasks} == {ReentrantError}
    assert dict((await session.snapshot()).variables) == {"k": 1}


async def test_a_task_from_a_transaction_may_write_once_that_has_ended(session):
    ended = anyio.Event()

    async def later():
        await ended.wait()
        await session.update(increment)

    async with anyio.create_task_group() as tasks:
        async with session.transaction() as state:
            increment(state)
            tasks.start_soon(later)
        ended.set()
    assert (await session.snapshot()).variables["n"] == 2


async def test_work_spawned_in_a_transaction_waits_for_it(bus, session):
    async with session.transaction() as state:
        bus.spawn(session.set_variable, "k", "spawned")
        await anyio.wait_all_tasks_blocked()
        state.set_variable("k", "first")
    await eventually(lambda: bus.stats().events == 2)
    assert [event.value for event in await session.history()] == ["first", "spawned"]


@pytest.mark.parametrize("size", [2, 3])
async def test_a_ring_of_transactions_across_sessions_fails_one_and_not_all(bus, size):
    inside = []

    async def hold_and_write_next(index):
        async with bus.session(str(index)).transaction() as state:
            increment(state)
            inside.append(index)
            await eventually(lambda: len(inside) == size)
            await bus.session(str((index + 1) % size)).update(increment)

    with anyio.fail_after(DEADLINE):
        outcomes = await together(*[(hold_and_write_next, index) for index in range(size)])
    assert [type(outcome) for outcome in outcomes if outcome] == [ReentrantError]


async def test_a_transaction_runs_once(session):
    transaction = session.transaction()
    async with transaction:
        pass
    with pytest.raises(MisuseError, match="once"):
        async with transaction:
            pass
