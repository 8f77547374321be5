"""LangChain's ``create_agent`` on the shared script."""

import asyncio
import json
import time
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.types import Command

from statebus.integrations.langgraph import live
from tests.integrations.script import USAGE, Outcome

_KINDS = {"human": "user", "ai": "assistant", "tool": "result"}


class ScriptedModel(BaseChatModel):
    script: Any
    model_name: str = "scripted-1"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _chunks(self, messages):
        """Yield each chunk, and the pause after it."""
        seen = []
        for message in messages:
            if message.type != "system" and (message.text or message.type != "ai"):
                seen.append((_KINDS[message.type], str(message.text)))
            seen += [("call", call["name"]) for call in getattr(message, "tool_calls", ())]
        answer = self.script.respond(seen)
        for piece in answer.pieces:
            yield _chunk(piece), answer.pause
        for index, call in enumerate(answer.calls):
            text = json.dumps(call.input)
            for name, id, args in ((call.name, call.id, text[:4]), (None, None, text[4:])):
                part = {"name": name, "id": id, "args": args, "index": index}
                yield _chunk("", tool_call_chunks=[part]), 0
        usage = {"input_tokens": USAGE[0], "output_tokens": USAGE[1], "total_tokens": sum(USAGE)}
        yield _chunk("", usage_metadata=usage, chunk_position="last"), 0

    def _stream(self, messages, stop=None, run_manager=None, **options):
        for chunk, pause in self._chunks(messages):
            yield chunk
            time.sleep(pause)

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        for chunk, pause in self._chunks(messages):
            yield chunk
            await asyncio.sleep(pause)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return generate_from_stream(self._stream(messages))


def _chunk(content, **fields):
    return ChatGenerationChunk(message=AIMessageChunk(content, **fields))


def agent_of(script, mode="batched", **options):
    asking = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    options = {"tools": [script.get_weather, script.pay, script.dig], **options}
    return create_agent(ScriptedModel(script=script), **{"middleware": [asking], **options})


def thread(thread_id="s"):
    return {"configurable": {"thread_id": thread_id}}


def said(text):
    return None if text is None else {"messages": [{"role": "user", "content": text}]}


class Driver:
    def __init__(self, store, script):
        if store is None:
            self.agent = agent_of(script, checkpointer=InMemorySaver())
        else:
            self.agent = live(agent_of(script), store)
        self._held = {}

    def run(self, session_id, text):
        try:
            return self._outcome(session_id, self.agent.invoke(said(text), thread(session_id)))
        except GraphDrained:
            return Outcome("stopped")

    async def arun(self, session_id, text):
        return await self._arun(session_id, said(text))

    async def approve(self, session_id):
        (asked,) = (await self.agent.aget_state(thread(session_id))).interrupts
        decisions = [{"type": "approve"} for _ in asked.value["action_requests"]]
        return await self._arun(session_id, Command(resume={"decisions": decisions}))

    async def _arun(self, session_id, given):
        try:
            return self._outcome(session_id, await self.agent.ainvoke(given, thread(session_id)))
        except GraphDrained:
            return Outcome("stopped")

    def _outcome(self, session_id, output):
        self._held[session_id] = output["messages"]
        if "__interrupt__" in output:
            return Outcome("waiting")
        return Outcome("answered", str(output["messages"][-1].text))

    async def stored(self, session_id):
        return (await self.agent.aget_state(thread(session_id))).values["messages"]

    def held(self, session_id):
        return self._held[session_id]
