import time

import anyio
import pytest

from statebus import Message, StateBus, TextBlock, ThinkingBlock, ToolUseBlock, Usage
from statebus.errors import DuplicateMessageError, InvalidValueError, MisuseError, TurnLostError
from statebus.events import MessageAdded, ReplyDelta
from tests.engine.support import DEADLINE, reached, reopened
from tests.loop.support import check_window, never

pytestmark = pytest.mark.anyio


async def test_every_kind_of_piece_becomes_one_message_under_the_reply_id(bus, session, target):
    added = []
    bus.subscribe(added.append, MessageAdded)
    async with session.turn() as turn, turn.reply(provider="acme", model="m1") as reply:
        await reply.thinking("Let me ")
        await reply.thinking("think")
        await reply.text("Look")
        await reply.text("ing")
        await reply.start_call("search", id="c1")
        await reply.arguments('{"q": ')
        await reply.arguments('"otters"}')
        await reply.usage({"input_tokens": 10, "output_tokens": 4})
        draft = (await session.snapshot()).draft
        reply.stop_reason = "tool_use"
    message, state = reply.message, await reopened(target)
    assert (draft.id, draft.text, message.id) == (reply.id, "Looking", reply.id)
    assert message.content[:2] == (ThinkingBlock("Let me think"), TextBlock("Looking"))
    assert [(c.id, c.input) for c in reply.tool_calls] == [("c1", {"q": "otters"})]
    assert (message.source.provider, message.source.model) == ("acme", "m1")
    assert (message.stop_reason, message.interrupted) == ("tool_use", False)
    assert [event.message for event in added] == list(state.messages) == [message]
    assert (state.draft, state.usage) == (None, Usage(10, 4))


async def test_the_first_piece_is_stored_at_once_and_later_ones_share_a_commit(target):
    async with StateBus(target, flush_interval=3600) as bus:
        session = bus.session("s")
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("first")
            commits = bus.stats().commits
            for _ in range(100):
                await reply.text(".")
            assert (await reopened(target)).draft.text == (await turn.snapshot()).draft.text
            assert (await turn.snapshot()).draft.text == "first"
        assert bus.stats().commits - commits == 2
        assert reply.message.text == "first" + "." * 100


async def test_pieces_reach_a_viewer_although_the_model_stalls(session, elsewhere):
    async with session.turn() as turn, turn.reply() as reply:
        for piece in ("one ", "two ", "three"):
            await reply.text(piece)
        await reached(elsewhere, lambda state: state.draft.text == "one two three")


@pytest.mark.embedded
async def test_a_model_that_never_pauses_is_still_flushed(bus, session):
    deltas = []
    bus.subscribe(deltas.append, ReplyDelta)
    async with session.turn() as turn, turn.reply() as reply:
        for _ in range(1000):
            await reply.text(".")
            time.sleep(0.005)  # A blocking client, which gives the event loop no time.
            if len(deltas) > 1:
                break
        assert len(deltas) > 1


async def test_an_exception_keeps_the_text_and_finished_calls_only(session):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hello"))
        with pytest.raises(ConnectionError):
            async with turn.reply() as reply:
                await reply.text("Partly")
                await reply.start_call("whole")
                await reply.end_call()
                await reply.start_call("half")
                await reply.arguments('{"q": "ot')
                raise ConnectionError
    state = await session.snapshot()
    assert state.messages[-1] == reply.message
    assert (reply.message.text, reply.message.interrupted) == ("Partly", True)
    assert [call.name for call in state.pending_calls] == ["whole"]
    check_window(state)


async def test_an_empty_reply_stores_no_message_but_counts_its_usage(session):
    async with session.turn() as turn:
        async with turn.reply() as reply:
            await reply.text("")
            await reply.usage(Usage(5, 0))
        with pytest.raises(ConnectionError):
            async with turn.reply() as broken:
                await broken.start_call("half")
                raise ConnectionError
        state = await turn.snapshot()
    assert (list(state.messages), state.draft, state.usage) == ([], None, Usage(5, 0))
    assert reply.tool_calls == broken.tool_calls == []


