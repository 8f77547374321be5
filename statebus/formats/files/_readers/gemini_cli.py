"""Gemini CLI's sessions: one JSON object, or a header and then a line for each change.

A line with an ``id`` adds that message or replaces it. ``$set``, ``$patch`` and ``$rewindTo``
change what is there. A reply lists its calls with their results, which a user message may repeat.
"""

from collections.abc import Iterator
from typing import Any

from statebus import Source
from statebus.formats._wire import Json, as_list, as_object
from statebus.formats.files._content import set_aside
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._readers.gemini import entries, listed, part_id
from statebus.formats.files._types import Calls, Entry, Found, Inserted, Node, as_name, keyword
from statebus.formats.gemini._read import SIGNATURE, UNSIGNED

_CHANGES = ("$set", "$unset", "$patch", "$rewindTo")
_NOTICES = ("info", "error", "warning")
_COUNTS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
    "total": "totalTokenCount",
}


def is_header(value: Json) -> bool:
    if "sessionId" not in value or "type" in value:
        return False
    kinds = (keyword(one.get("type")) for one in _objects(value.get("messages")))
    return "projectHash" in value or "gemini" in kinds


def is_message(value: Json) -> bool:
    """Whether this is a reply that has been taken out of its session."""
    has_results = any("result" in call for call in _objects(value.get("toolCalls")))
    return has_results or ("thoughts" in value and "tokens" in value)


def read_message(node: Node, calls: Calls) -> list[Entry]:
    return _Session("", node).read(node, calls)


def _objects(value: object) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


class Sessions:
    def __init__(self, name: str) -> None:
        self._name = name
        self._all: list[_Session] = []

    def take(self, node: Node) -> bool:
        value = node.value
        if is_header(value):
            name = as_name(value["sessionId"]) or self._name
            if not self._all or self._all[-1].id != name:
                self._all.append(_Session(name, node))
            self._all[-1].update(node)
        elif not self._all:
            return False
        elif "id" in value and "type" in value:
            self._all[-1].put(node)
        elif any(key in value for key in _CHANGES):
            self._all[-1].change(node)
        else:
            return False
        return True

    def conversations(self) -> Iterator[Found]:
        for one in self._all:
            messages = [*one.compacted.values(), *one.messages.values()]
            yield Found(one.id, one.node, messages, None, one.metadata, one.read)


