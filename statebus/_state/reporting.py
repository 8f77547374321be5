"""The transcript as a view of what a framework does: its messages, and the tools that it runs.

The framework has acted already, so these commands find a place for what the usual rules refuse.
Only a guard stops them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from statebus._model.blocks import Block, TextBlock, ToolResultBlock, ToolUseBlock, with_key
from statebus._model.message import Message, Source
from statebus._model.values import thaw, wrong_type
from statebus._state import calls, tools, turns
from statebus._state.base import Reader
from statebus._state.buckets import ToolCall
from statebus._state.conversation import add_message, entry_of, is_repeat
from statebus._state.editing import links_of
from statebus._state.guards import guard_result
from statebus._state.permissions import strictest
from statebus._state.state import AppState
from statebus.errors import RefusedError, ToolStateError
from statebus.events import MessageReplaced, ToolStatusChanged


def find_call(state: Reader, call_id: str) -> ToolCall | None:
    """Return the latest call in the transcript that has this id of the provider's.

    If one reply has used the id more than once, it is the first of those calls that has no result.
    """
    return _first_open(_calls_with_id(state, call_id))


def _calls_with_id(state: Reader, call_id: str) -> list[ToolCall]:
    """Return those of the latest message that has any, in their order."""
    rows = state._root.tools.calls.rows
    found: list[ToolCall] = []
    for place in reversed(range(rows.size)):
        record = rows.at(place)[1]
        if found and record.message_id != found[0].message_id:
            break
        if record.call.id == call_id:
            found.insert(0, record)
    return found


def _first_open(records: list[ToolCall]) -> ToolCall | None:
    return next((r for r in records if r.result is None), records[-1] if records else None)


def abandon_call(state: AppState, call: str | ToolUseBlock) -> Message | None:
    """Close a call that will never get a result, and return the message of the one it now has.

    The model is told that the tool was not run or, if it had started, that it was interrupted.
    """
    if (record := tools.find(state._root, call)).result is None:
        turns.give_up(state, record)
        state._settle()
    message_id = tools.find(state._root, record.call.key).result_message_id
    return entry_of(state._root, message_id).message if message_id else None


def put_message(state: AppState, message: Message) -> Message:
    """Put a framework's message in the transcript, and return it as it is stored.

    One whose id is there is an edit. A second result for a call takes the place, and the id, of the
    first. A result that has no call is shown as text. What was erased stays so.
    """
    if type(message) is not Message:
        raise wrong_type("message", "a Message", message)
    root = state._root
    if entry := root.conversation.entries.get(message.id):
        stored = _edit(state, entry.message, message)
    elif len(message.content) == 1 and message.tool_results:
        stored = _show_result(state, message)
    else:
        stored = _add(state, message)
    state._settle()
    return stored


def _add(state: AppState, message: Message) -> Message:
    try:
        state.add_message(message)
    except ToolStateError:
        blocks = [part for block in message.content for part in _as_text(block)]
        add_message(state, state._guarded(message.replace(content=blocks, source=Source("tool"))))
    return entry_of(state._root, message.id).message


def _as_text(block: Block) -> list[Block]:
    if not isinstance(block, ToolResultBlock):
        return [block]
    return [TextBlock(block.content)] if isinstance(block.content, str) else [*block.content]


def _edit(state: AppState, old: Message, new: Message) -> Message:
    if old.erased or is_repeat(old, new):
        return old
    if links_of(new) != links_of(old):
        state.remove_message(old.id)
        return _add(state, new.replace(usage=None))
    keys = iter([call.key for call in old.tool_calls] or entry_of(state._root, old.id).answers)
    content = [_keyed(block, keys) for block in new.content]
    new = new.replace(content=content, timestamp=old.timestamp, usage=old.usage)
    if len(content) == 1 and new.tool_results:
        new = guard_result(state._policy.guards, state.session_id, new)
    else:
        new = state._guarded(new)
    if is_repeat(old, new):
        return old
    state._emit(MessageReplaced, new, state._tokens(new))
    return new


def _keyed(block: Block, keys: Iterator[str]) -> Block:
    if isinstance(block, ToolUseBlock):
        return with_key(block, next(keys))
    return block.replace(call_key=next(keys)) if isinstance(block, ToolResultBlock) else block


def _show_result(state: AppState, message: Message) -> Message:
    root, (result,) = state._root, message.tool_results
    record = find_call(state, result.tool_use_id)
    if record is None:
        return _add(state, message)
    result = result.replace(call_key=record.call.key)
    if record.outcome == "denied":  # The framework words a denial in its own way.
        result = result.replace(is_error=True, error_type="denied")
    if record.result_message_id is None:
        guarded = guard_result(
            state._policy.guards, root.session_id, message.replace(content=result)
        )
        add_message(state, guarded, must_keep=True)
        return guarded
    entry = entry_of(root, record.result_message_id)
    old = entry.message
    first = old.tool_results[entry.answers.index(record.call.key)]
    content = [result if block is first else block for block in old.content]
    return _edit(state, old, message.replace(id=old.id, content=content))


def check(state: AppState, call_id: str) -> ToolCall | None:
    """Apply the permission rules to a call that has not started, and do not start it."""
    record = find_call(state, call_id)
    if record is None or record.status not in tools.NOT_STARTED:
        return record
    verdict = _verdict(state, record.call)
    return record if verdict == "allow" else ask(state, call_id, is_outside=False)


def start(
    state: AppState,
    call_id: str,
    is_approved: bool,
    name: str | None,
    input: Mapping[str, Any] | None,
) -> ToolCall | None:
    """Take a call as far towards running as the rules allow, for the tool that will really run."""

    def as_run(call: ToolUseBlock) -> ToolUseBlock:
        if name in (None, call.name) and (input is None or input == thaw(call.input)):
            return call
        given = call.input if input is None else input
        return call.replace(name=name or call.name, input=given, arguments=None, input_error=None)

    records = _calls_with_id(state, call_id)
    record = _first_open([r for r in records if as_run(r.call) is r.call] or records)
    if record is None or state._root.turns.cancelling:
        return record
    changed = as_run(record.call)
    if changed is not record.call and _needs_approval(state, record, changed) and not is_approved:
        return _ask_about_change(state, record, changed)
    if record.status in ("running", "finished"):
        return record
    if record.status == "submitted" or (is_approved and record.status != "allowed"):
        state._emit(ToolStatusChanged, record.call, "allowed")
    return calls.advance(state, record.call.key, "run", retry_safe=False)


def _verdict(state: AppState, call: ToolUseBlock) -> str:
    return strictest(call, state._root.permissions, state._policy.permissions)


def _needs_approval(state: AppState, record: ToolCall, changed: ToolUseBlock) -> bool:
    """Whether a rule asks about a change that no approval of the model's own call covers.

    An approval covers other arguments for the same tool. Middleware adds such things as keys,
    which should not reach the transcript without need.
    """
    verdict, own = _verdict(state, changed), _verdict(state, record.call)
    if verdict == "deny":
        raise RefusedError("a rule denies the call as it was changed")
    if verdict == "allow" or own == "deny":
        return False
    return changed.name != record.call.name or (own == "allow" and record.status != "allowed")


def _ask_about_change(state: AppState, record: ToolCall, changed: ToolUseBlock) -> ToolCall:
    """Put the changed call in the transcript, so that a person approves what will run."""
    if record.status not in tools.NOT_STARTED:
        raise RefusedError("a rule asks about the call as it was changed, but it has started")
    old = entry_of(state._root, record.message_id).message
    blocks = [changed if getattr(b, "key", None) == changed.key else b for b in old.content]
    _edit(state, old, old.replace(content=blocks))
    state._emit(ToolStatusChanged, tools.find(state._root, changed.key).call, "asking")
    return tools.find(state._root, changed.key)


def ask(state: AppState, call_id: str, is_outside: bool) -> ToolCall | None:
    """Have a call wait for a person or an outside executor. An approval that has come stands."""
    record = find_call(state, call_id)
    if record is None or record.status == "finished":
        return record
    verdict = _verdict(state, record.call)
    is_held = verdict == "ask" and record.status in ("pending", "asking")
    status = "submitted" if is_outside and not is_held else "asking"
    if record.status == status:
        return record
    if verdict == "deny":
        turns.close_call(state, record.call, "denied")
    elif is_outside or record.status != "allowed":
        state._emit(ToolStatusChanged, record.call, status)
    return tools.find(state._root, record.call.key)


def finish(state: AppState, call_id: str, value: object, is_error: bool) -> Message | None:
    record = find_call(state, call_id)
    if record is None:
        return None
    error_type = "error" if is_error else None
    return put_message(
        state, Message.tool_result(record.call, value, is_error, error_type=error_type)
    )
