"""Opening the database file, waiting for its lock, and explaining its failures."""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from statebus.errors import (
    CommitUnknownError,
    InvalidValueError,
    SetupError,
    StateBusError,
    StoreError,
    StoreUnavailableError,
)
from statebus.stores._base import FORMAT_VERSION
from statebus.stores._common import check_format, no_store

T = TypeVar("T")

WAL_LIMIT = 4 * 2**20
_OLDEST_SQLITE = (3, 32)

_SCHEMA = f"""
CREATE TABLE statebus_meta (format INTEGER NOT NULL, deletions INTEGER NOT NULL);
INSERT INTO statebus_meta VALUES ({FORMAT_VERSION}, 0);
CREATE TABLE statebus_sessions (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, log_id TEXT NOT NULL, seq INTEGER NOT NULL,
    tick INTEGER NOT NULL, created_at REAL NOT NULL, updated_at REAL NOT NULL, metadata BLOB);
CREATE INDEX statebus_sessions_by_tick ON statebus_sessions (tick);
CREATE TABLE statebus_records (
    session INTEGER NOT NULL, seq INTEGER NOT NULL, writer INTEGER, commit_id INTEGER, record BLOB);
CREATE UNIQUE INDEX statebus_records_by_seq ON statebus_records (session, seq);
CREATE TABLE statebus_labels (
    session INTEGER NOT NULL, label TEXT NOT NULL, tick INTEGER NOT NULL,
    PRIMARY KEY (session, label)) WITHOUT ROWID;
CREATE INDEX statebus_labels_by_tick ON statebus_labels (label, tick);
CREATE TABLE statebus_checkpoints (session INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE statebus_leases (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, until REAL NOT NULL) WITHOUT ROWID
"""

_ADVICE = {
    sqlite3.SQLITE_NOTADB: "it is not a SQLite database. Check the path",
    sqlite3.SQLITE_CORRUPT: "the file is damaged. Restore a backup, or try sqlite3's .recover",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space and try again",
    sqlite3.SQLITE_IOERR: "the disk is full, over a quota or failing. Check it and try again",
    sqlite3.SQLITE_READONLY: "the file or its folder is read-only. Check their permissions",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check its permissions and its folder's",
}


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _is_busy(error: Exception) -> bool:
    return _code(error) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


class File:
    """One database file. Every method blocks, so only the store's threads call them."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self.name = repr(str(path))
        self.timeout = timeout
        self.closing = threading.Event()

    def connect(self, mode: str = "rw") -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)

    def connect_writer(self, create: bool) -> sqlite3.Connection:
        """Check the file, give it our tables if it has none, and connect to it."""
        self._check_path(create)
        db = self.connect("rwc" if create else "rw")
        try:
            self.patiently(lambda: self._prepare(db, create))
        except BaseException:
            db.close()
            raise
        return db

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Repeat ``attempt`` while another connection has the lock that it needs.

        SQLite's own busy handler is not called for a switch to WAL, cannot be interrupted, and
        backs off to 100 ms, which lets a busy neighbour starve us.
        """
        started = time.monotonic()
        while True:
            try:
                return attempt()
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - started
                if not _is_busy(error) or waited > self.timeout:
                    raise
                if self.closing.is_set() and waited > 1:
                    raise
            time.sleep(random.uniform(0, 0.002 if waited < 2 else 0.01))

    def commit(self, db: sqlite3.Connection) -> None:
        try:
            db.execute("COMMIT")
        except sqlite3.Error as error:
            code = _code(error)
            # A failed write leaves no commit frame. After any later step, recovery may find one.
            if code & 0xFF != sqlite3.SQLITE_IOERR or code == sqlite3.SQLITE_IOERR_WRITE:
                raise
            raise CommitUnknownError(
                f"The disk failed during a commit to {self.name} ({error.sqlite_errorname}). "
                "Check the disk, then read the session to see whether the write is there."
            ) from error

    def explain(self, error: Exception) -> StateBusError:
        """Return the statebus error for a failure."""
        if isinstance(error, StateBusError):
            return error
        explained: StateBusError
        if isinstance(error, UnicodeEncodeError):
            explained = InvalidValueError("A name holds a lone surrogate. Use valid Unicode text.")
        elif _is_busy(error):
            explained = StoreUnavailableError(
                f"{self.name} stayed locked by another connection (timeout={self.timeout:g}). "
                "End that connection's transaction and try again."
            )
        else:
            advice = _ADVICE.get(_code(error) & 0xFF, "it failed. Check the file and its tables")
            explained = StoreError(f"Cannot use the SQLite store {self.name}: {advice} ({error}).")
        explained.__cause__ = error
        return explained

    def _check_path(self, create: bool) -> None:
        # This never opens the file: closing it would drop every lock that the process has on it.
        path = self.path
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise SetupError(f"SQLite {sqlite3.sqlite_version} is too old. Install 3.32 or later.")
        if path.is_dir():
            raise StoreError(f"{self.name} is a folder. Name a file in it, such as chat.db.")
        if not path.exists():
            if not create:
                raise no_store(self.name)
            if not path.parent.is_dir():
                raise StoreError(
                    f"The folder {str(path.parent)!r} does not exist. Create it, or fix the path."
                )
        # SQLite takes a file of one byte for an empty one, and would write over it.
        elif not path.is_file() or path.stat().st_size == 1:
            raise StoreError(f"{self.name} is not a SQLite database. Check the path.")
        elif create and not os.access(path, os.W_OK):
            raise StoreError(f"{self.name} is read-only. Check its permissions and its owner.")

    def _prepare(self, db: sqlite3.Connection, create: bool) -> None:
        exists = self._has_tables(db)
        if not exists and not create:
            raise no_store(self.name)
        if db.execute("PRAGMA encoding").fetchall() != [("UTF-8",)]:
            raise StoreError(f"{self.name} is a UTF-16 database. Give statebus a file of its own.")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA wal_autocheckpoint = 0")  # See _wal.py.
        db.execute(f"PRAGMA journal_size_limit = {WAL_LIMIT}")
        if create and db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise StoreError(f"{self.name} cannot use a write-ahead log. Put it on a local disk.")
        if not exists:
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not self._has_tables(db):
                    for statement in _SCHEMA.split(";"):
                        db.execute(statement)

    def _has_tables(self, db: sqlite3.Connection) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'statebus_meta'").fetchall():
            return False
        [(found,)] = db.execute("SELECT max(format) FROM statebus_meta")
        check_format(found, self.name)
        return True
