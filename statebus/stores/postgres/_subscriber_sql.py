"""The tables, functions and statements that keep subscribers. ``{s}`` is the quoted schema.

Three locks keep a deletion from missing a place or a name, and none of them holds up an append:

- Deletions share an advisory lock, which adding or removing a name takes for itself.
- Moving a place locks its row, which a deletion must remove. Making a new one takes a key-share
  lock on the session's row instead.
- Either takes a key-share lock on the name's row, so that removing the name waits for it.

What was committed during the wait for a lock must then be seen, so each of these writes is sent
with `READ_COMMITTED`. A crash may undo `ATTEND` and `ADVANCE`, which wait for no disk or standby.
"""

from statebus.stores.postgres._functions import NAMES_LOCK, plpgsql
from statebus.stores.postgres._sql import READ_COMMITTED

TABLES = """
CREATE TABLE {s}.statebus_subscribers (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text COLLATE "C" NOT NULL UNIQUE,
    seen float8 NOT NULL, revision bigint NOT NULL, workers jsonb NOT NULL);
CREATE TABLE {s}.statebus_places (
    subscriber bigint, session bigint, seq bigint NOT NULL, parked text,
    PRIMARY KEY (subscriber, session)) WITH (fillfactor = 80);
CREATE TABLE {s}.statebus_removals (
    subscriber bigint, number bigint GENERATED ALWAYS AS IDENTITY, id text COLLATE "C" NOT NULL,
    log_id text NOT NULL, seq bigint NOT NULL, head bigint NOT NULL, parked text,
    reason text NOT NULL, PRIMARY KEY (subscriber, number));
CREATE INDEX ON {s}.statebus_removals (subscriber, id);
"""

_NOW = "extract(epoch FROM now())::float8"

# Every worker calls this as it starts, so a name that is there takes no lock.
_ADD = f"""
CREATE OR REPLACE FUNCTION {{s}}.statebus_add_subscriber(wanted text, skip_past boolean)
RETURNS void {{plpgsql}} SET lock_timeout = '500ms' AS $$
DECLARE
    who bigint;
BEGIN
    IF EXISTS (SELECT FROM {{s}}.statebus_subscribers WHERE name = wanted) THEN
        RETURN;
    END IF;
    PERFORM {{s}}.statebus_sync(), pg_advisory_xact_lock({NAMES_LOCK});
    INSERT INTO {{s}}.statebus_subscribers (name, seen, revision, workers)
    VALUES (wanted, {_NOW}, 0, jsonb_build_object())
    ON CONFLICT (name) DO NOTHING RETURNING key INTO who;
    IF FOUND AND skip_past THEN
        INSERT INTO {{s}}.statebus_places
        SELECT who, key, seq FROM {{s}}.statebus_sessions ORDER BY key;
    END IF;
END $$;
"""

_REMOVE = f"""
CREATE OR REPLACE FUNCTION {{s}}.statebus_remove_subscriber(wanted text)
RETURNS boolean {{plpgsql}} SET lock_timeout = '500ms' AS $$
DECLARE
    who bigint;
BEGIN
    PERFORM {{s}}.statebus_sync(), pg_advisory_xact_lock({NAMES_LOCK});
    DELETE FROM {{s}}.statebus_subscribers WHERE name = wanted RETURNING key INTO who;
    DELETE FROM {{s}}.statebus_places WHERE subscriber = who;
    DELETE FROM {{s}}.statebus_removals WHERE subscriber = who;
    RETURN who IS NOT NULL;
END $$;
"""

# `workers` maps each worker to the time until which it counts as live.
_ATTEND = f"""
CREATE OR REPLACE FUNCTION {{s}}.statebus_attend(wanted text, worker text, seconds float8)
RETURNS SETOF {{s}}.statebus_subscribers {{plpgsql}} SET lock_timeout = '50ms' AS $$ BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    RETURN QUERY UPDATE {{s}}.statebus_subscribers SET seen = {_NOW}, workers = (
        SELECT coalesce(jsonb_object_agg(one, till), jsonb_build_object())
        FROM jsonb_each(workers || jsonb_build_object(worker, {_NOW} + seconds)) AS w (one, till)
        WHERE till::float8 > {_NOW})
    WHERE name = wanted RETURNING *;
END $$;
"""

# Each subquery has a LIMIT or an OFFSET, which keeps the planner to one index probe for each id.
_PROGRESS = """
CREATE OR REPLACE FUNCTION {s}.statebus_progress(wanted text, ids json) RETURNS TABLE (
    its_id text, its_log text, handled bigint, last_seq bigint, error text, why text, nth bigint
) STABLE {plpgsql} SET plan_cache_mode = force_generic_plan AS $$ BEGIN
    RETURN QUERY SELECT one.* FROM {s}.statebus_subscribers AS who,
        json_array_elements_text(ids) AS asked, LATERAL (
            (SELECT id, log_id, seq, head, parked, reason, number FROM {s}.statebus_removals
            WHERE subscriber = who.key AND id = asked OFFSET 0)
            UNION ALL
            (SELECT s.id, s.log_id, coalesce(p.seq, 0), s.seq, p.parked, '', 0
            FROM {s}.statebus_sessions AS s LEFT JOIN LATERAL (
                SELECT * FROM {s}.statebus_places
                WHERE subscriber = who.key AND session = s.key LIMIT 1) AS p ON true
            WHERE s.id = asked LIMIT 1)) AS one
    WHERE who.name = wanted;
END $$;
"""

