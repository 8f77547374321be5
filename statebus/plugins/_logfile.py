"""One session's JSON Lines file. Everything here blocks, and runs in a thread.

The file is open, and locked against other processes, only for the length of one call. An append
names the event that it expects to be last, and does nothing if another is.
"""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from statebus.errors import FormatError, NotFoundError, StoreError
from statebus.events import Event
from statebus.values import dump_json, load_json

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9_][a-z0-9_-]{0,79}")
#: JSON allows these raw, but some readers take them for line ends.
_LINE_LIKE = re.compile("[\x85\u2028\u2029]")
_LOCK_PATIENCE = 5.0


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
    lines = "".join([_line(event) for event in events]).encode()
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


def read(path: Path) -> list[Event]:
    with _explained(path):
        if not path.exists():
            raise NotFoundError(f"there is no log at {str(path)!r}; check the folder and the id")
        data = path.read_bytes()
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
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
    # A copy, because a rename would leave other processes waiting on the lock of the wrong file.
    folder = path.parent / "replaced"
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
    with path.open("a+b") as file:
        while True:
            try:
                _lock(file)
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(0.002)
        yield file


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        file.seek(2**31 - 2)  # Windows keeps readers from a locked byte, so take a distant one.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
