"""The tables, functions and statements for files, packs and rewriting. ``{s}`` is the schema.

A file's row counts its links. Whoever touches a file's links or chunks first writes or locks that
row, so two such calls take turns at any isolation level. Files are locked in the order of their
ids, in one statement, and after every session that the call locks. So there is no deadlock.

Records up to a session's ``packed`` are in packs, and the rest are loose. Only a call that holds
the session's row changes either kind, and it then raises ``version``. A session is in
``statebus_loose`` from its first loose record until it is packed, so the search for sessions
that are due never meets a packed one.
"""

from statebus.stores._base import PAGE_BYTES
from statebus.stores.postgres._functions import plpgsql
from statebus.stores.postgres._sql import READ_COMMITTED

# Packs are compressed already, as most files are, so the server is told not to try. Nor is it to
# keep samples of them, which would outlast an erasure.
TABLES = """
ALTER TABLE {s}.statebus_sessions
    ADD COLUMN packed bigint NOT NULL DEFAULT 0, ADD COLUMN version bigint NOT NULL DEFAULT 0;
CREATE TABLE {s}.statebus_packs (
    session bigint, first bigint NOT NULL, last bigint, size bigint NOT NULL,
    commit_last bigint NOT NULL, data bytea, PRIMARY KEY (session, last));
ALTER TABLE {s}.statebus_packs ALTER data SET STORAGE EXTERNAL, ALTER data SET STATISTICS 0;
CREATE TABLE {s}.statebus_loose (session bigint PRIMARY KEY);
INSERT INTO {s}.statebus_loose SELECT key FROM {s}.statebus_sessions ORDER BY key;
CREATE TABLE {s}.statebus_files (id text COLLATE "C" PRIMARY KEY, links bigint NOT NULL);
CREATE TABLE {s}.statebus_chunks (
    file text COLLATE "C", number bigint, data bytea, PRIMARY KEY (file, number));
ALTER TABLE {s}.statebus_chunks ALTER data SET STORAGE EXTERNAL, ALTER data SET STATISTICS 0;
CREATE TABLE {s}.statebus_links (
    id text COLLATE "C", file text COLLATE "C", loose_since timestamptz, PRIMARY KEY (id, file));
CREATE INDEX ON {s}.statebus_links (loose_since) WHERE loose_since IS NOT NULL;
"""

# The caller has locked the file.
_ADD_LINK = """
CREATE OR REPLACE FUNCTION {s}.statebus_add_link(wanted text, its_file text)
RETURNS void {plpgsql} AS $$ BEGIN
    UPDATE {s}.statebus_links
    SET loose_since = CASE WHEN loose_since IS NOT NULL THEN clock_timestamp() END
    WHERE id = wanted AND file = its_file;
    IF NOT FOUND THEN
        INSERT INTO {s}.statebus_links VALUES (wanted, its_file, clock_timestamp())
        ON CONFLICT DO NOTHING;
        UPDATE {s}.statebus_files SET links = links + FOUND::integer WHERE id = its_file;
    END IF;
END $$;
"""

_WRITE_CHUNK = """
CREATE OR REPLACE FUNCTION {s}.statebus_write_chunk(
    wanted text, its_file text, nth bigint, content bytea
) RETURNS void {plpgsql} SET lock_timeout = '50ms' AS $$ BEGIN
    PERFORM {s}.statebus_sync();
    INSERT INTO {s}.statebus_files AS f VALUES (its_file, 0)
    ON CONFLICT (id) DO UPDATE SET links = f.links;
    INSERT INTO {s}.statebus_chunks VALUES (its_file, nth, content) ON CONFLICT DO NOTHING;
    PERFORM {s}.statebus_add_link(wanted, its_file);
END $$;
"""

_LINK = """
CREATE OR REPLACE FUNCTION {s}.statebus_link(wanted text, files text[])
RETURNS SETOF text {plpgsql} SET lock_timeout = '50ms' AS $$
DECLARE
    one text;
BEGIN
    PERFORM {s}.statebus_sync();
    files := ARRAY(SELECT id FROM {s}.statebus_files WHERE id = ANY (files) ORDER BY id FOR UPDATE);
    FOR one IN SELECT file FROM {s}.statebus_chunks WHERE file = ANY (files) AND number = 0 LOOP
        PERFORM {s}.statebus_add_link(wanted, one);
        RETURN NEXT one;
    END LOOP;
END $$;
"""

