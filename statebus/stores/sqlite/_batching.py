"""Doing much in few statements.

Every step of a statement gives up the GIL, and a busy event loop is slow to give it back. So rows
go in many to a statement, and come out as one JSON value.
"""

import functools
from collections.abc import Callable
from sqlite3 import Connection
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ROWS = 512


def each(function: Callable[..., T]) -> Callable[[Connection, list[Any]], list[T]]:
    """Let a function that serves one call serve a run of them."""
    return lambda db, calls: [function(db, *args) for args in calls]


@functools.cache
def _with_rows(sql: str, width: int, count: int) -> str:
    row = f"({','.join('?' * width)})"
    if count == 1:
        return sql.format(rows=f"VALUES {row}")
    return sql.format(rows=f"SELECT * FROM (VALUES {','.join([row] * count)}) LIMIT ?")


def execute_rows(db: Connection, sql: str, width: int, values: list[Any]) -> None:
    """Run ``sql`` with ``{rows}`` standing for ``values``, taken ``width`` to a row."""
    if len(values) == width:
        db.execute(_with_rows(sql, width, 1), values)
        return
    for start in range(0, len(values), _MOST_ROWS * width):
        some = values[start : start + _MOST_ROWS * width]
        count = len(some) // width
        # Padding to a power of two keeps the set of compiled statements small.
        padded = 1 << max(count - 1, 1).bit_length()
        some += [0] * ((padded - count) * width)
        some.append(count)
        db.execute(_with_rows(sql, width, padded), some)
