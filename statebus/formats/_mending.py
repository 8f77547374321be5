"""Blocks that a provider would refuse on every later turn, changed into ones that it accepts.

Each `to_request` starts here. The transcript keeps the originals.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from statebus import (
    Block,
    FileBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus.formats._attachments import FileLimits, attached, is_image
from statebus.formats._calls import DISCARDED
from statebus.formats._erased import after_erasure, loop_ending
from statebus.formats._foreign import as_text
from statebus.formats._images import MANY_IMAGES, ImageLimits, fitted
from statebus.formats._wire import ANTHROPIC, GEMINI, checked_messages, format_of, note_of

_SAFE_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_LOOSE_NAME = re.compile(r"[\w.:/-]{1,128}")
#: The error types which show that a call reached a tool, and so that its name is a real one.
_RAN = ("error", "timeout", "interrupted", "outcome_unknown", "withheld")
#: Holds the place of a message whose only content is in its fields.
FIELDS_ONLY = "message_fields"
TOOL_CHANGES = ("tool_addition", "tool_removal")


class Target(NamedTuple):
    """What one format accepts."""

    format: str
    images: ImageLimits
    names: re.Pattern[str] = _SAFE_NAME
    files: FileLimits = FileLimits()


def is_loose_name(name: str) -> bool:
    """Tell whether only some servers allow a tool's name. A reader notes it as ``keep_name``."""
    return not _SAFE_NAME.fullmatch(name) and bool(_LOOSE_NAME.fullmatch(name))


def mended(messages: Iterable[Message], target: Target) -> list[Message]:
    given = checked_messages(messages)
    given = after_erasure(given) + loop_ending(given)
    mender = _Mender(target, given)
    return [mender.message(message) for message in given]


class _Mender:
    def __init__(self, target: Target, messages: Sequence[Message]) -> None:
        self.target = target
        self.messages = messages

    @cached_property
    def unknown_names(self) -> set[str]:
        """The names that the model called without ever reaching a tool."""
        names: dict[str, str] = {}
        ran: set[str | None] = set()
        failed: set[str | None] = set()
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolUseBlock):
                names[block.id] = block.name
            elif isinstance(block, ToolResultBlock):
                reached = not block.is_error or block.error_type in _RAN
                (ran if reached else failed).add(names.get(block.tool_use_id))
        return {name for name in failed - ran if name}

    @cached_property
    def image_limits(self) -> ImageLimits:
        limits = self.target.images
        many = sum(_count_images(message.content) for message in self.messages) > MANY_IMAGES
        return limits._replace(side=limits.side_among_many) if many else limits

    def message(self, message: Message) -> Message:
        blocks = self.blocks(message.content, message)
        return message if blocks is message.content else message.replace(content=blocks)

    def blocks(self, blocks: Sequence[Block], message: Message) -> Sequence[Block]:
        """Return the same sequence if none of its blocks needs mending."""
        kept, changed = [], False
        for block in blocks:
            sent = block if type(block) is TextBlock else self.block(block, message)
            changed |= sent is not block
            if sent is not None:
                kept.append(sent)
        return kept if changed else blocks

    def block(self, block: Block, message: Message) -> Block | None:
        if isinstance(block, ToolUseBlock):
            return self.call(block, message)
        if isinstance(block, ImageBlock):
            return self.image(block, message.role)
        if isinstance(block, FileBlock):
            target = self.target
            return attached(block, target.format, message.role, target.files, self.image_limits)
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            parts = self.blocks(block.content, message)
            return block if parts is block.content else block.replace(content=parts)
        return self.opaque(block) if isinstance(block, OpaqueBlock) else block

    def image(self, image: ImageBlock, role: str) -> Block:
        if role == "assistant" and self.target.format != GEMINI:
            return TextBlock(as_text(image))  # Only Gemini takes an image in a reply.
        return image if role == "system" else fitted(image, self.image_limits)

    def call(self, call: ToolUseBlock, message: Message) -> ToolUseBlock:
        note = note_of(call, self.target.format)
        allowed_here = note.get("keep_name") and call.name not in self.unknown_names
        if not (allowed_here or self.target.names.fullmatch(call.name)):
            name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name[:64])
            call = call.replace(name=name or "unnamed_tool")
        if call.arguments is not None and (call.input_error or not call.arguments.strip()):
            # Text that came in a request goes back as it came. What a stream gave does not.
            as_read = note.get("empty") or note.get("keep_arguments")
            if message.source.provider or not as_read:
                call = call.replace(arguments=None)
        return call

    def opaque(self, block: OpaqueBlock) -> Block | None:
        if block.type in (DISCARDED, FIELDS_ONLY):
            return None
        if format_of(block) != ANTHROPIC or self.target.format == ANTHROPIC:
            return block
        summary = block.extra.get("content")
        if block.type == "compaction" and isinstance(summary, str):
            return TextBlock(f"Summary of the conversation so far:\n{summary}\n\n")
        return None if block.type in TOOL_CHANGES else block


def _count_images(content: str | Sequence[Block]) -> int:
    if isinstance(content, str):
        return 0
    inner = (block.content for block in content if isinstance(block, ToolResultBlock))
    own = (type(b) is ImageBlock or (type(b) is FileBlock and is_image(b)) for b in content)
    return sum(own) + sum(map(_count_images, inner))
