"""Opening the database file, waiting for its lock, and explaining its failures."""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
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
from statebus.stores._common import no_store
from statebus.stores.sqlite._link import Link, Work
from statebus.stores.sqlite._locks import Locks
from statebus.stores.sqlite._schema import stored_format, upgrade

A = TypeVar("A")
T = TypeVar("T")

WAL_LIMIT = 4 * 2**20
_OLDEST_SQLITE = (3, 32)

_WRITER_SETTINGS = f"""
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;  -- On macOS, a plain fsync stops at the drive's cache.
PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0;  -- See _wal.py.
PRAGMA journal_size_limit = {WAL_LIMIT};
"""

_ADVICE = {
    sqlite3.SQLITE_NOTADB: "it is not a SQLite database. Check the path",
    sqlite3.SQLITE_CORRUPT: "the file is damaged. Restore a backup, or try sqlite3's .recover",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space and try again",
    sqlite3.SQLITE_IOERR: "the disk is full, over a quota or failing. Check it and try again",
    sqlite3.SQLITE_TOOBIG: "a value is larger than SQLite can hold. Store it in parts",
    sqlite3.SQLITE_READONLY: "the file or its folder is read-only. Check their permissions",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check its permissions and its folder's",
}


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def is_busy(error: Exception) -> bool:
    if isinstance(error, BlockingIOError):
        return True
    return _code(error) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


class File:
    """One database file. Most methods block, so only the store's threads call them."""

    def __init__(self, path: Path, timeout: float, create: bool) -> None:
        self.path = path
        self.name = repr(str(path))
        self.timeout = timeout
        self.closing = threading.Event()
        self.locks = Locks(path)
        #: The format that the file was last seen in, or 0 before it has been opened.
        self.format = 0
        #: The status of the last lone append, as a guess at that of the newest session.
        self.last_status: str | None = None
        self._create = create

    def link(self, connect: Callable[[], sqlite3.Connection]) -> Link:
        return Link(self.locks.path, connect)

    def connect(self, mode: str = "rw") -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,  # The thread that forks closes it.
        )

    def stored_format(self, db: sqlite3.Connection) -> int:
        return stored_format(db, self.name)

    def connect_writer(self) -> sqlite3.Connection:
        """Connect. The first time, also check the file and, if allowed, create or upgrade it."""
        if not self.format:
            self._check_path(self._create)
            # Until we have a lock of our own, a connection can be left with a deleted log.
            with closing(self.connect("rwc" if self._create else "rw")) as first:
                self._prepare(first)
                self.locks.hold_database()
        db = self.connect()
        try:
            found = self.stored_format(db)
            self.locks.hold_index()
            db.executescript(_WRITER_SETTINGS)
            if self._create and found < FORMAT_VERSION:
                self.write(db, upgrade, self.name)
                found = FORMAT_VERSION
        except BaseException:
            db.close()
            raise
        self.format = found
        return db

    def write(self, db: sqlite3.Connection, change: Work[A, object], argument: A) -> None:
        """Make a change in one transaction, or fail at once if another connection is writing."""
        self.locks.begin_writing()
        try:
            db.execute("BEGIN IMMEDIATE")
            if self.format and (self.format < FORMAT_VERSION or not self.locks.are_complete):
                self._notice_upgrade(db)
            change(db, argument)
            self._commit(db)
        finally:
            try:
                if db.in_transaction:
                    db.rollback()
            finally:
                self.locks.end_writing()

    def write_unsynced(self, db: sqlite3.Connection, change: Work[A, object], argument: A) -> None:
        """Like `write`, but do not hold the lock while the disk works. The next sync covers it."""
        db.execute("PRAGMA synchronous = NORMAL")
        try:
            self.write(db, change, argument)
        finally:
            db.execute("PRAGMA synchronous = FULL")

    def patiently(self, since: float, link: Link, work: Work[A, T], argument: A) -> T:
        """Repeat ``work`` while another connection has the lock that it needs.

        SQLite's own busy handler is not called for a switch to WAL, cannot be interrupted, and
        backs off to 100 ms, which lets a busy neighbour starve us.
        """
        while True:
            try:
                return link.use(work, argument)
            except (sqlite3.OperationalError, BlockingIOError) as error:
                if not is_busy(error) or self.is_overdue(since):
                    raise
            time.sleep(random.uniform(0, 0.002 if time.monotonic() - since < 2 else 0.01))

    def is_overdue(self, since: float) -> bool:
        """Say whether a wait for a lock that began then has lasted long enough."""
        waited = time.monotonic() - since
        return waited > self.timeout or (waited > 1 and self.closing.is_set())

    def _notice_upgrade(self, db: sqlite3.Connection) -> None:
        """Another process may have upgraded the file, or switched it to WAL, since we opened it."""
        self.format = self.stored_format(db)
        self.locks.hold_database()
        self.locks.hold_index()

    def _commit(self, db: sqlite3.Connection) -> None:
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
        elif is_busy(error):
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
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # From Python 3.14 on, the tests below hide any other error.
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

    def _prepare(self, db: sqlite3.Connection) -> None:
        if not self.stored_format(db) and not self._create:
            raise no_store(self.name)
        if db.execute("PRAGMA encoding").fetchall() != [("UTF-8",)]:
            raise StoreError(f"{self.name} is a UTF-16 database. Give statebus a file of its own.")
        db.executescript(_WRITER_SETTINGS)
        if self._create and db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise StoreError(f"{self.name} cannot use a write-ahead log. Put it on a local disk.")
