"""What a browser may see. Everything that leaves the server is built here, field by field."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

from statebus import (
    Block,
    ImmutableState,
    Message,
    OpaqueBlock,
    Task,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
    events,
)
from statebus.errors import InvalidValueError
from statebus.events import Event
from statebus.values import to_json_data

Json = dict[str, Any]
#: The text of an erased message, in the protocols that have no mark for one.
ERASED = "[erased]"


def names_or_flag(value: bool | Iterable[str], name: str) -> bool | frozenset[str]:
    if isinstance(value, bool):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = frozenset(value)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidValueError(f"{name}: expected True, False or a list of names, got {value!r:.80}")


def _names(value: bool | Iterable[str]) -> bool | frozenset[str]:
    return names_or_flag(value, "Show")


def _flag(value: bool) -> bool:
    if not isinstance(value, bool):
        raise InvalidValueError(f"Show: expected True or False, got {value!r:.80}")
    return value


@attrs.frozen(kw_only=True)
class Show:
    """The private parts of a session that may reach a browser. By default none does.

    ``variables``, ``metadata`` (of sessions and of messages) and ``plugin_events`` take True, or
    the keys or types to show. ``errors`` is the text of a turn's exception. ``extras`` is what a
    provider sent that statebus does not know, and signatures; it can repeat a model's reasoning,
    so it needs ``thinking`` too.
    """

    variables: bool | frozenset[str] = attrs.field(default=False, converter=_names)
    metadata: bool | frozenset[str] = attrs.field(default=False, converter=_names)
    plugin_events: bool | frozenset[str] = attrs.field(default=False, converter=_names)
    system: bool = attrs.field(default=False, converter=_flag)
    thinking: bool = attrs.field(default=False, converter=_flag)
    summaries: bool = attrs.field(default=False, converter=_flag)
    errors: bool = attrs.field(default=False, converter=_flag)
    permissions: bool = attrs.field(default=False, converter=_flag)
    tool_context: bool = attrs.field(default=False, converter=_flag)
    extras: bool = attrs.field(default=False, converter=_flag)

    def __attrs_post_init__(self) -> None:
        if self.extras and not self.thinking:
            raise InvalidValueError("Show: extras can hold reasoning; also pass thinking=True")

    @classmethod
    def everything(cls) -> Self:
        """For a page that only the app's own developers can open."""
        return cls(**dict.fromkeys(attrs.fields_dict(cls), True))


def allows(names: bool | frozenset[str], name: str) -> bool:
    return names if isinstance(names, bool) else name in names


def shown_values(values: Mapping[str, Any], names: bool | frozenset[str]) -> Json:
    if not names:
        return {}
    return {key: to_json_data(values[key]) for key in values if allows(names, key)}


def hides(message: Message, show: Show) -> bool:
    if message.source.kind == "summary":
        return not show.summaries
    return "system" in (message.role, message.source.kind) and not show.system


def hides_call(state: ImmutableState, key: str, show: Show) -> bool:
    """Say whether a call is part of a hidden message. One that has been removed may have been."""
    record = state.tool_calls.get(key)
    return _hides_stored(state, record.message_id, show) if record else _hides_any(show)


def _hides_any(show: Show) -> bool:
    return not (show.system and show.summaries)


def _hides_stored(state: ImmutableState, message_id: str | None, show: Show) -> bool:
    return message_id is not None and hides(state.messages[state.index_of(message_id)], show)


def repeats_hidden(event: Event, state: ImmutableState, show: Show) -> bool:
    """Say whether an event carries part of a hidden message. ``state`` is the one after it."""
    match event:
        case events.ReplyDelta():
            return _hides_any(show) and (draft := state.draft) is not None and hides(draft, show)
        case events.ToolStarted() | events.ToolStatusChanged():
            return hides_call(state, event.call.key, show)
        case events.ToolProgressed() | events.ChildStarted():
            return hides_call(state, event.call_key, show)
        case events.ToolExecuted() | events.LateToolResult():
            record = state.tool_calls.get(event.call.key)
            answer_id = record.result_message_id if record else None
            return hides_call(state, event.call.key, show) or _hides_stored(state, answer_id, show)
    return False


def shown_call(state: ImmutableState, call: ToolUseBlock, show: Show) -> Json:
    """A hidden call keeps its key, by which it can still be approved or denied."""
    if not hides_call(state, call.key, show):
        return shown_block(call, show)
    return {"type": call.type, "id": "", "name": "", "input": {}, "key": call.key, "hidden": True}


