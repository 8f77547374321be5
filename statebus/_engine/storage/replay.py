"""Folding pages of records into a state, without decoding those that it does not need.

Most records of a real log are the pieces of replies that have ended since. A piece changes only the
draft, and no other event reads the draft's blocks. So the pieces are set aside, and only those of a
reply that is still open at the end are ever decoded.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from statebus._model.data import BAD_SHAPE
from statebus._model.records import bodies, damaged, decode, decode_bodies, opening_of
from statebus._state.buckets import Root
from statebus._state.rules import fold
from statebus.errors import StateBusError
from statebus.events import Event, ReplyDelta, ReplyStarted, ToolExecuted
from statebus.stores._unsealed import Unsealed

Records = Sequence[tuple[int, Any]]

_PIECE = opening_of(ReplyDelta)
#: `ToolExecuted` repeats a call and its result, and changes nothing.
_SET_ASIDE = (_PIECE, opening_of(ToolExecuted))


class Replay:
    """Give it the records that follow ``root`` in order, and then call `finish`."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._pieces: list[tuple[int, bytes]] = []
        #: How many records were set aside.
        self.skipped = 0

    def add(self, records: Records) -> int:
        """Return how many of them had to be decoded."""
        root = self._root
        if not records or not _are_encoded(records):
            self.finish()
            fold_all(root, events_of(root.session_id, root.log_id, records))
            return len(records)
        needed = (x for x in _bodies(records, root.session_id) if not x[1].startswith(_SET_ASIDE))
        events = decode_bodies(needed, root.session_id, root.log_id)
        fold_all(root, events)
        root.seq = records[-1][0]
        self.skipped += len(records) - len(events)
        start = next((event.seq for event in reversed(events) if type(event) is ReplyStarted), 0)
        if start or root.draft is None:
            self._pieces = []
        if root.draft is not None:
            later = _bodies(records, root.session_id, max(start - records[0][0], 0))
            self._pieces += [pair for pair in later if pair[1].startswith(_PIECE)]
        return len(events)

    def finish(self) -> None:
        root, seq = self._root, self._root.seq
        fold_all(root, decode_bodies(self._pieces, root.session_id, root.log_id))
        root.seq, self._pieces = seq, []


def _are_encoded(records: Records) -> bool:
    if isinstance(records, Unsealed) and records.bodies is not None:
        return True
    return {type(record) for _, record in records} <= {bytes}


def _bodies(records: Records, session_id: str, start: int = 0) -> Iterable[tuple[int, bytes]]:
    if isinstance(records, Unsealed) and records.bodies is not None:
        return enumerate(records.bodies[start:], records.first + start)
    return bodies(records[start:], session_id)


def seqs_of(records: Records) -> list[int]:
    if isinstance(records, Unsealed) and records.bodies is not None:
        return list(range(records.first, records.first + len(records)))
    return [seq for seq, _ in records]


def events_of(session_id: str, log_id: str, records: Records) -> list[Event]:
    if _are_encoded(records):
        return decode_bodies(_bodies(records, session_id), session_id, log_id)
    # A bus hands the memory store its events as they are.
    return [
        record if isinstance(record, Event) else decode([(seq, record)], session_id, log_id)[0]
        for seq, record in records
    ]


def fold_all(root: Root, events: list[Event]) -> None:
    try:
        for event in events:
            fold(root, event)
    except (StateBusError, *BAD_SHAPE) as error:
        raise damaged(root.session_id, event.seq, f"does not fit the log ({error})") from None
