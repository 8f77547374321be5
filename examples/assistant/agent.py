"""The agent and its tools. A worker in any process runs it, and goes on after a crash."""

import os

import anyio
from pydantic import TypeAdapter, validate_call

from examples.assistant import scripted
from statebus import Message, Permissions, Rule, Turn, current_tool
from statebus.formats import openai_chat

if MODEL := os.environ.get("ASSISTANT_MODEL"):
    from openai import AsyncOpenAI

    client = AsyncOpenAI()  # It reads OPENAI_API_KEY and OPENAI_BASE_URL.


async def send_email(to: str, subject: str, body: str) -> str:
    """Send an email."""
    return f"Sent “{subject}” to {to}. (This example only pretends to.)"


async def timer(seconds: int) -> str:
    """Wait for some seconds."""
    for second in range(seconds):
        await current_tool().progress(f"{second} of {seconds} seconds")
        await anyio.sleep(1)
    return "The time is up."


async def research(question: str) -> str:
    """Hand a hard question to a researcher, who reports back."""
    child = await current_tool().child_session({"agent": "researcher"})
    await child.send(Message.user(question, id="task"))
    state = await child.answered()
    if state.answer is None:
        raise RuntimeError(state.error or "The researcher gave no answer.")
    return state.answer


PERMISSIONS = Permissions(rules=[Rule("ask", "send_email")])
AGENTS = {
    "assistant": ("You are a helpful assistant.", [send_email, timer, research]),
    "researcher": ("You are a researcher. Weigh the question, then report briefly.", []),
}


async def agent(turn: Turn) -> None:
    prompt, functions = AGENTS[(await turn.snapshot()).metadata["agent"]]
    tools = {f.__name__: validate_call(f) for f in functions}
    async for window in turn.steps(tools, system=prompt, retry_safe=tools.keys() & {"research"}):
        if not MODEL:
            await scripted.reply(turn, window)
            continue
        request = openai_chat.to_request(window)
        if functions:
            request["tools"] = [{"type": "function", "function": describe(f)} for f in functions]
        stream = await client.chat.completions.create(model=MODEL, stream=True, **request)
        await openai_chat.record(turn, stream)


def describe(tool) -> dict:
    schema = TypeAdapter(tool).json_schema()
    return {"name": tool.__name__, "description": tool.__doc__, "parameters": schema}
