"""Branches: what a rewind cuts off, and bringing it back.

The messages of a session form a tree, and the transcript is one path down it. Every other message
is in a `Branch`, which hangs from the entry that came before it: one in the transcript, or in
another branch. Entries are named by their seq here, since an id can be used again after a rewind.
Seqs rise along every path, so a transcript is in seq order whichever branches it is made of.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from statebus._model.message import Message
from statebus._model.values import wrong_type
from statebus._state import tools, turns
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Branch, Entry, Root
from statebus._state.conversation import count, entry_of, place_of
from statebus._state.editing import branches_at, cut, hang, revise, seq_before, stop_for_cut
from statebus._state.hosted import user_speaks
from statebus.errors import DuplicateMessageError, InvalidValueError
from statebus.events import BranchSwitched, Rewound, RunStarted


def apply_switched(root: Root, event: BranchSwitched) -> None:
    for branch in _path_to(root, event.message_id):
        rows = root.conversation.entries.rows
        start = _place_after(root, branch.after)
        cut(root, start, rows.at(start).seq if start < rows.size else event.seq)
        _graft(root, branch)
    revise(root, event.seq)


def check_switched(root: Root, event: BranchSwitched) -> None:
    if root.conversation.entries.get(event.message_id):
        raise ValueError(f"message {event.message_id!r} is in the transcript")
    if _last_kept(root, event.message_id) != event.after:
        raise ValueError(f"its branch does not follow {event.after!r}")


def _graft(root: Root, branch: Branch) -> None:
    hang(root, branch.after, [b for b in branches_at(root, branch.after) if b is not branch])
    old = root.conversation
    new = root.conversation = old.holding(old.entries.extend(branch.entries))
    for place, entry in enumerate(branch.entries, len(old.entries)):
        if count(new, entry, 1):
            new.opener = place
    tools.restored(root, branch.entries, branch.calls)
    # The messages before the branch may have been edited since its summaries were sized.
    sized = [
        summary._replace(covered=sum(e.tokens for e in new.entries if e.seq <= summary.through))
        for summary in branch.summaries
    ]
    summaries = tuple(sorted((*root.edits.summaries, *sized), key=lambda summary: summary.seq))
    root.edits = root.edits._replace(summaries=summaries, pins=root.edits.pins | branch.pins)


def _all(root: Root) -> Iterator[Branch]:
    return (branch for _, branches in root.branches for branch in branches)


def _find(root: Root, message_id: str) -> tuple[Branch, int]:
    """Return the branch that holds the latest message with this id, and its index there."""
    found = [
        (entry.seq, branch, index)
        for branch in _all(root)
        for index, entry in enumerate(branch.entries)
        if entry.id == message_id
    ]
    if not found:
        place_of(root, message_id)  # This raises.
    return max(found, key=lambda item: item[0])[1:]


def _path_to(root: Root, message_id: str) -> list[Branch]:
    """Return the branches that lead from the transcript to a message that is cut off."""
    holders = {entry.seq: branch for branch in _all(root) for entry in branch.entries}
    path = [_find(root, message_id)[0]]
    while path[-1].after in holders:
        path.append(holders[path[-1].after])
    return path[::-1]


def _check_ids_are_free(root: Root, path: list[Branch]) -> None:
    """An id that was cut off can be used again, but two messages must never have it at once."""
    coming = {item.message.id for item in root.inbox.queued} | {root.draft and root.draft.id}
    if entry := next((e for branch in path for e in branch.entries if e.id in coming), None):
        raise DuplicateMessageError(
            f"a message of that branch has the id {entry.id!r}, as does one that is queued or "
            "streaming; switch once it has joined the transcript"
        )


def _place_after(root: Root, seq: int) -> int:
    rows = root.conversation.entries.rows
    return bisect_right(range(rows.size), seq, key=lambda place: rows.at(place).seq)


def _last_kept(root: Root, message_id: str) -> str | None:
    place = _place_after(root, _path_to(root, message_id)[0].after)
    return root.conversation.entries.rows.at(place - 1).id if place else None


class BranchReader(Reader):
    __slots__ = ()

    def find_message(self, message_id: str) -> Message | None:
        """Return the message with this id, from the transcript or else from a branch."""
        root = self._root
        entry = root.conversation.entries.get(message_id)
        if entry is None:
            cut_off = (e for branch in _all(root) for e in branch.entries if e.id == message_id)
            entry = max(cut_off, key=lambda entry: entry.seq, default=None)
        return None if entry is None else entry.message

    def alternatives(self, message_id: str | None) -> Sequence[str]:
        """Return the ids of the messages that have stood in this one's place, oldest first.

        The message is among them, and may be one that is cut off. With None, the place is the one
        after the last message.
        """
        root, entries = self._root, self._root.conversation.entries
        if message_id is None:
            after, own = seq_before(root, len(entries)), []
        elif not isinstance(message_id, str):
            raise wrong_type("message_id", "a message's id", message_id)
        elif entry := entries.get(message_id):
            after, own = seq_before(root, entries.place(message_id)), [entry]
        else:
            branch, index = _find(root, message_id)
            after = branch.entries[index - 1].seq if index else branch.after
            own = _successor(root, after)
        others = [b.entries[0] for b in branches_at(root, after)]
        found = [*own, *(entry for entry in others if not entries.get(entry.id))]
        return list({entry.id: None for entry in sorted(found, key=lambda entry: entry.seq)})


def _successor(root: Root, seq: int) -> list[Entry]:
    """Return the entry that follows the one at ``seq`` in its own branch or in the transcript."""
    place, rows = _place_after(root, seq), root.conversation.entries.rows
    if seq_before(root, place) == seq:
        return [rows.at(place)] if place < rows.size else []
    pairs = (pair for branch in _all(root) for pair in pairwise(branch.entries))
    return [second for first, second in pairs if first.seq == seq]


class BranchWriter(Writer):
    __slots__ = ()

    def switch_to(self, message_id: str) -> None:
        """Bring back a message that was cut off, with what led to it and what followed it.

        What it displaces is kept in the same way. No tool runs again and no usage is counted again.
        A running turn and its run are ended, unless it is the one that switches.
        """
        root = self._root
        if not isinstance(message_id, str):
            raise wrong_type("message_id", "a message's id", message_id)
        if root.conversation.entries.get(message_id):
            return
        _check_ids_are_free(root, _path_to(root, message_id))
        self._policy.need_format_2("switch_to()")
        stop_for_cut(self)
        after = _last_kept(root, message_id)
        self._emit(BranchSwitched, message_id, after)
        kept = entry_of(root, after).seq if after else 0
        for record in tools.open_calls(root):
            entry = entry_of(root, record.message_id)
            # Nobody is running it now, and an old approval should not start it.
            is_live = record.status not in ("pending", "asking")
            if entry.seq > kept and (is_live or entry.message.erased):
                turns.give_up(self, record)
        self._settle()

    def regenerate(self, message_id: str | None = None) -> Message:
        """Cut off the answer that holds this message, or the last one, and have it written again.

        Returns the user's message, which is now the last. Its run starts again for a `Worker`,
        unless a turn calls this, which then gives the answer itself.
        """
        root = self._root
        rows = root.conversation.entries.rows
        if message_id is None or (root.draft is not None and root.draft.id == message_id):
            place = rows.size - 1
        else:
            place = place_of(root, message_id)
        while place >= 0 and not user_speaks(rows.at(place).message):
            place -= 1
        if place < 0:
            raise InvalidValueError(f"session {root.session_id!r} has no question to answer again")
        question = rows.at(place).message
        if question.erased:
            raise InvalidValueError(f"message {question.id!r} is erased, so it cannot be answered")
        if self._stage != "turn":
            self._policy.need_format_2("regenerate()")
        stop_for_cut(self)
        self._emit(Rewound, question.id, False)
        for record in tools.open_calls(root, (*tools.NOT_STARTED, "submitted")):
            turns.give_up(self, record)
        if self._stage != "turn":
            self._emit(RunStarted, question.id)
        self._settle()
        return question
