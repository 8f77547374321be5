"""The sessions that one worker has to serve: which are due, being delivered, waiting or parked."""

import heapq
import itertools
import math
import time
from collections import deque

import anyio

from statebus._engine.delivery.publisher import Publisher
from statebus._engine.durable.backlog import lag_of
from statebus._engine.durable.places import Deliverer, Failure, Place
from statebus._engine.durable.shares import Shares, share_of
from statebus._engine.durable.spec import Spec
from statebus._engine.runtime.calling import describe
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Job, Tasks
from statebus._engine.storage.reader import LogReader, LostWritesError
from statebus._model.values import clean_text
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StoreError, StoreUnavailableError
from statebus.stores import Progress

#: Seconds between saves of the places. A crash repeats about this much.
_SAVE_EVERY = 0.2
#: Seconds between questions about a few sessions. Hints gather meanwhile, so that a busy store gets
#: few large reads, which take much less from its writers than many small ones.
_PLAN_EVERY = 0.03
#: Sessions that the store is asked about at once, and that may wait to be tried again.
_AT_ONCE = 256
_MOST_RETRYING = 10_000
#: Pages that are read while the handler is busy with others.
_READ_AHEAD = 8
#: More are read of a few events each, since a server's store sends that many reads as one.
_SMALL_READ_AHEAD, _SMALL = 31, 16
_OUTAGE_PAUSE = 0.5
#: Seconds for which one call of the handler may hold up the handover of its share.
_SLOW_CALL = 1.0


