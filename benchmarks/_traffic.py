"""Recorded agent conversations, and playing them again as streamed turns with tools.

Release 1.0 is a peer, so this uses only the names that it had.
"""

import asyncio
import itertools
import json
import os
import random
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks._measure import expect, now, sleep_until, texts
from statebus import (
    Message,
    MessageWindow,
    Session,
    Source,
    StateBus,
    TextBlock,
    ToolUseBlock,
    Usage,
)
from statebus.formats import openai_chat

#: Messages of the Chat Completions API, with at most one tool call in each.
Conversation = list[dict[str, Any]]
Chunk = dict[str, Any]
#: Turns a reply's chunks into a stream.
Pace = Callable[[list[Chunk]], AsyncIterator[Chunk]]

TOKEN, TOKENS_A_SECOND = 4, 50
_MODEL = "gpt-4o-2024-08-06"
_WINDOW = MessageWindow()


def conversations() -> list[Conversation]:
    return recorded() or made_up(20, 9)


def joined(count: int) -> Conversation:
    """Return that many messages, of the conversations one after another and over again."""
    whole = (
        one[: max(n for n, m in enumerate(one) if _is_answer(m)) + 1] for one in conversations()
    )
    return list(itertools.islice(itertools.cycle(itertools.chain(*whole)), count))


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and not _calls(message)


def turns_with_one_call() -> list[Conversation]:
    starts = [(one, n) for one in conversations() for n, m in enumerate(one) if m["role"] == "user"]
    turns = [one[n : n + 4] for one, n in starts]
    return [turn for turn in turns if len(turn) == 4 and _calls(turn[1]) and _is_answer(turn[3])]


def recorded() -> list[Conversation]:
    """Return the tau-bench sample without its system prompt, or nothing if it is absent."""
    folder = os.environ.get("STATEBUS_SAMPLES")
    if not folder or not (path := Path(folder, "openai-chat", "taubench-20.jsonl")).exists():
        return []
    lines = path.read_text("utf-8").splitlines()
    return [[m for m in json.loads(line)["messages"] if m["role"] != "system"] for line in lines]


def made_up(count: int, turns: int) -> list[Conversation]:
    """Return conversations with the sample's average sizes, and three calls in four turns."""
    rng, prose = random.Random(0), iter(texts(4 * count * turns, 660))

    def turn(n: int) -> Iterator[dict[str, Any]]:
        yield {"role": "user", "content": next(prose)[:100]}
        if n % 4 < 3:
            call_id, arguments = f"call_{rng.randbytes(12).hex()}", {"query": next(prose)[:100]}
            function = {"name": "search", "arguments": json.dumps(arguments)}
            call = {"id": call_id, "type": "function", "function": function}
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": call_id, "content": next(prose)}
        yield {"role": "assistant", "content": next(prose)[:330]}

    return [[message for n in range(turns) for message in turn(n)] for _ in range(count)]


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def text_bytes(conversation: Conversation) -> int:
    """Count what was said, the tools' arguments and their results."""
    said = [message["content"] or "" for message in conversation]
    said += [call["function"]["arguments"] for m in conversation for call in _calls(m)]
    return len("".join(said).encode())


def chunks_of(message: dict[str, Any], size: int = TOKEN) -> list[Chunk]:
    """Return the stream of an assistant's message, with that many characters in a chunk."""

    def chunk(delta: dict[str, Any], reason: str | None = None) -> Chunk:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    def tokens(text: str) -> list[str]:
        return [text[start : start + size] for start in range(0, len(text), size)]

    head = {"id": f"chatcmpl-{os.urandom(14).hex()}", "model": _MODEL}
    deltas: list[dict[str, Any]] = [{"content": t} for t in tokens(message["content"] or "")]
    for index, call in enumerate(_calls(message)):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": t}} for t in tokens(call["function"]["arguments"])]
        deltas += [{"tool_calls": [part | {"index": index}]} for part in parts]
    usage = {"prompt_tokens": random.randrange(2000, 9000), "completion_tokens": len(deltas)}
    ending = chunk({}, "tool_calls" if _calls(message) else "stop")
    return [*map(chunk, deltas), ending, head | {"choices": [], "usage": usage}]


