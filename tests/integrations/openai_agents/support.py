"""Scripted agents, and a session to run them in."""

from contextlib import asynccontextmanager

import agents
import anyio
from agents import Agent, GuardrailFunctionOutput, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from statebus import Plugin, StateBus, TextBlock, ToolResultBlock, ToolUseBlock, guard
from statebus.integrations.openai_agents import StateBusSession, live

agents.set_tracing_disabled(True)


def say(text):
    return assistant_message(text, item_id=f"msg_{len(text)}")


def call(name, id, **arguments):
    return function_call(name, arguments, call_id=id, item_id=f"fc_{id}")


def model(*steps):
    usage = agents.Usage(1, input_tokens=10, output_tokens=1, total_tokens=11)
    return ScriptedModel(steps, default_usage=usage)


def tripwire(context, agent, value):
    return GuardrailFunctionOutput(None, tripwire_triggered=True)


class Tools:
    def __init__(self):
        self.runs, self.fast_is_done = [], anyio.Event()

    def agent(self, *steps, **options):
        @function_tool
        async def echo(text: str):
            self.runs.append(text)
            return f"Echo {text}"

        @function_tool
        async def slow():
            await self.fast_is_done.wait()
            return "Slow"

        @function_tool
        async def secret():
            return "The key is hunter2"

        @function_tool(needs_approval=True)
        async def pay(amount: int):
            self.runs.append(amount)
            return f"Paid {amount}"

        tools = [echo, slow, secret, pay, *options.pop("tools", ())]
        return Agent(options.pop("name", "Helper"), model=model(*steps), tools=tools, **options)


class Redactor(Plugin):
    @guard
    def scrub(self, session_id, message):
        def scrubbed(block):
            if isinstance(block, TextBlock):
                return block.replace(text=block.text.replace("hunter2", "***"))
            if isinstance(block, ToolResultBlock):
                return block.replace(content=block.text.replace("hunter2", "***"))
            if isinstance(block, ToolUseBlock) and "hunter2" in str(block.input):
                return block.replace(input={"text": "***"})
            return block

        return message.replace(content=[scrubbed(block) for block in message.content])


class Chat:
    def __init__(self, bus, stream):
        self.bus, self.session = bus, bus.session("s")
        self.runner = live(Runner, bus, stream=stream)

    async def run(self, agent, input=None, **options):
        return await self.runner.run(agent, input, session_id="s", **options)

    async def items(self):
        return await StateBusSession(self.session).get_items()

    async def state(self):
        return await self.session.snapshot()

    async def texts(self):
        return [message.text for message in (await self.state()).messages if message.text]

    async def outcomes(self):
        return [record.outcome for record in (await self.state()).tool_calls.values()]

    async def waiting(self):
        """Wait for a question, and return the key of its call."""
        async with self.session.watch(lambda state: state.status) as statuses:
            while await anext(statuses) != "waiting":
                pass
        state = await self.state()
        return next(key for key, record in state.tool_calls.items() if record.status == "asking")


@asynccontextmanager
async def chatting(stream=True, **options):
    failures = []
    with anyio.fail_after(30):
        async with StateBus(on_error=lambda error, event: failures.append(error), **options) as bus:
            yield Chat(bus, stream)
    assert not failures
