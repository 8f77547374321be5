"""A scripted model, and an agent and a worker around it."""

import contextlib

import anyio

from statebus import Message, StateBus
from statebus.formats import anthropic, openai_chat
from statebus.plugins import Worker
from tests.engine.support import DEADLINE, Failures
from tests.provider_rules import check_anthropic, check_openai_chat


class Model:
    """Calls the tools that a user names, as in "use a b", and answers "re: " and what was said.

    It checks each window against the providers' rules, and keeps it in ``windows``.
    """

    def __init__(self, tools=None, before_end=None, **options):
        self.tools, self.before_end, self.options = tools, before_end, options
        self.windows = []

    async def __call__(self, turn):
        async for window in turn.steps(self.tools, **self.options):
            await self.answer(turn, window)

    async def answer(self, turn, window):
        check_anthropic(anthropic.to_request(window))
        check_openai_chat(openai_chat.to_request(window))
        assert window[-1].role == "user"
        self.windows.append(window)
        said = [message for message in window if message.source.kind == "user"][-1]
        async with turn.reply() as reply:
            has_called = window[-1].tool_results or window[-1].id == "window~erased"
            if said.text.startswith("use ") and not has_called:
                for name in said.text.split()[1:]:
                    await reply.tool_call(name, {"n": 1})
            else:
                await reply.text(f"re: {said.text}")
                if self.before_end is not None:
                    await self.before_end()


@contextlib.asynccontextmanager
async def working(target, agent, on_error=None, lease=15, **options):
    """A bus with a worker. Unless ``on_error`` is given, a failure of the agent fails the test."""
    failures = Failures()
    worker = Worker(agent, **{"drain": 0.1, "backoff": 0.001} | options)
    report = failures if on_error is None else on_error
    async with StateBus(target, plugins=[worker], on_error=report, lease=lease) as bus:
        yield bus
    assert not failures


async def say(session, text, mode="queue"):
    return await session.send(Message.user(text, id=text), mode)


async def answered(session):
    with anyio.fail_after(DEADLINE):
        return await session.answered()


def texts(state):
    """Return each message's text, or else its calls' names or its result's content."""
    return [
        message.text
        or " ".join(f"{call.name}()" for call in message.tool_calls)
        or (message.tool_results[0].error_type or message.tool_results[0].content)
        for message in state.messages
    ]


async def events(session, type):
    return [event for event in await session.history() if event.type == type]


async def run_endings(session):
    return [(event.message_id, event.outcome) for event in await events(session, "run_ended")]


class Counted:
    """A tool that counts its runs, and waits for a gate if it has one."""

    def __init__(self, gate=None):
        self.gate, self.inputs = gate, []

    async def __call__(self, **input):
        self.inputs.append(input)
        if self.gate is not None:
            await self.gate()
        return "ok"
