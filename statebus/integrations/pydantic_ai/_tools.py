"""Tool calls: their starts, the session's permission rules, approvals and outside results."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import anyio
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolFailed,
)
from pydantic_ai import messages as ai

from statebus import AppState, ToolCall, thaw
from statebus.integrations.kit import find_call
from statebus.integrations.pydantic_ai._internals import can_pause
from statebus.integrations.pydantic_ai._records import PREFIX
from statebus.integrations.pydantic_ai._views import content_of, plain
from statebus.integrations.pydantic_ai._writer import Writer

_WAITING = ("asking", "submitted")
_UNDECIDED = ("pending", "asking")


class Tools:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._run = writer.run
        self._is_asking_others = False

    async def execute(
        self,
        ctx: RunContext[Any],
        call: ai.ToolCallPart,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        """Run a tool, unless the session has its result or has it waiting."""
        call_id, approved = call.tool_call_id, ctx.tool_call_approved
        given = plain(call.args_as_dict())
        record = await self._find(call_id)
        # A tool that deferred itself in an earlier run is not run again to learn that.
        if record and record.status == "submitted":
            return await self._defer(ctx, call, CallDeferred(await self._metadata(record)))
        if record and record.status in ("asking", "allowed") and not approved:
            raise ApprovalRequired(await self._metadata(record))
        if approved and record and record.status in _UNDECIDED and record.call.input != given:
            await self._approve_edit(call_id, given)
        if record := await self._run.start_tool(call_id, approved=approved):
            if record.status == "finished":
                return await self._replay(record)
            if record.status != "running":
                await _stop(ctx)
            await self._writer.follow_edit(record.message_id)
            if record.call.input != given:
                args = await _validated(ctx, replace(call, args=thaw(record.call.input)))
        try:
            return await handler(args)
        except CallDeferred as deferral:
            return await self._defer(ctx, call, deferral)

    async def answer(
        self, ctx: RunContext[Any], requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Return the session's answers. A run that cannot end without the others waits for them."""
        if self._is_asking_others:
            return None
        await self._check_outside(ctx, requests)
        results = await self._results(requests, await self.ask(requests))
        if (rest := requests.remaining(results)) and not can_pause(ctx):
            results.update(await self._ask_other_handlers(ctx, rest))
            if rest := requests.remaining(results):
                ids = [call.tool_call_id for call in (*rest.approvals, *rest.calls)]
                results.update(await self._results(rest, await self._wait(ctx, ids)))
        return results if results.approvals or results.calls else None

    async def ask(self, requests: DeferredToolRequests) -> list[ToolCall]:
        """Show that these calls wait, and return where each stands."""
        records = []
        for call in (*requests.approvals, *requests.calls):
            record = await self._find(call.tool_call_id)
            if record and record.status not in ("submitted", "finished"):
                if metadata := requests.metadata.get(call.tool_call_id):
                    await self._keep_metadata(record, metadata)
                record = await self._run.ask_tool(call.tool_call_id, outside=call in requests.calls)
            records += [record] if record else []
        return records

    async def _approve_edit(self, call_id: str, arguments: dict[str, Any]) -> None:
        """Only a call that asks can be approved, and one of an imported history has not asked."""
        record = await self._run.ask_tool(call_id)
        if record and record.status == "asking":
            key = record.call.key
            await self._run.update(lambda state: state.approve(key, input=arguments))

    async def _check_outside(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> None:
        """Apply the rules to calls of external tools, which never pass through `execute`."""
        checks = [self._run.check_tool(call.tool_call_id) for call in requests.calls]
        for call, check in zip(requests.calls, checks, strict=True):
            if (record := await check) and record.status == "asking":
                await _stop(ctx)
            if record and record.status == "allowed":
                await self._writer.follow_edit(record.message_id)
                if record.call.input != plain(call.args_as_dict()):
                    call.args = thaw(record.call.input)
                if call.tool_call_id in requests.validated_args:
                    requests.validated_args[call.tool_call_id] = thaw(record.call.input)

    async def _results(
        self, requests: DeferredToolRequests, records: list[ToolCall]
    ) -> DeferredToolResults:
        results = DeferredToolResults()
        approvals = {call.tool_call_id: call for call in requests.approvals}
        for record in records:
            call_id, call = record.call.id, approvals.get(record.call.id)
            if call and record.outcome == "denied" and record.result:
                results.approvals[call_id] = ToolDenied(record.result.text)
            elif call and record.status != "asking":  # `execute` sees to the other statuses.
                is_edited = record.call.input != plain(call.args_as_dict())
                edited = thaw(record.call.input) if is_edited else None
                results.approvals[call_id] = ToolApproved(override_args=edited)
            elif record.result:
                failure = ToolFailed(record.result.text) if record.result.is_error else None
                results.calls[call_id] = failure or await self._replay(record)
        return results

    async def _ask_other_handlers(
        self, ctx: RunContext[Any], requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """The agent's own handlers come after this one, and would never be reached otherwise."""
        assert ctx.tool_manager is not None
        self._is_asking_others = True
        try:
            results = await ctx.tool_manager.resolve_deferred_tool_calls(requests)
        finally:
            self._is_asking_others = False
        return results or DeferredToolResults()

    async def _defer(self, ctx: RunContext[Any], call: ai.ToolCallPart, why: CallDeferred) -> Any:
        """Handlers are asked once a step, so an approved call that defers may have to wait here."""
        if can_pause(ctx) or not ctx.tool_call_approved:
            raise why
        if not await self.ask(DeferredToolRequests(calls=[call])):
            raise why
        (record,) = await self._wait(ctx, [call.tool_call_id])
        return await self._replay(record)

    async def _wait(self, ctx: RunContext[Any], call_ids: list[str]) -> list[ToolCall]:
        records = await self._run.wait_tools(call_ids)
        if self._run.stopped or any(record.status in _WAITING for record in records):
            await _stop(ctx)
        return records

    async def _replay(self, record: ToolCall) -> Any:
        """Give the result that a call has in the session as its tool would have."""
        result = record.result
        assert result is not None
        if record.outcome == "denied":
            return ToolDenied(result.text)
        if result.is_error:
            raise ToolFailed(result.text)
        view = await self._writer.stored(record.result_message_id or "")
        loaded = (
            [it for it in view.tool_results if it.tool_use_id == record.call.id] if view else []
        )
        return content_of(loaded[0] if loaded else result)

    async def _find(self, call_id: str) -> ToolCall | None:
        return await self._run.update(lambda state: find_call(state, call_id))

    async def _keep_metadata(self, record: ToolCall, metadata: Mapping[str, Any]) -> None:
        key, value = _metadata_key(record), json.dumps(plain(metadata)).encode()

        def keep(state: AppState) -> None:
            state.set_record(key, value, about=[record.message_id])

        await self._run.update(keep)

    async def _metadata(self, record: ToolCall) -> Any:
        key = _metadata_key(record)
        found = await self._run.call(lambda turn: turn.session.read_records([key]))
        return json.loads(found[key]) if found else None


def _metadata_key(record: ToolCall) -> str:
    return f"{PREFIX}deferred/{record.call.key}"


async def _validated(ctx: RunContext[Any], call: ai.ToolCallPart) -> dict[str, Any]:
    assert ctx.tool_manager is not None
    validated = await ctx.tool_manager.validate_tool_call(call, approved=ctx.tool_call_approved)
    if problem := validated.validation_error or validated.deferral:
        raise problem
    return validated.validated_args or {}


async def _stop(ctx: RunContext[Any]) -> NoReturn:
    ctx.cancel()
    await anyio.sleep_forever()
    raise AssertionError("a cancelled run went on")
