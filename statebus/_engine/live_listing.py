"""Pages of the listing that stay up to date.

Watchers with the same query share a page, and one task keeps all of a bus's pages. It works in
rounds. Each round it finds out once what has become of the sessions that moved, and reads again
only the pages that hold one of them, or that one of them may have joined. So a write costs the
store the same however many watchers there are, unless it concerns them.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from typing import Self

import anyio

from statebus._engine.core import Core
from statebus._engine.listing import Query, SessionInfo, read_page
from statebus._engine.runtime.sync import FifoLock, Notifier
from statebus._engine.runtime.tasks import Job, for_each
from statebus._engine.storage.labels import metadata_of, scalar_labels
from statebus._state.subscribers import logger
from statebus.errors import MisuseError, StateBusError, StoreUnavailableError
from statebus.stores import Listing

#: The least seconds between two rounds, which is what coalesces the writes of a streaming reply.
_PAUSE = 0.25
#: Hints can be lost. So this often the listed heads are compared, and this seldom a page is read.
_COMPARE_EVERY = 2.0
_READ_EVERY = 60.0
_HEADS_AT_ONCE = 1000


def _marks(sessions: list[SessionInfo]) -> list[tuple[str, str, bool]]:
    return [(info.id, info.cursor, info.abandoned) for info in sessions]


class _Page:
    """The answer to one query. ``cursors`` has those of its sessions, by id and in order."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.watchers = 0
        self.sessions: list[SessionInfo] = []
        self.cursors: dict[str, str] = {}
        self.error: Exception | None = None
        self.changed = Notifier()
        self.reading = FifoLock()
        self.is_stale = False
        self.read_at = time.monotonic()
        self._begun = self._done = 0

    async def running(self) -> list[str]:
        return [info.id for info in self.sessions if info.status == "running"]

    def alive(self) -> set[str]:
        return {one.id for one in self.sessions if one.status == "running" and not one.abandoned}

    async def read(self, core: Core) -> None:
        """Make it hold every commit made before this call. Calls that wait share the next read."""
        needed = self._begun + 1
        await self.reading.acquire()
        try:
            if self._done < needed:
                self._begun += 1
                sessions = await read_page(core, self.query)
                self._done, self.read_at, self.error = self._begun, time.monotonic(), None
                if _marks(sessions) != _marks(self.sessions):
                    self.sessions = sessions
                    self.cursors = {info.id: info.cursor for info in sessions}
                    self.changed.notify()
        finally:
            self.reading.leave()


