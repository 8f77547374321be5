"""The transcript: adding messages, and the counts that follow from them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from statebus._model.blocks import TextBlock, ToolResultBlock
from statebus._model.message import Message
from statebus._model.records import message_added
from statebus._model.usage import Usage
from statebus._model.values import wrong_type
from statebus._state import tools
from statebus._state.base import Reader, Writer, applies
from statebus._state.buckets import Conversation, Entry, Root, Spend
from statebus._state.table import Table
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
    return False


def counted(
    conversation: Conversation, entries: Table[Entry], entry: Entry, sign: int
) -> Conversation:
    """Return the conversation with new entries, and with ``entry`` counted in or out."""
    message, tokens = entry.message, sign * entry.tokens
    new = conversation.holding(entries)
    if message.role == "user":
        new.user_tokens += tokens
        if opens_turn(message):
            new.turns += sign
            new.opener = entries.rows.size - 1
    elif message.role == "assistant":
        new.assistant_tokens += tokens
    else:
        new.system_tokens += tokens
    return new


def place_of(root: Root, message_id: str) -> int:
    if not isinstance(message_id, str):
        raise wrong_type("message_id", "a message's id", message_id)
    place = root.conversation.entries.place(message_id)
    if place < 0:
        raise NotFoundError(f"session {root.session_id!r} has no message {message_id!r:.300}")
    return place


def entry_of(root: Root, message_id: str) -> Entry:
    return root.conversation.entries.rows.at(place_of(root, message_id))


@applies(MessageAdded)
def _added(root: Root, event: MessageAdded) -> None:
    message, seq = event.message, event.seq
    began = seq
    if root.draft is not None and root.draft.id == message.id:
        began, root.draft = root.draft.seq, None
    entry = _make(Entry, (message.id, message, event.tokens, seq, began, event.answers))
    root.conversation = counted(root.conversation, root.conversation.entries.add(entry), entry, 1)
    if len(message.content) != 1 or type(message.content[0]) is not TextBlock:
        tools.entered(root, entry)
    if message.usage is not None:
        _spend(root, message.usage)


def is_plain_addition(event: Any) -> bool:
    return type(event) is MessageAdded and event.message.usage is None and _only_text(event.message)


def add_plain_run(root: Root, events: Sequence[Any]) -> None:
    """Fold plain additions, made while no reply streams, as `_added` would but all at once."""
    old = root.conversation
    entries, turns, opener, tokens = old.entries, old.turns, old.opener, old.tokens_by_role()
    rows: list[Entry] = []
    for place, event in enumerate(events, len(entries)):
        message = event.message
        rows.append(_make(Entry, (message.id, message, event.tokens, event.seq, event.seq, ())))
        tokens[message.role] += event.tokens
        if message.role == "user":
            turns, opener = turns + 1, place
    root.conversation = Conversation(entries.extend(rows), turns, opener, *tokens.values())
    root.seq = events[-1].seq


@applies(UsageReported)
def _reported(root: Root, event: UsageReported) -> None:
    _spend(root, event.usage)


def _spend(root: Root, usage: Usage) -> None:
    root.spend = Spend(root.spend.total + usage, usage.input_tokens or root.spend.context_size)


def _only_text(message: Message) -> bool:
    return len(message.content) == 1 and type(message.content[0]) is TextBlock


def add_message(state: Writer, message: Message) -> None:
    if type(message) is not Message:
        raise wrong_type("message", "a Message, such as Message.user(text)", message)
    root = state._root
    if known := root.conversation.entries.get(message.id):
        if (known.message.role, known.message.content) == (message.role, message.content):
            return
        raise DuplicateMessageError(
            f"session {root.session_id!r} has message {message.id!r} with other content; "
            "use a new id, or replace_message()"
        )
    if root.draft is not None and root.draft.id == message.id:
        raise DuplicateMessageError(f"{message.id!r} is the id of the reply that is streaming")
    # Only a user message can hold results, and a plain one need not be searched for them.
    results = message.tool_results if message.role == "user" and not _only_text(message) else None
    keys = tools.match(root, results) if results else ()
    tokens, now, seq = state._tokens(message), _now(UTC), root.seq + 1
    state._log(message_added(message, tokens, keys, root.session_id, seq, now, root.log_id))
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
