"""Work that belongs to a deleted log cannot bring its session back."""

import anyio
import pytest

from statebus import Message, StateBus, current_tool
from statebus.errors import ConflictError, SessionDeleted, TurnLostError
from statebus.events import MessageAdded
from tests.engine.support import Gate, Tapped, eventually, increment, together
from tests.loop.support import asked

pytestmark = pytest.mark.anyio


async def in_transaction(session):
    async with session.transaction() as state:
        increment(state)


async def in_turn(session):
    async with session.turn():
        pass


WRITES = [lambda session: session.update(increment), in_transaction, in_turn]


@pytest.mark.parametrize("again", [False, True], ids=["gone", "made again"])
@pytest.mark.parametrize("kind", ["async", "spawned by an async one", "spawned by a plain one"])
async def test_a_handler_cannot_write_to_the_session_after_its_log(bus, elsewhere, kind, again):
    async def work(event):
        await gate()
        calls = [*WRITES, *[lambda session: session.delete()] * again]
        outcomes.extend(await together(*[(call, bus.session("s")) for call in calls]))
        await bus.session("audit").update(increment)

    async def spawns(event):
        bus.spawn(work, event)

    handlers = {
        "async": work,
        "spawned by an async one": spawns,
        "spawned by a plain one": lambda event: bus.spawn(work, event),
    }
    gate, outcomes = Gate(), []
    bus.subscribe(handlers[kind], MessageAdded)
    await bus.session("s").add_message(Message.user("My secret"))
    await gate.reached.wait()
    await elsewhere.delete()
    if again:
        await elsewhere.set_metadata(user="another")
    gate.open()
    await eventually(bus.session("audit").info)
    assert {type(outcome) for outcome in outcomes} == {SessionDeleted}
    assert (await elsewhere.snapshot()).seq == again


@pytest.mark.parametrize("holder", ["here", "elsewhere"])
@pytest.mark.parametrize("deleter", ["here", "elsewhere"])
async def test_a_waiting_turn_does_not_make_the_session_again(target, holder, deleter):
    async def hold():
        async with sessions[holder].turn():
            await gate()

    async def wait():
        with pytest.raises(SessionDeleted, match="waiting"):
            await in_turn(sessions["here"])
        gate.open()

    store, gate = Tapped(target), Gate()
    async with StateBus(store) as bus, StateBus(Tapped(target)) as other:
        sessions = {"here": bus.session("s"), "elsewhere": other.session("s")}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hold)
            await gate.reached.wait()
            tasks.start_soon(wait)
            await eventually(lambda: any(t._deletions is not None for t in bus._core.open_turns))
            await sessions[deleter].delete()
        assert await bus.sessions() == []
        await in_turn(sessions["here"])


async def test_neither_a_turns_body_nor_its_tool_can_write_through_the_session(bus, elsewhere):
    async def tool():
        await elsewhere.delete()
        outcomes.extend(await together((current_tool().session.update, increment)))

    outcomes, session = [], bus.session("s")
    async with session.turn() as turn:
        with pytest.raises(TurnLostError):
            await turn.run_tool(*await asked(turn, "forget"), tool)
        outcomes += await together(*[(write, session) for write in WRITES[:2]])
        assert not await session.cancel()
    assert [type(outcome) for outcome in outcomes] == [SessionDeleted] * 3
    assert await bus.sessions() == []
    assert await session.update(increment) == 1


async def test_work_that_deletes_the_session_itself_may_start_it_again(bus, session):
    async def start_over(event):
        await session.delete()
        await session.set_variable("by", "handler")

    async with session.turn():
        await session.delete()
        await session.set_variable("by", "turn")
    bus.subscribe(start_over, MessageAdded)
    await session.add_message(Message.user("/clear"))
    await bus.drain()
    state = await session.snapshot()
    assert (state.seq, state.variables) == (1, {"by": "handler"})


async def test_a_handler_may_mirror_a_session_into_another_store(bus, session):
    async def mirror(event):
        await other.session(event.session_id).add_message(event.message)

    async with StateBus() as other:
        bus.subscribe(mirror, MessageAdded)
        await session.add_message(Message.user("Hello"))
        await bus.drain()
        assert (await other.session("s").snapshot()).seq == 1


async def test_an_open_transaction_learns_that_its_session_was_deleted(session, elsewhere):
    await session.update(increment)
    with pytest.raises(SessionDeleted) as caught:
        async with session.transaction() as state:
            increment(state)
            await elsewhere.delete()
    assert isinstance(caught.value, ConflictError)
    assert await session.info() is None
