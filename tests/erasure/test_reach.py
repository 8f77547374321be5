"""How an erasure reaches forks, children, feeds and subscribers."""

from datetime import UTC, datetime

import anyio
import pytest

from statebus import Message, Snapshot, StateBus, current_tool
from statebus.events import ContentErased, Event, MessageAdded
from statebus.stores import MemoryStore
from tests.engine.support import Gate, collector, reached, take
from tests.erasure.support import check_clean, dump, leaks, shown, tell
from tests.loop.support import asked

pytestmark = pytest.mark.anyio


async def test_forks_at_any_depth_lose_it_but_no_parent_or_namesake_does(bus, session):
    await session.add_message(Message.user("hi"))
    early = await session.fork("early")
    await early.add_message(Message.user("its own", id="m"))
    await tell(session)
    middle = await session.fork("middle")
    deep = await middle.fork("deep", seq=2)
    await (await session.fork("sibling")).erase("m")
    assert leaks(await dump(session)) and leaks(await dump(middle))
    await middle.delete()
    await session.erase("m")
    await check_clean(deep)
    assert (await early.snapshot()).messages[-1].text == "its own"


async def test_the_forks_that_release_1_made_are_found_too(bus):
    async with StateBus() as source:
        await tell(source.session("s"))
        log = await source.session("s").history()
    for id, parent in (("s", None), ("fork", "s"), ("deep", "fork")):
        await bus.session(id).restore(event.replace(log_id=f"old{id}") for event in log)
        await bus.session(id).set_metadata(forked_from=parent and {"session_id": parent, "seq": 1})
    await bus.session("fork").delete()
    await bus.session("s").erase("m")
    await check_clean(bus.session("deep"))


@pytest.mark.embedded
async def test_the_forks_of_a_deleted_session_are_still_reached(session):
    await tell(session)
    fork = await session.fork("fork")
    await fork.add_message(Message.user("its own", id="own"))
    await session.delete()
    assert await session.erase("m") == await session.erase(before=datetime.now(UTC)) == 0
    assert (await check_clean(fork)).messages[-1].text == "its own"


@pytest.mark.embedded
async def test_a_fork_of_a_fork_that_is_being_waited_for_is_reached(bus, session):
    await tell(session)
    busy = await session.fork("busy")
    async with anyio.create_task_group() as tasks, busy.turn():
        tasks.start_soon(session.erase, "m")
        await reached(session, lambda state: state.messages[0].erased)
        await anyio.sleep(0.1)
        late = await busy.fork("late")
    await check_clean(late)


