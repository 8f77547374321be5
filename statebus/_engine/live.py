"""What a bus keeps in memory about a session. All of it can be rebuilt from the store."""

import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from statebus._engine.tasks import Line
from statebus._state.buckets import Root

if TYPE_CHECKING:
    from statebus._engine.committer import Commit
    from statebus._engine.files import FileCache
    from statebus._engine.transaction import Transaction

IDLE_SECONDS = 120.0


class Live:
    """``root`` is a committed state, perhaps an old one. Nothing ever changes it in place."""

    __slots__ = (
        "commit",
        "files",
        "idle_since",
        "lock",
        "opening",
        "root",
        "session_id",
        "sieved",
        "transaction",
        "turn_task",
        "turns",
        "users",
    )

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.root: Root | None = None
        self.users = 0
        self.idle_since = 0.0
        self.lock = Line()
        self.opening = Line()
        self.turns = Line()
        self.turn_task: int | None = None
        self.commit: Commit | None = None
        self.transaction: Transaction | None = None
        self.files: FileCache | None = None
        #: How much chaff the log had at its last checkpoint.
        self.sieved = 0

    def install(self, root: Root, base: Root | None) -> None:
        """Keep a root that was built on ``base``, unless a newer one came in the meantime."""
        known = self.root
        if known is base or known is None or (known.log_id == root.log_id and known.seq < root.seq):
            self.root = root


class Lives:
    """The sessions in use, and up to ``max_idle`` that were used lately.

    With no limit every session that exists stays, which suits a store that is in memory anyway.
    """

    def __init__(self, max_idle: int | None) -> None:
        self.all: dict[str, Live] = {}
        self._idle: OrderedDict[str, Live] = OrderedDict()
        self._max_idle = max_idle

    def hold(self, session_id: str) -> Live:
        live = self.all.get(session_id)
        if live is None:
            live = self.all[session_id] = Live(session_id)
        elif self._idle:
            self._idle.pop(session_id, None)
        live.users += 1
        return live

    def drop(self, live: Live) -> None:
        live.users -= 1
        if live.users:
            return
        if live.root is None or (not live.root.seq and live.files is None):
            del self.all[live.session_id]
        elif self._max_idle is not None or not live.root.seq:
            live.idle_since = time.monotonic()
            self._idle[live.session_id] = live
            if self._max_idle is not None and len(self._idle) > self._max_idle:
                del self.all[self._idle.popitem(last=False)[0]]

    def sweep(self, idle: float = IDLE_SECONDS) -> None:
        cutoff = time.monotonic() - idle
        for live in [live for live in self._idle.values() if live.idle_since <= cutoff]:
            del self._idle[live.session_id], self.all[live.session_id]

    def forget(self, session_id: str) -> None:
        """Let go of what is known about a session that has been deleted."""
        live = self.hold(session_id)
        live.root, live.files, live.sieved = Root(session_id), None, 0
        self.drop(live)
