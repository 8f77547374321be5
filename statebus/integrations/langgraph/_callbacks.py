"""The callback handlers of a live run."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from uuid import UUID, uuid4

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.prebuilt.tool_node import ToolInvocationError

from statebus import AppState, ImmutableState, Message
from statebus.integrations.kit import Link, Pending, RunReply, find_call, put_message
from statebus.integrations.langgraph._run import LiveRun
from statebus.integrations.langgraph._threads import session_id_of
from statebus.integrations.langgraph._views import prose_of, usage_of, view_of

T = TypeVar("T")


class Stopped(BaseException):
    """Ends a node after Stop. Retries and fallbacks, which catch an Exception, let it through."""


class ToolRefused(ToolInvocationError):
    """ToolNode gives the model this ``message`` as the tool's result, even by default."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = message


class Watcher(BaseCallbackHandler):
    """Reports replies and tools. It blocks only before a model or a tool starts."""

    run_inline = raise_error = True

    def __init__(self, link: Link, live: LiveRun, state: ImmutableState) -> None:
        self._link, self._live, self._run, self._state = link, live, live.run, state
        self._root: UUID | None = None
        #: Tools and all that runs in them, which is not part of the conversation.
        self._inner: set[UUID] = set()
        self._calls: dict[UUID, str] = {}
        #: The metadata of each call of a model that is shown, and its reply once that has begun.
        self._models: dict[UUID, dict[str, Any]] = {}
        self._replies: dict[UUID, RunReply] = {}
        self._reply_ids: set[str] = set()
        self._parts: set[tuple[UUID, object]] = set()
        self._waits: dict[UUID, Pending[Any]] = {}

    def _check(self) -> None:
        if self._run.stopped:
            raise Stopped

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **facts: Any) -> None:
        parent = facts.get("parent_run_id")
        if self._root is None:
            self._root = run_id
        elif parent == self._root:
            self._live.step = (facts.get("metadata") or {}).get("langgraph_step", self._live.step)
        if parent in self._inner:
            self._inner.add(run_id)
        if any(tag.startswith("graph:step:") for tag in facts.get("tags") or ()):
            self._check()

    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, **facts: Any
    ) -> None:
        if facts.get("parent_run_id") in self._inner:
            self._inner.add(run_id)

    def model_wait(self, run_id: UUID) -> Pending[Any] | None:
        if run_id not in self._waits and self._live.is_behind:
            self._waits[run_id] = self._link.call(self._live.catch_up)
        return self._waits.get(run_id)

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **facts: Any
    ) -> None:
        if self.model_wait(run_id):
            self._waits.pop(run_id).result()
        self._check()
        is_quiet = TAG_NOSTREAM in (facts.get("tags") or ())
        if not is_quiet and facts.get("parent_run_id") not in self._inner:
            self._models[run_id] = facts.get("metadata") or {}

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **facts: Any) -> None:
        self._check()
        chunk = getattr(facts.get("chunk"), "message", None)
        if run_id not in self._models or not isinstance(chunk, AIMessageChunk):
            return
        reply = self._reply(run_id, chunk.id)
        for block in chunk.content_blocks:
            text, thinking = prose_of(block)
            if text:
                reply.text(text)
            elif thinking:
                reply.thinking(thinking)
        for call in chunk.tool_call_chunks:
            part = "call", call["id"] if call["index"] is None else call["index"]
            if call["name"] and (run_id, part) not in self._parts:
                self._parts.add((run_id, part))
                reply.start_call(call["name"], call["id"] or None, part)
            if call["args"] and (run_id, part) in self._parts:
                reply.arguments(call["args"], part)

    def _reply(self, run_id: UUID, message_id: str | None) -> RunReply:
        """A reply has the id of the model's message, unless that is taken."""
        if run_id not in self._replies:
            id = session_id_of(message_id or uuid4())
            if id in self._reply_ids or self._state.find_message(id):
                id = str(uuid4())
            self._reply_ids.add(id)
            facts = self._models[run_id]
            self._replies[run_id] = self._run.reply(
                id=id, provider=facts.get("ls_provider"), model=facts.get("ls_model_name")
            )
        return self._replies[run_id]

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **facts: Any) -> None:
        message = next(
            (getattr(g, "message", None) for gs in response.generations for g in gs), None
        )
        if not isinstance(message, AIMessage):
            return
        if run_id in self._models:
            reply = self._reply(run_id, message.id)
            view = self._live.shown.replies[message.id or reply.id] = view_of(message, reply.id)
            self._live.sent.append(reply.end(view))
        elif usage := usage_of(message):
            self._live.sent.append(self._run.update(lambda state: state.record_usage(usage)))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **facts: Any) -> None:
        if reply := self._replies.get(run_id):
            reply.end()

    def tool_wait(self, run_id: UUID, tool: Any, facts: dict[str, Any]) -> Pending[Any] | None:
        call_id, name, given = (
            facts.get("tool_call_id"),
            (tool or {}).get("name"),
            facts.get("inputs"),
        )
        if call_id and run_id not in self._inner and facts.get("parent_run_id") not in self._inner:
            self._calls[run_id] = call_id
            self._waits[run_id] = self._link.call(self._live.admit, call_id, name, given)
        self._inner.add(run_id)
        return self._waits.get(run_id)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **facts: Any) -> None:
        waits = self.tool_wait(run_id, serialized, facts)
        verdict = self._waits.pop(run_id).result() if waits else True
        self._check()
        if verdict is False:
            raise Stopped
        if isinstance(verdict, str):
            raise ToolRefused(verdict)

    def on_tool_end(self, output: Any, *, run_id: UUID, **facts: Any) -> None:
        if run_id in self._calls and isinstance(output, ToolMessage):
            self._finish(view_of(output, session_id_of(output.id or uuid4())))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **facts: Any) -> None:
        if (call_id := self._calls.get(run_id)) is None:
            return
        if isinstance(error, GraphInterrupt):
            self._live.raised_in |= {interrupt.id: call_id for interrupt in error.args[0]}
        elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            self._finish(Message.tool_result(call_id, repr(error), True, error_type="error"))

    def _finish(self, result: Message) -> None:
        self._live.sent.append(self._run.update(partial(_show_first_result, result)))


class StreamingWatcher(Watcher):
    """LangChain has a model stream, even under invoke, for a handler that has these two methods."""

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output


def _show_first_result(result: Message, state: AppState) -> None:
    """A later one is left to the saver, whose records may quote the first."""
    record = find_call(state, result.tool_results[0].tool_use_id)
    if record is not None and record.result is None:
        put_message(state, result)


class Waiter(AsyncCallbackHandler):
    """Comes before the `Watcher` in an async run, and awaits what that would block on.

    It raises nothing itself, since sync code drops the errors of an async handler.
    """

    run_inline = ignore_chain = ignore_retriever = ignore_custom_event = ignore_llm = True

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    async def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **facts: Any
    ) -> None:
        await _quietly(self._watcher.model_wait(run_id))

    async def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **facts: Any
    ) -> None:
        await _quietly(self._watcher.tool_wait(run_id, serialized, facts))


async def _quietly(pending: Pending[Any] | None) -> None:
    if pending is not None:
        with suppress(Exception):
            await pending
