"""The schema and the statements. ``{s}`` stands for the quoted schema.

Each write is one call to a function, so no lock outlives a round trip, and the server keeps the
plans although nothing is prepared. Appends lock sessions in the order of their ids, and expiry
skips what is locked, so there is no deadlock.
"""

from statebus.stores._base import FORMAT_VERSION

# Plans are cached, perhaps while the tables are still tiny, so they are told to use the indexes.
_PLPGSQL = "LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off"

_TABLES = f"""
CREATE TABLE {{s}}.statebus_meta (format integer NOT NULL);
INSERT INTO {{s}}.statebus_meta VALUES ({FORMAT_VERSION});
CREATE SEQUENCE {{s}}.statebus_ticks;
CREATE TABLE {{s}}.statebus_sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    log_id text NOT NULL, seq bigint NOT NULL, tick bigint NOT NULL,
    created_at float8 NOT NULL, updated_at float8 NOT NULL, metadata bytea);
CREATE INDEX ON {{s}}.statebus_sessions (tick);
CREATE TABLE {{s}}.statebus_records (
    session bigint, seq bigint, writer bigint, commit_id bigint, record bytea,
    PRIMARY KEY (session, seq));
CREATE TABLE {{s}}.statebus_labels (
    session bigint, tick bigint NOT NULL, label text COLLATE "C", PRIMARY KEY (session, label));
CREATE INDEX ON {{s}}.statebus_labels (label, tick);
CREATE TABLE {{s}}.statebus_checkpoints (session bigint PRIMARY KEY, data bytea);
CREATE TABLE {{s}}.statebus_leases (
    id text COLLATE "C" PRIMARY KEY, owner text NOT NULL, until timestamptz NOT NULL);
ALTER TABLE {{s}}.statebus_meta REPLICA IDENTITY FULL;
"""

_FUNCTIONS = """
CREATE FUNCTION {s}.statebus_sync() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

CREATE FUNCTION {s}.statebus_append(batch json, blobs bytea[], channel text)
RETURNS integer[] {plpgsql} AS $$
DECLARE
    a record;
    the_key bigint;
    the_tick bigint;
    described boolean;
    moment float8 := extract(epoch FROM clock_timestamp());
    conflicts integer[] := ARRAY[]::integer[];
BEGIN
    PERFORM {s}.statebus_sync();
    FOR a IN SELECT * FROM json_to_recordset(batch) AS (
        n integer, id text, log_id text, expected bigint, writer bigint, commit_id bigint,
        created_at float8, start integer, size integer, metadata integer, labels text[]
    ) ORDER BY id COLLATE "C" LOOP
        the_tick := nextval('{s}.statebus_ticks');
        UPDATE {s}.statebus_sessions
        SET seq = seq + a.size, tick = the_tick, updated_at = moment,
            metadata = coalesce(blobs[a.metadata], metadata)
        WHERE id = a.id AND log_id = a.log_id AND seq = a.expected
        RETURNING key, metadata IS NOT NULL INTO the_key, described;
        IF NOT FOUND AND a.expected = 0 THEN
            INSERT INTO {s}.statebus_sessions
                (id, log_id, seq, tick, created_at, updated_at, metadata)
            VALUES (a.id, a.log_id, a.size, the_tick, a.created_at, moment, blobs[a.metadata])
            ON CONFLICT (id) DO NOTHING RETURNING key INTO the_key;
        END IF;
        IF NOT FOUND THEN
            PERFORM FROM {s}.statebus_records
            WHERE seq = a.expected + 1 AND writer = a.writer AND commit_id = a.commit_id
                AND session = (
                    SELECT key FROM {s}.statebus_sessions WHERE id = a.id AND log_id = a.log_id);
            IF NOT FOUND THEN
                conflicts := conflicts || a.n;
            END IF;
            CONTINUE;
        END IF;
        INSERT INTO {s}.statebus_records
        SELECT the_key, a.expected + i, a.writer, a.commit_id, blobs[a.start + i]
        FROM generate_series(1, a.size) AS i;
        IF a.metadata IS NOT NULL THEN
            DELETE FROM {s}.statebus_labels WHERE session = the_key;
            INSERT INTO {s}.statebus_labels SELECT DISTINCT the_key, the_tick, unnest(a.labels);
        ELSIF described THEN
            UPDATE {s}.statebus_labels SET tick = the_tick WHERE session = the_key;
        END IF;
        PERFORM pg_notify(channel, a.id);
    END LOOP;
    RETURN conflicts;
END $$;

CREATE FUNCTION {s}.statebus_read(wanted text, low bigint, high bigint)
RETURNS TABLE (its_log text, head bigint, its_seq bigint, its_record bytea)
STABLE ROWS 10 {plpgsql} AS $$ BEGIN
    RETURN QUERY SELECT s.log_id, s.seq, r.seq, coalesce(r.record, '')
    FROM {s}.statebus_sessions AS s
    LEFT JOIN LATERAL (
        SELECT seq, record FROM {s}.statebus_records
        WHERE session = s.key AND seq BETWEEN low AND high ORDER BY seq) AS r ON true
    WHERE s.id = wanted ORDER BY r.seq;
END $$;

CREATE FUNCTION {s}.statebus_list(below bigint, most bigint, labels text[])
RETURNS SETOF {s}.statebus_sessions STABLE {plpgsql} SET enable_sort = off AS $$
DECLARE
    rarest text := labels[1];
BEGIN
    IF rarest IS NULL THEN
        RETURN QUERY SELECT * FROM {s}.statebus_sessions
        WHERE tick < below ORDER BY tick DESC LIMIT most;
        RETURN;
    END IF;
    IF cardinality(labels) > 1 THEN
        SELECT one INTO rarest FROM unnest(labels) AS one ORDER BY (SELECT count(*) FROM (
            SELECT FROM {s}.statebus_labels WHERE label = one ORDER BY tick LIMIT 1000) AS few);
    END IF;
    RETURN QUERY SELECT s.* FROM {s}.statebus_labels AS l,
        LATERAL (SELECT * FROM {s}.statebus_sessions WHERE key = l.session LIMIT 1) AS s
    WHERE l.label = rarest AND l.tick < below AND (cardinality(labels) = 1 OR labels <@ ARRAY(
        SELECT label FROM {s}.statebus_labels WHERE session = l.session))
    ORDER BY l.tick DESC LIMIT most;
END $$;

CREATE FUNCTION {s}.statebus_remove(ids text[], channel text) RETURNS text[] {plpgsql} AS $$
DECLARE
    keys bigint[];
BEGIN
    PERFORM {s}.statebus_sync();
    WITH gone AS (DELETE FROM {s}.statebus_sessions WHERE id = ANY (ids) RETURNING key, id)
    SELECT array_agg(key), array_agg(id) INTO keys, ids FROM gone;
    DELETE FROM {s}.statebus_records WHERE session = ANY (keys);
    DELETE FROM {s}.statebus_labels WHERE session = ANY (keys);
    DELETE FROM {s}.statebus_checkpoints WHERE session = ANY (keys);
    PERFORM pg_notify(channel, one) FROM unnest(ids) AS one;
    RETURN coalesce(ids, ARRAY[]::text[]);
END $$;

CREATE FUNCTION {s}.statebus_expire(idle float8, most bigint, channel text)
RETURNS text[] {plpgsql} AS $$ BEGIN
    DELETE FROM {s}.statebus_leases WHERE id IN (
        SELECT id FROM {s}.statebus_leases WHERE until <= now() FOR UPDATE SKIP LOCKED);
    RETURN {s}.statebus_remove(ARRAY(
        SELECT id FROM {s}.statebus_sessions
        WHERE updated_at <= extract(epoch FROM now()) - idle AND key = ANY (ARRAY(
            SELECT key FROM {s}.statebus_sessions AS s
            WHERE NOT EXISTS (SELECT FROM {s}.statebus_leases WHERE id = s.id)
            ORDER BY tick LIMIT most))
        FOR UPDATE SKIP LOCKED), channel);
END $$;
""".replace("{plpgsql}", _PLPGSQL)

