"""A conversation's entries as messages that a session accepts, each result with its call."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from statebus import Block, Message, TextBlock, ToolResultBlock, ToolUseBlock
from statebus.errors import InvalidValueError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from statebus.formats._wire import ANTHROPIC, BAD_SHAPE, CHAT, GEMINI, RESPONSES, Json
from statebus.formats.files._content import merge_metadata
from statebus.formats.files._entries import OURS, PROMPT, entries_of
from statebus.formats.files._parts import NO_ID
from statebus.formats.files._types import Calls, Entry, Found, Node, first_of

#: An app's reader writes Anthropic's blocks, under the app's name.
_READERS: dict[str, Callable[[Any], list[Message]]] = {
    ANTHROPIC: anthropic.from_request,
    CHAT: openai_chat.from_request,
    RESPONSES: openai_responses.from_request,
    GEMINI: gemini.from_request,
    PROMPT: anthropic.from_request,
    OURS: lambda dicts: [Message.from_dict(data) for data in dicts],
}
_INDEX = re.compile(r"^\w+\[0\]: ")


def read_messages(found: Found) -> tuple[str, list[Message]]:
    """Return the format, which is the app's or that of most entries, and the messages."""
    entries = list(_entries(found))
    shown = Counter(entry.format for entry in entries if entry.format not in (None, PROMPT))
    main = max(shown, key=shown.__getitem__, default=None) or found.hint or CHAT
    plain = CHAT if main == GEMINI else main
    pairs = _Pairs()
    ids: set[str] = set()
    messages: list[Message] = []
    for format, run in itertools.groupby(entries, lambda entry: entry.format or plain):
        for message, entry in _convert(format, list(run)):
            if message.id in ids:
                entry.node.report(f"skipped: the message id {message.id!r} came before", "same id")
                continue
            ids.add(message.id)
            try:
                message = _with_options(message, entry) if entry.options else message
                messages.append(pairs.fit(message, entry.node))
            except InvalidValueError as error:
                entry.node.report(f"skipped: {_reason(error)}")
    return found.format or main, messages


def _entries(found: Found) -> Iterator[Entry]:
    calls, read = Calls(), found.read or entries_of
    for node in found.messages:
        try:
            yield from read(node, calls)
        except BAD_SHAPE as error:
            node.report(f"skipped: {_reason(error)}")


def _convert(format: str, entries: list[Entry]) -> Iterable[tuple[Message, Entry]]:
    read = _READERS.get(format, anthropic.from_request)
    try:
        messages = read([entry.wire for entry in entries])
    except BAD_SHAPE:
        entries = [entry for entry in entries if _is_readable(read, entry)]
        try:
            messages = read([entry.wire for entry in entries])
        except BAD_SHAPE as error:  # Items that are sound alone, but too many for one reply.
            entries[0].node.report(f"skipped {len(entries):,} items: {_reason(error)}")
            return []
    is_joined = len(messages) != len(entries)
    return zip(messages, _by_message(messages, entries) if is_joined else entries, strict=True)


def _is_readable(read: Callable[[Any], list[Message]], entry: Entry) -> bool:
    try:
        read([entry.wire])
    except BAD_SHAPE as error:
        entry.node.report(f"skipped: {_INDEX.sub('', _reason(error))}")
        return False
    return True


def _by_message(messages: Sequence[Message], entries: Sequence[Entry]) -> Iterator[Entry]:
    """Responses and Gemini join entries into one reply. Give its first, with the options of all."""
    items = iter(entries)
    for message in messages:
        first = next(items)
        blocks = _blocks_in(first)
        while message.role == "assistant" and blocks < len(message.content):
            later = next(items)
            first = first._replace(options=_joined(first.options, later.options))
            blocks += _blocks_in(later)
        yield first


def _blocks_in(entry: Entry) -> int:
    parts = entry.wire.get("parts" if entry.format == GEMINI else "content")
    return ("role" in entry.wire and isinstance(parts, list) and len(parts)) or 1


def _joined(first: Json, later: Json) -> Json:
    options = later | first
    if "usage" in first and "usage" in later:
        # Each chunk of a streamed response counts the whole response so far.
        is_chunk = _response_id(first) is not None and _response_id(first) == _response_id(later)
        options["usage"] = later["usage"] if is_chunk else first["usage"] + later["usage"]
    if "metadata" in first and "metadata" in later:
        merge_metadata(options["metadata"], later["metadata"])
    return options


def _response_id(options: Json) -> object:
    return first_of(options.get("metadata", {}), ("responseId", "response_id"))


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
    """Follows which calls are open, as the session will."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._latest: list[ToolUseBlock] = []

    def fit(self, message: Message, node: Node) -> Message:
        if len(message.content) == 1 and type(message.content[0]) is TextBlock:
            return message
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
