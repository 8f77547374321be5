"""Claude Code transcripts, whose records form a tree.

A thread is the path from its last message back to its root. That path misses parallel calls and
their results, which hang beside it, so those are added. The rest was abandoned.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from statebus.formats._wire import ANTHROPIC, Json
from statebus.formats.files._layout import Found, history_key
from statebus.formats.files._types import Node, as_name, first_of, keyword

_SPOKEN = ("user", "assistant")
_MARKS = frozenset(("parentUuid", "leafUuid", "isSidechain", "isSnapshotUpdate"))
_BOOKKEEPING = ("summary", "progress", "attachment", "tag", "mode")


def is_record(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value or "type" not in value:
        return False
    if not _MARKS.isdisjoint(value) or ("uuid" in value and _is_sent_in_a_session(value)):
        return True
    if keyword(value["type"]) in _SPOKEN:
        is_named = not value.keys().isdisjoint(("uuid", "sessionId", "session_id"))
        return is_named and isinstance(value.get("message"), dict)
    kind = keyword(value["type"])
    is_bookkeeping = "-" in kind or kind in _BOOKKEEPING or "subtype" in value
    is_named = not value.keys().isdisjoint(("sessionId", "session_id", "messageId"))
    return is_bookkeeping and is_named and history_key(value) is None


def _is_sent_in_a_session(value: Json) -> bool:
    return "sessionId" in value and isinstance(value.get("message"), dict)


@attrs.define(eq=False)
class _Record:
    """``node`` holds the record's message. It is None for bookkeeping, which only links."""

    node: Node | None
    parent: "_Record | None"
    thread: "_Thread"
    is_meta: bool
    #: With no uuid, no record can name this one as its parent.
    is_unnamed: bool

    @property
    def reply_id(self) -> str:
        message = self.node.value if self.node else {}
        return as_name(message.get("id")) if message.get("role") == "assistant" else ""

    @property
    def calls(self) -> set[str]:
        return self._ids("tool_use", "id")

    @property
    def answers(self) -> set[str]:
        return self._ids("tool_result", "tool_use_id")

    def _ids(self, kind: str, key: str) -> set[str]:
        content = self.node.value.get("content") if self.node else None
        blocks = content if isinstance(content, list) else []
        return {str(b.get(key)) for b in blocks if isinstance(b, dict) and b.get("type") == kind}


@attrs.define(eq=False)
class _Thread:
    agent: str
    session: str = ""
    metadata: Json = attrs.field(factory=dict)
    records: list[_Record] = attrs.field(factory=list)


class Transcript:
    def __init__(self, name: str) -> None:
        self._threads: list[_Thread] = []
        self._by_uuid: dict[str, _Record] = {}
        self._latest: dict[tuple[str, bool, str], _Record] = {}
        self._session = name
        self._has_links = False

    def add(self, node: Node) -> None:
        value = node.value
        uuid, message = as_name(value.get("uuid")), _message(node)
        known = self._by_uuid.get(uuid)
        if known and (known.node and known.node.value) == (message and message.value):
            return  # A resumed session repeats its records.
        if message is None and not uuid:
            return
        self._session = as_name(first_of(value, ("sessionId", "session_id"))) or self._session
        agent = as_name(first_of(value, ("agentId", "parent_tool_use_id")))
        aside = value.get("isSidechain") is True or bool(value.get("parent_tool_use_id"))
        lane = self._session, aside, agent if aside else ""
        parent = self._parent(value, lane)
        thread = parent.thread if parent else self._start(aside and (agent or uuid[:8] or "1"))
        if not aside:
            parent = None if self._has_links and _is_first_prompt(value) else parent
            self._has_links = as_name(value.get("parentUuid")) in self._by_uuid
        is_meta = bool(value.get("isMeta") or _queued_prompt(value))
        record = self._latest[lane] = _Record(message, parent, thread, is_meta, not uuid)
        if uuid:
            self._by_uuid[uuid] = record
        if message:
            thread.session = self._session
            thread.records.append(record)
            if isinstance(cwd := value.get("cwd"), str):
                thread.metadata.setdefault("cwd", cwd[:1000])

    def conversations(self) -> Iterator[Found]:
        for thread in self._threads:
            if entries := _joined(_living(thread.records)):
                name, metadata = thread.session, thread.metadata
                if thread.agent:
                    name = f"{name:.150}-agent-{thread.agent:.50}"
                    metadata = metadata | {"parent_session": thread.session}
                yield Found(name, entries[0], entries, ANTHROPIC, metadata)

    def _parent(self, value: Json, lane: tuple[str, bool, str]) -> _Record | None:
        """Follow the link, across a compaction too. Where it is lost, go by the file's order."""
        _, aside, agent = lane
        parent = self._by_uuid.get(as_name(first_of(value, ("parentUuid", "logicalParentUuid"))))
        if parent is not None and bool(parent.thread.agent) == aside:
            return parent
        is_root = parent is not None or value.get("parentUuid", "") is None
        return None if aside and not agent and is_root else self._latest.get(lane)

    def _start(self, agent: str | bool) -> _Thread:
        self._threads.append(_Thread(str(agent or "")))
        return self._threads[-1]


