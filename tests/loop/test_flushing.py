"""All the replies of a bus store their pieces on one clock."""

import time

import anyio
import pytest

from statebus import StateBus, Usage
from statebus._engine.delivery.feeds import Follower
from statebus._engine.turn import buffer
from statebus._engine.write import flusher
from statebus.errors import InvalidValueError, SessionDeleted
from statebus.events import ReplyDelta
from statebus.formats import openai_chat
from tests.engine.support import eventually, reopened

pytestmark = pytest.mark.anyio


async def streaming(bus, count, write):
    """Open that many replies, each past its first piece, and call ``write`` with them."""
    replies, done = [], anyio.Event()

    async def hold(name):
        async with bus.session(name).turn() as turn, turn.reply() as reply:
            await reply.text("0")
            replies.append(reply)
            await done.wait()

    async with anyio.create_task_group() as tasks:
        for n in range(count):
            tasks.start_soon(hold, f"s{n}")
        await eventually(lambda: len(replies) == count)
        await write(replies)
        done.set()


async def test_the_pieces_of_many_replies_share_commits(durable):
    async def write(replies):
        before = bus.stats()
        for reply in replies:
            await reply.text("1")
            await reply.text("2")
        await eventually(lambda: bus.stats().appends >= before.appends + 40)
        assert bus.stats().commits - before.commits < 20
        assert (await reopened(durable, "s7")).draft.text == "012"

    async with StateBus(durable, flush_interval=1) as bus:
        await streaming(bus, 40, write)


@pytest.mark.embedded
async def test_a_long_round_lets_other_tasks_run_and_loses_nothing(target):
    heard, counts = [], set()

    def slowly(event):
        time.sleep(0.002)
        heard.append(event.text)

    async def write(replies):
        bus.subscribe(slowly, ReplyDelta)
        for reply in replies:
            await reply.text("1")
        await eventually(lambda: counts.add(len(heard)) or len(heard) == 40)

    async with StateBus(target) as bus:
        await streaming(bus, 40, write)
    assert heard == ["1"] * 40
    assert isinstance(target, str) or len(counts) > 5  # Memory publishes within the round.


async def test_pieces_are_stored_once_while_others_write_to_the_session(durable):
    async with StateBus(durable, flush_interval=0.001) as bus, StateBus(durable) as other:
        session = bus.session("s")
        async with session.turn() as turn, turn.reply() as reply:
            for n in range(30):
                await reply.text(f"{n} ")
                await (other if n % 2 else bus).session("s").set_variable("n", n)
        pieces = [event.text for event in await session.history() if type(event) is ReplyDelta]
    assert "".join(pieces) == reply.message.text == "".join(f"{n} " for n in range(30))


async def test_the_piece_that_would_pass_a_limit_is_the_one_that_is_refused(monkeypatch):
    monkeypatch.setattr(buffer, "MAX_REPLY", 100)
    async with StateBus(flush_interval=3600) as bus, bus.session("s").turn() as turn:
        async with turn.reply() as reply:
            for _ in range(16):
                await reply.text("\0")  # Six bytes in a record.
            with pytest.raises(InvalidValueError, match="would pass the limit"):
                await reply.text("\0")
        assert reply.message.text == "\0" * 16


@pytest.mark.embedded
async def test_a_model_that_never_pauses_can_be_followed_and_stopped(target):
    async def stop_after_some_pieces():
        async with session.watch(lambda state: state.draft and state.draft.text) as texts:
            while len(await anext(texts) or "") < 5:
                pass
        await session.cancel()

    async with StateBus(target, flush_interval=0.001) as bus, anyio.create_task_group() as tasks:
        session = bus.session("s")
        tasks.start_soon(stop_after_some_pieces)
        async with session.turn() as turn, turn.reply() as reply:
            for _ in range(300):
                time.sleep(0.01)
                await reply.text("x")
        tasks.cancel_scope.cancel()
    assert reply.message.interrupted


@pytest.mark.embedded
async def test_a_follower_hears_of_a_deletion_that_comes_during_its_read(target, monkeypatch):
    read = Follower._read

    async def read_and_delete(follower):
        found = await read(follower)
        await session.delete()
        return found

    async with StateBus(target) as bus:
        session = bus.session("s")
        await session.set_variable("n", 1)
        [event] = await session.history()
        monkeypatch.setattr(Follower, "_read", read_and_delete)
        with anyio.fail_after(10), pytest.raises(SessionDeleted):
            async with session.follow(after=event.cursor) as events:
                await anext(events)


async def test_a_stream_that_blocks_and_says_nothing_can_be_cancelled():
    sent = []

    async def stream():
        for n in range(60):
            time.sleep(0.05)
            scope.cancel()
            sent.append(n)
            yield {"choices": [{"delta": {}}]}

    async with StateBus() as bus, bus.session("s").turn() as turn:
        with anyio.CancelScope() as scope:
            await openai_chat.record(turn, stream())
    assert scope.cancelled_caught and len(sent) < 20


