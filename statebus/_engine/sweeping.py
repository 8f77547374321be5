"""Letting go of idle sessions: from memory, and with ``ttl`` from the store."""

import time

import anyio

from statebus._engine.core import Core
from statebus._model.values import new_id
from statebus._state.subscribers import logger
from statebus.errors import StoreError

_SWEEP_EVERY = 30.0
_EXPIRE_AT_ONCE = 200


async def sweep_cache(core: Core) -> None:
    while True:
        await anyio.sleep(_SWEEP_EVERY)
        core.cache.sweep()


class Expiry:
    """Deletes the sessions that have been idle for ``ttl`` seconds and are in no turn.

    The store knows a turn by its lease, and an outage lets the leases of live turns run out. So
    this checks, as often as a turn renews its lease, that the store takes writes. After a gap in
    which a lease could have run out, it waits one lease for the turns to renew theirs. Only an
    outage that begins between a check and the expiry straight after it goes unnoticed.
    """

    def __init__(self, core: Core, ttl: float) -> None:
        self._core = core
        self._ttl = ttl
        self._name = new_id()
        self._last_contact = self._calm_from = time.time()

    async def run(self) -> None:
        core, every = self._core, min(_SWEEP_EVERY, self._ttl / 4)
        due = time.monotonic() + every
        while True:
            await anyio.sleep(min(every, core.options.lease / 4))
            try:
                while await self._is_calm() and time.monotonic() >= due:
                    expired = await core.store.expire(self._ttl, _EXPIRE_AT_ONCE)
                    for session_id in expired:
                        core.remover.forget(session_id, "expired")
                    if not expired:
                        due = time.monotonic() + every
            except StoreError as error:
                logger.warning("cannot expire idle sessions: %s", error)

    async def _is_calm(self) -> bool:
        lease = self._core.options.lease
        # Ending a lease that nobody holds changes nothing, but waits for all that a write does.
        await self._core.store.release(self._name, self._name)
        now = time.time()  # Unlike the monotonic clock, this counts a machine's sleep.
        if not 0 <= now - self._last_contact < lease * 0.6:
            self._calm_from = now + lease
        self._last_contact = now
        return now >= self._calm_from
