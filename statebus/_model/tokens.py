"""Token counts: a quick estimate, or a real tokenizer's."""

import string
from collections.abc import Callable
from typing import Any

from statebus._model.blocks import (
    Block,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus._model.json import dump_json
from statebus._model.message import Message
from statebus._model.values import wrong_type

CountTokens = Callable[[Message], int]
CountText = Callable[[str], int]

_PER_MESSAGE = 3
_PER_CALL = 6
_PER_IMAGE = 1200
_WORDS = (string.ascii_letters + " ").encode()
_ASCII = bytes(range(128))


def estimate_text(text: str) -> int:
    raw = text.encode()
    marks = raw.translate(None, _WORDS)
    wide = 0 if text.isascii() else len(marks.translate(None, _ASCII))
    return int((len(raw) - len(marks)) * 0.2 + (len(marks) - wide) * 0.7 + wide * 0.26 + 0.99)


def estimate_tokens(message: Message) -> int:
    """Estimate what a message costs in a prompt, with no tokenizer."""
    return _count_message(message, estimate_text)


def count_with(tokenizer: Any) -> CountTokens:
    """Make a ``count_tokens`` function from a tiktoken encoding or a Hugging Face tokenizer."""
    if hasattr(tokenizer, "encode_ordinary"):
        return lambda message: _count_message(message, lambda t: len(tokenizer.encode_ordinary(t)))
    if isinstance(tokenizer, str) or not hasattr(tokenizer, "encode"):
        raise wrong_type("tokenizer", "a tiktoken encoding or a Hugging Face tokenizer", tokenizer)

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    return lambda message: _count_message(message, count)


def _count_message(message: Message, count: CountText) -> int:
    total = _PER_MESSAGE
    for block in message.content:
        total += count(block.text) if type(block) is TextBlock else _count_block(block, count)
    return total


def _count_block(block: Block, count: CountText) -> int:
    if isinstance(block, TextBlock):
        return count(block.text)
    if isinstance(block, ThinkingBlock):
        return count(block.thinking)
    if isinstance(block, ImageBlock):
        return _PER_IMAGE
    if isinstance(block, ToolUseBlock):
        return _PER_CALL + count(block.name) + count(block.arguments or dump_json(block.input))
    if isinstance(block, ToolResultBlock):
        if isinstance(block.content, str):
            return _PER_CALL + count(block.content)
        return _PER_CALL + sum(_count_block(part, count) for part in block.content)
    return count(dump_json(block.to_dict()))
