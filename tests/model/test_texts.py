"""Changing all the text of a message, and reading what an event has spent."""

import pytest

from statebus import (
    Message,
    StateBus,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
)
from statebus.errors import InvalidValueError


def redacted(text):
    return text.replace("secret", "[key]")


def test_every_kind_of_text_is_changed_and_the_calls_keep_their_keys():
    message = Message.assistant(
        [
            ThinkingBlock("a secret"),
            TextBlock("the secret"),
            ToolUseBlock("log").with_arguments('{"lines": [{"secret": "secret"}], "n": 1}'),
            ToolUseBlock("log").with_arguments('{"cut": "secret'),
        ]
    )
    new = message.map_text(redacted)
    whole, cut = new.tool_calls
    assert (new.id, new.content[0].thinking, new.text) == (message.id, "a [key]", "the [key]")
    assert (whole.input, whole.arguments) == ({"lines": [{"secret": "[key]"}], "n": 1}, None)
    assert cut.arguments == '{"cut": "[key]' and cut.input_error
    assert [call.key for call in new.tool_calls] == [call.key for call in message.tool_calls]


def test_results_are_changed_whether_they_are_text_or_blocks():
    results = [ToolResultBlock("a", "secret"), ToolResultBlock("b", [TextBlock("secret")])]
    assert [r.text for r in Message.user(results).map_text(redacted).tool_results] == ["[key]"] * 2


def test_a_message_with_nothing_to_change_is_returned_itself():
    call = ToolUseBlock("log").with_arguments('{ "a":"b" }')
    message = Message.assistant([ThinkingBlock("secret", signature="x"), call])
    assert message.map_text(redacted) is message


@pytest.mark.parametrize("change", ["secret", len])
def test_what_is_not_a_function_from_text_to_text_is_refused(change):
    with pytest.raises(InvalidValueError):
        Message.user("Hi").map_text(change)


@pytest.mark.anyio
async def test_what_the_events_have_spent_adds_up_to_the_usage_of_the_state():
    async with StateBus() as bus:
        session = bus.session("s")
        async with session.turn() as turn:
            await turn.add_message(Message.user("Hi"))
            for text, usage in ("Hello", Usage(1, 1)), ("", Usage(10, 10)):
                async with turn.reply() as reply:
                    await reply.text(text)
                    await reply.usage(usage)
        await session.record_usage(Usage(100, 100))
        await session.compact(lambda _: Message.assistant("So", usage=Usage(1000, 1000)), keep=0)
        await session.update(lambda state: state.replace_message(state.messages[1], "Yo"))
        spent = [event.spent for event in await session.history() if event.spent]
        assert sum(spent, Usage()) == (await session.snapshot()).usage == Usage(1111, 1111)
