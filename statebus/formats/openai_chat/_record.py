"""A Chat Completions stream as a reply."""

from collections.abc import Mapping
from typing import Any

from statebus import Message, Reply, ToolUseBlock, Turn
from statebus.formats._stream import Recorder, Stream, cut_off, record_with, reported
from statebus.formats._wire import CHAT, Json, as_list, as_object, noted, other_fields, string
from statebus.formats.openai_chat._read import REASONING_FIELDS, field_block, legacy_call, tool_call
from statebus.values import freeze

#: Lists that arrive in pieces and go back with the message.
_LISTS = ("annotations", "reasoning_details")
_LEGACY = "function_call"


async def record(turn: Turn, stream: Stream, *, id: str | None = None) -> Message:
    """Stream choice 0 of one response into a reply of ``turn``, and return its message.

    ``stream`` is sync or async, gives dicts or the SDK's objects, and is closed at the end. If it
    breaks off or reports an error, what arrived is stored as interrupted and `StreamError` is
    raised. An empty reply is returned but not stored. ``id`` is the id to give the message.
    """
    return await record_with(_Recorder, turn, stream, id)


class _Call:
    """A call that is arriving in fragments."""

    def __init__(self, first: Mapping[str, Any]) -> None:
        self.kind = "custom" if first.get("custom") else "function"
        self.key = "input" if self.kind == "custom" else "arguments"
        self.id = string(first, "id") if first.get("id") else ToolUseBlock("").id
        self.legacy = first.get("index") == _LEGACY
        self.name = ""
        self.pieces: list[str] = []
        self.fields: Json = {}

    def add(self, fragment: Mapping[str, Any]) -> str:
        """Take in a fragment, and return its piece of the arguments."""
        inner = as_object(fragment.get(self.kind) or {}, repr(self.kind))
        # Some servers repeat the name in every fragment.
        if inner.get("name") and inner["name"] != self.name:
            self.name += string(inner, "name")
        others = other_fields(fragment, ("index", "id", "type", "function", "custom"))
        self.fields |= {key: value for key, value in others.items() if value is not None}
        self.pieces.append(string(inner, self.key) if inner.get(self.key) is not None else "")
        return self.pieces[-1]

    def closed(self) -> ToolUseBlock:
        inner = {"name": self.name, self.key: "".join(self.pieces)}
        if self.legacy:
            return legacy_call(inner, self.id)
        return tool_call({"id": self.id, "type": self.kind, self.kind: inner} | self.fields, set())


class _Recorder(Recorder):
    provider = "openai"

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.calls: list[_Call] = []
        self.by_index: dict[object, _Call] = {}
        self.beside: dict[str, list[str]] = {}
        self.lists: dict[str, list[object]] = {}

    def wants_more(self) -> bool:
        # Usage comes after the finish reason.
        return True

    def unwrap(self, event: Any) -> Any:
        # The SDK's .stream() helper wraps each chunk, among events that only repeat it.
        if hasattr(event, "choices") or not hasattr(event, "type"):
            return event
        return getattr(event, "chunk", {})

    async def feed(self, event: Mapping[str, Any]) -> None:
        if event.get("error"):
            raise reported(event["error"])
        if event.get("model"):
            self.reply.model = string(event, "model")
        for entry in as_list(event.get("choices") or [], "'choices'"):
            choice = as_object(entry, "a choice")
            if choice.get("index") or self.finished:
                continue
            await self.extend(as_object(choice.get("delta") or {}, "'delta'"))
            if choice.get("finish_reason"):
                await self.finish(string(choice, "finish_reason"))
        if event.get("usage"):
            await self.reply.usage(event["usage"])

    async def extend(self, delta: Mapping[str, Any]) -> None:
        # Servers that send both reasoning fields put the same text in each.
        if field := next(filter(delta.get, REASONING_FIELDS), None):
            self.beside.setdefault(field, []).append(string(delta, field))
            await self.reply.thinking(delta[field], part=field)
        if delta.get("content"):
            await self.reply.text(string(delta, "content"), part="content")
        if delta.get("refusal"):
            self.beside.setdefault("refusal", []).append(string(delta, "refusal"))
            await self.reply.text(delta["refusal"], part="refusal")
        for fragment in as_list(delta.get("tool_calls") or [], "'tool_calls'"):
            await self.extend_call(as_object(fragment, "a tool call"))
        if delta.get(_LEGACY):
            await self.extend_call({"index": _LEGACY, "function": delta[_LEGACY]})
        for key in filter(delta.get, _LISTS):
            self.lists.setdefault(key, []).extend(as_list(delta[key], repr(key)))

    async def extend_call(self, fragment: Mapping[str, Any]) -> None:
        call = self.by_index.get(fragment.get("index"))
        if call is None or _starts_another(fragment, call):
            call = self.by_index[fragment.get("index")] = _Call(fragment)
            self.calls.append(call)
        piece = call.add(fragment)
        if len(call.pieces) == 1:
            await self.reply.start_call(call.name, id=call.id, part=call)
        if piece:
            await self.reply.arguments(piece, part=call)

    async def finish(self, reason: str) -> None:
        if reason == "error":
            raise reported('the finish reason "error"')
        self.reply.stop_reason = reason
        self.reply.extra = freeze(noted(CHAT, fields=other_fields(self.lists, ())))
        for field, pieces in self.beside.items():
            await self.reply.block(field_block(field, "".join(pieces)), part=field)
        for call in self.calls:
            block = call.closed()
            cut = reason in ("length", "content_filter") and call is self.calls[-1]
            await self.reply.block(
                cut_off(block) if cut and not block.arguments else block, part=call
            )
        self.finished = True


def _starts_another(fragment: Mapping[str, Any], call: _Call) -> bool:
    """Some servers give every call the same index, or none. A new id with a name tells."""
    inner = as_object(fragment.get(call.kind) or {}, repr(call.kind))
    return bool(call.name and inner.get("name") and (fragment.get("id") or call.id) != call.id)
