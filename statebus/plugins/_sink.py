"""A copy of each session's log, as a JSON Lines file."""

import logging
import os
from pathlib import Path

import anyio
import anyio.to_thread

from statebus import Plugin, Session, on
from statebus.errors import InvalidValueError, SetupError, StoreError
from statebus.events import Event
from statebus.plugins import _logfile
from statebus.plugins._logfile import Mark
from statebus.plugins._support import Recent

_PAGE = 500
_FILES_AT_ONCE = 4


class JsonlSink(Plugin):
    """Keeps one file a session in ``folder``, with one ``event.to_dict()`` a line.

    A file that is behind its session is filled from the store: at the session's next event, and
    unless ``backfill`` is off, for every session when the bus opens. Processes may share a folder.
    """

    def __init__(
        self, folder: str | os.PathLike[str] = "statebus-logs", *, backfill: bool = True
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise InvalidValueError(f"folder: expected a path, got {folder!r:.60}")
        self.folder = Path(folder).expanduser().absolute()
        self._backfill = backfill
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
        if self._backfill:
            await self._fill_all()

    async def _fill_all(self) -> None:
        async for info in self.bus.sessions(_PAGE):
            try:
                mark = await self._last_mark(info.id)
                if mark is None or info.cursor != Event(seq=mark.seq, log_id=mark.log_id).cursor:
                    await self._fill(self.bus.session(info.id), mark)
            except StoreError as error:
                logging.getLogger("statebus").warning("%r was not copied: %s", info.id, error)

    @on(concurrency=_FILES_AT_ONCE)
    async def _copy(self, event: Event) -> None:
        """Copy all that the store has by now, so that a backlog costs one write a page."""
        session = self.bus.session(event.session_id)
        mark = self._marks.take(session.id)
        if not _covers(mark, event):
            mark = await self._fill(session, mark or await self._last_mark(session.id), event)
        if mark is not None:
            self._marks.put(session.id, mark)

    async def _fill(
        self, session: Session, mark: Mark | None, heard: Event | None = None
    ) -> Mark | None:
        while events := await _missing(session, mark, heard):
            mark = await anyio.to_thread.run_sync(
                _logfile.append, self.path(session.id), mark, events, limiter=self._threads
            )
            if mark == Mark.of(events[-1]) and len(events) < _PAGE - 1:
                break
        return mark

    async def _last_mark(self, session_id: str) -> Mark | None:
        path = self.path(session_id)
        return await anyio.to_thread.run_sync(_logfile.last_mark, path, limiter=self._threads)


def _covers(mark: Mark | None, event: Event) -> bool:
    if mark is None or mark.log_id != event.log_id:
        return False
    return event.seq <= mark.seq and event.at <= mark.at


async def _missing(session: Session, mark: Mark | None, heard: Event | None) -> list[Event]:
    """Return the next events for a file that ends at ``mark``, or the first of a newer log."""
    seq = mark.seq if mark else 0
    found = await session.history(max(seq - 1, 0), _PAGE)
    if heard is not None and heard.seq == seq + 1:
        is_deleted = not found or found[0].log_id != heard.log_id
        if is_deleted and (mark is None or mark.log_id == heard.log_id):
            return [heard]
    if mark is None:
        return found
    if found and Mark.of(found[0]) == mark:
        return found[1:]
    return await session.history(0, _PAGE)
