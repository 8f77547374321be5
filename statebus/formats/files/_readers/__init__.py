"""The apps whose files are read, and the table that a reader is chosen from.

A reader knows one app. It says what in the app's file is conversation, and reports the rest. There
are four sorts, by what the app writes: a log with a record on each line, a whole chat as one
object, a message that may stand in any list, or a database. Within a sort, the first reader that
recognises a value gets it. What none recognises is read as a provider's or a framework's.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from statebus.formats._wire import Json
from statebus.formats.files._database import Database
from statebus.formats.files._readers import (
    agents_sdk,
    ai_sdk,
    ai_studio,
    chatgpt,
    claude_ai,
    claude_code,
    codex,
    gemini,
    gemini_cli,
)
from statebus.formats.files._types import Found, Node, ReadMessage, Report


class Log(Protocol):
    def take(self, node: Node) -> bool:
        """Take a record of the file, or return False if it is not this app's."""

    def conversations(self) -> Iterator[Found]: ...


class LogReader(NamedTuple):
    """``start`` is given the name for a conversation with no id."""

    format: str
    recognises: Callable[[Json], bool]
    start: Callable[[str], Log]


class ChatReader(NamedTuple):
    format: str
    recognises: Callable[[Json], bool]
    read: Callable[[Node, str], Found]


class MessageReader(NamedTuple):
    format: str
    recognises: Callable[[Json], bool]
    read: ReadMessage


class DatabaseReader(NamedTuple):
    format: str
    recognises: Callable[[Database], bool]
    read: Callable[[Database, Report], Iterator[Found]]


READERS: tuple[LogReader | ChatReader | MessageReader | DatabaseReader, ...] = (
    LogReader("claude_code", claude_code.is_record, claude_code.Transcript),
    LogReader("codex", codex.is_record, codex.Rollouts),
    LogReader("gemini_cli", gemini_cli.is_header, gemini_cli.Sessions),
    ChatReader("ai_studio", ai_studio.is_chat, ai_studio.read_chat),
    ChatReader("chatgpt", chatgpt.is_chat, chatgpt.read_chat),
    ChatReader("claude_ai", claude_ai.is_chat, claude_ai.read_chat),
    MessageReader("claude_ai", claude_ai.is_message, claude_ai.read_message),
    MessageReader("ai_sdk", ai_sdk.is_message, ai_sdk.read_message),
    MessageReader("gemini_cli", gemini_cli.is_message, gemini_cli.read_message),
    MessageReader("gemini", gemini.is_message, gemini.read_message),
    DatabaseReader("openai_agents", agents_sdk.is_database, agents_sdk.read_database),
)
LOG_READERS = [reader for reader in READERS if isinstance(reader, LogReader)]
CHAT_READERS = [reader for reader in READERS if isinstance(reader, ChatReader)]
MESSAGE_READERS = [reader for reader in READERS if isinstance(reader, MessageReader)]
DATABASE_READERS = [reader for reader in READERS if isinstance(reader, DatabaseReader)]
