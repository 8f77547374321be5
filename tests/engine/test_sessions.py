"""Listing, metadata, deletion and expiry."""

from datetime import UTC, datetime, timedelta

import pytest

from statebus import StateBus
from statebus.errors import InvalidValueError, SessionDeleted
from tests.engine.support import eventually, fill, increment, seqs, take

pytestmark = pytest.mark.anyio


def ids(infos):
    return [info.id for info in infos]


async def test_sessions_are_paged_by_recency_without_being_loaded(bus, target):
    for name in "abcdea":
        await bus.session(name).update(increment)
    async with StateBus(target) as fresh:
        first = await fresh.sessions(2)
        assert ids(first) == ["a", "e"]
        assert ids(await fresh.sessions(2, after=first[-1].position)) == ["d", "c"]
        assert ids([info async for info in fresh.sessions(2)]) == list("aedcb")
        assert fresh.stats().sessions_in_memory == 0


async def test_metadata_is_listed_filters_listings_and_survives_a_reset(bus):
    await bus.session("a").set_metadata(user="ann", tags=["x"], level=1)
    await bus.session("b").set_metadata(user="bob", level=True)
    await bus.session("c").set_metadata(user="ann", level="1")
    await bus.session("a").reset()
    assert ids(await bus.sessions(where={"user": "ann"})) == ["a", "c"]
    (found,) = await bus.sessions(where={"user": "ann", "level": 1})
    assert found.metadata == {"user": "ann", "tags": ["x"], "level": 1}
    await bus.session("a").set_metadata(user=None)
    await bus.session("b").set_metadata(user=None, level=None)
    assert ids(await bus.sessions(where={"user": "ann"})) == ["c"]
    assert (await bus.session("b").info()).metadata == {}


async def test_info_has_the_position_and_a_creation_time_that_stays(session):
    await session.update(increment)
    first = await session.info()
    await session.update(increment)
    info = await session.info()
    assert (info.id, info.seq, info.cursor) == ("s", 2, (await session.snapshot()).cursor)
    assert info.created_at == first.created_at
    assert abs(datetime.now(UTC) - info.created_at) < timedelta(minutes=5)


async def test_odd_ids_name_sessions_of_their_own(bus):
    names = ["a", "A", "a ", "../a", "a:b{c}", "%", "*", "'; --", "é", "e\u0301", "🦦" * 256]
    for name in names:
        await bus.session(name).set_variable("name", name)
    assert sorted(ids(await bus.sessions())) == sorted(names)
    for name in names:
        assert [event.value for event in await bus.session(name).history()] == [name]


async def test_bad_ids_and_listing_arguments_are_refused():
    async with StateBus() as bus:
        for bad in ("", "x" * 257, "nul\0", "\ud800", 7, None):
            with pytest.raises(InvalidValueError, match="session_id"):
                bus.session(bad)
        for options in ({"limit": 0}, {"after": "junk"}, {"where": {"tags": ["x"]}}):
            with pytest.raises(InvalidValueError):
                await bus.sessions(**options)


async def test_a_deleted_session_starts_again_under_new_cursors(bus, session):
    await session.set_metadata(user="ann")
    (old,) = await session.history()
    assert (await session.delete(), await session.delete()) == (True, False)
    assert ((await session.snapshot()).seq, await bus.sessions()) == (0, [])
    await session.update(increment)
    (new,) = await session.history()
    assert (new.seq, (await session.info()).metadata) == (1, {})
    assert new.cursor != old.cursor
    with pytest.raises(SessionDeleted):
        await session.history(after=old.cursor)


async def test_idle_sessions_expire_but_not_one_in_a_turn(bus, target):
    async with bus.session("busy").turn():
        await fill(bus.session("idle"), 2)
        async with bus.session("idle").follow(after=2) as feed, StateBus(target, ttl=0.05):
            with pytest.raises(SessionDeleted):
                await take(feed, 1)
        assert ids(await bus.sessions()) == ["busy"]
    assert await bus.session("idle").update(increment) == 1


@pytest.mark.embedded
async def test_a_bus_forgets_the_sessions_that_it_expires(target):
    async with StateBus(target, ttl=0.02) as bus:
        await fill(bus.session("s"), 2)
        await eventually(lambda: bus.stats().sessions_in_memory == 0)
        assert seqs(await bus.session("s").history()) == []
