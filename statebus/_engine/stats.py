"""What ``bus.stats()`` reports."""

from typing import NamedTuple


class _SubscriberFields(NamedTuple):
    name: str
    lag: int
    buffered: int
    buffer_size: int


class SubscriberStats(_SubscriberFields):
    """``lag`` counts events not yet handled, of which ``buffered`` wait in memory.

    For a ``durable`` one, ``lag`` and the ids of the ``parked`` sessions cover this worker's share
    of the store. Those two attributes are not items of the tuple.
    """

    durable: bool = False
    parked: tuple[str, ...] = ()


class _Fields(NamedTuple):
    events: int
    appends: int
    commits: int
    largest_commit: int
    queued_appends: int
    sessions_in_memory: int
    followed_sessions: int
    tasks: int
    subscribers: tuple[SubscriberStats, ...]


class Stats(_Fields):
    """Counts since the bus opened. A commit holds one append from each of several sessions.

    This bus's workers are ``running`` that many turns, and that many sessions are ``waiting`` for
    them to have room. Those two attributes are not items of the tuple.
    """

    running: int = 0
    waiting: int = 0
