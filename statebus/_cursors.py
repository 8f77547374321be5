"""Cursors, which are a log's id and a seq joined by a dot, and log ids.

A new log's id is 15 random hexadecimal digits and an x. A fork's ends in the number of events that
it inherited, so every copy of an event, wherever it is read, says whether it is one of those.
"""

import re

from statebus.errors import InvalidValueError

_NEW_LOG_ID = re.compile("[0-9a-f]{15}x([0-9]*)")


class CopiedLogId(str):
    """The log id of an event that is a copy, where the id itself does not say so."""

    __slots__ = ()


def new_log_id(random: str, inherited: int = 0) -> str:
    return f"{random[:15]}x{inherited or ''}"


def names_its_copies(log_id: str) -> bool:
    """Whether the id says what the log inherited. Those that release 1.0 made do not."""
    return _NEW_LOG_ID.fullmatch(log_id) is not None


def is_copied(log_id: str, seq: int) -> bool:
    found = _NEW_LOG_ID.fullmatch(log_id)
    return type(log_id) is CopiedLogId or (found is not None and seq <= int(found[1] or -1))


def parse_cursor(cursor: str) -> tuple[str, int]:
    """Split a cursor into its log id and seq."""
    log_id, dot, seq = cursor.rpartition(".")
    if not (dot and seq.isascii() and seq.isdigit() and len(seq) < 19 and len(log_id) <= 64):
        raise InvalidValueError(f"{cursor!r:.80} is not a cursor")
    if log_id and not (log_id.isascii() and log_id.isalnum()):
        raise InvalidValueError(f"{cursor!r:.80} is not a cursor")
    return log_id, int(seq)


def resume_point(after: str | int, log_id: str, last: int) -> int | None:
    """Return the seq that a cursor or a seq names, if a log that ends at ``last`` has it.

    The cursor of a session that did not exist yet fits the start of any log.
    """
    try:
        named, seq = (log_id, after) if isinstance(after, int) else parse_cursor(after)
    except InvalidValueError:
        return None
    fits = named == log_id or (named, seq) == ("", 0)
    return seq if fits and 0 <= seq <= last else None
