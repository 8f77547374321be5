"""What the two SQL stores share in passing rows."""

import json
from collections.abc import Sequence
from typing import Any

from statebus.stores._base import Page

as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def joined_page(rows: Sequence[Any]) -> Page | None:
    """Return the page in rows of a session's log id and seq, left-joined to ``(seq, record)``."""
    if not rows:
        return None
    log_id, seq, any_record, _ = rows[0]
    return Page(log_id, seq, [] if any_record is None else [row[2:] for row in rows])
