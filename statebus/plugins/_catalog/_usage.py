"""Adding up what model calls used and cost."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import attrs

from statebus import Usage
from statebus.plugins._catalog._fold import COUNTS
from statebus.plugins._catalog._search import Conditions
from statebus.plugins._catalog._sql import Row, Sql
from statebus.plugins._catalog._statements import same_log
from statebus.plugins._catalog._values import check_moment, check_names, check_where, clean, wrong
from statebus.values import load_json

_COLUMNS = {
    "session": "u.session_id",
    "day": "u.day",
    "month": "u.day",
    "provider": "u.provider",
    "model": "u.model",
}
_MOST_NAMES = 20
# SQLite's sum() fails past 64 bits, and one absurd report must not spoil every other total.
_SUMS = ", ".join(f"sum(u.{name} >> 31), sum(u.{name} & {2**31 - 1})" for name in COUNTS)


@attrs.frozen
class UsageTotal:
    """What one group of model calls used. ``group`` has a value, or None, for each name in ``by``.

    ``dollars`` is None, for unknown, if any of the calls has no price. ``priced_dollars`` is the
    cost of those that have one.
    """

    group: Mapping[str, Any]
    calls: int
    usage: Usage
    dollars: Decimal | None
    unpriced_calls: int
    priced_dollars: Decimal


async def usage(
    sql: Sql,
    *,
    by: Iterable[str],
    since: date | None,
    until: date | None,
    where: Mapping[str, Any] | None,
) -> list[UsageTotal]:
    names = check_names(by, "by")
    if len(names) > _MOST_NAMES:
        raise wrong("by", f"at most {_MOST_NAMES} names", len(names))
    wanted = Conditions()
    wanted.during("u", check_moment(since, "since"), check_moment(until, "until"))
    wanted.labelled("u", check_where(where))
    columns, joins, keys = [], "", []
    for number, name in enumerate(names):
        if name in _COLUMNS:
            columns.append(_column(sql, name))
        else:
            alias = f"d{number}"
            columns.append(f"{alias}.json")
            joins += f" LEFT JOIN {{t}}metadata AS {alias} ON {same_log(alias, 'u')}"
            joins += f" AND {alias}.key = ?"
            keys.append(clean(name.removeprefix("metadata.")))
    sums = ["count(*), count(u.dollars), sum(u.dollars)", _SUMS]
    grouping = f"GROUP BY {', '.join(columns)}" if columns else ""
    rows = await sql.read(
        f"SELECT {', '.join(columns + sums)} FROM {{t}}usage AS u{joins} WHERE {wanted} {grouping}",
        *keys,
        *wanted.params,
    )
    return await sql.compute(_totals, names, rows)


def _column(sql: Sql, name: str) -> str:
    if name == "month":
        return "to_char(u.day, 'YYYY-MM')" if sql.is_postgres else "substr(u.day, 1, 7)"
    return "to_char(u.day, 'YYYY-MM-DD')" if sql.is_postgres and name == "day" else _COLUMNS[name]


def _totals(names: Sequence[str], rows: Sequence[Row]) -> list[UsageTotal]:
    totals = [_total(names, row) for row in rows]
    return sorted(totals, key=lambda total: [_order(value) for value in total.group.values()])


def _order(value: object) -> tuple[int, Any]:
    """Sort numbers, then the rest as text, then the group that has no value."""
    if isinstance(value, int | float):
        return 0, value
    return (2, "") if value is None else (1, str(value))


def _total(names: Sequence[str], row: Row) -> UsageTotal:
    group = {
        name: value if name in _COLUMNS or value is None else load_json(value)
        for name, value in zip(names, row, strict=False)
    }
    calls, priced, cost, *halves = row[len(names) :]
    counts = {
        name: min((int(high or 0) << 31) + int(low or 0), 2**62 - 1)
        for name, high, low in zip(COUNTS, halves[::2], halves[1::2], strict=True)
    }
    known = Decimal(f"{cost or 0:.10f}".rstrip("0").rstrip("."))
    dollars = known if priced == calls else None
    return UsageTotal(group, calls, Usage(**counts), dollars, calls - priced, known)
