"""The right to run a session's turn: a place in this process's queue, then the store's lease."""

import time
from functools import partial

import anyio

from statebus._engine.core import Core
from statebus._engine.runtime.retry import retry_briefly, retry_while_unavailable
from statebus._engine.runtime.tasks import Job
from statebus._engine.storage.cache import CachedSession
from statebus._model.values import new_id
from statebus._state import turns
from statebus._state.subscribers import logger
from statebus.errors import StoreError

#: A lease that is not released runs out by itself, so the end of a turn waits little for it.
_RELEASE_PATIENCE = 1.0


class Lease:
    """One turn's claim on a session. It is ``held`` from `try_take` until `release`."""

    def __init__(self, core: Core, session: CachedSession) -> None:
        self._core = core
        self._session = session
        self._owner = new_id()
        self._ticket = session.turns.join()
        self._ending = anyio.Event()
        self._answered = anyio.Event()
        self._keeper: Job | None = None
        self._error: StoreError | None = None
        self._released = False
        self.held = False

    @property
    def is_first(self) -> bool:
        return self._ticket is None or self._ticket.is_set()

    async def reach_front(self) -> None:
        if self._ticket is not None:
            await self._ticket.wait()

    async def try_take(self) -> bool:
        """Ask the store once. On success the lease is renewed until `release`."""
        if not self.is_first or self._ending.is_set():
            return False
        self._answered = anyio.Event()
        self._keeper = self._core.tasks.start(self._keep)
        await self._answered.wait()
        if self._error is not None:
            raise self._error
        return self.held

    async def release(self) -> None:
        self._ending.set()
        try:
            await self._end_keeper()
        except anyio.get_cancelled_exc_class():
            if not self._core.tasks.stopped:
                await self._end_keeper()  # A program that exits cancels every task, but once.
            raise
        finally:
            if not self._released:
                self._released = True
                self._session.turns.leave(self._ticket)

    async def _end_keeper(self) -> None:
        if self._keeper is not None:
            await self._keeper.done.wait()
        if self.held:  # The keeper was cancelled.
            await self._give_back()

    async def _keep(self) -> None:
        """One task takes, renews and releases, so that those reach the store in that order."""
        store, session_id = self._core.store, self._session.id
        seconds = self._core.options.lease
        try:
            self.held = await retry_briefly(store.lease, session_id, self._owner, seconds)
        except StoreError as error:
            self._error = error
        except anyio.get_cancelled_exc_class():
            self._error, self.held = StoreError("the request for the lease was cancelled"), True
            raise  # It may have been granted, so `release` gives it back.
        finally:
            self._answered.set()
        pause = seconds / 3
        while self.held:
            with anyio.move_on_after(pause):
                await self._ending.wait()
            if self._ending.is_set():
                await self._give_back()
                return
            try:
                renewed = await store.lease(session_id, self._owner, seconds)
                pause = seconds / (3 if renewed else 12)
            except StoreError as error:
                logger.warning("cannot renew the lease on session %r: %s", session_id, error)
                pause = seconds / 12

    async def _give_back(self) -> None:
        try:
            release = partial(self._core.store.release, self._session.id, self._owner)
            await retry_while_unavailable(release, deadline=time.monotonic() + _RELEASE_PATIENCE)
        except StoreError as error:
            logger.warning("cannot release the lease on session %r: %s", self._session.id, error)
        self.held = False


async def recover_if_dead(core: Core, session_id: str) -> bool:
    core.lifetime.check()
    session = core.cache.hold(session_id)
    try:
        if session.turns.held or (await core.reader.current(session)).turns.active is None:
            return False
        lease = Lease(core, session)
        try:
            return await lease.try_take() and await core.pipeline.write(session_id, turns.recover)
        finally:
            await core.tasks.finish(lease.release)
    finally:
        core.cache.drop(session)
