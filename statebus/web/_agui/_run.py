"""A session's log as the events of one AG-UI run."""

from collections.abc import Iterator, Sequence

from statebus import ImmutableState, Message, ToolCall, ToolUseBlock, events
from statebus.events import Event
from statebus.values import to_json_data
from statebus.web._agui._input import RunInput
from statebus.web._agui._marks import Mark
from statebus.web._agui._reply import GrowingReply
from statebus.web._agui._transcript import Transcript, results
from statebus.web._following import Ending, RunWatch
from statebus.web._settings import Settings
from statebus.web._show import Json, allows, hides, hides_call, shown_failure, shown_values
from statebus.web._sse import frame
from statebus.web._submission import Outcome, is_client_call

_ANSWER: Json = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_ANSWER_WITH_EDITS = _ANSWER | {
    "properties": _ANSWER["properties"] | {"editedArgs": {"type": "object"}}
}
_EDITS = (
    events.MessageReplaced,
    events.MessageRemoved,
    events.Rewound,
    events.BranchSwitched,
    events.ReplyDropped,
    events.MessageQueued,
    events.MessageWithdrawn,
)


class Run:
    """Follows the turn or the run that holds an outcome, until it ends or needs the client.

    If a message that the client sent or holds is in the inbox, this goes on to that message's run.
    """

    def __init__(self, app: Settings, asked: RunInput, outcome: Outcome) -> None:
        self.state = outcome.state
        self.finished = False
        queued = {message.id for message in self.state.inbox}
        held = [id for id in (*asked.known, outcome.message_id) if id in queued]
        self.awaited = held[-1] if held else None
        self._app = app
        self._asked = asked
        self._watch = RunWatch(self.state, self.awaited, outcome.overtakes, self._is_clients)
        self._transcript = Transcript(app.show, asked.addresses)
        self._reply = GrowingReply(self._transcript)
        self._ids = {"threadId": self.state.session_id, "runId": asked.run_id}
        self._has_reasoning = any(id.endswith(":thinking") for id in asked.known)
        #: Whether the client's list still ends with the queued messages, as a snapshot does.
        self._ends_with_inbox = False
        self._sent_mark: Json | None = None

    def begin(self) -> Iterator[Json]:
        yield {"type": "RUN_STARTED", **self._ids}
        yield from self._resend(self._asked.known)
        yield self._variables()
        yield from self._finish_if_due(None)

    def start_again(self, state: ImmutableState) -> Iterator[Json]:
        """Go on from the state after an erasure."""
        self.state = state
        yield from self._resend()

    def advance(self, event: Event) -> Iterator[Json]:
        old, self.state = self.state, self.state.apply(event)
        match event:
            case events.ReplyDelta() if draft := self._transcript.draft(self.state):
                self._ends_with_inbox = False
                # It does not continue if a block was replaced, or an earlier one grew.
                is_growth = self._reply.continues(draft)
                yield from self._reply.grow(draft) if is_growth else self._resend()
            case events.MessageAdded() if self._is_in_place(event.message, old):
                pass
            case events.MessageAdded():
                self._ends_with_inbox = False
                yield from self._added(event.message, event.answers)
            case events.VariableChanged() if allows(self._app.show.variables, event.key):
                yield from _variable_change(event, old)
            case events.StateReset():
                yield from (*self._resend(), self._variables())
            case _ if isinstance(event, _EDITS):
                yield from self._resend()
        yield from self._finish_if_due(event)

    def cut_off(self) -> bytes:
        return frame({"type": "RUN_ERROR", "message": "The stream was cut off.", "code": "cut_off"})

    def _is_clients(self, record: ToolCall) -> bool:
        is_offered = record.call.name in self._asked.tool_names
        return is_offered and is_client_call(self._app, self.state, record.call.key)

    def _is_in_place(self, message: Message, old: ImmutableState) -> bool:
        """Whether a message has only moved from the head of the inbox to the transcript's end."""
        return self._ends_with_inbox and [message.id] == [first.id for first in old.inbox[:1]]

    def _added(self, message: Message, answers: Sequence[str]) -> Iterator[Json]:
        if hides(message, self._app.show):
            return
        if message.role == "assistant" and self._reply.continues(message):
            is_whole = self._reply.has_calls_of(message)
            yield from self._reply.finish(message)
            if not is_whole:
                yield from self._refresh()
        elif message.role != "assistant" and len(answers) == len(message.content):
            for result in results(message, answers, self._asked.addresses):
                fields = {name: result[name] for name in ("toolCallId", "content", "role")}
                yield {"type": "TOOL_CALL_RESULT", "messageId": result["id"], **fields}
        else:  # A user spoke, a guard changed the reply, or it lost its unfinished calls.
            yield from self._resend()

    def _finish_if_due(self, event: Event | None) -> Iterator[Json]:
        if ending := self._watch.ending(self.state, event):
            self.finished = True
            yield from self._reply.end()
            yield from self._last_snapshot()
            yield self._last_event(ending)

    def _last_snapshot(self) -> Iterator[Json]:
        if self._mark() != self._sent_mark:
            yield from self._refresh()

    def _last_event(self, ending: Ending) -> Json:
        if ending.kind == "failed":
            text = shown_failure(self.state, self._app.show)
            return {"type": "RUN_ERROR", "message": text, "code": ending.code}
        last: Json = {"type": "RUN_FINISHED", **self._ids}
        if ending.kind == "cancelled":
            last["outcome"] = {"type": "cancelled"}
        elif asking := [record.call for record in ending.calls if record.status == "asking"]:
            last["outcome"] = {"type": "interrupt", "interrupts": [*map(self._interrupt, asking)]}
        elif keys := [record.call.key for record in ending.calls]:
            last["outcome"] = {"type": "success", "pendingToolCallIds": keys}
        return last

    def _interrupt(self, call: ToolUseBlock) -> Json:
        asked = {"id": call.key, "responseSchema": _ANSWER}
        if hides_call(self.state, call.key, self._app.show):
            return asked | {"reason": "confirmation", "message": "Allow a tool to run?"}
        question = f"Allow {call.name} to run?"
        about = {"reason": "tool_call", "message": question, "toolCallId": call.key}
        return asked | about | {"responseSchema": _ANSWER_WITH_EDITS}

    def _variables(self) -> Json:
        shown = shown_values(self.state.variables, self._app.show.variables)
        return {"type": "STATE_SNAPSHOT", "snapshot": shown}

    def _mark(self) -> Json | None:
        return Mark.of(self._app, self.state).as_metadata() if self._app.client_variables else None

    def _messages(self) -> list[Json]:
        return self._transcript.snapshot(self.state, self._reply.calls, self._sent_mark)

    def _refresh(self) -> Iterator[Json]:
        """Send the messages again to a client that has them all, in order unless any is queued."""
        return self._resend(None if self.state.inbox else ())

    def _resend(self, known: Sequence[str] | None = None) -> Iterator[Json]:
        """The client appends a snapshot's new messages to its own, so clear any out of order."""
        yield from self._reply.restart(self._transcript.draft(self.state))
        self._sent_mark = self._mark()
        messages = self._messages()
        ids = [message["id"] for message in messages]
        sent = set(ids)
        queued = [m.id for m in self.state.inbox if not hides(m, self._app.show)]
        self._ends_with_inbox = sent.issuperset(queued)
        has_reasoning = any(message["role"] == "reasoning" for message in messages)
        self._has_reasoning |= has_reasoning or self._reply.has_reasoned
        # It drops what a snapshot lacks, but keeps its reasoning through one that has none.
        kept = [id for id in known or () if id in sent or id.endswith(":thinking")]
        if known is None or kept != ids[: len(kept)]:
            blank = [{"id": "statebus:blank", "role": "reasoning", "content": ""}]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": blank if self._has_reasoning else []}
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def _variable_change(event: events.VariableChanged, old: ImmutableState) -> Iterator[Json]:
    path = "/" + event.key.replace("~", "~0").replace("/", "~1")
    if not event.deleted:
        change = {"op": "add", "path": path, "value": to_json_data(event.value)}
        yield {"type": "STATE_DELTA", "delta": [change]}
    elif event.key in old.variables:
        yield {"type": "STATE_DELTA", "delta": [{"op": "remove", "path": path}]}
