"""What a log's events become once some of its messages are erased.

Each event keeps its type, its seq and all that later events depend on: ids, roles, the keys of
calls, and usage. So the new log folds by the same rules, and its checkpoint still holds.
"""

from collections import defaultdict
from collections.abc import Callable

from statebus import events
from statebus._model.agent import Rule
from statebus._model.blocks import (
    Block,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    blank_call,
)
from statebus._model.message import ERASED, Message
from statebus._model.tokens import estimate_tokens
from statebus._state import inbox, tools, turns
from statebus._state.base import Writer
from statebus._state.conversation import entry_of
from statebus._state.hosted import is_compaction
from statebus._state.permissions import exact_rule, hashed
from statebus.events import Event

#: Says whether to erase a message, given its id and the first event that has it.
Select = Callable[[str, Event], bool]
#: The events that repeat some of a message, and bear no mark once that is erased.
_ECHOES = (
    events.LateToolResult,
    events.PermissionsChanged,
    events.RecordStored,
    events.RecordsDeleted,
    events.ReplyDelta,
    events.RuleAdded,
    events.ToolExecuted,
    events.ToolProgressed,
    events.ToolStarted,
    events.ToolStatusChanged,
)


class Eraser:
    """Takes a log's events in order. ``changed`` gathers the new form of each that has one.

    ``selected`` has the first event of each message that is to go, by seq, whether or not it had
    gone already. ``erased`` has the ids of the messages and summaries that lose something now.
    """

    def __init__(self, select: Select) -> None:
        self._select = select
        self.changed: dict[int, Event] = {}
        self.selected: dict[int, Event] = {}
        self.erased: dict[str, None] = {}
        self._doomed: set[str] = set()
        #: Messages that are queued or streaming, and so have had their first event.
        self._coming: set[str] = set()
        #: The keys of the calls that go, and of those whose result does.
        self._calls: set[str] = set()
        self._results: set[str] = set()
        self._rules: set[Rule] = set()
        #: The seq at which each message and each call was added.
        self._seqs: dict[str, int] = {}
        self._call_seqs: dict[str, int] = {}
        #: Each message's place as a summary sees it, and the earliest place that has lost text.
        self._places: dict[str, int] = {}
        self._earliest: int | None = None
        #: What each tool has reported, which goes with its result.
        self._reports: defaultdict[str, list[Event]] = defaultdict(list)
        self._children: dict[str, str] = {}

    @property
    def children(self) -> dict[str, str]:
        """The children of the calls that go or whose result does, by the key of the call."""
        gone = self._calls | self._results
        return {key: child for key, child in self._children.items() if key in gone}

    def take(self, event: Event) -> Event:
        """Return the event as the new log has it."""
        new = self._rewritten(event)
        if new is event or new == event:
            return event
        self.changed[event.seq] = new
        return new

    def _rewritten(self, event: Event) -> Event:
        match event:
            case events.ReplyDelta():
                return self._delta(event)
            case events.ReplyStarted():
                self._begin(event.reply_id, event)
                self._coming.add(event.reply_id)
            case events.MessageQueued():
                self._begin(event.message.id, event)
                self._coming.add(event.message.id)
                return _with(event, message=self._message(event.message))
            case events.MessageAdded():
                return self._added(event)
            case events.MessageReplaced():
                return _sized(event, "message", self._message(event.message))
            case events.Compacted():
                return self._compacted(event)
            case events.ToolStarted() | events.ToolStatusChanged():
                return _with(event, call=self._call(event.call))
            case events.ToolExecuted():
                is_gone = event.call.key in self._results
                result = _blank(event.result) if is_gone else event.result
                return _with(event, call=self._call(event.call), result=result)
            case events.LateToolResult():
                return self._report(event.call.key, _with(event, call=self._call(event.call)))
            case events.ToolProgressed():
                return self._report(event.call_key, event)
            case events.PermissionsChanged() if self._rules:
                rules = [self._rule(rule) for rule in event.permissions.rules]
                return event.replace(permissions=event.permissions.replace(rules=rules))
            case events.RuleAdded():
                return _with(event, rule=self._rule(event.rule))
            case events.ChildStarted():
                self._children[event.call_key] = event.child_id
            case events.ReplyDropped(reply_id=id) | events.MessageWithdrawn(message_id=id):
                self._coming.discard(id)
            case events.StateReset():
                self._coming, self._places, self._earliest = set(), {}, None
        return event

    def _begin(self, message_id: str, event: Event) -> None:
        """An id can be used again once its message has left, so each use is judged by itself."""
        if self._select(message_id, event):
            self._doomed.add(message_id)
            self.selected[event.seq] = event
        else:
            self._doomed.discard(message_id)

    def _added(self, event: events.MessageAdded) -> Event:
        message = event.message
        if message.id not in self._coming:
            self._begin(message.id, event)
        self._coming.discard(message.id)
        keys, is_doomed = [call.key for call in message.tool_calls], message.id in self._doomed
        self._call_seqs.update(dict.fromkeys(keys, event.seq))
        self._seqs[message.id] = event.seq
        # A summary covers a result together with its call, wherever the result was added.
        calls = (self._call_seqs.get(key, event.seq) for key in event.answers)
        self._places[message.id] = min(calls, default=event.seq)
        (self._calls.update if is_doomed else self._calls.difference_update)(keys)
        (self._results.update if is_doomed else self._results.difference_update)(event.answers)
        for key in event.answers if is_doomed else ():
            for report in self._reports.pop(key, ()):
                if (blank := _without_text(report)) != report:
                    self.changed[report.seq] = blank
        return _sized(event, "message", self._message(message))

    def _message(self, message: Message) -> Message:
        if message.id not in self._doomed:
            if self._earliest is None or not any(map(is_compaction, message.content)):
                return message
            self.erased[message.id] = None  # A provider's own summary covers all before it.
            return message.replace(content=[b for b in message.content if not is_compaction(b)])
        links = [*map(self._call, message.tool_calls), *map(_blank, message.tool_results)]
        blank = message.replace(content=links, metadata=None, extra=ERASED)
        if blank == message:
            return message
        self.erased[message.id] = None
        if (place := self._places.get(message.id)) is not None:
            self._earliest = min(place, self._earliest or place)
        return blank

    def _compacted(self, event: events.Compacted) -> Event:
        summary, through = event.summary, self._seqs.get(event.through, event.seq)
        self._begin(summary.id, event)
        if self._earliest is not None and self._earliest <= through:
            self._doomed.add(summary.id)
        blank = self._message(summary)
        if blank is not summary:  # Each summary is written from the one before.
            self._earliest = min(through, self._earliest or through)
        return _sized(event, "summary", blank)

    def _delta(self, event: events.ReplyDelta) -> Event:
        block = event.block
        if event.reply_id in self._doomed and (event.text or block):
            new = event.replace(text="", block=block and _blank(block))
        elif self._earliest is not None and block is not None and is_compaction(block):
            new = event.replace(block=_blank(block))
        else:
            return event
        if new != event:
            self.erased[event.reply_id] = None
        return new

    def _call(self, call: ToolUseBlock) -> Block:
        if call.key not in self._calls:
            return call
        if call.input:
            self._rules |= {exact_rule("allow", call), exact_rule("deny", call)}
        return _blank(call)

    def _rule(self, rule: Rule) -> Rule:
        return hashed(rule) if rule in self._rules else rule

    def _report(self, key: str, event: Event) -> Event:
        if key in self._calls or key in self._results:
            return _without_text(event)
        self._reports[key].append(event)
        return event


