"""Calls and their results: which answers which, under what id, and in what place."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from statebus import Block, Message, TextBlock, ToolResultBlock, ToolUseBlock
from statebus.formats._wire import ANTHROPIC, note_of

_UNSAFE = re.compile(r"[^a-zA-Z0-9_-]")
_NINE = re.compile(r"[a-zA-Z0-9]{9}")


class Piece(NamedTuple):
    """Part of a message: one ``result`` with the ``call`` it answers, or all its other blocks."""

    message: Message
    blocks: Sequence[Block] = ()
    result: ToolResultBlock | None = None
    call: ToolUseBlock | None = None


class IdRules(NamedTuple):
    """What a format demands of call ids. ``nine_characters`` means letters and digits only."""

    format: str
    limit: int
    safe_characters: bool = False
    repeats_across_messages: bool = False
    nine_characters: bool = False

    def allow(self, call_id: str, used: set[str]) -> bool:
        if self.nine_characters and not _NINE.fullmatch(call_id):
            return False
        unsafe = self.safe_characters and _UNSAFE.search(call_id)
        return len(call_id) <= self.limit and call_id not in used and not unsafe


class _Open(NamedTuple):
    key: str
    call: ToolUseBlock
    pieces: list[Piece]


def arrange(messages: Iterable[Message], rules: IdRules, *, gather: bool) -> list[Piece]:
    """Split messages into pieces whose call ids obey ``rules``.

    With ``gather``, each result moves up to just after the message that holds its call. A result
    with no call stays where it is, and an open call stays open: mending those is the window's job.
    """
    arranger = _Arranger(rules, gather)
    for message in messages:
        arranger.add(message)
    return [piece for group in arranger.groups for piece in group]


class _Arranger:
    def __init__(self, rules: IdRules, gather: bool) -> None:
        self.rules = rules
        self.gather = gather
        self.groups: list[list[Piece]] = []
        self.latest_reply: list[Piece] = []
        self.waiting: dict[str, list[_Open]] = {}
        #: The calls whose latest result said that more results will come.
        self.running: dict[str, _Open] = {}
        self.used: set[str] = set()

    def add(self, message: Message) -> None:
        if self.rules.repeats_across_messages:
            self.used.clear()
        blocks: list[Block] = []
        group = [Piece(message, blocks)]
        for block in message.content:
            if isinstance(block, ToolUseBlock):
                call = _with_fit_id(block, self.rules, self.used)
                self.waiting.setdefault(block.id, []).append(_Open(block.key, call, group))
                blocks.append(call)
            elif isinstance(block, ToolResultBlock):
                self.add_result(message, block)
            else:
                blocks.append(block)
        if blocks or not message.content:
            self.groups.append(group)
            self.latest_reply = group if message.role == "assistant" else self.latest_reply

    def add_result(self, message: Message, result: ToolResultBlock) -> None:
        call_id = result.tool_use_id
        running = self.running.get(call_id)
        is_later = running and (running.key == result.call_key or not self.waiting.get(call_id))
        found = self.running.pop(call_id) if is_later else _take(self.waiting.get(call_id), result)
        if found is None:
            self.groups.append([Piece(message, result=result)])
            return
        if result.extra.get("status") == "running":
            self.running[call_id] = found
        if found.call.id != call_id:
            result = result.replace(tool_use_id=found.call.id)
        piece = Piece(message, result=result, call=found.call)
        if not is_later and self.gather:
            found.pieces.append(piece)
        elif not is_later:
            self.groups.append([piece])
        elif self.rules.format == ANTHROPIC:
            # It joins the results of the latest reply, and replaces one that the model never saw.
            self.latest_reply[:] = [p for p in self.latest_reply if p.call is not found.call]
            self.latest_reply.append(piece)
        else:
            # The other formats take one result for a call.
            given = result.content
            content = [TextBlock(given)] if isinstance(given, str) else given
            label = TextBlock(f"Later result of the call to {found.call.name}:\n")
            self.groups.append([Piece(message, [label, *content])])


def _take(calls: list[_Open] | None, result: ToolResultBlock) -> _Open | None:
    """Remove the call that a result names, or else the first open one of the nearest message."""
    if not calls:
        return None
    named = [n for n, found in enumerate(calls) if found.key == result.call_key]
    nearest = (n for n, found in enumerate(calls) if found.pieces is calls[-1].pieces)
    return calls.pop(named[0] if named else next(nearest))


def _with_fit_id(call: ToolUseBlock, rules: IdRules, used: set[str]) -> ToolUseBlock:
    # A new id depends only on what came before, so a growing history keeps its cached prefix.
    call_id, attempt = call.id, len(used)
    if rules.nine_characters or not note_of(call, rules.format).get("keep_id"):
        while not rules.allow(call_id, used):
            stem = "c" if rules.nine_characters else _UNSAFE.sub("_", call.id[:31]) + "_"
            call_id = f"{stem}{zlib.crc32(call.id.encode(), attempt):08x}"
            attempt += 1
    used.add(call_id)
    return call if call_id == call.id else call.replace(id=call_id)
