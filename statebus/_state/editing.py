"""Changes to the past: replacing, pinning, removing, rewinding and summarising."""

from collections.abc import Sequence

import attrs

from statebus._model.blocks import ToolUseBlock
from statebus._model.message import Content, Message
from statebus._state import tools
from statebus._state.base import Writer, applies
from statebus._state.buckets import Entry, Root, Summary
from statebus._state.conversation import (
    ConversationReader,
    counted,
    entry_of,
    opens_turn,
    place_of,
)
from statebus._state.turns import end_turn
from statebus.errors import InvalidValueError, ToolStateError
from statebus.events import Compacted, MessagePinned, MessageRemoved, MessageReplaced, Rewound


def summary_of(root: Root) -> Summary | None:
    return root.edits.summaries[-1] if root.edits.summaries else None


@applies(MessageReplaced)
def _replaced(root: Root, event: MessageReplaced) -> None:
    old = entry_of(root, event.message.id)
    new = old._replace(message=event.message, tokens=event.tokens)
    entries = root.conversation.entries.put(new)
    root.conversation = counted(counted(root.conversation, entries, old, -1), entries, new, 1)
    tools.entered(root, new)
    _touch(root, old, new.tokens - old.tokens, event.seq)
    _revise(root, event.seq)


@applies(MessageRemoved)
def _removed(root: Root, event: MessageRemoved) -> None:
    entry, place = entry_of(root, event.message_id), place_of(root, event.message_id)
    _cut(root, place, place + 1)
    _touch(root, entry, -entry.tokens, event.seq)
    _revise(root, event.seq)


@applies(Rewound)
def _rewound(root: Root, event: Rewound) -> None:
    target, place = entry_of(root, event.message_id), place_of(root, event.message_id)
    _cut(root, place if event.dropped else place + 1, len(root.conversation.entries))
    summaries = tuple(summary for summary in root.edits.summaries if summary.seq < target.seq)
    root.edits = root.edits._replace(summaries=summaries)
    _revise(root, event.seq)


@applies(Compacted)
def _compacted(root: Root, event: Compacted) -> None:
    rows, place = root.conversation.entries.rows, place_of(root, event.through)
    covered = root.conversation.tokens - sum(rows.at(i).tokens for i in range(place + 1, rows.size))
    summary = Summary(event.summary, event.tokens, event.seq, rows.at(place).seq, covered)
    root.edits = root.edits._replace(
        summaries=(*root.edits.summaries, summary), cleared=(event.seq, event.keep_files)
    )
    if event.summary.usage is not None:
        root.spend = root.spend._replace(total=root.spend.total + event.summary.usage)
    _revise(root, event.seq)


@applies(MessagePinned)
def _pinned(root: Root, event: MessagePinned) -> None:
    pins, pin = root.edits.pins, {entry_of(root, event.message_id).id}
    root.edits = root.edits._replace(pins=pins | pin if event.pinned else pins - pin)


def _cut(root: Root, start: int, stop: int) -> None:
    entries = root.conversation.entries
    leaving = [entries.rows.at(place) for place in reversed(range(start, stop))]
    for entry in leaving:
        tools.left(root, entry)
    entries = entries.cut(start, stop)
    for entry in leaving:
        root.conversation = counted(root.conversation, entries, entry, -1)
    root.edits = root.edits._replace(pins=root.edits.pins - {entry.id for entry in leaving})


def _touch(root: Root, entry: Entry, growth: int, seq: int) -> None:
    edits = root.edits
    summaries = tuple(
        summary._replace(covered=summary.covered + growth)
        if entry.seq <= summary.through
        else summary
        for summary in edits.summaries
    )
    # A change to the newest message leaves the past of every other one as it was.
    rows = root.conversation.entries.rows
    if root.draft is not None or (rows.size and rows.at(rows.size - 1).seq >= entry.seq):
        first = min(entry.seq, edits.touched[0]) if edits.touched else entry.seq
        edits = edits._replace(touched=(first, seq))
    root.edits = edits._replace(summaries=summaries)


def _revise(root: Root, seq: int) -> None:
    rows = root.conversation.entries.rows
    places = reversed(range(rows.size))
    opener = next((place for place in places if opens_turn(rows.at(place).message)), -1)
    root.conversation = attrs.evolve(root.conversation, opener=opener)
    root.edits = root.edits._replace(revision=seq)
    root.spend = root.spend._replace(context_size=None)


class EditReader(ConversationReader):
    __slots__ = ()

    @property
    def summary(self) -> Message | None:
        """What stands for the compacted messages in a window. It is not in the transcript."""
        summary = summary_of(self._root)
        return summary.message if summary else None

    @property
    def pinned(self) -> Sequence[str]:
        """The ids of the pinned messages, in transcript order."""
        return sorted(self._root.edits.pins, key=self.index_of)

    @property
    def uncompacted_tokens(self) -> int:
        """The size of the summary and the messages after it, or with none, of the transcript."""
        summary = summary_of(self._root)
        return self.token_count + (summary.tokens - summary.covered if summary else 0)


class EditWriter(Writer):
    __slots__ = ()

    def replace_message(self, message: Message | str, content: Content | None = None) -> None:
        """Put a changed copy of a message in its place, or give ``(message_id, content)``.

        Its role, and the ids of its calls and results, must stay as they are.
        """
        if isinstance(message, Message):
            old, new = entry_of(self._root, message.id).message, message
        elif content is None:
            raise InvalidValueError("replace_message() takes a Message, or an id and its content")
        else:
            old = new = entry_of(self._root, message).message
        if content is not None:
            new = new.replace(content=content)
        if links(new) != links(old):
            raise InvalidValueError(
                f"message {old.id!r} must keep its role and its tool calls and results; "
                "use remove_message() or rewind() to drop them"
            )
        keys = iter([call.key for call in old.tool_calls])
        keyed = [b.replace(key=next(keys)) if type(b) is ToolUseBlock else b for b in new.content]
        new = new.replace(content=keyed)
        for before, after in zip(old.tool_calls, new.tool_calls, strict=True):
            status = tools.find(self._root, before).status
            if before != after and status not in ("pending", "finished"):
                # Otherwise an approval would cover arguments that nobody saw.
                raise ToolStateError(f"cannot edit call {before.key!r}: it is {status}")
        if new != old:
            self._emit(MessageReplaced, new, self._tokens(new))
        self._settle()

    def remove_message(self, message_id: str) -> None:
        """Take a message out of the transcript. Calls that it answered do not run again."""
        self._emit(MessageRemoved, entry_of(self._root, message_id).id)
        self._settle()

    def pin_message(self, message_id: str, pinned: bool = True) -> None:
        """Keep a message in every window, or stop doing so."""
        message_id = entry_of(self._root, message_id).id
        if bool(pinned) != (message_id in self._root.edits.pins):
            self._emit(MessagePinned, message_id, bool(pinned))
        self._settle()

    def rewind(self, message_id: str, *, drop: bool = False) -> None:
        """Go back to when this was the newest message, or with ``drop`` to just before it.

        Later messages, their calls and later summaries go; variables, tasks and spend stay. A
        running turn is ended, unless it is the one that rewinds.
        """
        message_id = entry_of(self._root, message_id).id
        if self._root.turns.active is not None and self._stage != "turn":
            end_turn(self, "cancelled")
        self._emit(Rewound, message_id, bool(drop))
        self._settle()


def links(message: Message) -> object:
    calls = [call.id for call in message.tool_calls]
    return message.role, calls, [result.tool_use_id for result in message.tool_results]
