"""Anthropic messages as statebus messages."""

import re
from collections.abc import Mapping
from typing import Any

from statebus import (
    Block,
    ImageBlock,
    Message,
    OpaqueBlock,
    Source,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
)
from statebus.errors import FormatError
from statebus.formats._mending import FIELDS_ONLY, TOOL_CHANGES
from statebus.formats._wire import (
    ANTHROPIC,
    as_list,
    as_object,
    form_of,
    located,
    note_of,
    noted,
    other_fields,
    read_each,
    split_body,
    string,
)
from statebus.formats.anthropic._endings import with_calls_settled

_ROLES = ("user", "assistant", "system")
_LONG_NAME = re.compile(r"[a-zA-Z0-9_-]{65,128}")


def from_request(body: object) -> list[Message]:
    """Read a request body, or its list of messages, as dicts or as the SDK's objects.

    A top-level ``system`` becomes the first message. Raises `FormatError`, naming the message, for
    what is not in this format.
    """
    fields, history = split_body(body, "messages")
    system = []
    if fields.get("system") is not None:
        with located("system"):
            system = [_message({"role": "system", "content": fields["system"]}, first=True)]
    messages: list[Message] = []
    read_each(history, "messages", lambda e: messages.append(_message(e, first=not messages)))
    if messages and (last := messages[-1]).role == "assistant" and _ends_in_blank(last):
        note = note_of(last, ANTHROPIC)
        messages[-1] = last.replace(extra=noted(ANTHROPIC, **note, closes=True))
    answered = {result.tool_use_id for message in messages for result in message.tool_results}
    return system + [with_calls_settled(m, answered) if m.tool_calls else m for m in messages]


def _ends_in_blank(message: Message) -> bool:
    last = message.content[-1] if message.content else TextBlock("")
    return isinstance(last, TextBlock) and not last.text[-1:].strip()


def _message(entry: Mapping[str, Any], *, first: bool) -> Message:
    role: Any = string(entry, "role")
    if role not in _ROLES:
        raise FormatError(f"the role {role!r:.60} is not one of {', '.join(_ROLES)}")
    has_settings = role == "system" and bool(entry.get("output_config"))
    form = has_settings and form_of(entry, "content")
    content = "" if form else _content(entry.get("content"))
    is_response = role == "assistant" and entry.get("type") == "message" and "model" in entry
    extra = noted(
        ANTHROPIC,
        list=len(content) < 2 and not isinstance(content, str) and _is_plain_text(content),
        form=form,
        inline=role == "system" and (not first or has_settings or _changes_tools(content)),
        opens=role == "assistant" and first,
        fields=not is_response and other_fields(entry, ("role", "content")),
    )
    if has_settings and not content:
        content = [OpaqueBlock(FIELDS_ONLY)]
    if not is_response:
        return Message(role, content, extra=extra or None)
    # A whole response was put in the history. The API takes only its role and content back.
    return Message(
        role,
        content,
        extra=extra,
        source=Source("model", provider="anthropic", model=entry["model"]),
        usage=Usage.from_provider(entry["usage"]) if entry.get("usage") else None,
        stop_reason=entry.get("stop_reason"),
    )


def _changes_tools(content: str | list[Block]) -> bool:
    return not isinstance(content, str) and any(block.type in TOOL_CHANGES for block in content)


def _is_plain_text(blocks: list[Block]) -> bool:
    return all(type(block) is TextBlock and not block.extra for block in blocks)


def _content(content: object) -> str | list[Block]:
    if isinstance(content, str):
        return content
    blocks = as_list(content, "'content', unless it is a string,")
    return [read_block(as_object(block, "a block")) for block in blocks]


def read_block(data: Mapping[str, Any]) -> Block:
    kind = string(data, "type")
    if kind == "text":
        return TextBlock(string(data, "text"), extra=other_fields(data, ("type", "text")))
    if kind == "tool_use":
        extra = other_fields(data, ("type", "id", "name", "input"))
        given = as_object(data.get("input"), "a tool_use block's 'input'")
        extra |= noted(ANTHROPIC, keep_name=bool(_LONG_NAME.fullmatch(string(data, "name"))))
        return ToolUseBlock(string(data, "name"), given, id=string(data, "id"), extra=extra)
    if kind == "tool_result":
        return _result(data)
    if kind == "thinking":
        extra = other_fields(data, ("type", "thinking", "signature"))
        return ThinkingBlock(string(data, "thinking"), data.get("signature") or None, extra=extra)
    if kind == "image":
        return _image(data)
    return OpaqueBlock(kind, extra=other_fields(data, ("type",)))


def _result(data: Mapping[str, Any]) -> ToolResultBlock:
    form, flag = form_of(data, "content"), data.get("is_error")
    content = "" if form else _content(data["content"])
    extra = other_fields(data, ("type", "tool_use_id", "content", "is_error")) | noted(
        ANTHROPIC,
        form=form or (not content and "empty"),
        fields="is_error" in data and not flag and {"is_error": flag},
    )
    failed = data.get("status") == "failed" if flag is None else flag
    return ToolResultBlock(string(data, "tool_use_id"), content, is_error=failed, extra=extra)


def _image(data: Mapping[str, Any]) -> ImageBlock:
    source = as_object(data.get("source"), "an image's 'source'")
    kind = string(source, "type")
    if kind not in ("url", "base64"):
        return ImageBlock(extra=other_fields(data, ("type",)))
    known = ("url",) if kind == "url" else ("data", "media_type")
    extra = other_fields(data, ("type", "source"))
    extra |= noted(ANTHROPIC, source=other_fields(source, ("type", *known)))
    return ImageBlock(**{key: string(source, key) for key in known}, extra=extra)
