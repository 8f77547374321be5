"""The lines of our own JSON Lines that carry attachments, a piece of one in each."""

import binascii
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from statebus import Block, FileBlock, Message
from statebus.events import Event
from statebus.formats.files._entries import OURS
from statebus.formats.files._types import Conversation, Node


def is_piece(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "attachment_part" and "file" in value


class _Arriving(NamedTuple):
    session_id: str
    block: FileBlock
    path: Path


class Attachments:
    """Puts each attachment together in a temporary file, so that none is held in memory."""

    def __init__(self, temporary: Callable[[], Path]) -> None:
        self._temporary = temporary
        self._arriving: _Arriving | None = None
        #: By session and file id: where each that has not come whole was named, and its name.
        self._lacking: dict[tuple[str, str], tuple[Node, str]] = {}
        self._whole: set[tuple[str, str]] = set()

    def expect(self, event: Event, node: Node) -> None:
        message = getattr(event, "message", None)
        for block in message.attachments if isinstance(message, Message) else ():
            self._note(event.session_id, block, node)

    def _note(self, session_id: str, block: FileBlock, node: Node) -> None:
        if (key := (session_id, block.id)) not in self._whole:
            self._lacking.setdefault(key, (node.holding(None), block.name or block.id))

    def add(self, node: Node) -> Iterator[Conversation]:
        try:
            session_id, block, offset, data = _parsed(node.value)
        except ValueError as error:
            node.report(f"skipped: a part of an attachment that is damaged: {error!s:.200}", "part")
            return
        self._note(session_id, block, node)
        if not offset:
            self._arriving = _Arriving(session_id, block, self._temporary())
        arriving = self._arriving
        if arriving is None or arriving[:2] != (session_id, block):
            return
        with arriving.path.open("ab") as file:
            if file.tell() != offset:
                return
            file.write(data)
        if offset + len(data) == block.size:
            self._arriving = None
            self._whole.add((session_id, block.id))
            self._lacking.pop((session_id, block.id), None)
            yield Conversation(session_id, OURS, node.line, attachments=[(block, arriving.path)])

    def finish(self) -> None:
        for node, name in self._lacking.values():
            node.report(f"the file lacks all or part of the attachment {name!r:.100}", "attachment")


def _parsed(value: Any) -> tuple[str, FileBlock, int, bytes]:
    match value:
        case {"session_id": str(id), "file": dict(file), "offset": int(offset), "data": str(data)}:
            if isinstance(block := Block.from_dict(file), FileBlock):
                return id, block, offset, binascii.a2b_base64(data, strict_mode=True)
    raise ValueError("it needs session_id, file, offset and data")
