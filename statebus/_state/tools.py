"""Tool calls: which result answers which call, and the steps that a call may take."""

from collections.abc import Iterable, Mapping, Sequence

from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.values import wrong_type
from statebus._state.base import Reader
from statebus._state.buckets import Entry, Root, ToolCall, Tools
from statebus._state.table import Table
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


def awaited(root: Root, among: Iterable[str] | None = None) -> list[str]:
    """Return the keys of the open calls that wait on a person or an outside executor."""
    rows = root.tools.open if among is None else filter(None, map(root.tools.open.get, among))
    return [key for key, _ in rows if find(root, key).status in AWAITING]


def match(root: Root, results: Sequence[ToolResultBlock]) -> tuple[str, ...]:
    """Return the key of the call that each result answers, or refuse them all."""
    keys: list[str] = []
    for result in results:
        key = result.call_key
        row = root.tools.calls.get(key) if key else None
        if row and row[1].call.id == result.tool_use_id and key not in keys:
            if not root.tools.open.get(row[0]) and not says_running(row[1].result):
                step(row[1], "finish")
        else:
            key = _nearest_open(root, result.tool_use_id, keys)
            key = key or _still_running(root, result.tool_use_id, keys)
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


def says_running(result: ToolResultBlock | None) -> bool:
    """Tell whether more results may follow this one, as Anthropic's ``status`` allows."""
    return result is not None and result.extra.get("status") == "running"


def _still_running(root: Root, call_id: str, taken: Sequence[str]) -> str | None:
    running = [key for key, record in root.tools.calls if says_running(record.result)]
    return next(
        (k for k in reversed(running) if k not in taken and find(root, k).call.id == call_id), None
    )


def entered(root: Root, entry: Entry) -> None:
    """Open the calls of a message that was added or replaced, and close those it answers."""
    calls, unfinished = root.tools
    for index, call in enumerate(() if entry.answers else entry.message.tool_calls):
        if row := calls.get(call.key):
            calls = calls.put((call.key, row[1]._replace(call=call)))
        else:
            calls = calls.add((call.key, ToolCall(call, entry.id)))
            unfinished = unfinished.add((call.key, (entry.seq, index)))
    results = entry.message.tool_results if entry.message.role == "user" else ()
    for key, result in zip(entry.answers, results, strict=True):
        if row := calls.get(key):
            # Of several results, the record has the latest, and the id of the first one's message.
            call, message_id, _, started_at, _, first = row[1]
            done = ToolCall(call, message_id, "finished", started_at, result, first or entry.id)
            calls, unfinished = calls.put((key, done)), unfinished.delete(key)
    root.tools = Tools(calls, unfinished)


def left(root: Root, entry: Entry) -> None:
    """Forget the calls of a message that is leaving."""
    calls, unfinished = root.tools
    for call in entry.message.tool_calls:
        calls, unfinished = calls.delete(call.key), unfinished.delete(call.key)
    root.tools = Tools(calls, unfinished)
    _unanswer(root, entry.id, entry.answers)


def rewound(root: Root, leaving: Sequence[Entry]) -> tuple[tuple[str, ToolCall], ...]:
    """Do as `left` for the last messages, at once, and return the rows of their calls."""
    calls, unfinished = root.tools
    made = (entry.message.tool_calls for entry in leaving) if calls else ()
    rows = []
    if first := next(filter(None, made), None):  # Their calls are the last in the table.
        rows, calls = calls.rows_from(calls.place(first[0].key)), calls.before(first[0].key)
        root.tools = Tools(calls, Table.of(row for row in unfinished if calls.get(row[0])))
    for entry in reversed(leaving):
        if entry.answers and any(map(calls.get, entry.answers)):
            _unanswer(root, entry.id, entry.answers)
    return tuple(rows)


def restored(root: Root, entries: Sequence[Entry], rows: Sequence[tuple[str, ToolCall]]) -> None:
    """Undo `rewound`. Each call is as far on as it was."""
    for entry in entries:
        if entry.answers or rows:
            entered(root, entry)
    calls = root.tools.calls
    for row in rows:
        calls = calls.put(row)
    root.tools = Tools(calls, root.tools.open)


def _unanswer(root: Root, message_id: str, keys: Sequence[str]) -> None:
    """The calls that a leaving message answered stay finished, so that none runs twice.

    They may be answered again.
    """
    calls, unfinished = root.tools
    for key in keys:
        row = calls.get(key)
        if row and row[1].result_message_id == message_id:
            record = row[1]._replace(result_message_id=None)
            caller = root.conversation.entries.get(record.message_id)
            assert caller is not None
            index = [call.key for call in caller.message.tool_calls].index(key)
            calls, unfinished = calls.put((key, record)), unfinished.add((key, (caller.seq, index)))
        elif row and (first := root.conversation.entries.get(row[1].result_message_id or "")):
            result = first.message.tool_results[first.answers.index(key)]
            calls = calls.put((key, row[1]._replace(result=result)))
    root.tools = Tools(calls, unfinished)


def apply_status(root: Root, event: ToolStarted | ToolStatusChanged) -> None:
    status = "running" if isinstance(event, ToolStarted) else event.status
    call, message_id, _, started_at, *answer = find(root, event.call.key)
    started_at = event.at if status in ("running", "submitted") else started_at
    record = ToolCall._make((call, message_id, status, started_at, *answer))
    root.tools = Tools(root.tools.calls.put((event.call.key, record)), root.tools.open)
    if isinstance(event, ToolStarted) and event.retry_safe != is_retry_safe(root, event.call):
        keys = root.activity.retry_safe ^ {event.call.key}
        root.activity = root.activity._replace(retry_safe=keys)


def is_retry_safe(root: Root, call: ToolUseBlock) -> bool:
    return call.key in root.activity.retry_safe


def check_status(root: Root, event: ToolStatusChanged) -> None:
    if event.status not in (*AWAITING, "allowed"):
        raise ValueError(f"{event.status!r:.80} is not a status")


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
