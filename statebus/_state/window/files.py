"""Files in a window: what they weigh, and the marks that stand for those that do not fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from statebus._media import OWN, kind_of, left_out
from statebus._model.blocks import (
    Block,
    FileBlock,
    ImageBlock,
    OpaqueBlock,
    TextBlock,
    ToolResultBlock,
)
from statebus._model.message import Message
from statebus._model.tokens import bytes_within, estimate_file

#: As base64 this is 18.7 MB, which leaves room for text in Gemini's 20 MB, the lowest limit.
MAX_BYTES = 14_000_000
#: The opaque blocks that are a file and nothing more, so that a mark can take their place.
_INLINE = ("document", "file", "input_file", "input_audio", "inline_data")
_NAMES = ("title", "filename", "displayName")
_NO_IMAGE = TextBlock("[image left out]")
_SHORTEST_EXCERPT = 100


def may_hold_files(blocks: Sequence[Block]) -> bool:
    for block in blocks:
        if type(block) is ToolResultBlock:
            if type(block.content) is not str and may_hold_files(block.content):  # type: ignore[arg-type]
                return True
        elif type(block) in (FileBlock, ImageBlock, OpaqueBlock):
            return True
    return False


def is_image(block: Block) -> bool:
    if type(block) is FileBlock:
        return kind_of(block.media_type) == "image"
    return type(block) is ImageBlock


def is_file(block: Block) -> bool:
    """Tell whether a mark can stand for a block. It cannot for half of a provider's own tool."""
    return type(block) in (FileBlock, ImageBlock) or block.type in _INLINE


def mark_for(block: Block) -> TextBlock:
    if type(block) is ImageBlock:
        return _NO_IMAGE
    if type(block) is FileBlock:
        return TextBlock(left_out(block.name))
    names = (value for _, key, value in _strings(block.extra) if key in _NAMES)
    return TextBlock(left_out(next(names, None)))


def weight(block: Block) -> int:
    """Return the size of the files in a block, before base64."""
    if type(block) is FileBlock:
        return block.size
    if type(block) is ImageBlock:
        return _decoded(block.data or "") + _in_url(block.url or "")
    if type(block) is not OpaqueBlock:
        return 0
    return sum(
        _decoded(value) if _is_base64(holder, key) else _in_url(value)
        for holder, key, value in _strings(block.extra)
    )


def _strings(data: Any) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield each text field at any depth, with its object and its key."""
    if isinstance(data, list):
        for item in data:
            yield from _strings(item)
    elif isinstance(data, dict):
        for key, value in data.items():
            yield from [(data, key, value)] if isinstance(value, str) else _strings(value)


def _is_base64(holder: dict[str, Any], key: str) -> bool:
    if key == "data":
        return holder.get("type") == "base64" or "mimeType" in holder or "format" in holder
    return key == "file_data" or (key, holder.get("type")) == ("result", "image_generation_call")


def _in_url(url: str) -> int:
    return _decoded(url) if url.startswith("data:") else 0


def _decoded(text: str) -> int:
    start = text.find(",", 0, 300) + 1  # A data URL has a header.
    return (len(text) - start) * 3 // 4 - text.count("=", -2)


def parts_of(blocks: Sequence[Block]) -> Iterator[Block]:
    """Yield the blocks, with the parts of each tool result in its place."""
    for block in blocks:
        if type(block) is not ToolResultBlock:
            yield block
        elif not isinstance(block.content, str):
            yield from block.content


def changed(message: Message, change: Callable[[Block], Block]) -> Message:
    """Pass each part through ``change``, the last first. If none changes, nor does the message."""

    def each(blocks: Sequence[Block]) -> Sequence[Block]:
        new = [one(block) for block in reversed(blocks)][::-1]
        return blocks if all(a is b for a, b in zip(new, blocks, strict=True)) else new

    def one(block: Block) -> Block:
        if type(block) is not ToolResultBlock or isinstance(block.content, str):
            return change(block)
        parts = each(block.content)
        return block if parts is block.content else block.replace(content=parts)

    content = each(message.content)
    return message if content is message.content else message.replace(content=content)


def without_attachment(block: Block) -> Block:
    return mark_for(block) if type(block) is FileBlock else block


class Allowance:
    """Lets files pass until their ``cost`` has used up what is ``left``, and marks the others."""

    def __init__(self, left: float, cost: Callable[[Block], int]) -> None:
        self.left = left
        self._cost = cost

    def __call__(self, block: Block) -> Block:
        if not is_file(block) or not (cost := self._cost(block)):
            return block
        if cost > self.left:
            return mark_for(block)
        self.left -= cost
        return block


def byte_allowance(max_bytes: int | str | None) -> Allowance:
    if isinstance(max_bytes, str):  # By default, inline images are sent as release 1.0 sent them.
        return Allowance(MAX_BYTES, lambda block: 0 if type(block) is ImageBlock else weight(block))
    return Allowance(math.inf if max_bytes is None else max_bytes, weight)


def fit_attachments(
    message: Message,
    limit: int,
    count: Callable[[Message], int],
    *,
    share: bool = False,
    for_text: float = math.inf,
) -> Message:
    """Cut or mark a message's attachments until it has ``limit`` tokens, if that can be done.

    With ``share`` the rest of the message will be shortened next, so they may take half the limit.
    Once anything must go, text files get no more than ``for_text``.
    """
    bare = count(changed(message, without_attachment))
    allowed = room = limit - (min(bare, limit // 2) if share else bare)
    fitted = message
    while count(fitted) - bare > max(allowed, 0) and fitted.attachments:
        fitted, room = _within(message, room, for_text), room * 3 // 4
    return fitted


def _within(message: Message, room: int, for_text: float) -> Message:
    """Keep the newest files that cannot be cut, and let the text files share what is left."""
    files = message.attachments
    whole = Allowance(room, _whole_tokens)
    message = changed(message, whole)
    left, share = int(min(whole.left, for_text)), room
    sizes = sorted(estimate_file(file) for file in files if not _is_whole(file))
    for done, size in enumerate(sizes):
        if size > (share := left // (len(sizes) - done)):
            break
        left -= size

    def cut(block: Block) -> Block:
        if type(block) is not FileBlock or _is_whole(block) or estimate_file(block) <= share:
            return block
        if (keep := bytes_within(block, share)) < _SHORTEST_EXCERPT:
            return mark_for(block)
        return block.replace(extra={**block.extra, OWN: {"keep": keep}})

    return changed(message, cut)


def _is_whole(block: Block) -> bool:
    return type(block) is FileBlock and kind_of(block.media_type) != "text"


def _whole_tokens(block: Block) -> int:
    return estimate_file(block) if type(block) is FileBlock and _is_whole(block) else 0
