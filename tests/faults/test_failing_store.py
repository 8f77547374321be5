"""A store that fails at each step."""

import itertools

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import CommitUnknownError, StoreError, StoreUnavailableError
from tests.engine.support import (
    DEADLINE,
    Tapped,
    eventually,
    fill,
    folded,
    increment,
    reopened,
    seqs,
    take,
    together,
)
from tests.loop.support import asked, check_window, done, statuses

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("error", [StoreError("disk full"), OSError("disk full")], ids=repr)
@pytest.mark.embedded
async def test_a_failed_commit_reaches_every_writer_in_it_and_changes_nothing(target, error):
    store, heard = Tapped(target), []
    async with StateBus(store) as bus:
        sessions = [bus.session(name) for name in "abc"]
        await together(*[(session.update, increment) for session in sessions])
        bus.subscribe(heard.append)
        pending = store.fail("append", error, times=3)
        for outcome in await together(*[(session.update, increment) for session in sessions]):
            assert type(outcome) is StoreError
            assert "disk full" in str(outcome)
        pending.clear()
        assert heard == []
        assert [await session.update(increment) for session in sessions] == [2, 2, 2]


@pytest.mark.parametrize("stored", [False, True], ids=["before the commit", "after it"])
async def test_a_commit_whose_answer_was_lost_is_stored_and_published_once(target, stored):
    store, heard = Tapped(target), []
    async with StateBus(store) as bus:
        bus.subscribe(heard.append)
        for expected in (1, 2):
            pending = store.fail("append", CommitUnknownError("cut"), after=stored, times=2)
            assert (await bus.session("s").update(increment), pending) == (expected, [])
        assert seqs(await bus.session("s").history()) == seqs(heard) == [1, 2]


async def test_a_lost_answer_is_no_conflict_although_another_bus_wrote_since(target):
    async def overtake(name):
        if name == "append":
            store.after = []
            await other.session("s").update(increment)
            raise CommitUnknownError("cut")

    store = Tapped(target)
    async with StateBus(store) as bus, StateBus(Tapped(target)) as other:
        store.after = [overtake]
        assert await bus.session("s").update(increment) == 1
        assert await bus.session("s").update(increment) == 3


@pytest.mark.parametrize("stored", [False, True], ids=["absent", "whole"])
@pytest.mark.embedded
async def test_after_an_unknown_commit_memory_and_feeds_agree_with_the_store(target, stored):
    async def go_away(name):
        if name == "append" and not pending:
            raise StoreError("gone")

    store = Tapped(target)
    async with StateBus(store) as bus, bus.session("s").follow(after=0) as feed:
        session = bus.session("s")
        await session.update(increment)
        store.before.append(go_away)
        pending = store.fail("append", CommitUnknownError("cut"), after=stored)
        with pytest.raises(CommitUnknownError):
            await fill(session, 2)
        store.before = []
        last = await session.update(increment)
        assert last == (4 if stored else 2)
        assert await take(feed, last) == await session.history()


FAULTS = [
    ("append", "before", StoreError),
    ("append", "before", StoreUnavailableError),
    ("append", "after", CommitUnknownError),
    ("read", "before", StoreError),
    ("read", "before", StoreUnavailableError),
    ("lease", "before", StoreError),
    ("lease", "after", CommitUnknownError),
    ("release", "before", StoreUnavailableError),
]


async def whole_turn(session, progress):
    async def tool():
        progress.append("ran")
        return "found"

    async with session.turn() as turn:
        await turn.add_message(Message.user("Hello"))
        progress.append("asked")
        async with turn.reply() as reply:
            await reply.text("Looking")
            await reply.tool_call("search")
        progress.append("replied")
        await turn.run_tool(reply.tool_calls[0], tool)
        progress.append("answered")


@pytest.mark.embedded
@pytest.mark.parametrize(("method", "when", "kind"), FAULTS)
async def test_a_turn_survives_a_failure_of_each_call_to_the_store(target, method, when, kind):
    async def fail_one(name):
        if name == method and next(countdown) == 0:
            failed.append(name)
            raise kind("injected")

    store, heard, failed = Tapped(target), [], []
    async with StateBus(store, lease=0.06) as bus:
        bus.subscribe(heard.append)
        for point in itertools.count():
            session, progress, countdown = bus.session(str(point)), [], itertools.count(point, -1)
            heard.clear()
            setattr(store, when, [fail_one])
            (outcome,) = await together((whole_turn, session, progress))
            setattr(store, when, [])
            assert outcome is None or isinstance(outcome, kind), (point, outcome)
            with anyio.fail_after(DEADLINE):
                async with session.turn():
                    pass
            state = await session.snapshot()
            assert heard == await session.history()
            assert (state, state.draft) == (folded(session.id, heard), None)
            assert len(state.messages) >= len({*progress} - {"ran"})
            assert progress.count("ran") <= 1
            assert "answered" not in progress or statuses(state) == {"search": "success"}
            check_window(state)
            if len(failed) <= point or point == 10:  # A slow turn renews its lease more often.
                break
    assert len(failed) >= (7 if method == "append" else 1)


@pytest.mark.embedded
async def test_a_failed_flush_reaches_the_reply_and_loses_no_text(target):
    store = Tapped(target)
    async with StateBus(store, flush_interval=0.001) as bus, bus.session("s").turn() as turn:
        with pytest.raises(StoreError, match="hiccup"):
            async with turn.reply() as reply:
                await reply.text("one ")
                pending = store.fail("append", StoreError("hiccup"))
                await reply.text("two ")
                await eventually(lambda: not pending)
                await reply.usage({"input_tokens": 1})
    (message,) = (await reopened(target)).messages
    assert (message.text, message.interrupted) == ("one two ", True)


@pytest.mark.embedded
async def test_a_result_that_could_not_be_stored_at_first_is_not_called_interrupted(target):
    async def tool():
        store.fail("append", StoreUnavailableError("hiccup"), times=2)
        return await done()

    store = Tapped(target)
    async with StateBus(store) as bus, bus.session("s").turn() as turn:
        await turn.run_tool(*await asked(turn, "pay"), tool)
    assert statuses(await reopened(target)) == {"pay": "success"}


async def test_a_turn_still_hears_a_cancel_after_a_read_has_failed():
    store = Tapped()
    async with StateBus(store) as bus, StateBus(Tapped(store.inner)) as other:
        with anyio.fail_after(DEADLINE):
            async with bus.session("s").turn() as turn:
                await anyio.wait_all_tasks_blocked()
                pending = store.fail("read", StoreError("hiccup"), times=2)
                await other.session("s").update(increment)
                await eventually(lambda: not pending)
                await other.session("s").cancel()
                await anyio.sleep_forever()
    assert turn.cancelled


async def test_a_checkpoint_that_cannot_be_written_costs_no_write():
    store = Tapped()
    pending = store.fail("write_checkpoint", StoreError("disk full"))
    async with StateBus(store) as bus:
        await fill(bus.session("s"), 1200)
        await eventually(lambda: not pending)
        assert await bus.session("s").update(increment) == 1201


async def test_a_delete_that_fails_keeps_the_session_and_its_lock_free():
    store = Tapped()
    async with StateBus(store) as bus:
        await bus.session("s").update(increment)
        store.fail("delete", StoreError("refused"))
        with pytest.raises(StoreError, match="refused"):
            await bus.session("s").delete()
        assert await bus.session("s").update(increment) == 2
