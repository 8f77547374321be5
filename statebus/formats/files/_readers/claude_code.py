"""Claude Code transcripts, whose records form a tree.

A thread is the path from its last message back to its root. That path misses parallel calls and
their results, which hang beside it, so those are added. The rest was abandoned. A compaction's
summary is put where it ends: before the messages that Claude Code kept beside it, if it kept any.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from statebus.formats._wire import ANTHROPIC, Json
from statebus.formats.files._envelope import history_key
from statebus.formats.files._types import Found, Inserted, Node, as_name, first_of, keyword

_SPOKEN = ("user", "assistant")
_MARKS = frozenset(("parentUuid", "leafUuid", "isSidechain", "isSnapshotUpdate"))
_BOOKKEEPING = ("summary", "progress", "attachment", "tag", "mode")
#: How the user messages begin that Claude Code writes itself and does not mark with ``isMeta``.
_CONTEXT = (
    *("<local-command-", "<bash-stdout>", "<bash-stderr>", "<task-notification>"),
    "[Request interrupted by user",
)


def is_record(value: Json) -> bool:
    if "role" in value or "type" not in value:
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
    #: At a compaction, the first of the earlier records that stayed in the model's window.
    first_kept: "_Record | None" = None
    reply_id: str = ""
    #: The ids of the calls that it makes, and of those that it answers.
    calls: set[str] = attrs.field(factory=set)
    answers: set[str] = attrs.field(factory=set)

    def __attrs_post_init__(self) -> None:
        message = self.node.value if self.node else {}
        if message.get("role") == "assistant":
            self.reply_id = as_name(message.get("id"))
        content = message.get("content")
        for block in content if type(content) is list else ():
            kind = block.get("type") if type(block) is dict else None
            if kind == "tool_use":
                self.calls.add(str(block.get("id")))
            elif kind == "tool_result":
                self.answers.add(str(block.get("tool_use_id")))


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
        #: Each title, by the uuid of the record or the id of the session that it is for.
        self._titles: dict[str, Node] = {}

    def take(self, node: Node) -> bool:
        if not is_record(node.value):
            return False
        match node.value:
            case {"type": "summary", "summary": str(title), "leafUuid": str(owner)}:
                self._titles[owner] = node.holding(title[:1000])
            case {"type": "custom-title", "customTitle": str(title), "sessionId": str(owner)}:
                self._titles[owner] = node.holding(title[:1000])
            case _:
                self._add(node)
        return True

    def _add(self, node: Node) -> None:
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
        match value:
            case {"compactMetadata": {"preservedSegment": {"headUuid": str(head)}}}:
                record.first_kept = self._by_uuid.get(head)
        if message:
            thread.session = self._session
            thread.records.append(record)
            if isinstance(cwd := value.get("cwd"), str):
                thread.metadata.setdefault("cwd", cwd[:1000])

    def conversations(self) -> Iterator[Found]:
        self._give_titles()
        living = [_living(thread.records) for thread in self._threads]
        self._report_abandoned({record for records in living for record in records})
        for thread, records in zip(self._threads, living, strict=True):
            if messages := _joined(_summaries_placed(records)):
                name, metadata = thread.session, thread.metadata
                if thread.agent:
                    name = f"{name:.150}-agent-{thread.agent:.50}"
                    metadata = metadata | {"parent_session": thread.session}
                yield Found(name, messages[0], messages, ANTHROPIC, metadata)

    def _give_titles(self) -> None:
        threads = {thread.session: thread for thread in self._threads if not thread.agent}
        # The title that the user gave a session comes last, and so wins.
        for owner, title in sorted(self._titles.items(), key=lambda item: item[0] in threads):
            record = self._by_uuid.get(owner)
            if thread := record.thread if record else threads.get(owner):
                thread.metadata["title"] = title.value
            else:
                title.skip_bookkeeping("the title of another session")

    def _report_abandoned(self, living: set[_Record]) -> None:
        records = (record for thread in self._threads for record in thread.records)
        if nodes := [record.node for record in records if record.node and record not in living]:
            nodes[0].report(f"skipped {len(nodes):,} of the records from here: an abandoned branch")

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
    if kind not in _SPOKEN:
        if isinstance(message, dict):
            node.report(
                f"skipped: the record's type {value['type']!r:.40} is not user or assistant"
            )
        else:
            node.skip_bookkeeping(f"a {kind!r:.40} record")
    elif not isinstance(message, dict):
        node.report(f"skipped: a {kind} record with no message")
    elif "content" not in message:
        node.report(f"skipped: a {kind} record whose message has no content")
    elif value.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        node.skip_bookkeeping("a notice that Claude Code shows as a reply")
    else:
        message = message | {"role": kind, "timestamp": value.get("timestamp")}
        if kind == "user" and value.get("isCompactSummary"):
            return node.holding(Inserted(message, "summary"))
        is_inserted = kind == "user" and (value.get("isMeta") or _is_context(message))
        return node.holding(Inserted(message, "system") if is_inserted else message)
    return None


def _is_context(message: Json) -> bool:
    match message["content"]:
        case str(text) | [{"text": str(text)}]:
            return text.startswith(_CONTEXT)
    return False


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
    return [record for record in records if record in kept]


def _summaries_placed(records: list[_Record]) -> list[_Record]:
    placed: list[_Record] = []
    for record in records:
        first_kept = record.parent and record.parent.first_kept
        if first_kept and record.node and isinstance(record.node.value, Inserted):
            placed.insert(placed.index(first_kept) if first_kept in placed else len(placed), record)
        else:
            placed.append(record)
    return placed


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
