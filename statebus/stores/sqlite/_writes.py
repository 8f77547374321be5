"""The statements that change the database. Each function runs inside a write transaction.

Any failure rolls that transaction back. So the busiest statements say ``OR FAIL``, which spares
SQLite from copying each page that they change, in case it has to undo one statement alone.
"""

import json
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from statebus.stores._base import Append, Head
from statebus.stores._packs import Pack, commit_of
from statebus.stores._rows import as_json
from statebus.stores._subscribers import expiry_grace
from statebus.stores.sqlite._batching import each, execute_rows
from statebus.stores.sqlite._file import File
from statebus.stores.sqlite._pages import PACK
from statebus.stores.sqlite._reads import FIND_LEASES
from statebus.stores.sqlite._subscribers import IS_AWAITED, call_expired

_LAST_COMMIT = """(
    SELECT CAST(commit_id AS INTEGER) FROM statebus_records WHERE session = s.key AND seq = s.seq)
"""
_FIND = f"""
SELECT (SELECT ifnull(max(key), 0) FROM statebus_sessions),
    (SELECT ifnull(max(tick), 0) FROM statebus_sessions),
    json_group_array(json_array(
        wanted.key, s.key, s.log_id, s.seq, s.metadata IS NOT NULL, {_LAST_COMMIT}, {{reserved}}))
FROM json_each(?) AS wanted CROSS JOIN statebus_sessions AS s ON s.id = wanted.value
"""
#: A name that ends in _IN has a statement for each format: 1 has no reservations or statuses.
_FIND_IN = {1: _FIND.format(reserved="NULL"), 2: _FIND.format(reserved="s.reserved_until")}
_MOVE_NEWEST = f"""
UPDATE OR FAIL statebus_sessions AS s SET seq = seq + 1, status_seq = seq + 1, updated_at = ?{{}}
    AND id = ? AND log_id = ? AND seq = ? AND tick = (SELECT max(tick) FROM statebus_sessions)
    AND ifnull(? = {_LAST_COMMIT}, 1) AND reserved_until IS NULL
"""
# Setting a status, even to what it was, writes one more page: that of its index.
_MOVE_KEEPING_STATUS = _MOVE_NEWEST.format(" WHERE status IS ?")
_MOVE_SETTING_STATUS = _MOVE_NEWEST.format(", status = ? WHERE 1")
_ADD_TO_NEWEST = """
INSERT OR FAIL INTO statebus_records SELECT key, seq, ?, ?, ? FROM statebus_sessions WHERE id = ?
"""
_RESERVE = """
UPDATE statebus_sessions SET reserved_for = ?, reserved_until = ?
WHERE key = ? AND ifnull(reserved_until, 0) <= ?
"""
_END_RESERVATION = """
UPDATE statebus_sessions SET reserved_for = NULL, reserved_until = NULL
WHERE key = ? AND (reserved_for = ? OR reserved_until <= ?)
"""
_CREATE_SESSIONS = """
WITH new (key, id, log_id, seq, tick, created_at, updated_at, status) AS ({{rows}})
INSERT OR FAIL INTO statebus_sessions (key, id, log_id, seq, tick, created_at, updated_at {})
SELECT key, id, log_id, seq, tick, created_at, updated_at {} FROM new
"""
_CREATE_SESSIONS_IN = {
    1: _CREATE_SESSIONS.format("", ""),
    2: _CREATE_SESSIONS.format(", status, status_seq", ", status, seq"),
}
# Every key exists. An upsert is how SQLite 3.32 updates many rows, each with values of its own.
_MOVE_SESSIONS = """
WITH new (key, seq, tick, status) AS ({{rows}})
INSERT INTO statebus_sessions (key, seq, tick, id, log_id, created_at, updated_at {})
SELECT key, seq, tick, '', '', 0, 0 {} FROM new WHERE 1
ON CONFLICT (key) DO UPDATE SET seq = excluded.seq, tick = excluded.tick, updated_at = ? {}
"""
_MOVE_SESSIONS_IN = {
    1: _MOVE_SESSIONS.format("", "", ""),
    2: _MOVE_SESSIONS.format(
        ", status", ", status", ", status = excluded.status, status_seq = excluded.seq"
    ),
}
_RECORD_STATUS = """
UPDATE statebus_sessions SET status = ?, status_seq = seq
WHERE id = ? AND log_id = ? AND seq = ? AND status IS NULL
"""
_PUT_METADATA = """
WITH new (key, metadata) AS ({rows})
UPDATE statebus_sessions SET metadata = (SELECT metadata FROM new WHERE key = statebus_sessions.key)
WHERE key IN (SELECT key FROM new)
"""
_DROP_LABELS = "DELETE FROM statebus_labels WHERE session IN ({rows})"
_TOUCH_LABELS = """
UPDATE OR FAIL statebus_labels SET tick = (SELECT tick FROM statebus_sessions WHERE key = session)
WHERE session IN ({rows})
"""
_PACK_OF = f"""
SELECT * FROM (
    SELECT {PACK} FROM statebus_packs WHERE session = ? AND last >= ? ORDER BY last LIMIT 1)
WHERE first <= ?
"""
_OLDEST = """
SELECT id FROM (
    SELECT id, updated_at FROM statebus_sessions AS s
    WHERE id NOT IN (SELECT id FROM statebus_leases)
        AND NOT (updated_at <= :cutoff AND updated_at > :cutoff - :grace AND {is_awaited})
    ORDER BY tick LIMIT :limit)
WHERE updated_at <= :cutoff
"""


#: sqlite3 binds a bytearray at once, but first searches for an adapter for each `bytes`.
_blob = bytearray