@pytest.mark.parametrize("text", ['{"q": "ot', "[1]", '{"q": NaN}'])
async def test_bad_arguments_are_kept_and_give_an_error_result(session, target, text):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hello"))
        async with turn.reply() as reply:
            await reply.start_call("search")
            await reply.arguments(text)
        result = await turn.run_tool(reply.tool_calls[0], never)
    state = await reopened(target)
    assert state.messages[1].tool_calls[0].arguments == text
    assert result.is_error
    assert "arguments could not be read" in result.content
    check_window(state)


async def test_a_surrogate_pair_split_across_pieces_is_joined(session, target):
    async with session.turn() as turn, turn.reply() as reply:
        for piece in ("a\ud83e", "\udda6", "\ud83e", "", "\udda6b", "\udda6", "\ud83e"):
            await reply.text(piece)
        await reply.start_call("say")
        await reply.arguments('{"text": "\ud83e')
        await reply.arguments('\udda6"}')
    (message,) = (await reopened(target)).messages
    assert message.text == "a🦦🦦b\ufffd\ufffd"
    assert message.tool_calls[0].input == {"text": "🦦"}


@pytest.mark.embedded
async def test_named_parts_may_interleave(session):
    async with session.turn() as turn, turn.reply() as reply:
        await reply.start_call("first", part=0)
        await reply.start_call("second", part=1)
        for piece, part in [('{"n"', 0), ('{"n"', 1), (": 2}", 1), (": 1}", 0)]:
            await reply.arguments(piece, part)
    assert {call.name: call.input["n"] for call in reply.tool_calls} == {"first": 1, "second": 2}


@pytest.mark.embedded
async def test_misuse_is_refused_and_spoils_nothing(session):
    async with session.turn() as turn:
        async with turn.reply(id="r") as reply:
            await reply.text("kept")
            with pytest.raises(InvalidValueError, match="string"):
                await reply.text(None)
            with pytest.raises(InvalidValueError, match="start_call"):
                await reply.arguments("{}")
            with pytest.raises(MisuseError, match="one reply at a time"):
                await turn.reply().__aenter__()
            with pytest.raises(MisuseError, match="ended"):
                _ = reply.message
            with pytest.raises(DuplicateMessageError):
                await session.add_message(Message.user("usurper", id="r"))
        with pytest.raises(MisuseError, match="async with"):
            await reply.text("late")
        with pytest.raises(DuplicateMessageError):
            await turn.reply(id="r").__aenter__()
    assert [message.text for message in (await session.snapshot()).messages] == ["kept"]


async def test_metadata_that_is_refused_does_not_cost_the_text():
    async with StateBus(flush_interval=3600) as bus:
        with pytest.raises(InvalidValueError, match="metadata"):
            async with bus.session("s").turn() as turn, turn.reply() as reply:
                await reply.text("The whole ")
                await reply.text("answer")
                reply.metadata = {"response": object()}
        (message,) = (await bus.session("s").snapshot()).messages
    assert message.text == "The whole answer"


async def test_a_reset_during_a_reply_stops_it_and_leaves_no_draft(session, elsewhere):
    with pytest.raises(TurnLostError), anyio.fail_after(DEADLINE):
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("Before")
            await elsewhere.reset()
            while True:
                await reply.text(".")
                await anyio.sleep(0.001)
    state = await session.snapshot()
    assert (list(state.messages), state.draft, state.status) == ([], None, "idle")


async def test_a_streamed_call_keeps_its_key_from_its_start(session):
    async with session.turn() as turn, turn.reply() as reply:
        await reply.start_call("pay", part=0)
        (key,) = [call.key for call in (await session.snapshot()).draft.tool_calls]
        await reply.arguments('{"sum": 5}', part=0)
        await reply.block(ToolUseBlock("pay", {"sum": 5}), part=0)
    assert [(call.key, call.input) for call in reply.tool_calls] == [(key, {"sum": 5})]
