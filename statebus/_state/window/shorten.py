"""Making a message smaller for a window, with a mark where something is missing."""

from collections.abc import Callable
from typing import Any

from statebus._model.blocks import Block, FileBlock, ImageBlock, TextBlock, ToolResultBlock
from statebus._model.message import Message
from statebus._state.hosted import RESPONSES, child, is_result
from statebus._state.window.files import fit_attachments, mark_for

_PRINTED = ("stdout", "stderr", "output", "result")
_NO_BLOCK = TextBlock("[attachment left out]")


def shorten(
    message: Message,
    tokens: int,
    limit: int,
    count: Callable[[Message], int],
    *,
    text: bool = False,
) -> tuple[Message, int]:
    """Cut the middle of a message's results, and its ``text`` if asked, to about ``limit`` tokens.

    Returns the message and its size, which is still over the limit if no more could go.
    """
    if message.attachments:
        message = fit_attachments(message, limit, count, share=True)
        tokens = count(message)
    shorter, size = message, tokens
    room = max(map(_longest, message.content), default=0)
    while size > max(limit, 0):
        room = min(room * 9 // 10, room * max(limit, 0) // size)
        candidate = message.replace(content=[_clip(block, room, text) for block in message.content])
        if (candidate_size := count(candidate)) < size:
            shorter, size = candidate, candidate_size
        if not room:
            break
    return shorter, size


def _longest(block: Block) -> int:
    if isinstance(block, ToolResultBlock):
        content = block.content
        return len(content) if isinstance(content, str) else max(map(_longest, content), default=0)
    if is_result(block):
        return len(str(child(block.extra, RESPONSES)))
    return len(block.text) if isinstance(block, TextBlock) else 0


def _clip(block: Block, room: int, text: bool) -> Block:
    if isinstance(block, ToolResultBlock):
        if isinstance(block.content, str):
            return block.replace(content=clip_text(block.content, room))
        return block.replace(content=[_clip(part, room, True) for part in block.content])
    if RESPONSES in block.extra and is_result(block):
        return block.replace(extra=_clip_output(block.extra, room))
    if text and isinstance(block, TextBlock):
        clipped = clip_text(block.text, room)
        return block if clipped is block.text else TextBlock(clipped)
    if text and not room and block.type not in ("tool_use", "thinking"):
        return mark_for(block) if isinstance(block, ImageBlock | FileBlock) else _NO_BLOCK
    return block


def _clip_output(value: Any, room: int, key: str = "") -> Any:
    """Clip what a built-in tool printed, wherever in its item that is."""
    if isinstance(value, dict):
        return {name: _clip_output(item, room, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_clip_output(item, room) for item in value]
    return clip_text(value, room) if key in _PRINTED and isinstance(value, str) else value


def clip_text(text: str, room: int) -> str:
    mark = f"[... {len(text) - room:,} characters left out ...]"
    if len(text) <= room + len(mark):
        return text
    head = room * 2 // 3
    return f"{text[:head]}{mark}{text[len(text) - (room - head) :]}"
