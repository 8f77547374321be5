"""The record of one write, which the pipeline and its committer share."""

from collections.abc import Sequence
from contextvars import Context
from typing import Protocol

from statebus._engine.delivery.causes import Origin
from statebus._engine.storage.cache import CachedSession
from statebus._state.buckets import Root
from statebus.errors import CommitUnknownError, StateBusError
from statebus.events import Event
from statebus.stores import Append, Rewrite


class Waiter(Protocol):
    def set(self) -> None: ...


class Restored(list[Event]):
    """The events of a write that restores them. They are published as copies.

    While a log ``is_partial`` no worker is told of it, since it may lack the end of a run.
    """

    is_partial = False


class Write(Origin):
    """One change to one session, from taking its lock to releasing it.

    The pipeline makes one for every write, so its fields are set only as they are needed.
    """

    __slots__ = (
        "append",
        "base",
        "commit",
        "commit_before",
        "context",
        "deadline",
        "done",
        "error",
        "failures",
        "lost_at",
        "records",
        "reserve",
        "rewrite",
        "session",
        "size",
        "stage",
        "unknown",
    )

    session: CachedSession
    #: The committed state that ``state`` is a working copy of, and the commit that it ends with.
    base: Root
    commit_before: int | None
    #: Seconds for which to reserve the session, should this commit lose a race, and when one did.
    reserve: float
    lost_at: float
    #: The `time.monotonic` after which an outage fails the write, or 0 until that is settled.
    deadline: float

    #: It is waiting (for the lock), open, pending (until its commit is over and published), or
    #: abandoned (pending, and its writer has left). ``done`` wakes a writer that waits for that.
    stage: str
    done: Waiter | None
    #: The outcome: the id of the commit that stored it, an error, or neither for a conflict.
    commit: int | None
    error: StateBusError | None

    # What group commit keeps.
    records: Sequence[bytes]
    append: Append
    rewrite: Rewrite | None
    size: int
    context: Context
    failures: int
    unknown: CommitUnknownError | None
