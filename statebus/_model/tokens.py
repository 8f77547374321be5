"""Token counts: a quick estimate, or a real tokenizer's."""

import re
from collections.abc import Callable
from typing import Any

from statebus._media import OWN, called, essence, kind_of
from statebus._model.blocks import (
    Block,
    FileBlock,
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
#: Covers the words around a file's name, or the mark that stands for it.
_PER_FILE = 40
#: Tokens for each byte. Text is rated for logs and data, which are twice as dense as prose.
_PER_BYTE = {"text": 0.5, "pdf": 1 / 200, "audio": 1 / 400, "video": 1 / 400}
_PER_BYTE_OF_TABLE = 0.7
_TABLES = ("text/csv", "text/tab-separated-values")
#: Base64 inside an unknown block is a file or a cipher, whose length says little of its cost.
_INLINE_FILE = re.compile(r"(?<![\w+/-])[A-Za-z0-9+/_-]{4000,}=*")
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


def estimate_file(file: FileBlock) -> int:
    """Estimate an attachment from its type and its size, or as much as a window keeps of it."""
    note = file.extra.get(OWN)
    keep = note.get("keep") if isinstance(note, dict) else None
    size = min(keep, file.size) if isinstance(keep, int) else file.size
    least = _PER_IMAGE if kind_of(file.media_type) in ("image", "pdf") else 0
    return _label(file) + least + int(size * _rate(file))


def bytes_within(file: FileBlock, tokens: int) -> int:
    """Return how much of a text file can be sent for some tokens."""
    return int((tokens - _label(file)) / _rate(file))


def _label(file: FileBlock) -> int:
    return _PER_FILE + estimate_text(called(file.name))


def _rate(file: FileBlock) -> float:
    if essence(file.media_type) in _TABLES:
        return _PER_BYTE_OF_TABLE
    return _PER_BYTE.get(kind_of(file.media_type), 0)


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
    if isinstance(block, FileBlock):
        return estimate_file(block)
    if isinstance(block, ToolUseBlock):
        return _PER_CALL + count(block.name) + count(block.arguments or dump_json(block.input))
    if isinstance(block, ToolResultBlock):
        if isinstance(block.content, str):
            return _PER_CALL + count(block.content)
        return _PER_CALL + sum(_count_block(part, count) for part in block.content)
    text, files = _INLINE_FILE.subn("", dump_json(block.to_dict()))
    return count(text) + files * _PER_IMAGE
