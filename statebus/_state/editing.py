"""Changes to the past: replacing, pinning, removing, rewinding and summarising."""

from collections.abc import Sequence

from statebus._model.blocks import ToolUseBlock
from statebus._model.message import Content, Message
from statebus._state import tools
from statebus._state.base import Writer
from statebus._state.buckets import Branch, Conversation, Entry, Root, Summary
from statebus._state.conversation import (
    ConversationReader,
    count,
    entry_of,
    opens_turn,
    place_of,
)
from statebus._state.table import Table
from statebus._state.turns import end_run, end_turn
from statebus.errors import InvalidValueError, ToolStateError
from statebus.events import (
    Compacted,
    ContentErased,
    MessagePinned,
    MessageRemoved,
    MessageReplaced,
    Rewound,
)


def summary_of(root: Root) -> Summary | None:
    return root.edits.summaries[-1] if root.edits.summaries else None


def apply_replaced(root: Root, event: MessageReplaced) -> None:
    old = entry_of(root, event.message.id)
    new = old._replace(message=event.message, tokens=event.tokens)
    conversation = root.conversation = root.conversation.holding(root.conversation.entries.put(new))
    count(conversation, old, -1)
    if count(conversation, new, 1):
        conversation.opener = max(conversation.opener, place_of(root, new.id))
    _find_opener(conversation)
    tools.entered(root, new)
    # No model is sent a message's metadata, so changing that leaves later thinking valid.
    if (
        new.tokens != old.tokens
        or new.message.replace(metadata=old.message.metadata) != old.message
    ):
        _touch(root, old, new.tokens - old.tokens, event.seq)
    revise(root, event.seq)


def check_replaced(root: Root, event: MessageReplaced) -> None:
    old = entry_of(root, event.message.id).message
    keys = [[call.key for call in message.tool_calls] for message in (old, event.message)]
    if links_of(old) != links_of(event.message) or keys[0] != keys[1]:
        raise ValueError("it changes the message's role, calls or results")


def apply_removed(root: Root, event: MessageRemoved) -> None:
    entry, place = entry_of(root, event.message_id), place_of(root, event.message_id)
    tools.left(root, entry)
    _leave(root, [entry], root.conversation.entries.delete(entry.id))
    root.conversation.opener -= place <= root.conversation.opener
    _find_opener(root.conversation)
    _touch(root, entry, -entry.tokens, event.seq)
    if orphans := branches_at(root, entry.seq):
        after = seq_before(root, place)
        hang(root, entry.seq, ())
        hang(root, after, [*branches_at(root, after), *(b._replace(after=after) for b in orphans)])
    revise(root, event.seq)


def apply_rewound(root: Root, event: Rewound) -> None:
    target, place = entry_of(root, event.message_id), place_of(root, event.message_id)
    cut(root, place if event.dropped else place + 1, target.seq)
    revise(root, event.seq)


def cut(root: Root, start: int, since: int) -> None:
    """Move the entries from index ``start`` on, and summaries made ``since``, to a branch."""
    entries, edits, after = root.conversation.entries, root.edits, seq_before(root, start)
    later = tuple(summary for summary in edits.summaries if summary.seq >= since)
    root.edits = edits._replace(summaries=edits.summaries[: len(edits.summaries) - len(later)])
    if leaving := entries.rows_from(start):
        calls = tools.rewound(root, leaving)
        _leave(root, leaving, entries.before(leaving[0].id))
        _find_opener(root.conversation)
        branch = Branch(after, tuple(leaving), calls, later, edits.pins - root.edits.pins)
        hang(root, after, [*branches_at(root, after), branch])


def seq_before(root: Root, place: int) -> int:
    return root.conversation.entries.rows.at(place - 1).seq if place else 0


def branches_at(root: Root, after: int) -> tuple[Branch, ...]:
    row = root.branches.get(str(after))
    return row[1] if row else ()


def hang(root: Root, after: int, branches: Sequence[Branch]) -> None:
    table, key = root.branches, str(after)
    root.branches = table.put((key, tuple(branches))) if branches else table.delete(key)


def stop_for_cut(state: Writer) -> None:
    """End the running turn and its run, unless the cut is that turn's own."""
    if state._stage != "turn":
        if state._root.turns.active is not None:
            end_turn(state, "cancelled")
        end_run(state, "cancelled")


