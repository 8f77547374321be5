"""The tables. docs/guides/catalog.md describes them to the people who query them."""

from statebus.errors import NewerFormatError, SetupError
from statebus.plugins._catalog._sql import Sql

FORMAT = 1
#: On SQLite a message's ``id`` is its time in milliseconds, shifted by this many bits, plus a
#: count. FTS5 gives matches in the order of their ids, so the newest are found without a sort.
ID_SHIFT = 21

_LOG = "session_id text NOT NULL, log_id text NOT NULL"
_TABLES = {
    "meta": "format {int} PRIMARY KEY, subscriber text NOT NULL, rewound {bool} NOT NULL",
    "sessions": f"""{_LOG}, seq {{int}} NOT NULL, created_at {{time}}, updated_at {{time}},
        removed text, missed {{int}} NOT NULL, reply text, version {{int}} NOT NULL,
        PRIMARY KEY (session_id, log_id)""",
    "metadata": f"""{_LOG}, key text NOT NULL, value text NOT NULL, json text NOT NULL,
        label text NOT NULL""",
    "messages": f"""id {{id}}, {_LOG}, seq {{int}} NOT NULL, message_id text NOT NULL,
        at {{time}} NOT NULL, role text NOT NULL, model text, tokens {{int}} NOT NULL,
        copied {{bool}} NOT NULL, text text NOT NULL {{words}}""",
    "tool_calls": f"""{_LOG}, message_id text NOT NULL, call_key text NOT NULL,
        at {{time}} NOT NULL, tool text NOT NULL, status text NOT NULL, result_message_id text,
        is_error {{bool}}, error_type text, duration {{real}}, copied {{bool}} NOT NULL,
        input text NOT NULL""",
    "usage": f"""{_LOG}, seq {{int}} NOT NULL, at {{time}} NOT NULL, day {{date}} NOT NULL,
        kind text NOT NULL, provider text, model text, input_tokens {{int}} NOT NULL,
        output_tokens {{int}} NOT NULL, cache_read_tokens {{int}} NOT NULL,
        cache_write_tokens {{int}} NOT NULL, reasoning_tokens {{int}} NOT NULL, dollars {{real}},
        PRIMARY KEY (log_id, seq, at)""",
}
_INDEXES = {
    "metadata_of_log": "metadata (session_id, log_id)",
    "metadata_by_label": "metadata (label, session_id, log_id)",
    "messages_in_order": "messages (session_id, log_id, seq)",
    "messages_by_id": "messages (session_id, log_id, message_id)",
    "tool_calls_by_message": "tool_calls (session_id, log_id, message_id)",
    "tool_calls_by_result": "tool_calls (session_id, log_id, result_message_id)",
    "usage_by_time": "usage (at)",
}
_POSTGRES_INDEXES = {
    "messages_by_time": "messages (at, id)",
    "messages_by_words": "messages USING gin (words) WITH (gin_pending_list_limit = 1024)",
}
# The terms come ready made, and this tokenizer only splits them at their spaces.
_SQLITE_WORDS = """
CREATE VIRTUAL TABLE IF NOT EXISTS {t}words
USING fts5(terms, tokenize = ascii, detail = none, columnsize = 0)
"""
# The lock is the one under which a store creates the same schema. CREATE SCHEMA IF NOT EXISTS
# would want the right to create one even when it exists. A worker that has waited for another does
# nothing, because its locks on the tables could deadlock with that one's first writes.
_IN_POSTGRES = """
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('statebus {schema}'));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
        CREATE SCHEMA "{schema}";
    END IF;
    IF (SELECT count(*) FROM pg_tables WHERE schemaname = '{schema}' AND tablename IN ({names}))
        < {count}
    THEN {steps};
    END IF;
END $$
"""


async def exists(sql: Sql) -> bool:
    """Say whether all the tables are there."""
    if sql.is_postgres:
        query = "SELECT tablename::text FROM pg_tables WHERE schemaname = ?"
        found = await sql.read(query, sql.database.schema)
    else:
        found = await sql.read("SELECT name FROM sqlite_master WHERE type = 'table'")
    wanted = [*_TABLES] if sql.is_postgres else [*_TABLES, "words"]
    names = {name for (name,) in found}
    if "statebus_catalog_meta" in names:
        [(stored,)] = await sql.read("SELECT coalesce(max(format), 0) FROM {t}meta")
        if stored > FORMAT:
            raise NewerFormatError(
                f"the catalog in {sql.database!r} is in format {stored}; upgrade statebus"
            )
    return names >= {f"statebus_catalog_{name}" for name in wanted}


