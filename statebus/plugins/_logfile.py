"""One session's JSON Lines file. Everything here blocks, and runs in a thread.

The file is open, and locked against other processes, only for the length of one call. An append
names the event that it expects to be last, and does nothing if another is. A `ContentErased` never
arrives by an append but with the whole log, so a file that has one has lost the text.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from statebus._encoding import encoding_of
from statebus.errors import FormatError, NotFoundError, StoreError
from statebus.events import ContentErased, Event
from statebus.values import dump_json, load_json

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9_][a-z0-9_-]{0,79}")
#: JSON allows these raw, but some readers take them for line ends.
_LINE_LIKE = re.compile("[\x85\u2028\u2029]")
_LOCK_PATIENCE = 5.0
_REPLACED = "replaced"


class Mark(NamedTuple):
    """Identifies an event. ``at`` tells apart two logs that grew from one copy."""

    log_id: str
    seq: int
    at: datetime

    @classmethod
    def of(cls, event: Event) -> "Mark":
        return cls(event.log_id, event.seq, event.at)


def file_name(session_id: str) -> str:
    """Return a name that is safe, and this session's alone, on any file system."""
    import hashlib

    if _PLAIN_NAME.fullmatch(session_id):
        return f"{session_id}.jsonl"
    hint = re.sub("[^a-z0-9]+", "-", session_id.lower())[:40].strip("-")
    digest = hashlib.sha256(session_id.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{hint}+{digest[:32]}.jsonl"


def last_mark(path: Path) -> Mark | None:
    """Look without the lock, and so perhaps wrongly. `append` checks."""
    with _explained(path):
        try:
            with path.open("rb") as file:
                return _tail(file)[0]
        except FileNotFoundError:
            return None


def append(path: Path, expected: Mark | None, events: Sequence[Event]) -> Mark | None:
    """Add events if the file ends at ``expected``, and return where it ends in either case.

    Events that begin a log take the place of what is there, which is kept under ``replaced/``.
    """
    lines = _lines(events)
    with _explained(path), _locked(path) as file:
        mark, end = _tail(file)
        if mark != expected:
            return mark
        if end and events[0].seq == 1:
            _set_aside(path, file)
            end = 0
        file.seek(max(end - 1, 0))
        gap = b"\n" if end and file.read(1) != b"\n" else b""
        file.truncate(end)
        file.write(gap + lines)
        file.flush()
    return Mark.of(events[-1])


def new_spool(path: Path) -> IO[bytes]:
    """Return a nameless file, of which a crash leaves nothing."""
    import tempfile

    with _explained(path):
        return tempfile.TemporaryFile(dir=path.parent)


def spool(path: Path, file: IO[bytes], events: Sequence[Event]) -> None:
    """Add events to what `replace` will be given."""
    with _explained(path):
        file.write(_lines(events))


def replace(path: Path, expected: Mark | None, log: IO[bytes], last: Mark) -> Mark | None:
    """Put a whole log in the file's place, as `append` would, and keep no other copy of it."""
    with _explained(path), _locked(path) as file:
        mark = _tail(file)[0]
        if mark != expected:
            return mark
        if not _may_be_of(path, last.log_id):
            _set_aside(path, file)
        _remove_copies(path, last.log_id)
        log.seek(0)
        if sys.platform == "win32":  # No file that is open can be replaced there.
            file.truncate(0)
            shutil.copyfileobj(log, file)
            return last
        with _next(path).open("wb") as new:
            shutil.copymode(path, _next(path))
            shutil.copyfileobj(log, new)
            new.flush()
            os.fsync(new.fileno())
        _next(path).replace(path)
    return last


def cut(path: Path, notice: ContentErased) -> None:
    """End the file before the first erased event, since the log's new form cannot be read."""
    with _explained(path):
        if not path.exists():
            _remove_copies(path, notice.log_id)
            return
        with _locked(path) as file:
            _remove_copies(path, notice.log_id)
            last = _tail(file)[0]
            if _may_be_of(path, notice.log_id) and (last is None or last.seq < notice.seq):
                end = file.seek(0)
                while (mark := _mark_in(file.readline())) and mark.seq < notice.first_seq:
                    end = file.tell()
                file.truncate(end)


def remove(path: Path, spared: str | None) -> None:
    """Remove the file and its copies under ``replaced/``, but for those of the log ``spared``."""

    def is_spared(mark: Mark | None) -> bool:
        return mark is not None and mark.log_id == spared

    with _explained(path):
        if path.exists():
            with _locked(path) as file:
                _next(path).unlink(missing_ok=True)
                if is_gone := not is_spared(_tail(file)[0]):
                    file.truncate(0)  # For a process that has it open, and waits for the lock.
            if is_gone:
                path.unlink(missing_ok=True)
        for copy in _copies(path):
            if not is_spared(last_mark(copy)):
                copy.unlink(missing_ok=True)


def read(path: Path) -> list[Event]:
    with _explained(path):
        if not path.exists():
            raise NotFoundError(f"there is no log at {str(path)!r}; check the folder and the id")
        data = path.read_bytes()
    if not (encoding := encoding_of(data, is_json=True)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()  # An editor has saved it as UTF-16.
    events = []
    for number, line in enumerate(data.splitlines(keepends=True), 1):
        try:
            if line.strip():
                events.append(Event.from_dict(load_json(line)))
        except ValueError as error:
            if line.endswith((b"\n", b"\r")):  # A torn line has no line end.
                raise FormatError(f"{path}, line {number}: {error}; mend that line") from None
    return events


def _next(path: Path) -> Path:
    """Where a file's new form is written, under that file's lock. A crash may leave it."""
    return path.with_suffix(".next")


def _copies(path: Path) -> list[Path]:
    with suppress(FileNotFoundError), os.scandir(path.parent / _REPLACED) as entries:
        return [Path(one) for one in entries if one.name.startswith(f"{path.stem}.")]
    return []


def _remove_copies(path: Path, log_id: str) -> None:
    _next(path).unlink(missing_ok=True)
    for copy in _copies(path):
        if _may_be_of(copy, log_id):
            copy.unlink(missing_ok=True)


def _may_be_of(path: Path, log_id: str) -> bool:
    """Say whether a file holds that log, or nothing that can be read."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return next((mark.log_id == log_id for mark in map(_mark_in, file) if mark), True)
    return False


def _lines(events: Sequence[Event]) -> bytes:
    return "".join([_line(event) for event in events]).encode()


def _line(event: Event) -> str:
    return (
        _LINE_LIKE.sub(lambda found: f"\\u{ord(found[0]):04x}", dump_json(event.to_dict())) + "\n"
    )


def _tail(file: BinaryIO) -> tuple[Mark | None, int]:
    """Return the last event, or None if it is unreadable, and the size without a torn line."""
    end = file.seek(0, os.SEEK_END)
    start, line = _last_line(file, end)
    mark = _mark_in(line)
    if mark is None and start and b"\n" not in line:
        end = start
        mark = _mark_in(_last_line(file, end)[1])
    return mark, end


def _last_line(file: BinaryIO, end: int) -> tuple[int, bytes]:
    """Return the last line before ``end`` that is not blank, and where it starts."""
    size = 4096
    while True:
        start = file.seek(max(end - size, 0))
        data = file.read(end - start)
        cut = data.rstrip().rfind(b"\n") + 1
        if cut or not start:
            return start + cut, data[cut:]
        size *= 8


def _mark_in(line: bytes) -> Mark | None:
    try:
        return Mark.of(Event.from_dict(load_json(line)))
    except ValueError:
        return None


def _set_aside(path: Path, file: BinaryIO) -> None:
    folder = path.parent / _REPLACED
    folder.mkdir(exist_ok=True)
    name = f"{path.stem}.{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.{os.urandom(4).hex()}"
    file.seek(0)
    with (folder / f"{name}.jsonl").open("xb") as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        os.fsync(copy.fileno())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot use the log file {str(path)!r}: {error.strerror or error}; "
            "once that is mended, the session's next event brings it up to date"
        ) from error


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Open the file under a lock, which closing it releases, as does the death of the process."""
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        with path.open("a+b") as file:
            if _take(file, path):
                yield file
                return
        if time.monotonic() > deadline:
            raise TimeoutError("another process keeps it locked")
        time.sleep(0.002)


def _take(file: BinaryIO, path: Path) -> bool:
    """Try to lock the file, which another process may have replaced since it was opened."""
    try:
        _lock(file)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        file.seek(2**31 - 2)  # Windows keeps readers from a locked byte, so take a distant one.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
