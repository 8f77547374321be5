"""What the SDK reports as it runs: tokens, responses, tools and usage."""

import asyncio
from collections.abc import Callable
from typing import Any

import agents
from agents import Agent, Handoff, ItemHelpers, ModelResponse, RunContextWrapper, RunHooks, Tool
from agents.tool import default_tool_error_function

from statebus import Source, ToolCall, ToolUseBlock, Usage
from statebus.errors import RefusedError
from statebus.integrations.openai_agents._ledger import Ledger, Response


class ArgumentsChangedError(Exception):
    """A person or a guard edited a call. The SDK cannot take that in the middle of a step."""


class LiveHooks(RunHooks[Any]):
    """Reports a run to its session, and then calls the app's own hooks."""

    def __init__(
        self, ledger: Ledger, own: RunHooks[Any], model: object, stop: Callable[[], None]
    ) -> None:
        self._ledger, self._run = ledger, ledger.run
        self._own, self._model, self._stop = own, model, stop
        #: How many responses the model has given.
        self.responses = 0
        #: The model that is being asked, or None between requests.
        self._source: Source | None = None
        self._usage: agents.Usage | None = None
        self._counted = Usage()
        #: The name of the agent that a handoff has chosen, until its model is asked.
        self._next_agent: str | None = None

    def watch(self, context: RunContextWrapper[Any]) -> None:
        """Take note of where the SDK adds up the run's usage."""
        if self._usage is None:
            self._usage, self._counted = context.usage, Usage.from_provider(context.usage)

    async def count_the_rest(self) -> None:
        """Count what no reply holds, such as the usage of agents that ran as tools."""
        usage, self._usage = self._usage, None
        if usage is not None:
            total, counted = Usage.from_provider(usage).to_dict(), self._counted.to_dict()
            rest = Usage(**{name: max(n - counted.get(name, 0), 0) for name, n in total.items()})
            if rest.total_tokens:
                await self._run.update(lambda state: state.record_usage(rest))

    def on_model_event(self, event: Any) -> None:
        if (source := self._source) is None:
            return
        reply, part = self._ledger.reply, getattr(event, "output_index", None)
        match getattr(event, "type", "").removeprefix("response."):
            case "created" | "completed" if name := getattr(event.response, "model", None):
                self._source = source.replace(model=name)
            case "output_text.delta" | "refusal.delta":
                reply(source).text(event.delta, (part, getattr(event, "content_index", 0)))
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                reply(source).thinking(event.delta, part)
            case "output_item.added" if event.item.type == "function_call":
                reply(source).start_call(event.item.name, event.item.call_id, ("call", part))
            case "function_call_arguments.delta":
                reply(source).arguments(event.delta, ("call", part))

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[Any],
    ) -> None:
        self.watch(context)
        await self._ledger.store_held()
        self._ledger.cut_reply()
        if self._next_agent is not None:
            await self._ledger.end_handoff(self._next_agent)
            self._next_agent = None
        model = self._model or agent.model
        name = model if isinstance(model, str) else getattr(model, "model", None)
        self._source = Source("model", provider="openai", model=str(name) if name else None)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        await asyncio.sleep(0)  # The events of this response that are still queued come first.
        source, self._source = self._source or Source("model", provider="openai"), None
        usage = Usage.from_provider(response.usage)
        self._counted += usage
        self.responses += 1
        items = [
            {key: value for key, value in item.items() if (key, value) != ("status", None)}
            for item in response.to_input_items()
        ]
        self._ledger.hold(Response(items, usage, source, agent.name))
        await self._own.on_llm_end(context, agent, response)
        calls = [item for item in response.output if item.type == "function_call"]
        if calls:
            await self._ledger.store_held()
            await self._apply_rules(context, agent, calls)

    async def _apply_rules(
        self, context: RunContextWrapper[Any], agent: Agent[Any], calls: list[Any]
    ) -> None:
        """This is the last moment at which the SDK takes a refusal of a call."""
        handoffs = {
            one.tool_name if isinstance(one, Handoff) else Handoff.default_tool_name(one)
            for one in agent.handoffs
        }
        calls = [call for call in calls if call.name not in handoffs]
        records = await self._ledger.check(call.call_id for call in calls)
        for call, record in zip(calls, records, strict=True):
            if record is None:
                continue
            if record.result is not None:
                item = agents.ToolApprovalItem(agent=agent, raw_item=call)
                context.reject_tool(item, rejection_message=record.result.text)
                await self._ledger.keep_result(await self._ledger.snapshot(), record)
            elif record.status == "asking":
                self._give_up()
            elif is_edited(record, call.arguments):
                raise ArgumentsChangedError

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Any, tool: Tool) -> None:
        self.watch(context)
        await self._ledger.store_held()
        record = None
        if isinstance(tool, agents.FunctionTool | agents.CustomTool):
            call_id = getattr(context, "tool_call_id", "")
            record = await self._run.start_tool(call_id, approved=call_id in self._ledger.asked)
        if record is not None and record.result is not None:
            raise RefusedError(record.result.text)
        if self._run.stopped or (record is not None and record.status != "running"):
            self._give_up()
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: Any, tool: Tool, result: object
    ) -> None:
        call = getattr(context, "tool_call", None)
        if isinstance(tool, agents.FunctionTool) and call is not None:
            item = ItemHelpers.tool_call_output_item(call, result)
            # The SDK has turned an exception into text by now, and only its usual text tells.
            failed = item["output"] == default_tool_error_function(context, Exception())
            await self._ledger.add_result(dict(item), failed)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._own.on_agent_end(context, agent, output)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        self._next_agent = to_agent.name
        await self._own.on_handoff(context, from_agent, to_agent)

    def _give_up(self) -> None:
        self._stop()
        raise asyncio.CancelledError


def is_edited(record: ToolCall, arguments: str | None) -> bool:
    """Tell whether the transcript has other arguments for a call than the SDK has."""
    given = ToolUseBlock(record.call.name).with_arguments(arguments or "")
    # A custom tool takes free text.
    return record.call.input not in (given.input, {"input": arguments})
