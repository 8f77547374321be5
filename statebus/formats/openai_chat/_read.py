"""Chat Completions messages as statebus messages."""

from collections.abc import Mapping
from typing import Any

from statebus import Block, Message, TextBlock, ThinkingBlock, ToolResultBlock, ToolUseBlock
from statebus.formats._foreign import image_at
from statebus.formats._openai import opaque, read_call, read_role
from statebus.formats._pairs import IdRules
from statebus.formats._wire import (
    CHAT,
    Json,
    as_list,
    as_object,
    form_of,
    noted,
    other_fields,
    read_each,
    split_body,
    string,
)

ID_RULES = IdRules(CHAT, limit=40, repeats_across_messages=True)
#: Where compatible servers put a model's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning")


def from_request(body: object) -> list[Message]:
    """Read a request body, or its list of messages, as dicts or as the SDK's objects.

    Raises `FormatError`, naming the message, for what is not in this format.
    """
    reader = _Reader()
    read_each(split_body(body, "messages")[1], "messages", reader.read)
    return reader.messages


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.legacy_id: str | None = None

    def read(self, entry: Mapping[str, Any]) -> None:
        role = entry.get("role")
        if role == "tool":
            message = _result(entry, string(entry, "tool_call_id"))
        elif role == "function":
            message = self.legacy_result(entry)
        elif len(entry) == 2 and role != "developer" and type(entry.get("content")) is str:
            message = Message(read_role(entry), entry["content"])
        elif role == "assistant":
            message = self.assistant(entry)
        else:
            message = _message(entry, _content(entry), {"role", "content"})
        self.messages.append(message)

    def assistant(self, entry: Mapping[str, Any]) -> Message:
        known = {"role", "content"}
        blocks = _content(entry)
        for field in (*REASONING_FIELDS, "refusal"):
            if isinstance(text := entry.get(field), str) and text:
                known.add(field)
                blocks.insert(len(blocks) if field == "refusal" else 0, field_block(field, text))
        if entry.get("tool_calls") is not None:
            # So an empty list, which the API refuses, is not written back.
            known.add("tool_calls")
            used: set[str] = set()
            for call in as_list(entry["tool_calls"], "'tool_calls'"):
                blocks.append(tool_call(as_object(call, "a tool call"), used))
        if entry.get("function_call") is not None:
            known.add("function_call")
            self.legacy_id = f"call_function_{len(self.messages)}"
            blocks.append(legacy_call(entry["function_call"], self.legacy_id))
        return _message(entry, blocks, known)

    def legacy_result(self, entry: Mapping[str, Any]) -> Message:
        call_id, self.legacy_id = self.legacy_id, None
        return _result(entry, call_id or f"call_function_{len(self.messages)}", legacy=True)


def field_block(field: str, text: str) -> Block:
    """Return the block for text that stands in a field of its own, beside the content."""
    kind = TextBlock if field == "refusal" else ThinkingBlock
    return kind(text, extra=noted(CHAT, field=field))


def tool_call(call: Mapping[str, Any], used: set[str]) -> ToolUseBlock:
    kind = "custom" if call.get("type") == "custom" else "function"
    key = "input" if kind == "custom" else "arguments"
    inner = as_object(call.get(kind), f"a tool call's {kind!r}")
    call_id, text = string(call, "id"), string(inner, key)
    typed = call.get("type") == kind
    block = read_call(
        CHAT,
        string(inner, "name"),
        call_id,
        text,
        custom=kind == "custom",
        untyped=not typed,
        keep_id=not ID_RULES.allow(call_id, used),
        fields=other_fields(call, ("id", kind, "type") if typed else ("id", kind)),
        inner=other_fields(inner, ("name", key)),
    )
    used.add(call_id)
    return block


def legacy_call(function: object, call_id: str) -> ToolUseBlock:
    call = tool_call({"id": call_id, "type": "function", "function": function}, set())
    return call.replace(extra=noted(CHAT, legacy=True, **call.extra.get(CHAT, {})))


def _message(entry: Mapping[str, Any], blocks: list[Block], known: set[str]) -> Message:
    role = read_role(entry)
    form = form_of(entry, "content")
    if form is None and not isinstance(entry["content"], str):
        form = "list"
    empty = form is not None and all(type(block) is ThinkingBlock for block in blocks)
    extra = noted(
        CHAT,
        developer=entry["role"] == "developer",
        form=form != "null" and form,
        empty=empty,
        fields=other_fields(entry, known),
    )
    return Message(role, blocks, extra=extra)


def _result(entry: Mapping[str, Any], call_id: str, *, legacy: bool = False) -> Message:
    given = entry.get("content")
    content = (given or "") if given is None or isinstance(given, str) else _content(entry)
    only_text = isinstance(content, str) or {type(part) for part in content} == {TextBlock}
    extra = noted(
        CHAT,
        legacy=legacy,
        form=form_of(entry, "content") if only_text else "list",
        fields=other_fields(entry, ("role", "content", "tool_call_id")),
    )
    return Message("user", ToolResultBlock(call_id, content, extra=extra))


def _content(entry: Mapping[str, Any]) -> list[Block]:
    content = entry.get("content")
    if isinstance(content, str):
        return [TextBlock(content)]
    if content is None and entry["role"] == "assistant":
        return []
    parts = as_list(content, "'content', unless it is a string,")
    return [_part(as_object(part, "a content part")) for part in parts]


def _part(part: Mapping[str, Any]) -> Block:
    kind = string(part, "type")
    if kind in ("text", "refusal"):
        fields = other_fields(part, ("type", kind))
        extra: Json = noted(CHAT, refusal=kind == "refusal", fields=fields)
        return TextBlock(string(part, kind), extra=extra)
    if kind == "image_url":
        bare = isinstance(part.get(kind), str)
        image = {"url": part[kind]} if bare else as_object(part.get(kind), "'image_url'")
        fields, inner = other_fields(part, ("type", kind)), other_fields(image, ("url",))
        return image_at(string(image, "url"), noted(CHAT, bare=bare, fields=fields, inner=inner))
    return opaque(part, CHAT)
