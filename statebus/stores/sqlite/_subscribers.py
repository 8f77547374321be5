"""The statements that keep durable subscribers' places.

A place names its session by ``key``, which SQLite uses again. So a trigger, in `_schema`, turns the
place into a removal whenever the session's row is deleted.
"""

import json
import time
from collections.abc import Sequence
from sqlite3 import Connection

from statebus.stores._damage import checked_progress, reading_subscriber
from statebus.stores._rows import as_json
from statebus.stores._subscribers import Progress, Roster
from statebus.stores.sqlite._batching import each, execute_rows

_KEY = "(SELECT key FROM statebus_subscribers WHERE name = :name)"
_PLACE = "LEFT JOIN statebus_places AS p ON p.session = s.key AND p.subscriber = u.key"
_PRESENT = "json_array(s.id, s.log_id, ifnull(p.seq, 0), s.seq, p.parked)"
_REMOVED = "json_array(r.id, r.log_id, r.seq, r.head, r.parked, r.reason, r.number)"

_ROSTERS = """
SELECT name, seen, revision, (
    SELECT json_group_array(worker) FROM statebus_workers WHERE subscriber = u.key AND until > :now)
FROM statebus_subscribers AS u WHERE :name IS NULL OR name = :name
"""
_PROGRESS = f"""
SELECT (
    SELECT json_group_array({_REMOVED}) FROM json_each(:ids) AS wanted
    CROSS JOIN statebus_removals AS r INDEXED BY statebus_removals_by_id
        ON r.subscriber = u.key AND r.id = wanted.value
), (
    SELECT json_group_array({_PRESENT}) FROM json_each(:ids) AS wanted
    CROSS JOIN statebus_sessions AS s ON s.id = wanted.value {_PLACE}
) FROM statebus_subscribers AS u WHERE name = :name
"""
_BACKLOG = f"""
SELECT json_group_array({_PRESENT}) FILTER (WHERE ifnull(p.seq, 0) < s.seq), max(s.id), count(*)
FROM (
    SELECT key, id, log_id, seq FROM statebus_sessions WHERE id > :after ORDER BY id LIMIT :limit
) AS s CROSS JOIN statebus_subscribers AS u ON u.name = :name {_PLACE}
"""
_REMOVALS = f"""
SELECT json_group_array({_REMOVED}) FROM (
    SELECT * FROM statebus_removals WHERE subscriber = {_KEY} AND number > :after
    ORDER BY number LIMIT :limit) AS r
"""
_PUT_PLACES = """
WITH new (id, subscriber, seq, parked) AS ({rows})
REPLACE INTO statebus_places SELECT s.key, new.subscriber, new.seq, new.parked
FROM new CROSS JOIN statebus_sessions AS s ON s.id = new.id
"""
_END_REMOVALS = "DELETE FROM statebus_removals WHERE number IN ({rows}) AND subscriber = ?"
_CALL_EXPIRED = """
UPDATE statebus_removals SET reason = 'expired' WHERE (subscriber, number) IN (
    SELECT u.key, r.number FROM statebus_subscribers AS u
    CROSS JOIN statebus_removals AS r ON r.subscriber = u.key AND r.number > u.removals - ?)
"""
#: Whether any subscriber is behind in the session ``s``.
IS_AWAITED = f"""
EXISTS (SELECT 1 FROM statebus_subscribers AS u {_PLACE} WHERE ifnull(p.seq, 0) < s.seq)
"""


@reading_subscriber()
def _rows(found: str) -> list[Progress]:
    return [checked_progress(Progress(*row)) for row in json.loads(found)]


def _key(db: Connection, name: str) -> int | None:
    key: int | None = db.execute(f"SELECT {_KEY}", {"name": name}).fetchall()[0][0]
    return key


def _rosters(db: Connection, only: str | None) -> dict[str, Roster]:
    now = time.time()
    return {
        name: Roster(sorted(json.loads(workers)), max(now - seen, 0.0), revision)
        for name, seen, revision, workers in db.execute(_ROSTERS, {"name": only, "now": now})
    }


