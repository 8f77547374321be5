"""The events that a session's log is made of.

A stored record lists an event's fields in the order given here. A new field therefore goes last,
with a default, and none is ever moved or removed.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from statebus._model.agent import Permissions, Rule, Task, ToolContext
from statebus._model.blocks import Block, ToolResultBlock, ToolUseBlock
from statebus._model.event import Event, Notice, UnknownEvent
from statebus._model.message import Message, Source
from statebus._model.usage import Usage

__all__ = [
    "BranchSwitched",
    "CancelRequested",
    "ChildStarted",
    "Compacted",
    "ContentErased",
    "Event",
    "LateToolResult",
    "MessageAdded",
    "MessagePinned",
    "MessageQueued",
    "MessageRemoved",
    "MessageReplaced",
    "MessageWithdrawn",
    "MetadataChanged",
    "PermissionsChanged",
    "RecordStored",
    "RecordsDeleted",
    "ReplyDelta",
    "ReplyDropped",
    "ReplyStarted",
    "Rewound",
    "RuleAdded",
    "RunEnded",
    "RunStarted",
    "SessionRemoved",
    "StateReset",
    "TaskChanged",
    "ToolContextChanged",
    "ToolExecuted",
    "ToolProgressed",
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

    @property
    def spent(self) -> Usage | None:
        return self.message.usage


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
class BranchSwitched(Event):
    """The transcript was cut behind ``after``, or at its start, and goes on with earlier messages.

    ``message_id`` is among those. They come back with no `MessageAdded`, so read them in the state.
    """

    type = "branch_switched"
    message_id: str
    after: str | None


@attrs.frozen(eq=False, repr=False)
class Compacted(Event):
    """In windows, ``summary`` stands for the messages up to and including ``through``."""

    type = "compacted"
    summary: Message
    tokens: int
    through: str
    keep_files: tuple[str, ...] = ()

    @property
    def spent(self) -> Usage | None:
        return self.summary.usage


@attrs.frozen(eq=False, repr=False)
class UsageReported(Event):
    """Usage that came with no message. A message's own is on its `MessageAdded`."""

    type = "usage_reported"
    usage: Usage

    @property
    def spent(self) -> Usage | None:
        return self.usage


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
class MessageQueued(Event):
    """A message was sent. It is in the inbox until a `MessageAdded` of the same id."""

    type = "message_queued"
    message: Message
    mode: str


@attrs.frozen(eq=False, repr=False)
class MessageWithdrawn(Event):
    type = "message_withdrawn"
    message_id: str


@attrs.frozen(eq=False, repr=False)
class RunStarted(Event):
    """A sent message has been taken up, or its answer is to be regenerated, in one turn or more."""

    type = "run_started"
    message_id: str


@attrs.frozen(eq=False, repr=False)
class RunEnded(Event):
    """``outcome`` is completed, cancelled or error. No worker goes on with the run after this."""

    type = "run_ended"
    message_id: str
    outcome: str
    error: str | None = None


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
    task was cancelled, or its bus or worker closed) or abandoned (its holder had died).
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
    """If a ``retry_safe`` tool is cut off, its call becomes allowed again instead of finished."""

    type = "tool_started"
    call: ToolUseBlock
    retry_safe: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        ToolStarted.__init__(self, **state)  # Release 1.0 pickled fewer fields.


@attrs.frozen(eq=False, repr=False)
class ToolProgressed(Event):
    """``text`` replaces what the running tool reported before. No model is sent it."""

    type = "tool_progressed"
    call_key: str
    text: str


@attrs.frozen(eq=False, repr=False)
class ChildStarted(Event):
    """A tool has a session of its own, for a sub-agent."""

    type = "child_started"
    call_key: str
    child_id: str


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
class RuleAdded(Event):
    """A remembered answer. It stands for `PermissionsChanged` once the rules are many or long."""

    type = "rule_added"
    rule: Rule


@attrs.frozen(eq=False, repr=False)
class TaskChanged(Event):
    type = "task_changed"
    task: Task
    deleted: bool = False


@attrs.frozen(eq=False, repr=False)
class ToolContextChanged(Event):
    type = "tool_context_changed"
    context: ToolContext


@attrs.frozen(eq=False, repr=False)
class RecordStored(Event):
    """A framework's own bytes. In a feed ``value`` is None, and once purged ``key`` is empty."""

    type = "record_stored"
    key: str
    value: bytes | None = attrs.field(repr=False)
    about: tuple[str, ...] | None = None


@attrs.frozen(eq=False, repr=False)
class RecordsDeleted(Event):
    type = "records_deleted"
    keys: tuple[str, ...]


@attrs.frozen(eq=False, repr=False)
class ContentErased(Notice):
    """Earlier events, from ``first_seq`` on, have lost the content of these messages and summaries.

    This notice is in the log. Whoever keeps a copy reads those events again. No message that began
    after ``last_seq`` was chosen, although one may have the same id. With no ``message_ids``, only
    records were purged.
    """

    type = "content_erased"
    message_ids: tuple[str, ...]
    first_seq: int
    last_seq: int


@attrs.frozen(eq=False, repr=False)
class SessionRemoved(Notice):
    """A log that ended at ``seq`` is gone. ``reason`` is deleted or expired.

    ``missed`` counts its last events, of any type, that a durable subscriber will never hear.
    """

    type = "session_removed"
    reason: str
    missed: int = 0

    @property
    def cursor(self) -> str:
        """It lies one past the log's last event, so that the two never share a key."""
        return f"{self.log_id}.{self.seq + 1}"

    @classmethod
    def _now(cls, id: str, log_id: str, seq: int, reason: str, missed: int = 0) -> "SessionRemoved":
        return cls(reason, missed, session_id=id, log_id=log_id, seq=seq, at=datetime.now(UTC))
