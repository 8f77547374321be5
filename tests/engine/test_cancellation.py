"""A cancelled write is whole or absent, and leaves nothing locked."""

import asyncio

import anyio
import pytest

from statebus import Message, StateBus
from tests.engine.support import (
    Tapped,
    at_every_await,
    counting,
    fill,
    folded,
    increment,
    seqs,
    ways_to_cancel,
)

pytestmark = pytest.mark.anyio


def pair(state):
    state.add_message(Message.user("Hello"))
    state.set_variable("paired", True)


async def by_update(session):
    await session.update(pair)


async def by_transaction(session):
    async with session.transaction() as state:
        state.add_message(Message.user("Hello"))
        await anyio.sleep(0)
        state.set_variable("paired", True)


async def behind_another(session):
    async def hold(task_status):
        with anyio.CancelScope(shield=True):
            async with session.transaction():
                task_status.started()
                await anyio.sleep(0.002)

    async with anyio.create_task_group() as tasks:
        await tasks.start(hold)
        await session.update(pair)


@pytest.mark.parametrize("write", [by_update, by_transaction, behind_another])
async def test_a_write_cancelled_at_any_await_is_whole_or_absent(bus, target, write):
    async def attempt(name, cut):
        session, heard = bus.session(name), []
        await session.update(increment)
        await other.session(name).update(increment)  # So that the write must also catch up.
        with bus.subscribe(heard.append, session_id=name):
            await cut(lambda: write(session))
            assert await session.update(increment) == 3
        state, events = await session.snapshot(), await other.session(name).history()
        assert state == folded(name, events)
        assert heard == events[2:]
        assert len(state.messages) == ("paired" in state.variables)
        found.add(state.seq)

    found = set()
    async with StateBus(target) as other:
        await at_every_await(attempt)
    assert found == {3, 5}


async def test_a_delete_cancelled_at_any_await_is_whole_or_absent(bus):
    async def attempt(name, cut):
        session = bus.session(name)
        await fill(session, 2)
        await cut(session.delete)
        await session.update(increment)
        assert seqs(await session.history()) in ([1], [1, 2, 3])

    await at_every_await(attempt)


@pytest.mark.embedded
async def test_opening_a_session_cancelled_at_any_await_blocks_no_later_reader(target):
    async def attempt(name, cut):
        await cut(session.snapshot)
        assert (await session.snapshot()).seq == 600

    async with StateBus(target, max_idle_sessions=0) as bus:
        session = bus.session("s")
        await fill(session, 600)
        await at_every_await(attempt)


@pytest.mark.embedded
async def test_a_commit_that_has_begun_outlives_its_caller(target):
    store, heard = Tapped(target), []
    async with StateBus(store) as bus:
        session = bus.session("s")
        bus.subscribe(heard.append)
        await session.update(increment)
        gate = store.hold("append")
        if "task" in ways_to_cancel():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await session.update(increment)
        else:
            with anyio.move_on_after(0.001):
                await session.update(increment)
        await gate.reached.wait()
        assert seqs(heard) == [1]
        gate.open()
        assert await session.update(increment) == 3
    assert seqs(heard) == counting(3)
