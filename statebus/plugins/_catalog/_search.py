"""Finding messages by their words, the newest first."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Any

import attrs

from statebus import StateBus
from statebus.plugins._catalog._erasure import rewritten_since
from statebus.plugins._catalog._fold import ROLES
from statebus.plugins._catalog._schema import ID_SHIFT
from statebus.plugins._catalog._sql import Row, Sql
from statebus.plugins._catalog._statements import lowest_id, same_log
from statebus.plugins._catalog._values import (
    check_moment,
    check_text,
    check_where,
    short,
    stamp,
    wrong,
)
from statebus.plugins._catalog._words import facet, query_terms, snippet
from statebus.plugins._support import whole_number

_MOST_TERMS = 250
#: If the sessions that ``where`` chooses have fewer messages, the search starts from those.
_FEW_MESSAGES = 5000
#: PostgreSQL's index gives every match, in no order. A common word is found sooner among the
#: newest messages, so this many are tried first.
_RECENT_MESSAGES = 2000


@attrs.frozen
class SearchHit:
    """A message that matched. ``snippet`` is plain text, and ``seq`` is the event that added it."""

    session_id: str
    message_id: str
    seq: int
    role: str
    at: datetime
    snippet: str


class Conditions:
    """The parts of a WHERE clause, and their parameters."""

    def __init__(self) -> None:
        self.parts = ["TRUE"]
        self.params: list[object] = []

    def __str__(self) -> str:
        return " AND ".join(self.parts)

    def add(self, part: str, *params: object) -> None:
        self.parts.append(part)
        self.params += params

    def during(self, table: str, since: datetime | None, until: datetime | None) -> None:
        for operator, moment in (">=", since), ("<", until):
            if moment is not None:
                self.add(f"{table}.at {operator} CAST(? AS {{time}})", stamp(moment))

    def labelled(self, table: str, labels: Sequence[str]) -> None:
        for label in labels:
            found = f"SELECT 1 FROM {{t}}metadata AS d WHERE d.label = ? AND {same_log('d', table)}"
            self.add(f"EXISTS ({found})", label)


async def search(
    sql: Sql,
    bus: StateBus | None,
    query: str,
    *,
    where: Mapping[str, Any] | None,
    role: str | None,
    tool: str | None,
    since: date | None,
    until: date | None,
    limit: int,
) -> list[SearchHit]:
    """What ``bus`` has erased, edited or deleted is left out, even if the tables still have it."""
    words = await sql.compute(query_terms, check_text(query, "query"))
    if len(words) > _MOST_TERMS:
        raise wrong("query", f"at most {_MOST_TERMS} different words", len(words))
    terms = sorted(words)
    if role is not None:
        if role not in ROLES:
            raise wrong("role", f"one of {ROLES}", role)
        terms.append(facet("role", role))
    if tool is not None:
        terms.append(facet("tool", str(short(check_text(tool, "tool")))))
    labels = check_where(where)
    span = check_moment(since, "since"), check_moment(until, "until")
    limit = min(whole_number(limit, "limit", 1), 2**62)
    if not words:
        return []
    find = _in_postgres if sql.is_postgres else _in_sqlite
    rare, asked = await _rare_label(sql, labels), limit
    while True:
        found = await find(sql, terms, labels, rare, span, asked)
        rows = found if bus is None else await _still_stored(bus, found)
        if len(rows) >= limit or len(found) < asked:
            break
        asked *= 4
    return await sql.compute(lambda: [_hit(row, words) for row in rows[:limit]])


async def _still_stored(bus: StateBus, rows: Sequence[Row]) -> list[Row]:
    later = await rewritten_since(bus, {(id, log_id): seq for id, log_id, seq, *_ in rows})

    def is_current(row: Row) -> bool:
        session_id, log_id, _, message_id, seq, *_ = row
        rewritten = later.get((session_id, log_id))
        return rewritten is not None and rewritten.get(message_id, 0) <= seq

    return list(filter(is_current, rows))


_COLUMNS = f"""
m.session_id, m.log_id,
coalesce((SELECT s.seq FROM {{t}}sessions AS s WHERE {same_log("s", "m")}), 0),
m.message_id, m.seq, m.role, m.at, m.text
"""
_NEWEST = "ORDER BY m.at DESC, m.id DESC"
_LABELLED = f"""
FROM {{t}}metadata AS l CROSS JOIN {{t}}messages AS n WHERE l.label = ? AND {same_log("n", "l")}
"""
# OFFSET 0 keeps PostgreSQL to this plan, whatever it believes about the tables.
_LABELLED_IN_POSTGRES = f"""
FROM {{t}}metadata AS l CROSS JOIN LATERAL (
    SELECT * FROM {{t}}messages AS n WHERE {same_log("n", "l")} OFFSET 0
) AS m WHERE l.label = ?
"""
Span = tuple[datetime | None, datetime | None]


async def _rare_label(sql: Sql, labels: Sequence[str]) -> str | None:
    source = _LABELLED_IN_POSTGRES if sql.is_postgres else _LABELLED
    for label in labels:
        counting = f"SELECT count(*) FROM (SELECT 1 {source} LIMIT {_FEW_MESSAGES}) AS counted"
        [(count,)] = await sql.read(counting, label)
        if count < _FEW_MESSAGES:
            return label
    return None


async def _in_sqlite(
    sql: Sql, terms: list[str], labels: list[str], rare: str | None, span: Span, limit: int
) -> Sequence[Row]:
    wanted = Conditions()
    wanted.add("w.statebus_catalog_words MATCH ?", " ".join(f'"{term}"' for term in terms))
    since, until = span
    if since is not None:
        wanted.add("w.rowid >= ?", lowest_id(since))
    if until is not None:
        wanted.add("w.rowid <= ?", lowest_id(until) + 2**ID_SHIFT - 1)
    if rare is not None:  # The + keeps SQLite from running the match once for each id.
        wanted.add(f"+w.rowid IN (SELECT n.id {_LABELLED})", rare)
    wanted.during("m", *span)
    wanted.labelled("m", labels)
    return await sql.read(
        f"SELECT {_COLUMNS} FROM {{t}}words AS w CROSS JOIN {{t}}messages AS m "
        f"WHERE m.id = w.rowid AND {wanted} ORDER BY w.rowid DESC LIMIT ?",
        *wanted.params,
        limit,
    )


async def _in_postgres(
    sql: Sql, terms: list[str], labels: list[str], rare: str | None, span: Span, limit: int
) -> Sequence[Row]:
    """Choose the plan here: PostgreSQL's guess can have it scan every message for a rare word."""

    async def among(messages: str, *params: object) -> Sequence[Row]:
        return await sql.read(
            f"SELECT {_COLUMNS} FROM ({messages}) AS m WHERE {wanted} {_NEWEST} LIMIT ?",
            *params,
            *wanted.params,
            limit,
        )

    query = " & ".join(f"'{term}'" for term in terms)
    wanted, timely = Conditions(), Conditions()
    wanted.add("m.words @@ ?::tsquery", query)
    wanted.during("m", *span)
    wanted.labelled("m", [label for label in labels if label != rare])
    if rare is not None:
        return await among(f"SELECT m.* {_LABELLED_IN_POSTGRES}", rare)
    timely.during("m", *span)
    messages = f"SELECT * FROM {{t}}messages AS m WHERE {timely}"
    found = await among(f"{messages} {_NEWEST} LIMIT {_RECENT_MESSAGES}", *timely.params)
    if len(found) == limit:
        return found
    return await among(f"{messages} AND m.words @@ ?::tsquery OFFSET 0", *timely.params, query)


def _hit(row: Row, words: set[str]) -> SearchHit:
    session_id, _, _, message_id, seq, role, at, text = row
    at = datetime.fromisoformat(at) if isinstance(at, str) else at.astimezone(UTC)
    return SearchHit(session_id, message_id, seq, role, at, snippet(text, words))
