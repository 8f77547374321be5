"""A state as a browser holds it, and the patch that each event makes to that.

The server folds the log, so the client knows no rule of the state. It knows four operations:

    ["set", path, value]    ["delete", path]    ["append", path, text]
    ["splice", start, count, messages]

A splice counts from the start of the transcript, of which a client may hold only the end.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from statebus import ImmutableState, Message, events
from statebus.events import Event
from statebus.values import to_json_data
from statebus.web._show import (
    Json,
    Show,
    allows,
    hides,
    in_full,
    of_shown_calls,
    shown_block,
    shown_call,
    shown_message,
    shown_values,
)

PAGE = 100
Operation = list[Any]


def _as_is(value: object, show: Show) -> object:
    return value


def _open_calls(state: ImmutableState, show: Show) -> list[Json]:
    return [
        {"call": shown_call(state, r.call, show), "status": r.status, "message_id": r.message_id}
        for r in state.open_calls
    ]


#: The attributes of a state that are sent whole when they change, and how each is shown.
_FIELDS: dict[str, Callable[[Any, Show], object]] = {
    "status": _as_is,
    "turn_id": _as_is,
    "run_id": _as_is,
    "current_turn": _as_is,
    "token_count": _as_is,
    "tokens_by_role": _as_is,
    "context_size": _as_is,
    "pinned": _as_is,
    "usage": lambda usage, show: in_full(usage),
    "metadata": lambda metadata, show: shown_values(metadata, show.metadata),
    "error": lambda text, show: text if show.errors else None,
    "summary": lambda said, show: shown_message(said, show) if said and show.summaries else None,
    "permissions": lambda rules, show: rules.to_dict() if show.permissions else None,
    "tool_context": lambda context, show: context.to_dict() if show.tool_context else None,
}
#: The attributes that map a call's key to a text.
_BY_CALL = ("tool_progress", "children")


def view(state: ImmutableState, show: Show, before: int | None = None, limit: int = PAGE) -> Json:
    """Show any state, with the ``limit`` messages that precede index ``before``, or the newest."""
    count = len(state.messages)
    end = count if before is None else min(before, count)
    start = max(end - limit, 0)
    return {
        "session_id": state.session_id,
        "seq": state.seq,
        "cursor": state.cursor,
        "messages": _placed(state, start, end, show),
        "first_index": start,
        "message_count": count,
        "cut_off": state.alternatives(None),
        "draft": _draft(state, show),
        "inbox": [shown_message(message, show) for message in state.inbox],
        "open_calls": _open_calls(state, show),
        **{name: of_shown_calls(state, getattr(state, name), show) for name in _BY_CALL},
        "tasks": [in_full(task) for task in state.tasks.values()],
        "variables": shown_values(state.variables, show.variables),
        **{name: render(getattr(state, name), show) for name, render in _FIELDS.items()},
    }


def patch(old: ImmutableState, new: ImmutableState, event: Event, show: Show) -> list[Operation]:
    """Return what turns the view of ``old`` into that of ``new``, but for seq and cursor."""
    if isinstance(event, events.ReplyDelta):
        return list(_draft_changes(old, new, event, show))
    operations = list(_changes(old, new, event, show))
    if (draft := new.draft) is not None and isinstance(event, events.ReplyStarted):
        operations.append(["set", ["draft"], shown_message(draft, show)])
    elif draft is None and old.draft is not None:
        operations.append(["set", ["draft"], None])
    if not _same(old.open_calls, new.open_calls):
        operations.append(["set", ["open_calls"], _open_calls(new, show)])
    if (cut_off := new.alternatives(None)) != old.alternatives(None):
        operations.append(["set", ["cut_off"], cut_off])
    operations += _inbox_changes(old.inbox, new.inbox, show)
    for name in _BY_CALL:
        was, now = (of_shown_calls(state, getattr(state, name), show) for state in (old, new))
        if was != now:
            operations.append(["set", [name], now])
    for name, render in _FIELDS.items():
        if not _same(getattr(old, name), value := getattr(new, name)):
            operations.append(["set", [name], render(value, show)])
    return operations


def _placed(state: ImmutableState, start: int, end: int, show: Show) -> list[Json]:
    """Show messages of the transcript, each with its alternatives if it has any."""
    shown = [shown_message(message, show) for message in state.messages[start:end]]
    for message in shown:
        if len(ids := state.alternatives(message["id"])) > 1:
            message["alternatives"] = ids
    return shown


def _draft(state: ImmutableState, show: Show) -> Json | None:
    draft = state.draft
    return None if draft is None else shown_message(draft, show)


def _same(old: Any, new: Any) -> bool:
    """Stored values are compared by identity, which is quick and tells 1 from True."""
    if type(old) is list and type(new) is list:
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (type(new) in (str, int, dict) and old == new)


def _changes(
    old: ImmutableState, new: ImmutableState, event: Event, show: Show
) -> Iterator[Operation]:
    was, now = len(old.messages), len(new.messages)
    match event:
        case events.MessageAdded():
            yield ["splice", was, 0, _placed(new, was, now, show)]
        case events.MessageReplaced(message=message):
            place = new.index_of(message.id)
            yield ["splice", place, 1, _placed(new, place, place + 1, show)]
        case events.MessageRemoved():
            place = old.index_of(event.message_id)
            yield ["splice", place, 1, []]
            if any("alternatives" in m for m in _placed(new, place, place + 1, show)):
                yield ["splice", place, 1, _placed(new, place, place + 1, show)]
        case events.Rewound():
            yield ["splice", now, was - now, []]
        case events.BranchSwitched(after=after):
            start = 0 if after is None else new.index_of(after) + 1
            yield ["splice", start, was - start, _placed(new, start, now, show)]
        case events.StateReset():
            yield from (["splice", 0, was, []], ["set", ["tasks"], []], ["set", ["variables"], {}])
        case events.VariableChanged() if allows(show.variables, event.key):
            path = ["variables", event.key]
            yield ["delete", path] if event.deleted else ["set", path, to_json_data(event.value)]
        case events.TaskChanged(task=task, deleted=False):
            yield ["set", ["tasks", list(new.tasks).index(task.id)], in_full(task)]
        case events.TaskChanged(task=task) if task.id in old.tasks:
            yield ["delete", ["tasks", list(old.tasks).index(task.id)]]


def _inbox_changes(old: Sequence[Message], new: Sequence[Message], show: Show) -> list[Operation]:
    """Send only a message that joins the end or leaves, since the others can be large."""
    was, now = [message.id for message in old], [message.id for message in new]
    if set(now) <= set(was):
        gone = [index for index, id in enumerate(was) if id not in now]
        return [["delete", ["inbox", index]] for index in reversed(gone)]
    if now[:-1] == was:
        return [["set", ["inbox", len(was)], shown_message(new[-1], show)]]
    return [["set", ["inbox"], [shown_message(message, show) for message in new]]]


def _draft_changes(
    old: ImmutableState, new: ImmutableState, delta: events.ReplyDelta, show: Show
) -> Iterator[Operation]:
    was = old.draft
    assert was is not None
    if delta.kind != "usage" and hides(was, show):
        return
    if delta.block is None and delta.kind != "usage" and delta.index < len(was.content):
        if delta.kind != "thinking" or show.thinking:
            yield ["append", ["draft", "content", delta.index, delta.kind], delta.text]
        return
    now = new.draft
    assert now is not None
    if delta.kind == "usage":
        path = ["draft", "usage"]
        yield ["delete", path] if now.usage is None else ["set", path, now.usage.to_dict()]
        return
    for index, block in enumerate(now.content):
        # Calls are keyed in order, so a change to one block can give a later call another key.
        if index == delta.index or getattr(block, "key", 0) != getattr(
            was.content[index], "key", 0
        ):
            yield ["set", ["draft", "content", index], shown_block(block, show)]
