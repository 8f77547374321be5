"""The statements that store the changes of many logs in one transaction."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import attrs

from statebus.plugins._catalog._fold import COUNTS, Log, Stage, caller_of
from statebus.plugins._catalog._schema import ID_SHIFT
from statebus.plugins._catalog._sql import Row, Sql, Statement
from statebus.plugins._catalog._values import clean, label, stamp
from statebus.values import dump_json, to_json_data

#: A template, the columns of its rows after ``session_id`` and ``log_id``, and the rows.
Step = tuple[str, str, Sequence[Row]]


def same_log(table: str, other: str = "r") -> str:
    return f"{table}.session_id = {other}.session_id AND {table}.log_id = {other}.log_id"


# Every step looks up a few rows by an index. A table that has grown since it was last analysed
# would otherwise be scanned.
_BY_INDEX = """
SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
SET LOCAL jit = off
"""
# This is the compare-and-set. If another worker has written a log since its row was read, or the
# row has gone, the version comes out as NULL, and the column's constraint fails the transaction.
_SESSIONS = f"""
INSERT INTO {{t}}sessions AS s
    (session_id, log_id, seq, created_at, updated_at, removed, missed, reply, version)
SELECT session_id, log_id, seq, created_at, updated_at, removed, missed, reply,
    CASE WHEN version = 0 OR EXISTS (SELECT 1 FROM {{t}}sessions AS o WHERE {same_log("o")})
    THEN version + 1 END
FROM {{rows}} WHERE TRUE
ON CONFLICT (session_id, log_id) DO UPDATE SET
    seq = excluded.seq, removed = excluded.removed, missed = excluded.missed,
    reply = excluded.reply, created_at = coalesce(excluded.created_at, s.created_at),
    updated_at = coalesce(excluded.updated_at, s.updated_at),
    version = CASE WHEN excluded.version = s.version + 1 THEN excluded.version END
"""
_SESSION_COLUMNS = "seq:int created_at:time updated_at:time removed missed:int reply version:int"

_DROP_METADATA = """
DELETE FROM {t}metadata WHERE (session_id, log_id) IN (SELECT session_id, log_id FROM {rows})
"""
_ADD_METADATA = "INSERT INTO {t}metadata SELECT * FROM {rows}"

# A call is counted once however often its event is read: by a rebuild, or in a restored log.
_ADD_USAGE = f"""
INSERT INTO {{t}}usage AS u SELECT * FROM {{rows}} WHERE TRUE
ON CONFLICT (log_id, seq, at) DO UPDATE SET dollars = coalesce(excluded.dollars, u.dollars),
    {", ".join(f"{name} = excluded.{name}" for name in ("day", "provider", "model", *COUNTS))}
"""
_USAGE_COLUMNS = (
    f"seq:int at:time day:date kind provider model {':int '.join(COUNTS)}:int dollars:real"
)

_CUT = f"""
FROM {{rows}} CROSS JOIN {{t}}messages AS o CROSS JOIN {{t}}messages AS m
WHERE {same_log("o")} AND o.message_id = r.message_id
    AND {same_log("m")} AND m.seq BETWEEN o.seq + r.low AND o.seq + r.high
