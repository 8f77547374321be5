"""Sending and withdrawing, with no worker."""

import pickle

import pytest

from statebus import Message, Plugin, StateBus, ToolUseBlock, guard
from statebus.errors import (
    DuplicateMessageError,
    InvalidValueError,
    ReentrantError,
    RefusedError,
    SessionBusyError,
)
from tests.engine.support import folded
from tests.runs.support import events, say, texts

pytestmark = pytest.mark.anyio


def queued(state):
    return [message.text for message in state.inbox]


async def test_what_was_sent_is_stored_in_the_order_of_taking(session, elsewhere):
    for text, mode in (("a", "queue"), ("b", "steer"), ("c", "interrupt"), ("d", "interrupt")):
        assert await say(session, text, mode)
    state = await elsewhere.snapshot()
    assert (queued(state), texts(state), state.status) == (["c", "d", "a", "b"], [], "idle")
    assert state == folded("s", await session.history()) == pickle.loads(pickle.dumps(state))


async def test_an_id_is_sent_once_whatever_became_of_it(session, elsewhere):
    for text in "abcd":
        await say(session, text)
    assert [await elsewhere.withdraw("a"), await session.withdraw("a")] == [True, False]
    for message in (await session.snapshot()).inbox[:2]:
        await session.add_message(message)
    await session.remove_message("b")
    assert not await session.withdraw("c")
    assert [await say(elsewhere, text) for text in "abcd"] == [False] * 4
    state = await session.snapshot()
    assert (queued(state), texts(state)) == (["d"], ["c"])


@pytest.mark.embedded
async def test_bad_messages_are_refused_and_store_nothing(session):
    await say(session, "a")
    result = Message.tool_result(ToolUseBlock("t"), "r")
    for bad in ("text", Message.assistant("x"), Message.system("x"), result, Message.user(" ")):
        with pytest.raises(InvalidValueError, match="message"):
            await session.send(bad)
    with pytest.raises(InvalidValueError, match="mode"):
        await say(session, "b", "now")
    for write in (session.send, session.add_message):
        with pytest.raises(DuplicateMessageError):
            await write(Message.user("other", id="a"))
    assert (await session.snapshot()).seq == 1


@pytest.mark.embedded
async def test_a_full_inbox_refuses_until_there_is_room(session):
    for n in range(100):
        await say(session, str(n))
    with pytest.raises(SessionBusyError, match="limit of 100"):
        await say(session, "more", "interrupt")
    assert not await say(session, "7")
    await session.withdraw("7")
    assert await say(session, "more")


async def test_guards_see_a_message_once_and_before_it_is_queued(loop_name):
    class Marker(Plugin):
        @guard
        def mark(self, session_id, message):
            if message.text == "bad":
                raise RefusedError("no")
            return message.replace(content=f"<{message.text}>")

    async with StateBus(plugins=[Marker()]) as bus:
        session = bus.session("s")
        with pytest.raises(RefusedError):
            await say(session, "bad")
        assert [await say(session, "a"), await say(session, "a")] == [True, False]
        await session.add_message((await session.snapshot()).inbox[0])
        assert texts(await session.snapshot()) == ["<a>"]
        assert [e.message.text for e in await events(session, "message_queued")] == ["<a>"]


@pytest.mark.embedded
async def test_a_reset_empties_the_inbox_and_a_fork_leaves_it_to_the_parent(session):
    await say(session, "a")
    assert queued(await (await session.fork("fork")).snapshot()) == []
    assert queued(await session.snapshot()) == ["a"]
    await session.reset()
    assert queued(await session.snapshot()) == []


@pytest.mark.embedded
async def test_waiting_for_an_answer_inside_the_turn_is_refused(session):
    async with session.turn():
        with pytest.raises(ReentrantError):
            await session.answered()
