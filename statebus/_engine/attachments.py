"""Files that messages refer to, kept outside the log.

A file is written in chunks, each behind a checksum. Chunk 0 describes the file and is written last,
so a file that has it is whole. A write links its session to the files of its events before it
commits, and nothing undoes that if the commit fails. Instead every link starts loose, and a sweep
later settles those that the log does refer to, and removes the rest.
"""

import os
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio

from statebus._engine.core import Core
from statebus._engine.runtime.retry import retry_briefly
from statebus._engine.storage.reader import Position
from statebus._model.agent import listed
from statebus._model.blocks import Block, FileBlock, TextBlock, ToolResultBlock, check_file_id
from statebus._model.json import dump_json, load_json
from statebus._model.message import Message
from statebus._model.values import wrong_type
from statebus._state.files import files_of
from statebus._state.subscribers import logger
from statebus.errors import CorruptLogError, InvalidValueError, NotFoundError
from statebus.events import Event

T = TypeVar("T")
Content = bytes | bytearray | memoryview | str | os.PathLike[str] | AsyncIterable[bytes]

CHUNK = 2**20
_UNKNOWN_TYPE = "application/octet-stream"


async def attach(
    core: Core,
    session_id: str,
    content: Content,
    media_type: str | None,
    name: str | None,
    file_id: str | None,
) -> FileBlock:
    core.lifetime.check()
    if name is None and isinstance(content, str | os.PathLike):
        name = os.path.basename(content)
    if media_type is None:
        import mimetypes

        media_type = mimetypes.guess_type(name if isinstance(name, str) else "")[0] or _UNKNOWN_TYPE
    block = FileBlock(
        os.urandom(16).hex() if file_id is None else file_id, media_type=media_type, name=name
    )
    stored = partial(_patiently, core, core.store.read_chunk, session_id, block.id)
    was_linked = file_id is not None and bool(await stored(1) or await stored(0))

    async def refuse() -> NoReturn:
        if not was_linked:
            await _patiently(core, core.store.settle_links, session_id, (), [block.id], 0)
        raise InvalidValueError(
            f"id: the store has a file {block.id!r} with other content; use another id", "id"
        )

    async def write(index: int, data: bytes) -> None:
        sealed = _checksum(index, data) + data
        await _patiently(core, core.store.write_chunk, session_id, block.id, index, sealed)
        # A store keeps the chunk that it has, so an id that is in use must name the same bytes.
        if file_id is not None and index and await stored(index) != sealed:
            await refuse()

    pieces, buffer, index, size = _pieces(content), bytearray(), 1, 0
    async for piece in pieces:
        size += len(piece)
        for start in range(0, len(piece), CHUNK):
            buffer += piece[start : start + CHUNK]
            if len(buffer) >= CHUNK:
                await write(index, bytes(buffer[:CHUNK]))
                buffer, index = buffer[CHUNK:], index + 1
    if buffer:
        await write(index, bytes(buffer))
    block = block.replace(size=size)
    await write(0, dump_json(block.to_dict()).encode())
    if file_id is not None and (await find(core, session_id, block)).size != size:
        await refuse()
    return block


async def _pieces(content: Content) -> AsyncIterator[bytes | bytearray]:
    if isinstance(content, bytes | bytearray | memoryview):
        yield content.tobytes() if isinstance(content, memoryview) else content
    elif isinstance(content, str | os.PathLike):
        try:
            async with await anyio.open_file(content, "rb") as file:
                while piece := await file.read(CHUNK):
                    yield piece
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise InvalidValueError(
                f"cannot attach the file {os.fspath(content)!r:.200}: {why}; text is taken for a "
                "path, so pass content as bytes"
            ) from error
    elif isinstance(content, AsyncIterable):
        async for piece in content:
            if not isinstance(piece, bytes | bytearray):
                raise wrong_type("content", "pieces of bytes", piece)
            yield piece
    else:
        raise wrong_type("content", "bytes, a path, or an async iterable of bytes", content)


async def find(core: Core, session_id: str, file: FileBlock | str) -> FileBlock:
    file_id = file.id if isinstance(file, FileBlock) else check_file_id(file, "file")
    header = await _chunk(core, session_id, file_id, 0)
    with suppress(InvalidValueError):
        if isinstance(block := Block.from_dict(load_json(header)), FileBlock):
            return block
    raise CorruptLogError(
        f"session {session_id!r}: part 0 of attachment {file_id!r} is damaged", session_id
    )


class Chunks:
    """An async iterator of a file's bytes. It holds nothing that must be closed."""

    def __init__(self, core: Core, session_id: str, file: FileBlock | str) -> None:
        self._core = core
        self._session_id = session_id
        self._file = file
        self._block: FileBlock | None = None
        self._given = 0

    def __aiter__(self) -> "Chunks":
        return self

    async def __anext__(self) -> bytes:
        block = self._block = self._block or await find(self._core, self._session_id, self._file)
        if self._given * CHUNK >= block.size:
            raise StopAsyncIteration
        data = await _chunk(self._core, self._session_id, block.id, self._given + 1)
        self._given += 1
        return data


async def read(core: Core, session_id: str, file: FileBlock | str) -> bytes:
    return b"".join([chunk async for chunk in Chunks(core, session_id, file)])


async def load(core: Core, session_id: str, messages: Iterable[Message]) -> list[Message]:
    """Give each `FileBlock` its data. One that is lost must not make every later request fail."""
    loaded: dict[str, bytes] = {}

    async def with_data(blocks: Sequence[Block]) -> list[Block]:
        return [await one(block) for block in blocks]

    async def one(block: Block) -> Block:
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            return block.replace(content=await with_data(block.content))
        if not isinstance(block, FileBlock) or block.data is not None:
            return block
        try:
            if block.id not in loaded:
                loaded[block.id] = await read(core, session_id, block)
        except (NotFoundError, CorruptLogError) as error:
            logger.warning("%s", error)
            return TextBlock(f"[The file {block.name or block.id} is no longer available.]")
        return block.replace(data=loaded[block.id])

    window = []
    for message in listed(messages, "messages"):
        if type(message) is not Message:
            raise wrong_type("messages", "a list of messages", message)
        if message.attachments:
            message = message.replace(content=await with_data(message.content))
        window.append(message)
    return window


async def in_log(core: Core, session_id: str) -> dict[str, FileBlock]:
    """Return every file that the log refers to, in its past too."""
    found: dict[str, FileBlock] = {}

    def add(events: list[Event]) -> None:
        found.update((block.id, block) for event in events for block in files_of(event))

    if head := (await core.store.heads([session_id])).get(session_id):
        await core.reader.scan(session_id, Position(head.log_id, 0), head.seq, add)
    return found


async def _chunk(core: Core, session_id: str, file_id: str, index: int) -> bytes:
    sealed = await _patiently(core, core.store.read_chunk, session_id, file_id, index)
    if sealed is None and (not index or not await core.store.read_chunk(session_id, file_id, 0)):
        raise NotFoundError(f"session {session_id!r} has no attachment {file_id!r}")
    if sealed is None or sealed[:4] != _checksum(index, sealed[4:]):
        raise CorruptLogError(
            f"session {session_id!r}: part {index} of attachment {file_id!r} is damaged", session_id
        )
    return sealed[4:]


def _checksum(index: int, data: bytes) -> bytes:
    return zlib.crc32(data, index).to_bytes(4)


async def _patiently(core: Core, call: Callable[..., Awaitable[T]], *args: Any) -> T:
    core.lifetime.check()
    return await retry_briefly(call, *args)