class _Session:
    def __init__(self, id: str, node: Node) -> None:
        self.id = id
        self.node = node
        self.metadata: Json = {}
        #: The messages that the CLI has, and those that it replaced with a summary, by their ids.
        self.messages: dict[object, Node] = {}
        self.compacted: dict[object, Node] = {}
        self._summaries: set[object] = set()
        #: The parts that answered the latest reply.
        self._results: list[Any] = []

    def put(self, node: Node) -> None:
        own_id = as_name(node.value.get("id")) if type(node.value) is dict else ""
        if own_id not in self.compacted:
            self.messages[own_id or object()] = node

    def update(self, fields: Node) -> None:
        if isinstance(title := fields.value.get("summary"), str):
            self.metadata["title"] = title[:1000]
        if isinstance(fields.value.get("messages"), list):
            before, self.messages = self.messages, {}
            for node in fields.child("messages").children():
                self.put(node)
            self._account_for(before)

    def change(self, node: Node) -> None:
        match node.value:
            case {"$set": dict()}:
                self.update(node.child("$set"))
            case {"$rewindTo": str(first)}:
                while first in self.messages:
                    self.messages.popitem()[1].report("skipped: a message that the user took back")
            case {"$patch": dict(patch)}:
                self._patch(patch)
            case _:
                node.skip_bookkeeping("a change to Gemini CLI's own fields")

    def _patch(self, patch: Json) -> None:
        for change in [patch, *_objects(patch.get("updates"))]:
            if (node := self.messages.get(as_name(change.get("id")))) is None:
                continue
            node.value.update({"content": change["content"]} if "content" in change else {})
            for new in _objects(change.get("toolCalls")):
                for call in _objects(node.value.get("toolCalls")):
                    call.update(new if call.get("id") == new.get("id") else {})
        if patch.get("removeIds") or patch.get("orderIds"):
            self._rearrange(patch)

    def _rearrange(self, patch: Json) -> None:
        before = dict(self.messages)
        for key in map(as_name, listed(patch.get("removeIds"))):
            self.messages.pop(key, None)
        for key in map(as_name, listed(patch.get("orderIds"))):
            if key in self.messages:
                self.messages[key] = self.messages.pop(key)
        self._account_for(before)

    def _account_for(self, before: dict[object, Node]) -> None:
        """Keep the messages that have just gone if a new summary stands for them."""
        gone = [key for key in before if key not in self.messages]
        summaries = (key for key, node in self.messages.items() if _is_summary(node.value))
        summary = next((key for key in summaries if key not in self._summaries), None)
        if gone and summary is not None:
            self._summaries.add(summary)
            self.messages[summary] = _marked(self.messages[summary])
            for key in list(before)[: list(before).index(gone[-1]) + 1]:
                self.compacted[key] = before[key]
                self.messages.pop(key, None)
        else:
            for key in gone:
                before[key].report("skipped: a message that Gemini CLI took out of its history")

    def read(self, node: Node, calls: Calls) -> list[Entry]:
        rest = dict(as_object(node.value, "a message"))
        if (kind := keyword(rest.get("type"))) in _NOTICES:
            node.skip_bookkeeping(f"a notice of the type {kind!r}")
            return []
        if "role" not in rest:
            rest["role"] = rest.pop("type", None)
        role, parts = take_role(rest), listed(rest.pop("content", None))
        if role == "assistant":
            return self._reply(node, parts, rest, calls)
        new = [part for part in parts if not self._repeats_a_result(part)]
        if len(new) < len(parts):
            node.skip_bookkeeping("a second copy of a tool's result")
        self._results = []
        if isinstance(node.value, Inserted) or _text(parts).startswith("<session_context>"):
            source = Source(node.value.kind if isinstance(node.value, Inserted) else "system")
            return entries(node, role, new, rest, source=source)
        return entries(node, role, new, rest)

    def _reply(self, node: Node, parts: list[Any], rest: Json, calls: Calls) -> list[Entry]:
        thoughts = _objects(rest.pop("thoughts", None))
        texts = [one.get(key) for one in thoughts for key in ("subject", "description", "summary")]
        if any(texts) and not any(part.get("thought") for part in _objects(parts)):
            parts = [{"text": "\n\n".join(filter(None, texts)), "thought": True}, *parts]
        if isinstance(tokens := rest.pop("tokens", None), dict):
            rest["usage"] = {name: tokens.get(key) for key, name in _COUNTS.items()}
        self._results, made = [], [part_id(part, "functionCall") for part in parts]
        for given in as_list(rest.pop("toolCalls", None) or [], "'toolCalls'"):
            others = dict(as_object(given, "a tool call"))
            call = {"id": as_name(others.pop("id", None)) or calls.new_id()}
            call["name"], args = others.pop("name"), others.pop("args", None) or {}
            if call["id"] not in made:
                # The CLI does not record the signature that Gemini wants on a reply's first call.
                signature = {} if any(made) else {SIGNATURE: UNSIGNED}
                parts = [*parts, {"functionCall": {**call, "args": args}, **signature}]
                made.append(call["id"])
            for part in _result_parts(call, others.pop("result", None), others):
                self._results += [] if self._repeats_a_result(part) else [part]
            set_aside(others, rest)
        time = {"timestamp": rest.get("timestamp")}
        return entries(node, "assistant", parts, rest) + entries(node, "user", self._results, time)

    def _repeats_a_result(self, part: object) -> bool:
        if (answered := part_id(part, "functionResponse")) is None:
            return part in self._results
        return any(part_id(one, "functionResponse") == answered for one in self._results)


def _result_parts(call: Json, result: object, record: Json) -> list[Any]:
    """Return a call's result as parts. One that failed or was cancelled may have none."""
    parts, status = listed(result), record.get("status")
    if any("functionResponse" in part for part in _objects(parts)):
        return parts
    failed, text = status in ("error", "cancelled"), _text(parts)
    if not (parts or failed):
        return []
    response = {"error": text or status} if failed else {"output": text}
    media = [part for part in _objects(parts) if "text" not in part]
    return [{"functionResponse": {**call, "response": response}}, *media]


def _text(parts: list[Any]) -> str:
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _is_summary(message: object) -> bool:
    if not isinstance(message, dict) or message.get("type") != "user":
        return False
    return "<state_snapshot>" in _text(listed(message.get("content")))


def _marked(summary: Node) -> Node:
    return summary.holding(Inserted(summary.value, "summary"))
