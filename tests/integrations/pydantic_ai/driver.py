"""The shared script as a Pydantic AI agent."""

import asyncio
import json
from contextlib import asynccontextmanager, contextmanager

import anyio
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunCancelled, Tool
from pydantic_ai import messages as ai
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from statebus.integrations.pydantic_ai import Live
from tests.integrations.script import USAGE, Outcome


def seen_in(messages):
    seen = []
    for part in (part for message in messages for part in message.parts):
        match part:
            case ai.UserPromptPart():
                seen.append(("user", part.content))
            case ai.TextPart():
                seen.append(("assistant", part.content))
            case ai.ToolCallPart():
                seen.append(("call", part.tool_name))
            case ai.ToolReturnPart():
                seen.append(("result", part.model_response_str(wrap_if_error=False)))
    return seen


def as_json(messages):
    return json.loads(ai.ModelMessagesTypeAdapter.dump_json(messages))


@contextmanager
def own_loop():
    """Sync runs would otherwise make a loop for the thread, and never close it."""
    with asyncio.Runner():
        yield


class ScriptedModel(FunctionModel):
    """Reports the script's usage in place of an estimate."""

    def __init__(self, script):
        self.script = script
        super().__init__(self.whole, stream_function=self.pieces, model_name="scripted")

    async def whole(self, messages, info):
        answer = self.script.respond(seen_in(messages))
        calls = [ai.ToolCallPart(c.name, json.dumps(c.input), c.id) for c in answer.calls]
        usage = RequestUsage(input_tokens=USAGE[0], output_tokens=USAGE[1])
        return ai.ModelResponse([ai.TextPart("".join(answer.pieces)), *calls], usage=usage)

    async def pieces(self, messages, info):
        answer = self.script.respond(seen_in(messages))
        for piece in answer.pieces:
            yield piece
            await anyio.sleep(answer.pause)
        for index, call in enumerate(answer.calls):
            yield {index: DeltaToolCall(call.name, tool_call_id=call.id)}
            yield {index: DeltaToolCall(json_args=json.dumps(call.input))}

    @asynccontextmanager
    async def request_stream(self, *args, **kwargs):
        async with super().request_stream(*args, **kwargs) as response:
            events = response._get_event_iterator

            async def with_usage():
                async for event in events():
                    response._usage = RequestUsage()
                    yield event
                response._usage = RequestUsage(input_tokens=USAGE[0], output_tokens=USAGE[1])

            response._get_event_iterator = with_usage
            yield response


class Driver:
    def __init__(self, store, script, **options):
        self.live = None if store is None else Live(store)
        self._held = {}

        async def dig(depth: int) -> str:
            """Dig until the gate opens."""
            return await anyio.to_thread.run_sync(script.dig, depth, abandon_on_cancel=True)

        others = options.pop("capabilities", [])
        self.agent = Agent(
            ScriptedModel(script),
            tools=[script.get_weather, dig, Tool(script.pay, requires_approval=True)],
            capabilities=[*others, self.live] if self.live else others,
            **{"instructions": "Be brief.", "output_type": [str, DeferredToolRequests]} | options,
        )

    async def arun(self, session_id, text, **options):
        try:
            result = await self.agent.run(text, **self._options(session_id), **options)
        except RunCancelled as stop:
            result = stop
        return self._outcome(session_id, result)

    def run(self, session_id, text):
        try:
            with own_loop():
                result = self.agent.run_sync(text, **self._options(session_id))
        except RunCancelled as stop:
            result = stop
        return self._outcome(session_id, result)

    async def approve(self, session_id):
        messages = await self.live.history(session_id) if self.live else self._held[session_id]
        calls = [m for m in messages if isinstance(m, ai.ModelResponse)][-1].tool_calls
        approvals = {call.tool_call_id: True for call in calls if call.tool_name == "pay"}
        results = DeferredToolResults(approvals=approvals)
        return await self.arun(session_id, None, deferred_tool_results=results)

    async def stored(self, session_id):
        return as_json(await self.live.history(session_id))

    def held(self, session_id):
        return as_json(self._held[session_id])

    def _options(self, session_id):
        history = None if self.live else self._held.get(session_id)
        return {"conversation_id": session_id, "message_history": history}

    def _outcome(self, session_id, result):
        self._held[session_id] = result.all_messages()
        if isinstance(result, RunCancelled):
            return Outcome("stopped")
        if isinstance(result.output, DeferredToolRequests):
            return Outcome("waiting")
        return Outcome("answered", result.output)
