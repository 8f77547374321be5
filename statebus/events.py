"""The events that a session's log is made of.

A stored record lists an event's fields in the order given here. A new field therefore goes last,
with a default, and none is ever moved or removed.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from statebus._model.agent import Permissions, Task, ToolContext
from statebus._model.blocks import Block, ToolResultBlock, ToolUseBlock
from statebus._model.event import Event, UnknownEvent
from statebus._model.message import Message, Source
from statebus._model.usage import Usage

__all__ = [
    "CancelRequested",
    "Compacted",
    "Event",
    "LateToolResult",
    "MessageAdded",
    "MessagePinned",
    "MessageRemoved",
    "MessageReplaced",
    "MetadataChanged",
    "PermissionsChanged",
    "ReplyDelta",
    "ReplyDropped",
    "ReplyStarted",
    "Rewound",
    "StateReset",
    "TaskChanged",
    "ToolContextChanged",
    "ToolExecuted",
    "ToolStarted",
    "ToolStatusChanged",
    "TurnEnded",
    "TurnStarted",
    "UnknownEvent",
    "UsageReported",
    "VariableChanged",
]


@attrs.frozen(eq=False, repr=False)
class MessageAdded(Event):
    """``answers`` holds the key of the call that each of the message's results answers."""

    type = "message_added"
    message: Message
    tokens: int
    answers: tuple[str, ...] = ()


@attrs.frozen(eq=False, repr=False)
class MessageReplaced(Event):
    type = "message_replaced"
    message: Message
    tokens: int


@attrs.frozen(eq=False, repr=False)
class MessageRemoved(Event):
    type = "message_removed"
    message_id: str


@attrs.frozen(eq=False, repr=False)
class MessagePinned(Event):
    type = "message_pinned"
    message_id: str
    pinned: bool


@attrs.frozen(eq=False, repr=False)
class Rewound(Event):
    """The transcript was cut after ``message_id``, or before it if ``dropped``."""

    type = "rewound"
    message_id: str
    dropped: bool = False


@attrs.frozen(eq=False, repr=False)
class Compacted(Event):
    """In windows, ``summary`` stands for the messages up to and including ``through``."""

    type = "compacted"
    summary: Message
    tokens: int
    through: str
    keep_files: tuple[str, ...] = ()


@attrs.frozen(eq=False, repr=False)
class UsageReported(Event):
    """Usage that came with no message. A message's own is on its `MessageAdded`."""

    type = "usage_reported"
    usage: Usage


@attrs.frozen(eq=False, repr=False)
class StateReset(Event):
    type = "state_reset"


@attrs.frozen(eq=False, repr=False)
class VariableChanged(Event):
    """``turn_id`` is set on a variable that goes when that turn ends."""

    type = "variable_changed"
    key: str
    value: Any
    deleted: bool = False
    turn_id: str | None = None


@attrs.frozen(eq=False, repr=False)
class MetadataChanged(Event):
    """``metadata`` is all of the session's metadata, after the change."""

    type = "metadata_changed"
    metadata: Mapping[str, Any]


@attrs.frozen(eq=False, repr=False)
class TurnStarted(Event):
    type = "turn_started"
    turn_id: str


@attrs.frozen(eq=False, repr=False)
class CancelRequested(Event):
    type = "cancel_requested"
    turn_id: str


@attrs.frozen(eq=False, repr=False)
class TurnEnded(Event):
    """``outcome`` is completed, error, cancelled (by ``cancel()`` or a rewind), interrupted (its
    task was cancelled, or the bus closed) or abandoned (its holder had died).
    """

    type = "turn_ended"
    turn_id: str
    outcome: str
    error: str | None = None


@attrs.frozen(eq=False, repr=False)
class ReplyStarted(Event):
    """A draft begins. It ends with a `MessageAdded` of the same id, or with `ReplyDropped`.

    ``basis`` is the seq of the state that the model was shown, where that is known.
    """

    type = "reply_started"
    reply_id: str
    source: Source
    iteration: int
    basis: int | None = None


@attrs.frozen(eq=False, repr=False)
class ReplyDelta(Event):
    """A change to block ``index`` of the draft, which is a new block if it is one past the last.

    ``kind`` text, thinking or arguments appends ``text``. ``kind`` call puts an unfinished call
    there, and block a finished ``block``. ``kind`` usage replaces the draft's ``usage``.
    """

    type = "reply_delta"
    reply_id: str
    index: int
    kind: str
    text: str = ""
    block: Block | None = None
    usage: Usage | None = None


@attrs.frozen(eq=False, repr=False)
class ReplyDropped(Event):
    """The draft ended with nothing to keep."""

    type = "reply_dropped"
    reply_id: str


@attrs.frozen(eq=False, repr=False)
class ToolStatusChanged(Event):
    """A call is now asking, allowed or submitted."""

    type = "tool_status_changed"
    call: ToolUseBlock
    status: str


@attrs.frozen(eq=False, repr=False)
class ToolStarted(Event):
    type = "tool_started"
    call: ToolUseBlock


@attrs.frozen(eq=False, repr=False)
class ToolExecuted(Event):
    """A call has its result. ``duration`` is in seconds, and 0 if statebus never saw it start."""

    type = "tool_executed"
    call: ToolUseBlock
    result: ToolResultBlock
    duration: float


@attrs.frozen(eq=False, repr=False)
class LateToolResult(Event):
    """A result that came after its call was closed. It is not in the transcript."""

    type = "late_tool_result"
    call: ToolUseBlock
    result: ToolResultBlock


@attrs.frozen(eq=False, repr=False)
class PermissionsChanged(Event):
    type = "permissions_changed"
    permissions: Permissions


@attrs.frozen(eq=False, repr=False)
class TaskChanged(Event):
    type = "task_changed"
    task: Task
    deleted: bool = False


@attrs.frozen(eq=False, repr=False)
class ToolContextChanged(Event):
    type = "tool_context_changed"
    context: ToolContext
