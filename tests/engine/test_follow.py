import anyio
import pytest
from trio.testing import MockClock

from statebus import Message, Snapshot, StateBus
from statebus.errors import InvalidValueError, MisuseError, SessionDeleted, StoreUnavailableError
from tests.engine.support import (
    DEADLINE,
    Tapped,
    at_every_await,
    counting,
    eventually,
    fill,
    increment,
    seqs,
    take,
    together,
)

pytestmark = pytest.mark.anyio


@pytest.mark.embedded
async def test_with_no_position_a_feed_starts_with_a_snapshot(session):
    await fill(session, 3)
    state = await session.snapshot()
    async with session.follow() as feed:
        await session.update(increment)
        first, event = await take(feed, 2)
    assert first == Snapshot(state, 3, (await session.history())[2].cursor)
    assert first.state.apply(event) == await session.snapshot()


async def test_a_cursor_or_a_seq_replays_the_rest_and_then_goes_live(session):
    empty = await session.snapshot()
    await fill(session, 3)
    events = await session.history()
    positions = [(0, 0), (2, 2), (3, 3), (empty.cursor, 0), *[(e.cursor, e.seq) for e in events]]
    for after, seq in positions:
        async with session.follow(after=after) as feed:
            last = await session.update(increment)
            assert seqs(await take(feed, last - seq)) == counting(last, seq + 1)


@pytest.mark.embedded
async def test_a_position_that_the_log_cannot_serve_gives_a_snapshot(bus, session):
    await fill(session, 2)
    deleted = (await session.snapshot()).cursor
    await session.delete()
    await fill(session, 3)
    await fill(bus.session("other"), 1)
    foreign = (await bus.session("other").snapshot()).cursor
    ahead = (await session.snapshot()).cursor + "0"
    for after in (deleted, foreign, ahead, 4, -1, 10**30, "", "junk", "a.b.c", "\0.1", "é" * 9999):
        async with session.follow(after=after) as feed:
            (first,) = await take(feed, 1)
        assert (type(first), first.seq) == (Snapshot, 3), after


async def test_a_session_can_be_followed_before_it_exists(session, elsewhere):
    async with session.follow() as feed:
        assert seqs(await take(feed, 1)) == [0]
        assert await session.info() is None
        await elsewhere.update(increment)
        assert seqs(await take(feed, 1)) == [1]


async def test_followers_that_join_while_two_buses_write_miss_and_repeat_nothing(
    session, elsewhere
):
    async def write(writer):
        for _ in range(20):
            await fill(writer, 5)
            await anyio.sleep(0)

    async def follow(start):
        await eventually(lambda: seq_reaches(start))
        async with session.follow() as feed:
            (first,) = await take(feed, 1)
            return seqs(await take(feed, 200 - first.seq)) == counting(200, first.seq + 1)

    async def seq_reaches(start):
        return (await session.snapshot()).seq >= start

    followers = [(follow, start) for start in range(0, 200, 40)]
    assert await together((write, session), (write, elsewhere), *followers) == [
        *(None, None),
        *[True] * 5,
    ]


async def test_a_follower_far_behind_reads_the_log(session, elsewhere):
    async with session.follow(after=0) as feed:
        await fill(session, 700)
        await fill(elsewhere, 700)
        await fill(session, 10)
        assert seqs(await take(feed, 1410)) == counting(1410)


@pytest.mark.parametrize("again", [False, True], ids=["for good", "and made again"])
async def test_deleting_the_session_ends_its_feeds_on_every_bus(session, elsewhere, again):
    async def delete():
        await anyio.wait_all_tasks_blocked()
        await session.delete()
        if again:
            await fill(session, 5)

    await fill(session, 2)
    async with session.follow(after=2) as here, elsewhere.follow(after=2) as there:
        outcomes = await together((take, here, 1), (take, there, 1), (delete,))
    assert [type(outcome) for outcome in outcomes[:2]] == [SessionDeleted] * 2


@pytest.mark.embedded
async def test_cancelling_the_wait_for_an_event_loses_none(session, elsewhere):
    async def attempt(name, cut):
        async def receive():
            heard.append(await anext(feed))

        last = await elsewhere.update(increment)
        await cut(receive)
        heard.extend(await take(feed, last - len(heard)))

    heard = []
    async with session.follow(after=0) as feed:
        await at_every_await(attempt)
    assert seqs(heard) == counting(len(heard))


def test_a_lost_notification_costs_time_and_no_event():
    async def main():
        store = Tapped()
        store.hold("listen")
        async with StateBus(store) as bus, StateBus(Tapped(store.inner)) as other:

            async def write():
                await anyio.sleep(0.5)
                await fill(other.session("s"), 1)

            await fill(bus.session("s"), 1)
            async with bus.session("s").follow(after=1) as feed:
                events, _ = await together((take, feed, 1), (write,))
        assert seqs(events) == [2]

    anyio.run(main, backend="trio", backend_options={"clock": MockClock(autojump_threshold=0)})


async def test_a_feed_rides_out_a_store_that_is_out_of_reach():
    store = Tapped()
    async with StateBus(store) as bus, StateBus(store.inner) as other:
        async with bus.session("s").follow(after=0) as feed:
            for method in ("read", "heads", "listen"):
                store.fail(method, StoreUnavailableError("away"), times=2)
            await fill(other.session("s"), 3)
            assert seqs(await take(feed, 3)) == [1, 2, 3]
        assert bus.stats().followed_sessions == 0


async def test_leaving_the_block_ends_a_wait_in_another_task():
    async def wait():
        ended.append(await anext(feed, "ended"))

    ended = []
    async with StateBus() as bus, anyio.create_task_group() as tasks:
        async with bus.session("s").follow(after=0) as feed:
            tasks.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
        assert await eventually(lambda: ended) == ["ended"]


async def test_a_feed_is_entered_first_and_once():
    async with StateBus() as bus:
        feed = bus.session("s").follow()
        with pytest.raises(MisuseError, match="async with"):
            await anext(feed)
        async with feed:
            pass
        with pytest.raises(MisuseError, match="once"):
            await feed.__aenter__()
        with pytest.raises(InvalidValueError, match="after"):
            bus.session("s").follow(after=1.5)


@pytest.mark.embedded
async def test_watch_gives_the_value_now_and_then_each_change(session, elsewhere):
    await session.set_variable("k", 1)
    async with session.watch(lambda state: state.variables.get("k")) as values:
        await session.add_message(Message.user("unrelated"))
        await session.set_variable("k", 1)
        await elsewhere.set_variable("k", True)
        await session.set_variable("k", [2])
        await session.reset()
        assert list(map(repr, await take(values, 4))) == ["1", "True", "[2]", "None"]
        await session.delete()
        with pytest.raises(SessionDeleted), anyio.fail_after(DEADLINE):
            await anext(values)
