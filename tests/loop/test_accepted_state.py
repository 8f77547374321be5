"""What a turn has accepted can always be stored, counted and used."""

import pytest

from statebus import Message, MessageWindow, StateBus, TextBlock, Usage
from statebus.errors import CompactionError, InvalidValueError
from statebus.events import ReplyDelta, ReplyStarted, TurnStarted
from tests.loop.support import asked, check_window, statuses

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]

SPECIAL = "<|endoftext|>"
LARGE = "x" * 31 * 2**20


def fussy(message):
    if SPECIAL in repr(message.to_dict()):
        raise ValueError("a special token")
    return 1


async def test_a_counter_that_raises_loses_no_reply_or_result(target, caplog):
    async with StateBus(target, count_tokens=fussy) as bus:
        session = bus.session("s")
        async with session.turn() as turn:
            with pytest.raises(ValueError, match="special"):
                await turn.add_message(Message.user(SPECIAL))
            run, outside, refused = await asked(turn, "run", "outside", "refused")
            await turn.run_tool(run, lambda: SPECIAL)
            await session.finish_tool(outside, SPECIAL)
            await session.deny(refused, SPECIAL)
            async with turn.reply() as reply:
                await reply.text(SPECIAL)
        assert await session.compact(lambda messages: SPECIAL, keep=1)
        state = await session.snapshot()
    assert statuses(state) == {"run": "success", "outside": "success", "refused": "denied"}
    assert (state.messages[-1].text, state.status) == (SPECIAL, "idle")
    assert check_window(state)
    assert "count_tokens failed" in caplog.text


async def test_a_reply_refuses_the_piece_that_would_make_it_too_large_to_store(tmp_path):
    async with StateBus(tmp_path / "large.db") as bus:
        async with bus.session("s").turn() as turn, turn.reply() as reply:
            for part in range(3):
                await reply.text(LARGE, part)
            for add in (
                reply.text(LARGE, 3),
                reply.block(TextBlock(LARGE)),
                reply.text("\0" * 5**10),
            ):
                with pytest.raises(InvalidValueError, match="120 MiB"):
                    await add
            await reply.block(TextBlock("Shorter"), 0)
            await reply.text(LARGE, 3)
        assert len(reply.message.content) == 4


async def test_a_draft_that_outgrew_a_record_in_release_1_can_be_ended(tmp_path):
    source = Message.assistant("").source
    events = [TurnStarted("t"), ReplyStarted("r", source, 1)]
    events += [ReplyDelta("r", index, "text", LARGE) for index in range(5)]
    async with StateBus(tmp_path / "large.db") as bus:
        session = bus.session("s")
        for seq, event in enumerate(events, 1):
            await session.restore([event.replace(session_id="s", seq=seq, log_id="log")])
        assert await session.recover()
        (message,) = (await session.snapshot()).messages
        assert (len(message.content), message.interrupted) == (3, True)


async def test_a_result_that_is_too_large_to_store_becomes_an_error(tmp_path):
    async with StateBus(tmp_path / "large.db") as bus, bus.session("s").turn() as turn:
        result = await turn.run_tool(*await asked(turn, "dump"), lambda: [TextBlock(LARGE)] * 5)
    assert result.is_error
    assert "128 MiB" in result.content


@pytest.mark.parametrize(
    "between",
    [
        lambda turn: turn.compact(lambda messages: "Unused", keep=50),
        lambda turn: turn.set_variable("step", 1),
        lambda turn: turn.record_usage(Usage(1, 1)),
    ],
    ids=["compact", "variable", "usage"],
)
async def test_a_message_that_the_model_never_saw_follows_its_reply(session, between):
    async with session.turn() as turn:
        await turn.add_message(Message.user("question"))
        await turn.snapshot()
        await session.add_message(Message.user("late"))
        await between(turn)
        async with turn.reply() as reply:
            await reply.text("answer")
    window = MessageWindow().select(await session.snapshot())
    assert [message.text for message in window] == ["question", "answer", "late"]


@pytest.mark.parametrize("way", ["kept", "edited", "empty", "raises"])
async def test_a_summarisers_usage_is_counted_once_whatever_becomes_of_the_summary(session, way):
    async def summarize(messages):
        if way == "raises" and paid:
            raise CompactionError("the second portion fails")
        if way == "edited":
            await session.replace_message("0", f"Edited {len(paid)}")
        paid.append(100)
        return Message.assistant("" if way == "empty" else "Summary", usage=Usage(100, 0))

    paid = []
    for n in range(12):
        await session.add_message(Message(("user", "assistant")[n % 2], "word " * 50, id=str(n)))
    try:
        summary = await session.compact(summarize, keep=2, max_tokens=300)
    except CompactionError:
        summary = None
    assert (summary is not None) == (way == "kept")
    assert (await session.snapshot()).usage.input_tokens == sum(paid) > 0
