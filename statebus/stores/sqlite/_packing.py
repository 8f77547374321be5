"""Moving records into packs, and replacing records wherever they are.

A log is some packs followed by its loose records. Its last record always stays loose, so an append,
and a read at the end of a log, never look at a pack.

Compressing is slow, so it happens between a read and a write. The write checks that what was read
is still there, byte for byte. Otherwise it could bring back text that was erased meanwhile.

An append does nothing to mark its session as due. Instead ``statebus_meta.pack_from`` is a tick
below which every session is packed, and the search starts there.
"""

import bisect
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from sqlite3 import Connection, DataError
from typing import NamedTuple

from statebus.errors import StateBusError
from statebus.stores import _packs
from statebus.stores._base import FORMAT_VERSION, Append
from statebus.stores._common import HIGHEST
from statebus.stores._content import Rewrite
from statebus.stores._packs import MANY_RECORDS, RUN_BYTES, Entry, Pack
from statebus.stores.sqlite._batching import each, execute_rows, snapshot
from statebus.stores.sqlite._files import unlink
from statebus.stores.sqlite._pages import PACK
from statebus.stores.sqlite._writes import append_together

#: How many ticks the search may pass in vain before its start is worth a write.
_MOST_LAG = 100

_UNPACKED = "FROM statebus_sessions WHERE tick >= pack_from AND seq > packed_at"
_NEW_START = f"""
coalesce((SELECT tick {_UNPACKED} ORDER BY tick LIMIT 1),
    (SELECT max(tick) FROM statebus_sessions), 0)
"""
_DUE = f"""
SELECT {_NEW_START} - pack_from, (
    SELECT json_group_array(json_array(key, seq)) FROM (
        SELECT key, seq {_UNPACKED} AND (updated_at <= ? OR seq - packed_at >= {MANY_RECORDS})
        ORDER BY tick LIMIT ?))
FROM statebus_meta
"""
_LAST_PACK = f"SELECT {PACK} FROM statebus_packs WHERE session = ? ORDER BY last DESC LIMIT 1"
_RANGE = "FROM statebus_records WHERE session = ? AND seq BETWEEN ? AND ?"
# A row that a pack could not give back as it is, is left out, and so ends the run.
_INDEX = f"""
SELECT json_group_array(json_array(seq, writer, commit_id, length(record))) {_RANGE}
    AND typeof(record) || typeof(writer) || typeof(commit_id) = 'blobintegerinteger'
    AND writer BETWEEN 0 AND {HIGHEST} AND commit_id BETWEEN 0 AND {HIGHEST}
"""
_HEAD = "SELECT key, tick, updated_at, log_id, seq FROM statebus_sessions WHERE id = ?"
_REPLACE = "UPDATE statebus_records SET record = ? WHERE session = ? AND seq = ?"


class Due(NamedTuple):
    """The key and the seq of each session to pack, and whether to call `move_start`."""

    sessions: list[list[int]]
    is_lagging: bool


class Step(NamedTuple):
    """The loose records of a session to pack next, and the pack that they follow."""

    key: int
    head: int
    before: Pack | None
    first: int
    entries: list[Entry]

    @property
    def is_last(self) -> bool:
        return not self.entries or self.first + len(self.entries) >= self.head

    def compressed(self) -> list[Pack]:
        """Return the new packs. The first takes the place of ``before`` if that had room."""
        with suppress(StateBusError):
            if self.entries and self.before and _packs.has_room(self.before):
                return _packs.make(self.before.first, _packs.entries(self.before) + self.entries)
        return _packs.make(self.first, self.entries)


@each
def due(db: Connection, idle: float, limit: int) -> Due:
    [(lag, found)] = db.execute(_DUE, (time.time() - idle, limit))
    return Due(json.loads(found), lag > _MOST_LAG)


@each
def move_start(db: Connection) -> None:
    db.execute(f"UPDATE statebus_meta SET pack_from = {_NEW_START}")


@each
def next_step(db: Connection, key: int, head: int) -> Step:
    with snapshot(db):
        return _step(db, key, head)


def _step(db: Connection, key: int, head: int) -> Step:
    """Take records from before ``head``, up to a limit or to the first that is missing."""
    before = next((Pack(*row) for row in db.execute(_LAST_PACK, (key,)).fetchall()), None)
    first = before.last + 1 if before else 1
    [(found,)] = db.execute(_INDEX, (key, first, min(first + MANY_RECORDS, head) - 1))
    rows, size = list[list[int]](), 0
    for seq, row in enumerate(sorted(json.loads(found)), first):
        if row[0] != seq or (rows and size + row[3] > RUN_BYTES):
            break
        rows.append(row)
        size += row[3]
    records = _records(db, key, first, [row[3] for row in rows])
    entries = [(row[1], row[2], record) for row, record in zip(rows, records, strict=True)]
    return Step(key, head, before, first, entries)


