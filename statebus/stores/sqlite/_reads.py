"""The statements that read the database. Each answer comes from one, and so from one instant."""

import json
from contextlib import suppress
from sqlite3 import Connection, DataError
from typing import Any

from statebus.stores._base import Head, Listing, Page
from statebus.stores._common import HIGHEST
from statebus.stores._rows import as_json, joined_page
from statebus.stores.sqlite._batching import each

_READ = """
SELECT s.log_id, s.seq, r.seq, ifnull(CAST(r.record AS BLOB), x'')
FROM (SELECT * FROM statebus_sessions WHERE id = ?) AS s
LEFT JOIN statebus_records AS r ON r.session = s.key AND r.seq BETWEEN ? AND ?
ORDER BY r.seq
"""
_READ_TOGETHER = """
WITH wanted (n, id, low, high) AS (
    SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[1]'),
        json_extract(value, '$[2]')
    FROM json_each(?) LIMIT -1)
SELECT json_group_array(json_array(n, s.log_id, s.seq, r.seq, length(CAST(r.record AS BLOB)))),
    ifnull(CAST(group_concat(r.record, '') AS BLOB), x'')
FROM wanted CROSS JOIN statebus_sessions AS s ON s.id = wanted.id
LEFT JOIN statebus_records AS r ON r.session = s.key AND r.seq BETWEEN low AND high
"""
_HEADS = """
SELECT json_group_array(json_array(s.id, s.log_id, s.seq))
FROM json_each(?) AS wanted CROSS JOIN statebus_sessions AS s ON s.id = wanted.value
"""
_CHECKPOINT = """
SELECT CAST(data AS BLOB) FROM statebus_checkpoints
WHERE session = (SELECT key FROM statebus_sessions WHERE id = ?)
"""
_LISTING = """
SELECT s.id, s.log_id, s.seq, s.created_at, s.updated_at, CAST(s.metadata AS BLOB),
    CAST(s.tick AS TEXT)
"""
_RECENT = f"{_LISTING} FROM statebus_sessions AS s WHERE tick < ? ORDER BY tick DESC LIMIT ?"
_LABELLED = f"""
{_LISTING} FROM statebus_labels AS l CROSS JOIN statebus_sessions AS s ON s.key = l.session
WHERE l.label = ? AND l.tick < ? AND NOT EXISTS (
    SELECT 1 FROM json_each(?) AS other WHERE NOT EXISTS (
        SELECT 1 FROM statebus_labels WHERE session = l.session AND label = other.value))
ORDER BY l.tick DESC LIMIT ?
"""
_RARITY = "SELECT count(*) FROM (SELECT 1 FROM statebus_labels WHERE label = ? LIMIT 1000)"
# The newest session can move without getting a new tick, so it is always named.
_CHANGES = """
SELECT deletions, (SELECT ifnull(max(tick), 0) FROM statebus_sessions),
    (SELECT json_group_array(id) FROM statebus_sessions WHERE tick >= ?)
FROM statebus_meta
"""


def read(db: Connection, calls: list[tuple[str, int, int]]) -> list[Page | None]:
    """Return a page for each ``(session_id, first, last)``."""
    with suppress(DataError):  # The records are too large to be one value.
        [(index, joined)] = db.execute(_READ_TOGETHER, (as_json(calls),))
        if (pages := _split(json.loads(index), joined, len(calls))) is not None:
            return pages
    return [joined_page(db.execute(_READ, call).fetchall()) for call in calls]


def _split(index: list[Any], joined: bytes, count: int) -> list[Page | None] | None:
    """Cut joined records into pages, unless SQLite dropped some: old ones stop at a NUL."""
    pages: list[Any] = [None] * count
    end = 0
    for n, log_id, head, seq, size in index:
        if pages[n] is None:
            pages[n] = Page(log_id, head, [])
        if seq is not None:
            start, end = end, end + (size or 0)
            pages[n].records.append((seq, joined[start:end]))
    for page in filter(None, pages):
        page.records.sort()  # An aggregate promises no order.
    return pages if end == len(joined) else None


@each
def heads(db: Connection, session_ids: list[str]) -> dict[str, Head]:
    [(found,)] = db.execute(_HEADS, (as_json(session_ids),))
    return {session_id: Head(log_id, seq) for session_id, log_id, seq in json.loads(found)}


@each
def checkpoint(db: Connection, session_id: str) -> bytes | None:
    rows = db.execute(_CHECKPOINT, (session_id,)).fetchall()
    return rows[0][0] if rows else None


@each
def describe(db: Connection, session_id: str) -> Listing | None:
    sql = f"{_LISTING} FROM statebus_sessions AS s WHERE id = ?"
    rows = db.execute(sql, (session_id,)).fetchall()
    return Listing(*rows[0]) if rows else None


@each
def sessions(db: Connection, limit: int, before: int, labels: list[str]) -> list[Listing]:
    if not labels:
        return [Listing(*row) for row in db.execute(_RECENT, (before, limit))]
    if len(labels) > 1:
        labels.sort(key=lambda label: db.execute(_RARITY, (label,)).fetchall())
    rows = db.execute(_LABELLED, (labels[0], before, as_json(labels[1:]), limit))
    return [Listing(*row) for row in rows]


class Changes:
    """Tells which sessions have moved since it was last asked."""

    def __init__(self) -> None:
        self._version: Any = None
        self._deletions: int | None = None
        self._tick = HIGHEST

    def poll(self, db: Connection) -> list[str | None]:
        """Return their ids, or just None if any may have."""
        version = db.execute("PRAGMA data_version").fetchall()
        if version == self._version:
            return []
        [(deletions, self._tick, ids)] = db.execute(_CHANGES, (self._tick,))
        # A deleted session leaves no row to find, and its tick may be used again.
        moved: list[str | None] = json.loads(ids) if deletions == self._deletions else [None]
        self._version, self._deletions = version, deletions
        return moved
