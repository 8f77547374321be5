"""Fitting a conversation to a session, which may hold an earlier import of it or another."""

import zlib
from collections.abc import Sequence

from statebus import AppState, Block, Message, TextBlock, ThinkingBlock
from statebus.errors import ConflictError


class Differs(ConflictError):
    """The session holds another conversation. ``mark`` is the same whenever these two meet."""

    def __init__(self, session_id: str, index: int, message: Message) -> None:
        super().__init__(f"session {session_id!r} differs from this at message {index + 1}")
        said = [message.text, *(c.name + repr(c.input) for c in message.tool_calls)]
        said += [result.text for result in message.tool_results]
        self.mark = f"{zlib.crc32(repr([session_id, index, said]).encode()):08x}"


def make_room(state: AppState, messages: Sequence[Message]) -> list[Message]:
    """Return the messages that the session lacks, or raise `Differs`."""
    stored = list(state.messages)
    if not stored:
        if state.seq:
            raise Differs(state.session_id, 0, messages[0])
        return list(messages)
    same = _shared(stored, messages)
    if same < min(len(stored), len(messages)):
        old, new = stored[same], messages[same]
        if _grew(new, old) and _starts(stored[same + 1 :], messages[same + 1 :]):
            return []
        if not (_grew(old, new) and _starts(messages[same + 1 :], stored[same + 1 :])):
            raise Differs(state.session_id, same, new)
        # The earlier import caught a reply half written.
        for message in reversed(stored[same:]):
            state.remove_message(message.id)
    return list(messages[same:])


def _shared(stored: Sequence[Message], messages: Sequence[Message]) -> int:
    for index, (old, new) in enumerate(zip(stored, messages, strict=False)):
        if old.role != new.role or (old.content != new.content and _said(old) != _said(new)):
            return index
    return min(len(stored), len(messages))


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
