"""A conversation's entries as messages that a session accepts, each result with its call."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from statebus import Block, Message, TextBlock, ToolResultBlock, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.formats import anthropic, openai_chat, openai_responses
from statebus.formats._wire import ANTHROPIC, BAD_SHAPE, CHAT, RESPONSES
from statebus.formats.files._entries import OURS, PROMPT, Entry, entries_of
from statebus.formats.files._parts import NO_ID, Calls
from statebus.formats.files._types import Node
from statebus.formats.openai_responses._read import is_from_model

_READERS: dict[str, Callable[[Any], list[Message]]] = {
    ANTHROPIC: anthropic.from_request,
    CHAT: openai_chat.from_request,
    RESPONSES: openai_responses.from_request,
    PROMPT: anthropic.from_request,
    OURS: lambda dicts: [Message.from_dict(data) for data in dicts],
}
_INDEX = re.compile(r"^\w+\[0\]: ")


def read_messages(nodes: Iterable[Node], hint: str | None = None) -> tuple[str, list[Message]]:
    """Return the main format and the messages. ``hint`` is the format if no entry shows one."""
    entries = list(_entries(nodes))
    shown = Counter(entry.format for entry in entries if entry.format not in (None, PROMPT))
    main = max(shown, key=shown.__getitem__, default=None) or hint or CHAT
    pairs = _Pairs()
    messages: list[Message] = []
    for format, run in itertools.groupby(entries, lambda entry: entry.format or main):
        for message, entry in _convert(format, list(run)):
            try:
                message = _with_options(message, entry) if entry.options else message
                messages.append(pairs.fit(message, entry.node))
            except InvalidValueError as error:
                entry.node.report(f"skipped: {_reason(error)}")
    return main, messages


def _entries(nodes: Iterable[Node]) -> Iterator[Entry]:
    calls = Calls()
    for node in nodes:
        try:
            yield from entries_of(node, calls)
        except BAD_SHAPE as error:
            node.report(f"skipped: {_reason(error)}")


def _convert(format: str, entries: list[Entry]) -> Iterable[tuple[Message, Entry]]:
    read = _READERS[format]
    try:
        messages = read([entry.wire for entry in entries])
    except BAD_SHAPE:
        entries = [entry for entry in entries if _is_readable(read, entry)]
        try:
            messages = read([entry.wire for entry in entries])
        except BAD_SHAPE as error:  # Items that are sound alone, but too many for one reply.
            entries[0].node.report(f"skipped {len(entries):,} items: {_reason(error)}")
            return []
    return zip(
        messages, _first_items(messages, entries) if format == RESPONSES else entries, strict=True
    )


def _is_readable(read: Callable[[Any], list[Message]], entry: Entry) -> bool:
    try:
        read([entry.wire])
    except BAD_SHAPE as error:
        entry.node.report(f"skipped: {_INDEX.sub('', _reason(error))}")
        return False
    return True


def _first_items(messages: Sequence[Message], entries: Sequence[Entry]) -> Iterator[Entry]:
    """Several Responses items can make one reply. Give the item at which each message began."""
    at = 0
    for message, following in itertools.zip_longest(messages, messages[1:]):
        while message.role != "assistant" and is_from_model(entries[at].wire):
            at += 1
        yield entries[at]
        if message.role != "assistant" or (following and following.role == "assistant"):
            at += 1


def _with_options(message: Message, entry: Entry) -> Message:
    try:
        return message.replace(**entry.options)
    except InvalidValueError as error:
        entry.node.report(f"skipped the message's extra fields: {_reason(error)}")
        return message.replace(**entry.options | {"metadata": None})


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested deeper than the limit of 100"
    return f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.300}"


class _Pairs:
    """Follows which ids are taken and which calls are open, as the session will."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._latest: list[ToolUseBlock] = []
        self._ids: set[str] = set()

    def fit(self, message: Message, node: Node) -> Message:
        if message.id in self._ids:
            raise InvalidValueError(f"the message id {message.id!r} came before")
        self._ids.add(message.id)
        if message.role == "assistant":
            if calls := message.tool_calls:
                self._latest = calls
                self._open.update([call.id for call in calls])
            return message
        if not message.tool_results:
            return message
        blocks = [new for block in message.content for new in self._fitted(block, node)]
        if tuple(blocks) == message.content:
            return message
        return message.replace(content=blocks, source=None)

    def _fitted(self, block: Block, node: Node) -> list[Block]:
        if type(block) is not ToolResultBlock:
            return [block]
        if block.tool_use_id.startswith(NO_ID) and not self._open[block.tool_use_id]:
            name = block.tool_use_id.removeprefix(NO_ID)
            waiting = (call for call in self._latest if self._open[call.id])
            if call := next((call for call in waiting if name in ("", call.name)), None):
                block = block.replace(tool_use_id=call.id)
        if self._open[block.tool_use_id]:
            self._open[block.tool_use_id] -= 1
            return [block]
        label = block.tool_use_id.removeprefix(NO_ID)[:80] or "a tool"
        node.report(f"the result of {label} answers no open call, so it is kept as text")
        content = [TextBlock(block.content)] if isinstance(block.content, str) else block.content
        return [TextBlock(f"Result of {label}:\n"), *content]
