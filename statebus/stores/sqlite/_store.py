"""The store's face to the event loop."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import anyio

from statebus.errors import MisuseError, SetupError
from statebus.stores._base import Append, Head, Listing, Page, Store
from statebus.stores._common import HIGHEST, not_open, parse_position, span
from statebus.stores.sqlite import _reads, _writes
from statebus.stores.sqlite._file import File
from statebus.stores.sqlite._threads import Reader, Watcher, Worker, Writer


class SQLiteStore(Store):
    """Keeps sessions in a SQLite file, on asyncio or trio. Every commit is synced to disk.

    Its tables are named ``statebus_*``, so the file may be your application's own database. With
    ``create=False``, opening raises unless they exist. A write waits up to ``timeout`` seconds for
    another process's lock. Other processes' commits are looked for every ``poll_interval`` seconds
    while someone listens.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        timeout: float = 30.0,
        poll_interval: float = 0.033,
    ) -> None:
        name = os.fsdecode(path)
        if not name or "\0" in name or name == ":memory:":
            raise SetupError(f"{name!r:.200} is not a file path. Give one, or use MemoryStore().")
        self._path = Path(os.path.expanduser(name)).absolute()
        self._create = create
        self._timeout = timeout
        self._poll_interval = poll_interval
        self._open: tuple[File, Reader, Writer] | None = None

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    async def open(self) -> None:
        if self._open is not None:
            raise MisuseError(f"{self!r} is already open. Give each bus a store of its own.")
        file = File(self._path, self._timeout)
        reader = Reader(file, file.connect)
        writer = Writer(file, self._create)
        try:
            await writer.connect()
        except BaseException:
            file.closing.set()
            await _stop(reader, writer)
            raise
        self._open = file, reader, writer

    async def close(self) -> None:
        if self._open is not None:
            (file, reader, writer), self._open = self._open, None
            file.closing.set()
            await _stop(reader, writer)

    def _parts(self) -> tuple[File, Reader, Writer]:
        if self._open is None:
            raise not_open(self)
        return self._open

    @property
    def _reader(self) -> Reader:
        return self._parts()[1]

    @property
    def _writer(self) -> Writer:
        return self._parts()[2]

    async def append(self, appends: Sequence[Append]) -> list[bool]:
        return await self._writer.call(_writes.append, tuple(appends))

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        return await self._reader.call(_reads.read, session_id, *span(after, limit))

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        return await self._reader.call(_reads.heads, list(session_ids))

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        watcher = Watcher(self._parts()[0], self._poll_interval)
        try:
            while True:
                for session_id in await watcher.moved():
                    moved(session_id)
        finally:
            await _stop(watcher)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        return await self._reader.call(_reads.checkpoint, session_id)

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        await self._writer.call(_writes.write_checkpoint, session_id, log_id, data)

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        return await self._writer.call(_writes.lease, session_id, owner, seconds)

    async def release(self, session_id: str, owner: str) -> None:
        await self._writer.call(_writes.lease, session_id, owner, None)

    async def describe(self, session_id: str) -> Listing | None:
        return await self._reader.call(_reads.describe, session_id)

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        before = parse_position(after)
        return await self._reader.call(_reads.sessions, min(limit, HIGHEST), before, list(labels))

    async def delete(self, session_id: str) -> bool:
        return await self._writer.call(_writes.delete, session_id)

    async def expire(self, idle: float, limit: int) -> list[str]:
        return await self._writer.call(_writes.expire, idle, min(limit, HIGHEST))


async def _stop(*workers: Worker) -> None:
    """Stop threads one by one: the last connection folds the WAL into the file only if alone."""
    waiting = list(workers)
    try:
        with anyio.CancelScope(shield=True):
            while waiting:
                worker = waiting.pop(0)
                worker.stop()
                await worker.stopped()
    finally:
        for worker in waiting:  # asyncio's own cancellation gets through the shield.
            worker.stop()