def apply_compacted(root: Root, event: Compacted) -> None:
    rows, place = root.conversation.entries.rows, place_of(root, event.through)
    covered = root.conversation.tokens - sum(rows.at(i).tokens for i in range(place + 1, rows.size))
    summary = Summary(event.summary, event.tokens, event.seq, rows.at(place).seq, covered)
    summaries = root.edits.summaries if event.summary.erased else (*root.edits.summaries, summary)
    root.edits = root.edits._replace(summaries=summaries, cleared=(event.seq, event.keep_files))
    if event.summary.usage is not None:
        root.spend = root.spend._replace(total=root.spend.total + event.summary.usage)
    revise(root, event.seq)


def apply_erased(root: Root, event: ContentErased) -> None:
    """The content goes by folding the rewritten events. A state from before must be made again."""
    touched = root.edits.touched
    if event.message_ids:
        first = min(event.first_seq, touched[0]) if touched else event.first_seq
        touched = first, event.seq
    root.edits = root.edits._replace(touched=touched, erased=event.seq)
    revise(root, event.seq)


def apply_pinned(root: Root, event: MessagePinned) -> None:
    pins, pin = root.edits.pins, {entry_of(root, event.message_id).id}
    root.edits = root.edits._replace(pins=pins | pin if event.pinned else pins - pin)


def _leave(root: Root, leaving: list[Entry], rest: Table[Entry]) -> None:
    # Count out what leaves, or count afresh what stays, whichever is less.
    if len(leaving) <= len(rest):
        conversation, counted, sign = root.conversation.holding(rest), leaving, -1
    else:
        conversation, counted, sign = Conversation(rest, 0, root.conversation.opener), list(rest), 1
    for entry in counted:
        count(conversation, entry, sign)
    root.conversation = conversation
    if pins := root.edits.pins:
        root.edits = root.edits._replace(pins=pins.difference(entry.id for entry in leaving))


def _find_opener(conversation: Conversation) -> None:
    """Move a fresh conversation's ``opener`` back until it is at a message that opens a turn."""
    rows = conversation.entries.rows
    place = min(conversation.opener, rows.size - 1) if conversation.turns else -1
    while place >= 0 and not opens_turn(rows.at(place).message):
        place -= 1
    conversation.opener = place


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
    is_newest = not rows.size or rows.at(rows.size - 1).seq < entry.seq
    if root.draft is not None or not is_newest or branches_at(root, entry.seq):
        first = min(entry.seq, edits.touched[0]) if edits.touched else entry.seq
        edits = edits._replace(touched=(first, seq))
    root.edits = edits._replace(summaries=summaries)


def revise(root: Root, seq: int) -> None:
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
        if new.erased and new != old:
            new = new.replace(extra=None)
        if links_of(new) != links_of(old):
            raise InvalidValueError(
                f"message {old.id!r} must keep its role and its tool calls and results; "
                "use remove_message() or rewind() to drop them"
            )
        keys = iter([call.key for call in old.tool_calls])
        keyed = [b.replace(key=next(keys)) if type(b) is ToolUseBlock else b for b in new.content]
        new = new.replace(content=keyed)
        if new != old:
            new = self._guarded(new)
        for before, after in zip(old.tool_calls, new.tool_calls, strict=True):
            status = tools.find(self._root, before).status
            if before != after and status not in ("pending", "finished"):
                # Otherwise an approval would cover arguments that nobody saw.
                raise ToolStateError(f"cannot edit call {before.key!r}: it is {status}")
        if new != old:
            self._emit(MessageReplaced, new, self._checked_tokens(new))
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

        Later messages, their calls and later summaries go to a branch, which `switch_to` brings
        back. Variables, tasks and spend stay. A running turn and its run are ended, unless it is
        the one that rewinds.
        """
        message_id = entry_of(self._root, message_id).id
        stop_for_cut(self)
        self._emit(Rewound, message_id, bool(drop))
        self._settle()


def links_of(message: Message) -> object:
    calls = [call.id for call in message.tool_calls]
    return message.role, calls, [result.tool_use_id for result in message.tool_results]
