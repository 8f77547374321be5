"""The one table of what each event means: how it is applied, checked and superseded.

An event that has no row, such as `ToolExecuted` or a plugin's own, changes nothing but ``seq``, and
a checkpoint skips it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from statebus import events
from statebus._model.data import BAD_SHAPE
from statebus._model.values import wrong_type
from statebus._state import (
    activity,
    branches,
    conversation,
    editing,
    inbox,
    kept,
    reply,
    runs,
    tasks,
    tools,
    turns,
    variables,
)
from statebus._state.buckets import Root
from statebus._state.checkpoint import CheckpointIndex as Index
from statebus.errors import InvalidValueError, StateBusError
from statebus.events import Event


class EventRule(NamedTuple):
    """``apply`` is the reducer. ``supersede`` tells a checkpoint which records are still needed.

    A reducer trusts what the event's command has checked. ``check`` repeats that for an event that
    comes from outside, and raises `ValueError`.
    """

    apply: Callable[[Root, Any], None]
    supersede: Callable[[Index, Any], None] = Index.keep
    check: Callable[[Root, Any], None] | None = None


RULES: dict[type[Event], EventRule] = {
    events.MessageAdded: EventRule(
        conversation.apply_added, Index.replace_own_deltas, conversation.check_added
    ),
    events.UsageReported: EventRule(conversation.apply_usage),
    events.MessageReplaced: EventRule(editing.apply_replaced, check=editing.check_replaced),
    events.MessageRemoved: EventRule(editing.apply_removed),
    events.MessagePinned: EventRule(editing.apply_pinned),
    events.Rewound: EventRule(editing.apply_rewound),
    events.BranchSwitched: EventRule(branches.apply_switched, check=branches.check_switched),
    events.Compacted: EventRule(editing.apply_compacted),
    events.ContentErased: EventRule(editing.apply_erased, Index.keep_through_reset),
    events.ReplyStarted: EventRule(reply.apply_started),
    events.ReplyDelta: EventRule(reply.apply_delta, Index.keep_until_reply_ends, reply.check_delta),
    events.ReplyDropped: EventRule(reply.apply_dropped, Index.replace_deltas),
    events.TurnStarted: EventRule(runs.apply_turn_started),
    events.CancelRequested: EventRule(turns.apply_cancel),
    events.TurnEnded: EventRule(runs.apply_turn_ended, Index.replace_all_progress),
    events.MessageQueued: EventRule(inbox.apply_queued, check=inbox.check_queued),
    events.MessageWithdrawn: EventRule(inbox.apply_withdrawn),
    events.RunStarted: EventRule(runs.apply_started),
    events.RunEnded: EventRule(runs.apply_ended),
    events.ToolProgressed: EventRule(activity.apply_progressed, Index.replace_progress),
    events.ChildStarted: EventRule(activity.apply_child_started),
    events.ToolStarted: EventRule(tools.apply_status),
    events.ToolStatusChanged: EventRule(runs.apply_call_moved, check=tools.check_status),
    events.PermissionsChanged: EventRule(runs.apply_rules_changed),
    events.RuleAdded: EventRule(runs.apply_rules_changed),
    events.TaskChanged: EventRule(tasks.apply_changed),
    events.VariableChanged: EventRule(variables.apply_changed, Index.replace_variable),
    events.MetadataChanged: EventRule(variables.apply_metadata, Index.replace_metadata),
    events.ToolContextChanged: EventRule(variables.apply_tool_context),
    events.RecordStored: EventRule(kept.apply_stored),
    events.RecordsDeleted: EventRule(kept.apply_deleted),
    events.StateReset: EventRule(variables.apply_reset, Index.replace_all_but_metadata),
}
reducer_for = {kind: rule.apply for kind, rule in RULES.items()}.get


def fold(root: Root, event: Event) -> None:
    """Apply an event that a command made, now or when it was stored."""
    reducer = reducer_for(type(event))
    if reducer is not None:
        reducer(root, event)
    root.seq = event.seq


def fold_next(root: Root, event: Event) -> None:
    """Apply an event that came from outside, checking that it continues this log."""
    if not isinstance(event, Event) or isinstance(event, events.SessionRemoved):
        raise wrong_type("event", "an Event of a log", event)
    if event.seq != root.seq + 1:
        raise InvalidValueError(f"the state is at seq {root.seq}, so event {event.seq} is not next")
    try:
        if (rule := RULES.get(type(event))) and rule.check:
            rule.check(root, event)
        fold(root, event)
    except (StateBusError, *BAD_SHAPE) as error:
        raise InvalidValueError(f"event {event.seq} does not fit the state: {error}") from None
    root.log_id = event.log_id


def index(checkpoint: Index, event: Event) -> None:
    """Tell a checkpoint of the log's next event."""
    if rule := RULES.get(type(event)):
        rule.supersede(checkpoint, event)
