"""The statements that change the database. Each function runs inside a write transaction."""

import json
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from statebus.stores._base import Append
from statebus.stores._rows import as_json
from statebus.stores.sqlite._batching import each, execute_rows

_FIND = """
SELECT (SELECT ifnull(max(key), 0) FROM statebus_sessions),
    (SELECT ifnull(max(tick), 0) FROM statebus_sessions),
    json_group_array(json_array(s.id, s.key, s.log_id, s.seq, s.metadata IS NOT NULL))
FROM json_each(?) AS wanted CROSS JOIN statebus_sessions AS s ON s.id = wanted.value
"""
_MOVE_NEWEST = """
UPDATE statebus_sessions SET seq = seq + 1, updated_at = ?
WHERE id = ? AND log_id = ? AND seq = ? AND tick = (SELECT max(tick) FROM statebus_sessions)
"""
_ADD_TO_NEWEST = """
INSERT INTO statebus_records SELECT key, seq, ?, ?, ? FROM statebus_sessions WHERE id = ?
"""
_PUT_SESSIONS = """
INSERT INTO statebus_sessions (key, id, log_id, seq, tick, created_at, updated_at) {rows}
ON CONFLICT (key) DO UPDATE
SET seq = excluded.seq, tick = excluded.tick, updated_at = excluded.updated_at
"""
_PUT_METADATA = """
WITH new (key, metadata) AS ({rows})
UPDATE statebus_sessions SET metadata = (SELECT metadata FROM new WHERE key = statebus_sessions.key)
WHERE key IN (SELECT key FROM new)
"""
_DROP_LABELS = "DELETE FROM statebus_labels WHERE session IN ({rows})"
_TOUCH_LABELS = """
UPDATE statebus_labels SET tick = (SELECT tick FROM statebus_sessions WHERE key = session)
WHERE session IN ({rows})
"""
_FIND_LEASES = """
SELECT json_group_object(l.id, l.owner)
FROM json_each(?) AS wanted CROSS JOIN statebus_leases AS l ON l.id = wanted.value WHERE until > ?
"""
_OLDEST = """
SELECT id FROM (
    SELECT id, updated_at FROM statebus_sessions WHERE id NOT IN (SELECT id FROM statebus_leases)
    ORDER BY tick LIMIT ?)
WHERE updated_at <= ?
"""


@each
def append(db: Connection, appends: Sequence[Append]) -> list[bool]:
    is_lone = len(appends) == 1 and len(appends[0].records) == 1 and appends[0].metadata is None
    if is_lone and _append_to_newest(db, appends[0]):
        return [True]
    ids = as_json([one.session_id for one in appends])
    [(last_key, tick, found)] = db.execute(_FIND, (ids,))
    heads = {row[0]: row[1:] for row in json.loads(found)}
    now = time.time()
    stored: list[bool] = []
    sessions: list[Any] = []
    records: list[Any] = []
    labelled: list[int] = []
    described: dict[int, Append] = {}
    for one in appends:
        key, log_id, seq, has_metadata = heads.get(one.session_id) or (None, one.log_id, 0, False)
        if log_id != one.log_id or seq != one.expected:
            stored.append(log_id == one.log_id and _is_repeat(db, key, one))
            continue
        stored.append(True)
        if key is None:
            key = last_key = last_key + 1
        for record in one.records:
            seq += 1
            records += (key, seq, one.writer, one.commit_id, record)
        tick += 1
        sessions += (key, one.session_id, log_id, seq, tick, one.created_at, now)
        if one.metadata is not None:
            described[key] = one
        if has_metadata or one.metadata is not None:
            labelled.append(key)
    execute_rows(db, _PUT_SESSIONS, 7, sessions)
    execute_rows(db, "INSERT INTO statebus_records {rows}", 5, records)
    if described:
        _describe(db, described)
    execute_rows(db, _TOUCH_LABELS, 1, labelled)
    return stored


def _append_to_newest(db: Connection, one: Append) -> bool:
    """Add one record to the session that was written last, if this is it.

    That is what a lone writer does, and it can leave the order of the listing alone.
    """
    place = (one.session_id, one.log_id, one.expected)
    moved = db.execute(_MOVE_NEWEST, (time.time(), *place)).rowcount
    if moved:
        db.execute(_ADD_TO_NEWEST, (one.writer, one.commit_id, one.records[0], one.session_id))
    return bool(moved)


def _is_repeat(db: Connection, key: int | None, one: Append) -> bool:
    sql = "SELECT writer, commit_id FROM statebus_records WHERE session = ? AND seq = ?"
    return db.execute(sql, (key, one.expected + 1)).fetchall() == [(one.writer, one.commit_id)]


def _describe(db: Connection, described: dict[int, Append]) -> None:
    metadata = [value for key, one in described.items() for value in (key, one.metadata)]
    labels = [(key, label, 0) for key, one in described.items() for label in set(one.labels)]
    execute_rows(db, _PUT_METADATA, 2, metadata)
    execute_rows(db, _DROP_LABELS, 1, list(described))
    execute_rows(db, "INSERT INTO statebus_labels {rows}", 3, [v for row in labels for v in row])


def lease(db: Connection, calls: list[tuple[str, str, float | None]]) -> list[bool]:
    """Take or renew each lease in order, or release it where its seconds are None."""
    now = time.time()
    [(found,)] = db.execute(_FIND_LEASES, (as_json([call[0] for call in calls]), now))
    holders = json.loads(found)
    granted: list[bool] = []
    changed: dict[str, tuple[str, str, float] | None] = {}
    for session_id, owner, seconds in calls:
        granted.append(holders.get(session_id, owner) == owner)
        if not granted[-1]:
            continue
        if seconds is None:
            holders.pop(session_id, None)
            changed[session_id] = None
        else:
            holders[session_id] = owner
            changed[session_id] = (session_id, owner, now + seconds)
    taken = [value for row in changed.values() if row for value in row]
    released = [session_id for session_id, row in changed.items() if row is None]
    execute_rows(db, "INSERT OR REPLACE INTO statebus_leases {rows}", 3, taken)
    execute_rows(db, "DELETE FROM statebus_leases WHERE id IN ({rows})", 1, released)
    return granted


@each
def write_checkpoint(db: Connection, session_id: str, log_id: str, data: bytes) -> None:
    db.execute(
        "INSERT OR REPLACE INTO statebus_checkpoints "
        "SELECT key, ? FROM statebus_sessions WHERE id = ? AND log_id = ?",
        (data, session_id, log_id),
    )


@each
def delete(db: Connection, session_id: str) -> bool:
    db.execute("DELETE FROM statebus_leases WHERE id = ?", (session_id,))
    return _remove(db, [session_id])


@each
def expire(db: Connection, idle: float, limit: int) -> list[str]:
    now = time.time()
    db.execute("DELETE FROM statebus_leases WHERE until <= ?", (now,))
    ids = [session_id for (session_id,) in db.execute(_OLDEST, (limit, now - idle))]
    _remove(db, ids)
    return ids


def _remove(db: Connection, session_ids: list[str]) -> bool:
    ids = (as_json(session_ids),)
    chosen = "FROM statebus_sessions WHERE id IN (SELECT value FROM json_each(?))"
    for table in ("statebus_records", "statebus_labels", "statebus_checkpoints"):
        db.execute(f"DELETE FROM {table} WHERE session IN (SELECT key {chosen})", ids)
    if not db.execute(f"DELETE {chosen}", ids).rowcount:
        return False
    db.execute("UPDATE statebus_meta SET deletions = deletions + 1")
    return True
