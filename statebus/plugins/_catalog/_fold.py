"""What each event does to a log's rows. There is no I/O here.

A log's changes are gathered in stages. Within one, rows are cut, then edited, then added, so the
same stage of many logs can share a few statements. An event that cuts or edits starts a new stage.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from statebus import Message, TextBlock, ToolCall, ToolResultBlock, ToolUseBlock, events
from statebus.events import Event
from statebus.plugins._catalog._spending import Draft, Meter, ModelCall
from statebus.plugins._catalog._sql import Row
from statebus.plugins._catalog._values import clean, short, stamp
from statebus.plugins._catalog._words import facet, index_terms
from statebus.values import dump_json, load_json

ROLES = ("user", "assistant", "system", "tool")
_ALL = 2**52


@attrs.frozen
class MessageRow:
    seq: int
    message_id: str
    at: datetime
    role: str
    model: str | None
    tokens: int
    copied: bool
    text: str
    words: str


@attrs.define
class CallNews:
    """What has happened to a call. None leaves a column as it is."""

    status: str | None = None
    result_message_id: str | None = None
    is_error: bool | None = None
    error_type: str | None = None
    duration: float | None = None


@attrs.define
class Stage:
    clears: bool = False
    #: A message's id, and the range of seqs that goes, counted from its own.
    cut: tuple[str, int, int] | None = None
    edited: list[MessageRow] = attrs.Factory(list)
    edited_calls: list[Row] = attrs.Factory(list)
    messages: list[MessageRow] = attrs.Factory(list)
    calls: list[Row] = attrs.Factory(list)
    news: dict[str, CallNews] = attrs.Factory(dict)


@attrs.define
class Branch:
    """The messages that a switch brought back, and the calls that they make or answer."""

    #: Each one's event, with the form that it last had, and whether a fork inherited it.
    added: list[tuple[events.MessageAdded, bool]] = attrs.Factory(list)
    calls: list[ToolCall] = attrs.Factory(list)
    durations: dict[str, float] = attrs.Factory(dict)


@attrs.define
class Log:
    """One log's row in ``sessions``, and the changes that are to be stored with it."""

    session_id: str
    log_id: str
    seq: int = 0
    removed: str | None = None
    missed: int = 0
    version: int = 0
    meter: Meter = attrs.Factory(Meter)
    created_at: datetime | None = None
    updated_at: datetime | None = None
    is_changed: bool = False
    _copied: bool = False
    #: All of the session's metadata, if it has changed.
    metadata: Mapping[str, Any] | None = None
    stages: list[Stage] = attrs.Factory(lambda: [Stage()])
    usage: list[Row] = attrs.Factory(list)
    #: The tool of each call, by its key, and the tools that each message answers, by its id.
    tool_of: dict[str, str] = attrs.Factory(dict)
    answered_by: dict[str, list[str]] = attrs.Factory(dict)

    @classmethod
    def of(cls, row: Row) -> "Log":
        *columns, reply = row
        log = cls(*columns)
        log.meter.draft = Draft(*load_json(reply)) if reply else None
        return log

    @property
    def reply(self) -> str | None:
        return None if (draft := self.meter.draft) is None else dump_json(attrs.astuple(draft))

    def fold(self, event: Event, copied: bool) -> None:
        """Take in the next event. It is ``copied`` if a fork inherited it."""
        self._copied = copied
        if not self.seq:  # Rows may be left from before a rebuild.
            self._start_stage(Stage(clears=True))
            self.created_at, self.metadata, self.meter = event.at, {}, Meter()
            self.removed, self.missed = None, 0
        if rule := _RULES.get(type(event)):
            rule(self, event)
        if call := self.meter.take(event, copied):
            self._spend(call)
        self.seq, self.updated_at, self.is_changed = event.seq, event.at, True

    def remove(self, reason: str, last_seq: int) -> None:
        if self.removed is None:
            self.missed = max(last_seq - self.seq, 0)
        self._start_stage(Stage(clears=True))
        self.removed, self.seq, self.meter, self.is_changed = reason, 0, Meter(), True

    def erase(self, forms: Sequence[events.MessageReplaced] | None) -> None:
        """Give erased messages the forms that the log now has. With None, that log is gone."""
        if forms is None:
            self._start_stage(Stage(clears=True))
        else:
            self._replaced(*forms)

    def switch(self, after: str | None, branch: Branch | None) -> None:
        """Put a branch behind a message. Its usage was counted. With None, that log is gone."""
        cut = None if after is None or branch is None else (after, 1, _ALL)
        self._start_stage(Stage(clears=cut is None, cut=cut))
        if branch is None:
            return
        self.tool_of |= {clean(r.call.key): str(short(r.call.name)) for r in branch.calls}
        for added, copied in branch.added:
            self._copied = copied
            self._added(added)
        for record in branch.calls:
            news = self._news(clean(record.call.key))
            news.status, news.duration = record.status, branch.durations.get(record.call.key)

    def _start_stage(self, stage: Stage) -> None:
        if self.stages[-1] == Stage():
            self.stages.pop()
        self.stages.append(stage)

    def _added(self, event: events.MessageAdded) -> None:
        message, stage = event.message, self.stages[-1]
        for call in message.tool_calls:
            key, tool = clean(call.key), str(short(call.name))
            self.tool_of[key] = tool
            at = stamp(message.timestamp)
            stage.calls.append((message.id, key, at, tool, self._copied, _input(call)))
        if keys := [clean(key) for key in event.answers]:
            self.answered_by[message.id] = [self.tool_of[k] for k in keys if k in self.tool_of]
            for key, result in zip(keys, message.tool_results, strict=True):
                news = self._news(key)
                news.status, news.is_error = "finished", result.is_error
                news.error_type = short(result.error_type)
                news.result_message_id = news.result_message_id or message.id
        stage.messages.append(self._row(event))

    def _replaced(self, *edits: events.MessageReplaced) -> None:
        calls = {
            call.key: (edit.message.id, clean(call.key), short(call.name), _input(call))
            for edit in edits
            for call in edit.message.tool_calls
        }
        self.tool_of.update((key, str(tool)) for _, key, tool, _ in calls.values())
        rows = map(self._row, {edit.message.id: edit for edit in edits}.values())
        self._start_stage(Stage(edited=list(rows), edited_calls=list(calls.values())))
        for result in (result for edit in edits for result in edit.message.tool_results):
            if result.call_key:
                news = self._news(clean(result.call_key))
                news.is_error, news.error_type = result.is_error, short(result.error_type)

    def _removed(self, event: events.MessageRemoved) -> None:
        self._start_stage(Stage(cut=(event.message_id, 0, 0)))

    def _rewound(self, event: events.Rewound) -> None:
        self._start_stage(Stage(cut=(event.message_id, int(not event.dropped), _ALL)))

    def _reset(self, event: events.StateReset) -> None:
        self._start_stage(Stage(clears=True))

    def _described(self, event: events.MetadataChanged) -> None:
        self.metadata = event.metadata

    def _call_moved(self, event: events.ToolStatusChanged) -> None:
        self._news(clean(event.call.key)).status = event.status

    def _call_started(self, event: events.ToolStarted) -> None:
        self._news(clean(event.call.key)).status = "running"

    def _call_ended(self, event: events.ToolExecuted) -> None:
        self._news(clean(event.call.key)).duration = event.duration

    def _news(self, key: str) -> CallNews:
        return self.stages[-1].news.setdefault(key, CallNews())

    def _row(self, event: events.MessageAdded | events.MessageReplaced) -> MessageRow:
        message = event.message
        text = clean("\n".join(filter(None, _lines(message))))
        role = "tool" if message.source.kind == "tool" else message.role
        terms = index_terms(text)
        terms.add(facet("role", role))
        if message.tool_results:
            terms.update(facet("tool", tool) for tool in self.answered_by.get(message.id, ()))
        terms.update(facet("tool", str(short(call.name))) for call in message.tool_calls)
        model = short(message.source.model)
        fields = event.seq, message.id, message.timestamp, role, model, event.tokens, self._copied
        return MessageRow(*fields, text, " ".join(terms))

    def _spend(self, call: ModelCall) -> None:
        when, counts = stamp(call.at), [getattr(call.usage, name) for name in COUNTS]
        whose = call.kind, call.provider, call.model
        self.usage.append((call.seq, when, when[:10], *whose, *counts, call.dollars()))