# Removes these sessions' links to these files, or with NULL to any file.
_UNLINK = """
CREATE OR REPLACE FUNCTION {s}.statebus_unlink(ids text[], files text[])
RETURNS void {plpgsql} AS $$ BEGIN
    IF files IS NULL THEN
        files := ARRAY(SELECT file FROM {s}.statebus_links WHERE id = ANY (ids));
    END IF;
    IF cardinality(files) = 0 THEN
        RETURN;
    END IF;
    files := ARRAY(SELECT id FROM {s}.statebus_files WHERE id = ANY (files) ORDER BY id FOR UPDATE);
    WITH gone AS (
        DELETE FROM {s}.statebus_links WHERE id = ANY (ids) AND file = ANY (files) RETURNING file)
    UPDATE {s}.statebus_files SET links = links - lost
    FROM (SELECT file, count(*) AS lost FROM gone GROUP BY file) AS counted
    WHERE id = file AND id = ANY (files);
    WITH gone AS (DELETE FROM {s}.statebus_files WHERE id = ANY (files) AND links <= 0 RETURNING id)
    DELETE FROM {s}.statebus_chunks WHERE file = ANY (ARRAY(SELECT id FROM gone));
END $$;
"""

_SETTLE = """
CREATE OR REPLACE FUNCTION {s}.statebus_settle(wanted text, kept text[], dropped text[], age float8)
RETURNS void {plpgsql} SET lock_timeout = '50ms' AS $$
DECLARE
    files text[] := ARRAY(
        SELECT id FROM {s}.statebus_files WHERE id = ANY (kept || dropped) ORDER BY id FOR UPDATE);
BEGIN
    UPDATE {s}.statebus_links SET loose_since = NULL
    WHERE id = wanted AND file = ANY (kept) AND file = ANY (files);
    PERFORM {s}.statebus_unlink(ARRAY[wanted], ARRAY(
        SELECT file FROM {s}.statebus_links
        WHERE id = wanted AND file = ANY (dropped) AND file = ANY (files)
            AND extract(epoch FROM now() - loose_since) >= age));
END $$;
"""

# A pack takes the place of the one that starts at the same record, which ends no later.
_PUT_PACKS = """
CREATE OR REPLACE FUNCTION {s}.statebus_put_packs(the_key bigint, runs json, packs bytea[])
RETURNS void {plpgsql} SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    n integer := 0;
    run json;
BEGIN
    FOR run IN SELECT * FROM json_array_elements(runs) LOOP
        n := n + 1;
        DELETE FROM {s}.statebus_packs
        WHERE session = the_key AND last BETWEEN (run->>0)::bigint AND (run->>1)::bigint;
        INSERT INTO {s}.statebus_packs VALUES (the_key,
            (run->>0)::bigint, (run->>1)::bigint, (run->>2)::bigint, (run->>3)::bigint, packs[n]);
    END LOOP;
END $$;
"""

# A crash that undoes this loses nothing, so it holds the session's row for no disk or standby.
_PACK = """
CREATE OR REPLACE FUNCTION {s}.statebus_pack(
    wanted text, seen text, runs json, packs bytea[], done_at bigint
) RETURNS boolean {plpgsql} SET lock_timeout = '50ms' AS $$
DECLARE
    the_key bigint;
    the_seq bigint;
    upto bigint := coalesce((runs->-1->>1)::bigint, 0);
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE {s}.statebus_sessions SET version = version + 1, packed = greatest(packed, upto)
    WHERE id = wanted AND key || ' ' || version = seen RETURNING key, seq INTO the_key, the_seq;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM {s}.statebus_put_packs(the_key, runs, packs);
    DELETE FROM {s}.statebus_records
    WHERE session = the_key AND seq BETWEEN (runs->0->>0)::bigint AND upto;
    DELETE FROM {s}.statebus_loose WHERE session = the_key AND the_seq = done_at;
    RETURN true;
END $$;
"""

