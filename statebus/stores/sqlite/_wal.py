"""Copying the write-ahead log into the database file, which SQLite calls a checkpoint.

SQLite would do this by itself. But before 3.51.3, a checkpoint that races another connection's
commit can corrupt the file (its "WAL-reset bug"), and most Pythons have an older one. So ours run
on a second connection while the first holds the write lock.
"""

import os
import sqlite3
import time
from contextlib import suppress
from functools import cached_property

from statebus.stores.sqlite._file import WAL_LIMIT, File

_LOOK_EVERY = 0.005


class Wal:
    def __init__(self, file: File) -> None:
        self._file = file
        self._last_look = 0.0
        self._db: sqlite3.Connection | None = None

    @cached_property
    def _path(self) -> str:
        return f"{os.path.realpath(self._file.path)}-wal"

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

    def fold(self, writer: sqlite3.Connection) -> None:
        """A failure loses nothing: the log stays as it is, and the next commit tries again."""
        with suppress(sqlite3.Error):
            self._file.patiently(lambda: writer.execute("BEGIN IMMEDIATE"))
            try:
                self._db = self._db or self._file.connect()
                self._db.executescript(
                    "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_checkpoint"
                )
            finally:
                writer.rollback()

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
