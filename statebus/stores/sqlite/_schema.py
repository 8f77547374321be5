"""The tables, as the steps that build them.

A new store takes every step, and an older one those that it lacks, so the two end up the same.
They run in one transaction. To add to the newest format, add a statement to the end of its list.
A step must not read or rewrite the records, because an upgrade holds the write lock.
"""

from sqlite3 import Connection

from statebus.stores._base import FORMAT_VERSION
from statebus.stores._common import check_format

#: For each format, the statements that make it from the one before.
STEPS = {
    1: [
        "CREATE TABLE statebus_meta (format INTEGER NOT NULL, deletions INTEGER NOT NULL)",
        "INSERT INTO statebus_meta VALUES (1, 0)",
        """CREATE TABLE statebus_sessions (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, log_id TEXT NOT NULL, seq INTEGER NOT NULL,
    tick INTEGER NOT NULL, created_at REAL NOT NULL, updated_at REAL NOT NULL, metadata BLOB)""",
        "CREATE INDEX statebus_sessions_by_tick ON statebus_sessions (tick)",
        """CREATE TABLE statebus_records (
    session INTEGER NOT NULL, seq INTEGER NOT NULL, writer INTEGER, commit_id INTEGER,
    record BLOB)""",
        "CREATE UNIQUE INDEX statebus_records_by_seq ON statebus_records (session, seq)",
        """CREATE TABLE statebus_labels (
    session INTEGER NOT NULL, label TEXT NOT NULL, tick INTEGER NOT NULL,
    PRIMARY KEY (session, label)) WITHOUT ROWID""",
        "CREATE INDEX statebus_labels_by_tick ON statebus_labels (label, tick)",
        "CREATE TABLE statebus_checkpoints (session INTEGER PRIMARY KEY, data BLOB)",
        """CREATE TABLE statebus_leases (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, until REAL NOT NULL) WITHOUT ROWID""",
    ],
    2: [
        "ALTER TABLE statebus_sessions ADD COLUMN reserved_for INTEGER",
        "ALTER TABLE statebus_sessions ADD COLUMN reserved_until REAL",
        """CREATE TABLE statebus_subscribers (
    key INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, seen REAL NOT NULL,
    revision INTEGER NOT NULL, removals INTEGER NOT NULL)""",
        """CREATE TABLE statebus_workers (
    subscriber INTEGER NOT NULL, worker TEXT NOT NULL, until REAL NOT NULL,
    PRIMARY KEY (subscriber, worker)) WITHOUT ROWID""",
        """CREATE TABLE statebus_places (
    session INTEGER NOT NULL, subscriber INTEGER NOT NULL, seq INTEGER NOT NULL, parked TEXT,
    PRIMARY KEY (session, subscriber)) WITHOUT ROWID""",
        """CREATE TABLE statebus_removals (
    subscriber INTEGER NOT NULL, number INTEGER NOT NULL, id TEXT NOT NULL, log_id TEXT NOT NULL,
    seq INTEGER NOT NULL, head INTEGER NOT NULL, parked TEXT, reason TEXT NOT NULL,
    PRIMARY KEY (subscriber, number)) WITHOUT ROWID""",
        "CREATE INDEX statebus_removals_by_id ON statebus_removals (subscriber, id)",
        "ALTER TABLE statebus_sessions ADD COLUMN status TEXT",
        "ALTER TABLE statebus_sessions ADD COLUMN status_seq INTEGER",
        "CREATE INDEX statebus_sessions_by_status ON statebus_sessions (status, tick)",
        # These two are triggers so that they also hold for a 1.0 worker that was left running.
        """CREATE TRIGGER statebus_forget_status AFTER UPDATE OF seq ON statebus_sessions
WHEN new.status_seq != new.seq BEGIN
    UPDATE statebus_sessions SET status = NULL, status_seq = NULL WHERE key = new.key;
END""",
        """CREATE TRIGGER statebus_note_removal AFTER DELETE ON statebus_sessions BEGIN
    UPDATE statebus_subscribers SET removals = removals + 1;
    INSERT INTO statebus_removals
    SELECT u.key, u.removals, old.id, old.log_id, ifnull(p.seq, 0), old.seq, NULL, 'deleted'
    FROM statebus_subscribers AS u
    LEFT JOIN statebus_places AS p ON p.session = old.key AND p.subscriber = u.key;
    DELETE FROM statebus_places WHERE session = old.key;
END""",
        "ALTER TABLE statebus_meta ADD COLUMN pack_from INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE statebus_meta ADD COLUMN unwiped INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE statebus_sessions ADD COLUMN packed_at INTEGER NOT NULL DEFAULT 1",
        """CREATE TABLE statebus_packs (
    session INTEGER NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL, data BLOB)""",
        "CREATE UNIQUE INDEX statebus_packs_by_seq ON statebus_packs (session, last)",
        "CREATE TABLE statebus_chunks (file TEXT NOT NULL, number INTEGER NOT NULL, data BLOB)",
        "CREATE UNIQUE INDEX statebus_chunks_by_number ON statebus_chunks (file, number)",
        """CREATE TABLE statebus_links (
    id TEXT NOT NULL, file TEXT NOT NULL, loose_since REAL,
    PRIMARY KEY (id, file)) WITHOUT ROWID""",
        "CREATE INDEX statebus_links_by_file ON statebus_links (file)",
        """CREATE INDEX statebus_links_by_age ON statebus_links (loose_since)
WHERE loose_since IS NOT NULL""",
        # A session's key and its tick can both be used again, by a 1.0 worker too.
        """CREATE TRIGGER statebus_drop_content AFTER DELETE ON statebus_sessions BEGIN
    DELETE FROM statebus_packs WHERE session = old.key;
    DELETE FROM statebus_links WHERE id = old.id;
    UPDATE statebus_meta SET unwiped = unwiped + 1,
        pack_from = min(pack_from, (SELECT ifnull(max(tick), 0) FROM statebus_sessions));
END""",
        """CREATE TRIGGER statebus_drop_file AFTER DELETE ON statebus_links
WHEN NOT EXISTS (SELECT 1 FROM statebus_links WHERE file = old.file) BEGIN
    DELETE FROM statebus_chunks WHERE file = old.file;
    UPDATE statebus_meta SET unwiped = unwiped + 1;
END""",
    ],
}


def stored_format(db: Connection, name: str) -> int:
    """Return the file's format, or 0 if it has none of our tables. Refuse one that is too new."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'statebus_meta'").fetchall():
        return 0
    [(found,)] = db.execute("SELECT max(format) FROM statebus_meta")
    return check_format(found, name)


def upgrade(db: Connection, name: str) -> None:
    """Take the steps that the file lacks, inside a write transaction."""
    for version in range(stored_format(db, name) + 1, FORMAT_VERSION + 1):
        for statement in STEPS[version]:
            db.execute(statement)
        db.execute("UPDATE statebus_meta SET format = ?", (version,))
