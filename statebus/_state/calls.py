"""The commands that take a tool call from the model's request to exactly one result."""

from statebus._model.blocks import ToolResultBlock, ToolUseBlock, blank_call
from statebus._model.message import Message
from statebus._state import tools
from statebus._state.base import Writer
from statebus._state.buckets import Root, ToolCall
from statebus._state.conversation import add_message, entry_of
from statebus._state.guards import guard_result
from statebus._state.permissions import decide, strictest
from statebus._state.turns import close_call, give_up, put_back
from statebus.events import LateToolResult, ToolStarted, ToolStatusChanged


def advance(state: Writer, call: str | ToolUseBlock, action: str, retry_safe: bool) -> ToolCall:
    """Take a call as far towards ``action`` (run or submit) as the rules allow, and return it."""
    record = tools.find(state._root, call)
    call = record.call
    if record.status == "finished":
        return record
    verdict = strictest(call, state._root.permissions, state._policy.permissions)
    if record.status not in tools.NOT_STARTED:
        tools.step(record, action)
    elif entry_of(state._root, record.message_id).message.erased:
        give_up(state, record)  # It has lost its arguments, and must not run with the defaults.
    elif verdict == "deny":
        close_call(state, call, "denied")
    elif call.input_error is not None:
        problem = f"The arguments could not be read ({call.input_error}). Send the call again."
        close_call(state, call, "invalid_arguments", problem)
    elif record.status == "pending" and verdict == "ask":
        state._emit(ToolStatusChanged, call, tools.step(record, "ask"))
    elif record.status != "asking":
        status = tools.step(record, action)
        if retry_safe:
            state._policy.need_format_2("retry_safe=")
        if status == "running":
            state._emit(ToolStarted, call, retry_safe)
        else:
            state._emit(ToolStatusChanged, call, status)
    return tools.find(state._root, call)


def is_decided(root: Root, call: ToolUseBlock) -> bool:
    """Whether a call that was asking has been answered, by a person or by a new deny rule."""
    row = root.tools.calls.get(call.key)
    if row is None or row[1].status != "asking":
        return True
    return decide(root.permissions, call) == "deny"


def take_back(state: Writer, started: ToolCall) -> None:
    """Undo the start of a call whose tool never ran, if nothing has happened to it since."""
    row = state._root.tools.calls.get(started.call.key)
    if row and row[1] == started and not put_back(state, started.call):
        close_call(state, started.call, "not_run")


def cut_off(state: Writer, call: ToolUseBlock) -> None:
    """Give up on a tool that is still running."""
    if not put_back(state, call):
        close_if_open(state, call.key, "interrupted", None)


def close_if_open(state: Writer, key: str, error_type: str, text: str | None) -> ToolResultBlock:
    """Close a call unless it has a result, and return the one that it then has."""
    record = tools.find(state._root, key)
    if record.result is None:
        close_call(state, record.call, error_type, text)
    result = tools.find(state._root, key).result
    assert result is not None
    return result


def _finish(
    state: Writer, call: str | ToolUseBlock, result: object, is_error: bool
) -> ToolResultBlock:
    record = tools.find(state._root, call)
    message = Message.tool_result(record.call, result, is_error)
    if record.result is not None and record.result == message.content[0]:
        return record.result
    message = guard_result(state._policy.guards, state.session_id, message)
    if record.result is None:
        add_message(state, message, must_keep=True)
    elif record.result != message.tool_results[0]:
        _emit_late(state, record.call, message.tool_results[0])
    return record.result or message.tool_results[0]


def record_result(
    state: Writer, call: ToolUseBlock, message: Message, late: bool
) -> ToolResultBlock:
    """Store what a tool returned, and return the result that its call then has."""
    row = state._root.tools.calls.get(call.key)
    if row is None or row[1].result is not None or late:
        logged = log_late_result(state, call, message)
        return (row and row[1].result) or logged
    message = guard_result(state._policy.guards, state.session_id, message)
    add_message(state, message, must_keep=True)
    return message.tool_results[0]


def log_late_result(state: Writer, call: ToolUseBlock, message: Message) -> ToolResultBlock:
    (result,) = guard_result(state._policy.guards, state.session_id, message).tool_results
    _emit_late(state, call, result)
    return result


def _emit_late(state: Writer, call: ToolUseBlock, result: ToolResultBlock) -> None:
    """A tool can outlive its turn, and must not bring back what was erased since."""
    root = state._root
    if root.edits.erased:
        row = root.tools.calls.get(call.key)
        ids = (row[1].message_id, row[1].result_message_id or "") if row else ("", "")
        # Of a message that has left the transcript, the state cannot tell.
        call_is_gone, result_is_gone = (
            entry is None or entry.message.erased
            for entry in map(root.conversation.entries.get, ids)
        )
        if call_is_gone:
            call = blank_call(call)
        if call_is_gone or result_is_gone:
            result = result.replace(content="", extra=None)
    state._emit(LateToolResult, call, result)


class CallWriter(Writer):
    __slots__ = ()

    def finish_tool(
        self, call: str | ToolUseBlock, result: object, *, is_error: bool = False
    ) -> ToolResultBlock:
        """Give a call the result that an outside executor got, and return the one it now has.

        If it was closed already, the new result is only logged, as a `LateToolResult`.
        """
        stored = _finish(self, call, result, is_error)
        self._settle()
        return stored
