"""Copying the write-ahead log into the database file, which SQLite calls a checkpoint.

SQLite would do this by itself. But before 3.51.3, a checkpoint that races another connection's
commit can corrupt the file (its "WAL-reset bug"), and most Pythons have an older one. So ours run
on a second connection while the first holds the write lock.

The log also keeps old versions of pages, and so text that has been erased. A checkpoint that
truncates it would have to take the write lock itself, and goes on without it if it cannot. So
`wipe` makes an ordinary checkpoint and then a tiny commit, which starts the log again and cuts it
to its new length. ``statebus_meta.unwiped`` is above 0 from an erasure until that has worked.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from statebus.stores.sqlite._batching import each
from statebus.stores.sqlite._file import WAL_LIMIT, File

_LOOK_EVERY = 0.005
#: Seconds that a wipe leaves for short reads to end, in each of its tries. Writers wait meanwhile.
_PAUSES = (0, 0.002, 0.01)
_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24


class Wal:
    """One file's write-ahead log."""

    def __init__(self, file: File) -> None:
        self._last_look = 0.0
        self._path = f"{file.locks.path}-wal"

    def is_long(self) -> bool:
        # Asking the file system is a fair part of a small commit, so it is not done for each.
        if self._last_look + _LOOK_EVERY > time.monotonic():
            return False
        self._last_look = time.monotonic()
        # A log that starts over is cut back to the limit, so a longer one has not.
        try:
            return os.path.getsize(self._path) > WAL_LIMIT
        except OSError:
            return False


def fold(writer: sqlite3.Connection, file: File) -> None:
    file.write(writer, _checkpoint, file)


def _checkpoint(writer: sqlite3.Connection, file: File) -> bool:
    """Say whether the whole log is now in the file. A reader of an older state prevents that."""
    with closing(file.connect()) as db:
        db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        [(is_blocked, frames, copied)] = db.execute("PRAGMA wal_checkpoint")
    return not is_blocked and frames == copied


def _unwiped(db: sqlite3.Connection) -> int:
    count: int = db.execute("SELECT unwiped FROM statebus_meta").fetchall()[0][0]
    return count


unwiped = each(_unwiped)


@contextmanager
def _only_writer(file: File) -> Iterator[None]:
    """Keep other stores out between several transactions, where the system has such a lock."""
    file.locks.begin_writing()
    try:
        yield
    finally:
        file.locks.end_writing()


@each
def wipe(db: sqlite3.Connection, file: File) -> bool:
    """Clear the log of what has been erased, and say whether none of that is left."""
    if not _unwiped(db):
        return True
    with _only_writer(file):
        return any(_try_to_wipe(db, file, pause) for pause in _PAUSES)


def _try_to_wipe(db: sqlite3.Connection, file: File, pause: float) -> bool:
    time.sleep(pause)  # A read that began before the last commit holds up the checkpoint.
    with _write_lock(db):
        count, is_folded = _unwiped(db), _checkpoint(db, file)
    if not is_folded:
        return False
    time.sleep(pause)  # One that began before the checkpoint keeps the log from starting again.
    if not _start_again(db, file, _count_one_more):
        return False
    db.execute("UPDATE statebus_meta SET unwiped = 0 WHERE unwiped = ?", (count + 1,))
    return True


@each
def wipe_any(db: sqlite3.Connection, file: File) -> bool:
    """Try once to clear the log of a file that need not hold a store."""
    with _only_writer(file):
        time.sleep(_PAUSES[1])
        with _write_lock(db):
            is_folded = _checkpoint(db, file)
        time.sleep(_PAUSES[1])
        return is_folded and _start_again(db, file, _write_user_version_again)


@contextmanager
def _write_lock(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
    finally:
        db.rollback()


def _count_one_more(db: sqlite3.Connection) -> None:
    db.execute("UPDATE statebus_meta SET unwiped = unwiped + 1")


def _write_user_version_again(db: sqlite3.Connection) -> None:
    with _write_lock(db):  # The number is the application's, which may change it at any time.
        [(version,)] = db.execute("PRAGMA user_version")
        db.execute(f"PRAGMA user_version = {version}")
        db.execute("COMMIT")


def _start_again(
    db: sqlite3.Connection, file: File, tiny_change: Callable[[sqlite3.Connection], None]
) -> bool:
    try:  # The commit after this one syncs the shortened log.
        db.executescript("PRAGMA journal_size_limit = 0; PRAGMA synchronous = NORMAL")
        tiny_change(db)
    finally:
        db.executescript(f"PRAGMA journal_size_limit = {WAL_LIMIT}; PRAGMA synchronous = FULL")
    page: int = db.execute("PRAGMA page_size").fetchall()[0][0]
    # That commit is one frame, and one more where SQLite pads. An erasure is at least three.
    return _size(f"{file.locks.path}-wal") <= _HEADER_BYTES + 2 * (_FRAME_HEADER_BYTES + page)


@each
def vacuum(db: sqlite3.Connection, file: File) -> None:
    """Build the file again. That goes through the log, so a wipe should follow."""
    with _only_writer(file):
        db.executescript("UPDATE statebus_meta SET unwiped = unwiped + 1; VACUUM")


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0
