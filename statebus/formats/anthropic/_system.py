"""System messages in the middle of a conversation.

One with content must follow the user, or a server tool's result, and then come last or before the
assistant. Several in a row count as one. One with only ``output_config`` may stand anywhere.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statebus import Message
from statebus.formats._mending import TOOL_CHANGES
from statebus.formats._wire import ANTHROPIC, Json, note_of, noted


class Entry(NamedTuple):
    """One message of a request: where it came from, and its blocks as they will be sent."""

    message: Message
    blocks: list[Json]

    @property
    def role(self) -> str:
        return self.message.role


def settings_of(message: Message) -> Json:
    fields = note_of(message, ANTHROPIC).get("fields", {}) if message.role == "system" else {}
    return {"output_config": fields["output_config"]} if fields.get("output_config") else {}


def placed(entries: list[Entry]) -> list[Entry]:
    """Keep each system message that may stand where it is, and give the others another form."""
    if all(entry.message.role != "system" for entry in entries):
        return entries
    result: list[Entry] = []
    changes: list[Json] = []
    for are_system, run in itertools.groupby(enumerate(entries), lambda e: e[1].role == "system"):
        places, group = zip(*run, strict=True)
        if are_system and not _may_stand(group, result, entries[places[-1] + 1 : places[-1] + 2]):
            is_past = any(entry.role == "user" for entry in entries[places[-1] :])
            group = tuple(part for entry in group for part in _taken_apart(entry, is_past))
            blocks = (block for place in places for block in entries[place].blocks)
            changes += [block for block in blocks if block["type"] in TOOL_CHANGES]
        for entry in group:
            if entry.role == "assistant" or (entry.role == "system" and entry.blocks):
                _add_changes(result, changes)
            result.append(entry)
    _add_changes(result, changes)
    return result


def _may_stand(group: Sequence[Entry], before: list[Entry], after: list[Entry]) -> bool:
    if not before or not all(note_of(e.message, ANTHROPIC).get("inline") for e in group):
        return False
    follows = before[-1].role == "user" or before[-1].blocks[-1]["type"].endswith("_tool_result")
    return follows and all(entry.role == "assistant" for entry in after)


def _taken_apart(entry: Entry, is_past: bool) -> Iterator[Entry]:
    """Yield a message's settings, and its text as the user's.

    Moving the text into the system prompt would change the prefix that caches and thinking need.
    """
    if not entry.blocks:
        yield entry
        return
    if settings := settings_of(entry.message):
        yield Entry(Message.system([], extra=noted(ANTHROPIC, list=True, fields=settings)), [])
    fields = note_of(entry.message, ANTHROPIC).get("fields", {})
    if is_past and fields.get("clear_at") == "next_user_message":
        return
    if texts := [block for block in entry.blocks if block["type"] == "text"]:
        wrapped = [block | {"text": f"<system>{block['text']}</system>"} for block in texts]
        yield Entry(Message.user([]), wrapped)


def _add_changes(entries: list[Entry], changes: list[Json]) -> None:
    """Changes of tools have no other form, so they wait for the next place where they may stand."""
    last = next((entry for entry in reversed(entries) if entry.role != "system"), None)
    if changes and last and last.role == "user":
        entries.append(Entry(Message.system([]), changes.copy()))
        changes.clear()
