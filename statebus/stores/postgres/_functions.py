"""The functions that run on the server. ``{s}`` stands for the quoted schema.

Each write is one call to a function, so no lock outlives a round trip, and the server keeps the
plans although nothing is prepared. Appends lock sessions in the order of their ids, and expiry
skips what is locked, so there is no deadlock.

Someone else may hold a row for a long time: an administrator, or a worker with a large commit. No
function waits for that. It fails with a lock timeout, and the store decides how to go on.

The functions that a store calls on format 1 keep their arguments and results, so that it goes on
working when another process upgrades the schema.
"""

import math

from statebus.stores._subscribers import expiry_grace

#: The advisory lock that keeps the set of subscribers' names as it is.
NAMES_LOCK = "hashtext('statebus subscribers {name}')"
#: Added to an append's place in the result, if only a pack can tell a repeat from a conflict.
IN_A_PACK = 2**30

# Plans are cached, perhaps while the tables are still tiny, so they are told to use the indexes.
_PLPGSQL = "LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off"

# A commit whose wait for a standby is cancelled succeeds, and only a warning says so.
_SYNC = """
CREATE OR REPLACE FUNCTION {s}.statebus_sync() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF current_setting('client_min_messages') = 'error' THEN
        PERFORM set_config('client_min_messages', 'warning', true);
    END IF;
END $$;
"""

# A repeated commit finds its work done, but the standby may not have that work yet. Only a
# transaction that writes waits for the standby, so this writes a row that no session can have.
_AWAIT_STANDBY = """
CREATE OR REPLACE FUNCTION {s}.statebus_await_standby() RETURNS void {plpgsql} AS $$
DECLARE
    nobody bigint := -txid_current();
BEGIN
    INSERT INTO {s}.statebus_checkpoints (session) VALUES (nobody);
    DELETE FROM {s}.statebus_checkpoints WHERE session = nobody;
END $$;
"""

# The result holds n for each append that conflicts, and -1 - n for each that is reserved. Release
# 1.0 would take the second for success, so its appends, which have no `reserve`, are refused.
# A plan made for one call's values would copy `blobs` and search it from its start for each record.
# An append that is `judged` was looked up in its pack, and is known to be no repeat. Records only
# ever move into packs, so where they are looked for in two statements, the loose ones come first.
_APPEND = """
CREATE OR REPLACE FUNCTION {s}.statebus_append(batch json, blobs bytea[], channel text)
RETURNS integer[] {plpgsql}
SET plan_cache_mode = force_generic_plan SET lock_timeout = '150ms' AS $$
DECLARE
    a record;
    the_key bigint;
    the_tick bigint;
    the_seq bigint;
    the_packed bigint;
    described boolean;
    moment float8 := extract(epoch FROM clock_timestamp());
    stored text[];
    refused integer[] := ARRAY[]::integer[];
BEGIN
    PERFORM {s}.statebus_sync();
    FOR a IN SELECT * FROM json_to_recordset(batch) AS (
        n integer, id text, log_id text, expected bigint, writer bigint, commit_id bigint,
        created_at float8, start integer, size integer, metadata integer, labels text[],
        commit_before bigint, reserve float8, status text, lock_timeout text, judged boolean
    ) ORDER BY id COLLATE "C" LOOP
        IF a.reserve IS NULL THEN
            RAISE 'this store is now in format 2: upgrade statebus on this worker';
        ELSIF a.lock_timeout IS NOT NULL THEN
            PERFORM set_config('lock_timeout', a.lock_timeout, true);
        END IF;
        the_tick := nextval('{s}.statebus_ticks');
        UPDATE {s}.statebus_sessions
        SET seq = seq + a.size, tick = the_tick, updated_at = moment, status = a.status,
            metadata = coalesce(blobs[a.metadata], metadata),
            reserved_for = NULL, reserved_until = NULL
        WHERE id = a.id AND log_id = a.log_id AND seq = a.expected
            AND (reserved_for IS NULL OR reserved_for = a.writer OR reserved_until <= moment)
            AND (a.commit_before IS NULL OR a.commit_before = coalesce((
                SELECT commit_id FROM {s}.statebus_records AS r
                WHERE r.session = key AND r.seq = a.expected), (
                SELECT commit_last FROM {s}.statebus_packs
                WHERE session = key AND last = a.expected), a.commit_before))
        RETURNING key, metadata IS NOT NULL, packed INTO the_key, described, the_packed;
        IF NOT FOUND AND a.expected = 0 THEN
            INSERT INTO {s}.statebus_sessions
                (id, log_id, seq, tick, created_at, updated_at, metadata, status)
            VALUES (
                a.id, a.log_id, a.size, the_tick, a.created_at, moment, blobs[a.metadata], a.status)
            ON CONFLICT (id) DO NOTHING RETURNING key, packed INTO the_key, the_packed;
        END IF;
        IF NOT FOUND THEN
            SELECT key, seq INTO the_key, the_seq FROM {s}.statebus_sessions
            WHERE id = a.id AND log_id = a.log_id;
            IF the_seq = a.expected AND NOT EXISTS (
                SELECT FROM {s}.statebus_records
                WHERE session = the_key AND seq = a.expected AND commit_id <> a.commit_before
                UNION ALL
                SELECT FROM {s}.statebus_packs
                WHERE session = the_key AND last = a.expected AND commit_last <> a.commit_before
            ) THEN
                refused := refused || (-1 - a.n);
            ELSIF EXISTS (
                SELECT FROM {s}.statebus_records
                WHERE session = the_key AND seq = a.expected + 1
                    AND writer = a.writer AND commit_id = a.commit_id
            ) THEN
                PERFORM {s}.statebus_await_standby();
            ELSIF a.judged IS NULL AND EXISTS (
                SELECT FROM {s}.statebus_sessions WHERE key = the_key AND packed > a.expected
            ) THEN
                PERFORM {s}.statebus_await_standby();
                refused := refused || ({in_a_pack} + a.n);
            ELSE
                refused := refused || a.n;
                IF a.reserve > 0 AND the_seq > a.expected THEN
                    UPDATE {s}.statebus_sessions
                    SET reserved_for = a.writer, reserved_until = moment + a.reserve
                    WHERE key = the_key AND (reserved_for IS NULL OR reserved_until <= moment);
                END IF;
            END IF;
            CONTINUE;
        END IF;
        IF a.size = 1 THEN  -- The usual case, and this statement is quicker to start.
            INSERT INTO {s}.statebus_records
            VALUES (the_key, a.expected + 1, a.writer, a.commit_id, blobs[a.start + 1]);
        ELSE
            INSERT INTO {s}.statebus_records
            SELECT the_key, a.expected + i, a.writer, a.commit_id, blobs[a.start + i]
            FROM generate_series(1, a.size) AS i;
        END IF;
        IF the_packed = a.expected THEN
            INSERT INTO {s}.statebus_loose VALUES (the_key) ON CONFLICT DO NOTHING;
        END IF;
        IF a.metadata IS NOT NULL THEN
            DELETE FROM {s}.statebus_labels WHERE session = the_key;
            INSERT INTO {s}.statebus_labels SELECT DISTINCT the_key, the_tick, unnest(a.labels);
        ELSIF described THEN
            UPDATE {s}.statebus_labels SET tick = the_tick WHERE session = the_key;
        END IF;
        stored := stored || a.id;
    END LOOP;
    PERFORM pg_notify(channel, one) FROM unnest(stored) AS one;
    RETURN refused;
END $$;
""".replace("{in_a_pack}", str(IN_A_PACK))

