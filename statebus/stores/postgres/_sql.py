"""The statements that a store sends. ``{s}`` stands for the quoted schema.

Format 1 has its own forms of some, and lacks `APPEND_EACH` and `RECORD_STATUS`.
"""

from statebus.stores._base import PAGE_BYTES

#: Begins a statement that must see what was committed while it waited for a lock, whatever the
#: database's default isolation.
READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
# A condition that is always true, and makes the rest of its statement give up on a locked row.
_IMPATIENT = "(SELECT set_config('lock_timeout', '50ms', true)) IS NOT NULL"

INSPECT = """
SELECT current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = '{name}' AND tablename = 'statebus_meta')
"""
FORMAT = "SELECT max(format) FROM {s}.statebus_meta"
APPEND = "SELECT {s}.statebus_append(%s::json, %b, '{channel}')"
APPEND_EACH = "SELECT * FROM {s}.statebus_append_each(%s::json, %b, '{channel}', %s::integer[])"
READ = f"SELECT * FROM {{s}}.statebus_pages(%s::json, {PAGE_BYTES})"
# The same row for one range, without commit ids. Format 1's own function knows no size limit.
READ_FORMAT_1 = f"""
SELECT s.log_id, s.seq, NULL, NULL, page.*, NULL, NULL FROM (VALUES (%s::text)) AS wanted (id)
LEFT JOIN {{s}}.statebus_sessions AS s USING (id), LATERAL (
    SELECT array_agg(seq), array_agg(coalesce(record, '')) FROM (
        SELECT seq, record, coalesce(sum(octet_length(record)) OVER earlier, 0) AS bytes_before
        FROM {{s}}.statebus_records WHERE session = s.key AND seq BETWEEN %s AND %s
        WINDOW earlier AS (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ) AS sized WHERE bytes_before < {PAGE_BYTES}
) AS page
"""
HEADS = """
SELECT s.id, s.log_id, s.seq FROM json_array_elements_text(%s::json) AS wanted,
    LATERAL (SELECT * FROM {s}.statebus_sessions WHERE id = wanted LIMIT 1) AS s
"""
READ_CHECKPOINT = """
SELECT data FROM {s}.statebus_checkpoints
WHERE session = (SELECT key FROM {s}.statebus_sessions WHERE id = %s)
"""
# The key-share lock keeps a deletion from missing the new row, and holds up no append.
WRITE_CHECKPOINT = f"""
INSERT INTO {{s}}.statebus_checkpoints
SELECT key, %b FROM {{s}}.statebus_sessions
WHERE id = %s AND log_id = %s AND {_IMPATIENT} FOR KEY SHARE
ON CONFLICT (session) DO UPDATE SET data = excluded.data
"""
_IF_FREE = """
ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, until = excluded.until
WHERE held.owner = excluded.owner OR held.until <= now() RETURNING id
"""
LEASE = f"""
INSERT INTO {{s}}.statebus_leases AS held
SELECT %s, %s, now() + make_interval(secs => %s) WHERE {_IMPATIENT} {_IF_FREE}
"""
RELEASE = f"DELETE FROM {{s}}.statebus_leases WHERE id = %s AND owner = %s AND {_IMPATIENT}"
# Does both for many ids, none of which may repeat. It returns true for a lease that it grants, and
# NULL for a row that it skips because it is locked.
CLAIM = f"""
WITH asked AS (
    SELECT a->>0 AS id, a->>1 AS owner, (a->>2)::float8 AS seconds
    FROM json_array_elements(%s::json) AS a WHERE {_IMPATIENT}
), free AS (
    SELECT id FROM {{s}}.statebus_leases WHERE id = ANY (ARRAY (SELECT id FROM asked))
    FOR UPDATE SKIP LOCKED
), locked AS (
    SELECT id FROM {{s}}.statebus_leases
    WHERE id = ANY (ARRAY (SELECT id FROM asked)) AND id NOT IN (SELECT id FROM free)
), released AS (
    DELETE FROM {{s}}.statebus_leases WHERE id = ANY (ARRAY (SELECT id FROM free))
        AND (id, owner) IN (SELECT id, owner FROM asked WHERE seconds IS NULL)
), granted AS (
    INSERT INTO {{s}}.statebus_leases AS held
    SELECT id, owner, now() + make_interval(secs => seconds) FROM asked
    WHERE seconds IS NOT NULL AND id NOT IN (SELECT id FROM locked)
    ORDER BY id COLLATE "C" {_IF_FREE}
)
SELECT id, true FROM granted UNION ALL SELECT id, NULL FROM locked
"""
LEASED = """
SELECT id FROM {s}.statebus_leases
WHERE id = ANY (ARRAY (SELECT json_array_elements_text(%s::json))) AND until > now()
"""
_LISTING = "SELECT id, log_id, seq, created_at, updated_at, metadata, tick::text"
DESCRIBE = _LISTING + ", status FROM {s}.statebus_sessions WHERE id = %s"
DESCRIBE_FORMAT_1 = _LISTING + ", NULL FROM {s}.statebus_sessions WHERE id = %s"
LIST = _LISTING + ", status FROM {s}.statebus_list(%s, %s, %s::text[], %s::text)"
LIST_FORMAT_1 = _LISTING + ", NULL FROM {s}.statebus_list(%s, %s, %s::text[])"
# A row that is locked is about to get a status or to go.
RECORD_STATUS = """
UPDATE {s}.statebus_sessions AS s SET status = known.status
FROM json_to_recordset(%s::json) AS known (id text, log_id text, seq bigint, status text), LATERAL (
    SELECT key FROM {s}.statebus_sessions
    WHERE id = known.id AND log_id = known.log_id AND seq = known.seq AND status IS NULL
    FOR NO KEY UPDATE SKIP LOCKED) AS unknown
WHERE s.key = unknown.key AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
"""
DELETE = READ_COMMITTED + "SELECT {s}.statebus_delete(%s, '{channel}')"
DELETE_FORMAT_1 = """
WITH asked AS (SELECT %s::text AS id),
    lease AS (DELETE FROM {s}.statebus_leases WHERE id = (SELECT id FROM asked))
SELECT cardinality({s}.statebus_remove(ARRAY[id], '{channel}')) > 0 FROM asked
"""
EXPIRE = READ_COMMITTED + "SELECT {s}.statebus_expire(%s, %s, '{channel}')"
