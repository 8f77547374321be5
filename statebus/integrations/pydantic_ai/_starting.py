"""Where a run starts: the stored history, made ready for the run's input or for none."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import DeferredToolResults, RunContext, ToolApproved, UserPromptNode
from pydantic_ai import messages as ai

from statebus import AppState, Message, StateBus, ToolUseBlock
from statebus.errors import RefusedError, ToolStateError
from statebus.integrations.kit import Link, abandon_call, find_call
from statebus.integrations.pydantic_ai._given import additions
from statebus.integrations.pydantic_ai._history import trailing_parts, unanswered
from statebus.integrations.pydantic_ai._internals import mark_paused, only_compacts, recall_tools
from statebus.integrations.pydantic_ai._views import CUT_OFF, pieces_of, plain, view_of
from statebus.integrations.pydantic_ai._writer import Writer

_GO_ON = "[Your reply was cut off. Continue from exactly where it stopped, and repeat nothing.]"


async def load(ctx: RunContext[Any], writer: Writer, link: Link) -> None:
    """Put the session's history in ``ctx.messages``, with whatever the given one adds to it."""
    given, stored, session_id = list(ctx.messages), await writer.read(), writer.run.session_id

    async def compare(bus: StateBus) -> list[ai.ModelMessage]:
        return additions(given, writer.history, partial(_guarded, bus, session_id), session_id)

    if given and (added := await link.call(compare)):
        for piece in [piece for message in added for piece in pieces_of(message)]:
            await writer.show([piece])
        await writer.save([*stored, *added])
        await writer.read()
    await _use(ctx, writer)
    recall_tools(ctx)


async def prepare(
    ctx: RunContext[Any], node: UserPromptNode[Any, Any], writer: Writer, link: Link
) -> bool:
    """Fit the run's input to the history. Return whether that has its answer already."""
    messages, waiting = ctx.messages, unanswered(ctx.messages)
    if node.user_prompt is not None and await _is_stored(node.user_prompt, writer, link):
        node.user_prompt = None
    if (results := node.deferred_tool_results) is not None:
        for call in await writer.run.update(partial(_approved, call_ids=waiting)):
            if call.id not in results.calls:
                results = node.deferred_tool_results = _with_approval(results, call)
        return False
    moves_on = node.user_prompt is not None or _user_has_spoken(messages, writer)
    if waiting and (moves_on or await writer.run.update(partial(_shares_ids, call_ids=waiting))):
        await writer.run.update(partial(_give_up, call_ids=waiting))
        await writer.read()
        await _use(ctx, writer)
        return False
    if node.user_prompt is not None or not messages or only_compacts(ctx):
        return False
    if waiting:
        for message in reversed(messages):
            if isinstance(message, ai.ModelResponse):
                break
            mark_paused(message)
        return False
    last = messages[-1]
    if isinstance(last, ai.ModelRequest):
        return any(map(_follows_output, last.parts))
    if last.state in CUT_OFF and last.text:
        note = ai.UserPromptPart(_GO_ON)
        writer.history.link(note, None)
        messages.append(ai.ModelRequest([note]))
    elif last.state in CUT_OFF:
        messages.pop()
    return last.state == "complete"


async def _use(ctx: RunContext[Any], writer: Writer) -> None:
    """Pydantic AI adds system prompts to an empty history only, so add them where they lack."""
    messages = ctx.messages
    messages[:] = writer.history.messages
    if not writer.history.needs_system_prompts or ctx.agent is None:
        return
    model: Any = ctx.model
    parts = await ctx.agent.system_prompt_parts(
        deps=ctx.deps, model=model, message_history=messages, prompt=ctx.prompt, usage=ctx.usage
    )
    if isinstance(first := messages[0], ai.ModelRequest):
        first.parts = [*parts, *first.parts]
    elif parts:
        messages.insert(0, ai.ModelRequest(parts))


async def _is_stored(prompt: str | Sequence[ai.UserContent], writer: Writer, link: Link) -> bool:
    """Whether the transcript ends with this prompt, as it does in a turn that the app began."""
    views = list(writer.history.views.values())
    view = view_of(ai.UserPromptPart(prompt))
    if not views or view is None or (last := views[-1].message).source.kind != "user":
        return False

    def is_same(view: Message) -> bool:
        return view.text == last.text if isinstance(prompt, str) else view.content == last.content

    async def is_same_once_guarded(bus: StateBus) -> bool:
        return is_same(_guarded(bus, writer.run.session_id, view))

    return is_same(view) or await link.call(is_same_once_guarded)


def _guarded(bus: StateBus, session_id: str, message: Message) -> Message:
    with suppress(RefusedError):
        return bus.guarded(session_id, message)
    return message


def _follows_output(part: ai.ModelRequestPart) -> bool:
    if not isinstance(part, ai.ToolReturnPart):
        return False
    return part.outcome == "skipped" or (part.tool_kind, part.outcome) == ("output", "success")


def _user_has_spoken(messages: Sequence[ai.ModelMessage], writer: Writer) -> bool:
    views = map(writer.history.view_of, trailing_parts(messages))
    return any(view and view.message.source.kind == "user" for view in views)


def _approved(state: AppState, call_ids: Sequence[str]) -> list[ToolUseBlock]:
    records = (find_call(state, call_id) for call_id in call_ids)
    return [record.call for record in records if record and record.status == "allowed"]


def _with_approval(results: DeferredToolResults, call: ToolUseBlock) -> DeferredToolResults:
    answer = results.approvals.get(call.id)
    edited = answer.override_args if isinstance(answer, ToolApproved) else None
    if edited is not None and plain(edited) != call.input:
        raise ToolStateError(
            f"call {call.id!r} was approved in the session with other arguments than override_args"
        )
    return replace(results, approvals={call.id: True} | results.approvals)


def _replies_of(state: AppState, call_ids: Sequence[str]) -> list[Message]:
    ids = {record.message_id for id in call_ids if (record := find_call(state, id))}
    return [state.messages[state.index_of(id)] for id in ids]


def _shares_ids(state: AppState, call_ids: Sequence[str]) -> bool:
    """Whether calls of their reply have the same id.

    Pydantic AI has refused to run such a reply. The history gives the calls different ids, under
    which no rule would find them.
    """
    calls = [call.id for reply in _replies_of(state, call_ids) for call in reply.tool_calls]
    return len(set(calls)) < len(calls)


def _give_up(state: AppState, call_ids: Sequence[str]) -> None:
    """Close the open calls of a reply that the run will not go on with."""
    for reply in _replies_of(state, call_ids):
        for call in reply.tool_calls:
            abandon_call(state, call)