async def paced(chunks: list[Chunk]) -> AsyncIterator[Chunk]:
    start = now()
    for n, chunk in enumerate(chunks[:-2]):
        await sleep_until(start + n / TOKENS_A_SECOND)
        yield chunk
    for chunk in chunks[-2:]:
        yield chunk


async def at_once(chunks: list[Chunk]) -> AsyncIterator[Chunk]:
    for chunk in chunks:
        yield chunk


async def play(
    session: Session, conversation: Conversation, pace: Pace = paced, size: int = TOKEN
) -> None:
    """Take a turn for each user message, in which the model and the tools say what they said."""
    script = list(reversed(conversation))

    async def tool(**_: object) -> str:
        return script.pop()["content"]

    while script:
        async with session.turn() as turn:
            await turn.add_message(Message.user(script.pop()["content"]))
            while script and script[-1]["role"] == "assistant":
                _WINDOW.select(await turn.snapshot())
                reply = await openai_chat.record(turn, pace(chunks_of(script.pop(), size)))
                for call in reply.tool_calls if script else ():
                    await turn.run_tool(call, tool)


async def check(session: Session, conversation: Conversation) -> None:
    stored = openai_chat.to_request((await session.snapshot()).messages)["messages"]
    said = [[message["content"] or "" for message in one] for one in (stored, conversation)]
    expect("the conversation", *said)


async def events_of(conversation: Conversation) -> list[Any]:
    """Return the log that playing a conversation leaves, without waiting for its tokens.

    Each chunk has the characters that arrive in one flush interval, and is stored before the next.
    """

    async def flushed(chunks: list[Chunk]) -> AsyncIterator[Chunk]:
        for chunk in chunks[:-2]:
            before = bus.stats().events
            yield chunk
            while bus.stats().events == before:
                await asyncio.sleep(0)
        for chunk in chunks[-2:]:
            yield chunk

    async with StateBus(flush_interval=1e-9) as bus:
        await play(bus.session("s"), conversation, flushed, round(TOKEN * TOKENS_A_SECOND * 0.05))
        await check(bus.session("s"), conversation)
        return await bus.session("s").history()


def as_message(message: dict[str, Any]) -> Message:
    """Return a message as a turn stores it."""
    if message["role"] == "user":
        return Message.user(message["content"])
    if message["role"] == "tool":
        return Message.tool_result(message["tool_call_id"], message["content"])
    calls = [
        ToolUseBlock(call["function"]["name"], id=call["id"]).with_arguments(
            call["function"]["arguments"]
        )
        for call in _calls(message)
    ]
    return Message.assistant(
        [TextBlock(message["content"]), *calls] if message["content"] else calls,
        source=Source("model", provider="openai", model=_MODEL),
        usage=Usage(5000, 80),
        stop_reason="tool_calls" if calls else "stop",
    )


def as_items(message: dict[str, Any]) -> list[Any]:
    """Return the items of the Responses API that the Agents SDK keeps for a message."""
    text, done = message["content"], {"status": "completed"}
    if message["role"] == "user":
        return [{"content": text, "role": "user"}]
    if message["role"] == "tool":
        return [
            {"call_id": message["tool_call_id"], "output": text, "type": "function_call_output"}
        ]
    part = {"annotations": [], "text": text, "type": "output_text"}
    said = {"id": f"msg_{os.urandom(24).hex()}", "content": [part], "role": "assistant"}
    return [said | done | {"type": "message"}] * bool(text) + [
        {"id": f"fc_{os.urandom(24).hex()}", "call_id": call["id"], "type": "function_call"}
        | call["function"]
        | done
        for call in _calls(message)
    ]
