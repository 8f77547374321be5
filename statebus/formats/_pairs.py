"""Calls and their results: which answers which, under what id, and in what place."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from statebus import Block, Message, ToolResultBlock, ToolUseBlock
from statebus.formats._wire import note_of

_UNSAFE = re.compile(r"[^a-zA-Z0-9_-]")


class Piece(NamedTuple):
    """Part of a message: one ``result`` with the ``call`` it answers, or all its other blocks."""

    message: Message
    blocks: Sequence[Block] = ()
    result: ToolResultBlock | None = None
    call: ToolUseBlock | None = None


class IdRules(NamedTuple):
    """What a format demands of call ids."""

    format: str
    limit: int
    safe_characters: bool = False
    repeats_across_messages: bool = False

    def allow(self, call_id: str, used: set[str]) -> bool:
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
    groups: list[list[Piece]] = []
    waiting: dict[str, list[_Open]] = {}
    used: set[str] = set()
    for message in messages:
        if rules.repeats_across_messages:
            used.clear()
        blocks: list[Block] = []
        group = [Piece(message, blocks)]
        for block in message.content:
            if isinstance(block, ToolUseBlock):
                call = _with_fit_id(block, rules, used)
                waiting.setdefault(block.id, []).append(_Open(block.key, call, group))
                blocks.append(call)
            elif not isinstance(block, ToolResultBlock):
                blocks.append(block)
            elif (found := _take(waiting.get(block.tool_use_id), block)) is None:
                groups.append([Piece(message, result=block)])
            else:
                if found.call.id != block.tool_use_id:
                    block = block.replace(tool_use_id=found.call.id)
                if not gather:
                    groups.append([])
                place = found.pieces if gather else groups[-1]
                place.append(Piece(message, result=block, call=found.call))
        if blocks or not message.content:
            groups.append(group)
    return [piece for group in groups for piece in group]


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
    if not note_of(call, rules.format).get("keep_id"):
        while not rules.allow(call_id, used):
            stem = _UNSAFE.sub("_", call.id[:31])
            call_id = f"{stem}_{zlib.crc32(call.id.encode(), attempt):08x}"
            attempt += 1
    used.add(call_id)
    return call if call_id == call.id else call.replace(id=call_id)
