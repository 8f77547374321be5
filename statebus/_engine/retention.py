"""Work that a bus does on the store in the background: packing, unused uploads and ``max_age``."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from statebus._engine import attachments
from statebus._engine.core import Core
from statebus._engine.erasure import erase_log
from statebus._model.values import new_id
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StateBusError, StoreUnavailableError
from statebus.events import Event
from statebus.stores import Listing

#: Seconds between looks for something to pack, and for which a session must have been idle.
_PACK_EVERY, _PACK_IDLE = 10.0, 30.0
_AT_ONCE = 50
#: Seconds for which a sweep waits for a session's turn. The next sweep tries again.
_BUSY = 5.0


def start(core: Core) -> None:
    def repeat(every: float, work: Callable[[], Awaitable[None]], what: str) -> None:
        core.sweeps.append(core.tasks.start(_repeat, every, work, what))

    options, store = core.options, core.store
    if store.can_pack:
        repeat(_PACK_EVERY, lambda: _pack(core), "pack sessions")
    if store.keeps_files:
        every = min(options.upload_ttl / 4, 600)
        repeat(every, lambda: _settle_links(core), "remove unused uploads")
    if options.max_age is not None:
        ageing = Ageing(core, options.max_age)
        repeat(min(ageing.every, 60), ageing.sweep, "erase old messages")


async def _repeat(every: float, work: Callable[[], Awaitable[None]], what: str) -> None:
    while True:
        await anyio.sleep(every)
        try:
            await work()
        except StateBusError as error:
            logger.warning("cannot %s: %s", what, error)


async def _pack(core: Core) -> None:
    while True:
        began = time.monotonic()
        if not await core.store.pack(_PACK_IDLE, _AT_ONCE):
            return
        await anyio.sleep(3 * (time.monotonic() - began))  # Leave most of the time to writers.


async def _settle_links(core: Core) -> None:
    store, age = core.store, core.options.upload_ttl
    while links := await store.loose_links(age, _AT_ONCE):
        for session_id in {session_id for session_id, _ in links}:
            loose = {file_id for linked, file_id in links if linked == session_id}
            try:
                used = set(await attachments.in_log(core, session_id))
            except StoreUnavailableError:
                raise
            except StateBusError as error:  # Its log may refer to them, so they stay with it.
                logger.warning("cannot tell which uploads are in use: %s", error)
                used = loose
            await store.settle_links(session_id, loose & used, loose - used, age)


class Ageing:
    """Erases the messages that have been stored for ``max_age`` seconds.

    A lease lets one worker sweep at a time. Its erasures are quiet, so a session whose last write
    is older than the cutoff of a complete sweep has nothing left, and later sweeps stop there.
    """

    def __init__(self, core: Core, max_age: float) -> None:
        self._core = core
        self._max_age = max_age
        self.every = min(max_age / 20, 6 * 3600)
        self._owner = new_id()
        self._next = 0.0
        self._done_until = -math.inf
        #: When the oldest message that each recent session still has was stored, or later.
        self._oldest: dict[tuple[str, str], float] = {}

    async def sweep(self) -> None:
        store, lease = self._core.store, self._core.options.lease
        name = f"\x1fmax_age {self._max_age:g}"  # No one gives a session such an id.
        is_ours = await store.lease(name, self._owner, 2 * min(self.every, 60) + lease)
        if not is_ours or time.monotonic() < self._next:
            return
        cutoff, after, is_complete = time.time() - self._max_age, None, True
        self._next, known, self._oldest = time.monotonic() + self.every, self._oldest, {}
        while page := await store.sessions(500, after):
            for listing in page:
                key = listing.session_id, listing.log_id
                oldest = known.get(key, listing.created_at)
                if oldest < cutoff and listing.updated_at >= self._done_until:
                    oldest = await self._erase(listing, cutoff) or oldest
                    is_complete &= oldest >= cutoff
                if listing.updated_at >= cutoff and oldest != listing.created_at:
                    self._oldest[key] = oldest
            if page[-1].updated_at < self._done_until:
                break
            after = page[-1].position
        if is_complete:
            self._done_until = cutoff - 60  # The store's clock may differ from the writers'.

    async def _erase(self, listing: Listing, cutoff: float) -> float | None:
        """Return when the oldest message that is left was stored, or None to try again."""
        oldest = time.time()

        def is_old(message_id: str, event: Event) -> bool:
            nonlocal oldest
            if (stored := event.at.timestamp()) >= cutoff:
                oldest = min(oldest, stored)
            return stored < cutoff

        try:
            with suppress(SessionDeleted):
                await erase_log(self._core, listing.session_id, is_old, quiet=True, patience=_BUSY)
        except StoreUnavailableError:
            raise
        except StateBusError as error:
            logger.warning("cannot erase the old messages of %r: %s", listing.session_id, error)
            return None
        return oldest
