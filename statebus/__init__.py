"""Live, durable session state for LLM agent apps."""

from statebus._model.blocks import (
    Block,
    ImageBlock,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus._model.message import Message, Source
from statebus._model.usage import Usage
from statebus._model.values import thaw
