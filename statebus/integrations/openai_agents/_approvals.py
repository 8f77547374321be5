"""Runs that wait for a person: showing their questions, and giving the SDK the answers.

The SDK's state is kept in a record, and is used while the transcript is as it was.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agents import Agent, RunState

from statebus import AppState, ImmutableState, Message, ToolCall, ToolUseBlock
from statebus.errors import InvalidValueError, MisuseError
from statebus.integrations.kit import find_call
from statebus.integrations.openai_agents._history import STAND_IN, bare_items
from statebus.integrations.openai_agents._hooks import is_edited
from statebus.integrations.openai_agents._ledger import Ledger

RECORD = "openai_agents/state"


async def pause(ledger: Ledger, paused: RunState[Any]) -> None:
    """Keep the state of a run that was interrupted, and have the session wait for its answers."""
    await ledger.store_held()
    questions = paused.get_interruptions()
    try:
        # The state has each message as it was before the guards.
        data = None if ledger.is_redacted else json.dumps(_without_context(paused))
    except (TypeError, ValueError):  # It holds a value of the app's that is not JSON.
        data = None

    def keep(state: AppState) -> None:
        for question in questions:
            record = find_call(state, question.call_id or "")
            if record is None or (record.result is not None and _is_stand_in(state, record)):
                call = ToolUseBlock(question.name or "tool", id=question.call_id or "")
                call = call.with_arguments(question.arguments or "")
                state.add_message(Message.assistant(call, extra={STAND_IN: True}))
        if data is not None:
            with suppress(InvalidValueError):  # It is too large for a record.
                state.set_record(RECORD, f"{_digest(state.messages)}\n{data}".encode())

    await ledger.run.update(keep)
    for asked in [ledger.run.ask_tool(question.call_id or "") for question in questions]:
        await asked


def _without_context(paused: RunState[Any]) -> Any:
    """The app's context may hold keys and connections, and the later run is given it again.

    The SDK stores a mapping whatever the serializer, also in the state of each agent that waits
    as a tool.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() >= {"context", "context_meta", "approvals"}:
            return value | {"context": None, "context_meta": None}
        return {key: visit(item) for key, item in value.items()}

    return visit(paused.to_json(context_serializer=lambda _: {}))


async def restore(ledger: Ledger, agent: Agent[Any], context: object) -> RunState[Any] | None:
    """Return the kept state, unless it has been erased or the conversation has changed since."""
    state = await ledger.snapshot()
    if state.record_seq(RECORD) is None:
        return None
    found = await ledger.run.call(lambda turn: turn.session.read_records([RECORD]))
    digest, _, data = found[RECORD].decode().partition("\n")
    if digest != _digest(state.messages):
        return None
    override: Any = context
    return await RunState.from_string(agent, data, context_override=override)


def _digest(messages: Sequence[Message]) -> str:
    """Results that end the transcript are left out, because a denial adds one."""
    given = list(messages)
    while given and given[-1].tool_results:
        given.pop()
    return hashlib.sha256(repr(bare_items(given)).encode()).hexdigest()


async def answer(ledger: Ledger, paused: RunState[Any], *, approve: bool = True) -> set[str]:
    """Pass the session's answers to the SDK, and return the ids of the calls that had one.

    A call that has a result is never run again, whoever approves it.
    """
    state, answered = await ledger.snapshot(), set()
    for question in paused.get_interruptions():
        record = find_call(state, question.call_id or "")
        if record is None:
            continue
        is_stand_in = _is_stand_in(state, record)
        if record.status == "allowed":
            record = await ledger.run.check_tool(record.call.id) or record
            state = await ledger.snapshot()
        if record.result is None and is_edited(record, question.arguments):
            _refuse_edit(record, is_stand_in)
        if record.status == "asking":
            ledger.asked.add(record.call.id)
        elif record.status == "allowed" and approve:
            paused.approve(question)
            answered.add(record.call.id)
        elif record.result is not None and (record.result.is_error or not is_stand_in):
            paused.reject(question, rejection_message=record.result.text)
            answered.add(record.call.id)
            if not is_stand_in:
                await ledger.keep_result(state, record)
    return answered


def _refuse_edit(record: ToolCall, is_stand_in: bool) -> None:
    if is_stand_in and record.status != "allowed":
        return  # A guard changed only what is shown.
    advice = "deny it instead" if is_stand_in else "pass None as the input"
    raise MisuseError(
        f"the arguments of the call to {record.call.name!r} were edited, and this RunState has the "
        f"old ones; {advice}"
    )


def close_stand_ins(state: AppState, *, unanswered_too: bool) -> None:
    for call in state.pending_calls:
        record = state.tool_calls[call.key]
        if _is_stand_in(state, record) and (unanswered_too or record.status == "allowed"):
            state.finish_tool(call, "This no longer waits for an answer.")


def _is_stand_in(state: AppState | ImmutableState, record: ToolCall) -> bool:
    return STAND_IN in state.messages[state.index_of(record.message_id)].extra
