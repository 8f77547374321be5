import difflib
import json
from contextlib import asynccontextmanager

import anyio
from pydantic_ai import Agent
from pydantic_ai import messages as ai
from pydantic_ai.models.function import FunctionModel

from statebus import StateBus
from tests.integrations.pydantic_ai.driver import Driver, as_json


class Chat(Driver):
    """The driver's agent, or others, in the session "s"."""

    @classmethod
    @asynccontextmanager
    async def open(cls, script, store=None, **options):
        async with StateBus(store, **options) as bus:
            yield cls(bus, script)

    def __init__(self, bus, script, **options):
        super().__init__(bus, script, **options)
        self.bus, self.script, self.session = bus, script, bus.session("s")
        self.requests = []

    def but(self, **options):
        return Chat(self.bus, self.script, **options)

    def saying(self, *responses, capabilities=(), **options):
        """An agent whose model cannot stream, and gives these parts in turn."""
        left = list(responses)

        async def model(messages, info):
            self.requests.append(messages)
            parts = left.pop(0)
            return ai.ModelResponse([ai.TextPart(parts)] if isinstance(parts, str) else parts)

        return Agent(FunctionModel(model), capabilities=[*capabilities, self.live], **options)

    async def say(self, text=None, **options):
        return await self.agent.run(text, conversation_id="s", **options)

    async def messages(self):
        return list((await self.session.snapshot()).messages)

    async def texts(self):
        return [message.text for message in await self.messages()]

    async def is_exact(self, result):
        both = await self.stored("s"), as_json(result.all_messages())
        lines = [json.dumps(it, indent=0).splitlines() for it in both]
        assert both[0] == both[1], "\n".join(difflib.unified_diff(*lines, n=1))
        return True

    async def records(self):
        keys = (await self.session.snapshot()).record_keys()
        return b"".join((await self.session.read_records(keys)).values()).decode()

    async def log(self):
        events = json.dumps([event.to_dict() for event in await self.session.history()])
        return events + await self.records()

    async def until(self, condition):
        with anyio.fail_after(20):
            async with self.session.watch(lambda state: state) as states:
                async for state in states:
                    if condition(state):
                        return state
        raise AssertionError("the session ended")

    async def waiting_call(self):
        state = await self.until(lambda state: state.status == "waiting")
        return next(it.call for it in state.open_calls if it.status in ("asking", "submitted"))


def call(name, id, /, **args):
    return ai.ToolCallPart(name, args, id)
