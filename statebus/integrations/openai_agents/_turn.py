"""One call of the runner, as one turn of a session."""

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

import agents
from agents import Agent, RunConfig, RunResult, RunResultStreaming, RunState, StreamEvent
from agents.run_config import DEFAULT_MAX_TURNS, CallModelData, ModelInputData

from statebus import AppState, ImmutableState, Message, StateBusError
from statebus.errors import TurnLostError
from statebus.integrations.kit import Link
from statebus.integrations.openai_agents import _approvals as approvals
from statebus.integrations.openai_agents._history import bare_items, readable
from statebus.integrations.openai_agents._hooks import ArgumentsChangedError, LiveHooks
from statebus.integrations.openai_agents._ledger import Ledger
from statebus.integrations.openai_agents._replay import last_step, replay

Input = str | list[Any] | RunState[Any] | None
Result = RunResult | RunResultStreaming

#: A record that names the tool result which was a run's final output.
_ENDED = "openai_agents/ended"
_TRIPS = (agents.InputGuardrailTripwireTriggered, agents.OutputGuardrailTripwireTriggered)
#: A loop holds its tasks weakly, and the caller of `run_streamed` may drop the result.
_RUNNING: set[asyncio.Task[None]] = set()


class AgentTurn:
    """Runs in a task of its own, which Stop cancels. That task never raises: see ``error``."""

    def __init__(
        self,
        runner: Any,
        link: Link,
        session_id: str,
        agent: Agent[Any],
        input: Input,
        options: dict[str, Any],
        *,
        stream: bool,
        on_event: Callable[[StreamEvent], Awaitable[None]] | None = None,
    ) -> None:
        self._runner, self._agent, self._stream, self._on_event = runner, agent, stream, on_event
        #: The SDK's latest result. A streamed one is here from its start.
        self.result: Result | None = None
        self.error: Exception | None = None
        self.stopped = self.ends_after_step = False
        loop = asyncio.get_running_loop()

        def on_stop() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._stop)

        given = options.get("run_config") or {}
        self._config = RunConfig(**given) if isinstance(given, dict) else given
        self._run = link.run(session_id, on_stop=on_stop)
        self._ledger = Ledger(self._run)
        own = options.get("hooks") or agents.RunHooks()
        self._hooks = LiveHooks(self._ledger, own, self._config.model, self._stop)
        # A dict stays one, so that the SDK still closes the provider that it makes.
        change: dict[str, Any] = {"call_model_input_filter": self._filter}
        config = given | change if isinstance(given, dict) else dataclasses.replace(given, **change)
        self._options: dict[str, Any] = options | {
            "hooks": self._hooks,
            "run_config": config,
            "session": self._ledger,
        }
        self.task = loop.create_task(self._main(input))
        _RUNNING.add(self.task)
        self.task.add_done_callback(_RUNNING.discard)

    def _stop(self) -> None:
        if not self.stopped and self.task.cancel():
            self.stopped = True

    async def _main(self, input: Input) -> None:
        try:
            async with self._run:
                await self._answer(input)
        except Exception as error:
            is_lost = any(isinstance(one, TurnLostError) for one in (error, error.__cause__))
            self.stopped |= is_lost
            self.error = None if self.stopped else error

    async def _answer(self, input: Input) -> None:
        state = await self._ledger.snapshot()
        start = await self._begin(input, state)
        answered: set[str] = set()
        while start is not None:
            try:
                result = await self._attempt(start)
            except ArgumentsChangedError:
                start = await self._replay() or []
                continue
            if not result.interruptions:
                if result.final_output is not None:
                    await self._run.update(_note_end)
                return
            start = result.to_state()
            # A rule may have had a person approve the call already.
            new = await approvals.answer(self._ledger, start) - answered
            if not new or self.ends_after_step:
                await approvals.pause(self._ledger, result.to_state())
                return
            answered |= new
            await self._run.update(lambda s: approvals.close_stand_ins(s, unanswered_too=False))

    async def _begin(self, input: Input, state: ImmutableState) -> list[Any] | RunState[Any] | None:
        """Return the SDK's input, or None if the conversation has its answer."""
        ledger = self._ledger
        if isinstance(input, RunState):
            ledger.is_redacted |= state.erased_at > 0
            return await self._resume(input, is_given=True)
        items = [] if input is None else agents.ItemHelpers.input_to_new_input_list(input)
        if items:
            last = state.messages[-1:]
            if self._run.joined and _is_prompt(last, input):
                prompt = await ledger.take_prompt(last)
            else:
                prompt = await ledger.add_prompt(items)
            await self._run.update(_forget)
            return prompt
        if paused := await approvals.restore(ledger, self._agent, self._options.get("context")):
            return await self._resume(paused)
        await self._run.update(_forget)
        if state.pending_calls and (paused := await self._replay()):
            return paused
        messages = readable(state.messages)
        if input is None and (not messages or await self._has_ended(state)):
            self.result = await self._past_result(state)
            return None
        if messages and messages[-1].interrupted and not messages[-1].tool_calls:
            ledger.ask_to_continue()
        return []

    async def _resume(self, paused: RunState[Any], *, is_given: bool = False) -> RunState[Any]:
        """A state that the caller gives may hold a rejection, so no approval is added to it."""
        self._ledger.adopt(last_step(readable((await self._ledger.snapshot()).messages)))
        await approvals.answer(self._ledger, paused, approve=not is_given)

        def spend(state: AppState) -> None:
            state.delete_records([approvals.RECORD])
            approvals.close_stand_ins(state, unanswered_too=is_given)

        await self._run.update(spend)
        return paused

    async def _replay(self) -> RunState[Any] | None:
        turns = self._options.get("max_turns", DEFAULT_MAX_TURNS)
        if turns is not None:
            turns = max(turns - max(self._hooks.responses - 1, 0), 1)
        context = self._options.get("context")
        paused = await replay(self._ledger, self._agent, self._config, context, turns)
        return paused and await self._resume(paused)

    async def _attempt(self, input: list[Any] | RunState[Any]) -> Result:
        try:
            if self._stream:
                result: Result = await self._read(input)
            else:
                result = self.result = await self._runner.run(self._agent, input, **self._options)
        except Exception as error:
            with suppress(StateBusError):
                if isinstance(error, _TRIPS):
                    await self._ledger.take_back()
                elif self._ledger.held is not None:
                    await self._ledger.drop_held()
            raise
        finally:
            with suppress(StateBusError):
                await self._hooks.count_the_rest()
        await self._ledger.store_held()
        return result

    async def _read(self, input: list[Any] | RunState[Any]) -> RunResultStreaming:
        result: RunResultStreaming = self._runner.run_streamed(self._agent, input, **self._options)
        self.result = result
        self._hooks.watch(result.context_wrapper)
        if self.ends_after_step:
            result.cancel("after_turn")
        stream: Any = result.stream_events()
        async with aclosing(stream) as events:
            try:
                async for event in events:
                    if event.type == "raw_response_event":
                        self._hooks.on_model_event(event.data)
                    if self._on_event is not None:
                        await self._on_event(event)
            except BaseException:
                if not result.is_complete:
                    result.cancel()
                raise
        return result

    async def _filter(self, data: CallModelData[Any]) -> ModelInputData:
        data.model_data.input = self._ledger.as_stored(data.model_data.input)
        if (own := self._config.call_model_input_filter) is None:
            return data.model_data
        filtered = own(data)
        return await filtered if inspect.isawaitable(filtered) else filtered

    async def _has_ended(self, state: ImmutableState) -> bool:
        if state.answer is not None:
            # A call of a built-in tool, such as the shell, is not among a message's tool calls.
            return all("call_id" not in item for item in bare_items(state.messages[-1:])[-1:])
        found = await self._run.call(lambda turn: turn.session.read_records([_ENDED]))
        return found.get(_ENDED) == state.messages[-1].id.encode()

    async def _past_result(self, state: ImmutableState) -> RunResult:
        """Return the answer that the session has, as a run that did nothing."""
        output: Any = state.answer
        if output is None and state.messages and state.messages[-1].tool_results:
            output = state.messages[-1].tool_results[-1].text
        schema: Any = self._agent.output_type
        if output is not None and schema not in (None, str):
            if not isinstance(schema, agents.AgentOutputSchemaBase):
                schema = agents.AgentOutputSchema(schema)
            with suppress(agents.ModelBehaviorError):  # Another agent gave it.
                output = schema.validate_json(output)
        return RunResult(
            input=await self._ledger.get_items(),
            new_items=[],
            raw_responses=[],
            final_output=output,
            input_guardrail_results=[],
            output_guardrail_results=[],
            tool_input_guardrail_results=[],
            tool_output_guardrail_results=[],
            context_wrapper=agents.RunContextWrapper(self._options.get("context")),
            _last_agent=self._agent,
        )


def _is_prompt(last: Sequence[Message], input: Input) -> bool:
    """Tell whether the transcript ends with this input, which the app has stored already."""
    if not last or last[0].role != "user" or last[0].tool_results:
        return False
    return input in (last[0].text, bare_items(last))


def _forget(state: AppState) -> None:
    state.delete_records([approvals.RECORD])
    approvals.close_stand_ins(state, unanswered_too=True)


def _note_end(state: AppState) -> None:
    if state.messages and state.messages[-1].tool_results:
        state.set_record(_ENDED, state.messages[-1].id.encode(), about=[])
