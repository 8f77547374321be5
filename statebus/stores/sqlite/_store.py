"""The store's face to the event loop."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from statebus._threads import call_in_thread
from statebus.errors import MisuseError, SetupError, StoreError
from statebus.stores._base import Append, Head, Listing, Page
from statebus.stores._common import HIGHEST, not_open, parse_position, span
from statebus.stores._content import Rewrite
from statebus.stores._database import Database
from statebus.stores._durable import DurableStore
from statebus.stores._packs import Pack, rewritten
from statebus.stores._subscribers import Progress, Roster
from statebus.stores.sqlite import _files, _packing, _pages, _reads, _subscribers, _wal, _writes
from statebus.stores.sqlite._database import SQLiteDatabase
from statebus.stores.sqlite._file import File
from statebus.stores.sqlite._threads import Reader, Watcher, Writer, stop

#: Seconds for which a call waits for readers, before it leaves the wiping of the WAL for later.
_WIPE_PATIENCE = 1.0


class SQLiteStore(DurableStore):
    """Keeps sessions in a SQLite file, on asyncio or trio. Every append is synced to disk.

    Its tables are named ``statebus_*``, so the file may be your application's own database. With
    ``create=False``, opening raises unless they exist, and does not upgrade them. A write waits up
    to ``timeout`` seconds for another process's lock. Other processes' commits are looked for every
    ``poll_interval`` seconds while someone listens.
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
        self._timeout = _seconds(timeout, "timeout")
        self._poll_interval = _seconds(poll_interval, "poll_interval")
        self._open: tuple[File, Reader, Writer] | None = None
        self._pid = 0
        self._is_wipe_blocked = False

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    def sql_database(self) -> Database:
        """Return an unopened way into this file, for a plugin that keeps tables there."""
        return SQLiteDatabase(self._path, self._timeout, self._create)

    async def open(self) -> None:
        if self._open is not None and self._pid == os.getpid():
            raise MisuseError(f"{self!r} is already open. Give each bus a store of its own.")
        file = File(self._path, self._timeout, self._create)
        reader = Reader(file, file.connect)
        writer = Writer(file)
        try:
            await writer.connect()
        except BaseException:
            file.closing.set()
            await stop(reader, writer)
            raise
        self._open, self._pid, self._format = (file, reader, writer), os.getpid(), file.format

    async def close(self) -> None:
        if self._pid != os.getpid():  # A forked child has neither the threads nor the connections.
            self._open = None
        if self._open is not None:
            (file, reader, writer), self._open = self._open, None
            file.closing.set()
            await stop(reader, writer)

    def _parts(self) -> tuple[File, Reader, Writer]:
        if self._open is None:
            raise not_open(self)
        if self._pid != os.getpid():
            raise MisuseError(
                f"{self!r} was opened before this process was forked. Open another in the child."
            )
        return self._open

    def _check_open(self) -> None:
        self._parts()

    @property
    def _file(self) -> File:
        return self._parts()[0]

    @property
    def _reader(self) -> Reader:
        return self._parts()[1]

    @property
    def _writer(self) -> Writer:
        return self._parts()[2]

    async def append(self, appends: Sequence[Append]) -> list[bool | None]:
        file, _, writer = self._parts()
        return await writer.call(_writes.append, file, tuple(appends))

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        return await self._reader.call(_pages.read, session_id, *span(after, limit))

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        return await self._reader.call(_reads.heads, list(session_ids))

    async def listen(self, moved: Callable[[str | None], None]) -> None:
        watcher = Watcher(self._file, self._poll_interval)
        try:
            while True:
                for session_id in await watcher.moved():
                    moved(session_id)
        finally:
            await stop(watcher)

    async def read_checkpoint(self, session_id: str) -> bytes | None:
        return await self._reader.call(_reads.checkpoint, session_id)

    async def write_checkpoint(self, session_id: str, log_id: str, data: bytes) -> None:
        await self._writer.call(_writes.write_checkpoint, session_id, log_id, data)

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        return await self._writer.call(_writes.lease, session_id, owner, seconds)

    async def release(self, session_id: str, owner: str) -> None:
        await self._writer.call(_writes.lease, session_id, owner, None)

    async def leased(self, session_ids: Collection[str]) -> set[str]:
        return await self._reader.call(_reads.leased, list(session_ids))

    async def describe(self, session_id: str) -> Listing | None:
        return await self._reader.call(_reads.describe, self._file.format, session_id)

    async def sessions(
        self, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        return await self._list(None, limit, after, labels)

    async def sessions_by_status(
        self, status: str, limit: int, after: str | None = None, labels: Collection[str] = ()
    ) -> list[Listing]:
        self._check_status("sessions_by_status")
        return await self._list(status, limit, after, labels)

    async def record_status(self, statuses: Sequence[tuple[str, Head, str]]) -> None:
        if self._create:
            await self._writer.call(_writes.record_status, tuple(statuses))

    async def _list(
        self, status: str | None, limit: int, after: str | None, labels: Collection[str]
    ) -> list[Listing]:
        page = min(limit, HIGHEST), parse_position(after)
        return await self._reader.call(
            _reads.sessions, self._file.format, status, *page, list(labels)
        )

    async def delete(self, session_id: str) -> bool:
        existed = await self._writer.call(_writes.delete, self._file, session_id)
        await self._wipe()
        return existed

    async def expire(self, idle: float, limit: int) -> list[str]:
        expired = await self._writer.call(_writes.expire, self._file, idle, min(limit, HIGHEST))
        if expired:
            await self._wipe()
        return expired

    @property
    def _is_upgraded(self) -> bool:
        return self._open is not None and self._open[0].format > 1

    async def _wipe(self) -> None:
        """Clear the WAL of what a commit has erased. If that fails, a later call does it."""
        deadline = time.monotonic() + (0 if self._is_wipe_blocked else _WIPE_PATIENCE)
        with suppress(StoreError):
            while self._is_upgraded:
                self._is_wipe_blocked = not await self._writer.call(_wal.wipe, self._file)
                if not self._is_wipe_blocked or time.monotonic() >= deadline:
                    return
                await anyio.sleep(0.05)

    async def pack(self, idle: float, limit: int) -> int:
        self._check_can_pack()
        if await self._reader.call(_wal.unwiped):
            await self._wipe()
        due = await self._reader.call(_packing.due, idle, min(limit, HIGHEST))
        if due.is_lagging:
            await self._writer.call(_packing.move_start)
        for key, head in due.sessions:
            while True:
                step = await self._reader.call(_packing.next_step, key, head)
                packs = await call_in_thread(step.compressed)
                if not await self._writer.call(_packing.take_step, step, packs) or step.is_last:
                    break
        return len(due.sessions)

    async def reclaim(self) -> None:
        self._check_can_pack()
        await self._writer.call(_wal.vacuum, self._file)
        await self._wipe()

    async def rewrite(self, append: Append, changes: Rewrite) -> bool | None:
        self._check_content("Erasure", "rewrite")
        records, remade = dict(changes.records), dict[Pack, list[Pack]]()
        while isinstance(
            result := await self._writer.call(_packing.rewrite, append, changes, remade), list
        ):
            for pack in result:
                remade[pack] = await call_in_thread(partial(rewritten, pack, records))
        if result:
            await self._wipe()
        return result

    async def write_chunk(self, session_id: str, file_id: str, index: int, data: bytes) -> None:
        self._check_content("Attaching a file", "write_chunk")
        await self._writer.call(_files.write_chunk, session_id, file_id, index, data)

    async def read_chunk(self, session_id: str, file_id: str, index: int) -> bytes | None:
        self._check_content("Reading an attachment", "read_chunk")
        return await self._reader.call(_files.read_chunk, session_id, file_id, index)

    async def link_files(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        self._check_content("Attaching a file", "link_files")
        return await self._writer.call(_files.link, session_id, list(file_ids))

    async def loose_links(self, age: float, limit: int) -> list[tuple[str, str]]:
        if not self._create:
            return []
        return await self._reader.call(_files.loose_links, age, min(limit, HIGHEST))

    async def settle_links(
        self, session_id: str, kept: Collection[str], dropped: Collection[str], age: float
    ) -> None:
        self._check_content("Attaching a file", "settle_links")
        await self._writer.call(_files.settle, session_id, list(kept), list(dropped), age)
        if dropped:
            await self._wipe()

    async def add_subscriber(self, name: str, skip_past: bool) -> None:
        self._check_subscribers("add_subscriber")
        await self._writer.call(_subscribers.add, name, skip_past)

    async def remove_subscriber(self, name: str) -> bool:
        self._check_subscribers("remove_subscriber")
        return await self._writer.call(_subscribers.remove, name)

    async def subscribers(self) -> dict[str, Roster]:
        self._check_subscribers("subscribers")
        return await self._reader.call(_subscribers.rosters, None)

    async def attend(self, name: str, worker: str, seconds: float) -> Roster | None:
        self._check_subscribers("attend")
        return await self._writer.call(_subscribers.attend, name, worker, seconds)

    async def progress(self, name: str, session_ids: Collection[str]) -> list[Progress]:
        self._check_subscribers("progress")
        return await self._reader.call(_subscribers.progress, name, list(session_ids))

    async def backlog(
        self, name: str, after: str | None, limit: int
    ) -> tuple[list[Progress], str | None]:
        self._check_subscribers("backlog")
        return await self._reader.call(_subscribers.backlog, name, after or "", min(limit, HIGHEST))

    async def removals(self, name: str, after: int, limit: int) -> list[Progress]:
        self._check_subscribers("removals")
        return await self._reader.call(_subscribers.removals, name, after, min(limit, HIGHEST))

    async def advance(
        self, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool = False
    ) -> list[bool]:
        self._check_subscribers("advance")
        return await self._writer.call(_subscribers.advance, name, tuple(changes), revise)


def _seconds(value: float, name: str) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise SetupError(f"{name}: expected a number of seconds, 0 or more, got {value!r:.80}.")
    return value
