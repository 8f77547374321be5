"""What ``bus.stats()`` reports."""

import attrs


@attrs.frozen
class SubscriberStats:
    """``lag`` counts events not yet handled, of which ``buffered`` wait in memory."""

    name: str
    lag: int
    buffered: int
    buffer_size: int


@attrs.frozen
class Stats:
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
