"""Token counts: a quick estimate, or a real tokenizer's."""

import re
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
from statebus._model.json import dump_json, load_json
from statebus._model.message import Message
from statebus._model.values import wrong_type

CountTokens = Callable[[Message], int]
CountText = Callable[[str], int]

_PER_MESSAGE = 3
_PER_CALL = 6
_PER_IMAGE = 1200
#: Base64 inside an unknown block is a file or a cipher, whose length says little of its cost.
_INLINE_FILE = re.compile(r"(?<![\w+/])[A-Za-z0-9+/]{4000,}=*")
_WORDS = bytes([32, *range(65, 91), *range(97, 123)])
_ASCII = bytes(range(128))


def estimate_text(text: str) -> int:
    """Weigh bytes by kind. The weights were fitted to ``o200k_base``, which the tests compare."""
    raw = text.encode()
    marks = raw.translate(None, _WORDS)
    tokens = len(raw) * 0.212 + len(marks) * 0.4
    if not text.isascii():
        tokens -= len(marks.translate(None, _ASCII)) * 0.36
    if 10 in marks:  # Lines may be indented, and a run of spaces is one token.
        tokens -= raw.count(b"    ") * 0.4
    return int(tokens + 0.99)


def estimate_tokens(message: Message) -> int:
    """Estimate what a message costs in a prompt, with no tokenizer."""
    content = message.content
    if len(content) == 1 and type(content[0]) is TextBlock:
        return _PER_MESSAGE + estimate_text(content[0].text)
    return _count_message(message, estimate_text)


def count_with(tokenizer: Any) -> CountTokens:
    """Make a ``count_tokens`` function from a tiktoken encoding or a Hugging Face tokenizer."""
    if hasattr(tokenizer, "encode_ordinary"):
        return lambda message: _count_message(message, lambda t: len(tokenizer.encode_ordinary(t)))
    if hasattr(tokenizer, "to_str"):
        tokenizer = _unlimited(tokenizer)
    if isinstance(tokenizer, str) or not hasattr(tokenizer, "encode"):
        raise wrong_type("tokenizer", "a tiktoken encoding or a Hugging Face tokenizer", tokenizer)

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    return lambda message: _count_message(message, count)


def _unlimited(tokenizer: Any) -> Any:
    """Copy a `tokenizers.Tokenizer` without its truncation and padding, which falsify a count."""
    settings = load_json(tokenizer.to_str()) | {"truncation": None, "padding": None}
    copy = type(tokenizer).from_str(dump_json(settings))
    return copy if hasattr(copy, "encode") else copy.compile()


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
    text, files = _INLINE_FILE.subn("", dump_json(block.to_dict()))
    return count(text) + files * _PER_IMAGE