def _records(db: Connection, key: int, first: int, sizes: list[int]) -> list[bytes]:
    wanted = key, first, first + len(sizes) - 1
    ordered = f"SELECT record {_RANGE} ORDER BY seq LIMIT -1"
    with suppress(DataError):
        [(joined,)] = db.execute(
            f"SELECT ifnull(CAST(group_concat(record, '') AS BLOB), x'') FROM ({ordered})", wanted
        )
        if len(joined) == sum(sizes):  # An old SQLite stops at a NUL.
            end = 0
            return [joined[end : (end := end + size)] for size in sizes]
    return [record for (record,) in db.execute(ordered, wanted)]


@each
def take_step(db: Connection, step: Step, packs: Sequence[Pack]) -> bool:
    """Put the packs in place of the step's records, unless those have changed."""
    key, end = step.key, step.first + len(step.entries)
    heads = db.execute(
        "SELECT 1 FROM statebus_sessions WHERE key = ? AND seq >= ?", (key, step.head)
    )
    if not heads.fetchall() or _step(db, key, step.head) != step:
        return False
    _put(db, key, packs)
    db.execute(f"DELETE {_RANGE}", (key, step.first, end - 1))
    # Records behind a missing one stay loose, and are not due again until the log grows.
    reached = step.head if step.is_last else end
    db.execute(
        "UPDATE statebus_sessions SET packed_at = max(packed_at, ?) WHERE key = ?", (reached, key)
    )
    return True


def _put(db: Connection, key: int, packs: Sequence[Pack]) -> None:
    """Store consecutive packs in place of those that end within them."""
    if packs:
        sql = "DELETE FROM statebus_packs WHERE session = ? AND last BETWEEN ? AND ?"
        db.execute(sql, (key, packs[0].first, packs[-1].last))
        values = [value for pack in packs for value in (key, *pack)]
        execute_rows(db, "INSERT INTO statebus_packs {rows}", 4, values)


@each
def rewrite(
    db: Connection, append: Append, changes: Rewrite, remade: Mapping[Pack, list[Pack]]
) -> bool | list[Pack] | None:
    """Make a rewrite, or change nothing and return the packs that ``remade`` still lacks."""
    heads = db.execute(_HEAD, (append.session_id,)).fetchall()
    if not heads:
        return False
    [(key, tick, updated_at, *head)] = heads
    is_new = head == [append.log_id, append.expected]
    packs = _holding(db, key, sorted(seq for seq, _ in changes.records)) if is_new else []
    if lacking := [pack for pack in packs if pack not in remade]:
        return lacking
    [stored] = append_together(db, [append], FORMAT_VERSION)
    if stored and is_new:
        for pack in packs:
            _put(db, key, remade[pack])
        packed = packs[-1].last if packs else 0
        db.executemany(_REPLACE, [(new, key, seq) for seq, new in changes.records if seq > packed])
        unlink(db, append.session_id, changes.files)
        db.execute("UPDATE statebus_meta SET unwiped = unwiped + 1")
        if changes.quiet:
            _put_back(db, key, tick, updated_at)
    return stored


def _holding(db: Connection, key: int, seqs: list[int]) -> list[Pack]:
    """Return, in order, the packs that hold any of these sorted seqs."""
    sql = "SELECT json_group_array(json_array(first, last)) FROM statebus_packs WHERE session = ?"
    [(found,)] = db.execute(sql, (key,))
    sql = f"SELECT {PACK} FROM statebus_packs WHERE session = ? AND last = ?"
    return [
        Pack(*db.execute(sql, (key, last)).fetchall()[0])
        for first, last in sorted(json.loads(found))
        if bisect.bisect_left(seqs, first) < bisect.bisect_right(seqs, last)
    ]


def _put_back(db: Connection, key: int, tick: int, updated_at: float) -> None:
    """Give a session its old place in the listing, where listeners and packing do not look."""
    sql = "UPDATE statebus_sessions SET tick = ?, updated_at = ? WHERE key = ?"
    db.execute(sql, (tick, updated_at, key))
    db.execute("UPDATE statebus_labels SET tick = ? WHERE session = ?", (tick, key))
    sql = "UPDATE statebus_meta SET deletions = deletions + 1, pack_from = min(pack_from, ?)"
    db.execute(sql, (tick,))
