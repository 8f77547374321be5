"""Passing all the text of some blocks through a function, as a redaction does."""

from collections.abc import Callable, Sequence
from typing import Any

from statebus._model.blocks import Block, TextBlock, ThinkingBlock, ToolResultBlock, ToolUseBlock

Change = Callable[[str], str]


def with_text(blocks: Sequence[Block], change: Change) -> tuple[Block, ...]:
    return tuple(_block(block, change) for block in blocks)


def _block(block: Block, change: Change) -> Block:
    match block:
        case TextBlock():
            return block.replace(text=change(block.text))
        case ThinkingBlock() if not block.signature:
            return block.replace(thinking=change(block.thinking))
        case ToolResultBlock(content=str(text)):
            return block.replace(content=change(text))
        case ToolResultBlock(content=tuple(parts)):
            return block.replace(content=with_text(parts, change))
        case ToolUseBlock(input_error=str(), arguments=str(text)):
            return block if (new := change(text)) == text else block.with_arguments(new)
        case ToolUseBlock() if (input := _value(block.input, change)) != block.input:
            return block.replace(input=input, arguments=None)
    return block


def _value(value: Any, change: Change) -> Any:
    if isinstance(value, dict):
        return {key: _value(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_value(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