# For a batch that meets a lock. Each append can fail alone, at the price of a subtransaction. They
# share one short wait, and those that the caller has already found locked do not wait at all.
_APPEND_EACH = """
CREATE OR REPLACE FUNCTION {s}.statebus_append_each(
    batch json, blobs bytea[], channel text, found_locked integer[],
    OUT refused integer[], OUT locked integer[]
) {plpgsql} SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    a jsonb;
    n integer;
    began timestamptz;
    patience float8 := 150;
BEGIN
    refused := ARRAY[]::integer[];
    locked := ARRAY[]::integer[];
    FOR a IN SELECT * FROM json_array_elements(batch) AS one ORDER BY one->>'id' COLLATE "C" LOOP
        n := a->>'n';
        a := a || jsonb_build_object('lock_timeout',
            CASE WHEN n = ANY (found_locked) THEN 1 ELSE greatest(1, patience)::integer END);
        began := clock_timestamp();
        BEGIN
            refused := refused || {s}.statebus_append(json_build_array(a), blobs, channel);
        EXCEPTION WHEN lock_not_available THEN
            locked := locked || n;
            patience := patience - 1000 * extract(epoch FROM clock_timestamp() - began);
        END;
    END LOOP;
END $$;
"""

# A row for each range in turn, until they add up to a full page. A large record is kept apart from
# its row, and is fetched only if it goes into the result. Packs come whole, each with two
# `bounds`: its first seq and its last. The store cuts them to the page.
_PAGES = """
CREATE OR REPLACE FUNCTION {s}.statebus_pages(ranges json, page_bytes bigint) RETURNS TABLE (
    its_log text, head bigint, commit_before bigint, commit_last bigint,
    seqs bigint[], records bytea[], bounds bigint[], packs bytea[]
) STABLE {plpgsql} SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    wanted text;
    low bigint;
    high bigint;
    r record;
    p record;
    bytes bigint;
    total bigint := 0;
BEGIN
    FOR wanted, low, high IN SELECT a->>0, a->>1, a->>2 FROM json_array_elements(ranges) AS a LOOP
        commit_before := NULL;
        seqs := NULL;
        records := NULL;
        bounds := NULL;
        packs := NULL;
        bytes := 0;
        FOR r IN SELECT s.key, s.log_id, s.seq AS last_seq, s.packed, one.*
            FROM {s}.statebus_sessions AS s LEFT JOIN LATERAL (
                SELECT seq, commit_id, record FROM {s}.statebus_records
                WHERE session = s.key AND seq BETWEEN low - 1 AND high ORDER BY seq) AS one ON true
            WHERE s.id = wanted
        LOOP
            IF r.seq >= low THEN
                seqs := array_append(seqs, r.seq);
                records := array_append(records, coalesce(r.record, ''));
                bytes := bytes + coalesce(octet_length(r.record), 0);
                EXIT WHEN bytes >= page_bytes;
            ELSE
                commit_before := r.commit_id;
            END IF;
        END LOOP;
        its_log := r.log_id;
        head := r.last_seq;
        commit_last := CASE WHEN r.seq >= low THEN r.commit_id END;
        total := total + bytes;
        IF r.packed >= greatest(low - 1, 1) THEN
            bytes := 0;
            FOR p IN SELECT * FROM {s}.statebus_packs
                WHERE session = r.key AND last >= low - 1 ORDER BY last
            LOOP
                EXIT WHEN p.first > high;
                IF p.last < low THEN
                    commit_before := p.commit_last;
                    CONTINUE;
                END IF;
                bounds := bounds || ARRAY[p.first, p.last];
                packs := array_append(packs, coalesce(p.data, ''));
                total := total + p.size;
                bytes := bytes + CASE WHEN p.first >= low THEN p.size ELSE 0 END;
                EXIT WHEN bytes >= page_bytes;
            END LOOP;
        END IF;
        RETURN NEXT;
        EXIT WHEN total >= page_bytes;
    END LOOP;
END $$;
"""

