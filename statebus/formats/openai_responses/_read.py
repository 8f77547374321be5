"""Responses items as statebus messages.

The items of one response become one assistant message, so what belongs to an item is noted on its
blocks. An item that came after a reasoning item notes that item's id under ``needs``, and
``next`` if it came straight after: the API takes neither of the two without the other.
"""

import zlib
from collections.abc import Mapping
from typing import Any

from statebus import Block, ImageBlock, Message, TextBlock, ThinkingBlock, ToolResultBlock
from statebus.formats._calls import cut_off
from statebus.formats._foreign import image_at
from statebus.formats._openai import opaque, read_call, read_role
from statebus.formats._pairs import IdRules
from statebus.formats._wire import (
    RESPONSES,
    Json,
    as_list,
    as_object,
    located,
    note_of,
    noted,
    other_fields,
    read_each,
    split_body,
    string,
)

ID_RULES = IdRules(RESPONSES, limit=64)
CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
OUTPUTS = ("function_call_output", "custom_tool_call_output")
#: Stands between the parts of a reasoning item in the text of its block.
PARAGRAPH = "\n\n"
#: Fields of a text part that quote it, or point into it.
TIED_TO_TEXT = ("annotations", "logprobs")


def from_request(body: object) -> list[Message]:
    """Read a request body, or its ``input``, as dicts or as the SDK's objects.

    ``instructions`` becomes the first message. Raises `FormatError`, naming the item, for what is
    not in this format.
    """
    fields, history = split_body(body, "input")
    reader = _Reader()
    if fields.get("instructions") is not None:
        with located("instructions"):
            reader.messages.append(Message.system(string(fields, "instructions")))
    if isinstance(history, str):
        with located("input"):
            return [*reader.messages, Message.user(history, extra=noted(RESPONSES, bare=True))]
    read_each(history, "input", reader.read)
    with located("the last item of input"):
        reader.end_reply()
    return reader.messages


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.reply: list[Block] = []
        self.used: set[str] = set()

    def read(self, item: Mapping[str, Any]) -> None:
        if not is_from_model(item):
            self.end_reply()
            self.messages.append(input_message(item, first=not self.messages))
            return
        previous = self.reply[-1] if self.reply else None
        if kind_of(item) == "message" and not item.get("id"):
            if isinstance(previous, ThinkingBlock):
                self.reply[-1] = previous.replace(stranded=True)
            else:
                self.end_reply()
                previous = None
        self.reply += output_blocks(item, link_after(previous), self.used)

    def end_reply(self) -> None:
        if not self.reply:
            return
        if isinstance(last := self.reply[-1], ThinkingBlock):
            extra = noted(RESPONSES, **note_of(last, RESPONSES), alone=True)
            self.reply[-1] = last.replace(extra=extra, stranded=True)
        self.messages.append(Message.assistant(self.reply))
        self.reply = []


def kind_of(item: Mapping[str, Any]) -> str:
    """Return an item's type, having checked the two fields that any item may have."""
    if item.get("id") is not None:
        string(item, "id")
    if item.get("type") is not None:
        return string(item, "type")
    return "item_reference" if "id" in item and "role" not in item else "message"


def is_from_model(item: Mapping[str, Any]) -> bool:
    kind = kind_of(item)
    if kind == "message":
        return bool(read_role(item) == "assistant")
    return not kind.endswith(("_output", "_response"))


def link_after(previous: Block | None) -> Json:
    """Return the ``needs`` and ``next`` of the item that comes after a block of one reply."""
    if previous is None:
        return {}
    note = note_of(previous, RESPONSES)
    if isinstance(previous, ThinkingBlock) and (item_id := note.get("item", {}).get("id")):
        return {"needs": item_id, "next": True}
    return {"needs": note.get("needs")}