def append(db: Connection, calls: list[tuple[File, Sequence[Append]]]) -> list[list[bool | None]]:
    results: list[list[bool | None]] = []
    for file, appends in calls:
        is_done = len(appends) == 1 and _append_to_newest(db, file, appends[0])
        results.append([True] if is_done else append_together(db, appends, file.format))
    return results


def append_together(db: Connection, appends: Sequence[Append], version: int) -> list[bool | None]:
    ids = as_json([one.session_id for one in appends])
    [(last_key, tick, found)] = db.execute(_FIND_IN[version], (ids,))
    heads = {row[0]: row for row in json.loads(found)}
    now = time.time()
    stored: list[bool | None] = []
    created: list[Any] = []
    moved: list[Any] = []
    records: list[Any] = []
    labelled: list[int] = []
    described: dict[int, Append] = {}
    for place, one in enumerate(appends):
        session_id, log_id, expected, new, writer, commit_id, created_at, metadata, _ = one
        head = heads.get(place) or (place, None, log_id, 0, False, None, None)
        _, key, stored_log_id, seq, has_metadata, last_commit, reserved_until = head
        outcome: bool | None
        if stored_log_id != log_id or seq < expected:
            outcome = False
        elif seq > expected:
            outcome = _is_repeat(db, key, one, version)
            if not outcome and one.reserve and version > 1:
                db.execute(_RESERVE, (writer, now + one.reserve, key, now))
        elif last_commit is not None and one.commit_before not in (last_commit, None):
            outcome = False
        elif reserved_until and not db.execute(_END_RESERVATION, (key, writer, now)).rowcount:
            outcome = None
        else:
            outcome = True
            tick += 1
            if key is None:
                key = last_key = last_key + 1
                created += (key, session_id, log_id, len(new), tick, created_at, now, one.status)
            else:
                moved += (key, seq + len(new), tick, one.status)
            for record in new:
                seq += 1
                records += (key, seq, writer, commit_id, _blob(record))
            if metadata is not None:
                described[key] = one
            if has_metadata or metadata is not None:
                labelled.append(key)
        stored.append(outcome)
    execute_rows(db, _CREATE_SESSIONS_IN[version], 8, created)
    execute_rows(db, _MOVE_SESSIONS_IN[version], 4, moved, now)
    execute_rows(db, "INSERT OR FAIL INTO statebus_records {rows}", 5, records)
    if described:
        _describe(db, described)
    execute_rows(db, _TOUCH_LABELS, 1, labelled)
    return stored


def _append_to_newest(db: Connection, file: File, one: Append) -> bool:
    """Add one record to the session that was written last, if that is all there is to do.

    That is what a lone writer does, and it can leave the order of the listing alone.
    """
    session_id, log_id, expected, records, writer, commit_id, _, metadata, _ = one
    status = one.status
    sql = _MOVE_KEEPING_STATUS if status == file.last_status else _MOVE_SETTING_STATUS
    file.last_status = status
    if len(records) != 1 or metadata is not None or file.format < 2:
        return False
    place = (time.time(), status, session_id, log_id, expected, one.commit_before)
    if not db.execute(sql, place).rowcount:
        return False
    db.execute(_ADD_TO_NEWEST, (writer, commit_id, _blob(records[0]), session_id))
    return True


def _is_repeat(db: Connection, key: int | None, one: Append, version: int) -> bool:
    seq = one.expected + 1
    sql = "SELECT writer, commit_id FROM statebus_records WHERE session = ? AND seq = ?"
    found = db.execute(sql, (key, seq)).fetchall()
    if not found and version > 1:
        found = [commit_of(Pack(*row), seq) for row in db.execute(_PACK_OF, (key, seq, seq))]
    return found == [(one.writer, one.commit_id)]


def _describe(db: Connection, described: dict[int, Append]) -> None:
    metadata = [value for key, one in described.items() for value in (key, one.metadata)]
    labels = [(key, label, 0) for key, one in described.items() for label in set(one.labels)]
    execute_rows(db, _PUT_METADATA, 2, metadata)
    execute_rows(db, _DROP_LABELS, 1, list(described))
    execute_rows(db, "INSERT INTO statebus_labels {rows}", 3, [v for row in labels for v in row])


def lease(db: Connection, calls: list[tuple[str, str, float | None]]) -> list[bool]:
    """Take or renew each lease in order, or release it where its seconds are None."""
    now = time.time()
    [(found,)] = db.execute(FIND_LEASES, (as_json([call[0] for call in calls]), now))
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
def record_status(db: Connection, statuses: Sequence[tuple[str, Head, str]]) -> None:
    db.executemany(_RECORD_STATUS, [(status, id, *head) for id, head, status in statuses])


@each
def delete(db: Connection, file: File, session_id: str) -> bool:
    if file.format > 1:
        db.execute("DELETE FROM statebus_links WHERE id = ?", (session_id,))
    db.execute("DELETE FROM statebus_leases WHERE id = ?", (session_id,))
    return _remove(db, [session_id])


@each
def expire(db: Connection, file: File, idle: float, limit: int) -> list[str]:
    now = time.time()
    db.execute("DELETE FROM statebus_leases WHERE until <= ?", (now,))
    sql = _OLDEST.format(is_awaited=IS_AWAITED if file.format > 1 else "0")
    values = {"cutoff": now - idle, "grace": expiry_grace(idle), "limit": limit}
    ids = [session_id for (session_id,) in db.execute(sql, values)]
    if _remove(db, ids) and file.format > 1:
        call_expired(db, len(ids))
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
