"""Reading a user's SQLite file without changing it, or harming a process that has it open.

On POSIX, closing any descriptor of a file drops every lock that the process holds on that file. So
a file that may be a database is opened only by SQLite, which keeps track of its own descriptors.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from statebus.errors import FormatError
from statebus.formats.files._limits import MAX_CHARACTERS, SIZE_LIMIT

_SMALLEST = 512
_IMMUTABLE = "mode=ro&immutable=1"
_SIDE_FILES = ("-wal", "-shm", "-journal")
_ADVICE = {
    sqlite3.SQLITE_BUSY: "try again",
    sqlite3.SQLITE_TOOBIG: f"a row is over the limit of {SIZE_LIMIT}, so delete it from a copy",
}


def is_database(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < _SMALLEST:
        return False
    try:
        with closing(_connect(path, _IMMUTABLE)) as db:
            db.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    return True


def owner_of(path: Path) -> Path | None:
    """Return the database that keeps its locks or its journal in this file, if one does."""
    path = path.resolve()
    if path.name.endswith(_SIDE_FILES):
        owner = path.parent / path.name.rpartition("-")[0]
        return owner if is_database(owner) else None
    return None


class Database:
    """A private copy of a database as it was at one moment, so that every pass reads the same."""

    def __init__(self, name: str, path: Path, copy: Path) -> None:
        self._name = name
        self._copy = copy
        #: Roughly how many bytes have been read.
        self.position = 0
        with self._explained():
            _snapshot(path.resolve(), copy)
        self.columns: dict[str, set[str]] = {}
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        for (table,) in list(self.rows(tables)):
            names = self.rows("SELECT name FROM pragma_table_info(?)", table)
            self.columns[table] = {column for (column,) in names}

    def rows(self, query: str, *values: object) -> Iterator[tuple[Any, ...]]:
        with self._explained(), closing(_connect(self._copy, _IMMUTABLE)) as db:
            db.text_factory = lambda data: data.decode(errors="surrogateescape")
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CHARACTERS)
            yield from db.execute(query, values)

    def refusal(self) -> FormatError:
        """Say what to do with a database that no reader knows."""
        if "statebus_meta" in self.columns:
            advice = "`statebus copy FROM TO` copies sessions between stores"
            return FormatError(f"{self._name} is a statebus store; {advice}")
        return FormatError(
            f"{self._name} is a SQLite database, but not one of the OpenAI Agents SDK (its tables "
            f"are {sorted(self.columns)!r:.200}); save its messages as JSON, each with a "
            "session_id, a role and a content, and import that"
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeError) as error:  # A damaged name may not be UTF-8.
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            advice = _ADVICE.get(code, "try a backup, or sqlite3's .recover")
            raise FormatError(f"cannot read the database {self._name}: {error}; {advice}") from None


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _snapshot(path: Path, copy: Path) -> None:
    # Even a read-only connection leaves -wal and -shm files, and needs a folder that it can write
    # to. An immutable one does not, but takes no locks, so it serves only while nobody writes.
    if idle := _stamp_if_idle(path):
        try:
            _copy(path, _IMMUTABLE, copy)
        except sqlite3.Error:
            if idle == _stamp_if_idle(path):
                raise
    if not idle or idle != _stamp_if_idle(path):
        _copy(path, "mode=ro", copy)


def _stamp_if_idle(path: Path) -> tuple[int, int] | None:
    status = path.stat()
    is_in_use = any(os.path.exists(f"{path}{suffix}") for suffix in _SIDE_FILES)
    return None if is_in_use else (status.st_mtime_ns, status.st_size)


def _copy(path: Path, options: str, copy: Path) -> None:
    copy.unlink(missing_ok=True)
    with closing(_connect(path, options)) as db, closing(sqlite3.connect(copy)) as target:
        # Taking the read lock first makes a locked file an error. A backup would wait for ever.
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        target.execute("PRAGMA synchronous = OFF")
        db.backup(target)


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
