"""A chat agent on the Anthropic SDK, with one tool and a history that outlives the process.

    ANTHROPIC_API_KEY=... python examples/anthropic_agent.py --store chat.db --session alice

Type a message a line, and Ctrl-D to leave. `statebus tail alice --store chat.db` follows along.
"""

import argparse
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import anyio
from anthropic import AsyncAnthropic

from statebus import Message, Session, StateBus
from statebus.events import ReplyDelta
from statebus.formats import anthropic

PROMPT = "You are a helpful assistant. Be brief."
TOOL = {
    "name": "local_time",
    "description": "The time now in an IANA time zone, such as Europe/Oslo.",
    "input_schema": {
        "type": "object",
        "properties": {"zone": {"type": "string"}},
        "required": ["zone"],
    },
}


def local_time(zone: str) -> str:
    return datetime.now(ZoneInfo(zone)).strftime("%A %H:%M %Z")


async def answer(session: Session, client: AsyncAnthropic, model: str, text: str) -> None:
    async with session.turn() as turn:
        await turn.add_message(Message.user(text))
        async for window in turn.steps({"local_time": local_time}, system=PROMPT):
            stream = await client.messages.create(
                model=model,
                max_tokens=4096,
                tools=[TOOL],
                stream=True,
                **anthropic.to_request(window),
            )
            await anthropic.record(turn, stream)
            print()


def show(event: ReplyDelta) -> None:
    if event.kind == "text":
        print(event.text, end="", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a model through the Anthropic SDK.")
    parser.add_argument("--store", default="chat.db")
    parser.add_argument("--session", default="chat")
    parser.add_argument("--model", default="claude-sonnet-4-5")
    options = parser.parse_args()
    async with StateBus(options.store) as bus, AsyncAnthropic() as client:
        bus.subscribe(show, ReplyDelta)
        async for line in anyio.wrap_file(sys.stdin):
            if text := line.strip():
                await answer(bus.session(options.session), client, options.model, text)


if __name__ == "__main__":
    anyio.run(main)
