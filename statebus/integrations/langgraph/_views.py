"""LangChain's messages as the transcript shows them, and the way back."""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)

from statebus import (
    Block,
    FileBlock,
    ImageBlock,
    Message,
    Source,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
    thaw,
)
from statebus.errors import InvalidValueError

MARK = "[This message was erased.]"
_ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool")


def as_message(value: Any, can_be_plain: bool = True) -> BaseMessage | None:
    """Return the message that a value is or spells, as a dict or a ``(role, text)`` pair may."""
    if isinstance(value, BaseMessage):
        return None if isinstance(value, RemoveMessage) else value
    role = None
    if can_be_plain and type(value) is dict and "content" in value:
        role = value.get("role", value.get("type"))
    elif can_be_plain and type(value) in (tuple, list) and len(value) == 2:
        role = value[0]
    if isinstance(role, str) and role in _ROLES:
        with suppress(ValueError, KeyError, TypeError, NotImplementedError):
            return convert_to_messages([value])[0]
    return None


def role_of(message: BaseMessage) -> str:
    role = getattr(message, "role", None)
    if isinstance(message, AIMessage) or role in ("assistant", "ai"):
        return "assistant"
    return "system" if isinstance(message, SystemMessage) or role == "system" else "user"


def is_prompt(view: Message) -> bool:
    return view.role == "user" and not view.tool_results and view.source.kind != "tool"


def view_of(message: BaseMessage, id: str) -> Message:
    """Blocks that the transcript has no form for are left out, and stay in the record alone."""
    blocks = [block for data in message.content_blocks for block in _blocks(data)]
    if isinstance(message, ToolMessage):
        failed = message.status == "error"
        result = ToolResultBlock(
            message.tool_call_id or "unknown",
            message.content if isinstance(message.content, str) else blocks,
            is_error=failed,
            error_type="error" if failed else None,
        )
        return Message.user(result, id=id)
    if not isinstance(message, AIMessage):
        role: Any = role_of(message)
        return Message(role, blocks or "", id=id)
    for number, call in enumerate(message.tool_calls):
        given = json_of(call["args"])
        blocks.append(ToolUseBlock(call["name"], given, id=call["id"] or f"call_{number}"))
    facts = message.response_metadata
    model = _text(facts, "model_name", "model")
    return Message.assistant(
        blocks or "",
        id=id,
        source=Source("model", provider=_text(facts, "model_provider"), model=model),
        usage=usage_of(message),
        stop_reason=_text(facts, "stop_reason", "finish_reason"),
    )


def json_of(arguments: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps(arguments, default=str, skipkeys=True), parse_constant=str)


def usage_of(message: BaseMessage) -> Usage | None:
    counts = getattr(message, "usage_metadata", None)
    return Usage.from_provider(counts) if counts else None


def prose_of(block: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the text and the thinking of one of LangChain's standard blocks."""
    native = block.get("value") if block.get("type") == "non_standard" else None
    return (
        _text(block, "text") if block.get("type") == "text" else None,
        _text(native, "thinking") if isinstance(native, dict) else _text(block, "reasoning"),
    )


def _blocks(data: Mapping[str, Any]) -> Iterator[Block]:
    text, thinking = prose_of(data)
    if text:
        yield TextBlock(text)
    elif thinking:
        yield ThinkingBlock(thinking)
    elif data.get("type") == "image":
        with suppress(InvalidValueError):
            kind = data.get("mime_type")
            yield ImageBlock(data.get("url"), data=data.get("base64"), media_type=kind)


def _text(facts: Mapping[str, Any], *names: str) -> str | None:
    return next((text for name in names if isinstance(text := facts.get(name), str) and text), None)


def message_of(view: Message, id: str | None) -> BaseMessage:
    """Make a message for the graph from the transcript alone. An erased one gets a mark."""
    if view.tool_results:
        result = view.tool_results[0]
        return ToolMessage(
            MARK if view.erased else result.text,
            id=id,
            tool_call_id=result.tool_use_id,
            status="error" if result.is_error else "success",
        )
    text = MARK if view.erased else view.text
    if view.role == "assistant":
        calls = [{"name": c.name, "args": thaw(c.input), "id": c.id} for c in view.tool_calls]
        return AIMessage(text, id=id, tool_calls=calls)
    content: Any = text
    if files := [file for block in view.content if (file := _file(block))]:
        content = [{"type": "text", "text": text}, *files] if text else files
    return (SystemMessage if view.role == "system" else HumanMessage)(content, id=id)


def _file(block: Block) -> dict[str, Any] | None:
    if isinstance(block, ImageBlock) and block.data is not None:
        return {"type": "image", "base64": block.data, "mime_type": block.media_type}
    if isinstance(block, ImageBlock) and block.url is not None:
        return {"type": "image", "url": block.url}
    if isinstance(block, FileBlock) and block.data is not None:
        kind = "image" if block.media_type.startswith("image/") else "file"
        data = base64.b64encode(block.data).decode()
        return {"type": kind, "base64": data, "mime_type": block.media_type}
    return None
