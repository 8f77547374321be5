"""What a bus keeps in memory about a session. All of it can be rebuilt from the store."""

import time
from collections import OrderedDict

from statebus._engine.files import FileCache
from statebus._engine.runtime.sync import FifoLock
from statebus._state.buckets import Root, Tools

IDLE_SECONDS = 120.0


class CachedSession:
    """One session's locks and its last known state.

    ``root`` is a committed state, perhaps an old one, which ends with the append ``commit``.
    Nothing ever changes it in place. Writers wait for ``lock``, turns for ``turns``, and readers of
    a session that is not loaded yet for ``opening``.
    """

    __slots__ = (
        "awaited",
        "commit",
        "deletions",
        "files",
        "id",
        "idle_since",
        "lock",
        "losses",
        "opening",
        "root",
        "skipped",
        "turns",
        "users",
    )

    def __init__(self, session_id: str) -> None:
        self.id = session_id
        self.root: Root | None = None
        self.commit: int | None = None
        #: How often the log was found to have been deleted, and to have lost writes.
        self.deletions = self.losses = 0
        self.users = 0
        self.idle_since = 0.0
        self.lock = FifoLock()
        self.opening = FifoLock()
        self.turns = FifoLock()
        self.files: FileCache | None = None
        #: How many records an opening does not decode, with the log's last checkpoint.
        self.skipped = 0
        #: The calls as the last write left them, and the keys of those that wait.
        self.awaited: tuple[Tools, list[str]] | None = None

    def install(self, root: Root, commit: int | None, base: Root | None) -> Root:
        """Keep a root that was built on ``base``, unless a newer one came. Returns the newer."""
        known = self.root
        if known is base or (known and known.log_id == root.log_id and known.seq < root.seq):
            self.root, self.commit = root, commit
        elif known and known.log_id == root.log_id:
            return known
        return root

    def deleted(self) -> None:
        self.root, self.commit, self.files, self.skipped = Root(self.id), None, None, 0
        self.awaited = None
        self.deletions += 1

    def lost_writes(self) -> None:
        self.root, self.commit, self.skipped = None, None, 0
        self.losses += 1


class SessionCache:
    """The sessions in use, and up to ``max_idle`` that were used lately.

    With no limit every session that exists stays, which suits a store that is in memory anyway.
    """

    def __init__(self, max_idle: int | None) -> None:
        self.all: dict[str, CachedSession] = {}
        self._idle: OrderedDict[str, CachedSession] = OrderedDict()
        self._max_idle = max_idle
        self.is_memory = max_idle is None

    def hold(self, session_id: str) -> CachedSession:
        session = self.all.get(session_id)
        if session is None:
            session = self.all[session_id] = CachedSession(session_id)
        elif self._idle:
            self._idle.pop(session_id, None)
        session.users += 1
        return session

    def drop(self, session: CachedSession) -> None:
        session.users -= 1
        if session.users or (self.is_memory and session.root and session.root.seq):
            return
        if session.root is None or (not session.root.seq and session.files is None):
            del self.all[session.id]
        else:
            session.idle_since = time.monotonic()
            self._idle[session.id] = session
            if self._max_idle is not None and len(self._idle) > self._max_idle:
                del self.all[self._idle.popitem(last=False)[0]]

    def sweep(self, idle: float = IDLE_SECONDS) -> None:
        cutoff = time.monotonic() - idle
        for session in [session for session in self._idle.values() if session.idle_since <= cutoff]:
            del self._idle[session.id], self.all[session.id]

    def evict(self, session_id: str) -> None:
        """Let go of a session now, unless it is in use."""
        if self._idle.pop(session_id, None):
            del self.all[session_id]

    def forget(self, session_id: str) -> None:
        """Let go of what is known about a session that has been deleted."""
        session = self.hold(session_id)
        session.deleted()
        self.drop(session)
