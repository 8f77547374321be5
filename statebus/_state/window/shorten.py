"""Making a message smaller for a window, with a mark where something is missing."""

from collections.abc import Callable, Sequence

from statebus._model.blocks import Block, ImageBlock, TextBlock, ToolResultBlock
from statebus._model.message import Message

_NO_IMAGE = TextBlock("[image left out]")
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
    return len(block.text) if isinstance(block, TextBlock) else 0


def _clip(block: Block, room: int, text: bool) -> Block:
    if isinstance(block, ToolResultBlock):
        if isinstance(block.content, str):
            return block.replace(content=clip_text(block.content, room))
        return block.replace(content=[_clip(part, room, True) for part in block.content])
    if text and isinstance(block, TextBlock):
        clipped = clip_text(block.text, room)
        return block if clipped is block.text else TextBlock(clipped)
    if text and not room and block.type not in ("tool_use", "thinking"):
        return _NO_IMAGE if isinstance(block, ImageBlock) else _NO_BLOCK
    return block


def clip_text(text: str, room: int) -> str:
    mark = f"[... {len(text) - room:,} characters left out ...]"
    if len(text) <= room + len(mark):
        return text
    head = room * 2 // 3
    return f"{text[:head]}{mark}{text[len(text) - (room - head) :]}"


def limit_images(blocks: Sequence[Block], allowed: int) -> tuple[list[Block], int]:
    """Keep the last ``allowed`` images. Returns the blocks, and how many more may be kept."""
    kept: list[Block] = []
    for block in reversed(blocks):
        if isinstance(block, ImageBlock):
            block, allowed = (block, allowed - 1) if allowed else (_NO_IMAGE, 0)
        elif isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            parts, allowed = limit_images(block.content, allowed)
            block = block if parts == list(block.content) else block.replace(content=parts)
        kept.append(block)
    return kept[::-1], allowed