def _with(event: Event, **fields: object) -> Event:
    is_same = all(getattr(event, name) is value for name, value in fields.items())
    return event if is_same else event.replace(**fields)


def _sized(event: Event, field: str, message: Message) -> Event:
    if message is getattr(event, field):
        return event
    return event.replace(**{field: message}, tokens=estimate_tokens(message))


def _without_text(report: Event) -> Event:
    if isinstance(report, events.LateToolResult):
        return report.replace(result=_blank(report.result))
    return report.replace(text="")


def _blank(block: Block) -> Block:
    if isinstance(block, ToolUseBlock):
        return blank_call(block)
    if isinstance(block, ToolResultBlock):
        # Whether more results may follow is part of the log's shape.
        extra = {"status": "running"} if tools.says_running(block) else None
        return block.replace(content="", extra=extra)
    return ThinkingBlock("") if isinstance(block, ThinkingBlock) else TextBlock("")


def are_same_but_for_erasure(one: Event, other: Event) -> bool:
    """Whether two copies of a log may have the same event here, of which one has been erased."""
    if one == other or (one.type, one.at, one.cursor) != (other.type, other.at, other.cursor):
        return one == other
    messages = [getattr(e, "message", None) or getattr(e, "summary", None) for e in (one, other)]
    if not isinstance(messages[0], Message) or not isinstance(messages[1], Message):
        return isinstance(one, _ECHOES)
    blocks = [*messages[0].content, *messages[1].content]
    return messages[0].erased or messages[1].erased or any(map(is_compaction, blocks))


def conclude(state: Writer, eraser: Eraser) -> None:
    """Log an erasure, and leave nothing that was erased to be run or answered."""
    first = min(eraser.changed, default=1)
    last = max(eraser.selected, default=0)
    state._emit(events.ContentErased, tuple(eraser.erased), first, last)
    drop_erased_work(state)


def drop_erased_work(state: Writer) -> None:
    """Close the open calls, and withdraw the queued messages, that have been erased."""
    root = state._root
    for record in tools.open_calls(root):
        if entry_of(root, record.message_id).message.erased:
            turns.give_up(state, record)
    for item in root.inbox.queued:
        if item.message.erased:
            inbox.withdraw(state, item.message.id)
