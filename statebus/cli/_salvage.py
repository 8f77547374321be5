"""Making a sound log of the events that are left of a damaged one."""

import itertools
import os
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from statebus import (
    FileBlock,
    ImmutableState,
    Message,
    StateBus,
    TextBlock,
    ToolResultBlock,
    estimate_tokens,
)
from statebus.cli._attachments import FIELDS, files_in
from statebus.errors import InvalidValueError
from statebus.events import (
    ContentErased,
    Event,
    MessageAdded,
    MessageWithdrawn,
    ReplyStarted,
    RunEnded,
    ToolExecuted,
    TurnEnded,
)


async def salvage(
    bus: StateBus, session_id: str, events: Iterable[Event], lost: Collection[str]
) -> str | None:
    """Store the events that still fit as a new session, and return its id, unless none does.

    ``lost`` has the ids of the attachments that cannot be read.
    """
    new_id = await _free_id(bus, f"{session_id:.240}-salvaged")
    log_id, state = os.urandom(8).hex(), ImmutableState(new_id)
    kept: list[Event] = []

    def keep(candidates: list[Event], at: datetime) -> None:
        nonlocal state
        for candidate in candidates:
            event = candidate.replace(session_id=new_id, log_id=log_id, seq=state.seq + 1, at=at)
            try:
                state = state.apply(event)
            except InvalidValueError:
                continue  # It was about something that is lost.
            kept.append(event)

    for original in events:
        keep(_mended(_without_files(original, lost), state), original.at)
    keep(_calling_off(state), datetime.now(UTC))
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


def _calling_off(state: ImmutableState) -> list[Event]:
    """End the run and empty the inbox. A worker could repeat a tool whose record is lost."""
    ending = [] if state.run_id is None else [RunEnded(state.run_id, "cancelled")]
    return [*(MessageWithdrawn(message.id) for message in state.inbox), *ending]


def _mended(event: Event, state: ImmutableState) -> list[Event]:
    """Make up for a lost record, where this event shows what it held."""
    calls = state.tool_calls
    if isinstance(event, ContentErased):  # Its seqs are the old log's.
        return [event.replace(first_seq=1, last_seq=0)]
    if isinstance(event, MessageAdded) and not all(key in calls for key in event.answers):
        return [_without_lost_calls(event, state)]
    if isinstance(event, ToolExecuted):
        if event.call.key not in calls:
            return []
        if calls[event.call.key].result is None:
            return [_added(Message.user(event.result, timestamp=event.at), event.call.key), event]
    if isinstance(event, ReplyStarted):
        return [*(_added(m) for m in state.inbox if m.id == state.run_id), event]
    if isinstance(event, TurnEnded) and state.draft is not None:
        said = [block for block in state.draft.content if isinstance(block, TextBlock)]
        return [_added(state.draft.replace(content=said, interrupted=True)), event]
    return [event]


def _without_files(event: Event, lost: Collection[str]) -> Event:
    """Put a note in the place of each attachment that is lost."""

    def noted(value: object) -> object:
        if isinstance(value, FileBlock) and value.id in lost:
            return TextBlock(f"[The file {value.name or value.id} is no longer available.]")
        if isinstance(value, Message | ToolResultBlock) and not isinstance(value.content, str):
            return value.replace(content=[noted(block) for block in value.content])
        return value

    if not any(id in lost for id in files_in([event])):
        return event
    return event.replace(**{n: noted(getattr(event, n)) for n in FIELDS if hasattr(event, n)})


def _without_lost_calls(event: MessageAdded, state: ImmutableState) -> MessageAdded:
    """No provider takes a result with no call, so that becomes text."""
    answers = iter(event.answers)
    content = [
        TextBlock(f"Result of {block.tool_use_id:.80}:\n{block.text}")
        if isinstance(block, ToolResultBlock) and next(answers, "") not in state.tool_calls
        else block
        for block in event.message.content
    ]
    still = event.message.replace(content=content, source=None).attachments
    content += [file for file in event.message.attachments if file not in still]
    message = event.message.replace(content=content, source=None)
    return _added(message, *(key for key in event.answers if key in state.tool_calls))


def _added(message: Message, *answers: str) -> MessageAdded:
    return MessageAdded(message, estimate_tokens(message), answers)
