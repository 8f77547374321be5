"""The capability, and the hooks through which it follows one run."""

from contextlib import suppress
from typing import Any

import anyio
from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    RunContext,
    UserPromptNode,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_graph import End

from statebus import StateBus
from statebus.errors import StateBusError
from statebus.integrations.kit import Link, Target, connect
from statebus.integrations.pydantic_ai import _starting as starting
from statebus.integrations.pydantic_ai._history import History
from statebus.integrations.pydantic_ai._internals import (
    ENQUEUER,
    judges_responses,
    run_messages,
    sets_output,
    streamed_messages,
    unsupported,
)
from statebus.integrations.pydantic_ai._tools import Tools
from statebus.integrations.pydantic_ai._views import pieces_of
from statebus.integrations.pydantic_ai._writer import Writer


class Live(AbstractCapability[Any]):
    """Keeps each conversation in the session that its ``conversation_id`` names.

        agent = Agent(model, capabilities=[Live("chat.db")])
        await agent.run("Hello", conversation_id="alice")

    ``target`` is a path, a URL, a store or a bus. So that viewers see tokens, plain runs stream
    their requests too, unless ``stream`` is false or the model cannot.
    """

    def __init__(self, target: Target, *, stream: bool = True) -> None:
        self._link = connect(target)
        self._stream = stream

    async def history(self, conversation_id: str) -> list[ai.ModelMessage]:
        """Return the messages that the conversation's next run starts from."""
        return await self._link.call(_read, conversation_id)

    def history_sync(self, conversation_id: str) -> list[ai.ModelMessage]:
        """As `history`, for code with no event loop."""
        return self._link.call(_read, conversation_id).result()

    def close(self) -> None:
        """Close the bus, unless the app opened it. A path or a URL opens again when it is used."""
        self._link.close()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wrapped_by=[ENQUEUER])

    async def for_run(self, ctx: RunContext[Any]) -> "Live":
        return _LiveRun(self._link, self._stream and _can_stream(ctx.model))

    def __repr__(self) -> str:
        return f"Live({self._link!r})"

    __eq__ = object.__eq__
    __hash__ = object.__hash__


async def _read(bus: StateBus, session_id: str) -> list[ai.ModelMessage]:
    messages = (await History.read(bus.session(session_id))).messages
    # A run that is given these and no id goes to the last one that they name: a fork's parent.
    named = next((message for message in reversed(messages) if message.conversation_id), None)
    if named:
        named.conversation_id = session_id
    return messages


def _can_stream(model: object) -> bool:
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return not judges_responses(model) and all(map(_can_stream, model.models))
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return getattr(type(model), "request_stream", None) is not Model.request_stream


class _LiveRun(Live):
    _writer: Writer
    _tools: Tools

    def __init__(self, link: Link, stream: bool) -> None:
        super().__init__(link, stream=stream)
        #: The list of `run_stream`'s result, which at the end has more than the run's own.
        self._streamed: list[ai.ModelMessage] | None = None
        #: The history, while a run with no input only gives the last output again.
        self._finished: list[ai.ModelMessage] | None = None

    @property
    def has_on_event(self) -> bool:
        return self._stream

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        assert ctx.conversation_id is not None
        self._stream = self._stream and not any(map(judges_responses, ctx.capabilities.values()))
        async with self._link.run(ctx.conversation_id, on_stop=ctx.cancel) as run:
            writer = self._writer = Writer(run)
            self._tools = Tools(writer)
            await starting.load(ctx, writer, self._link)
            try:
                result: AgentRunResult[Any] = await handler()
            except BaseException:
                with anyio.CancelScope(shield=True), suppress(StateBusError):
                    await writer.save(self._finished or self._streamed or run_messages(ctx))
                raise
            await writer.save(self._streamed or result.all_messages())
            return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        self._streamed = self._streamed or streamed_messages(ctx)
        if sets_output(node) and self._writer.is_replying and not self._streamed:
            raise unsupported("run_stream keeps its messages in another place")
        is_first = isinstance(node, UserPromptNode)
        if is_first and await starting.prepare(ctx, node, self._writer, self._link):
            self._finished = list(ctx.messages)
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        messages = run_messages(ctx)
        if self._finished is not None:
            if isinstance(node, UserPromptNode) and isinstance(messages[-1], ai.ModelResponse):
                return CallToolsNode(messages[-1])
            if isinstance(result, End):
                messages[:] = self._finished
            self._finished = None
        if isinstance(result, ModelRequestNode):
            await self._writer.end_reply(messages)
            await self._writer.show(result.request.parts, ctx.prompt)
            return result
        output = result.data.output if isinstance(result, End) else None
        await self._writer.save(self._streamed or messages)
        if isinstance(output, DeferredToolRequests):
            await self._tools.ask(output)
        return result

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        messages = ctx.messages
        await self._writer.show(pieces_of(messages[-1]), ctx.prompt)
        # A request that is only sent again is stored with its reply, and so on that reply's branch.
        if self._writer.history.lacks(messages[-1]):
            await self._writer.save(messages)
        self._writer.begin_reply(request_context.model.system, request_context.model.model_name)
        return await handler(request_context)

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ai.ModelMessage]
    ) -> list[ai.ModelMessage]:
        """Show what was enqueued. It follows the last known piece, and no processor has seen it."""
        pieces = [piece for message in messages for piece in pieces_of(message)]
        known = [place for place, piece in enumerate(pieces) if self._writer.history.knows(piece)]
        if known and (enqueued := pieces[known[-1] + 1 :]):
            await self._writer.show(enqueued)
        return messages

    async def on_event(self, ctx: RunContext[Any], *, event: ai.AgentStreamEvent) -> None:
        if isinstance(event, ai.PartStartEvent | ai.PartDeltaEvent):
            self._writer.stream(event)
        elif isinstance(event, ai.FunctionToolResultEvent) and self._finished is None:
            await self._writer.show([event.part])

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ai.ToolCallPart, tool_def: Any, args: Any
    ) -> Any:
        """`run_stream` runs the last response's tools before any node has ended."""
        self._streamed = self._streamed or streamed_messages(ctx)
        if self._streamed:
            await self._writer.end_reply(self._streamed)
        return args

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ai.ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        return await self._tools.execute(ctx, call, args, handler)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await self._tools.answer(ctx, requests)