def of_shown_calls(state: ImmutableState, by_key: Mapping[str, str], show: Show) -> Json:
    return {key: value for key, value in by_key.items() if not hides_call(state, key, show)}


def shown_message(message: Message, show: Show) -> Json:
    """A hidden message or block keeps its place, so that indexes mean the same everywhere."""
    data = message.replace(content=(), extra=message.extra if show.extras else None).to_dict()
    data.pop("metadata", None)
    if hides(message, show):
        data.pop("extra", None)
        return data | {"hidden": True}
    if message.erased:
        data["erased"] = True
    if metadata := shown_values(message.metadata, show.metadata):
        data["metadata"] = metadata
    data["content"] = [shown_block(block, show) for block in message.content]
    return data


def shown_block(block: Block, show: Show) -> Json:
    if show.extras:
        return block.to_dict()
    if isinstance(block, OpaqueBlock):
        return {"type": block.type, "hidden": True}
    if isinstance(block, ThinkingBlock):
        text = {"thinking": block.thinking} if show.thinking else {"thinking": "", "hidden": True}
        return {"type": block.type, **text}
    data = block.to_dict()
    if block.extra:
        known = {"type", *_fields(type(block))} - {"extra"}
        data = {key: value for key, value in data.items() if key in known}
    if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
        data["content"] = [shown_block(part, show) for part in block.content]
    return data


def shown_failure(state: ImmutableState, show: Show) -> str:
    return (state.error if show.errors else None) or "The turn failed."


def in_full(value: Task | Usage) -> Json:
    """Unlike ``to_dict()``, this leaves out no default."""
    return {name: to_json_data(getattr(value, name)) for name in _fields(type(value))}


def _fields(cls: type) -> Iterable[str]:
    return attrs.fields_dict(cls)


#: Events whose fields are public, once their messages and blocks have been through this module.
_PUBLIC = (
    events.BranchSwitched,
    events.CancelRequested,
    events.ChildStarted,
    events.LateToolResult,
    events.MessageAdded,
    events.MessagePinned,
    events.MessageQueued,
    events.MessageRemoved,
    events.MessageReplaced,
    events.MessageWithdrawn,
    events.ReplyDropped,
    events.ReplyStarted,
    events.Rewound,
    events.RunEnded,
    events.RunStarted,
    events.StateReset,
    events.TaskChanged,
    events.ToolExecuted,
    events.ToolProgressed,
    events.ToolStarted,
    events.ToolStatusChanged,
    events.TurnEnded,
    events.TurnStarted,
    events.UsageReported,
)
_HEADER = ("type", "session_id", "seq", "at", "cursor")


def hidden_event(event: Event) -> Json:
    """A hidden event is still there, emptied, so that ``seq`` has no gap."""
    data = event.to_dict()
    return {key: data[key] for key in _HEADER} | {"hidden": True}


def shown_event(event: Event, show: Show) -> Json:
    """Show an event that does not repeat a hidden message, which only the state can tell."""
    if not _is_shown(event, show):
        return hidden_event(event)
    data = event.to_dict()
    if "." in event.type:
        return data
    for name in data.keys() - _HEADER:
        value = getattr(event, name)
        if isinstance(value, Message):
            data[name] = shown_message(value, show)
        elif isinstance(value, Block):
            data[name] = shown_block(value, show)
    if isinstance(event, events.MetadataChanged):
        data["metadata"] = shown_values(event.metadata, show.metadata)
    elif isinstance(event, events.TurnEnded | events.RunEnded) and not show.errors:
        data["error"] = None
    elif isinstance(event, events.Compacted) and not show.tool_context:
        data["keep_files"] = []
    return data


def _is_shown(event: Event, show: Show) -> bool:
    match event:
        case events.ReplyDelta():
            return event.kind != "thinking" or show.thinking
        case events.VariableChanged():
            return allows(show.variables, event.key)
        case events.MetadataChanged():
            return bool(show.metadata)
        case events.Compacted():
            return show.summaries
        case events.PermissionsChanged() | events.RuleAdded():
            return show.permissions
        case events.ToolContextChanged():
            return show.tool_context
    return allows(show.plugin_events, event.type) if "." in event.type else type(event) in _PUBLIC
