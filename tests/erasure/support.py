"""Looking for a secret in everything that a session can give."""

from statebus import Message, MessageWindow
from statebus.formats import anthropic, openai_chat
from tests.engine.support import folded
from tests.provider_rules import check_anthropic, check_openai_chat

SECRET = "hunter2xyzzy"


def leaks(value):
    """Whether either half of the secret is there, since a stream may have split it."""
    return any(half in str(value) for half in (SECRET[:6], SECRET[6:]))


async def dump(session):
    return [event.to_dict() for event in await session.history()]


def shown(state):
    messages = [*state.messages, *state.inbox, *filter(None, [state.summary, state.draft])]
    return [
        [message.to_dict() for message in messages + MessageWindow().select(state)],
        [(call.call.to_dict(), call.result) for call in state.tool_calls.values()],
        state.tool_progress,
        state.permissions,
    ]


async def check_clean(session):
    """The log has no secret, the cached state is its fold, and a model could go on from it."""
    history, state = await session.history(), await session.snapshot()
    left = [event.to_dict() for event in history if leaks(event.to_dict())]
    assert not left, left
    assert not leaks(shown(state))
    assert state == folded(session.id, history)
    window = await session.load_attachments(MessageWindow().select(state))
    if window:
        check_anthropic(anthropic.to_request(window))
        check_openai_chat(openai_chat.to_request(window))
    return state


async def tell(session, id="m"):
    await session.add_message(Message.user(f"It is {SECRET}", id=id))
