"""The right to run a session's turn: a place in this process's line, then the store's lease.

The lease only says who may *start* a turn. Who may write is settled by the log, so a holder that
outlives its lease can do no harm.
"""

import anyio

from statebus._engine.core import Core
from statebus._engine.live import Live
from statebus._engine.tasks import Job
from statebus._model.values import new_id
from statebus._state import turns
from statebus._state.subscribers import logger
from statebus.errors import StoreError


class Lease:
    def __init__(self, core: Core, live: Live) -> None:
        self._core = core
        self._live = live
        self._owner = new_id()
        self._ticket = live.turns.join()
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
        if not self.is_first:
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
            if self._keeper is not None:
                await self._keeper.done.wait()
        finally:
            if not self._released:
                self._released = True
                self._live.turns.leave(self._ticket)

    async def _keep(self) -> None:
        """One task takes, renews and releases, so that those reach the store in that order."""
        store, session_id = self._core.store, self._live.session_id
        seconds = self._core.options.lease
        try:
            self.held = await store.lease(session_id, self._owner, seconds)
        except StoreError as error:
            self._error = error
        finally:
            self._answered.set()
        pause = seconds / 3
        while self.held:
            with anyio.move_on_after(pause):
                await self._ending.wait()
            try:
                if self._ending.is_set():
                    self.held = False
                    await store.release(session_id, self._owner)
                else:
                    await store.lease(session_id, self._owner, seconds)
                    pause = seconds / 3
            except StoreError as error:
                logger.warning("cannot update the lease on session %r: %s", session_id, error)
                pause = seconds / 12


async def recover_if_dead(core: Core, session_id: str) -> bool:
    core.check()
    live = core.lives.hold(session_id)
    try:
        if live.turns.held or (await core.log.current(live)).turns.active is None:
            return False
        lease = Lease(core, live)
        try:
            return await lease.try_take() and await core.write(session_id, turns.recover)
        finally:
            await core.tasks.finish(lease.release)
    finally:
        core.lives.drop(live)
