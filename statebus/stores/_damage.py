"""Checks on the stored values that have no checksum, so that damage gives a statebus error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from statebus.errors import CorruptLogError, StoreError
from statebus.stores._base import Listing, listing_of
from statebus.stores._common import HIGHEST
from statebus.stores._subscribers import Progress

#: What reading a damaged value can raise.
GARBLED = (ArithmeticError, RecursionError, TypeError, ValueError)
#: The times that a `datetime` can hold, in seconds since 1970.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_800


def damaged_head(session_id: str) -> CorruptLogError:
    return CorruptLogError(
        f"What the store keeps about session {session_id!r} is damaged. Restore a backup, or "
        "delete the session.",
        session_id,
    )


def checked_listing(session_id: str, log_id: str, seq: Any, *rest: Any) -> Listing:
    """Like `listing_of`, for values that come from a database."""
    try:
        times = float(rest[0]), float(rest[1])
        if _EARLIEST <= times[0] < _LATEST and _EARLIEST <= times[1] < _LATEST:
            return listing_of(session_id, log_id, int(seq), *times, *rest[2:])
    except GARBLED:
        pass
    raise damaged_head(session_id)


@contextmanager
def reading_subscriber() -> Iterator[None]:
    try:
        yield
    except GARBLED as error:
        raise StoreError(
            f"What the store keeps for a durable subscriber is damaged ({error!s:.200}). Restore a "
            "backup, or remove the subscriber."
        ) from None


def checked_progress(row: Progress) -> Progress:
    """Call this inside `reading_subscriber`."""
    if not all(type(n) is int and 0 <= n <= HIGHEST for n in (row.seq, row.head, row.removal)):
        raise ValueError(f"its place in session {row.session_id!r} is not a seq")
    return row
