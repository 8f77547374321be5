"""One subscription to the store's notifications, shared by all who need them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from statebus._engine.runtime.tasks import Job, Tasks
from statebus._state.subscribers import logger
from statebus.errors import StoreError, StoreUnavailableError
from statebus.stores import Store

Hearer = Callable[[str | None], None]


class StoreListener:
    """Listens for as long as anyone hears, and again whenever the connection is lost."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._hearers: list[Hearer] = []
        self._job: Job | None = None

    @contextmanager
    def hear(self, hearer: Hearer) -> Iterator[None]:
        """Pass on what `Store.listen` says."""
        if (self._job is None or self._job.done.is_set()) and not self._tasks.stopped:
            self._job = self._tasks.start(self._listen)
        self._hearers = [*self._hearers, hearer]
        try:
            yield
        finally:
            self._hearers = [other for other in self._hearers if other is not hearer]
            if not self._hearers and self._job is not None:
                self._job.scope.cancel()
                self._job = None

    def _notified(self, session_id: str | None) -> None:
        for hearer in self._hearers:
            hearer(session_id)

    async def _listen(self) -> None:
        while True:
            try:
                await self._store.listen(self._notified)
            except StoreUnavailableError as error:
                logger.debug("lost the store's notifications: %s", error)
            except StoreError as error:
                logger.warning("cannot listen to the store, so followers lag: %s", error)
                await anyio.sleep(10)
            await anyio.sleep(0.2)