def _message(node: Node) -> Node | None:
    value = node.value
    kind, message = keyword(value["type"]), value.get("message")
    if prompt := _queued_prompt(value):
        kind, message = "user", {"content": prompt}
    if kind in _SPOKEN and isinstance(message, dict) and "content" in message:
        return node.holding(message | {"role": kind, "timestamp": value.get("timestamp")})
    if kind in _SPOKEN:
        node.report(f"skipped: a {kind} record with no message content")
    elif isinstance(message, dict):
        node.report(f"skipped: the record's type {value['type']!r:.40} is not user or assistant")
    return None


def _queued_prompt(value: Json) -> Any:
    """What is typed while a tool runs is saved only as an attachment."""
    match value:
        case {"attachment": {"type": "queued_command", "prompt": prompt}}:
            return prompt
    return None


def _is_first_prompt(value: Json) -> bool:
    """After records that do name their parents, this is the first prompt, edited."""
    goes_on = any(map(value.get, ("logicalParentUuid", "isCompactSummary", "isMeta")))
    return value["type"] == "user" and value.get("parentUuid", "") is None and not goes_on


def _ancestry(at: _Record | None) -> set[_Record]:
    path: set[_Record] = set()
    while at is not None:
        path.add(at)
        at = at.parent
    return path


def _last_path(records: list[_Record]) -> set[_Record]:
    """A result that is written late does not take the thread back to its call."""
    spoken = (record for record in reversed(records) if not record.answers)
    path = _ancestry(next(spoken, None))
    if records and records[-1].answers.isdisjoint(id for one in path for id in one.calls):
        return _ancestry(records[-1])
    return path | _ancestry(records[-1] if records else None)


def _living(records: list[_Record]) -> list[_Record]:
    path = _last_path(records)
    replies = {record.reply_id for record in path} - {""}
    kept = path | {record for record in records if record.reply_id in replies}
    unanswered = {id for record in kept for id in record.calls}
    unanswered -= {id for record in kept for id in record.answers}
    for record in records:
        answers = record.answers & unanswered
        is_aside = record.is_unnamed or (record.is_meta and record.parent not in path)
        if answers or (is_aside and record.parent in kept):
            kept.add(record)
            unanswered -= answers
    for is_kept, run in itertools.groupby(records, kept.__contains__):
        nodes = [record.node for record in run if record.node]
        if not is_kept:
            nodes[0].report(f"skipped {len(nodes)} of the records from here: an abandoned branch")
    return [record for record in records if record in kept]


def _joined(records: list[_Record]) -> list[Node]:
    """Put the pieces of each reply together, where the first one stands."""
    nodes: list[Node] = []
    replies: dict[str, Json] = {}
    for record in records:
        assert record.node is not None
        message, reply = record.node.value, replies.get(record.reply_id)
        if reply and isinstance(message["content"], list):
            reply["content"] += message["content"]
            reply |= {key: message[key] for key in ("usage", "stop_reason") if message.get(key)}
            continue
        nodes.append(record.node)
        if record.reply_id and isinstance(message["content"], list):
            replies[record.reply_id] = message
        elif message["role"] == "user" and not (record.is_meta or record.answers):
            replies.clear()
    return nodes
