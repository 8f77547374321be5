"""Storing a checkpoint or a task's writes, in one commit with what they add to the transcript.

The transcript shows the root graph's ``messages``. A message is added when it is appended there,
and edited when it changes. One that the graph removes stays, and one that the graph puts before
older ones, such as a summary, is not shown. A checkpoint whose parent is not the latest first
moves the transcript back to that parent, so that what followed becomes a branch.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import START

from statebus.integrations.langgraph._calls import messages_behind
from statebus.integrations.langgraph._interning import Interner
from statebus.integrations.langgraph._reading import identity_of
from statebus.integrations.langgraph._records import (
    CHECKPOINT,
    HIDDEN,
    LIST,
    MESSAGES,
    VALUE,
    WRITES,
    Delta,
    Hole,
    Ref,
    Saved,
    Value,
    Writes,
    new_key,
    place_of,
)
from statebus.integrations.langgraph._threads import Unread, Waiting
from statebus.integrations.langgraph._values import is_same, parts_of, with_parts
from statebus.integrations.langgraph._views import as_message, is_prompt

#: A value of up to this many bytes, and a list of up to this many messages, get no record.
_SMALL, _FEW = 256, 3
#: These hold work in progress, which may repeat messages in any shape. An erasure deletes them.
_PASSING = frozenset((START, TASKS, *WRITES_IDX_MAP))


class Writer(Interner):
    #: The index of the last message that the parent has in the transcript, and the parent's refs.
    _tip = -1
    _settled: Sequence[Ref] = ()
    _shown: tuple[Ref, ...] = ()

    def put(
        self,
        namespace: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: object,
        new_versions: ChannelVersions,
        shows: bool,
        moves: bool,
    ) -> str:
        parent = self.saved(namespace, parent_id)
        given, versions = dict(checkpoint["channel_values"]), checkpoint["channel_versions"]
        values = {
            name: kept
            for name, kept in (parent.values if parent else {}).items()
            if name not in new_versions and kept[0] == versions.get(name)
        }
        given = {name: value for name, value in given.items() if name not in values}
        tip, missed = (parent.tip, parent.missed) if parent else (None, ())
        if shows:
            latest = self.saved(namespace, self.latest(namespace))
            if parent and latest and parent.id != latest.id and moves:
                self._go_back(parent, latest)
            self._follow(parent)
            if parent and MESSAGES in new_versions and MESSAGES not in given:
                self._show_list(self._written_messages(parent), is_whole=False)
            for name in given.keys() & {MESSAGES, START}:
                given[name] = self._show_channel(name, given[name], is_whole=True)
            last = max((self.place(ref.view) for ref in self._shown), default=-1)
            tip = self.state.messages[last].id if last > self._tip else tip
            missed = self._missed(missed, last)
        for name, value in given.items():
            values[name] = versions.get(name), self._encode(name, value, _SMALL)
        bare = self.serde.dumps_typed({**checkpoint, "channel_values": {}})
        facts = self.serde.dumps_typed(metadata)
        saved = Saved(
            namespace,
            checkpoint["id"],
            parent_id,
            tip,
            bare,
            facts,
            values,
            missed,
            self.time_of(tip),
        )
        self.write(key := CHECKPOINT + place_of(namespace, saved.id), saved, [])
        return key

    def put_waiting(self, key: str) -> list[Waiting]:
        """Add the writes that wait for this checkpoint, which saves each a commit."""
        taken = {write: one for write, one in self.thread.waiting.copy().items() if one.key == key}
        for write in taken:
            try:
                write(self)
            except Unread:
                raise
            except Exception:  # Try again without it, and let it fail by itself.
                self.thread.waiting.pop(write, None)
                raise Unread({}) from None
        return list(taken.values())

    def put_writes(
        self,
        namespace: str,
        checkpoint_id: str,
        writes: Sequence[tuple[str, Any]],
        task: tuple[str, str],
        shows: bool,
    ) -> None:
        # Writes to an older checkpoint are shown by the checkpoint that follows from them.
        if shows := shows and checkpoint_id >= (self.latest(namespace) or ""):
            self._follow(self.saved(namespace, checkpoint_id))
        items = []
        for index, (name, value) in enumerate(writes):
            if shows and name == MESSAGES:
                value = self._show_channel(name, value, is_whole=False)
            items.append((WRITES_IDX_MAP.get(name, index), name, self._encode(name, value, None)))
        key = new_key(f"{WRITES}{place_of(namespace, checkpoint_id)}/")
        self.write(key, Writes(*task, items), [])

    def _missed(self, before: Sequence[str], last: int) -> Sequence[str]:
        """Return the users' messages that the graph has gone past, such as one added mid-run."""
        shown = {ref.view for ref in self._shown}
        passed = (self.state.messages[i] for i in range(self._tip + 1, last) if self._live)
        new = [m.id for m in passed if is_prompt(m) and not self.has_stored(m.id)]
        return [id for id in (*before, *new) if id not in shown]

    def _go_back(self, parent: Saved, latest: Saved) -> None:
        state, self._has_edited = self.state, True
        before = state.snapshot()
        if parent.tip is None and latest.tip and state.messages:
            state.rewind(state.messages[0].id, drop=True)
        elif parent.tip and state.find_message(parent.tip):
            state.switch_to(parent.tip)
            if state.messages[-1].id != parent.tip:
                state.rewind(parent.tip)
        self.keep_versions(before)
        for ref in self._latest_versions(parent):  # The other branch may have edited them.
            if self.place(ref.view) >= 0 and (message := as_message(value := self.message(ref))):
                self.present(value, message, ref, may_add=False)

    def _latest_versions(self, saved: Saved) -> list[Ref]:
        """Return a checkpoint's messages. Those of a DeltaChannel may include removed ones."""
        if MESSAGES in saved.values:
            return self.refs(saved.values[MESSAGES][1])
        self.need(self.keys((CHECKPOINT, HIDDEN, WRITES)))
        latest: dict[str, Ref] = {}
        for ancestor in self.ancestors(saved):
            seed = [ancestor.values[MESSAGES][1]] if MESSAGES in ancestor.values else []
            written = [value for _, name, value in self.writes("", ancestor.id) if name == MESSAGES]
            for value in reversed(seed + written):
                for ref in reversed(self.refs(value)):
                    latest.setdefault(ref.view, ref)
            if seed:
                break
        return list(latest.values())

    def _follow(self, parent: Saved | None) -> None:
        self._tip = self.place(parent.tip) if parent else -1
        stored = parent.values.get(MESSAGES) if parent else None
        self._settled = self.refs(stored[1]) if stored else ()

    def _written_messages(self, parent: Saved) -> list[Any]:
        """A DeltaChannel has no value in the checkpoint, and its writes are stored first."""
        writes = self.writes(parent.namespace, parent.id)
        values = [value for _, name, value in writes if name == MESSAGES]
        return [self.message(ref) for value in values for ref in self.refs(value)]

    def _show_channel(self, name: str, value: Any, is_whole: bool) -> Any:
        """Return the value with a ref in place of each message that was offered for showing."""
        if name == START:
            if type(value) is not dict or MESSAGES not in value:
                return value
            return {**value, MESSAGES: self._show_channel(MESSAGES, value[MESSAGES], False)}
        if as_message(value):
            return self._show_list([value], is_whole)[0]
        if type(value) in (list, tuple):
            return self._show_list(value, is_whole)
        parts = [self._show_channel(name, part, is_whole) for part in parts_of(value)]
        return with_parts(value, parts) if parts else value

    def _show_list(self, items: Sequence[Any], is_whole: bool) -> list[Any]:
        """A message with no id is shown only from the whole list, where it has a place."""
        found: list[tuple[int, BaseMessage, Ref | None]] = []
        same = self._count_same(items) if is_whole else 0
        others = self._settled[same:]
        nameless = self._nameless(others) if is_whole else {}
        taken: set[Ref | None] = set()
        for index, item in enumerate(items[same:], same):
            message = as_message(item)
            if message is not None and message.id:
                found.append((index, message, self.recall(item, message)))
            elif message is not None and is_whole:
                equals = nameless.get(identity_of(message), [])
                ref = next((r for r, old in equals if r not in taken and is_same(old, item)), None)
                taken.add(ref)
                found.append((index, message, ref))
        last_old = next((i for i, m, ref in reversed(found) if self._is_old(m, ref)), -1)
        result, settled, shown = [*self._settled[:same], *items[same:]], set(others), []
        for index, message, ref in found:
            if ref is None or ref not in settled:
                ref = self.present(items[index], message, ref, may_add=index > last_old)
                shown.append(ref)
            result[index] = ref
        self._shown += tuple(shown)
        return result

    def _count_same(self, items: Sequence[Any]) -> int:
        """Count the messages at the start that are the parent's. Most of a step's work is here."""
        known, count = self.thread.known, 0
        for item, ref in zip(items, self._settled, strict=False):
            last = known.get(ref.id)
            if last is None or last[1] != ref or not is_same(last[0], item):
                break
            count += 1
        return count

    def _nameless(self, settled: Sequence[Ref]) -> dict[Hashable, list[tuple[Ref, Any]]]:
        """The graph holds each as it gave it or as it read it, which may differ."""
        refs: dict[Hashable, list[tuple[Ref, Any]]] = {}
        for ref in (ref for ref in settled if not ref.id):
            for value in (self.message(ref), self.thread.known.get(ref, [None])[0]):
                if message := as_message(value):
                    refs.setdefault(identity_of(message), []).append((ref, value))
        return refs

    def _is_old(self, message: BaseMessage, ref: Ref | None) -> bool:
        return 0 <= self.place(ref.view if ref else message.id) <= self._tip

    def _encode(self, name: str, value: Any, small: int | None) -> Value | str:
        holes: list[Hole] = []
        rest = self._cut(value, [], holes, name == MESSAGES)
        encoded = Value(None if rest is None else self.serde.dumps_typed(rest), holes)
        if name in _PASSING and _has_content(rest):
            about = messages_behind(self.state, value)
        elif small and encoded.data and len(encoded.data[1]) > small:
            about = []
        else:
            return encoded
        self.write(key := new_key(VALUE), encoded, about)
        return key

    def _cut(self, value: Any, path: list[int], holes: list[Hole], is_chat: bool) -> Any:
        """Return the value with None in place of its messages, and add those to ``holes``."""
        if ref := self._ref(value, is_chat):
            holes.append(Hole(path, [ref], False))
            return None
        if not (parts := parts_of(value)):
            return value
        if type(value) is list and all(type(p) is Ref or as_message(p, is_chat) for p in parts):
            refs: Any = [p if type(p) is Ref else self._ref(p, is_chat) for p in parts]
            holes.append(Hole(path, refs if len(refs) <= _FEW else self._list_key(refs), True))
            return None
        before, keys = len(holes), value if type(value) is dict else [None] * len(parts)
        for index, key in enumerate(keys):
            if type(parts[index]) not in (str, int, float):
                is_inside = is_chat or key == MESSAGES
                parts[index] = self._cut(parts[index], [*path, index], holes, is_inside)
        return with_parts(value, parts) if len(holes) > before else value

    def _ref(self, value: Any, is_chat: bool) -> Ref | None:
        if type(value) is Ref:
            return value
        message = as_message(value, is_chat)
        return None if message is None else self.intern(value, message)

    def _list_key(self, refs: list[Ref]) -> str:
        """Store a list as a delta on the recent one that shares the most with it."""
        delta = Delta(None, 0, 0, refs)
        for key, base in reversed(self.thread.lists.items()):
            if self.state.record_seq(key) is None:  # Its commit has failed.
                continue
            if base == refs:
                return key
            start = base.index(refs[0]) if refs[0] in base else len(base)
            pairs = zip(base[start:], refs, strict=False)
            shared = next((n for n, (a, b) in enumerate(pairs) if a != b), None)
            shared = min(len(base) - start, len(refs)) if shared is None else shared
            if shared > delta.stop - delta.start:
                delta = Delta(key, start, start + shared, refs[shared:])
            if len(delta.added) <= _FEW and delta.stop == len(base):
                break
        self.write(key := new_key(LIST), delta, [])
        self.thread.keep_list(key, refs)
        return key


def _has_content(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_has_content, parts_of(value)))
    return value is not None
