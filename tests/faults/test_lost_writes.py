"""A store that loses its last writes, as in a failover, under workers that knew them."""

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import CorruptLogError, TurnLostError
from statebus.stores import Append
from tests.engine.support import DEADLINE, Tapped, eventually, reopened, take
from tests.loop.support import endings
from tests.servers import Redis

pytestmark = pytest.mark.anyio


def texts(state):
    return [message.text for message in state.messages]


class Forgetful(Tapped):
    """A store that can go back to a shorter log, with each record's own commit id."""

    quiet = False

    async def go_back_to(self, seq):
        pages = [await self.inner.read("s", n, 1) for n in range(seq)]
        self.quiet = True
        await self.inner.delete("s")
        for n, page in enumerate(pages):
            append = Append("s", page.log_id, n, [page.records[0][1]], 1, page.commit_last, 0.0)
            assert await self.inner.append([append]) == [True]

    async def read(self, *args):
        await eventually(lambda: not self.quiet)
        return await self.inner.read(*args)

    async def heads(self, *args):
        await eventually(lambda: not self.quiet)
        return await self.inner.heads(*args)


async def fail_over(store, target, seq, *new):
    """Cut the log at ``seq``, and let another worker write on before ``store`` reads again."""
    await store.go_back_to(seq)
    async with StateBus(Tapped(target)) as other:
        for text in new:
            await other.session("s").add_message(Message.user(text))
    store.quiet = False


async def in_transaction(session):
    async with session.transaction() as state:
        state.pin_message("lost")


CALLS = {
    "write": lambda session: session.pin_message("lost"),
    "read": lambda session: session.snapshot(),
    "transaction": in_transaction,
}


@pytest.mark.parametrize("new", [(), ("new",), ("new", "newer")], ids=["shorter", "same", "longer"])
async def test_a_worker_is_told_once_and_goes_on_from_what_is_left(target, new):
    store = Forgetful(target)
    async with StateBus(store) as bus:
        session = bus.session("s")
        for call in CALLS.values():
            await session.add_message(Message.user("kept"))
            await session.add_message(Message.user("lost", id="lost"))
            await fail_over(store, target, 1, *new)
            with pytest.raises(CorruptLogError, match="lost writes"):
                await call(session)
            await session.add_message(Message.user("next"))
            assert texts(await session.snapshot()) == ["kept", *new, "next"]
            assert await reopened(Tapped(target)) == await session.snapshot()
            await session.delete()


async def test_a_worker_that_opened_the_session_by_its_checkpoint_is_told_too(target):
    store = Forgetful(target)
    async with StateBus(Tapped(target)) as first:
        await first.session("s").update(lambda s: [s.set_variable("n", n) for n in range(1100)])
        await eventually(lambda: first._core.store.read_checkpoint("s"))
    async with StateBus(store) as bus:
        await bus.session("s").snapshot()
        page = await store.read("s", 0, 1099)
        await store.delete("s")
        kept = [record for _, record in page.records]
        assert await store.append([Append("s", page.log_id, 0, kept, 1, 1, 0.0)]) == [True]
        async with StateBus(Tapped(target)) as other:
            await other.session("s").set_variable("n", "another")
        with pytest.raises(CorruptLogError, match="lost writes"):
            await bus.session("s").set_variable("n", 0)


async def test_a_log_that_was_deleted_and_restored_whole_has_lost_nothing(session, elsewhere):
    await session.add_message(Message.user("kept"))
    events = await elsewhere.history()
    await elsewhere.delete()
    await elsewhere.restore(events)
    await session.add_message(Message.user("next"))
    assert texts(await elsewhere.snapshot()) == ["kept", "next"]


@pytest.mark.parametrize("new", [("new",), ("new", "newer")], ids=["same", "longer"])
async def test_a_feed_raises_rather_than_join_two_histories(target, new):
    store = Forgetful(target)
    async with StateBus(store) as bus:
        session = bus.session("s")
        await session.add_message(Message.user("kept"))
        async with session.follow(after=1) as feed:
            await session.add_message(Message.user("lost"))
            await take(feed, 1)
            await fail_over(store, target, 1, *new)
            with pytest.raises(CorruptLogError, match="lost writes"):
                await take(feed, 1)
        async with session.follow(after=1) as feed:
            assert [event.message.text for event in await take(feed, len(new))] == list(new)


@pytest.mark.parametrize("after", [1, None], ids=["resumed", "new"])
async def test_a_feed_that_saw_a_lost_write_before_its_bus_did_raises_too(target, after):
    class Late(Forgetful):
        reads_only_for = None

        async def read(self, *args):
            await eventually(lambda: self.reads_only_for in (None, anyio.get_current_task().id))
            return await super().read(*args)

    store = Late(target)
    async with StateBus(store) as bus, StateBus(Tapped(target)) as other:
        session = bus.session("s")
        await session.add_message(Message.user("kept"))
        store.reads_only_for = anyio.get_current_task().id
        async with session.follow() as behind:
            await other.session("s").add_message(Message.user("lost"))
            async with session.follow(after) as ahead:
                assert (await take(ahead, 1))[0].seq == 2
                await fail_over(store, target, 1, "new", "newer")
                store.reads_only_for = None
                _, *events = await take(behind, 3)
                assert [event.message.text for event in events] == ["new", "newer"]
                with pytest.raises(CorruptLogError, match="lost writes"):
                    await take(ahead, 1)


async def test_a_turn_whose_writes_were_lost_may_not_go_on_but_ends(target):
    store = Forgetful(target)
    async with StateBus(store) as bus:
        session = bus.session("s")
        with pytest.raises(TurnLostError, match="lost writes"):
            async with session.turn() as turn:
                await turn.add_message(Message.user("lost"))
                await fail_over(store, target, 1, "new")
                with pytest.raises((CorruptLogError, TurnLostError)):
                    await turn.add_message(Message.assistant("An answer to what is lost"))
                await turn.add_message(Message.assistant("An answer to what is lost"))
        assert (texts(await session.snapshot()), await endings(session)) == (["new"], ["error"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_redis_that_restarts_from_a_snapshot_cannot_be_corrupted(anyio_backend):
    import redis

    with Redis("--appendonly", "no") as server, anyio.fail_after(DEADLINE):
        url = server.url()
        async with StateBus(url) as one, StateBus(url) as two:
            await one.session("s").add_message(Message.user("kept"))
            with redis.Redis.from_url(server.address()) as client:
                client.save()
            await one.session("s").add_message(Message.user("lost", id="lost"))
            server.restart(crash=True)
            await two.session("s").add_message(Message.user("new"))
            with pytest.raises(CorruptLogError, match="lost writes"):
                await one.session("s").pin_message("lost")
        assert texts(await reopened(url)) == ["kept", "new"]