# The search goes through the index of the status or of a label, whichever holds fewest sessions.
# The status is compared as a range, so that no other index gives the order that is asked for.
_LIST = """
CREATE OR REPLACE FUNCTION {s}.statebus_list(below bigint, most bigint, labels text[], wanted text)
RETURNS SETOF {s}.statebus_sessions STABLE {plpgsql} SET enable_sort = off AS $$
DECLARE
    rarest text := labels[1];
    fewest bigint;
BEGIN
    IF rarest IS NULL AND wanted IS NULL THEN
        RETURN QUERY SELECT * FROM {s}.statebus_sessions
        WHERE tick < below ORDER BY tick DESC LIMIT most;
        RETURN;
    END IF;
    IF cardinality(labels) + num_nonnulls(wanted) > 1 THEN
        SELECT one, (SELECT count(*) FROM (
            SELECT FROM {s}.statebus_labels WHERE label = one ORDER BY tick LIMIT 1000) AS few)
        INTO rarest, fewest FROM unnest(labels) AS one ORDER BY 2;
    END IF;
    IF wanted IS NOT NULL AND (rarest IS NULL OR fewest > (SELECT count(*) FROM (
        SELECT FROM {s}.statebus_sessions WHERE coalesce(status, '') IN (wanted, '') LIMIT 1000
    ) AS few)) THEN
        RETURN QUERY SELECT found.* FROM unnest(ARRAY[wanted, '']) AS one, LATERAL (
            SELECT * FROM {s}.statebus_sessions AS s
            WHERE (coalesce(status, ''), tick) < (one, below) AND coalesce(status, '') >= one
                AND (rarest IS NULL OR labels <@ ARRAY(
                    SELECT label FROM {s}.statebus_labels WHERE session = s.key))
            ORDER BY coalesce(status, '') DESC, tick DESC LIMIT most) AS found
        ORDER BY tick DESC LIMIT most;
        RETURN;
    END IF;
    RETURN QUERY SELECT s.* FROM {s}.statebus_labels AS l,
        LATERAL (SELECT * FROM {s}.statebus_sessions WHERE key = l.session LIMIT 1) AS s
    WHERE l.label = rarest AND l.tick < below AND coalesce(s.status = wanted, true)
        AND (cardinality(labels) = 1 OR labels <@ ARRAY(
            SELECT label FROM {s}.statebus_labels WHERE session = l.session))
    ORDER BY l.tick DESC LIMIT most;
END $$;
CREATE OR REPLACE FUNCTION {s}.statebus_list(below bigint, most bigint, labels text[])
RETURNS SETOF {s}.statebus_sessions STABLE LANGUAGE plpgsql AS $$ BEGIN
    RETURN QUERY SELECT * FROM {s}.statebus_list(below, most, labels, NULL);
END $$;
"""

