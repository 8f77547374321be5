"""The transcript: adding messages, and the counts that follow from them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from statebus._model.blocks import TextBlock, ToolResultBlock
from statebus._model.building import builder
from statebus._model.message import Message
from statebus._model.tokens import estimate_tokens
from statebus._model.usage import Usage
from statebus._model.values import wrong_type
from statebus._state import tools
from statebus._state.base import Reader, Writer
from statebus._state.buckets import NO_INBOX, Conversation, Entry, Root, Spend
from statebus._state.hosted import is_compaction
from statebus._state.views import Transcript
from statebus.errors import DuplicateMessageError, NotFoundError
from statebus.events import MessageAdded, ToolExecuted, UsageReported

#: Builds a named tuple in a third of the time that calling its class takes.
_make = tuple.__new__
_now = datetime.now


def opens_turn(message: Message) -> bool:
    """Whether this is a user message that holds more than tool results."""
    if message.role == "user":
        for block in message.content:
            if type(block) is not ToolResultBlock:
                return True
        return message.erased and not message.content
    return False


def count(conversation: Conversation, entry: Entry, sign: int, is_plain: bool = False) -> bool:
    """Count an entry in or out of a fresh conversation. Returns whether it opens a turn.

    ``is_plain`` says that its message is known to be one text block, which saves a look.
    """
    message, tokens = entry.message, sign * entry.tokens
    if message.role == "user":
        conversation.user_tokens += tokens
        if is_plain or opens_turn(message):
            conversation.turns += sign
            return True
    elif message.role == "assistant":
        conversation.assistant_tokens += tokens
    else:
        conversation.system_tokens += tokens
    return False


def place_of(root: Root, message_id: str) -> int:
    if not isinstance(message_id, str):
        raise wrong_type("message_id", "a message's id", message_id)
    place = root.conversation.entries.place(message_id)
    if place < 0:
        raise NotFoundError(f"session {root.session_id!r} has no message {message_id!r:.300}")
    return place


def entry_of(root: Root, message_id: str) -> Entry:
    return root.conversation.entries.rows.at(place_of(root, message_id))


def apply_added(root: Root, event: MessageAdded) -> None:
    message, seq = event.message, event.seq
    began = seq
    if root.draft is not None and root.draft.id == message.id:
        began, root.draft = root.draft.seq, None
    if root.inbox is not NO_INBOX and root.inbox.get(message.id):
        root.inbox = root.inbox.without(message.id)
    old = root.conversation
    entry = _make(Entry, (message.id, message, event.tokens, seq, began, event.answers))
    new = root.conversation = old.holding(old.entries.add(entry))
    is_plain = len(message.content) == 1 and type(message.content[0]) is TextBlock
    if count(new, entry, 1, is_plain):
        new.opener = old.entries.rows.size
    if not is_plain:
        tools.entered(root, entry)
        if any(map(is_compaction, message.content)):
            root.edits = root.edits._replace(compactions=(*root.edits.compactions, message.id))
    if message.usage is not None:
        _spend(root, message.usage)


def check_added(root: Root, event: MessageAdded) -> None:
    if root.conversation.entries.get(event.message.id):
        raise ValueError(f"message {event.message.id!r} is there already")
    results = event.message.tool_results
    if len({*event.answers}) != len(results) or not all(map(root.tools.open.get, event.answers)):
        raise ValueError("its results do not answer open calls")


def apply_usage(root: Root, event: UsageReported) -> None:
    _spend(root, event.usage)


def _spend(root: Root, usage: Usage) -> None:
    total, context_size = root.spend
    root.spend = _make(Spend, (total + usage, usage.input_tokens or context_size))


def guard_unless_stored(state: Writer, message: Message) -> Message:
    """Guard a caller's message, unless `add_message` will reject it or find it there already."""
    if type(message) is not Message:
        return message
    known = known_message(state._root, message.id)
    return message if known and is_repeat(known, message) else state._guarded(message)


def known_message(root: Root, message_id: str) -> Message | None:
    """Find a message in the transcript or in the inbox."""
    entry = root.conversation.entries.get(message_id)
    return entry.message if entry else root.inbox.get(message_id)


def is_repeat(known: Message, message: Message) -> bool:
    return (known.role, known.content) == (message.role, message.content)


def add_message(state: Writer, message: Message, must_keep: bool = False) -> None:
    """Append a message that the guards have seen.

    With ``must_keep``, a token counter that fails does not refuse it.
    """
    if type(message) is not Message:
        raise wrong_type("message", "a Message, such as Message.user(text)", message)
    root = state._root
    if known := root.conversation.entries.get(message.id):
        if is_repeat(known.message, message):
            return
        raise DuplicateMessageError(
            f"session {root.session_id!r} has message {message.id!r} with other content; "
            "use a new id, or replace_message()"
        )
    if root.draft is not None and root.draft.id == message.id:
        raise DuplicateMessageError(f"{message.id!r} is the id of the reply that is streaming")
    if root.inbox is not NO_INBOX and not is_repeat(root.inbox.get(message.id) or message, message):
        raise DuplicateMessageError(f"{message.id!r} is the id of another message in the inbox")
    content = message.content
    is_plain = len(content) == 1 and type(content[0]) is TextBlock
    results = None if is_plain else message.tool_results
    keys = tools.match(root, results) if results else ()
    if state._policy.count is estimate_tokens:
        tokens = estimate_tokens(message)
    else:
        tokens = state._tokens(message) if must_keep else state._checked_tokens(message)
    now, seq = _now(UTC), root.seq + 1
    state._log(builder(MessageAdded)(root.session_id, seq, now, root.log_id, message, tokens, keys))
    if is_plain:
        return
    state._note_files(state._events[-1])
    if not results:
        return
    for key, result in zip(keys, results, strict=True):
        record = tools.find(root, key)
        duration = max((now - (record.started_at or now)).total_seconds(), 0.0)
        state._emit(ToolExecuted, record.call, result, duration)


class ConversationReader(Reader):
    __slots__ = ()

    @property
    def messages(self) -> Sequence[Message]:
        """The transcript as it is now. Later changes do not show in this sequence."""
        return Transcript(self._root.conversation.entries)

    def index_of(self, message_id: str) -> int:
        """Return a message's index in `messages`, or raise `NotFoundError`."""
        return place_of(self._root, message_id)

    @property
    def token_count(self) -> int:
        """The counted or estimated size of the whole transcript."""
        return self._root.conversation.tokens

    @property
    def tokens_by_role(self) -> Mapping[str, int]:
        return self._root.conversation.tokens_by_role()

    @property
    def current_turn(self) -> int:
        """How many user messages hold more than tool results."""
        return self._root.conversation.turns

    @property
    def usage(self) -> Usage:
        """The sum of all the usage that providers reported: what the session has spent."""
        return self._root.spend.total

    @property
    def context_size(self) -> int | None:
        """The input tokens last reported, or None if the history has been cut since."""
        return self._root.spend.context_size


class UsageWriter(Writer):
    __slots__ = ()

    def record_usage(self, usage: object) -> None:
        """Count a model call whose reply is no message here. Takes a `Usage` or a provider's."""
        self._emit(UsageReported, Usage.from_provider(usage))
        self._settle()
