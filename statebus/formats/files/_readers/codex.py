"""Codex's rollouts: Responses items, among records of what its screen showed and its settings were.

Only a ``response_item`` is conversation. An ``event_msg`` repeats those, but it alone tells of
usage, and of turns that the user took back. The first rollouts had bare items under a short header.
"""

from collections.abc import Iterator
from typing import Any

from statebus.formats._wire import RESPONSES, Json
from statebus.formats.files._frameworks import is_item
from statebus.formats.files._readers._items import without_id
from statebus.formats.files._types import Found, Inserted, Node, as_name, keyword

_OPENING = ("session_meta", "response_item", "compacted")
_OLD_HEADER = frozenset(("id", "timestamp", "instructions", "git"))
#: How the user messages begin that Codex writes itself.
_CONTEXT = (
    *("<environment_context>", "<user_instructions>", "# AGENTS.md instructions", "<skill>"),
    *("<turn_aborted>", "<user_shell_command>", "<subagent_notification>"),
)


def is_record(value: Json) -> bool:
    return "payload" in value and keyword(value.get("type")) in _OPENING


class Rollouts:
    """The rollouts in a file. There is one, unless somebody has joined several files."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._all: list[_Rollout] = []
        self._is_old = False

    def take(self, node: Node) -> bool:
        value = node.value
        if is_record(value) or (self._all and "payload" in value and "type" in value):
            self._add(node, keyword(value["type"]), value["payload"])
        elif "id" in value and "timestamp" in value and value.keys() <= _OLD_HEADER:
            self._is_old = True
            self._add(node, "session_meta", value)
        elif self._is_old and "record_type" in value:
            node.skip_bookkeeping("a record of Codex's state")
        elif self._is_old and (value.get("type") == "message" or is_item(value)):
            self._add(node, "response_item", value)
        else:
            return False
        return True

    def _add(self, node: Node, kind: str, payload: Any) -> None:
        if not isinstance(payload, dict):
            node.report(f"skipped: a {kind!r:.40} record whose payload is no object")
            return
        own_id = as_name(payload.get("id")) if kind == "session_meta" else ""
        if not self._all or (own_id and self._all[-1].ends_before(own_id)):
            self._all.append(_Rollout(own_id or self._name, node))
        self._all[-1].add(node, kind, payload)

    def conversations(self) -> Iterator[Found]:
        for one in self._all:
            yield Found(one.id, one.node, one.items, RESPONSES, one.metadata)


class _Rollout:
    def __init__(self, id: str, node: Node) -> None:
        self.id = id
        self.node = node
        self.items: list[Node] = []
        self.metadata: Json = {}
        self._own_ids = {id}
        self._total: object = None
        #: Usage that was written before its reply.
        self._usage: Json | None = None

    def ends_before(self, other_id: str) -> bool:
        """A fork copies the header of the rollout that it came from, which starts nothing new."""
        return bool(self.items) and other_id not in self._own_ids

    def add(self, node: Node, kind: str, payload: Json) -> None:
        match kind, payload:
            case "response_item", _:
                self._add_item(node, payload)
            case "compacted", _:
                self._compact(node, payload)
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(turns)}:
                self._roll_back(turns)
            case "event_msg", {"type": "token_count", "info": {"last_token_usage": dict(usage)}}:
                # The same count is written again whenever the rate limits change.
                total = payload["info"].get("total_token_usage", usage)
                if total != self._total:
                    self._total, self._usage = total, usage
                    self._give_usage()
            case "session_meta" | "turn_context", _:
                self._describe(node, kind, payload)
            case _:
                node.skip_bookkeeping(f"a Codex {kind!r:.40} record")

    def _describe(self, node: Node, kind: str, payload: Json) -> None:
        self._own_ids.add(as_name(payload.get("forked_from_id")))
        for key in ("cwd", "model"):
            if isinstance(label := payload.get(key), str):
                self.metadata.setdefault(key, label[:1000])
        if (
            kind == "turn_context"
            or payload.get("base_instructions")
            or payload.get("instructions")
        ):
            node.skip_bookkeeping("Codex's settings and its own instructions")

    def _add_item(self, node: Node, payload: Json) -> None:
        item = {key: value for key, value in payload.items() if value is not None}
        item["timestamp"] = node.value.get("timestamp")
        kind = item["type"] = keyword(item.get("type", "message"))
        match item:
            case {"type": "ghost_snapshot" | "compaction" | "compaction_summary"}:
                node.skip_bookkeeping(f"a Codex {kind!r} item")
                return
            case _ if "role" not in item and not kind.endswith(("reasoning", "_call", "_output")):
                node.report(f"skipped: a {kind!r:.40} item, which the Responses API does not have")
                return
            case {"type": "local_shell_call", "action": action, "call_id": _}:
                # Codex answers this as it does a function's call.
                del item["action"]
                item |= {"type": "function_call", "name": "local_shell", "arguments": action}
            case {"type": "function_call_output", "output": {"content": str(text)}}:
                item["output"] = text
            case {"type": "reasoning"} | {"role": "assistant"} if not item.get("id"):
                item = without_id(item)
            case {"role": "user", "content": [{"text": str(text)}, *_]}:
                item = Inserted(item, "system") if text.lstrip().startswith(_CONTEXT) else item
        _fill_required_fields(item)
        self.items.append(node.holding(item))
        self._give_usage()

    def _give_usage(self) -> None:
        """Give the latest usage to the latest reply, unless that has its own."""
        if self._usage is None:
            return
        reply: list[Json] = []
        for node in reversed(self.items):
            if _is_from_model(node.value):
                reply.append(node.value)
            elif reply or "role" in node.value:
                break
        if reply and not any("usage" in item for item in reply):
            reply[-1]["usage"], self._usage = self._usage, None

    def _compact(self, node: Node, payload: Json) -> None:
        history = payload.get("replacement_history")
        if isinstance(history, list) and history and not self.items:
            for item in history:  # This file begins after the compaction.
                self._add_item(node, item if isinstance(item, dict) else {})
        elif isinstance(text := payload.get("message"), str) and text.strip():
            summary = {"role": "user", "content": text, "timestamp": node.value.get("timestamp")}
            self.items.append(node.holding(Inserted(summary, "summary")))
        else:
            node.skip_bookkeeping(
                "a compaction with no readable summary; its messages are all kept"
            )

    def _roll_back(self, turns: int) -> None:
        while turns > 0 and self.items:
            node = self.items.pop()
            node.report("skipped: an item of a turn that the user took back")
            turns -= node.value.get("role") == "user" and not isinstance(node.value, Inserted)


def _fill_required_fields(item: Json) -> None:
    """Add the fields that Codex leaves out and the API's schema requires."""
    if item.get("role") == "assistant" and item.get("id"):
        item.setdefault("status", "completed")
    parts = item.get("content") or item.get("output")
    for part in parts if type(parts) is list else ():
        match part:
            case {"type": "input_image"}:
                part.setdefault("detail", "auto")
            case {"type": "output_text"}:
                part.setdefault("annotations", [])


def _is_from_model(item: Json) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    return not str(item.get("type")).endswith("_output")
