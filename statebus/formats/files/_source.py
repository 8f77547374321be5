"""A file as text, however it was saved, or as a database."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from statebus._encoding import encoding_of
from statebus.errors import FormatError, InvalidValueError, NotFoundError
from statebus.formats._contents import is_windows_1252
from statebus.formats.files._database import Database, is_database, owner_of

_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard; unpack it first",
    b"PK\x03\x04": "is a zip archive; unpack it, and import its conversations.json or the like",
    b"SQLite format 3": "is a damaged SQLite database; try a backup, or sqlite3's .recover",
}
NAME_THE_ENCODING = "name the encoding with --encoding, or encoding= in Python"


class Source:
    """A file that can be read more than once. A pipe is first saved to a temporary file."""

    def __init__(self, path: str | os.PathLike[str], encoding: str | None) -> None:
        self.name = os.fsdecode(path)
        self._path = Path(self.name)
        self._encoding = encoding
        self._cleanup = ExitStack()
        self._folder = ""
        self.size = 0
        self.database: Database | None = None

    def prepare(self) -> None:
        with self._explained():
            if self._path.is_fifo():
                self._spool()
            self.size = self._path.stat().st_size
            # These come before any open(), which would cost this process its locks on a database.
            if owner := owner_of(self._path):
                raise FormatError(f"{self.name} is part of a SQLite database; import {owner.name}")
            if is_database(self._path):
                if self._encoding:
                    raise InvalidValueError(
                        f"{self.name} is a SQLite database, which has its own encoding; name none"
                    )
                self.database = Database(self.name, self._path, self.temporary())
                return
            with self._path.open("rb") as file:
                start = file.read(16)
        for magic, complaint in _NOT_TEXT.items():
            if start.startswith(magic):
                raise FormatError(f"{self.name} {complaint}")
        self._encoding = self._encoding or encoding_of(start, is_json=True)

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        """Open the text. In UTF-8 a stray byte comes as a surrogate, for `mended` to find."""
        errors = "replace" if str(self._encoding).startswith(("utf-16", "utf-32")) else None
        with (
            self._explained(),
            self._path.open(encoding=self._encoding, errors=errors or "surrogateescape") as file,
        ):
            yield file

    def temporary(self) -> Path:
        """Return a new path, whose file goes when this source is closed."""
        self._folder = self._folder or self._cleanup.enter_context(tempfile.TemporaryDirectory())
        return Path(self._folder, os.urandom(8).hex())

    def _spool(self) -> None:
        copy = self.temporary()
        with self._path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        self._path = copy

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            "".encode(self._encoding or "utf-8")
        except (LookupError, ValueError):
            raise InvalidValueError(f"there is no encoding {self._encoding!r}") from None
        try:
            yield
        except FileNotFoundError:
            raise NotFoundError(f"there is no file {self.name}") from None
        except OSError as error:
            raise FormatError(f"cannot read {self.name}: {error.strerror or error}") from None
        except UnicodeError as error:
            raise FormatError(f"{self.name} is not {self._encoding} text: {error}") from None


def mended(text: str) -> tuple[str, int, str] | None:
    """Repair text that was not valid UTF-8, or return None if it was.

    Return the repaired text, the index of the first stray byte, and a description of the repair.
    """
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raw = text.encode(errors="surrogateescape")
        advice = f"; if that is wrong, {NAME_THE_ENCODING}"
        if is_windows_1252(raw):
            done = f"not UTF-8, so it was read as Windows-1252{advice}"
            return raw.decode("cp1252", "replace"), error.start, done
        return raw.decode(errors="replace"), error.start, f"stray bytes became U+FFFD{advice}"
    return None
