"""Making a sound log of the events that are left of a damaged one."""

import itertools
import os
from collections.abc import Iterable

from statebus import ImmutableState, Message, StateBus, TextBlock, ToolResultBlock, estimate_tokens
from statebus.errors import InvalidValueError
from statebus.events import Event, MessageAdded, ToolExecuted, TurnEnded


async def salvage(bus: StateBus, session_id: str, events: Iterable[Event]) -> str | None:
    """Store the events that still fit as a new session, and return its id, unless none does."""
    new_id = await _free_id(bus, f"{session_id:.240}-salvaged")
    log_id, state, kept = os.urandom(8).hex(), ImmutableState(new_id), []
    for original in events:
        for event in _mended(original, state):
            event = event.replace(
                session_id=new_id, log_id=log_id, seq=state.seq + 1, at=original.at
            )
            try:
                state = state.apply(event)
            except InvalidValueError:
                continue  # It was about something that is lost.
            kept.append(event)
    if not kept:
        return None
    session = bus.session(new_id)
    await session.restore(kept)
    await session.recover()
    await session.set_metadata(salvaged_from=session_id)
    return new_id


async def _free_id(bus: StateBus, stem: str) -> str:
    numbers = itertools.count(2)
    candidate = stem
    while await bus.session(candidate).info() is not None:
        candidate = f"{stem}-{next(numbers)}"
    return candidate


def _mended(event: Event, state: ImmutableState) -> list[Event]:
    """Make up for a lost record, where this event shows what it held."""
    calls = state.tool_calls
    if isinstance(event, MessageAdded) and not all(key in calls for key in event.answers):
        return [_without_lost_calls(event, state)]
    if isinstance(event, ToolExecuted):
        if event.call.key not in calls:
            return []
        if calls[event.call.key].result is None:
            return [_added(Message.user(event.result, timestamp=event.at), event.call.key), event]
    if isinstance(event, TurnEnded) and state.draft is not None:
        said = [block for block in state.draft.content if isinstance(block, TextBlock)]
        return [_added(state.draft.replace(content=said, interrupted=True)), event]
    return [event]


def _without_lost_calls(event: MessageAdded, state: ImmutableState) -> MessageAdded:
    """No provider takes a result with no call, so that becomes text."""
    answers = iter(event.answers)
    content = [
        TextBlock(f"Result of {block.tool_use_id:.80}:\n{block.text}")
        if isinstance(block, ToolResultBlock) and next(answers, "") not in state.tool_calls
        else block
        for block in event.message.content
    ]
    message = event.message.replace(content=content, source=None)
    return _added(message, *(key for key in event.answers if key in state.tool_calls))


def _added(message: Message, *answers: str) -> MessageAdded:
    return MessageAdded(message, estimate_tokens(message), answers)
