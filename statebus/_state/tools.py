"""Tool calls: which result answers which call, and the steps that a call may take."""

from collections.abc import Mapping, Sequence

from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.values import wrong_type
from statebus._state.base import Reader, applies
from statebus._state.buckets import Entry, Root, ToolCall, Tools
from statebus._state.views import Lookup
from statebus.errors import NotFoundError, ToolStateError
from statebus.events import ToolStarted, ToolStatusChanged

#: For each status, the steps that are allowed and the status that each leads to.
STEPS: Mapping[str, Mapping[str, str]] = {
    "pending": {
        "ask": "asking",
        "approve": "allowed",
        "deny": "finished",
        "run": "running",
        "submit": "submitted",
        "finish": "finished",
    },
    "asking": {"approve": "allowed", "deny": "finished", "finish": "finished"},
    "allowed": {"deny": "finished", "run": "running", "submit": "submitted", "finish": "finished"},
    "running": {"finish": "finished"},
    "submitted": {"finish": "finished"},
    "finished": {},
}
NOT_STARTED = ("pending", "asking", "allowed")
AWAITING = ("asking", "submitted")


def step(record: ToolCall, action: str) -> str:
    """Return the status that ``action`` leads to, or refuse it."""
    steps = STEPS[record.status]
    if action not in steps:
        raise ToolStateError(
            f"cannot {action} call {record.call.key!r} ({record.call.name!r}): it is "
            f"{record.status}, which allows {', '.join(steps) or 'nothing more'}"
        )
    return steps[action]


def find(root: Root, call: str | ToolUseBlock) -> ToolCall:
    """Find a call by its key. A block that no message has keyed is found by its id, if open."""
    if isinstance(call, ToolUseBlock):
        key = call.key or _nearest_open(root, call.id, ()) or call.id
    elif isinstance(call, str):
        key = call
    else:
        raise wrong_type("call", "a ToolUseBlock or its key", call)
    row = root.tools.calls.get(key)
    if row is None:
        raise NotFoundError(
            f"session {root.session_id!r} has no tool call with the key {key!r:.300}; take "
            "call.key (not call.id) from message.tool_calls or state.pending_calls"
        )
    return row[1]


def open_calls(
    root: Root, statuses: Sequence[str] = (*NOT_STARTED, "running", "submitted")
) -> list[ToolCall]:
    records = [find(root, key) for key, _ in sorted(root.tools.open, key=lambda row: row[1])]
    return [record for record in records if record.status in statuses]


def match(root: Root, results: Sequence[ToolResultBlock]) -> tuple[str, ...]:
    """Return the key of the call that each result answers, or refuse them all."""
    keys: list[str] = []
    for result in results:
        key = result.call_key
        row = root.tools.calls.get(key) if key else None
        if row and row[1].call.id == result.tool_use_id and key not in keys:
            if not root.tools.open.get(row[0]):
                step(row[1], "finish")
        else:
            key = _nearest_open(root, result.tool_use_id, keys)
        if key is None:
            raise ToolStateError(
                f"session {root.session_id!r}: the result for {result.tool_use_id!r:.300} answers "
                "no open call; add the assistant message that makes the call first, and answer "
                "each call once"
            )
        keys.append(key)
    return tuple(keys)


def _nearest_open(root: Root, call_id: str, taken: Sequence[str]) -> str | None:
    fitting = [
        (-seq, index, key)
        for key, (seq, index) in root.tools.open
        if key not in taken and find(root, key).call.id == call_id
    ]
    return min(fitting)[2] if fitting else None


def entered(root: Root, entry: Entry) -> None:
    """Open the calls of a message that was added or replaced, and close those it answers."""
    calls, unfinished = root.tools
    for index, call in enumerate(entry.message.tool_calls):
        if row := calls.get(call.key):
            calls = calls.put((call.key, row[1]._replace(call=call)))
        else:
            calls = calls.add((call.key, ToolCall(call, entry.id)))
            unfinished = unfinished.add((call.key, (entry.seq, index)))
    for key, result in zip(entry.answers, entry.message.tool_results, strict=True):
        if row := calls.get(key):
            done = row[1]._replace(status="finished", result=result, result_message_id=entry.id)
            calls, unfinished = calls.put((key, done)), unfinished.delete(key)
    root.tools = Tools(calls, unfinished)


def left(root: Root, entry: Entry) -> None:
    """Forget the calls of a message that is leaving.

    Those that it answered stay finished, so that none runs twice, but may be answered again.
    """
    calls, unfinished = root.tools
    for call in entry.message.tool_calls:
        calls, unfinished = calls.delete(call.key), unfinished.delete(call.key)
    for key in entry.answers:
        row = calls.get(key)
        if row and row[1].result_message_id == entry.id:
            record = row[1]._replace(result_message_id=None)
            caller = root.conversation.entries.get(record.message_id)
            assert caller is not None
            index = [call.key for call in caller.message.tool_calls].index(key)
            calls, unfinished = calls.put((key, record)), unfinished.add((key, (caller.seq, index)))
    root.tools = Tools(calls, unfinished)


@applies(ToolStarted)
@applies(ToolStatusChanged)
def _moved(root: Root, event: ToolStarted | ToolStatusChanged) -> None:
    status = "running" if isinstance(event, ToolStarted) else event.status
    started_at = event.at if status in ("running", "submitted") else None
    record = find(root, event.call.key)._replace(status=status, started_at=started_at)
    root.tools = Tools(root.tools.calls.put((event.call.key, record)), root.tools.open)


class ToolReader(Reader):
    __slots__ = ()

    @property
    def tool_calls(self) -> Mapping[str, ToolCall]:
        """Every call in the transcript, by key."""
        return Lookup(self._root.tools.calls)

    @property
    def open_calls(self) -> list[ToolCall]:
        """Where each call that has no result yet stands."""
        return open_calls(self._root)

    @property
    def pending_calls(self) -> list[ToolUseBlock]:
        """The calls that never started, those awaiting approval among them."""
        return [record.call for record in open_calls(self._root, NOT_STARTED)]

    @property
    def has_awaiting_tool_calls(self) -> bool:
        """Whether any call waits on a person or an outside executor."""
        return bool(open_calls(self._root, AWAITING))
