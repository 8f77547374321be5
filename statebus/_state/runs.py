"""A run: the work of answering one sent message, over as many turns as that takes.

The log alone says whether a run needs a worker, so any process can pick it up.
"""

import itertools
from collections.abc import Iterator

from statebus._model.blocks import TextBlock
from statebus._model.message import Message
from statebus._state import calls, permissions, tools, turns
from statebus._state.base import Writer
from statebus._state.buckets import Entry, Root, Run
from statebus._state.hosted import user_speaks
from statebus.events import (
    PermissionsChanged,
    RuleAdded,
    RunEnded,
    RunStarted,
    ToolStatusChanged,
    TurnEnded,
    TurnStarted,
)

#: How the id of a worker's turn begins. Only those count for or against a run.
WORKER_TURN = "run-"
#: With these stop reasons, a provider asks to be sent its own reply again so that it can go on.
_PAUSES = ("pause_turn", "compaction")
_NO_RESULT = ("outcome_unknown", "interrupted", "not_run")


def apply_started(root: Root, event: RunStarted) -> None:
    first_turn = len(root.turns.used) - (root.turns.active is not None)
    root.inbox = root.inbox._replace(run=Run(event.message_id, first_turn))


def apply_ended(root: Root, event: RunEnded) -> None:
    root.inbox = root.inbox._replace(run=None)
    if root.turns.active is None:
        root.turns = root.turns._replace(outcome=event.outcome, error=event.error)


def apply_turn_started(root: Root, event: TurnStarted) -> None:
    turns.apply_started(root, event)
    if event.turn_id.startswith(WORKER_TURN):
        _note_answer(root, False)


def apply_call_moved(root: Root, event: ToolStatusChanged) -> None:
    tools.apply_status(root, event)
    if event.status == "allowed":
        _note_answer(root, True)


def apply_rules_changed(root: Root, event: PermissionsChanged | RuleAdded) -> None:
    """A new deny rule may answer a call that is asking."""
    if isinstance(event, RuleAdded):
        permissions.apply_rule_added(root, event)
    else:
        permissions.apply_changed(root, event)
    _note_answer(root, True)


def _note_answer(root: Root, has_answer: bool) -> None:
    if (run := root.inbox.run) is not None:
        root.inbox = root.inbox._replace(run=run._replace(has_answer=has_answer))


def apply_turn_ended(root: Root, event: TurnEnded) -> None:
    if (run := root.inbox.run) is not None and event.turn_id.startswith(WORKER_TURN):
        if made_progress(root) or event.outcome == "completed":
            run = run._replace(failures=0, crashes=0)
        elif event.outcome in ("error", "abandoned"):
            crashes = run.crashes + (event.outcome == "abandoned")
            run = run._replace(failures=run.failures + 1, crashes=crashes)
        root.inbox = root.inbox._replace(run=run._replace(errors=run.errors + bool(event.error)))
    turns.apply_ended(root, event)


def made_progress(root: Root) -> bool:
    """Whether the running turn has stored a tool's result, or a whole reply that was due.

    A reply that calls a tool counts only through its result, since the tool may be what crashes.
    """
    answer: Message | None = None
    for entry in _newest_first(root):
        message = entry.message
        if answer is not None and not _is_answer(message):
            return True
        if entry.seq < root.turns.since:
            break
        if any(result.error_type not in _NO_RESULT for result in message.tool_results):
            return True
        if is_paused(message):
            return True
        answer = message if _is_answer(message) else None
    return False


def need_of(root: Root) -> str | None:
    """Return "ready" if a worker should start a turn, and "held" if one might once this ends."""
    run = root.inbox.run
    if run is None and not root.inbox.queued:
        return None
    if root.turns.active is not None:
        return "held"
    if run is None or root.turns.outcome != "completed" or not awaits_answer(root):
        return "ready"
    # A framework may leave an approved call until the others have their answers too.
    return "ready" if run.has_answer and answered_calls(root) else None


def take_next(state: Writer) -> None:
    """Start the run of the next message."""
    message = state._root.inbox.queued[0].message
    for record in tools.open_calls(state._root, ("submitted",)):  # Their run has ended.
        turns.close_call(state, record.call, "interrupted")
    state._emit(RunStarted, message.id)
    turns.add_in_turn(state, message, must_keep=True)


def startable(root: Root) -> list[str]:
    """Return the keys of the calls that have not started, and wait for no answer."""
    records = tools.open_calls(root, tools.NOT_STARTED)
    return [record.call.key for record in records if calls.is_decided(root, record.call)]


def awaits_answer(root: Root) -> bool:
    """Whether a call waits on a person or an outside executor.

    Outside a run, a user who speaks again has given up on the executor.
    """
    entries, opener = root.conversation.entries, -1 if root.inbox.run else root.conversation.opener
    return any(
        record.status == "asking" or entries.place(record.message_id) > opener
        for record in tools.open_calls(root, tools.AWAITING)
    )


def answered_calls(root: Root) -> list[str]:
    """Return the keys of the calls that have had their answer, and have not started."""
    return [key for key in startable(root) if tools.find(root, key).status != "pending"]


def added_since(root: Root, seq: int) -> bool:
    """Whether the newest message is from after ``seq``."""
    return any(entry.seq > seq for entry in itertools.islice(_newest_first(root), 1))


def is_model_due(root: Root) -> bool:
    """Whether the transcript holds something that no finished answer has seen."""
    seen_from: int | None = None
    for entry in _newest_first(root):
        message = entry.message
        if seen_from is not None and entry.seq < seen_from:
            break
        if message.role == "user" and len(entry.answers) < blocks_to_read(message):
            return True
        if message.role == "assistant" and seen_from is None:
            if not _is_answer(message):
                return True
            seen_from = entry.began
    return False


def answer_of(root: Root) -> str | None:
    """Join the finished answer that ends the transcript with the replies that it continues."""
    messages = (entry.message for entry in _newest_first(root) if entry.message.role != "system")
    if (last := next(messages, None)) is None or not _is_answer(last):
        return None
    begun = itertools.takewhile(lambda m: m.role == "assistant" and not _is_answer(m), messages)
    return "".join(message.text for message in reversed([last, *begun]))


def steps_taken(root: Root) -> int:
    """Count the replies since the user last spoke, but for those that were cut before any call."""
    count = 0
    for entry in _newest_first(root):
        if user_speaks(entry.message):
            break
        if entry.message.role == "assistant":
            count += not entry.message.interrupted or bool(entry.message.tool_calls)
    return count


def blocks_to_read(message: Message) -> int:
    return sum(type(b) is not TextBlock or bool(b.text.strip()) for b in message.content)


def is_paused(message: Message) -> bool:
    return message.stop_reason in _PAUSES and not message.interrupted


def _is_answer(message: Message) -> bool:
    is_whole = message.role == "assistant" and not message.interrupted
    return is_whole and not message.tool_calls and not is_paused(message)


def _newest_first(root: Root) -> Iterator[Entry]:
    rows = root.conversation.entries.rows
    return map(rows.at, reversed(range(rows.size)))
