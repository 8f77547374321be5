"""Variables, users' own buckets, and the settings that belong to the session as a whole."""

import dataclasses
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import attrs

from statebus._model.agent import ToolContext
from statebus._model.event import plugin_event, plugin_fields
from statebus._model.values import check_choice, check_name, freeze, freeze_mapping, wrong_type
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Edits, Root
from statebus._state.turns import end_run
from statebus._state.typed import Bucket
from statebus._state.views import Lookup
from statebus.errors import InvalidValueError, MisuseError
from statebus.events import (
    Event,
    MetadataChanged,
    ReplyDropped,
    StateReset,
    ToolContextChanged,
    UnknownEvent,
    UsageReported,
    VariableChanged,
)

T = TypeVar("T")
Scope = Literal["session", "turn"]
MAX_KEY = 4096
MAX_METADATA_KEYS = 100
#: What statebus adds to a fork or a child, which must work whatever the parent has.
_OWN_METADATA = {"forked_from", "fork_ancestors", "parent_session", "parent_call"}


class ContextChanges(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str]
    groups: Mapping[str, Mapping[str, Any]]


def apply_changed(root: Root, event: VariableChanged) -> None:
    key, table = event.key, root.variables
    root.variables = table.delete(key) if event.deleted else table.put((key, event.value))
    if (event.turn_id is not None) != (key in root.turn_variables):
        root.turn_variables ^= {key}


def apply_metadata(root: Root, event: MetadataChanged) -> None:
    root.metadata = event.metadata


def apply_tool_context(root: Root, event: ToolContextChanged) -> None:
    root.tool_context = event.context


def apply_reset(root: Root, event: StateReset) -> None:
    edits = Edits(revision=event.seq, cleared=(event.seq, ()), erased=root.edits.erased)
    fresh = Root(root.session_id, root.log_id, root.seq, root.metadata, edits=edits)
    for name in attrs.fields_dict(Root):
        setattr(root, name, getattr(fresh, name))


def _key_of(bucket: Bucket[Any]) -> str:
    if not isinstance(bucket, Bucket):
        raise wrong_type("bucket", "a Bucket(name, cls)", bucket)
    return bucket.key


class VariableReader(Reader):
    __slots__ = ()

    @property
    def variables(self) -> Mapping[str, Any]:
        """The variables as they are now, in the order of adding."""
        return Lookup(self._root.variables)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What describes the session itself. It survives a reset, and listings can filter on it."""
        return self._root.metadata

    @property
    def tool_context(self) -> ToolContext:
        return self._root.tool_context

    def get_bucket(self, bucket: Bucket[T]) -> T | None:
        """Return a fresh object made from what the bucket holds, if anything."""
        row = self._root.variables.get(_key_of(bucket))
        return None if row is None else bucket._load(row[1])


class VariableWriter(Writer):
    __slots__ = ()

    def set_variable(self, key: str, value: object, *, scope: Scope = "session") -> None:
        """Store a frozen copy of ``value``. With ``scope="turn"`` it goes when the turn ends."""
        key, turn_id = check_name(key, "key", MAX_KEY), None
        if scope != "session":
            check_choice(scope, "scope", ("session", "turn"))
            turn_id = self._root.turns.active
            if turn_id is None:
                raise MisuseError(f'variable {key!r} has scope="turn", but no turn is running')
            if self._root.variables.get(key) and key not in self._root.turn_variables:
                raise InvalidValueError(
                    f"{key!r} is the session's, and would go with the turn; use another key"
                )
        self._emit(VariableChanged, key, freeze(value, key), False, turn_id)
        self._settle()

    def delete_variable(self, key: str) -> None:
        """Remove a variable, if it is there."""
        key = check_name(key, "key", MAX_KEY)
        if self._root.variables.get(key):
            self._emit(VariableChanged, key, None, True)
        self._settle()

    def set_bucket(self, bucket: Bucket[T], value: T) -> None:
        self.set_variable(_key_of(bucket), bucket._dump(value))

    def set_metadata(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Merge keys into the session's metadata. A value of None removes its key."""
        merged = {**self._root.metadata, **freeze_mapping(changes, "metadata"), **more}
        kept = {key: value for key, value in merged.items() if value is not None}
        if len(kept.keys() - _OWN_METADATA) > MAX_METADATA_KEYS:
            raise InvalidValueError(f"metadata: more than the limit of {MAX_METADATA_KEYS} keys")
        metadata = freeze_mapping(kept, "metadata")
        if repr(metadata) != repr(self._root.metadata):  # Unlike ==, this tells 1 from True.
            self._emit(MetadataChanged, metadata)
        self._settle()

    def set_tool_context(self, **changes: Unpack[ContextChanges]) -> None:
        """Replace the tools' ``cwd``, ``env`` or ``groups``."""
        if unknown := changes.keys() - ContextChanges.__optional_keys__:
            raise InvalidValueError(f"the tool context has no field {min(unknown)!r}")
        context = self._root.tool_context.replace(**changes)
        if context != self._root.tool_context:
            self._emit(ToolContextChanged, context)
        self._settle()

    def emit(self, event: Event) -> None:
        """Log a plugin's own event, which changes nothing but ``seq``."""
        if not isinstance(event, Event) or "." not in event.type:
            raise wrong_type("event", 'an Event whose type looks like "plugin.name"', event)
        declared = attrs.fields_dict(type(event))
        if (
            dataclasses.is_dataclass(event)
            or getattr(event, "__dict__", {}).keys() - declared.keys()
        ):
            raise InvalidValueError(
                f"declare {type(event).__name__} with @attrs.frozen, or its fields are lost"
            )
        name = check_name(event.type, "type")
        fields = freeze_mapping(plugin_fields(event), name)
        cls = None if isinstance(event, UnknownEvent) else type(event)
        root = self._root
        header = {"session_id": root.session_id, "seq": root.seq + 1, "log_id": root.log_id}
        self._log(plugin_event(name, fields, header | {"at": datetime.now(UTC)}, cls))
        self._settle()

    def reset(self) -> None:
        """Forget everything but ``seq`` and the metadata. A running turn is lost."""
        if (draft := self._root.draft) and draft.usage is not None:  # It must still be billed.
            self._emit(ReplyDropped, draft.id)
            self._emit(UsageReported, draft.usage)
        end_run(self, "cancelled")
        self._emit(StateReset)
        self._settle()
