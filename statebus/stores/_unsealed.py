"""Records that have come out of a pack, and get their checksums back only if someone looks.

A pack has one checksum for all its records. Working out each record's own, only for the engine to
test it again, would be a third of the time that it takes to open a session.
"""

import functools
import zlib
from collections import UserList
from collections.abc import Iterable, Sequence
from typing import Any, Self

Records = Sequence[tuple[int, bytes]]


def sealed(body: bytes, seq: int) -> bytes:
    return b"%08x%b" % (zlib.crc32(body, seq & 0xFFFFFFFF), body)


class Unsealed(UserList[tuple[int, bytes]]):
    """A list of ``(seq, record)``. Until it is used as one, it is ``bodies`` from seq ``first``."""

    first = 0
    bodies: list[bytes] | None = None

    def __init__(self, records: Iterable[tuple[int, bytes]] = ()) -> None:
        self.data = list(records)

    @classmethod
    def of(cls, first: int, bodies: list[bytes]) -> Self:
        new = cls.__new__(cls)
        new.first, new.bodies = first, bodies
        return new

    @functools.cached_property
    def data(self) -> list[tuple[int, bytes]]:  # type: ignore[override]
        bodies, self.bodies = self.bodies or [], None
        return [(seq, sealed(body, seq)) for seq, body in enumerate(bodies, self.first)]

    def __len__(self) -> int:
        return len(self.data if self.bodies is None else self.bodies)

    def __getitem__(self, index: Any) -> Any:
        if self.bodies is None or isinstance(index, slice):
            return self.data[index]
        seq = range(self.first, self.first + len(self.bodies))[index]
        return seq, sealed(self.bodies[index], seq)

    def __iter__(self) -> Any:
        return iter(self.data)

    def __copy__(self) -> Self:
        return type(self)(self.data)


def joined(old: Records, new: Records) -> Records:
    if not old:
        return new
    if (
        isinstance(old, Unsealed)
        and isinstance(new, Unsealed)
        and old.bodies
        and new.bodies
        and old.first + len(old) == new.first
    ):
        return Unsealed.of(old.first, old.bodies + new.bodies)
    return [*old, *new]