# The result is that of `statebus_append`, or NULL if the packs were made from an older version.
_REWRITE = """
CREATE OR REPLACE FUNCTION {s}.statebus_rewrite(
    batch json, blobs bytea[], channel text, seen text, runs json, packs bytea[],
    seqs bigint[], records bytea[], files text[], quiet boolean
) RETURNS integer[] {plpgsql}
SET plan_cache_mode = force_generic_plan SET lock_timeout = '150ms' AS $$
DECLARE
    was record;
    one record;
    is_new boolean;
    refused integer[];
BEGIN
    SELECT * INTO was FROM {s}.statebus_sessions WHERE id = batch->0->>'id' FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN ARRAY[0];
    END IF;
    is_new := was.log_id = batch->0->>'log_id' AND was.seq = (batch->0->>'expected')::bigint;
    IF is_new AND was.key || ' ' || was.version <> seen THEN
        RETURN NULL;
    END IF;
    refused := {s}.statebus_append(batch, blobs, channel);
    IF NOT is_new OR cardinality(refused) > 0 THEN
        RETURN refused;
    END IF;
    UPDATE {s}.statebus_sessions SET version = version + 1 WHERE key = was.key;
    IF quiet THEN
        UPDATE {s}.statebus_sessions SET tick = was.tick, updated_at = was.updated_at
        WHERE key = was.key;
        UPDATE {s}.statebus_labels SET tick = was.tick WHERE session = was.key;
    END IF;
    PERFORM {s}.statebus_put_packs(was.key, runs, packs);
    FOR one IN SELECT * FROM unnest(seqs, records) AS pairs (seq, record) LOOP
        UPDATE {s}.statebus_records SET record = one.record
        WHERE session = was.key AND seq = one.seq;
    END LOOP;
    PERFORM {s}.statebus_unlink(ARRAY[was.id], files);
    RETURN refused;
END $$;
"""

FUNCTIONS = plpgsql(_ADD_LINK, _WRITE_CHUNK, _LINK, _UNLINK, _SETTLE, _PUT_PACKS, _PACK, _REWRITE)

WRITE_CHUNK = "SELECT {s}.statebus_write_chunk(%s, %s, %s, %b)"
READ_CHUNK = """
SELECT data FROM {s}.statebus_chunks JOIN {s}.statebus_links USING (file)
WHERE id = %s AND file = %s AND number = %s
"""
LINK = READ_COMMITTED + "SELECT {s}.statebus_link(%s, %s::text[])"
LOOSE_LINKS = """
SELECT id, file FROM {s}.statebus_links
WHERE loose_since <= to_timestamp(greatest(0, extract(epoch FROM now())::float8 - %s))
ORDER BY loose_since LIMIT %s
"""
SETTLE = READ_COMMITTED + "SELECT {s}.statebus_settle(%s, %s::text[], %s::text[], %s)"

# A row for each session that was looked at. The id is NULL unless it is due.
DUE = """
SELECT session, (
    SELECT id FROM {s}.statebus_sessions WHERE key = session
        AND (updated_at <= extract(epoch FROM now())::float8 - %s OR seq - packed >= %s))
FROM {s}.statebus_loose WHERE session > %s ORDER BY session LIMIT %s
"""
LAYOUT = """
SELECT log_id, seq, packed, key || ' ' || version, ARRAY(
    SELECT ARRAY[first, last, size, commit_last] FROM {s}.statebus_packs
    WHERE session = key ORDER BY last)
FROM {s}.statebus_sessions WHERE id = %s
"""
READ_LOOSE = f"""
SELECT seq, writer, commit_id, coalesce(record, '') FROM (
    SELECT *, coalesce(sum(octet_length(record)) OVER earlier, 0) AS bytes_before
    FROM {{s}}.statebus_records
    WHERE session = (SELECT key FROM {{s}}.statebus_sessions WHERE id = %s)
        AND seq BETWEEN %s AND %s
    WINDOW earlier AS (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
) AS sized WHERE bytes_before < {PAGE_BYTES} AND num_nulls(writer, commit_id) = 0 ORDER BY seq
"""
PACK = "SELECT {s}.statebus_pack(%s, %s, %s::json, %b, %s)"
REWRITE = """
SELECT {s}.statebus_rewrite(
    %s::json, %b, '{channel}', %s, %s::json, %b, %s::bigint[], %b, %s::text[], %s)
"""

#: The tables that packing, erasing and deleting leave space in.
RECLAIMED = ("records", "packs", "chunks", "sessions", "loose")
# VACUUM only warns of a table that the user may not work on.
MAY_VACUUM = """
SELECT pg_has_role(relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE') FROM pg_class, pg_database
WHERE pg_class.oid = '{s}.statebus_records'::regclass AND datname = current_database()
"""