# Release 1.0 deletes through the form without a reason, so it too leaves removals.
_REMOVE = f"""
CREATE OR REPLACE FUNCTION {{s}}.statebus_remove(ids text[], channel text, why text)
RETURNS text[] {{plpgsql}} AS $$
DECLARE
    keys bigint[];
    logs text[];
    heads bigint[];
    who bigint;
    asked text[] := ids;
BEGIN
    PERFORM {{s}}.statebus_sync(), pg_advisory_xact_lock_shared({NAMES_LOCK});
    WITH gone AS (DELETE FROM {{s}}.statebus_sessions WHERE id = ANY (ids) RETURNING *)
    SELECT array_agg(key), array_agg(id), array_agg(log_id), array_agg(seq)
    INTO keys, ids, logs, heads FROM gone;
    FOR who IN SELECT key FROM {{s}}.statebus_subscribers LOOP
        WITH place AS (
            DELETE FROM {{s}}.statebus_places WHERE subscriber = who AND session = ANY (keys)
            RETURNING session, seq)
        INSERT INTO {{s}}.statebus_removals (subscriber, id, log_id, seq, head, reason)
        SELECT who, id, log_id, coalesce(seq, 0), head, why
        FROM unnest(keys, ids, logs, heads) AS gone (session, id, log_id, head)
        LEFT JOIN place USING (session);
    END LOOP;
    DELETE FROM {{s}}.statebus_records WHERE session = ANY (keys);
    DELETE FROM {{s}}.statebus_labels WHERE session = ANY (keys);
    DELETE FROM {{s}}.statebus_checkpoints WHERE session = ANY (keys);
    DELETE FROM {{s}}.statebus_packs WHERE session = ANY (keys);
    DELETE FROM {{s}}.statebus_loose WHERE session = ANY (keys);
    PERFORM {{s}}.statebus_unlink(asked, NULL);
    PERFORM pg_notify(channel, one) FROM unnest(ids) AS one;
    RETURN coalesce(ids, ARRAY[]::text[]);
END $$;
CREATE OR REPLACE FUNCTION {{s}}.statebus_remove(ids text[], channel text)
RETURNS text[] LANGUAGE plpgsql AS $$ BEGIN
    RETURN {{s}}.statebus_remove(ids, channel, 'deleted');
END $$;
"""

_DELETE = """
CREATE OR REPLACE FUNCTION {s}.statebus_delete(wanted text, channel text)
RETURNS boolean {plpgsql} SET lock_timeout = '50ms' AS $$ BEGIN
    DELETE FROM {s}.statebus_leases WHERE id = wanted;
    IF cardinality({s}.statebus_remove(ARRAY[wanted], channel)) > 0 THEN
        RETURN true;
    END IF;
    PERFORM {s}.statebus_await_standby();
    RETURN false;
END $$;
"""

# A session that is spared for a subscriber does not count towards `most`. One that is too young
# does, which ends the search.
_EXPIRE = f"""
CREATE OR REPLACE FUNCTION {{s}}.statebus_expire(idle float8, most bigint, channel text)
RETURNS text[] {{plpgsql}} SET lock_timeout = '50ms' AS $$
DECLARE
    cutoff float8 := extract(epoch FROM now()) - idle;
    grace float8 := least(greatest(idle, {expiry_grace(0)}), {expiry_grace(math.inf)});
    names bigint[] := ARRAY(SELECT key FROM {{s}}.statebus_subscribers);
BEGIN
    DELETE FROM {{s}}.statebus_leases WHERE id IN (
        SELECT id FROM {{s}}.statebus_leases WHERE until <= now() FOR UPDATE SKIP LOCKED);
    RETURN {{s}}.statebus_remove(ARRAY(
        SELECT id FROM {{s}}.statebus_sessions
        WHERE updated_at <= cutoff AND key = ANY (ARRAY(
            SELECT key FROM {{s}}.statebus_sessions AS s
            WHERE NOT EXISTS (SELECT FROM {{s}}.statebus_leases WHERE id = s.id)
                AND (updated_at > cutoff OR updated_at <= cutoff - grace OR cardinality(names) = (
                    SELECT count(*) FROM {{s}}.statebus_places AS p
                    WHERE subscriber = ANY (names) AND session = s.key AND p.seq >= s.seq))
            ORDER BY tick LIMIT most))
        FOR UPDATE SKIP LOCKED), channel, 'expired');
END $$;
"""


def plpgsql(*functions: str) -> tuple[str, ...]:
    """Fill in the language and the settings that the functions share."""
    return tuple(text.replace("{plpgsql}", _PLPGSQL) for text in functions)


FUNCTIONS = plpgsql(
    _SYNC, _AWAIT_STANDBY, _APPEND, _APPEND_EACH, _PAGES, _LIST, _REMOVE, _DELETE, _EXPIRE
)
