"""Listing with each session's status, which is worked out from the log where a store lacks it.

A status is missing from what release 1.0 wrote, and from a store that does not keep statuses.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence

import anyio

from statebus._engine.runtime.sync import FifoLock
from statebus._engine.storage.reader import LogReader, Position
from statebus._state.subscribers import logger
from statebus._state.turns import status_of
from statebus.errors import CorruptLogError, SessionDeleted, StoreError, StoreUnavailableError
from statebus.stores import Head, Listing, Store

_REMEMBERED = 10_000
#: How many sessions are looked at together, once some have proved not to have the wanted status.
_SCAN = 100
_ALL = 500
#: Seconds that a listing waits for the store to record what it found.
_RECORDING = 1.0


class Lister:
    """Reads one store's listings, and fills in their statuses."""

    def __init__(self, reader: LogReader) -> None:
        self._reader = reader
        self._store = reader.store
        self._lists_by_status = not _overrides_plain_listing_only(self._store)
        #: What was worked out, for when it cannot be recorded. None stands for a damaged log.
        self._known: OrderedDict[str, tuple[Head, str | None]] = OrderedDict()
        self._folding = FifoLock()

    async def describe(self, session_id: str) -> Listing | None:
        listing = await self._store.describe(session_id)
        if listing is None or not self._should_have_status:
            return listing
        return (await self._complete([listing]))[0]

    async def page(
        self, status: str | None, limit: int, after: str | None, labels: Collection[str]
    ) -> list[Listing]:
        """Return up to ``limit`` listings, with that status unless it is None."""
        store = self._store
        if status is None:
            page = await store.sessions(limit, after, labels)
            return await self._complete(page) if self._should_have_status else page
        found: list[Listing] = []
        size = limit
        while True:
            if store.keeps_status and self._lists_by_status:
                page = await store.sessions_by_status(status, size, after, labels)
            else:
                page = await store.sessions(size, after, labels)
            found += [one for one in await self._complete(page) if one.status == status]
            if len(found) >= limit or len(page) < size:
                return found[:limit]
            size, after = max(limit, _SCAN), page[-1].position

    @property
    def _should_have_status(self) -> bool:
        """A custom store that keeps no statuses has its logs read only to filter by one."""
        return self._store._format == 1 or (self._store.keeps_status and self._lists_by_status)

    async def _complete(self, page: Sequence[Listing]) -> list[Listing]:
        completed, found = list(page), []
        for place, listing in enumerate(page):
            if listing.status is None:
                head = Head(listing.log_id, listing.seq)
                if status := await self._status_at(listing.session_id, head):
                    completed[place] = listing._replace()  # The store may still hold the original.
                    completed[place].status = status
                    found.append((listing.session_id, head, status))
        if found and self._store.keeps_status:
            with anyio.move_on_after(_RECORDING):
                try:
                    await self._store.record_status(found)
                except StoreError as error:
                    logger.debug("cannot record the statuses of listed sessions: %s", error)
        return completed

    async def _status_at(self, session_id: str, head: Head) -> str | None:
        await self._folding.acquire()  # So that listings that run together read each log once.
        try:
            known_head, status = self._known.get(session_id, (None, None))
            if known_head != head:
                status = status_of(await self._reader.past(session_id, Position(*head)))
        except StoreUnavailableError:
            raise
        except SessionDeleted:
            return None
        except Exception as error:  # One log that cannot be read must not hide the others.
            logger.warning("the status of session %r is unknown: %s", session_id, error)
            if not isinstance(error, CorruptLogError):
                return None
            status = None
        finally:
            self._folding.leave()
        self._known[session_id] = head, status
        self._known.move_to_end(session_id)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return status


async def all_listings(store: Store, labels: Collection[str]) -> list[Listing]:
    """List every session with these labels, the most recently written first."""
    found: dict[str, Listing] = {}
    after, is_first = None, True
    while True:
        page = await store.sessions(_ALL, after, labels)
        new = [listing for listing in page if listing.session_id not in found]
        found.update((listing.session_id, listing) for listing in new)
        if len(page) == _ALL and (is_first or new):
            after = page[-1].position
        elif after is not None and is_first:
            after, is_first = None, False  # One that was written meanwhile has moved to the front.
        else:
            return list(found.values())


def _overrides_plain_listing_only(store: Store) -> bool:
    """Say whether a subclass changes `sessions`, which listing by status would then bypass."""
    for cls in type(store).__mro__:
        if "sessions_by_status" in vars(cls):
            break
        if "sessions" in vars(cls):
            return True
    return False
