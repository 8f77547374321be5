"""Fitting a conversation to a session, which may hold an earlier import of it or another."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from statebus import (
    AppState,
    Block,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus.errors import ConflictError, RefusedError
from statebus.formats._wire import GEMINI
from statebus.values import dump_json

Guarded = Callable[[str, Message], Message]


class Differs(ConflictError):
    """The session holds another conversation. ``mark`` is the same whenever these two meet."""

    def __init__(self, session_id: str, index: int, message: Message) -> None:
        super().__init__(f"session {session_id!r} differs from this at message {index + 1}")
        said = [message.text, *(c.name + repr(c.input) for c in message.tool_calls)]
        said += [result.text for result in message.tool_results]
        self.mark = f"{zlib.crc32(repr([session_id, index, said]).encode()):08x}"


class Summary(NamedTuple):
    """The summary at ``position`` in a file's messages. ``keep`` stored messages follow it."""

    message: Message
    position: int
    keep: int


def next_step(
    state: AppState, messages: Sequence[Message], done: int, guarded: Guarded
) -> tuple[list[Message], Summary | None]:
    """Return the messages to add, up to the next summary that the session lacks, and that summary.

    Summaries before the position ``done`` have been dealt with. Raises `Differs`.
    """
    compared = _as_stored(state, messages, guarded)
    lacking, summary = _next_step(state, compared, done)
    # The guards see each message as it is added, and must not see their own result.
    originals = {id(seen): message for seen, message in zip(compared, messages, strict=True)}
    summary = summary and summary._replace(message=messages[summary.position])
    return [originals[id(message)] for message in lacking], summary


def _as_stored(state: AppState, messages: Sequence[Message], guarded: Guarded) -> Sequence[Message]:
    """Give each message as an earlier import left it: guarded, unless that was before the guard."""
    if not state.messages:
        return messages

    def after_guards(message: Message) -> Message:
        try:
            return guarded(state.session_id, message)
        except RefusedError:
            return message

    pairs = [(message, after_guards(message)) for message in messages]
    if all(message is changed for message, changed in pairs):
        return messages
    held = {tuple(_said(message)) for message in state.messages}
    return [message if tuple(_said(message)) in held else changed for message, changed in pairs]


def _next_step(
    state: AppState, messages: Sequence[Message], done: int
) -> tuple[list[Message], Summary | None]:
    if not any(message.source.kind == "summary" for message in messages):
        return _make_room(state, messages), None
    stored = _comparable(state, messages)
    spoken, summaries = _separate(messages, stored)
    lacking = _make_room(state, spoken)
    held = len(spoken) - len(lacking)
    if len(stored) > len(spoken):  # The session has gone on, and no summary of the file's is news.
        return lacking, None
    # The session has had every summary up to its present one, or all of them if that is its own.
    latest = -1
    if state.summary is not None:
        same = [at for at in summaries.values() if messages[at].text == state.summary.text]
        latest = max(same, default=len(messages))
    for place, position in summaries.items():
        if position >= done and (position > latest or place > held):
            summary = Summary(messages[position], position, max(held - place, 0))
            return lacking[: max(place - held, 0)], summary
    return lacking, None


def _separate(
    messages: Sequence[Message], stored: Sequence[Message]
) -> tuple[list[Message], dict[int, int]]:
    """Return the transcript, and each summary's position by the number of messages that it covers.

    A summary stays in the transcript if it has nothing to cover, or if the session has it there.
    """
    spoken: list[Message] = []
    summaries: dict[int, int] = {}
    has_begun = False
    for position, message in enumerate(messages):
        place = len(spoken)
        is_summary = has_begun and message.source.kind == "summary" and message.text.strip()
        if is_summary and not _shared(stored[place : place + 1], [message]):
            summaries[place] = position
        else:
            spoken.append(message)
            has_begun = has_begun or message.role != "system"
    return spoken, summaries


def _comparable(state: AppState, messages: Sequence[Message]) -> list[Message]:
    """Release 1.0 stored the blank messages of an export, which the apps' readers leave out."""
    stored = list(state.messages)
    if any(map(_is_blank, stored)) and not any(map(_is_blank, messages)):
        return [message for message in stored if not _is_blank(message)]
    return stored


def _is_blank(message: Message) -> bool:
    blanks = (type(block) is TextBlock and not block.text.strip() for block in message.content)
    return all(blanks) and not message.erased


def _make_room(state: AppState, messages: Sequence[Message]) -> list[Message]:
    """Return the messages that the session lacks, or raise `Differs`."""
    stored = _comparable(state, messages)
    if not stored:
        if state.seq:
            raise Differs(state.session_id, 0, messages[0])
        return list(messages)
    same = _shared(stored, messages)
    if same < min(len(stored), len(messages)):
        old, new = stored[same], messages[same]
        if _grew(new, old) and _starts(stored[same + 1 :], messages[same + 1 :]):
            return []
        is_cut = _grew(old, new) and _starts(messages[same + 1 :], stored[same + 1 :])
        if not is_cut or any(message.erased for message in stored[same:]):
            raise Differs(state.session_id, same, new)
        # The earlier import caught a reply half written.
        for message in reversed(stored[same:]):
            state.remove_message(message.id)
    elif same < len(messages) and (waiting := state.pending_calls):
        # The file's results could not answer a call that is stored under another id.
        own_ids = {call.id for message in messages[:same] for call in message.tool_calls}
        if any(call.id not in own_ids for call in waiting):
            raise Differs(state.session_id, same, messages[same])
    return list(messages[same:])


def _shared(stored: Sequence[Message], messages: Sequence[Message]) -> int:
    for index, (old, new) in enumerate(zip(stored, messages, strict=False)):
        if old.role != new.role or (old.content != new.content and not _says_the_same(old, new)):
            return index
    return min(len(stored), len(messages))


def _says_the_same(old: Message, new: Message) -> bool:
    if old.erased:  # Only its shape is left to compare.
        is_like = [call.name for call in old.tool_calls] == [call.name for call in new.tool_calls]
        return is_like and len(old.tool_results) == len(new.tool_results)
    return len(old.content) == len(new.content) and all(map(_is_same, _said(old), _said(new)))


def _is_same(old: Block, new: Block) -> bool:
    """Release 1.0 made up other ids for Gemini's calls, and kept each response as JSON."""
    if GEMINI in new.extra and GEMINI not in old.extra:
        if type(old) is ToolUseBlock and type(new) is ToolUseBlock:
            return (old.name, old.input) == (new.name, new.input)
        if type(old) is ToolResultBlock and type(new) is ToolResultBlock:
            return old.text in (new.text, dump_json({"output": new.text}))
    return old == new


def _starts(whole: Sequence[Message], start: Sequence[Message]) -> bool:
    return _shared(whole, start) == len(start)


def _grew(old: Message, new: Message) -> bool:
    is_reply = old.role == new.role == "assistant"
    return is_reply and _said(new)[: len(old.content)] == _said(old)


def _said(message: Message) -> list[Block]:
    """Leave out the formats' notes on text, which depend on what else the file holds."""
    return [
        block.replace(extra={}) if isinstance(block, TextBlock | ThinkingBlock) else block
        for block in message.content
    ]
