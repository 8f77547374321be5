"""Messages and events as text for a person. Nothing here is safe to print yet."""

from collections.abc import Iterator
from datetime import datetime

from statebus import (
    Block,
    FileBlock,
    ImageBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    events,
)
from statebus.values import dump_json

_HEADER = ("type", "session_id", "seq", "at", "cursor")
_SUMMARY_LENGTH = 100


def local_time(moment: datetime) -> str:
    try:
        return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, ValueError):
        return moment.isoformat()


def size(count: int) -> str:
    for unit, name in (10**9, "GB"), (10**6, "MB"), (10**3, "kB"):
        if count >= unit:
            return f"{count / unit:,.1f} {name}"
    return f"{count} B"


def speaker(message: Message) -> str:
    return "tool" if message.source.kind == "tool" else message.role


def paragraphs(message: Message) -> Iterator[str]:
    if message.erased:
        return iter(["[erased]", *(f"[call] {call.name}" for call in message.tool_calls)])
    return (text for block in message.content if (text := _block(block)))


def _block(block: Block) -> str:
    match block:
        case TextBlock():
            return block.text
        case ThinkingBlock():
            return f"[thinking] {block.thinking}".rstrip()
        case ToolUseBlock():
            return f"[call] {block.name} {block.arguments or dump_json(block.input)}"
        case ToolResultBlock():
            content = block.content
            text = content if isinstance(content, str) else "\n".join(map(_block, content))
            return f"[{'error' if block.is_error else 'result'}] {text}"
        case FileBlock():
            return f"[file] {block.name or block.id} ({block.media_type}, {size(block.size)})"
        case ImageBlock():
            return f"[image] {block.url or block.media_type or '':.200}"
    return f"[{block.type}]"


def summary(event: events.Event) -> str:
    """Say in a few words what an event holds."""
    match event:
        case events.MessageAdded() | events.MessageReplaced():
            text = f"{speaker(event.message)}: {' '.join(paragraphs(event.message))}"
        case events.MessageQueued():
            text = f"{event.mode}: {' '.join(paragraphs(event.message))}"
        case events.ToolProgressed():
            text = event.text
        case events.ToolExecuted() | events.LateToolResult():
            text = event.call.name + (" failed" if event.result.is_error else "")
        case events.ToolStarted():
            text = event.call.name
        case events.ToolStatusChanged():
            text = f"{event.call.name} {event.status}"
        case events.ContentErased():
            text = " ".join(event.message_ids)
        case events.RecordStored():
            text = event.key or "purged"
            if event.value is not None:  # A feed leaves the value out.
                text += f" ({size(len(event.value))})"
        case events.ReplyDelta():
            text = event.text or event.kind
        case _:
            fields = {
                k: v for k, v in event.to_dict().items() if k not in _HEADER and v is not None
            }
            text = " ".join(f"{key}={dump_json(value)}" for key, value in fields.items())
    text = " ".join(text[: 10 * _SUMMARY_LENGTH].split())
    return text if len(text) <= _SUMMARY_LENGTH else text[: _SUMMARY_LENGTH - 3] + "..."
