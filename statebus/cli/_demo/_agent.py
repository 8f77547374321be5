"""The demo's agent loop. It is the loop that an app would write; only the model is scripted."""

import re
from collections.abc import Sequence

import anyio

from statebus import Message, MessageWindow, Reply, Rule, Turn, Usage, estimate_tokens
from statebus.cli._demo import _script as script
from statebus.cli._demo._tools import TIMEOUT, TOOLS, cancel_unfinished_tasks

#: The metadata key of the demo's own sessions. It writes to no others, whatever the store holds.
MARK = "scripted_demo"
_WINDOW = MessageWindow(max_tokens=100_000, max_messages=200)
_SECONDS_A_WORD = 0.03


async def answer(turn: Turn) -> None:
    await turn.set_permissions(rules=[Rule("ask", "book_table")])
    async for window in turn.steps(TOOLS, window=_WINDOW, timeout=TIMEOUT):
        await _reply(turn, window)


async def _reply(turn: Turn, window: Sequence[Message]) -> None:
    await turn.update(cancel_unfinished_tasks)
    response = script.respond(window)
    async with turn.reply(provider="statebus", model="scripted") as reply:
        await _stream(reply, response)
        written = estimate_tokens(Message.assistant(f"{response.thinking} {response.text}"))
        await reply.usage(Usage(sum(map(estimate_tokens, window)), written))


async def _stream(reply: Reply, response: script.Response) -> None:
    for write, text in ((reply.thinking, response.thinking), (reply.text, response.text)):
        for word in re.findall(r"\S+\s*", text):
            await write(word)
            await anyio.sleep(_SECONDS_A_WORD)
    for name, arguments in response.calls:
        await reply.tool_call(name, arguments)
