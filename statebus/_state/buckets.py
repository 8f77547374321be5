"""The data of a state: one immutable bucket for each concern, under one small mutable root.

Applying an event swaps buckets in the root. A snapshot is a copy of the root alone, and a rollback
is dropping one, so neither depends on how much the buckets hold.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import attrs

from statebus._model.agent import Permissions, Task, ToolContext
from statebus._model.blocks import Block, ToolResultBlock, ToolUseBlock
from statebus._model.message import Message, Source
from statebus._model.usage import Usage
from statebus._model.values import EMPTY
from statebus._state.table import NO_ROWS, Table


class Entry(NamedTuple):
    """A message in the transcript. It was added at ``seq``; a reply ``began`` before that."""

    id: str
    message: Message
    tokens: int
    seq: int
    began: int
    answers: tuple[str, ...]


@attrs.define(weakref_slot=False, repr=False, unsafe_hash=False)
class Conversation:
    """``opener`` is the index of the user message that opened the latest turn, or -1.

    Every append makes one, so for speed it is not frozen. Change only a fresh `holding`.
    """

    entries: Table[Entry] = NO_ROWS
    turns: int = 0
    opener: int = -1
    user_tokens: int = 0
    assistant_tokens: int = 0
    system_tokens: int = 0

    def holding(self, entries: Table[Entry]) -> "Conversation":
        new = object.__new__(Conversation)
        new.entries = entries
        new.turns = self.turns
        new.opener = self.opener
        new.user_tokens = self.user_tokens
        new.assistant_tokens = self.assistant_tokens
        new.system_tokens = self.system_tokens
        return new

    @property
    def tokens(self) -> int:
        return self.user_tokens + self.assistant_tokens + self.system_tokens

    def tokens_by_role(self) -> dict[str, int]:
        return {
            "user": self.user_tokens,
            "assistant": self.assistant_tokens,
            "system": self.system_tokens,
        }


class Summary(NamedTuple):
    """Made at ``seq``, it stands for the entries up to seq ``through``, of ``covered`` tokens."""

    message: Message
    tokens: int
    seq: int
    through: int
    covered: int


class Edits(NamedTuple):
    """What was done to the transcript other than adding to it.

    ``revision`` is the seq of the latest such change. Entries from seq ``touched[0]`` to
    ``touched[1]`` may have been written after a past that has changed since. ``cleared`` is the
    seq at which the file cache was last cleared, and the paths that were spared.
    ``compactions`` has the ids of the messages that were added with a provider's own summary.
    ``erased`` is the seq of the latest erasure.
    """

    revision: int = 0
    pins: frozenset[str] = frozenset()
    summaries: tuple[Summary, ...] = ()
    touched: tuple[int, int] | None = None
    cleared: tuple[int, tuple[str, ...]] = (0, ())
    compactions: tuple[str, ...] = ()
    erased: int = 0


class Spend(NamedTuple):
    total: Usage = Usage()
    context_size: int | None = None


class Draft(NamedTuple):
    id: str
    source: Source
    at: datetime
    seq: int
    blocks: tuple[Block, ...] = ()
    unfinished: frozenset[int] = frozenset()
    usage: Usage | None = None


class Turns(NamedTuple):
    active: str | None = None
    since: int = 0
    cancelling: bool = False
    iteration: int = 0
    outcome: str | None = None
    error: str | None = None
    used: Table[tuple[str, None]] = NO_ROWS


_OUTCOMES = {name: name for name in ("timeout", "denied", "interrupted", "not_run")}
_OUTCOMES["outcome_unknown"] = "unknown"


class ToolCall(NamedTuple):
    """A call and its ``status``: pending, asking, allowed, running, submitted or finished."""

    call: ToolUseBlock
    message_id: str
    status: str = "pending"
    started_at: datetime | None = None
    result: ToolResultBlock | None = None
    result_message_id: str | None = None

    @property
    def outcome(self) -> str | None:
        """Once finished: success, error, timeout, denied, interrupted, not_run or unknown."""
        if self.result is None:
            return None
        if not self.result.is_error:
            return "success"
        return _OUTCOMES.get(self.result.error_type or "", "error")


class Tools(NamedTuple):
    """Every call by key, and the keys of those that the transcript does not answer, with places."""

    calls: Table[tuple[str, ToolCall]] = NO_ROWS
    open: Table[tuple[str, tuple[int, int]]] = NO_ROWS


class Branch(NamedTuple):
    """Entries that were cut off from behind the one at seq ``after``, or from the start if 0."""

    after: int
    entries: tuple[Entry, ...]
    calls: tuple[tuple[str, ToolCall], ...]
    summaries: tuple[Summary, ...]
    pins: frozenset[str]


class Activity(NamedTuple):
    """Tables by call key. ``progress`` and the keys that are ``retry_safe`` last for one turn."""

    retry_safe: frozenset[str] = frozenset()
    progress: Table[tuple[str, str]] = NO_ROWS
    children: Table[tuple[str, str]] = NO_ROWS


class Queued(NamedTuple):
    message: Message
    mode: str


class Run(NamedTuple):
    """``failures`` counts the turns that have failed since any progress, ``crashes`` among them.

    ``errors`` counts all the turns that have raised. ``first_turn`` is its place in `Turns.used`.
    ``has_answer`` says that a call was allowed, or the rules changed, since a worker began a turn.
    """

    message_id: str
    first_turn: int
    failures: int = 0
    crashes: int = 0
    errors: int = 0
    has_answer: bool = False


class Inbox(NamedTuple):
    """The messages that wait, the ids of all that were ever sent, and the unfinished run."""

    queued: tuple[Queued, ...] = ()
    sent: Table[tuple[str, None]] = NO_ROWS
    run: Run | None = None

    def get(self, message_id: str) -> Message | None:
        return next((item.message for item in self.queued if item.message.id == message_id), None)

    def without(self, message_id: str) -> "Inbox":
        return self._replace(queued=tuple(q for q in self.queued if q.message.id != message_id))


NO_INBOX = Inbox()


@attrs.define(weakref_slot=False, getstate_setstate=False)
class Root:
    session_id: str
    log_id: str = attrs.field(default="", eq=False)
    seq: int = 0
    metadata: Mapping[str, Any] = EMPTY
    conversation: Conversation = Conversation()
    edits: Edits = Edits()
    spend: Spend = Spend()
    draft: Draft | None = None
    turns: Turns = Turns()
    tools: Tools = Tools()
    permissions: Permissions = Permissions()
    tasks: Table[tuple[str, Task]] = NO_ROWS
    variables: Table[tuple[str, Any]] = NO_ROWS
    turn_variables: frozenset[str] = frozenset()
    tool_context: ToolContext = ToolContext()
    inbox: Inbox = NO_INBOX
    activity: Activity = Activity()
    #: The seq at which each record was last written.
    records: Table[tuple[str, int]] = NO_ROWS
    #: By their ``after``, as text. Release 1.0 kept none, so they take no part in equality.
    branches: Table[tuple[str, tuple[Branch, ...]]] = attrs.field(default=NO_ROWS, eq=False)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Root.__init__(self, **state)  # What an earlier release pickled lacks the newer buckets.

    def copy(self) -> "Root":
        new = object.__new__(Root)
        new.session_id = self.session_id
        new.log_id = self.log_id
        new.seq = self.seq
        new.metadata = self.metadata
        new.conversation = self.conversation
        new.edits = self.edits
        new.spend = self.spend
        new.draft = self.draft
        new.turns = self.turns
        new.tools = self.tools
        new.permissions = self.permissions
        new.tasks = self.tasks
        new.variables = self.variables
        new.turn_variables = self.turn_variables
        new.tool_context = self.tool_context
        new.inbox = self.inbox
        new.activity = self.activity
        new.records = self.records
        new.branches = self.branches
        return new
