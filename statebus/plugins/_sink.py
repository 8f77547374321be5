"""A copy of each session's log, as a JSON Lines file.

One step does all the copying: bring a file up to date with the store. A durable subscriber takes it
for whatever any process writes. The writing bus takes it too, so that ``drain()`` and closing cover
its own events even when another worker, or a dead one, has their share. Opening takes it for every
file that is behind, since no place in the store can know that a file was lost or cut short.
"""

import logging
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread

from statebus import Plugin, Session, on
from statebus.errors import InvalidValueError, SessionDeleted, SetupError, StoreError
from statebus.events import ContentErased, Event, SessionRemoved
from statebus.plugins import _logfile
from statebus.plugins._logfile import Mark
from statebus.plugins._support import Recent

T = TypeVar("T")
Args = TypeVarTuple("Args")

_PAGE = 500
_FILES_AT_ONCE = 4
_logger = logging.getLogger("statebus")


class JsonlSink(Plugin):
    """Keeps one file a session in ``folder``, with one ``event.to_dict()`` a line.

    It copies every session of the store, or with ``backfill`` off only those that this bus writes
    to. With ``remove_deleted``, a session's files go when it is deleted or expires. Erased text
    leaves the files too. Processes may share a folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "statebus-logs",
        *,
        backfill: bool = True,
        remove_deleted: bool = False,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise InvalidValueError(f"folder: expected a path, got {folder!r:.60}")
        if not isinstance(remove_deleted, bool):
            raise InvalidValueError(
                f"remove_deleted: expected True or False, got {remove_deleted!r:.60}"
            )
        self.folder = Path(folder).expanduser().absolute()
        self._backfill = bool(backfill)
        self._remove_deleted = remove_deleted
        self._marks: Recent[str, Mark] = Recent()

    def path(self, session_id: str) -> Path:
        """Return where a session's file is, or would be."""
        return self.folder / _logfile.file_name(session_id)

    async def read(self, session_id: str) -> list[Event]:
        """Return the events in a session's file, for ``session.restore``. It needs no open bus.

        A torn last line is left out. Other damage raises `FormatError` with its line.
        """
        return await anyio.to_thread.run_sync(_logfile.read, self.path(session_id))

    async def start(self) -> None:
        # Threads of its own, so that a slow disk cannot use up the app's.
        self._threads = anyio.CapacityLimiter(_FILES_AT_ONCE)
        try:
            await anyio.Path(self.folder).mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise SetupError(
                f"JsonlSink cannot make the folder {str(self.folder)!r} ({error}); choose another"
            ) from error
        self._is_retried = self._backfill and self.bus.store.keeps_subscribers
        if self.bus.store.keeps_subscribers or self._remove_deleted:
            await self._subscribe()
        if self._backfill:
            await self._check_files()

    async def _subscribe(self) -> None:
        name = self._subscriber_name()
        if any(other.name == name for other in self.bus.stats().subscribers):
            return  # This bus has a second sink just like this one.
        wanted = {Event: self._backfill, ContentErased: True, SessionRemoved: self._remove_deleted}
        self.bus.subscribe(
            self._copy_batch,
            *filter(wanted.get, wanted),
            durable=name,
            start="now",
            batch=True,
            concurrency=_FILES_AT_ONCE,
            backoff=1.0,
        )
        # Once the store has the name, no write can fall between it and the check of the files.
        await self.bus.subscriber(name).info()

    def _subscriber_name(self) -> str:
        """Workers of one name divide the sessions, so they must have one folder and one task."""
        import socket

        host, folder = socket.gethostname(), self.folder.resolve()
        digest = zlib.crc32(
            ascii((host, str(folder), self._backfill, self._remove_deleted)).encode()
        )
        hints = (re.sub(r"[^\w.-]", "_", text)[:60] for text in (self.name, host, folder.name))
        return f"{':'.join(hints)}:{digest:08x}"

    async def _check_files(self) -> None:
        async for info in self.bus.sessions(_PAGE):
            try:
                mark = await self._last_mark(info.id)
                if mark is None or info.cursor != Event(seq=mark.seq, log_id=mark.log_id).cursor:
                    await self._update(self.bus.session(info.id), mark)
            except StoreError as error:
                _logger.warning("%r was not copied: %s", info.id, error)

    @on(Event, ContentErased, SessionRemoved, concurrency=_FILES_AT_ONCE)
    async def _copy_own(self, event: Event) -> None:
        try:
            await self._copy(event)
        except StoreError as error:
            if not self._is_retried:
                raise
            # The durable subscriber meets the same failure, reports it and tries again.
            _logger.warning("%r was not copied yet: %s", event.session_id, error)

    async def _copy_batch(self, events: list[Event]) -> None:
        path = self.path(events[0].session_id)
        for event in events:
            if isinstance(event, ContentErased) and not self._backfill:
                if await self._in_thread(path.exists):
                    await self._copy(event)
                else:
                    await self._in_thread(_logfile.cut, path, event)
            elif isinstance(event, ContentErased) or event is events[-1]:
                await self._copy(event)

    async def _copy(self, event: Event) -> None:
        """Copy all that the store has by now, so that a backlog costs one write a page."""
        session = self.bus.session(event.session_id)
        mark = self._marks.take(session.id)
        if isinstance(event, SessionRemoved):
            if self._remove_deleted:
                await self._remove_gone(session)
            return
        if not _covers(mark, event):
            mark = await self._update(session, mark or await self._last_mark(session.id), event)
        if isinstance(event, ContentErased) and event.message_ids and not _covers(mark, event):
            await self._in_thread(_logfile.cut, self.path(session.id), event)
        elif mark is not None:
            self._marks.put(session.id, mark)

    async def _update(
        self, session: Session, mark: Mark | None, heard: Event | None = None
    ) -> Mark | None:
        if not self._remove_deleted:
            return await self._fill(session, mark, heard)
        mark = await self._fill(session, mark)
        # A deletion may have been dealt with between reading those events and writing them.
        if mark is not None and mark.log_id == await _log_id(session):
            return mark
        return await self._remove_gone(session)

    async def _remove_gone(self, session: Session) -> Mark | None:
        """Remove the files of every log but the present one, which may begin meanwhile."""
        while True:
            await self._in_thread(_logfile.remove, self.path(session.id), await _log_id(session))
            mark = await self._fill(session, await self._last_mark(session.id))
            if (mark and mark.log_id) == await _log_id(session):
                return mark

    async def _fill(
        self, session: Session, mark: Mark | None, heard: Event | None = None
    ) -> Mark | None:
        while events := await _missing(session, mark, heard):
            if notices := [event for event in events if isinstance(event, ContentErased)]:
                try:
                    mark = await self._rewrite(session, mark, notices[0].log_id)
                    continue
                except SessionDeleted:
                    for notice in (notice for notice in notices if notice.message_ids):
                        await self._in_thread(_logfile.cut, self.path(session.id), notice)
                    return await self._last_mark(session.id)
            # Without backfill, an erasure that came just now may have found no file to purge.
            is_watched = self._backfill or mark is not None
            mark = await self._in_thread(_logfile.append, self.path(session.id), mark, events)
            if is_watched and mark == Mark.of(events[-1]) and len(events) < _PAGE - 1:
                break
        return mark

    async def _rewrite(self, session: Session, mark: Mark | None, log_id: str) -> Mark | None:
        """Copy the log as far as it goes now. An erasure meanwhile is beyond that, and is next."""
        path, info, seq = self.path(session.id), await session.info(), 0
        with await self._in_thread(_logfile.new_spool, path) as spool:
            while info and (page := await session.history(f"{log_id}.{seq}", _PAGE)):
                page = page[: info.seq - seq]
                await self._in_thread(_logfile.spool, path, spool, page)
                if (seq := page[-1].seq) == info.seq:
                    last = Mark.of(page[-1])
                    return await self._in_thread(_logfile.replace, path, mark, spool, last)
        raise SessionDeleted(f"session {session.id!r} has been deleted")

    async def _last_mark(self, session_id: str) -> Mark | None:
        return await self._in_thread(_logfile.last_mark, self.path(session_id))

    async def _in_thread(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        return await anyio.to_thread.run_sync(fn, *args, limiter=self._threads)


def _covers(mark: Mark | None, event: Event) -> bool:
    if mark is None or mark.log_id != event.log_id:
        return False
    return event.seq <= mark.seq and event.at <= mark.at


async def _missing(session: Session, mark: Mark | None, heard: Event | None) -> list[Event]:
    """Return the next events for a file that ends at ``mark``, or the first of a newer log."""
    seq = mark.seq if mark else 0
    found = await _page(session, max(seq - 1, 0))
    if heard is not None and heard.seq == seq + 1:
        is_deleted = not found or found[0].log_id != heard.log_id
        if is_deleted and (mark is None or mark.log_id == heard.log_id):
            return [heard]
    if mark is None:
        return found
    if found and Mark.of(found[0]) == mark:
        return found[1:]
    return await _page(session, 0)


async def _page(session: Session, after: int) -> list[Event]:
    try:
        return await session.history(after, _PAGE)
    except SessionDeleted:  # Between two reads of a page of large events.
        return []


async def _log_id(session: Session) -> str | None:
    first = await session.history(0, 1)
    return first[0].log_id if first else None
