"""What a thread may attach, in the form that the async ``attach`` takes."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import IO, Any

from statebus._threads import call_in_thread
from statebus.errors import InvalidValueError

Whole = bytes | bytearray | memoryview | str | os.PathLike[str]
Content = Whole | IO[bytes] | Iterable[bytes]

_PIECE = 2**20
_END = object()


def for_the_loop(content: Content) -> Whole | AsyncIterator[bytes]:
    if isinstance(content, bytes | bytearray | memoryview | str | os.PathLike):
        return content
    if hasattr(content, "read"):  # Iterating over a file would give lines, of any length.
        return _Pieces(iter(lambda: content.read(_PIECE), b""))
    if isinstance(content, Iterable):
        return _Pieces(iter(content))
    raise InvalidValueError(
        "content: expected bytes, a path, a binary file or an iterable of bytes, "
        f"got {type(content).__name__}",
        "content",
    )


def name_of(content: Content) -> str | None:
    """Return the name of an open file. The async ``attach`` names a path by itself."""
    name = getattr(content, "name", None) if hasattr(content, "read") else None
    return os.path.basename(name) or None if isinstance(name, str) else None


class _Pieces:
    """Reads off the loop, since a piece may be slow to come, or come from this same bus."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def __aiter__(self) -> "_Pieces":
        return self

    async def __anext__(self) -> Any:
        piece = await call_in_thread(lambda: next(self._pieces, _END))
        if piece is _END:
            raise StopAsyncIteration
        return piece