class WorkQueue:
    """One task asks the store for places and saves them, so those two never race. Others deliver.

    ``due`` has the sessions that may have work, with their lag as far as it is known. A session has
    a `Place` only while it is busy or unsaved, so memory does not grow with the store.
    """

    def __init__(
        self, spec: Spec, reader: LogReader, publisher: Publisher, tasks: Tasks, lease: float
    ) -> None:
        self._spec = spec
        self._store = reader.store
        self._tasks = tasks
        self._report = publisher.report
        self.shares = Shares(reader.store, spec.name, lease, self._is_quiet, self._is_stuck)
        self.deliverer = Deliverer(spec, reader, publisher, self._may_go_on, self._moved_on)
        self.due: dict[str, int] = {}
        self.parked: dict[str, int] = {}
        self.lanes: set[Job] = set()
        self.stopping = False
        #: Notified whenever a session has been taken from ``due``, settled or saved.
        self.progressed = Notifier()
        self._places: dict[str, Place] = {}
        self._asking: list[str] = []
        self._ready: deque[Place] = deque()
        self._retries: list[tuple[float, int, Place]] = []
        self._unsaved: set[Place] = set()
        self._running = self._epoch = 0
        self._drains: dict[int, set[str]] = {}
        self._save_at = self._plan_at = 0.0
        self._order = itertools.count()
        self._wake = Notifier()

    @property
    def lag(self) -> int:
        busy = (place.lag for place in self._places.values() if not place.parked)
        return sum(self.due.values()) + sum(self.parked.values()) + sum(busy)

    def hint(self, session_id: str, lag: int = 1) -> None:
        """Look at a session, if it is this worker's."""
        place = self._places.get(session_id)
        if place is not None and (place.busy or place.done):
            place.hinted = True
        elif session_id not in self.due and self.shares.has(share_of(session_id)):
            self.due[session_id] = 0 if place or session_id in self.parked else lag
            if len(self.due) in (1, _AT_ONCE):  # Between the two, `run` has a time to wake at.
                self._wake.notify()

    def hurry(self) -> None:
        """Save the places, and look at the sessions that are due, now."""
        self._save_at = self._plan_at = 0.0
        self._wake.notify()

    def stop(self) -> None:
        self.stopping = True
        self._wake.notify()
        self.progressed.notify()

    async def drain(self) -> None:
        """Wait until the sessions that are due now are delivered and saved, or have failed."""
        self._epoch = epoch = self._epoch + 1
        ids = self._drains[epoch] = {*self.due, *self._asking, *self._places}
        try:
            for session_id in list(ids):
                self.look_again(session_id)
            while ids and not self.stopping:
                await self.progressed.next().wait()
            unsaved = {place: place.at.seq for place in self._unsaved}
            while not self.stopping and any(
                place in self._unsaved and place.saved.seq < seq for place, seq in unsaved.items()
            ):
                self.hurry()
                await self.progressed.next().wait()
        finally:
            del self._drains[epoch]

    async def run(self) -> None:
        while not self.stopping:
            woken, now = self._wake.next(), time.monotonic()
            while self._retries and self._retries[0][0] <= now:
                self.look_again(heapq.heappop(self._retries)[2].session_id)
            has_room = len(self._ready) < _AT_ONCE // 2 and len(self._retries) < _MOST_RETRYING
            may_plan = bool(self.due) and has_room
            is_urgent = bool(self._drains) or len(self.due) >= _AT_ONCE
            try:
                if self._unsaved and now >= self._save_at:
                    await self.save()
                elif may_plan and (is_urgent or now >= self._plan_at):
                    self._plan_at = now + _PLAN_EVERY
                    await self._plan()
                else:
                    times = [self._save_at] if self._unsaved else []
                    times += [self._plan_at] if may_plan else []
                    times += [retry[0] for retry in self._retries[:1]]
                    with anyio.move_on_after(min(times, default=math.inf) - now):
                        await woken.wait()
                    continue
            except StoreError as error:
                logger.warning("subscriber %r waits for the store: %s", self._spec.name, error)
                await anyio.sleep(_OUTAGE_PAUSE)
            await anyio.lowlevel.checkpoint()

    async def save(self) -> None:
        places = list(itertools.islice(self._unsaved, 4 * _AT_ONCE))
        changes = [(place.saved, place.to_save()) for place in places]
        outcomes = await self._store.advance(self._spec.name, changes)
        if len(places) == len(self._unsaved) or len(places) < 4 * _AT_ONCE:
            self._save_at = time.monotonic() + _SAVE_EVERY
        for place, (_, new), held in zip(places, changes, outcomes, strict=True):
            if held and new is not None:
                place.saved = new._replace(head=place.saved.head)
                if place.to_save() == place.saved:
                    self._unsaved.discard(place)
                    self._forget_if_idle(place)
            else:  # Its notice is done with, or an operator or a deletion has moved it.
                self._unsaved.discard(place)
                place.void, place.done = True, False
                self.look_again(place.session_id)
        self.progressed.notify()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    async def _plan(self) -> None:
        ids = self._asking = list(itertools.islice(self.due, _AT_ONCE))
        lags, epoch = {id: self.due.pop(id) for id in ids}, self._epoch
        try:
            rows = await self._store.progress(self._spec.name, ids)
        except BaseException:
            self.due = lags | self.due
            raise
        finally:
            self._asking = []
        # A session's removals come first, oldest first, and then its present log.
        rows.sort(key=lambda row: row.removal or math.inf, reverse=True)
        first = {row.session_id: row for row in rows}
        for session_id in ids:
            self._plan_session(session_id, first.get(session_id), epoch)
        self.progressed.notify()

    def _plan_session(self, session_id: str, row: Progress | None, epoch: int) -> None:
        place = self._places.get(session_id)
        self.parked.pop(session_id, None)
        if place is not None and (place.busy or place.done):
            place.hinted = True
            return
        if place is not None and (row is None or not place.continues(row)):
            self._unsaved.discard(self._places.pop(session_id))
            heard, place = place, row and Place(row)
            if place and place.saved.removal and heard.is_ahead_of(place):
                place.at = heard.at  # What was heard but not saved was not missed.
        if row is None or not self.shares.has(share_of(session_id)):
            self._settled(session_id, epoch)
            if place is not None and session_id in self._places:
                self._forget_if_idle(place)
            return
        place = self._places[session_id] = place or Place(row)
        place.saved, place.epoch = row, epoch
        if place.retry_at > time.monotonic():
            if place.is_failing:
                self._settled(session_id, epoch)
            return
        if place.parked is not None or not place.lag:
            if place.parked is not None:
                self.parked[session_id] = lag_of(row._replace(seq=place.at.seq))
            self._settled(session_id, epoch)
            self._forget_if_idle(place)
            return
        place.busy = True
        self._ready.append(place)
        if self._running < self._most_lanes(place):
            self._running += 1
            self.lanes = {lane for lane in self.lanes if not lane.done.is_set()}
            self.lanes.add(self._tasks.start(self._run_lane))

    def _most_lanes(self, place: Place) -> int:
        return self._spec.concurrency + (_SMALL_READ_AHEAD if place.lag <= _SMALL else _READ_AHEAD)

    async def _run_lane(self) -> None:
        try:
            while self._ready and not self.stopping:
                if self._running > self._most_lanes(self._ready[0]):
                    break
                place = self._ready.popleft()
                if len(self._ready) == _AT_ONCE // 2 - 1:
                    self._wake.notify()
                await self._serve(place)
        finally:
            self._running -= 1

    async def _serve(self, place: Place) -> None:
        head = place.saved.head
        try:
            await self.deliverer.deliver(place)
        except Failure as failure:
            self._failed(place, failure)
        except (SessionDeleted, LostWritesError):
            place.void = True  # The store knows what comes next.
            self._unsaved.discard(place)
            self._retry(place, 0.01)
        except Exception as error:
            logger.warning("subscriber %r cannot read a session: %s", self._spec.name, error)
            self._retry(place, _OUTAGE_PAUSE)
        else:
            if place.at.seq >= head and not place.saved.removal:
                self._settled(place.session_id, place.epoch)
            self._finish(place, again=bool(place.lag))

    def _failed(self, place: Place, failure: Failure) -> None:
        spec = self._spec
        self._report(failure.error, failure.event, spec.handler)
        # An outage of the store is not the event's fault, so it never parks one.
        is_outage = isinstance(failure.error, StoreUnavailableError)
        place.failures = max(place.failures + (not is_outage), 1)
        if place.is_failing:
            self._settled(place.session_id, math.inf)
        if is_outage or place.failures <= spec.retries or not place.is_failing:
            self._retry(place, _OUTAGE_PAUSE if is_outage else spec.pause_after(place.failures))
            return
        error = clean_text(describe(failure.error, 500), "error")
        place.parked, place.failures = error.replace("\0", "\ufffd"), 0
        self.parked[place.session_id] = place.lag
        logger.error(
            "subscriber %r has parked session %r at event %d; see `statebus subscribers`",
            *(spec.name, place.session_id, place.at.seq + 1),
        )
        self._moved_on(place)
        self.hurry()
        self._finish(place, again=False)

    def _retry(self, place: Place, pause: float) -> None:
        place.retry_at = time.monotonic() + pause
        heapq.heappush(self._retries, (place.retry_at, next(self._order), place))
        hinted, place.busy, place.hinted = place.hinted, False, False
        if hinted and not place.void:  # It may have been deleted, which ends the wait.
            self.look_again(place.session_id)
        self._wake.notify()

    def _finish(self, place: Place, again: bool) -> None:
        again, place.busy, place.hinted = again or place.hinted or place.void, False, False
        if place.done:
            self.hurry()  # The session's next log waits until this removal is gone.
        elif again:
            self.look_again(place.session_id)
        else:
            self._forget_if_idle(place)

    def look_again(self, session_id: str) -> None:
        """Have the store asked about a session, even if only to find that it is not ours."""
        place = self._places.get(session_id)
        if place is not None and (place.busy or place.done):
            place.hinted = True
        else:
            self.due.setdefault(session_id, 0)
            self._wake.notify()

    def _forget_if_idle(self, place: Place) -> None:
        retrying = (place.failures or place.retry_at > time.monotonic()) and self.shares.has(
            place.share
        )
        is_idle = not (place.busy or retrying or place in self._unsaved)
        if is_idle and self._places.get(place.session_id) is place:
            del self._places[place.session_id]

    def _settled(self, session_id: str, epoch: float) -> None:
        for began, ids in self._drains.items():
            if began <= epoch and session_id in ids:
                ids.remove(session_id)
                self.progressed.notify()

    def _moved_on(self, place: Place) -> None:
        if not place.void and place not in self._unsaved:
            self._unsaved.add(place)
            if len(self._unsaved) == 1:
                self._wake.notify()

    def _may_go_on(self, place: Place) -> bool:
        return not (self.stopping or place.void) and self.shares.has(place.share)

    def _is_quiet(self, share: int) -> bool:
        """Whether no handler is running for the share, and its places are saved."""
        self.parked = {id: lag for id, lag in self.parked.items() if share_of(id) != share}
        return not any(
            place.share == share and (place in self._unsaved or place.called_at is not None)
            for place in self._places.values()
        )

    def _is_stuck(self, share: int) -> bool:
        long_ago = time.monotonic() - _SLOW_CALL
        return any(
            place.share == share and place.called_at is not None and place.called_at < long_ago
            for place in self._places.values()
        )
