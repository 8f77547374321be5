"""A store that is away for longer than a write waits."""

import time

import anyio
import pytest

from statebus import StateBus
from statebus.errors import CommitUnknownError, StoreError, StoreUnavailableError
from tests.engine.support import DEADLINE, Tapped, eventually, increment, reopened, together
from tests.loop.support import asked, endings, statuses

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


class Away(Tapped):
    """While ``error`` is set, every call but closing raises it."""

    error = None

    def __init__(self, target=None):
        super().__init__(target)
        self.before.append(self._fail)

    async def _fail(self, name):
        if self.error is not None and name != "close":
            raise self.error


async def has_ended(session):
    return (await session.snapshot()).turn_id is None


async def test_every_write_waits_five_seconds_and_the_waits_do_not_add_up():
    async def timed(fn, *args):
        with pytest.raises(StoreUnavailableError):
            await fn(*args)
        return time.monotonic() - start

    async def enter(block):
        async with block:
            pass

    store = Away()
    async with StateBus(store) as bus:
        await bus.session("warm").update(increment)
        store.error, start = StoreUnavailableError("away"), time.monotonic()
        waits = await together(
            *[(timed, bus.session(id).update, increment) for id in ["warm", "cold"] * 6],
            (timed, enter, bus.session("transaction").transaction()),
            (timed, enter, bus.session("turn").turn()),
            (timed, bus.session("delete").delete),
        )
        assert all(5 <= wait < 15 for wait in waits), waits  # Six in a row would take thirty.
        store.error = None
        assert await bus.session("warm").update(increment) == 2


async def test_a_short_outage_fails_no_write_even_of_a_session_that_is_not_loaded(target):
    store = Tapped(target)
    async with StateBus(store) as bus:
        for method in ("read", "lease", "append", "delete"):
            store.fail(method, StoreUnavailableError("away"), times=3)
        assert await bus.session("s").update(increment) == 1
        async with bus.session("s").turn():
            pass
        assert await bus.session("s").delete()


async def test_readers_that_wait_to_open_a_session_share_its_failure():
    store = Tapped()
    async with StateBus(store) as bus:
        store.before.append(lambda name: anyio.sleep(0.01))
        store.fail("read", StoreUnavailableError("silent"))
        outcomes = await together(*[(bus.session("s").snapshot,)] * 5)
        assert {type(outcome) for outcome in outcomes} == {StoreUnavailableError}
        assert (store.calls["read"], (await bus.session("s").snapshot()).seq) == (1, 0)


async def test_a_finished_tools_result_and_the_turns_end_are_stored_afterwards(target):
    async def pay():
        store.error = StoreError("the disk is full")
        return "receipt 42"

    store = Away(target)
    async with StateBus(store) as bus:
        session = bus.session("s")
        with pytest.raises(StoreError, match="keeps trying"):
            async with session.turn() as turn:
                await turn.run_tool(*await asked(turn, "pay"), pay)
        store.error = None
        with anyio.fail_after(DEADLINE):
            async with session.turn("wait"):
                pass
        state = await session.snapshot()
        assert (statuses(state), state.messages[-1].tool_results[0].content) == (
            {"pay": "success"},
            "receipt 42",
        )
        assert await endings(session) == ["error", "completed"]


async def test_a_result_whose_answer_was_lost_is_stored_once(target):
    async def lose_answers(name):
        if name == "append":
            store.after.clear()
            store.fail("append", StoreError("gone"))
            raise CommitUnknownError("cut")

    async def pay():
        store.after.append(lose_answers)
        return "receipt 42"

    store = Tapped(target)
    async with StateBus(store) as bus, bus.session("s").turn() as turn:
        assert (await turn.run_tool(*await asked(turn, "pay"), pay)).content == "receipt 42"
        await turn.set_variable("on", True)
        types = [event.type for event in await turn.session.history()]
        assert types[-4:] == ["tool_started", "message_added", "tool_executed", "variable_changed"]


class Fussy(Away):
    async def append(self, appends):
        if any(len(record) > 10_000 for append in appends for record in append.records):
            raise self.error or StoreError("the item is too large")
        return await super().append(appends)


@pytest.mark.parametrize("outage", [False, True])
async def test_a_result_that_the_store_will_never_take_does_not_wedge_the_session(
    target, outage, caplog
):
    async def dump():
        store.error = StoreError("the disk is full") if outage else None
        return "x" * 20_000

    store = Fussy(target)
    async with StateBus(store) as bus:
        with pytest.raises(StoreError):
            async with bus.session("s").turn() as turn:
                await turn.run_tool(*await asked(turn, "dump"), dump)
        store.error = None
        with anyio.fail_after(DEADLINE):
            async with bus.session("s").turn() as turn:
                assert statuses(await turn.snapshot()) == {"dump": "interrupted"}
        assert await endings(bus.session("s")) == ["error", "completed"]
    assert ("gives up" in caplog.text) == outage
    caplog.clear()


async def test_a_turn_that_starts_as_its_session_expires_is_not_lost(target):
    store = Tapped(target)
    async with StateBus(store, ttl=0.02) as bus:
        await bus.session("s").update(increment)
        await anyio.sleep(0.02)
        gate = store.hold("expire", after=True)
        await gate.reached.wait()
        async with bus.session("s").turn() as turn:
            gate.open()
            await anyio.sleep(0.05)
            await turn.set_variable("alive", True)


async def test_a_reply_that_ends_in_an_outage_is_kept_whole(target):
    store = Away(target)
    async with StateBus(store, flush_interval=60) as bus:
        with pytest.raises(StoreError):
            async with bus.session("s").turn() as turn, turn.reply() as reply:
                await reply.text("Seen, ")
                await reply.text("and not yet seen")
                reply.stop_reason, store.error = "stop", StoreError("the disk is full")
        store.error = None
        await eventually(lambda: has_ended(bus.session("s")))
    (message,) = (await reopened(target)).messages
    assert (message.text, message.stop_reason) == ("Seen, and not yet seen", "stop")
    assert not message.interrupted


@pytest.mark.parametrize("way", ["refuses", "hangs"])
async def test_expiry_spares_live_turns_whose_leases_ran_out_in_an_outage(target, way):
    async def outage(name):
        if planned and name == "release":  # It begins between two rounds of expiry.
            away.append(planned.pop())
        while away and name != "close":
            if way == "refuses":
                raise StoreUnavailableError("away")
            await anyio.sleep(0.005)
        if name == "lease":
            await anyio.sleep(0.1)  # Expiry wins the race back to the store.

    store, planned, away = Tapped(target), [], []
    store.before.append(outage)
    async with StateBus(store, lease=1.5, ttl=0.05) as bus:
        async with bus.session("s").turn() as turn:
            planned.append(True)
            await eventually(lambda: away)
            await anyio.sleep(1.7)
            away.clear()
            await anyio.sleep(0.3)
            await turn.set_variable("alive", True)

        async def is_gone():
            return await bus.session("s").info() is None

        await eventually(is_gone)
