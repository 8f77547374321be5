"""The statements that read all but records. Each answer comes from one, and so from one instant."""

import json
import time
from sqlite3 import Connection
from typing import Any

from statebus.stores._base import Head, Listing
from statebus.stores._common import HIGHEST
from statebus.stores._damage import checked_listing
from statebus.stores._rows import as_json
from statebus.stores.sqlite._batching import each

_HEADS = """
SELECT json_group_array(json_array(s.id, s.log_id, s.seq))
FROM json_each(?) AS wanted CROSS JOIN statebus_sessions AS s ON s.id = wanted.value
"""
FIND_LEASES = """
SELECT json_group_object(l.id, l.owner)
FROM json_each(?) AS wanted CROSS JOIN statebus_leases AS l ON l.id = wanted.value WHERE until > ?
"""
_CHECKPOINT = """
SELECT CAST(data AS BLOB) FROM statebus_checkpoints
WHERE session = (SELECT key FROM statebus_sessions WHERE id = ?)
"""
_LISTING = """
SELECT s.id, s.log_id, s.seq, s.created_at, s.updated_at, CAST(s.metadata AS BLOB),
    CAST(s.tick AS TEXT), {status}
"""
_HAS_LABELS = """NOT EXISTS (
    SELECT 1 FROM json_each(:labels) AS other WHERE NOT EXISTS (
        SELECT 1 FROM statebus_labels WHERE session = s.key AND label = other.value))
"""
_ONE = f"{_LISTING} FROM statebus_sessions AS s WHERE id = :id"
_RECENT = f"""
{_LISTING} FROM statebus_sessions AS s WHERE tick < :before ORDER BY tick DESC LIMIT :limit
"""
_BY_LABEL = f"""
{_LISTING} FROM statebus_labels AS l CROSS JOIN statebus_sessions AS s ON s.key = l.session
WHERE l.label = :label AND l.tick < :before AND ifnull({{status}} = :status, 1) AND {_HAS_LABELS}
ORDER BY l.tick DESC LIMIT :limit
"""
# SQLite merges the two runs of the index, and stops at the limit.
_BY_STATUS = f"""
{_LISTING} FROM (
    SELECT key, tick FROM statebus_sessions AS s
    WHERE status = :status AND tick < :before AND {_HAS_LABELS}
    UNION ALL
    SELECT key, tick FROM statebus_sessions AS s
    WHERE status IS NULL AND tick < :before AND {_HAS_LABELS}
    ORDER BY tick DESC LIMIT :limit
) AS found CROSS JOIN statebus_sessions AS s ON s.key = found.key ORDER BY found.tick DESC
"""
_LABEL_RARITY = "SELECT count(*) FROM (SELECT 1 FROM statebus_labels WHERE label = ? LIMIT 1000)"
_STATUS_RARITY = """
SELECT count(*) FROM (SELECT 1 FROM statebus_sessions WHERE status = ? OR status IS NULL LIMIT 1000)
"""
# The newest session can move without getting a new tick, so its seq is compared too.
_CHANGES = """
SELECT deletions, ifnull(newest.tick, 0), ifnull(newest.seq, 0), (
    SELECT json_group_array(id) FROM statebus_sessions
    WHERE tick >= :tick AND (tick > :tick OR seq != :seq))
FROM statebus_meta
LEFT JOIN (SELECT tick, seq FROM statebus_sessions ORDER BY tick DESC LIMIT 1) AS newest
"""


@each
def heads(db: Connection, session_ids: list[str]) -> dict[str, Head]:
    [(found,)] = db.execute(_HEADS, (as_json(session_ids),))
    return {session_id: Head(log_id, seq) for session_id, log_id, seq in json.loads(found)}


@each
def leased(db: Connection, session_ids: list[str]) -> set[str]:
    [(found,)] = db.execute(FIND_LEASES, (as_json(session_ids), time.time()))
    return set(json.loads(found))


@each
def checkpoint(db: Connection, session_id: str) -> bytes | None:
    rows = db.execute(_CHECKPOINT, (session_id,)).fetchall()
    return rows[0][0] if rows else None


@each
def describe(db: Connection, version: int, session_id: str) -> Listing | None:
    return next(iter(_listings(db, version, _ONE, {"id": session_id})), None)


@each
def sessions(
    db: Connection, version: int, status: str | None, limit: int, before: int, labels: list[str]
) -> list[Listing]:
    """Go through the index that has the fewest sessions to offer, and test them for the rest."""
    ways = [(_BY_LABEL, _LABEL_RARITY, label) for label in labels]
    if status is not None:
        ways.append((_BY_STATUS, _STATUS_RARITY, status))
    if len(ways) > 1:
        ways.sort(key=lambda way: db.execute(way[1], way[2:]).fetchall())
    sql, _, label = ways[0] if ways else (_RECENT, "", "")
    others = as_json([other for other in labels if sql is _BY_STATUS or other != label])
    values = {"status": status, "label": label, "labels": others, "before": before, "limit": limit}
    return _listings(db, version, sql, values)


def _listings(db: Connection, version: int, sql: str, values: dict[str, Any]) -> list[Listing]:
    rows = db.execute(sql.format(status="s.status" if version > 1 else "NULL"), values)
    return [checked_listing(*row) for row in rows]


class Changes:
    """Tells which sessions have moved since it was last asked."""

    def __init__(self) -> None:
        self._version: Any = None
        self._deletions: int | None = None
        self._tick, self._seq = HIGHEST, 0

    def poll(self, db: Connection) -> list[str | None]:
        """Return their ids, or just None if any may have."""
        version = db, db.execute("PRAGMA data_version").fetchall()  # Each connection has its own.
        if version == self._version:
            return []
        newest = {"tick": self._tick, "seq": self._seq}
        [(deletions, self._tick, self._seq, ids)] = db.execute(_CHANGES, newest)
        # A deleted session leaves no row to find, and its tick may be used again.
        moved: list[str | None] = json.loads(ids) if deletions == self._deletions else [None]
        self._version, self._deletions = version, deletions
        return moved