COUNTS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    "reasoning_tokens",
)
_RULES: dict[type[Event], Callable[[Log, Any], None]] = {
    events.MessageAdded: Log._added,
    events.MessageReplaced: Log._replaced,
    events.MessageRemoved: Log._removed,
    events.Rewound: Log._rewound,
    events.StateReset: Log._reset,
    events.MetadataChanged: Log._described,
    events.ToolStatusChanged: Log._call_moved,
    events.ToolStarted: Log._call_started,
    events.ToolExecuted: Log._call_ended,
}


def caller_of(call_key: str) -> str:
    """Return the id of the message that makes a call, with which its key begins."""
    return call_key.rpartition(":")[0]


def _input(call: ToolUseBlock) -> str:
    return dump_json(call.input)


def _lines(message: Message) -> Iterable[str]:
    for block in message.content:
        if isinstance(block, TextBlock):
            yield block.text
        elif isinstance(block, ToolUseBlock):
            yield f"{block.name} {block.arguments if block.input_error else _input(block)}"
        elif isinstance(block, ToolResultBlock) and isinstance(block.content, str):
            yield block.content
        elif isinstance(block, ToolResultBlock):
            yield from (part.text for part in block.content if isinstance(part, TextBlock))
    yield from (file.name for file in message.attachments if file.name)