async def test_a_crowd_that_fills_the_loop_pauses_and_each_reply_gets_its_turn(tmp_path):
    sent, last_turn = dict.fromkeys(range(100), 0), 0

    async def flood(n):
        async with bus.session(f"s{n}").turn() as turn, turn.reply() as reply:
            await reply.text("x")
            sent[n] += 1
            await eventually(lambda: all(sent.values()))
            for _ in range(40):
                time.sleep(0.0002)
                sent[n] += 1
                await reply.text("x")
        assert reply.message.text == "x" * sent[n]

    async def count_turns():
        nonlocal last_turn
        while True:
            await anyio.lowlevel.checkpoint()
            between_turns.append(sum(sent.values()) - last_turn)
            last_turn += between_turns[-1]

    between_turns = []
    async with StateBus(tmp_path / "s.db") as bus, anyio.create_task_group() as watching:
        watching.start_soon(count_turns)
        async with anyio.create_task_group() as tasks:
            for n in sent:
                tasks.start_soon(flood, n)
        watching.cancel_scope.cancel()
        assert (await reopened(tmp_path / "s.db", "s99")).messages[0].text == "x" * 41
    assert max(between_turns) < 2000  # Of 4,000.


@pytest.mark.embedded
async def test_a_paused_reply_can_be_stopped_and_two_tasks_can_pause_in_one(target):
    async def flood(reply, part):
        while True:
            time.sleep(0.0005)
            await reply.text("x", part)

    async def stream(name):
        async with (
            bus.session(name).turn() as turn,
            turn.reply() as reply,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(flood, reply, 0)
            tasks.start_soon(flood, reply, 1)
        ended.append(reply.message)

    ended, names = [], [f"s{n}" for n in range(70)]
    async with StateBus(target) as bus, anyio.create_task_group() as streams:
        for name in names:
            streams.start_soon(stream, name)
        await eventually(lambda: bus.stats().appends > 6 * len(names))
        async with anyio.create_task_group() as stops:
            for name in names:
                stops.start_soon(bus.session(name).cancel)
    assert [message.interrupted for message in ended] == [True] * len(names)


@pytest.mark.parametrize(("buffered", "appends"), [(False, 6), (True, 3)])
async def test_a_buffered_reply_stores_calls_and_usage_with_its_pieces(target, buffered, appends):
    async with StateBus(target, flush_interval=3600) as bus, bus.session("s").turn() as turn:
        before = bus.stats().appends
        async with turn.reply(buffered=buffered) as reply:
            await reply.text("Looking")
            await reply.start_call("search", "c1")
            await reply.arguments('{"q": 1}')
            await reply.end_call()
            await reply.usage(Usage(5, 7))
        assert bus.stats().appends - before == appends
        state = await turn.snapshot()
    assert (state.pending_calls[0].input, state.usage) == ({"q": 1}, Usage(5, 7))


async def test_what_a_buffered_reply_adds_is_stored_though_no_piece_follows(target):
    async with StateBus(target) as bus, bus.session("s").turn() as turn:
        async with turn.reply(buffered=True) as reply, bus.session("s").follow() as feed:
            await anext(feed)
            await reply.tool_call("search", {"q": 1})
            with anyio.fail_after(30):
                assert (await anext(feed)).block.name == "search"
        with pytest.raises(InvalidValueError, match="buffered"):
            turn.reply(buffered="yes")


async def test_usage_with_every_chunk_does_not_multiply_the_records():
    def chunk(n):
        usage = {"prompt_tokens": 9, "completion_tokens": n}
        return {"choices": [{"delta": {"content": "x"}, "finish_reason": "stop"}], "usage": usage}

    async with StateBus(flush_interval=3600) as bus:
        async with bus.session("s").turn() as turn:
            message = await openai_chat.record(turn, [chunk(n) for n in range(1, 101)])
        deltas = [e.kind for e in await bus.session("s").history() if type(e) is ReplyDelta]
    assert deltas == ["text", "usage", "text", "usage"]
    assert (message.text, message.usage) == ("x" * 100, Usage(9, 100))


async def test_in_a_crowd_a_model_that_blocks_between_pieces_is_still_shown():
    async def write(replies):
        for _ in range(100):
            time.sleep(0.03)
            await replies[0].text("x")
            if heard:
                break

    async with StateBus() as bus:
        heard = []
        bus.subscribe(lambda event: heard.append(1) if "x" in event.text else None, ReplyDelta)
        await streaming(bus, 70, write)
        texts = [(await bus.session(f"s{n}").snapshot()).messages[0].text for n in range(70)]
    assert 1 < max(map(len, texts)) < 50


async def test_a_pause_does_not_last_for_a_long_flush_interval(monkeypatch):
    monkeypatch.setattr(flusher, "_SLICE", 0.001)
    monkeypatch.setattr("statebus._engine.turn.reply._LONGEST_PAUSE", 3600)
    flushed = []

    def slowly(event):
        time.sleep(0.002)
        flushed.append(event.reply_id)

    async def write(replies):
        bus.subscribe(slowly, ReplyDelta)
        for reply in replies:
            await reply.text("1")
        bus._core.flusher.run_slice()  # The round begins, and its first reply is flushed.
        await replies[0].text("2")
        time.sleep(0.1)
        with anyio.fail_after(60):
            await replies[0].text("3")
        assert len(flushed) >= len(replies)

    async with StateBus(flush_interval=3600) as bus:
        await streaming(bus, 70, write)


async def test_a_stream_with_a_backlog_lets_other_tasks_run():
    read, seen = [], set()

    async def stream():
        for n in range(200):
            read.append(n)
            until = time.monotonic() + 0.0001
            while time.monotonic() < until:
                pass
            yield {"choices": [{"delta": {"content": "x"}, "finish_reason": "stop"}]}

    async def look():
        while True:
            seen.add(len(read))
            await anyio.lowlevel.checkpoint()

    async with StateBus(flush_interval=3600) as bus, anyio.create_task_group() as tasks:
        tasks.start_soon(look)
        async with bus.session("s").turn() as turn:
            await openai_chat.record(turn, stream())
        tasks.cancel_scope.cancel()
    assert len(seen) > 6