def _progress(db: Connection, name: str, session_ids: list[str]) -> list[Progress]:
    values = {"name": name, "ids": as_json(list(set(session_ids)))}
    return [row for found in db.execute(_PROGRESS, values) for part in found for row in _rows(part)]


rosters = each(_rosters)
progress = each(_progress)


@each
def backlog(db: Connection, name: str, after: str, limit: int) -> tuple[list[Progress], str | None]:
    [(found, last, count)] = db.execute(_BACKLOG, {"name": name, "after": after, "limit": limit})
    return _rows(found), last if count == limit else None


@each
def removals(db: Connection, name: str, after: int, limit: int) -> list[Progress]:
    [(found,)] = db.execute(_REMOVALS, {"name": name, "after": after, "limit": limit})
    return sorted(_rows(found), key=lambda row: row.removal)


@each
def add(db: Connection, name: str, skip_past: bool) -> None:
    sql = "INSERT OR IGNORE INTO statebus_subscribers VALUES (NULL, ?, ?, 0, 0)"
    added = db.execute(sql, (name, time.time()))
    if added.rowcount and skip_past:
        sql = "INSERT INTO statebus_places SELECT key, ?, seq, NULL FROM statebus_sessions"
        db.execute(sql, (added.lastrowid,))


@each
def remove(db: Connection, name: str) -> bool:
    if (key := _key(db, name)) is None:
        return False
    for table in ("statebus_places", "statebus_removals", "statebus_workers"):
        db.execute(f"DELETE FROM {table} WHERE subscriber = ?", (key,))
    db.execute("DELETE FROM statebus_subscribers WHERE key = ?", (key,))
    return True


@each
def attend(db: Connection, name: str, worker: str, seconds: float) -> Roster | None:
    if (key := _key(db, name)) is None:
        return None
    now = time.time()
    db.execute("UPDATE statebus_subscribers SET seen = ? WHERE key = ?", (now, key))
    db.execute("REPLACE INTO statebus_workers VALUES (?, ?, ?)", (key, worker, now + seconds))
    db.execute("DELETE FROM statebus_workers WHERE subscriber = ? AND until <= ?", (key, now))
    return _rosters(db, name)[name]


@each
def advance(
    db: Connection, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool
) -> list[bool]:
    if (key := _key(db, name)) is None:
        return [False] * len(changes)
    if revise:
        db.execute("UPDATE statebus_subscribers SET revision = revision + 1 WHERE key = ?", (key,))
    found = _progress(db, name, [old.session_id for old, _ in changes])
    stored = {(row.session_id, row.removal): row for row in found}
    held: list[bool] = []
    changed: dict[tuple[str, int], Progress] = {}
    ended: list[int] = []
    for old, new in changes:
        place = old.session_id, old.removal
        now = stored.get(place)
        if now is None or (now.log_id, now.seq, now.parked) != (old.log_id, old.seq, old.parked):
            held.append(False)
            continue
        held.append(True)
        if new is not None:
            stored[place] = changed[place] = now._replace(seq=new.seq, parked=new.parked)
        elif old.removal:
            del stored[place]
            ended.append(old.removal)
    _put(db, key, list(changed.values()))
    execute_rows(db, _END_REMOVALS, 1, ended, key)
    return held


def _put(db: Connection, key: int, rows: list[Progress]) -> None:
    places: list[object] = []
    removed: list[object] = []
    for session_id, log_id, seq, head, parked, reason, number in rows:
        if number:
            removed += (key, number, session_id, log_id, seq, head, parked, reason)
        else:
            places += (session_id, key, seq, parked)
    execute_rows(db, _PUT_PLACES, 4, places)
    execute_rows(db, "REPLACE INTO statebus_removals {rows}", 8, removed)


def call_expired(db: Connection, count: int) -> None:
    """Give expiry as the reason for each subscriber's last ``count`` removals."""
    db.execute(_CALL_EXPIRED, (count,))
