"""What ``bus.stats()`` reports."""

from typing import NamedTuple


class SubscriberStats(NamedTuple):
    """``lag`` counts events not yet handled, of which ``buffered`` wait in memory."""

    name: str
    lag: int
    buffered: int
    buffer_size: int


class Stats(NamedTuple):
    """Counts since the bus opened. A commit holds one append from each of several sessions."""

    events: int
    appends: int
    commits: int
    largest_commit: int
    queued_appends: int
    sessions_in_memory: int
    followed_sessions: int
    tasks: int
    subscribers: tuple[SubscriberStats, ...]
