"""A session's cache of files that its tools have read. It is never in the log."""

import os
import stat
import threading
from collections import OrderedDict
from typing import NamedTuple

from statebus._encoding import encoding_of
from statebus._state.buckets import Root
from statebus.errors import InvalidValueError
from statebus.stores._fragile import is_fragile

Path = str | os.PathLike[str]


class _Cached(NamedTuple):
    stamp: tuple[int, int, int]
    data: bytes


def resolve(root: Root, path: Path) -> str:
    return os.path.abspath(os.path.join(root.tool_context.cwd or "", os.fspath(path)))


class FileCache:
    """The least recently read file leaves first. Tools use it from their threads."""

    def __init__(self, max_files: int, max_bytes: int) -> None:
        self._max_files = max_files
        self._max_bytes = max_bytes
        self._files: OrderedDict[str, _Cached] = OrderedDict()
        self._cleared = 0
        self._lock = threading.Lock()

    def paths(self, root: Root) -> list[str]:
        with self._lock:
            self._follow(root)
            return list(self._files)

    def read(self, root: Root, path: Path, encoding: str | None) -> str:
        path = resolve(root, path)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidValueError(f"{path!r} is not a regular file")
        if is_fragile(status):
            raise InvalidValueError(
                f"{path!r} belongs to an open SQLite store, and reading it would drop the store's "
                "locks; read a backup of it"
            )
        # Taken before the read, so that a change during it makes the entry stale, not wrong.
        stamp = (status.st_mtime_ns, status.st_size, status.st_ino)
        with self._lock:
            self._follow(root)
            cached = self._files.pop(path, None)
        if cached is None or cached.stamp != stamp:
            with open(path, "rb") as file:
                cached = _Cached(stamp, file.read())
        if len(cached.data) <= self._max_bytes:
            self._keep(path, cached)
        return _decode(path, cached.data, encoding)

    def _keep(self, path: str, cached: _Cached) -> None:
        with self._lock:
            self._files[path] = cached
            size = sum(len(file.data) for file in self._files.values())
            while len(self._files) > self._max_files or size > self._max_bytes:
                size -= len(self._files.popitem(last=False)[1].data)

    def _follow(self, root: Root) -> None:
        """Clear the cache if the log has had a compaction or a reset since, in any process."""
        seq, spared = root.edits.cleared
        if seq > self._cleared:
            self._cleared = seq
            for path in self._files.keys() - set(spared):
                del self._files[path]


def _decode(path: str, data: bytes, encoding: str | None) -> str:
    try:
        text = data.decode(encoding or encoding_of(data, is_json=False))
    except (UnicodeDecodeError, LookupError) as error:
        raise InvalidValueError(
            f"{path!r} is not readable text ({error}); pass encoding="
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