# CREATE SCHEMA IF NOT EXISTS would want the right to create one even when it exists.
CREATE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtext('statebus {{name}}'));
DO $create$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{{name}}') THEN
        CREATE SCHEMA {{s}};
    END IF;
    IF NOT EXISTS (
        SELECT FROM pg_tables WHERE schemaname = '{{name}}' AND tablename = 'statebus_meta'
    ) THEN
        {_TABLES}
        {_FUNCTIONS}
    END IF;
END $create$
"""

INSPECT = """
SELECT current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = '{name}' AND tablename = 'statebus_meta')
"""
FORMAT = "SELECT max(format) FROM {s}.statebus_meta"
APPEND = "SELECT {s}.statebus_append(%s::json, %b::bytea[], '{channel}')"
READ = """
SELECT wanted.n, page.* FROM json_array_elements(%s::json) WITH ORDINALITY AS wanted (r, n),
    LATERAL {s}.statebus_read(r->>0, (r->>1)::bigint, (r->>2)::bigint) AS page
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
WRITE_CHECKPOINT = """
INSERT INTO {s}.statebus_checkpoints
SELECT key, %b FROM {s}.statebus_sessions WHERE id = %s AND log_id = %s FOR KEY SHARE
ON CONFLICT (session) DO UPDATE SET data = excluded.data
"""
LEASE = """
INSERT INTO {s}.statebus_leases AS held VALUES (%s, %s, now() + make_interval(secs => %s))
ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, until = excluded.until
WHERE held.owner = excluded.owner OR held.until <= now() RETURNING true
"""
RELEASE = "DELETE FROM {s}.statebus_leases WHERE id = %s AND owner = %s"
_LISTING = "SELECT id, log_id, seq, created_at, updated_at, metadata, tick::text"
DESCRIBE = _LISTING + " FROM {s}.statebus_sessions WHERE id = %s"
LIST = _LISTING + " FROM {s}.statebus_list(%s, %s, %s::text[])"
DELETE = """
WITH lease AS (DELETE FROM {s}.statebus_leases WHERE id = %s)
SELECT {s}.statebus_remove(ARRAY[%s::text], '{channel}')
"""
EXPIRE = "SELECT {s}.statebus_expire(%s, %s, '{channel}')"
