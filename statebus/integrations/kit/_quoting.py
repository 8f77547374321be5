"""Storing a message's content once: a framework's record quotes the transcript for it."""

import base64
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from statebus import (
    Block,
    ImageBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    thaw,
)

_QUOTE = "$quote"
_CONTENT_KEYS = frozenset(
    ("args", "arguments", "base64", "content", "data", "input", "output", "reasoning", "refusal")
) | {"text", "thinking"}
#: What stands for a piece that an edit has taken out of the message, unless it is empty text.
_NOTHING = {"input": {}, "arguments": "{}", "bytes": b""}


def strip_content(data: Any, message: Message, *, keys: Collection[str] = _CONTENT_KEYS) -> Any:
    """Return plain data with a short quote for each value that repeats a piece of the message.

    Only the values of these ``keys`` are looked at, so that a user who writes "user" or "text"
    cannot turn a role or a type into a quote.
    """
    quotes: defaultdict[str, list[list[Any]]] = defaultdict(list)
    for kind, values in _pieces(message).items():
        for index, value in enumerate(values):
            if kind == "input" or (value and not (kind == "json" and type(value) is str)):
                quotes[repr(value)].append([kind, index])  # Unlike ==, this tells 1 from True.

    def visit(value: Any, is_content: bool) -> Any:
        can_repeat = is_content and type(value) in (str, bytes, dict, list)
        if can_repeat and (found := quotes.get(repr(value))):
            return {_QUOTE: found.pop(0) if len(found) > 1 else list(found[0])}
        if type(value) in (list, tuple):
            return type(value)(visit(item, is_content) for item in value)
        if type(value) is not dict:
            return value
        visited = {key: visit(item, key in keys) for key, item in value.items()}
        return {_QUOTE: ["itself", visited[_QUOTE]]} if value.keys() == {_QUOTE} else visited

    return visit(data, True)


def restore_content(data: Any, message: Message) -> Any:
    """Undo `strip_content`, with what the message holds now."""
    pieces = _pieces(message)

    def visit(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if type(value) is not dict:
            return value
        if value.keys() != {_QUOTE}:
            return {key: visit(item) for key, item in value.items()}
        kind, index = value[_QUOTE]
        if kind == "itself":
            return {_QUOTE: visit(index)}
        return thaw(pieces[kind][index] if index < len(pieces[kind]) else _NOTHING.get(kind, ""))

    return visit(data)


def _pieces(message: Message) -> defaultdict[str, list[Any]]:
    """Each kind is counted by itself, so that a guard which drops a block shifts no other kind."""
    pieces: defaultdict[str, list[Any]] = defaultdict(list)

    def add(blocks: Iterable[Block], is_result: bool) -> None:
        for block in blocks:
            match block:
                case TextBlock():
                    pieces["text"].append(block.text)
                    pieces["json"].append(_parsed(block.text) if is_result else block.text)
                case ThinkingBlock():
                    pieces["thinking"].append(block.thinking)
                case ToolUseBlock():
                    pieces["input"].append(thaw(block.input))
                    pieces["arguments"].append(_arguments(block))
                case ToolResultBlock(content=str(text)):
                    add([TextBlock(text)], True)
                case ToolResultBlock(content=tuple(content)):
                    add(content, True)
                case ImageBlock(data=str(data)):
                    pieces["image"].append(data)
                    pieces["bytes"].append(_decoded(data))

    add(message.content, False)
    return pieces


def _arguments(call: ToolUseBlock) -> str:
    """An edit of ``input`` may leave in place the text that it was first read from."""
    if call.arguments is None or call.with_arguments(call.arguments).input != call.input:
        return json.dumps(call.input)
    return call.arguments


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text[:1] in ("{", "[") else text
    except (ValueError, RecursionError):
        return text


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        return b""