# A session keeps its key however it is written to. A full page ends with a row that has only the
# key to go on from.
_BACKLOG = """
CREATE OR REPLACE FUNCTION {s}.statebus_backlog(wanted text, above bigint, most bigint)
RETURNS TABLE (
    its_key bigint, its_id text, its_log text, handled bigint, last_seq bigint, error text
) STABLE {plpgsql} SET plan_cache_mode = force_generic_plan AS $$ BEGIN
    RETURN QUERY WITH page AS (
        SELECT s.key, s.id, s.log_id, coalesce(p.seq, 0) AS seq, s.seq AS head, p.parked
        FROM {s}.statebus_subscribers AS who, LATERAL (
            SELECT key, id, log_id, seq FROM {s}.statebus_sessions
            WHERE key > above ORDER BY key LIMIT most) AS s
        LEFT JOIN LATERAL (
            SELECT * FROM {s}.statebus_places
            WHERE subscriber = who.key AND session = s.key LIMIT 1) AS p ON true
        WHERE who.name = wanted)
    SELECT * FROM page WHERE seq < head
    UNION ALL
    SELECT max(key), NULL, NULL, NULL, NULL, NULL FROM page HAVING count(*) = most;
END $$;
"""

# Places are locked in the order of their ids, so that two workers do not wait for each other.
_ADVANCE = """
CREATE OR REPLACE FUNCTION {s}.statebus_advance(wanted text, changes json, revise boolean)
RETURNS integer[] {plpgsql}
SET plan_cache_mode = force_generic_plan SET lock_timeout = '50ms' AS $$
DECLARE
    c record;
    who bigint;
    made integer[] := ARRAY[]::integer[];
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    SELECT key INTO who FROM {s}.statebus_subscribers WHERE name = wanted FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN made;
    END IF;
    FOR c IN SELECT * FROM json_to_recordset(changes) AS (
        n integer, id text, log_id text, removal bigint,
        seq bigint, parked text, new_seq bigint, new_parked text
    ) ORDER BY id COLLATE "C", n LOOP
        IF c.removal = 0 THEN
            UPDATE {s}.statebus_places SET seq = c.new_seq, parked = c.new_parked
            WHERE subscriber = who AND seq = c.seq AND parked IS NOT DISTINCT FROM c.parked
                AND session = (
                    SELECT key FROM {s}.statebus_sessions WHERE id = c.id AND log_id = c.log_id);
            IF NOT FOUND AND c.seq = 0 AND c.parked IS NULL THEN
                INSERT INTO {s}.statebus_places
                SELECT who, key, c.new_seq, c.new_parked FROM {s}.statebus_sessions
                WHERE id = c.id AND log_id = c.log_id FOR KEY SHARE ON CONFLICT DO NOTHING;
            END IF;
        ELSIF c.new_seq IS NULL THEN
            DELETE FROM {s}.statebus_removals
            WHERE subscriber = who AND number = c.removal AND log_id = c.log_id
                AND seq = c.seq AND parked IS NOT DISTINCT FROM c.parked;
        ELSE
            UPDATE {s}.statebus_removals SET seq = c.new_seq, parked = c.new_parked
            WHERE subscriber = who AND number = c.removal AND log_id = c.log_id
                AND seq = c.seq AND parked IS NOT DISTINCT FROM c.parked;
        END IF;
        IF FOUND THEN
            made := made || c.n;
        END IF;
    END LOOP;
    IF revise THEN
        UPDATE {s}.statebus_subscribers SET revision = revision + 1 WHERE key = who;
    END IF;
    RETURN made;
END $$;
"""

FUNCTIONS = plpgsql(_ADD, _REMOVE, _ATTEND, _PROGRESS, _BACKLOG, _ADVANCE)

_ROSTERS = f"""
SELECT name, ARRAY(
    SELECT one FROM jsonb_each(workers) AS w (one, till) WHERE till::float8 > {_NOW}
    ORDER BY one COLLATE "C"), greatest(0, {_NOW} - seen), revision FROM
"""
ADD = READ_COMMITTED + "SELECT {s}.statebus_add_subscriber(%s, %s)"
REMOVE = READ_COMMITTED + "SELECT {s}.statebus_remove_subscriber(%s)"
ROSTERS = _ROSTERS + "{s}.statebus_subscribers"
ATTEND = READ_COMMITTED + _ROSTERS + "{s}.statebus_attend(%s, %s, %s)"
PROGRESS = "SELECT * FROM {s}.statebus_progress(%s, %s::json)"
BACKLOG = "SELECT * FROM {s}.statebus_backlog(%s, %s, %s)"
REMOVALS = """
SELECT id, log_id, seq, head, parked, reason, number FROM {s}.statebus_removals
WHERE subscriber = (SELECT key FROM {s}.statebus_subscribers WHERE name = %s) AND number > %s
ORDER BY number LIMIT %s
"""
ADVANCE = READ_COMMITTED + "SELECT {s}.statebus_advance(%s, %s::json, %s)"