"""
_CUT_IDS = f"(SELECT m.session_id, m.log_id, m.message_id {_CUT})"
_CUT_WORDS = f"DELETE FROM {{t}}words WHERE rowid IN (SELECT m.id {_CUT})"
_CUT_ROWS = (
    f"DELETE FROM {{t}}tool_calls WHERE (session_id, log_id, message_id) IN {_CUT_IDS}",
    f"""UPDATE {{t}}tool_calls SET result_message_id = NULL
    WHERE (session_id, log_id, result_message_id) IN {_CUT_IDS}""",
    f"DELETE FROM {{t}}messages WHERE (session_id, log_id, message_id) IN {_CUT_IDS}",
)
_CLEAR_WORDS = f"""
DELETE FROM {{t}}words
WHERE rowid IN (SELECT m.id FROM {{rows}} CROSS JOIN {{t}}messages AS m WHERE {same_log("m")})
"""
_CLEAR_ROWS = tuple(_DROP_METADATA.replace("metadata", name) for name in ("tool_calls", "messages"))

_VECTOR = "array_to_tsvector(string_to_array(r.words, ' '))"
_EDIT = f"""
UPDATE {{t}}messages AS m
SET role = r.role, model = r.model, tokens = r.tokens, text = r.text WORDS
FROM {{rows}} WHERE {same_log("m")} AND m.message_id = r.message_id
"""
_SAME_CALL = f"{same_log('c')} AND c.message_id = r.message_id AND c.call_key = r.call_key"
_EDIT_CALLS = f"""
UPDATE {{t}}tool_calls AS c SET tool = r.tool, input = r.input FROM {{rows}} WHERE {_SAME_CALL}
"""

_MESSAGE = "session_id, log_id, seq, message_id, at, role, model, tokens, copied, text"
_MESSAGE_COLUMNS = "seq:int message_id at:time role model tokens:int copied:bool text"
_ADD_IN_POSTGRES = f"""
INSERT INTO {{t}}messages ({_MESSAGE}, words) SELECT {_MESSAGE}, {_VECTOR} FROM {{rows}}
"""
_ADD_IN_SQLITE = f"""
INSERT INTO {{t}}messages (id, {_MESSAGE})
SELECT r.place + coalesce((
    SELECT max(id) + 1 FROM {{t}}messages WHERE id BETWEEN r.low AND r.low + {2**ID_SHIFT - 1}
), r.low), {_MESSAGE} FROM {{rows}}
"""
# FTS5 starts a new segment whenever a rowid is lower than the last.
_SET_WORDS = f"""
INSERT OR REPLACE INTO {{t}}words (rowid, terms)
SELECT m.id, r.words FROM {{rows}} CROSS JOIN {{t}}messages AS m
WHERE {same_log("m")} AND m.message_id = r.message_id ORDER BY m.id
"""
_ADD_CALLS = """
INSERT INTO {t}tool_calls
    (session_id, log_id, message_id, call_key, at, tool, copied, input, status)
SELECT *, 'pending' FROM {rows}
"""
_CALL_NEWS = f"""
UPDATE {{t}}tool_calls AS c SET status = coalesce(r.status, c.status),
    result_message_id = coalesce(c.result_message_id, r.result_message_id),
    error_type = CASE WHEN r.is_error IS NULL THEN c.error_type ELSE r.error_type END,
    is_error = coalesce(r.is_error, c.is_error), duration = coalesce(r.duration, c.duration)