def input_message(item: Mapping[str, Any], *, first: bool) -> Message:
    """Read an item that the app wrote."""
    kind = kind_of(item)
    if kind in OUTPUTS and item.get("call_id") is not None:
        extra = noted(
            RESPONSES,
            custom=kind == "custom_tool_call_output",
            item=other_fields(item, ("type", "call_id", "output")),
        )
        output = _input_content(item, "output")
        return Message.user(ToolResultBlock(string(item, "call_id"), output, extra=extra))
    if kind != "message":
        return Message.user(opaque(item, RESPONSES, kind, whole=True))
    role, content = read_role(item), _input_content(item, "content")
    extra = noted(
        RESPONSES,
        developer=item["role"] == "developer",
        inline=role == "system" and first,
        list=not isinstance(content, str),
        item=other_fields(item, ("role", "content")),
    )
    return Message(role, content, extra=extra or None)


def _input_content(item: Mapping[str, Any], key: str) -> str | list[Block]:
    content = item.get(key)
    if isinstance(content, str):
        return content
    return [_part(part, "input_text") for part in _parts(item, key)]


def _parts(item: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    parts = as_list(item.get(key), f"{key!r}, unless it is a string,")
    return [as_object(part, f"a part of {key!r}") for part in parts]


def output_blocks(item: Mapping[str, Any], link: Json, used: set[str]) -> list[Block]:
    """Read an item that the model wrote. ``used`` gathers the call ids seen so far."""
    kind = kind_of(item)
    if kind in CALLS:
        call_id, text = string(item, "call_id"), string(item, CALLS[kind])
        call = read_call(
            RESPONSES,
            string(item, "name"),
            call_id,
            text,
            custom=kind == "custom_tool_call",
            keep_id=not ID_RULES.allow(call_id, used),
            item=other_fields(item, ("type", "call_id", "name", CALLS[kind])),
            **link,
        )
        used.add(call_id)
        return [cut_off(call) if item.get("status") == "incomplete" and not text.strip() else call]
    if kind == "reasoning" and (item.get("encrypted_content") or item.get("id")):
        return [_reasoning(item, link)]
    if kind == "message":
        fields = other_fields(item, ("role", "content"))
        if isinstance(item.get("content"), str):
            return [TextBlock(item["content"], extra=noted(RESPONSES, item=fields, **link))]
        if parts := _parts(item, "content"):
            return [
                _part(part, "output_text", item=fields, part=number, **link)
                for number, part in enumerate(parts, 1)
            ]
    return [opaque(item, RESPONSES, kind, whole=True, **link)]


def _reasoning(item: Mapping[str, Any], link: Json) -> ThinkingBlock:
    """Join the item's texts, leaving in the note only the length of each."""
    signed_by = "encrypted_content" if item.get("encrypted_content") else "id"
    fields = other_fields(item, ("type", "encrypted_content") if signed_by != "id" else ("type",))
    texts = []
    for key in ("summary", "content"):
        if fields.get(key):
            parts = _parts(fields, key)
            # Through a block, which mends lone surrogates, so that lengths and checksum hold.
            found = [TextBlock(string(part, "text")).text for part in parts]
            fields[key] = [{**p, "text": len(t)} for p, t in zip(parts, found, strict=True)]
            texts += found
    text = PARAGRAPH.join(texts)
    extra = noted(RESPONSES, signed_by=signed_by, item=fields, check=checksum(text), **link)
    return ThinkingBlock(text, string(item, signed_by), extra=extra)


def _part(data: Mapping[str, Any], usual: str, **note: object) -> Block:
    kind = string(data, "type")
    if kind in ("input_text", "output_text", "refusal", "text"):
        key = "refusal" if kind == "refusal" else "text"
        text, fields = string(data, key), other_fields(data, ("type", key))
        check = any(map(fields.get, TIED_TO_TEXT)) and checksum(text)
        extra = noted(RESPONSES, type=kind != usual and kind, fields=fields, check=check, **note)
        return TextBlock(text, extra=extra)
    if kind == "input_image" and not note:
        url = data.get("image_url")
        known = {"type", "image_url"} if isinstance(url, str) else {"type"}
        if data.get("detail") == "auto" and isinstance(url, str):
            known.add("detail")
        extra = noted(RESPONSES, fields=other_fields(data, known), no_detail="detail" not in data)
        return image_at(url, extra) if isinstance(url, str) else ImageBlock(extra=extra)
    return opaque(data, RESPONSES, **note)


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):x}"
