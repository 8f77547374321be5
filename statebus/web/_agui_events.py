"""A session's log as the events of one AG-UI run.

The official client is strict: a message is started before it grows, and ended before the run is.
A call is known by its key, since providers' ids repeat, and is sent once its message is stored,
since a reply that is cut short drops its unfinished calls.
"""

from collections.abc import Iterator, Sequence

from statebus import (
    Block,
    ImageBlock,
    ImmutableState,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolUseBlock,
    events,
)
from statebus.events import Event
from statebus.values import dump_json, to_json_data
from statebus.web._show import Json, Show, allows, hides, shown_values

#: The client refuses a frame of over 10 MB, so the oldest messages are left out of a longer one.
_MAX_SNAPSHOT = 8 * 2**20
_ANSWER = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_EDITS = (events.MessageReplaced, events.MessageRemoved, events.Rewound, events.ReplyDropped)


class Run:
    """Follows the turn that holds ``state``, until it ends or a call needs approval."""

    def __init__(self, state: ImmutableState, show: Show, run_id: str) -> None:
        self.state = state
        self.finished = False
        self._show = show
        self._ids = {"threadId": state.session_id, "runId": run_id}
        #: The text that the client has of each message that is growing, and which are started.
        self._sent: dict[str, str] = {}
        self._open: dict[str, str] = {}

    def begin(self, known: Sequence[object]) -> Iterator[Json]:
        """``known`` holds the ids of the messages that the client has."""
        yield {"type": "RUN_STARTED", **self._ids}
        yield from self._resend(known)
        yield self._variables()
        yield from self._finish_if_due(None)

    def advance(self, event: Event) -> Iterator[Json]:
        old, self.state = self.state, self.state.apply(event)
        match event:
            case events.ReplyDelta() if draft := self.state.draft:
                yield from self._grow(draft)
            case events.MessageAdded():
                yield from self._added(event.message, event.answers)
            case events.VariableChanged() if allows(self._show.variables, event.key):
                yield from _variable_change(event, old)
            case events.StateReset():
                yield from (*self._resend(), self._variables())
            case _ if isinstance(event, _EDITS):
                yield from self._resend()
        yield from self._finish_if_due(event)

    def _finish_if_due(self, event: Event | None) -> Iterator[Json]:
        asking = [record.call for record in self.state.open_calls if record.status == "asking"]
        if self.state.turn_id is not None and not asking:
            return
        self.finished = True
        yield from self._end_messages()
        last: Json = {"type": "RUN_FINISHED", **self._ids}
        outcome = event.outcome if isinstance(event, events.TurnEnded) else None
        if self.state.turn_id is not None:
            last["outcome"] = {"type": "interrupt", "interrupts": [_interrupt(c) for c in asking]}
        elif outcome == "cancelled" or isinstance(event, events.StateReset):
            last["outcome"] = {"type": "cancelled"}
        elif outcome not in (None, "completed"):
            text = self.state.error if self._show.errors else None
            last = {"type": "RUN_ERROR", "message": text or "The turn failed.", "code": outcome}
        yield last

    def _texts(self, message: Message) -> Iterator[tuple[str, str, str, str]]:
        """Give the id, the prefix of the events, the role and the text of each part of a reply."""
        if self._show.thinking:
            thoughts = [b.thinking for b in message.content if isinstance(b, ThinkingBlock)]
            yield f"{message.id}:thinking", "REASONING", "reasoning", "".join(thoughts)
        yield message.id, "TEXT", "assistant", message.text

    def _grow(self, message: Message) -> Iterator[Json]:
        for id, prefix, role, text in self._texts(message):
            sent = self._sent.get(id, "")
            if not text.startswith(sent):  # A block was replaced, or an earlier one grew.
                yield from self._resend()
                return
            if text == sent:
                continue
            if id not in self._open:
                yield from self._end_messages()
                self._open[id] = prefix
                if prefix == "REASONING":
                    yield {"type": "REASONING_START", "messageId": id}
                yield {"type": f"{prefix}_MESSAGE_START", "messageId": id, "role": role}
            self._sent[id] = text
            yield {"type": f"{prefix}_MESSAGE_CONTENT", "messageId": id, "delta": text[len(sent) :]}

    def _end_messages(self) -> Iterator[Json]:
        while self._open:
            id, prefix = self._open.popitem()
            yield {"type": f"{prefix}_MESSAGE_END", "messageId": id}
            if prefix == "REASONING":
                yield {"type": "REASONING_END", "messageId": id}

    def _added(self, message: Message, answers: Sequence[str]) -> Iterator[Json]:
        if hides(message, self._show):
            return
        if message.role == "assistant":
            yield from self._grow(message)
            yield from self._end_messages()
            for call in message.tool_calls:
                yield from _call_events(call, message.id)
        elif len(answers) == len(message.content):
            for result in _results(message, answers):
                fields = {name: result[name] for name in ("toolCallId", "content", "role")}
                yield {"type": "TOOL_CALL_RESULT", "messageId": result["id"], **fields}
        else:
            yield from self._resend()

    def _variables(self) -> Json:
        shown = shown_values(self.state.variables, self._show.variables)
        return {"type": "STATE_SNAPSHOT", "snapshot": shown}

    def _resend(self, known: Sequence[object] | None = None) -> Iterator[Json]:
        """The client appends a snapshot's new messages to its own, so clear any out of order."""
        yield from self._end_messages()
        messages = self._transcript()
        if known is None or known != [message["id"] for message in messages[: len(known)]]:
            # It keeps its reasoning through a snapshot that has none.
            thinks = any(message["role"] == "reasoning" for message in messages)
            blank = [{"id": "statebus:blank", "role": "reasoning", "content": ""}]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": blank if thinks else []}
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _transcript(self) -> list[Json]:
        answered: dict[str | None, list[ToolCall]] = {}
        for record in self.state.tool_calls.values():
            answered.setdefault(record.result_message_id, []).append(record)
        groups, size = [], 0
        if draft := self.state.draft:
            self._sent = {id: text for id, _, _, text in self._texts(draft)}
            groups.append(self._reply(draft, []))
        for message in reversed(self.state.messages):
            group = self._messages(message, _keys(message, answered.get(message.id, [])))
            if (size := size + len(dump_json(group).encode())) > _MAX_SNAPSHOT:
                break
            groups.append(group)
        return [message for group in reversed(groups) for message in group]

    def _messages(self, message: Message, answers: Sequence[str]) -> list[Json]:
        if hides(message, self._show):
            return []
        if message.role == "assistant":
            return self._reply(message, message.tool_calls)
        content = message.text if message.role == "system" else _content(message.content)
        own = [{"id": message.id, "role": message.role, "content": content}] if content else []
        return [*_results(message, answers), *own]

    def _reply(self, message: Message, calls: Sequence[ToolUseBlock]) -> list[Json]:
        parts: list[Json] = [
            {"id": id, "role": role, "content": text} for id, _, role, text in self._texts(message)
        ]
        if calls:
            parts[-1]["toolCalls"] = [
                {
                    "id": call.key,
                    "type": "function",
                    "function": {"name": call.name, "arguments": dump_json(call.input)},
                }
                for call in calls
            ]
        return [part for part in parts if part["content"] or "toolCalls" in part]


