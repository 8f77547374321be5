"""How Pydantic AI's messages are kept in a session's records.

Each version of a ``ModelMessage`` is one record, an `Entry`, which quotes its views in place of
their content. No record is ever changed. An entry counts while its views are in the transcript, and
so is the message ``at`` which it was written; that is how a rewind takes the history back.
An entry hides the earlier ones that share a view with it, and those that it names in ``drops``.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_ai import messages as ai
from pydantic_core import PydanticSerializationError

from statebus import Message, thaw
from statebus.integrations.kit import restore_content, strip_content
from statebus.integrations.pydantic_ai._views import (
    NATIVE_CALL,
    NATIVE_RESULT,
    pieces_of,
    revise,
    view_of,
)

PREFIX = "pydantic-ai/"
ENTRIES, _INSTRUCTIONS = f"{PREFIX}message/", f"{PREFIX}instructions/"
#: The parts with no view that cannot repeat what a message said.
_BOOKKEEPING = (ai.ToolAvailabilityDeltaPart, ai.CapabilityLoadDeltaPart, ai.ModelSettingsDeltaPart)
#: The type of block, and the field, that holds the content of a native tool's part.
_NATIVE = {
    "builtin-tool-call": (NATIVE_CALL, "args"),
    "builtin-tool-return": (NATIVE_RESULT, "content"),
}


class View(NamedTuple):
    """``key`` is the message's id, with a number if the message was split."""

    key: str
    message: Message

    @property
    def digest(self) -> str:
        blocks = [block.to_dict() for block in self.message.content]
        for block in blocks:  # A call's key is not content.
            block.pop("key", None)
            block.pop("call_key", None)
        return _digest(json.dumps(blocks, sort_keys=True).encode())[:12]


class Entry(NamedTuple):
    """``views`` has a key and a digest, or None, for each piece. ``rank`` orders the history."""

    key: str
    at: str | None = None
    views: Sequence[Sequence[str] | None] = ()
    rank: float = 0
    data: Any = None
    drops: Sequence[str] = ()

    @property
    def view_keys(self) -> list[str]:
        return [view[0] for view in self.views if view]

    @property
    def has_system_prompt(self) -> bool:
        parts = self.data["parts"] if self.data else ()
        return any(part["part_kind"] == "system-prompt" for part in parts)

    def counts(self, views: Collection[str]) -> bool:
        return all(name in views for name in filter(None, (self.at, *self.view_keys)))

    @classmethod
    def decode(cls, key: str, value: bytes) -> "Entry":
        return cls(key, **json.loads(value))

    def encode(self) -> bytes:
        fields = {name: value for name, value in self._asdict().items() if value and name != "key"}
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def dump(message: ai.ModelMessage) -> bytes:
    adapter = ai.ModelMessagesTypeAdapter
    try:
        return adapter.dump_json([message], fallback=repr, warnings=False)
    except PydanticSerializationError:  # A lone surrogate becomes U+FFFD, as in the transcript.
        data = adapter.dump_python([message], mode="json", fallback=repr, warnings=False)
        text = json.dumps(data, separators=(",", ":"), ensure_ascii=False)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def current(stored: Iterable[Entry], views: Collection[str]) -> tuple[list[Entry], set[str]]:
    """Return the entries of the history in order, and the views that entries account for."""
    entries: dict[str, Entry] = {}
    owners: dict[str, str] = {}
    for entry in stored:
        if entry.counts(views):
            for name in (*entry.view_keys, *entry.drops):
                entries.pop(owners.get(name, name), None)
                owners[name] = entry.key
            if entry.data:
                entries[entry.key] = entry
    return sorted(entries.values(), key=lambda entry: entry.rank), set(owners)


def skeleton(dumped: bytes, views: Sequence[View | None]) -> tuple[Any, dict[str, bytes]]:
    """Return a message's data without what its views say, and the records that this refers to."""
    (data,) = json.loads(dumped)
    shared = {}
    if instructions := data.get("instructions"):
        data["instructions"] = key = _INSTRUCTIONS + _digest(instructions.encode())
        shared[key] = instructions.encode()
    for part, view in _with_views(data, views):
        for field, content in _native_content(part, view):
            if part[field] == content:
                del part[field]
    if data["kind"] == "request":
        parts = zip(data["parts"], views, strict=True)
        data["parts"] = [
            strip_content(part, view.message) if view else part for part, view in parts
        ]
    elif views[0]:
        data["parts"] = strip_content(data["parts"], views[0].message)
    return data, shared


def restore(
    entry: Entry, views: Sequence[View | None], records: Mapping[str, bytes]
) -> ai.ModelMessage:
    """Undo `skeleton`. A piece whose view was edited since then follows the edit."""
    data = dict(entry.data)
    if key := data.get("instructions"):
        data["instructions"] = records[key].decode() if key in records else None
    data["parts"] = [
        dict(_native_content(part, view)) | restore_content(part, view.message) if view else part
        for part, view in _with_views(data, views)
    ]
    (message,) = ai.ModelMessagesTypeAdapter.validate_json(json.dumps([data]))
    for piece, view, stored in zip(pieces_of(message), views, entry.views, strict=True):
        if view and stored and view.digest != stored[1]:
            revise(piece, view.message)
    return message


def about(message: ai.ModelMessage, views: Sequence[View | None]) -> list[str] | None:
    """Return the messages that an entry goes with. One that says more may repeat any message."""
    for piece, view in zip(pieces_of(message), views, strict=True):
        if not isinstance(piece, _BOOKKEEPING):
            said = view_of(piece)
            if not (view and said and said.content == view.message.content):
                return None
    if any(isinstance(part, ai.CompactionPart) for part in message.parts):
        return None
    return [view.message.id for view in views if view] or None


def _with_views(data: Any, views: Sequence[View | None]) -> Iterable[tuple[Any, View | None]]:
    each = views if data["kind"] == "request" else [views[0]] * len(data["parts"])
    return zip(data["parts"], each, strict=True)


def _native_content(part: Any, view: View | None) -> list[tuple[str, Any]]:
    if view is None or part["part_kind"] not in _NATIVE:
        return []
    kind, field = _NATIVE[part["part_kind"]]
    blocks = (block.extra for block in view.message.content if block.type == kind)
    found = [fields.get(field) for fields in blocks if fields.get("id") == part["tool_call_id"]]
    return [(field, thaw(found[0]) if found else None)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
