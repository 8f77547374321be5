"""The SQLite file of the OpenAI Agents SDK's sessions, with one Responses item in each row.

A problem's line is the id of its row. Apps may rename the tables, so their columns identify them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from statebus.errors import InvalidValueError
from statebus.formats._wire import RESPONSES
from statebus.formats.files._database import Database, quoted
from statebus.formats.files._limits import VALUE_LIMIT, has_too_many_values
from statebus.formats.files._readers._items import without_id
from statebus.formats.files._source import mended
from statebus.formats.files._types import Found, Node, Origin, Report, as_name
from statebus.values import load_json

_COLUMNS = {"id", "session_id", "message_data", "created_at"}
#: The id that the SDK gives the items of a model that is not behind the Responses API.
_NO_ID = "__fake_id__"
_ITEMS = """
SELECT session_id, 'main', id, CAST(message_data AS TEXT), created_at
FROM {} ORDER BY session_id, id
"""
#: `AdvancedSQLiteSession` lists the items of each branch in a table of its own.
_BRANCHED_ITEMS = """
SELECT m.session_id, coalesce(s.branch_id, 'main'), m.id, CAST(m.message_data AS TEXT), m.created_at
FROM {} m LEFT JOIN message_structure s ON s.message_id = m.id AND s.session_id = m.session_id
ORDER BY 1, 2, s.sequence_number, m.id
"""


def is_database(database: Database) -> bool:
    return any(columns >= _COLUMNS for columns in database.columns.values())


def read_database(database: Database, report: Report) -> Iterator[Found]:
    database.position = 0
    structure = "SELECT \"table\" FROM pragma_foreign_key_list('message_structure')"
    branched = {table for (table,) in database.rows(structure)}
    for table in (name for name, columns in database.columns.items() if columns >= _COLUMNS):
        query = (_BRANCHED_ITEMS if table in branched else _ITEMS).format(quoted(table))
        for (session, branch), rows in itertools.groupby(database.rows(query), lambda row: row[:2]):
            items = []
            for _, _, row_id, text, time in rows:
                database.position += len(text or "")
                items += _item(Node(text or "", _origin(row_id, report)), time)
            name, metadata = as_name(session) or "import", {}
            if branch != "main":
                name, metadata = (
                    f"{name:.150}-branch-{as_name(branch):.50}",
                    {"parent_session": name},
                )
            if items:
                yield Found(name, items[0], items, RESPONSES, metadata)


def _origin(row_id: object, report: Report) -> Origin:
    return Origin(lambda path: row_id if isinstance(row_id, int) else 0, report)


def _item(row: Node, time: object) -> list[Node]:
    if has_too_many_values(row.value):
        row.report(f"skipped: a row that is over the limit of {VALUE_LIMIT}")
        return []
    if repair := mended(row.value):
        row.report("a row is not UTF-8, so some of its characters may be wrong")
    try:
        item: Any = load_json(repair[0] if repair else row.value)
    except InvalidValueError:
        row.report("skipped: a row that is not JSON")
        return []
    match item:
        case {"__enc__": _}:
            row.report("skipped: an encrypted item; save the session's get_items() as JSON instead")
            return []
        case {"id": str(item_id)} if item_id == _NO_ID:
            del item["id"]
            # Whatever it holds as encrypted reasoning is another provider's signature.
            if "encrypted_content" in item:
                item["signature"] = item.pop("encrypted_content")
            item = without_id(item)
    return [row.holding({"timestamp": time, **item} if isinstance(item, dict) else item)]