async def create(sql: Sql) -> None:
    """Make what is missing. If a table was, the rest is out of step, so every log starts over."""
    if sql.is_postgres:
        await _check_postgres(sql)
        id, words = "bigint GENERATED ALWAYS AS IDENTITY", ", words tsvector NOT NULL"
    else:
        await _check_sqlite(sql)
        id, words = "INTEGER PRIMARY KEY", ""
    tables = [
        f"CREATE TABLE IF NOT EXISTS {{t}}{name} ({columns})".replace("{id}", id)
        for name, columns in _TABLES.items()
    ]
    indexes = [
        f"CREATE INDEX IF NOT EXISTS statebus_catalog_{name} ON {{t}}{what}"
        for name, what in (_INDEXES | _POSTGRES_INDEXES if sql.is_postgres else _INDEXES).items()
    ]
    tables = [table.replace("{words}", words) for table in tables]
    steps = [*tables, *indexes, *start_over(sql)]
    if sql.is_postgres:
        names = ", ".join(f"'statebus_catalog_{name}'" for name in _TABLES)
        parts = {"names": names, "count": len(_TABLES), "steps": ";".join(steps)}
        await sql.write(_IN_POSTGRES.format(schema=sql.database.schema, **parts))
    else:
        await sql.write(_SQLITE_WORDS, *steps)


async def register(sql: Sql, name: str) -> tuple[str, bool]:
    """Give the catalog a subscriber's name unless it has one, and return the one that it has.

    Also say whether that subscriber has been sent back since the tables last started over.
    """
    adding = "INSERT INTO {t}meta VALUES (?, ?, FALSE) ON CONFLICT DO NOTHING"
    while not (rows := await sql.read("SELECT subscriber, rewound FROM {t}meta")):
        await sql.database.write([sql.statement(adding, FORMAT, name)])
    return rows[0][0], bool(rows[0][1])


async def mark_rewound(sql: Sql) -> None:
    await sql.write("UPDATE {t}meta SET rewound = TRUE")


async def create_temporary(sql: Sql) -> None:
    """Make tables that no subscriber fills."""
    await create(sql)
    await register(sql, "temporary")
    await mark_rewound(sql)


def start_over(sql: Sql) -> list[str]:
    """Return what sends each log back to its start. Its rows stay until it is read again."""
    unknown = """NOT EXISTS (SELECT 1 FROM {t}sessions AS s
        WHERE s.session_id = x.session_id AND s.log_id = x.log_id)"""
    statements = [
        "UPDATE {t}meta SET rewound = FALSE",
        "UPDATE {t}sessions SET seq = 0, version = version + 1 WHERE removed IS NULL",
        *(
            f"DELETE FROM {{t}}{table} AS x WHERE {unknown}"
            for table in ("messages", "tool_calls", "metadata")
        ),
    ]
    if not sql.is_postgres:
        statements.append("DELETE FROM {t}words WHERE rowid NOT IN (SELECT id FROM {t}messages)")
    return statements


async def _check_postgres(sql: Sql) -> None:
    [(encoding,)] = await sql.read("SELECT current_setting('server_encoding')")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise SetupError(
            f"{sql.database!r} is encoded in {encoding}, which cannot hold every message; "
            "give the catalog a database created with ENCODING 'UTF8'"
        )


async def _check_sqlite(sql: Sql) -> None:
    [(version, has_fts)] = await sql.read(
        "SELECT sqlite_version(), sqlite_compileoption_used('ENABLE_FTS5')"
    )
    if not has_fts or [int(part) for part in version.split(".")[:2]] < [3, 33]:
        raise SetupError(
            f"a catalog needs SQLite 3.33 or later with FTS5, and this is {version} "
            f"{'with' if has_fts else 'without'} it; install another, or give a PostgreSQL URL"
        )
