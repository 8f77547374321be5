"""Attachments, for the commands that move or verify logs."""

import binascii
from collections.abc import Iterable

from statebus import Block, FileBlock, Message, Session, ToolResultBlock
from statebus.cli._output import say_json
from statebus.errors import CorruptLogError, NotFoundError
from statebus.events import Event, ToolExecuted

#: The fields in which events have messages and blocks.
FIELDS = ("message", "summary", "block", "result")
#: What reading an attachment raises if the store has lost all or part of it.
LOST = (NotFoundError, CorruptLogError)


def files_in(events: Iterable[Event]) -> dict[str, FileBlock]:
    """Return the attachments that these events name, by id."""
    # A plugin's event keeps no file, and a tool's result is in a message too.
    ours = (event for event in events if "." not in event.type and type(event) is not ToolExecuted)
    values = (getattr(event, name, None) for event in ours for name in FIELDS)
    return {block.id: block for value in values for block in _files(value)}


def _files(value: object) -> list[FileBlock]:
    if isinstance(value, Message | ToolResultBlock) and not isinstance(value.content, str):
        blocks: Iterable[Block] = value.content
        return [file for block in blocks for file in _files(block)]
    return [value] if isinstance(value, FileBlock) else []


def loss(session: Session, block: FileBlock, error: Exception) -> str:
    name = f" ({block.name!r})" if block.name else ""
    how = "missing" if isinstance(error, NotFoundError) else "damaged"
    return f"session {session.id!r}: attachment {block.id}{name} is {how}"


async def lost_among(session: Session, blocks: Iterable[FileBlock]) -> dict[str, str]:
    """Read each attachment, and say by id what is wrong with those that cannot be read."""
    lost = {}
    for block in blocks:
        try:
            async for _ in session.stream_attachment(block):
                pass
        except LOST as error:
            lost[block.id] = loss(session, block, error)
    return lost


async def print_attachment(session: Session, file_id: str) -> None:
    """Print an attachment as the lines that `import` reads. An empty file gets one line."""
    block, offset = await session.find_attachment(file_id), 0
    line = {"type": "attachment_part", "session_id": session.id, "file": block.to_dict()}
    async for piece in session.stream_attachment(block):
        data = binascii.b2a_base64(piece, newline=False).decode()
        say_json(line | {"offset": offset, "data": data})
        offset += len(piece)
    if not offset:
        say_json(line | {"offset": 0, "data": ""})
