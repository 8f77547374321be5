"""Locks that stay when SQLite's own are dropped.

SQLite uses POSIX locks, which belong to the process. When any code in it closes any descriptor of
a file, as ``shutil.copy`` does, they are all dropped, and SQLite is not told. Another process then
finds the database unused, and deletes the write-ahead log that we are still committing to.

Linux also has locks that belong to one open file (``F_OFD_SETLK``), which SQLite sees as it sees
its own. A store holds three:

- SQLite's shared lock on the database, so that nobody deletes the log;
- SQLite's shared lock on the ``-shm`` file, so that nobody rebuilds the log's index;
- while it writes, a byte that SQLite does not use, so that no other store writes too.

Closing our own descriptors would drop the locks of the process's other connections to the file.
So they are kept as spares until nobody has a lock on it.
"""

import errno
import functools
import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

from statebus.stores._fragile import FRAGILE

if sys.platform == "linux":
    import fcntl

# The start and length of each range. The first two are fixed by SQLite's file format.
_SHARED = (2**30 + 2, 510)
_INDEX_IN_USE = (128, 1)
_WRITING = (2**30 + 512, 1)
_EVERYTHING = (0, 0)
_FLOCK = struct.Struct("hhqqi4x")
_READ, _WRITE, _UNLOCK = 0, 1, 2
_BEGIN_WRITING, _END_WRITING = (_FLOCK.pack(kind, 0, *_WRITING, 0) for kind in (_WRITE, _UNLOCK))

_descriptors_lock = threading.RLock()
_in_use: set[int] = set()
_spare: set[int] = set()


class Locks:
    """One store's locks. Where the system has no such locks, it only lists its files as fragile.

    Taking one raises `BlockingIOError` while someone else has it.
    """

    def __init__(self, path: Path) -> None:
        self.path = os.path.realpath(path)
        self._database: int | None = None
        self._index: int | None = None
        self._is_shared = False

    @property
    def are_complete(self) -> bool:
        return self._database is None or self._index is not None

    def hold_database(self) -> None:
        """Keep the log from being deleted. A file that is not in WAL mode has none to keep."""
        if not _is_supported():
            FRAGILE[self] = (self.path, f"{self.path}-shm")
            return
        if self._database is None:
            self._database = _take(self.path)
        if os.pread(self._database, 1, 19) == b"\2":  # Where the header says WAL.
            _set(self._database, _READ, _SHARED)
            self._is_shared = True

    def hold_index(self) -> None:
        """Call this after a connection has read, since the first one repairs what a crash left."""
        if self._is_shared and self._index is None:
            with suppress(FileNotFoundError):  # A reader that may not create it does without.
                self._index = _take(f"{self.path}-shm")
        if self._index is not None:
            _set(self._index, _READ, _INDEX_IN_USE)

    def begin_writing(self) -> None:
        if self._database is not None:
            try:
                fcntl.fcntl(self._database, fcntl.F_OFD_SETLK, _BEGIN_WRITING)
            except OSError as error:
                if error.errno != errno.EBADF:  # The file is read-only, as SQLite will say.
                    raise

    def end_writing(self) -> None:
        if self._database is not None:
            fcntl.fcntl(self._database, fcntl.F_OFD_SETLK, _END_WRITING)

    def hand_back(self) -> None:
        """Swap ours for SQLite's own, so that the last connection to close can delete the log."""
        for descriptor, span in ((self._database, _SHARED), (self._index, _INDEX_IN_USE)):
            if descriptor is not None and self._is_shared:
                with suppress(OSError):
                    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, span[1], span[0])
                _set(descriptor, _UNLOCK, span)

    def close(self) -> None:
        FRAGILE.pop(self, None)
        with _descriptors_lock:
            for descriptor in (self._database, self._index):
                if descriptor is not None:
                    _set(descriptor, _UNLOCK, _EVERYTHING)
                    _in_use.remove(descriptor)
                    _spare.add(descriptor)
            self._database = self._index = None
            for descriptor in [spare for spare in _spare if not _is_locked(spare)]:
                _spare.remove(descriptor)
                os.close(descriptor)


def _set(descriptor: int, kind: int, span: tuple[int, int]) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, *span, 0))


def _is_locked(descriptor: int) -> bool:
    asked = _FLOCK.pack(_WRITE, 0, *_EVERYTHING, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, asked))[0] != _UNLOCK)


def _take(path: str) -> int:
    """Return a descriptor of the file, a spare one if there is any."""
    with _descriptors_lock:
        status = os.stat(path)
        descriptor = next((d for d in _spare if os.path.samestat(os.fstat(d), status)), None)
        if descriptor is None:
            can_write = os.access(path, os.W_OK, effective_ids=True)
            descriptor = os.open(path, os.O_RDWR if can_write else os.O_RDONLY)
        _spare.discard(descriptor)
        _in_use.add(descriptor)
        return descriptor


@functools.cache
def _is_supported() -> bool:
    """Ask about something other than the database, whose descriptor could not be closed again."""
    if sys.platform != "linux" or not hasattr(fcntl, "F_OFD_SETLK"):
        return False
    try:
        with open(os.devnull, "rb") as file:
            _is_locked(file.fileno())
    except OSError:
        return False
    return True


def _close_in_child() -> None:
    """A child's copies would keep the parent's locks alive after the parent has died."""
    for descriptors in (_in_use, _spare):
        while descriptors:
            os.close(descriptors.pop())
    _descriptors_lock.release()


if sys.platform == "linux":
    os.register_at_fork(
        before=_descriptors_lock.acquire,
        after_in_parent=_descriptors_lock.release,
        after_in_child=_close_in_child,
    )