async def test_a_fork_that_is_being_made_does_not_escape(loop_name):
    class Slow(MemoryStore):
        async def append(self, appends):
            if appends[0].session_id == "fork":
                await gate()
            return await super().append(appends)

    gate, store = Gate(), Slow()
    async with StateBus(store) as bus, StateBus(store) as other:
        await tell(bus.session("s"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(bus.session("s").fork, "fork")
            await gate.reached.wait()
            await other.session("s").erase("m")
            gate.open()
        await check_clean(bus.session("fork"))


@pytest.mark.embedded
@pytest.mark.parametrize("what", ["call", "result", "time"])
async def test_a_child_goes_with_its_call_or_its_result(bus, session, what):
    async def delegate():
        await tell(await current_tool().child_session())

    async with session.turn() as turn:
        await turn.run_tool(*await asked(turn, "ask"), delegate)
    state = await session.snapshot()
    child = bus.session(*state.children.values())
    fork = await session.fork("fork")
    await fork.erase(state.messages[1].id)
    await session.erase(state.messages[0].id)
    assert leaks(await dump(child))
    if what == "time":
        await session.erase(before=datetime.now(UTC))
    else:
        await session.erase(state.messages[1 + (what == "result")].id)
    await check_clean(child)


async def test_a_feed_gives_a_fresh_snapshot_and_replays_nothing_old(session, elsewhere):
    await session.set_variable("k", 1)
    async with elsewhere.follow() as feed, elsewhere.watch(lambda s: s.messages[:1]) as first:
        assert await take(first, 1) == [[]]
        await tell(session)
        assert leaks(await take(feed, 2)) and leaks(await take(first, 1))
        await session.erase("m")
        for after in (0, 1):
            async with elsewhere.follow(after) as late:
                assert not leaks([event.to_dict() for event in await take(late, 3 - after)])
        await session.set_variable("k", 2)
        notice, snapshot, later = await take(feed, 3)
        assert (notice.message_ids, type(snapshot), later.seq) == (("m",), Snapshot, 4)
        assert snapshot.seq == snapshot.state.seq == 3 and not leaks(shown(snapshot.state))
        assert (await take(first, 1))[0][0].erased


async def test_a_feed_that_is_behind_drops_what_it_had_read_ahead(session, elsewhere):
    await session.set_variable("k", 1)
    await tell(session)
    async with (
        session.follow(0) as events,
        session.follow() as unread,
        elsewhere.follow(0) as distant,
        elsewhere.follow() as current,
    ):
        await take(current, 1)
        assert [(await anext(feed)).seq for feed in (events, distant)] == [1, 1]
        await session.erase("m")
        await session.set_variable("k", 2)
        await take(current, 1)  # The other bus has heard of it.
        for feed in (events, distant, unread):
            items = await take(feed, 4)
            assert [(item.seq, item.type) for item in items] == [
                (2, "snapshot" if feed is unread else "message_added"),
                (3, "content_erased"),
                (3, "snapshot"),
                (4, "variable_changed"),
            ]
            assert not leaks(
                [shown(i.state) if type(i) is Snapshot else i.to_dict() for i in items]
            )


async def test_a_new_feed_is_clean_before_its_process_has_heard_of_the_erasure(loop_name):
    class Silent(MemoryStore):
        async def listen(self, moved):
            await anyio.sleep_forever()

    store = Silent()
    async with StateBus(store) as bus, StateBus(store) as other, other.session("s").follow(0):
        await other.session("s").set_variable("k", 1)
        await tell(other.session("s"))
        await anyio.wait_all_tasks_blocked()
        await bus.session("s").erase("m")
        for after in (1, 2):
            async with other.session("s").follow(after) as late:
                events = await take(late, 3 - after)
            assert not leaks([event.to_dict() for event in events]) and events[-1].seq == 3


@pytest.mark.embedded
async def test_a_slow_subscriber_hears_the_erased_form_and_only_named_notices(bus, session):
    async def slow(event):
        await gate()
        heard.append(event)

    gate, heard, plain, named = Gate(), [], [], []
    bus.subscribe(slow)
    bus.subscribe(plain.append)
    bus.subscribe(collector(named), ContentErased)
    await session.set_variable("k", 1)
    await gate.reached.wait()
    await tell(session)
    await session.erase("m")
    await session.set_variable("k", 2)
    gate.open()
    await bus.drain()
    assert [[event.seq for event in each] for each in (heard, plain, named)] == [[1, 2, 4]] * 2 + [
        [3]
    ]
    assert heard[1].message.erased and bus.stats().subscribers[0][1:3] == (0, 0)


async def test_a_durable_subscriber_keeps_its_place(target, session):
    async def listen():
        async with StateBus(target) as bus:
            bus.subscribe(collector(named), MessageAdded, ContentErased, durable="named")
            bus.subscribe(collector(others), Event, durable="others")
            await bus.drain()

    named, others = [], []
    await tell(session)
    await listen()
    await tell(session, "unheard")
    await session.erase(before=datetime.now(UTC))
    await listen()
    assert [event.seq for event in named] == [1, 2, 3] and named[1].message.erased
    assert (named[2].message_ids, others) == (("m", "unheard"), named[:2])


@pytest.mark.embedded
async def test_a_durable_subscriber_that_has_read_ahead_reads_again(bus, session):
    async def slow(event):
        await gate()
        heard.append(event.to_dict())

    gate, heard = Gate(), []
    await session.set_variable("k", 1)
    await tell(session)
    await session.set_variable("k", 2)
    bus.subscribe(slow, durable="slow")
    await gate.reached.wait()
    await session.erase("m")
    gate.open()
    await bus.drain()
    assert [event["seq"] for event in heard] == [1, 2, 3] and not leaks(heard)
