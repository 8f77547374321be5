"""An agent of the OpenAI Agents SDK whose runs are live and durable.

    python examples/openai_agents_agent.py --store chat.db --session alice

It uses a scripted model, unless you set OPENAI_API_KEY and name one with --model.
Type a message a line, and Ctrl-D to leave. `statebus tail alice --store chat.db` follows along.
"""

import argparse
import asyncio
import sys
import uuid
from datetime import datetime
from typing import Any

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

from statebus.integrations.openai_agents import live


@function_tool
def local_time() -> str:
    """The time now."""
    return datetime.now().astimezone().strftime("%A %H:%M")


def pretend(call: ModelCall) -> list[Any]:
    """Stands in for a real model: it calls the tool, then answers."""
    items: Any = call.input
    if "output" not in items[-1]:
        return [function_call("local_time", {}, call_id=uuid.uuid4().hex)]
    count = sum(item.get("role") == "user" for item in items)
    return [assistant_message(f"It is {items[-1]['output']}, and that was message {count}.")]


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--store", default="chat.db")
    parser.add_argument("--session", default="alice")
    parser.add_argument("--model")
    options = parser.parse_args()

    set_tracing_disabled(True)
    runner = live(Runner, options.store)
    while line := await asyncio.to_thread(sys.stdin.readline):
        model = options.model or ScriptedModel([ModelStep.respond(pretend)] * 2)
        agent = Agent("Assistant", instructions="Be brief.", model=model, tools=[local_time])
        result = await runner.run(agent, line.strip(), session_id=options.session)
        print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
