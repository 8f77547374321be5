"""Making checkpoints, writes and messages from a thread's records."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol

from statebus import Message
from statebus.errors import NotFoundError
from statebus.integrations.kit import restore_content
from statebus.integrations.langgraph._records import (
    BODY,
    CHECKPOINT,
    HIDDEN,
    LIST,
    WRITES,
    Body,
    Delta,
    Ref,
    Saved,
    Value,
    Writes,
    place_of,
)
from statebus.integrations.langgraph._threads import State, Thread, Unread
from statebus.integrations.langgraph._values import copied, placed
from statebus.integrations.langgraph._views import MARK, as_message, message_of

#: The classes whose bodies may quote the transcript. Any other is stored whole.
FORMS: dict[str, type[Any]] = {
    kind.__name__: kind
    for kind in (HumanMessage, AIMessage, AIMessageChunk, SystemMessage, ToolMessage, dict)
}


def identity_of(message: BaseMessage) -> Hashable:
    return message.id or (message.type, str(message.content))


def config_of(thread_id: object, namespace: str, id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    }


class Reader:
    """A thread as it is in one state of its session."""

    def __init__(self, state: State, thread: Thread, serde: SerializerProtocol) -> None:
        thread.check(state)
        self.state, self.thread, self.serde = state, thread, serde

    def keys(self, prefix: str | tuple[str, ...]) -> list[str]:
        folders = self.thread.folders.items()
        return [key for folder, keys in folders if folder.startswith(prefix) for key in keys]

    def need(self, keys: Iterable[str]) -> None:
        """Have these records read in one go."""
        seq_of, records = self.state.record_seq, self.thread.records
        seqs = {key: seq for key in keys if (seq := seq_of(key))}
        if unread := {key: seq for key, seq in seqs.items() if records.get(key, [0])[0] != seq}:
            raise Unread(unread)

    def get(self, key: str) -> Any:
        seq, cached = self.state.record_seq(key), self.thread.records.get(key)
        if seq is None:
            return None
        if cached is None or cached[0] != seq:
            # Messages and lists are small, and seldom wanted alone.
            self.need(self.keys((BODY, LIST)) if key.startswith((BODY, LIST)) else ())
            raise Unread({key: seq})
        return cached[1]

    def all(self, prefix: str | tuple[str, ...]) -> dict[str, Any]:
        self.need(keys := self.keys(prefix))
        return {key: self.get(key) for key in keys}

    def latest(self, namespace: str) -> str | None:
        prefix = CHECKPOINT + place_of(namespace)
        return self.thread.greatest.get(prefix, prefix)[len(prefix) :] or None

    def saved(self, namespace: str, id: str | None) -> Saved | None:
        found: Saved | None = self.get(CHECKPOINT + place_of(namespace, id)) if id else None
        return found

    def place(self, view_id: str | None) -> int:
        """Return a message's index in the transcript, or -1."""
        try:
            return self.state.index_of(view_id) if view_id else -1
        except NotFoundError:
            return -1

    def time_of(self, view_id: str | None) -> float | None:
        """Return the timestamp of a message that is in the transcript."""
        place = self.place(view_id)
        return None if place < 0 else self.state.messages[place].timestamp.timestamp()

    def is_cut_off(self, view_id: str) -> bool:
        return self.place(view_id) < 0 and self.state.find_message(view_id) is not None

    def checkpoint(self, thread_id: object, saved: Saved) -> CheckpointTuple:
        writes = self.writes(saved.namespace, saved.id)
        stored = {name: value for name, (_, value) in saved.values.items()}
        self.need(value for value in stored.values() if isinstance(value, str))
        checkpoint = self.serde.loads_typed(saved.checkpoint)
        checkpoint["channel_values"] = {
            name: self.decode(found)
            for name, value in stored.items()
            if (found := self.value(value))
        }
        return CheckpointTuple(
            config_of(thread_id, saved.namespace, saved.id),
            checkpoint,
            self.serde.loads_typed(saved.metadata),
            config_of(thread_id, saved.namespace, saved.parent) if saved.parent else None,
            self._decode_writes(writes),
        )

    def writes(self, namespace: str, id: str) -> list[tuple[str, str, Value | str]]:
        self.need(keys := self.thread.folders.get(f"{WRITES}{place_of(namespace, id)}/", ()))
        return _in_order(map(self.get, keys))

    def _decode_writes(self, writes: list[tuple[str, str, Value | str]]) -> list[PendingWrite]:
        self.need(value for *_, value in writes if isinstance(value, str))
        return [
            (task_id, name, self.decode(found))
            for task_id, name, value in writes
            if (found := self.value(value))
        ]

    def ancestors(self, saved: Saved) -> Iterable[Saved]:
        """Yield a checkpoint's parent, and so on, with those that are hidden."""
        while saved.parent:
            place = place_of(saved.namespace, saved.parent)
            parent = self.get(CHECKPOINT + place) or self.get(HIDDEN + place)
            if parent is None or parent is saved:
                return
            yield (saved := parent)

    def history(self, saved: Saved, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        """Return each channel's last value before a checkpoint, and the writes since."""
        place = place_of(saved.namespace)
        by_checkpoint: dict[str, list[Writes]] = {}
        for key, record in self.all((CHECKPOINT + place, HIDDEN + place, WRITES + place)).items():
            if isinstance(record, Writes):
                id = key[len(WRITES + place) :].rpartition("/")[0]
                by_checkpoint.setdefault(id, []).append(record)
        histories: dict[str, DeltaChannelHistory] = {}
        for name in channels:
            steps, seed = [], None
            for ancestor in self.ancestors(saved):
                steps.append(_in_order(by_checkpoint.get(ancestor.id, ())))
                if name in ancestor.values:
                    seed = self.value(ancestor.values[name][1])
                    break
            writes = [write for step in reversed(steps) for write in step if write[1] == name]
            histories[name] = {"writes": self._decode_writes(writes)}
            if seed is not None:
                histories[name]["seed"] = self.decode(seed)
        return histories

    def value(self, value: Value | str) -> Value | None:
        """Returns None for one that an erasure has deleted."""
        return self.get(value) if isinstance(value, str) else value

    def decode(self, value: Value) -> Any:
        result = value.data and self.serde.loads_typed(value.data)
        for path, refs, is_list in value.holes:
            messages = self._hand_out(self.listed(refs))
            result = placed(result, path, messages if is_list else messages[0])
        return result

    def refs(self, stored: Value | str) -> list[Ref]:
        value = self.value(stored)
        return [ref for hole in value.holes for ref in self.listed(hole.refs)] if value else []

    def listed(self, refs: Sequence[Ref] | str) -> Sequence[Ref]:
        if not isinstance(refs, str):
            return refs
        deltas: list[Delta] = []
        key: str | None = refs
        while key is not None and key not in self.thread.lists:
            deltas.append(self.get(key))
            key = deltas[-1].base
        result = [] if key is None else list(self.thread.lists[key])
        for delta in reversed(deltas):
            del result[delta.stop :], result[: delta.start]
            result += delta.added
        self.thread.keep_list(refs, result)
        return result

    def _hand_out(self, refs: Sequence[Ref]) -> list[Any]:
        """Return copies of these messages, and note that the graph may give them back."""
        checked, known, copies = self.thread.checked, self.thread.known, []
        for ref in refs:
            if (value := checked.get(ref.key)) is None:
                value = checked[ref.key] = self.message(ref)
            message = None if ref.id else as_message(value)
            known[ref.id if message is None else identity_of(message)] = value, ref
            copies.append(copied(value))
        return copies

    def message(self, ref: Ref) -> Any:
        """Return the cache's own object."""
        body: Body | None = self.get(ref.key)
        view = self.state.find_message(ref.view) if body is None or body.form else None
        cached = self.thread.messages.get(ref.key)
        if cached is None or cached[0] is not body or cached[1] is not view:
            value = self.build(body, view) if body else _marked(ref, view)
            cached = self.thread.messages[ref.key] = body, view, value
        return cached[2]

    def build(self, body: Body, view: Message | None) -> Any:
        data = self.serde.loads_typed(body.data)
        if body.form is None:
            return data
        # The app may have removed the view, and the message's text with it.
        fields = restore_content(data, view or Message.user(MARK))
        names = {call.id: call.name for call in view.tool_calls} if view else {}
        for call in fields.get("tool_calls") or ():
            if "name" in call and len(names) == len(fields["tool_calls"]):
                call["name"] = names.get(call.get("id"), call["name"])  # It may have been edited.
        return FORMS[body.form](**fields)


def _marked(ref: Ref, view: Message | None) -> Any:
    role: Any = ref.role
    message = message_of(view or Message(role, MARK), ref.id)
    if not ref.is_plain:
        return message
    return {**convert_to_openai_messages([message])[0], **({"id": ref.id} if ref.id else {})}


def _in_order(records: Iterable[Writes]) -> list[tuple[str, str, Value | str]]:
    """A write that comes again is ignored, unless its index is one of the negative ones."""
    found: dict[tuple[str, int], tuple[str, str, int, str, Value | str]] = {}
    for task_id, task_path, items in records:
        for index, name, value in items:
            if index < 0 or (task_id, index) not in found:
                found[task_id, index] = task_path, task_id, index, name, value
    ordered = sorted(found.values(), key=lambda write: write[:3])
    return [(task_id, name, value) for _, task_id, _, name, value in ordered]