class LivePages:
    """All the pages that are being watched on one bus."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._pages: dict[Query, _Page] = {}
        self._job: Job | None = None
        self._hinted = Notifier()
        self._moved: set[str] = set()
        self._compare_at = 0.0

    @contextmanager
    def hold(self, query: Query) -> Iterator[_Page]:
        if self._job is None:
            self._hearing = ExitStack()
            self._hearing.enter_context(self.core.moves.hear(self._hear))
            self._job = self.core.tasks.start(self._keep_up)
        page = self._pages.get(query) or self._pages.setdefault(query, _Page(query))
        page.watchers += 1
        try:
            yield page
        finally:
            page.watchers -= 1
            if not page.watchers:
                del self._pages[query]
            if not self._pages:
                self._hearing.close()
                self._job.scope.cancel()
                self._job, self._moved = None, set()

    def _hear(self, session_id: str | None) -> None:
        if session_id is None:
            self._compare_at = 0.0
        else:
            self._moved.add(session_id)
        self._hinted.notify()

    async def _keep_up(self) -> None:
        while True:
            if not self._moved and self._compare_at:
                with anyio.move_on_after(_COMPARE_EVERY):
                    await self._hinted.next().wait()
            began = time.monotonic()
            moved, self._moved = self._moved, set()
            try:
                await self._round(moved)
            except Exception as error:
                self._moved |= moved
                self._failed(error)
            await anyio.sleep(max(_PAUSE, time.monotonic() - began))

    def _failed(self, error: Exception) -> None:
        if isinstance(error, StoreUnavailableError):
            logger.debug("cannot keep the watched listings up to date: %s", error)
            return
        for page in self._pages.values():
            page.error, page.is_stale = error, True
            page.changed.notify()

    async def _round(self, moved: set[str]) -> None:
        pages, now = list(self._pages.values()), time.monotonic()
        for page in pages:
            # A read that is under way may be from before the move, whatever it turns out to hold.
            may_hold = page.reading.held or not page.cursors.keys().isdisjoint(moved)
            page.is_stale |= bool(moved and may_hold) or page.read_at + _READ_EVERY < now
        if moved and (others := [page for page in pages if not page.is_stale]):
            await self._mark_joined(others, await self._describe(moved))
        if self._compare_at <= now:
            await self._compare_heads([page for page in pages if not page.is_stale])
        for page in pages:
            if page.is_stale and page.watchers:
                await page.read(self.core)
                page.is_stale = False

    async def _describe(self, moved: set[str]) -> list[Listing]:
        """Sessions that were just written lead the listing, so one page has nearly all of them."""
        store = self.core.store
        recent = await store.sessions(2 * len(moved), None, ()) if len(moved) > 1 else []
        found = [listing for listing in recent if listing.session_id in moved]
        for session_id in moved - {listing.session_id for listing in found}:
            if listing := await store.describe(session_id):
                found.append(listing)
        return found

    async def _mark_joined(self, pages: list[_Page], listings: list[Listing]) -> None:
        by_label: defaultdict[str, list[_Page]] = defaultdict(list)
        for page in pages:
            by_label[min(page.query.labels, default="")].append(page)

        def mark(listing: Listing) -> None:
            labels = set(scalar_labels(metadata_of(listing)))
            is_unreadable = not labels and listing.metadata not in (None, b"{}")
            for label in list(by_label) if is_unreadable else ("", *labels):
                for page in by_label.get(label, ()):
                    _, wanted, status = page.query
                    has_status = None in (status, listing.status) or status == listing.status
                    page.is_stale |= has_status and (is_unreadable or wanted <= labels)

        await for_each(listings, mark)

    async def _compare_heads(self, pages: list[_Page]) -> None:
        """Find deletions, which a store need not name, and leases that have run out."""
        began = time.monotonic()
        due = self._compare_at = began + _COMPARE_EVERY
        ids = list({session_id for page in pages for session_id in page.cursors})
        cursors: dict[str, str] = {}
        for start in range(0, len(ids), _HEADS_AT_ONCE):
            heads = await self.core.store.heads(ids[start : start + _HEADS_AT_ONCE])
            cursors |= {id: f"{head.log_id}.{head.seq}" for id, head in heads.items()}
        if lapsed := {session_id for page in pages for session_id in page.alive()}:
            lapsed -= await self.core.store.leased(lapsed)
        for page in pages:
            has_lapsed = not lapsed.isdisjoint(page.cursors)
            page.is_stale |= has_lapsed or not page.cursors.items() <= cursors.items()
        if self._compare_at == due:  # No new doubt came. With many listed, compare less often.
            self._compare_at += 20 * (time.monotonic() - began)


class SessionsWatch:
    """A page of sessions: as it is now, and then each time that it changes, until the bus closes.

    Waiting for the next one may be cancelled, and loses nothing.
    """

    def __init__(self, pages: LivePages, query: Query, recover: bool) -> None:
        self._pages = pages
        self._recover = recover
        self._query = query
        self._stack = ExitStack()
        self._page: _Page | None = None
        self._given: list[SessionInfo] | None = None
        self._ended = False

    async def __aenter__(self) -> Self:
        core = self._pages.core
        core.lifetime.check()
        if self._page is not None or self._ended:
            raise MisuseError("a watch is entered once; call watch_sessions() again")
        with ExitStack() as stack:
            page = stack.enter_context(self._pages.hold(self._query))
            await page.read(core)
            if self._recover:
                stack.enter_context(core.reaper.watch(page.running))
            core.lifetime.on_closing.add(self._wake)
            stack.callback(core.lifetime.on_closing.discard, self._wake)
            self._page, self._stack = page, stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._ended = True
        self._stack.close()
        self._wake()  # Another task may still wait for the next page.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SessionInfo]:
        page, core = self._page, self._pages.core
        if page is None:
            raise MisuseError("enter the watch first: `async with bus.watch_sessions() as pages`")
        while core.lifetime.open and not self._ended:
            core.lifetime.check()
            if core.lifetime.closing:
                with suppress(StateBusError):  # The store may close meanwhile.
                    await page.read(core)
                self._ended = True
            elif page.error is not None:
                raise copy(page.error)
            if self._given is not page.sessions:
                self._given = page.sessions
                return list(page.sessions)
            if not self._ended:
                await page.changed.next().wait()
        raise StopAsyncIteration

    def _wake(self) -> None:
        if self._page is not None:
            self._page.changed.notify()
