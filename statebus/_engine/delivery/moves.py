"""Finding which of a store's sessions have moved, for those who watch all of them.

There are three sources: this bus's own commits, the store's notifications, and a look at the most
recently written sessions, for when the store cannot name them or a notification was lost. All three
are hints. Whoever must miss nothing also compares every head with its own positions now and then.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from statebus._engine.delivery.listener import Hearer, StoreListener
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Job, Tasks
from statebus._state.subscribers import Subscribers, logger
from statebus.errors import StoreError
from statebus.events import ContentErased, Event, SessionRemoved
from statebus.stores import Store

_LOOK_EVERY = 2.0
#: Commits can appear out of the order of their times, so each look goes this much further back.
_OVERLAP = 0.5
_PAGES = (16, 128, 500)
#: Seconds without news after which no late commit is expected. A look then stops at its first page
#: unless that has news, so that an idle store's last burst of writes is not read again for ever.
_SETTLED = 10.0


class MoveWatcher:
    """Tells its hearers of each session that may have been written or deleted, by any process."""

    def __init__(
        self, store: Store, listener: StoreListener, subscribers: Subscribers, tasks: Tasks
    ) -> None:
        self._store = store
        self._listener = listener
        self._subscribers = subscribers
        self._tasks = tasks
        self._hearers: list[Hearer] = []
        self._job: Job | None = None
        self._doubt = Notifier()
        #: The newest time of writing that a look has seen, and the heads that it saw near that.
        self._mark = math.inf
        self._seen: dict[str, tuple[str, int]] = {}
        self._settled_at = math.inf
        #: When the last whole look began.
        self._looked_at = 0.0

    @contextmanager
    def hear(self, hearer: Hearer) -> Iterator[None]:
        """Call ``hearer(session_id)`` for each hint, and ``hearer(None)`` if any may be deleted."""
        if self._job is None:
            self._mark = self._settled_at = math.inf
            self._own = self._subscribers.add(
                self._committed, (Event, ContentErased, SessionRemoved)
            )
            self._job = self._tasks.start(self._watch)
        self._hearers = [*self._hearers, hearer]
        try:
            yield
        finally:
            self._hearers = [other for other in self._hearers if other is not hearer]
            if not self._hearers and self._job is not None:
                self._own.close()
                self._job.scope.cancel()
                self._job = None

    async def look(self) -> None:
        """Report the sessions that were written since the last look."""
        since, after = self._mark - _OVERLAP, None
        began, newest, seen = time.monotonic(), 0.0, {}
        for size in (*_PAGES, *[_PAGES[-1]] * 10_000):
            page = await self._store.sessions(size, after)
            newest = max([newest, *(listing.updated_at for listing in page)])
            if math.isinf(since):
                since = newest - _OVERLAP
            for listing in page:
                if listing.updated_at >= since:
                    head = seen[listing.session_id] = listing.log_id, listing.seq
                    if self._seen.get(listing.session_id) != head:
                        self._tell(listing.session_id)
                        self._settled_at = time.monotonic() + _SETTLED
            if after is None and newest == self._mark and self._settled_at < self._looked_at:
                return
            if len(page) < size or page[-1].updated_at < since:
                break
            after = page[-1].position
        self._mark, self._seen, self._looked_at = newest, seen, began

    def _tell(self, session_id: str | None) -> None:
        for hearer in self._hearers:
            hearer(session_id)

    def _committed(self, event: Event) -> None:
        self._tell(event.session_id)

    def _notified(self, session_id: str | None) -> None:
        if session_id is None:
            self._doubt.notify()
        else:
            self._tell(session_id)

    async def _watch(self) -> None:
        with self._listener.hear(self._notified):
            while True:
                doubt, began = self._doubt.next(), time.monotonic()
                try:
                    await self.look()
                except StoreError as error:
                    logger.debug("cannot look for sessions that have moved: %s", error)
                # A store that can only say "any" says so all the time. Spend a third at most.
                await anyio.sleep(min(2 * (time.monotonic() - began), _LOOK_EVERY))
                with anyio.move_on_after(_LOOK_EVERY):
                    await doubt.wait()
                if doubt.is_set():
                    self._tell(None)
