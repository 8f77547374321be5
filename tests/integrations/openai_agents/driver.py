"""The shared script as an agent of the OpenAI Agents SDK."""

import asyncio
import json
import uuid

import agents
from agents import Agent, ModelResponse, Runner, function_tool
from openai.types import responses as types

from statebus.integrations.kit import connect
from statebus.integrations.openai_agents import RunStoppedError, StateBusSession, live
from tests.integrations.script import USAGE, Outcome

agents.set_tracing_disabled(True)


def seen_in(items):
    pairs = []
    for item in items:
        if item.get("type") == "function_call":
            pairs.append(("call", item["name"]))
        elif item.get("type") == "function_call_output":
            pairs.append(("result", item["output"]))
        elif item.get("role") in ("user", "assistant"):
            content = item["content"]
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            pairs.append((item["role"], text))
    return pairs


class Model(agents.Model):
    model = "scripted"

    def __init__(self, script):
        self.script = script

    async def get_response(self, *args, **kwargs):
        *_, last = [event async for event in self.stream_response(*args, **kwargs)]
        usage = agents.Usage(1, input_tokens=USAGE[0], output_tokens=USAGE[1])
        return ModelResponse(last.response.output, usage, None)

    async def stream_response(self, system_instructions, input, *args, **kwargs):
        answer, text = self.script.respond(seen_in(input)), ""
        for piece in answer.pieces:
            text += piece
            yield types.ResponseTextDeltaEvent.construct(
                type="response.output_text.delta", output_index=0, content_index=0, delta=piece
            )
            await asyncio.sleep(answer.pause)
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"type": "message", "role": "assistant", "status": "completed"}
        output = [message | {"id": f"msg_{uuid.uuid4().hex}", "content": content}]
        for index, call in enumerate(answer.calls, 1):
            item = {"type": "function_call", "call_id": call.id, "name": call.name}
            arguments = json.dumps(call.input)
            yield types.ResponseOutputItemAddedEvent.construct(
                type="response.output_item.added", output_index=index, item=item
            )
            yield types.ResponseFunctionCallArgumentsDeltaEvent.construct(
                type="response.function_call_arguments.delta", output_index=index, delta=arguments
            )
            output.append(item | {"arguments": arguments})
        usage = {"input_tokens": USAGE[0], "output_tokens": USAGE[1], "total_tokens": sum(USAGE)}
        yield types.ResponseCompletedEvent.construct(
            type="response.completed",
            response={"id": "resp", "model": self.model, "output": output, "usage": usage},
        )


class Memory:
    """The SDK's SQLite session in memory leaves a connection that nobody would close."""

    session_settings = None

    def __init__(self, session_id):
        self.session_id, self.items = session_id, []

    async def get_items(self, limit=None):
        return self.items[-limit:] if limit else list(self.items)

    async def add_items(self, items):
        self.items += items


class Driver:
    def __init__(self, store, script):
        tools = [function_tool(script.get_weather), function_tool(script.dig)]
        tools.append(function_tool(script.pay, needs_approval=True))
        self.agent = Agent("Helper", model=Model(script), tools=tools)
        self.store = store
        self.runner = Runner if store is None else live(Runner, store)
        self.sessions, self.results = {}, {}

    def _options(self, session_id):
        if self.store is not None:
            return {"session_id": session_id}
        return {"session": self.sessions.setdefault(session_id, Memory(session_id))}

    def _outcome(self, session_id, result):
        self.results[session_id] = result
        if result.interruptions:
            return Outcome("waiting")
        return Outcome("answered", result.final_output)

    async def arun(self, session_id, text):
        try:
            result = await self.runner.run(self.agent, text, **self._options(session_id))
        except RunStoppedError:
            return Outcome("stopped")
        return self._outcome(session_id, result)

    def run(self, session_id, text):
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        try:
            result = self.runner.run_sync(self.agent, text, **self._options(session_id))
        except RunStoppedError:
            return Outcome("stopped")
        finally:
            loop.run_until_complete(loop.shutdown_asyncgens())
            asyncio.set_event_loop(None)
            loop.close()
        return self._outcome(session_id, result)

    async def approve(self, session_id):
        state = self.results[session_id].to_state()
        for item in state.get_interruptions():
            state.approve(item)
        return await self.arun(session_id, state)

    async def stored(self, session_id):
        if self.store is None:
            return await self.sessions[session_id].get_items()
        return await connect(self.store).call(
            lambda bus: StateBusSession(bus.session(session_id)).get_items()
        )

    def held(self, session_id):
        return self.results[session_id].to_input_list()
