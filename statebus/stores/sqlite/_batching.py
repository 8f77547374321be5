"""Doing much in few statements.

Every step of a statement gives up the GIL, and a busy event loop is slow to give it back. So rows
go in many to a statement, and come out as one JSON value.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ROWS = 512


def each(function: Callable[..., T]) -> Callable[[Connection, list[Any]], list[T]]:
    """Let a function that serves one call serve a run of them."""
    return lambda db, calls: [function(db, *args) for args in calls]


@contextmanager
def snapshot(db: Connection) -> Iterator[None]:
    """Let several statements read the same instant, where one cannot do the work."""
    db.execute("BEGIN")
    try:
        yield
    finally:
        db.rollback()


@functools.cache
def _with_rows(sql: str, width: int, count: int) -> str:
    row = f"({','.join('?' * width)})"
    if count == 1:
        return sql.format(rows=f"VALUES {row}")
    return sql.format(rows=f"SELECT * FROM (VALUES {','.join([row] * count)}) LIMIT ?")


def execute_rows(db: Connection, sql: str, width: int, values: list[Any], *more: object) -> None:
    """Run ``sql`` with ``{rows}`` standing for ``values``, taken ``width`` to a row.

    ``more`` holds the parameters that come after the rows.
    """
    if len(values) == width:
        db.execute(_with_rows(sql, width, 1), (*values, *more))
        return
    for start in range(0, len(values), _MOST_ROWS * width):
        some = values[start : start + _MOST_ROWS * width]
        count = len(some) // width
        # Padding to a power of two keeps the set of compiled statements small.
        padded = 1 << max(count - 1, 1).bit_length()
        some += [0] * ((padded - count) * width)
        some += (count, *more)
        db.execute(_with_rows(sql, width, padded), some)
