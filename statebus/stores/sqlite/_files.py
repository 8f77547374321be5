"""The statements that keep attachments.

A link names its session by id, since the session need not exist. Triggers, in `_schema`, remove a
session's links with it, and a file's chunks with its last link.
"""

import json
import time
from collections.abc import Collection
from sqlite3 import Connection

from statebus.stores._rows import as_json
from statebus.stores.sqlite._batching import each

_CHOSEN = "id = :id AND file IN (SELECT value FROM json_each(:files))"
_LINK = """
INSERT INTO statebus_links SELECT :id, value, :now FROM json_each(:files) WHERE 1
ON CONFLICT (id, file) DO UPDATE SET loose_since = :now WHERE loose_since IS NOT NULL
"""
_WHOLE = """
SELECT json_group_array(value) FROM json_each(?)
WHERE EXISTS (SELECT 1 FROM statebus_chunks WHERE file = value AND number = 0)
"""
_CHUNK = """
SELECT ifnull(CAST(data AS BLOB), x'') FROM statebus_links CROSS JOIN statebus_chunks USING (file)
WHERE id = ? AND file = ? AND number = ?
"""
_LOOSE = """
SELECT json_group_array(json_array(loose_since, id, file)) FROM (
    SELECT * FROM statebus_links WHERE loose_since <= ? ORDER BY loose_since LIMIT ?)
"""


def _chosen(session_id: str, file_ids: Collection[str], **more: float) -> dict[str, object]:
    return {"id": session_id, "files": as_json(list(file_ids)), **more}


@each
def write_chunk(db: Connection, session_id: str, file_id: str, index: int, data: bytes) -> None:
    db.execute("INSERT OR IGNORE INTO statebus_chunks VALUES (?, ?, ?)", (file_id, index, data))
    db.execute(_LINK, _chosen(session_id, [file_id], now=time.time()))


@each
def read_chunk(db: Connection, session_id: str, file_id: str, index: int) -> bytes | None:
    rows = db.execute(_CHUNK, (session_id, file_id, index)).fetchall()
    return rows[0][0] if rows else None


@each
def link(db: Connection, session_id: str, file_ids: list[str]) -> set[str]:
    [(found,)] = db.execute(_WHOLE, (as_json(file_ids),))
    whole = set(json.loads(found))
    db.execute(_LINK, _chosen(session_id, whole, now=time.time()))
    return whole


@each
def loose_links(db: Connection, age: float, limit: int) -> list[tuple[str, str]]:
    [(found,)] = db.execute(_LOOSE, (time.time() - age, limit))
    return [(session_id, file_id) for _, session_id, file_id in sorted(json.loads(found))]


@each
def settle(
    db: Connection, session_id: str, kept: list[str], dropped: list[str], age: float
) -> None:
    sql = f"UPDATE statebus_links SET loose_since = NULL WHERE {_CHOSEN}"
    db.execute(sql, _chosen(session_id, kept))
    sql = f"DELETE FROM statebus_links WHERE {_CHOSEN} AND loose_since <= :cutoff"
    db.execute(sql, _chosen(session_id, dropped, cutoff=time.time() - age))


def unlink(db: Connection, session_id: str, file_ids: Collection[str]) -> None:
    db.execute(f"DELETE FROM statebus_links WHERE {_CHOSEN}", _chosen(session_id, file_ids))