FROM {{rows}} WHERE {_SAME_CALL}
"""
_NEWS_COLUMNS = (
    "message_id call_key status result_message_id is_error:bool error_type duration:real"
)


def lowest_id(at: datetime) -> int:
    """Return the lowest id that SQLite gives a message of that time."""
    return min(max(int(at.timestamp() * 1000), 0), 2 ** (63 - ID_SHIFT) - 1) << ID_SHIFT


def statements(sql: Sql, logs: Sequence[Log], keep: Sequence[str]) -> list[Statement]:
    """``keep`` names the metadata that stays when a session goes."""
    # Workers that lock the same rows do so in the same order.
    logs = sorted(logs, key=lambda log: (log.session_id, log.log_id))
    steps = list(_whole_logs(logs))
    for number in range(max(len(log.stages) for log in logs)):
        stages = [(_key(log), log.stages[number]) for log in logs if number < len(log.stages)]
        steps += [*_cuts(sql, stages), *_edits(sql, stages), *_additions(sql, stages)]
    made = [sql.statement(_BY_INDEX)] if sql.is_postgres else []
    made += [
        sql.with_rows(template, f"session_id log_id {columns}", rows)
        for template, columns, rows in steps
        if rows
    ]
    if gone := [_key(log) for log in logs if log.removed]:
        others = f" AND key NOT IN ({', '.join('?' * len(keep))})" if keep else ""
        text, params = sql.with_rows(_DROP_METADATA + others, "session_id log_id", gone)
        made.append((text, [*params, *map(clean, keep)]))
    return made


def _key(log: Log) -> Row:
    return log.session_id, log.log_id


def _whole_logs(logs: Sequence[Log]) -> Iterator[Step]:
    sessions = []
    for log in logs:
        times = [at and stamp(at) for at in (log.created_at, log.updated_at)]
        rest = log.removed, log.missed, log.reply, log.version
        sessions.append((*_key(log), log.seq, *times, *rest))
    yield _SESSIONS, _SESSION_COLUMNS, sessions
    yield _DROP_METADATA, "", [_key(log) for log in logs if log.metadata is not None]
    pairs = [(*_key(log), *_pair(*item)) for log in logs for item in (log.metadata or {}).items()]
    yield _ADD_METADATA, "key value json label", pairs
    calls = {(log.log_id, *row[:2]): (*_key(log), *row) for log in logs for row in log.usage}
    yield _ADD_USAGE, _USAGE_COLUMNS, list(calls.values())


def _pair(key: str, value: object) -> Row:
    json = dump_json(to_json_data(value))
    return clean(key), clean(value) if isinstance(value, str) else json, json, label(key, value)


def _cuts(sql: Sql, stages: Sequence[tuple[Row, Stage]]) -> Iterator[Step]:
    whole = [key for key, stage in stages if stage.clears]
    for template in _CLEAR_ROWS if sql.is_postgres else (_CLEAR_WORDS, *_CLEAR_ROWS):
        yield template, "", whole
    cuts = [(*key, *stage.cut) for key, stage in stages if stage.cut]
    for template in _CUT_ROWS if sql.is_postgres else (_CUT_WORDS, *_CUT_ROWS):
        yield template, "message_id low:int high:int", cuts


def _edits(sql: Sql, stages: Sequence[tuple[Row, Stage]]) -> Iterator[Step]:
    edited = [(key, message) for key, stage in stages for message in stage.edited]
    rows = [(*key, m.message_id, m.role, m.model, m.tokens, m.text, m.words) for key, m in edited]
    template = _EDIT.replace("WORDS", f", words = {_VECTOR}" if sql.is_postgres else "")
    yield template, "message_id role model tokens:int text words", rows
    if not sql.is_postgres:
        yield _SET_WORDS, "message_id words", [(*key, m.message_id, m.words) for key, m in edited]
    calls = [(*key, *call) for key, stage in stages for call in stage.edited_calls]
    yield _EDIT_CALLS, "message_id call_key tool input", calls


def _additions(sql: Sql, stages: Sequence[tuple[Row, Stage]]) -> Iterator[Step]:
    added = [(key, message) for key, stage in stages for message in stage.messages]
    added.sort(key=lambda pair: pair[1].at)
    rows = []
    low = place = -1
    for key, m in added:
        row = (*key, m.seq, m.message_id, stamp(m.at), m.role, m.model, m.tokens, m.copied, m.text)
        before, low = low, lowest_id(m.at)
        place = place + 1 if low == before else 0
        rows.append((*row, m.words) if sql.is_postgres else (*row, low, place))
    if sql.is_postgres:
        yield _ADD_IN_POSTGRES, f"{_MESSAGE_COLUMNS} words", rows
    else:
        yield _ADD_IN_SQLITE, f"{_MESSAGE_COLUMNS} low:int place:int", rows
        yield _SET_WORDS, "message_id words", [(*key, m.message_id, m.words) for key, m in added]
    calls = [(*key, *call) for key, stage in stages for call in stage.calls]
    yield _ADD_CALLS, "message_id call_key at:time tool copied:bool input", calls
    news = [
        (*key, caller_of(call_key), call_key, *attrs.astuple(news))
        for key, stage in stages
        for call_key, news in stage.news.items()
    ]
    yield _CALL_NEWS, _NEWS_COLUMNS, news
