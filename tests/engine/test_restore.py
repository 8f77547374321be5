import pytest

from statebus import Message, StateBus, ToolUseBlock
from statebus.errors import ConflictError, InvalidValueError
from tests.engine.support import increment, reopened, seqs, take

pytestmark = pytest.mark.anyio


@pytest.fixture
async def original():
    async with StateBus() as bus:
        session = bus.session("s")
        await session.set_metadata(user="ann")
        async with session.turn() as turn:
            await turn.add_message(Message.user("Hello"))
            async with turn.reply() as reply:
                await reply.text("Looking")
                await reply.block(ToolUseBlock("search", {"q": 2**70}))
            await turn.run_tool(reply.tool_calls[0], lambda q: q)
        yield session


async def test_a_restored_session_has_the_same_state_events_and_cursors(original, session, target):
    events = await original.history()
    assert await session.restore(events) == len(events)
    assert await reopened(target) == await original.snapshot()
    assert await session.history() == events
    assert (await session.info()).metadata == {"user": "ann"}
    async with session.follow(after=events[2].cursor) as feed:
        assert await take(feed, 1) == [events[3]]


@pytest.mark.embedded
async def test_restoring_again_adds_only_what_is_new(original, bus):
    events, session = await original.history(), bus.session("renamed")
    assert await session.restore(events[:3]) == 3
    assert await session.restore(events[:2]) == await session.restore([]) == 0
    assert await session.restore(events[1:]) == len(events) - 3
    assert seqs(await session.history()) == seqs(events)
    assert {event.session_id for event in await session.history()} == {"renamed"}


@pytest.mark.embedded
async def test_events_with_a_gap_or_of_the_wrong_kind_restore_nothing(original, session):
    events = await original.history()
    for bad in (events[1:], events[:2] + events[3:], [events[0], events[1].to_dict()]):
        with pytest.raises(InvalidValueError):
            await session.restore(bad)
    assert await session.info() is None


@pytest.mark.embedded
async def test_a_session_with_a_past_of_its_own_is_not_written_over(original, bus):
    events = await original.history()
    await bus.session("diverged").restore(events[:1])
    for session in map(bus.session, ("unrelated", "diverged")):
        await session.update(increment)
        before = await session.history()
        with pytest.raises(ConflictError):
            await session.restore(events)
        assert await session.history() == before
