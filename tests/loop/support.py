"""A scripted model's calls, tools to answer them, and the check that a model could go on."""

import anyio

from statebus import Message, MessageWindow
from statebus.formats import anthropic, openai_chat
from tests.provider_rules import check_anthropic, check_openai_chat


async def calls(turn, *names, id=None, **input):
    """Have the model call these tools, and return the calls."""
    async with turn.reply() as reply:
        for name in names:
            await reply.tool_call(name, input, id=id)
    return reply.tool_calls


async def asked(turn, *names, **options):
    """The same, after a user's message."""
    await turn.add_message(Message.user("Please do"))
    return await calls(turn, *names, **options)


async def done(**_):
    return "done"


async def hangs(**_):
    await anyio.sleep_forever()


def never(**_):
    raise AssertionError("this tool must not run")


def statuses(state):
    """Return each tool's outcome, or its status while it has none."""
    return {r.call.name: r.outcome or r.status for r in state.tool_calls.values()}


def results(state):
    return [result for message in state.messages for result in message.tool_results]


async def endings(session):
    return [event.outcome for event in await session.history() if event.type == "turn_ended"]


def check_window(state, window=None):
    messages = (window or MessageWindow()).select(state)
    if any(message.role != "system" for message in messages):
        check_anthropic(anthropic.to_request(messages))
        check_openai_chat(openai_chat.to_request(messages))
    return messages