def _keys(message: Message, records: list[ToolCall]) -> list[str]:
    """Return the key of the call that each result answers. A removed call has only its id."""
    keys = []
    for result in message.tool_results:
        fitting = (r.call.key for r in records if r.result == result and r.call.key not in keys)
        keys.append(next(fitting, result.tool_use_id))
    return keys


def _results(message: Message, answers: Sequence[str]) -> Iterator[Json]:
    for index, (key, result) in enumerate(zip(answers, message.tool_results, strict=True)):
        id = message.id if len(message.content) == 1 else f"{message.id}:result{index}"
        content = result.content if isinstance(result.content, str) else _content(result.content)
        error = {"error": result.error_type or "error"} if result.is_error else {}
        yield {"id": id, "role": "tool", "toolCallId": key, "content": content, **error}


def _content(blocks: Sequence[Block]) -> str | list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock) and block.data:
            source = {"type": "data", "value": block.data, "mimeType": block.media_type}
            parts.append({"type": "image", "source": source})
        elif isinstance(block, ImageBlock) and block.url:
            parts.append({"type": "image", "source": {"type": "url", "value": block.url}})
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _call_events(call: ToolUseBlock, message_id: str) -> Iterator[Json]:
    id = {"toolCallId": call.key}
    yield {
        "type": "TOOL_CALL_START",
        **id,
        "toolCallName": call.name,
        "parentMessageId": message_id,
    }
    yield {"type": "TOOL_CALL_ARGS", **id, "delta": dump_json(call.input)}
    yield {"type": "TOOL_CALL_END", **id}


def _variable_change(event: events.VariableChanged, old: ImmutableState) -> Iterator[Json]:
    path = "/" + event.key.replace("~", "~0").replace("/", "~1")
    if not event.deleted:
        change = {"op": "add", "path": path, "value": to_json_data(event.value)}
        yield {"type": "STATE_DELTA", "delta": [change]}
    elif event.key in old.variables:
        yield {"type": "STATE_DELTA", "delta": [{"op": "remove", "path": path}]}


def _interrupt(call: ToolUseBlock) -> Json:
    return {
        "id": call.key,
        "reason": "tool_call",
        "message": f"Allow {call.name} to run?",
        "toolCallId": call.key,
        "responseSchema": _ANSWER,
    }
