"""The tables, and the one statement that creates or upgrades a store.

A new store starts with the tables of format 1 and is upgraded like any other, so the two cannot
differ. The statement is a single transaction, and workers that start together take turns at it.
"""

from statebus.stores.postgres import _content_sql, _subscriber_sql
from statebus.stores.postgres._functions import FUNCTIONS

_FORMAT_1 = """
CREATE TABLE {s}.statebus_meta (format integer NOT NULL);
INSERT INTO {s}.statebus_meta VALUES (1);
CREATE SEQUENCE {s}.statebus_ticks;
CREATE TABLE {s}.statebus_sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    log_id text NOT NULL, seq bigint NOT NULL, tick bigint NOT NULL,
    created_at float8 NOT NULL, updated_at float8 NOT NULL, metadata bytea);
CREATE INDEX ON {s}.statebus_sessions (tick);
CREATE TABLE {s}.statebus_records (
    session bigint, seq bigint, writer bigint, commit_id bigint, record bytea,
    PRIMARY KEY (session, seq));
CREATE TABLE {s}.statebus_labels (
    session bigint, tick bigint NOT NULL, label text COLLATE "C", PRIMARY KEY (session, label));
CREATE INDEX ON {s}.statebus_labels (label, tick);
CREATE TABLE {s}.statebus_checkpoints (session bigint PRIMARY KEY, data bytea);
CREATE TABLE {s}.statebus_leases (
    id text COLLATE "C" PRIMARY KEY, owner text NOT NULL, until timestamptz NOT NULL);
ALTER TABLE {s}.statebus_meta REPLICA IDENTITY FULL;
"""

# Tables are to be like statebus_sessions, and functions like statebus_append.
_OBJECTS = """
SELECT 'TABLE' AS kind, oid, oid::regclass::text AS title,
    relname = 'statebus_sessions' AS is_model, relowner AS owner,
    coalesce(relacl, acldefault('r', relowner)) AS acl
FROM pg_class WHERE relnamespace = '{s}'::regnamespace AND relkind = 'r' AND relname ~ '^statebus_'
UNION ALL
SELECT 'FUNCTION', oid, oid::regprocedure::text, proname = 'statebus_append',
    proowner, coalesce(proacl, acldefault('f', proowner))
FROM pg_proc WHERE pronamespace = '{s}'::regnamespace AND proname ~ '^statebus_'
"""
_GRANTEE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"

# An administrator may upgrade a store that another role owns and others use. What the upgrade made
# gets the owner and the grants of what was there, in place of the administrator's defaults.
_INHERIT_RIGHTS = f"""
FOR made IN WITH one AS ({_OBJECTS})
    SELECT one.*, model.owner AS model_owner, model.acl AS model_acl
    FROM one JOIN one AS model ON model.kind = one.kind AND model.is_model
    WHERE one.oid <> ALL (inherited) AND (one.owner <> model.owner OR one.acl <> model.acl)
LOOP
    FOR step IN
        SELECT format('REVOKE ALL ON %s %s FROM %s', made.kind, made.title, {_GRANTEE})
        FROM aclexplode(made.acl) WHERE grantee <> made.owner
    LOOP
        EXECUTE step;
    END LOOP;
    EXECUTE format('ALTER %s %s OWNER TO %s', made.kind, made.title, made.model_owner::regrole);
    FOR step IN
        SELECT format('GRANT %s ON %s %s TO %s %s', privilege_type, made.kind, made.title,
            {_GRANTEE}, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM aclexplode(made.model_acl)
    LOOP
        EXECUTE step;
    END LOOP;
END LOOP;
"""

#: The steps from format 1 to format 2, in order. None may rewrite a row, or read a record.
_TO_FORMAT_2 = (
    """
    ALTER TABLE {s}.statebus_sessions
        ADD COLUMN reserved_for bigint, ADD COLUMN reserved_until float8,
        ADD COLUMN status text COLLATE "C";
    CREATE INDEX statebus_sessions_status_tick_idx
        ON {s}.statebus_sessions (coalesce(status, ''), tick);
    """,
    "DROP FUNCTION IF EXISTS {s}.statebus_read;",
    _subscriber_sql.TABLES,
    *_subscriber_sql.FUNCTIONS,
    _content_sql.TABLES,
    *_content_sql.FUNCTIONS,
    *FUNCTIONS,
    _INHERIT_RIGHTS,
    "UPDATE {s}.statebus_meta SET format = 2;",
)

# CREATE SCHEMA IF NOT EXISTS would want the right to create one even when it exists. The wait for
# a table's lock is short because other users of the table queue behind it, but is longer than the
# second after which autovacuum gives way.
UPGRADE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtext('statebus {{name}}'));
SET LOCAL lock_timeout = '1500ms';
DO $upgrade$
DECLARE
    inherited oid[];
    made record;
    step text;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{{name}}') THEN
        CREATE SCHEMA {{s}};
    END IF;
    IF NOT EXISTS (
        SELECT FROM pg_tables WHERE schemaname = '{{name}}' AND tablename = 'statebus_meta'
    ) THEN
        {_FORMAT_1}
    END IF;
    IF (SELECT max(format) FROM {{s}}.statebus_meta) = 1 THEN
        inherited := ARRAY(SELECT oid FROM ({_OBJECTS}) AS one);
        {"".join(_TO_FORMAT_2)}
    END IF;
END $upgrade$
"""
