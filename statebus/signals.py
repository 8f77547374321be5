"""A blinker signal for each type of event.

``message_added.connect(fn, sender=bus)`` calls ``fn(sender, event=event)`` after the subscriptions
have had the event. The sender is the bus, or the bare `AppState`. Receivers are plain functions.
"""

from blinker import Namespace

_namespace = Namespace()

#: Returns the signal of any event type, such as a plugin's: ``signal("titler.titled")``.
signal = _namespace.signal

message_added = signal("message_added")
message_replaced = signal("message_replaced")
message_removed = signal("message_removed")
message_pinned = signal("message_pinned")
rewound = signal("rewound")
branch_switched = signal("branch_switched")
compacted = signal("compacted")
usage_reported = signal("usage_reported")
state_reset = signal("state_reset")
variable_changed = signal("variable_changed")
metadata_changed = signal("metadata_changed")
turn_started = signal("turn_started")
cancel_requested = signal("cancel_requested")
turn_ended = signal("turn_ended")
reply_started = signal("reply_started")
reply_delta = signal("reply_delta")
reply_dropped = signal("reply_dropped")
tool_status_changed = signal("tool_status_changed")
tool_started = signal("tool_started")
tool_executed = signal("tool_executed")
late_tool_result = signal("late_tool_result")
permissions_changed = signal("permissions_changed")
rule_added = signal("rule_added")
session_removed = signal("session_removed")
task_changed = signal("task_changed")
tool_context_changed = signal("tool_context_changed")
message_queued = signal("message_queued")
message_withdrawn = signal("message_withdrawn")
run_started = signal("run_started")
run_ended = signal("run_ended")
tool_progressed = signal("tool_progressed")
child_started = signal("child_started")
content_erased = signal("content_erased")
record_stored = signal("record_stored")
records_deleted = signal("records_deleted")
