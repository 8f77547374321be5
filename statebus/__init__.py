"""Live, durable session state for LLM agent apps."""

from statebus import errors, events, signals
from statebus._engine.bus import StateBus
from statebus._engine.feed import Feed, Snapshot
from statebus._engine.guard import guard
from statebus._engine.listing import SessionInfo
from statebus._engine.plugin import Plugin, on
from statebus._engine.session import RunningTool, Session, Turn, current_tool
from statebus._engine.subscribers import Subscriber, SubscriberInfo
from statebus._engine.turn.reply import Reply
from statebus._model.agent import Permissions, Rule, Task, ToolContext
from statebus._model.blocks import (
    Block,
    FileBlock,
    ImageBlock,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus._model.message import Message, Source
from statebus._model.tokens import count_with, estimate_tokens
from statebus._model.usage import Usage
from statebus._model.values import thaw
from statebus._state.buckets import ToolCall
from statebus._state.state import AppState, ImmutableState
from statebus._state.subscribers import Subscription
from statebus._state.typed import Bucket
from statebus._state.window.select import MessageWindow
from statebus.errors import StateBusError

__all__ = [
    "AppState",
    "Block",
    "Bucket",
    "Feed",
    "FileBlock",
    "ImageBlock",
    "ImmutableState",
    "Message",
    "MessageWindow",
    "OpaqueBlock",
    "Permissions",
    "Plugin",
    "Reply",
    "Rule",
    "RunningTool",
    "Session",
    "SessionInfo",
    "Snapshot",
    "Source",
    "StateBus",
    "StateBusError",
    "Subscriber",
    "SubscriberInfo",
    "Subscription",
    "Task",
    "TextBlock",
    "ThinkingBlock",
    "ToolCall",
    "ToolContext",
    "ToolResultBlock",
    "ToolUseBlock",
    "Turn",
    "Usage",
    "count_with",
    "current_tool",
    "errors",
    "estimate_tokens",
    "events",
    "guard",
    "on",
    "signals",
    "thaw",
]
