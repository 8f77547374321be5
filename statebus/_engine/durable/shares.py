"""Dividing a store's sessions among the workers of one name."""

import time
import zlib
from collections.abc import Callable, Iterable

import anyio

from statebus._model.values import new_id
from statebus._state.subscribers import logger
from statebus.errors import NotFoundError, StoreError
from statebus.stores import Store

SHARES = 16
#: Seconds between a worker's attendances, and between those during a handover.
_TICK = 1.0
_HANDOVER_TICK = 0.1


def share_of(session_id: str) -> int:
    return zlib.crc32(session_id.encode()) % SHARES


class Shares:
    """The shares that one worker holds, each by a lease.

    Every worker sees the same list of live workers, and wants the shares that fall to it. It stops
    serving one that it no longer wants, and gives that up once ``is_quiet(share)``, so that the
    next worker starts from saved places. But while one slow call keeps a share, which is what
    ``is_stuck(share)`` says, it goes on serving that share's other sessions.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        lease: float,
        is_quiet: Callable[[int], bool],
        is_stuck: Callable[[int], bool],
    ) -> None:
        self._store = store
        self._name = name
        self._lease = lease
        self._is_quiet = is_quiet
        self._is_stuck = is_stuck
        self.worker_id = new_id()
        self._wanted: set[int] = set()
        self._serving: set[int] = set()
        #: When each lease runs out, counted from before it was asked for.
        self._until: dict[int, float] = {}
        self._revision: int | None = None
        #: Set when the worker stops, after which it wants no share.
        self.retiring = False

    def has(self, share: int) -> bool:
        return share in self._serving and time.monotonic() < self._until.get(share, 0)

    @property
    def is_complete(self) -> bool:
        """Whether it holds every share that it wants."""
        return self._wanted <= self._until.keys()

    @property
    def pause(self) -> float:
        """Seconds until the next `attend`."""
        settled = self._until.keys() == self._wanted
        return min(_TICK if settled else _HANDOVER_TICK, self._lease / 6)

    async def attend(self) -> bool:
        """Take, renew and give up leases. Returns whether there may be work that no hint names."""
        seconds = 0 if self.retiring else self._lease
        roster = await self._store.attend(self._name, self.worker_id, seconds)
        if roster is None:
            raise NotFoundError(
                f"the durable subscriber {self._name!r} was removed, and has stopped"
            )
        had = set(filter(self.has, range(SHARES)))
        workers = sorted({*roster.workers, self.worker_id})
        mine = range(workers.index(self.worker_id), SHARES, len(workers))
        self._wanted = set() if self.retiring else set(mine)
        unwanted = self._until.keys() - self._wanted
        self._serving = self._wanted | set(filter(self._is_stuck, unwanted))
        await self._release(filter(self._is_quiet, unwanted))
        renew_by = time.monotonic() + self._lease * 2 / 3
        gained: set[int] = set()
        async with anyio.create_task_group() as tasks:
            for share in self._wanted | self._until.keys():
                if self._until.get(share, 0) < renew_by:
                    tasks.start_soon(self._take, share, gained)
        revised, self._revision = roster.revision != self._revision, roster.revision
        return revised or bool(gained or set(filter(self.has, range(SHARES))) - had)

    async def leave(self) -> None:
        self._wanted, self._serving = set(), set()
        await self._release(list(self._until))
        await self._store.attend(self._name, self.worker_id, 0)

    async def _take(self, share: int, gained: set[int]) -> None:
        until = time.monotonic() + self._lease
        try:
            granted = await self._store.lease(self._lease_id(share), self.worker_id, self._lease)
        except StoreError as error:
            logger.debug("subscriber %r cannot renew a lease: %s", self._name, error)
            return
        if not granted:
            self._until.pop(share, None)
            return
        if share in self._serving and not self.has(share):
            gained.add(share)  # Hints were dropped while it was not ours.
        self._until[share] = until

    async def _release(self, shares: Iterable[int]) -> None:
        async def release(share: int) -> None:
            try:
                await self._store.release(self._lease_id(share), self.worker_id)
            except StoreError as error:
                logger.debug("subscriber %r cannot release a lease: %s", self._name, error)

        async with anyio.create_task_group() as tasks:
            for share in list(shares):
                del self._until[share]
                tasks.start_soon(release, share)

    def _lease_id(self, share: int) -> str:
        # Leases are named like sessions. No one gives a session an id that starts like this.
        return f"\x1fsubscriber {share} {self._name}"
