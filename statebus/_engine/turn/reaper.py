"""Ending the turns of dead processes, for those who wait on their sessions.

An outage lets the leases of live turns run out too, and their holders may have a tool's result to
store. So a turn counts as dead only once it has had no lease for a while during which the store
took writes.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from statebus._engine.core import Core, Source
from statebus._engine.runtime.tasks import Job
from statebus._engine.turn.lease import recover_if_dead
from statebus._model.values import new_id
from statebus._state.subscribers import logger
from statebus.errors import StateBusError, StoreError, StoreUnavailableError

T = TypeVar("T")

#: The least seconds that a holder gets to reconnect after an outage.
_RECONNECT = 3.0
#: Seconds before a session whose log could not be read is tried again.
_DAMAGED = 60.0


class Reaper:
    """One task for a bus. Each of its sources names sessions that a turn may be holding."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lease = core.options.lease
        self._name = new_id()
        self._sources: Counter[Source] = Counter()
        self._job: Job | None = None
        self._followed: Counter[str] = Counter()
        #: The head of each followed session at the last look, and whether a turn held it then.
        self._heads: dict[str, tuple[object, bool | None]] = {}
        #: When each session that has no lease will count as dead.
        self._due: dict[str, float] = {}
        self._calm_from = 0.0
        self._last_look_failed = False

    @contextmanager
    def watch(self, source: Source) -> Iterator[None]:
        if self._job is None:
            self._job = self._core.tasks.start(self._run)
        self._sources[source] += 1
        try:
            yield
        finally:
            _leave(self._sources, source)
            if not self._sources:
                self._job.scope.cancel()
                self._job, self._heads, self._due = None, {}, {}

    @contextmanager
    def watch_followed(self, session_id: str) -> Iterator[None]:
        self._followed[session_id] += 1
        try:
            with self.watch(self._held_and_quiet):
                yield
        finally:
            _leave(self._followed, session_id)

    async def _held_and_quiet(self) -> list[str]:
        """Ask about a followed session only once it has stopped moving, and then only once."""
        heads: dict[str, tuple[object, bool | None]] = {}
        for session_id in list(self._followed):
            tail = self._core.heads.tails.get(session_id)
            head = tail and tail.head[:2]
            before, is_held = self._heads.get(session_id, (None, None))
            if head != before:
                is_held = None
            elif is_held is None:
                is_held = await self._is_held(session_id)
            heads[session_id] = head, is_held
        self._heads = heads
        return [session_id for session_id, (_, is_held) in heads.items() if is_held]

    async def _is_held(self, session_id: str) -> bool:
        try:
            listing = await self._core.store.describe(session_id)
            if listing is not None and listing.status is None:
                return (await self._core.current(session_id)).turns.active is not None
        except StoreUnavailableError:
            raise
        except StateBusError:  # Its followers get that error themselves.
            return False
        return listing is not None and listing.status == "running"

    async def _run(self) -> None:
        while self._core.lifetime.open:
            try:
                await self._look()
                self._last_look_failed = False
            except StoreError as error:
                logger.debug("cannot look for dead turns: %s", error)
                self._last_look_failed = True
            await anyio.sleep(min(self._lease / 8, 1))

    def _note_outage(self) -> None:
        self._due, self._calm_from = {}, time.monotonic() + max(self._lease, _RECONNECT)

    async def _look(self) -> None:
        store, held = self._core.store, set[str]()
        began = time.monotonic()
        for source in list(self._sources):
            held.update(await source())
        if unleased := held and held - await store.leased(held):
            # Ending a lease that nobody holds changes nothing, but waits for all that a write does.
            await store.release(self._name, self._name)
        now = time.monotonic()
        if self._last_look_failed or now - began > max(self._lease / 2, 1):
            self._note_outage()  # The wait counts from its end, which is now.
        due = max(now + self._lease / 4, self._calm_from)
        self._due = {session_id: self._due.get(session_id, due) for session_id in unleased}
        async with anyio.create_task_group() as tasks:
            for session_id in [id for id, due in self._due.items() if due <= now][:200]:
                tasks.start_soon(self._recover, session_id)

    async def _recover(self, session_id: str) -> None:
        try:
            await recover_if_dead(self._core, session_id)
            self._due.pop(session_id, None)
        except StoreUnavailableError:
            self._note_outage()
        except StateBusError as error:
            logger.warning("cannot end the dead turn of session %r: %s", session_id, error)
            self._due[session_id] = time.monotonic() + _DAMAGED


def _leave(counts: Counter[T], key: T) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
