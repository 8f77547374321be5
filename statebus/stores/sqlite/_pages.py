"""Reading records. Each page comes from one instant.

One statement serves a run of reads. It always gives the sizes of their records, which SQLite knows
without loading them, and it gives the records too if they fit in a page together. If they do not,
each read is cut down to its share and made again by itself.

That statement knows nothing of packs. A page that comes back without its start is read again, from
the packs and the loose records, in a transaction.
"""

import json
from contextlib import closing
from sqlite3 import Connection, DataError, OperationalError
from typing import Any, cast

from statebus.stores import _packs
from statebus.stores._base import PAGE_BYTES, Page
from statebus.stores._common import HIGHEST
from statebus.stores._packs import RUN_RECORDS, Pack
from statebus.stores._rows import as_json
from statebus.stores.sqlite._batching import snapshot

#: A session id, and the first and last seq that are wanted.
Range = tuple[str, int, int]

#: What a run of reads shares, beyond the record that ends each page.
_RUN_BYTES = 4 * PAGE_BYTES

_COMMIT = "SELECT CAST(commit_id AS INTEGER) FROM statebus_records WHERE session = s.key"
_RECORDS = """
wanted AS s CROSS JOIN statebus_records AS r ON r.session = s.key AND r.seq BETWEEN low AND high
"""
_TOGETHER = f"""
WITH wanted (n, key, log_id, head, low, high) AS (
    SELECT asked.key, s.key, s.log_id, s.seq,
        json_extract(asked.value, '$[1]'), json_extract(asked.value, '$[2]')
    FROM json_each(?) AS asked
    CROSS JOIN statebus_sessions AS s ON s.id = json_extract(asked.value, '$[0]') LIMIT -1)
SELECT
    (SELECT json_group_array(json_array(n, log_id, head, ({_COMMIT} AND seq = low - 1),
        ({_COMMIT} AND seq BETWEEN low AND high ORDER BY seq DESC))) FROM wanted AS s),
    json_group_array(json_array(n, r.seq, ifnull(length(r.record), 0))),
    ifnull(CAST(group_concat(
        CASE WHEN (SELECT total(length(r.record)) <= ? FROM {_RECORDS}) THEN r.record END, ''
    ) AS BLOB), x'')
FROM {_RECORDS}
"""
_ROW_BY_ROW = f"""
SELECT s.log_id, s.seq, ({_COMMIT} AND seq = :low - 1),
    r.seq, CAST(r.commit_id AS INTEGER), ifnull(CAST(r.record AS BLOB), x'')
FROM statebus_sessions AS s
LEFT JOIN statebus_records AS r ON r.session = s.key AND r.seq BETWEEN :low AND :high
WHERE s.id = :id ORDER BY r.seq
"""
#: The columns of a `Pack`.
PACK = "first, last, ifnull(CAST(data AS BLOB), x'')"
_PACKS = f"""
SELECT s.log_id, s.seq, {PACK} FROM statebus_sessions AS s
LEFT JOIN statebus_packs AS p ON p.session = s.key
    AND last BETWEEN :low - 1 AND :high + {RUN_RECORDS} AND first <= :high
WHERE s.id = :id ORDER BY last
"""


def read(db: Connection, calls: list[Range]) -> list[Page | None]:
    pages = _read_loose(db, calls)
    packed = [n for n, page in enumerate(pages) if page and _lacks_start(page, calls[n][1])]
    for n in packed:
        try:
            with snapshot(db):
                pages[n] = _read_packed(db, calls[n], min(PAGE_BYTES, _RUN_BYTES // len(packed)))
        except OperationalError as error:
            if "no such table" not in str(error):  # In format 1, the record is simply missing.
                raise
    return pages


def _lacks_start(page: Page, low: int) -> bool:
    if low > 1:
        return page.commit_before is None and low <= page.seq + 1
    return not page.records or page.records[0][0] != 1


def _read_packed(db: Connection, call: Range, room: int) -> Page | None:
    session_id, low, high = call
    page: Any = None
    with closing(db.execute(_PACKS, {"id": session_id, "low": low, "high": high})) as rows:
        for log_id, head, first, last, data in rows:
            page = page or Page(log_id, head, [])
            if first is None:
                break
            pack = Pack(first, last, data)
            if first < low and (commit := _packs.commit_of(pack, low - 1)):
                page.commit_before = commit[1]
            if low <= last:
                page, room = _packs.extended(page, pack, low, high, room)
            if room <= 0 or (page.records and page.records[-1][0] in (high, head)):
                return cast(Page, page)
    if page is None:
        return None
    start = page.records[-1][0] + 1 if page.records else low
    [loose] = _read_loose(db, [(session_id, start, high)], room)
    if loose and loose.records:
        page = page._replace(records=[*page.records, *loose.records])
        page.commit_last = loose.commit_last
    if loose and start == low and page.commit_before is None:
        page.commit_before = loose.commit_before
    return cast(Page, page)


def _read_loose(db: Connection, calls: list[Range], most: int = PAGE_BYTES) -> list[Page | None]:
    """Return a page for each range, in one statement if they hold at most ``most`` bytes."""
    try:
        [(heads, index, joined)] = db.execute(_TOGETHER, (as_json(calls), most))
    except DataError:  # The records are too large to be one value.
        return [_read_row_by_row(db, call) for call in calls]
    pages: list[Any] = [None] * len(calls)
    for n, log_id, head, before, last in json.loads(heads):
        pages[n] = page = Page(log_id, head, [])
        page.commit_before, page.commit_last = before, last
    sizes, end = json.loads(index), 0
    for n, seq, size in sizes:
        start, end = end, end + size
        pages[n].records.append((seq, joined[start:end]))
    if end > most:
        return [_read_loose(db, [call], HIGHEST)[0] for call in _cut_down(calls, sizes, most)]
    if end != len(joined):  # A record is not a blob, or an old SQLite has stopped at a NUL.
        return [_read_row_by_row(db, call) for call in calls]
    for page in filter(None, pages):
        page.records.sort()  # An aggregate promises no order.
    return pages


def _cut_down(calls: list[Range], sizes: list[list[int]], most: int) -> list[Range]:
    """End each range with the record that takes it to its share of the bytes."""
    share = min(most, _RUN_BYTES // len({n for n, _, _ in sizes}))
    taken = [0] * len(calls)
    lasts = [first for _, first, _ in calls]
    for n, seq, size in sorted(sizes):
        if taken[n] < share:
            taken[n] += size
            lasts[n] = seq
    return [(id, first, min(last, lasts[n])) for n, (id, first, last) in enumerate(calls)]


def _read_row_by_row(db: Connection, call: Range) -> Page | None:
    page: Any = None
    size = 0
    wanted = dict(zip(("id", "low", "high"), call, strict=True))
    with closing(db.execute(_ROW_BY_ROW, wanted)) as rows:
        for log_id, head, before, seq, commit_id, record in rows:
            if page is None:
                page = Page(log_id, head, [])
            page.commit_before, page.commit_last = before, commit_id
            if seq is not None:
                page.records.append((seq, record))
            if (size := size + len(record)) >= PAGE_BYTES:
                break
    result: Page | None = page
    return result
