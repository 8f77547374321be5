"""A file as text, however it was saved."""

import codecs
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from statebus.errors import FormatError, InvalidValueError, NotFoundError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
#: With no BOM, the zero bytes of the first two characters, which are ASCII, give the encoding.
_ZEROS = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    b"SQLite format 3": "is a SQLite database; `statebus copy` copies sessions between stores",
}


class Source:
    """A file that can be read more than once. A pipe is first saved to a temporary file."""

    def __init__(self, path: str | os.PathLike[str], encoding: str | None) -> None:
        self.name = os.fsdecode(path)
        self._path = Path(self.name)
        self._encoding = encoding
        self._cleanup = ExitStack()
        self.size = 0

    def prepare(self) -> None:
        with self._explained():
            if self._path.is_fifo():
                self._spool()
            self.size = self._path.stat().st_size
            with self._path.open("rb") as file:
                start = file.read(16)
        for magic, complaint in _NOT_TEXT.items():
            if start.startswith(magic):
                raise FormatError(f"{self.name} {complaint}")
        self._encoding = self._encoding or _detect(start)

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

    def _spool(self) -> None:
        copy = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "input")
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


def _detect(start: bytes) -> str:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    return _ZEROS.get("".join("x" if byte else "0" for byte in start[:4]), "utf-8")


def mended(text: str) -> tuple[str, int, str] | None:
    """If the text had stray bytes, return it without, the first one's index and what was done."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raw = text.encode(errors="surrogateescape")
        advice = "; name the file's encoding if that is wrong"
        if raw.decode(errors="ignore").isascii():
            done = f"not UTF-8, so it was read as Windows-1252{advice}"
            return raw.decode("cp1252", "replace"), error.start, done
        return raw.decode(errors="replace"), error.start, f"stray bytes became U+FFFD{advice}"
    return None
