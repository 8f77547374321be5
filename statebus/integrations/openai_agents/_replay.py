"""Making a RunState from the transcript alone, for calls that have not started.

The SDK runs a call only as part of a response. So a double of the agent gives the stored response
once more and stops to ask about each call, and the real agent takes over that state.
"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

import agents
from agents import Agent, FunctionTool, ModelResponse, RunConfig, RunContextWrapper, RunState
from openai.types.responses import Response

from statebus import AppState, Message
from statebus.integrations.kit import abandon_call, find_call
from statebus.integrations.openai_agents._history import AGENT, Item, readable
from statebus.integrations.openai_agents._ledger import Ledger


def last_step(messages: Sequence[Message]) -> list[Message]:
    """Return the messages of the model's last response. Each item of it may be one."""
    step: list[Message] = []
    for message in reversed(messages):
        if message.role == "assistant" and not (step and message.interrupted):
            step.insert(0, message)
        elif step:
            break
    return step


async def replay(
    ledger: Ledger, agent: Agent[Any], config: RunConfig, context: object, max_turns: int | None
) -> RunState[Any] | None:
    """Return a state that waits at the last response, or None if that has no call left to run."""
    state = await ledger.snapshot()
    waiting = [c for c in state.pending_calls if state.tool_calls[c.key].status == "pending"]
    await ledger.check(call.id for call in waiting)
    state = await ledger.snapshot()
    messages = readable(state.messages)
    step = last_step(messages)
    items = await ledger.load(step)
    ids = {item["call_id"] for item in items if item.get("type") == "function_call"}
    keys = {call.key for message in step for call in message.tool_calls if call.id in ids}
    await ledger.run.update(lambda state: _close_all_but(state, keys))
    if not any(call.key in keys for call in state.pending_calls):
        return None
    earlier = [
        message
        for message in readable((await ledger.snapshot()).messages)
        if message.id not in {one.id for one in step}
        and not any(result.call_key in keys for result in message.tool_results)
    ]
    double = Agent[Any](
        step[0].extra.get(AGENT, agent.name),
        model=_Replaying(items),
        tools=list(_tools_for(items)),
        # They may not have finished when the response came.
        input_guardrails=[*agent.input_guardrails, *(config.input_guardrails or ())],
    )
    limit = config.session_settings.limit if config.session_settings else None
    history: list[Any] = await ledger.load(earlier, limit)
    given: Any = context.context if isinstance(context, RunContextWrapper) else context
    result = await agents.Runner.run(
        double, history, context=given, max_turns=max_turns, run_config={"tracing_disabled": True}
    )
    data = result.to_state().to_json(context_serializer=lambda _: {})
    paused = await RunState.from_json(agent, data, context_override=given)
    await _let_plain_calls_run(ledger, paused, RunContextWrapper(given))
    return paused


async def _let_plain_calls_run(
    ledger: Ledger, paused: RunState[Any], context: RunContextWrapper[Any]
) -> None:
    """Approve the calls of tools that need no approval. Those that may need one go on asking."""
    questions, state = paused.get_interruptions(), await ledger.snapshot()
    tools = await questions[0].agent.get_all_tools(context)
    needs = {t.qualified_name: t.needs_approval for t in tools if isinstance(t, FunctionTool)}
    for question in questions:
        record = find_call(state, question.call_id or "")
        if record is None or record.result is not None:
            continue
        if question.qualified_name not in needs:  # It is a handoff, or the tool is gone.
            await ledger.run.update(partial(abandon_call, call=record.call))
        elif record.status == "pending" and needs[question.qualified_name] is False:
            paused.approve(question)


def _close_all_but(state: AppState, keys: set[str]) -> None:
    for call in state.pending_calls:
        if call.key not in keys:
            abandon_call(state, call)


def _tools_for(items: Sequence[Item]) -> list[FunctionTool]:
    async def never(context: object, arguments: str) -> str:
        raise AssertionError("the double only asks about its calls")

    calls = [item for item in items if item.get("type") == "function_call"]
    tools = []
    for name, space in dict.fromkeys((call["name"], call.get("namespace")) for call in calls):
        tool = FunctionTool(name, "", {}, never, strict_json_schema=False, needs_approval=True)
        tools += (
            agents.tool_namespace(name=space, description=space, tools=[tool]) if space else [tool]
        )
    return tools


class _Replaying(agents.Model):
    def __init__(self, items: list[Item]) -> None:
        self._items = [_as_output(item) for item in items]

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        items: Any = self._items
        response = ModelResponse(output=[], usage=agents.Usage(), response_id=None)
        response.output = Response.construct(output=items).output
        return response

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise NotImplementedError


def _as_output(item: Item) -> Item:
    """Text that was erased, or that another writer stored, has the shape of an input."""
    if not isinstance(item.get("content"), str):
        return item
    content = [{"type": "output_text", "text": item["content"], "annotations": []}]
    return {
        "id": "__fake_id__",
        "type": "message",
        "status": "completed",
        **item,
        "content": content,
    }
