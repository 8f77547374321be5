"""A worker's place in one log, and the delivery of what comes after it."""

import time
from collections.abc import Callable, Sequence

import anyio

from statebus._cursors import CopiedLogId, names_its_copies
from statebus._engine.delivery.causes import CAUSE, Cause
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.durable.answers import Call
from statebus._engine.durable.shares import share_of
from statebus._engine.durable.spec import Spec
from statebus._engine.runtime.calling import pass_on_cancellation
from statebus._engine.storage.bindings import BINDINGS, Binding
from statebus._engine.storage.labels import fork_point
from statebus._engine.storage.reader import PAGE, LogReader, LostWritesError, Position, Read
from statebus._state.subscribers import logger, wants
from statebus.errors import CorruptLogError, NewerFormatError
from statebus.events import Event, SessionRemoved
from statebus.stores import Progress

#: Seconds after which a session with more events lets the others have a turn.
_SLICE = 1.0
#: Seconds for which events that have been read are taken not to have been erased elsewhere.
_FRESH = 0.25


class Place:
    """Where a worker is in one log, or with one removal. The store has ``saved``.

    It is ``busy`` while it waits for its turn or is being delivered. It is ``void`` once the store
    proves to have another place, and ``done`` once its notice is heard.
    """

    def __init__(self, saved: Progress) -> None:
        self.saved = saved
        self.session_id = saved.session_id
        self.share = share_of(saved.session_id)
        self.at = Position(saved.log_id, saved.seq)
        self.parked = saved.parked
        self.busy = self.void = self.done = False
        #: Whether a hint came while it was busy.
        self.hinted = False
        self.failures = 0
        #: The `time.monotonic` before which it is not tried again, and when its handler was called.
        self.retry_at = 0.0
        self.called_at: float | None = None
        #: Up to this seq, events go one at a time, to find the one that failed a batch.
        self.singly_until = 0
        self.failed_as_batch = False
        #: Which drain had begun when the store was last asked for its head.
        self.epoch = 0
        #: When its page was read, and how many logs the bus had rewritten by then.
        self.read_at = 0.0, 0

    @property
    def is_failing(self) -> bool:
        """Whether its very next event has failed, and not only a batch that holds it."""
        return bool(self.failures) and not self.failed_as_batch

    def continues(self, row: Progress) -> bool:
        saved = self.saved
        same = (saved.log_id, saved.removal, saved.seq, saved.parked)
        return not self.void and same == (row.log_id, row.removal, row.seq, row.parked)

    def is_ahead_of(self, other: "Place") -> bool:
        same_log = self.at.log_id == other.at.log_id and not self.saved.removal
        return same_log and other.at.seq < self.at.seq <= other.saved.head

    def to_save(self) -> Progress | None:
        return None if self.done else self.saved._replace(seq=self.at.seq, parked=self.parked)

    @property
    def lag(self) -> int:
        return int(not self.done) if self.saved.removal else max(self.saved.head - self.at.seq, 0)


class Failure(Exception):
    """An event could not be delivered, because of ``error``."""

    def __init__(self, error: BaseException, event: Event | None) -> None:
        self.error = error
        self.event = event


class Deliverer:
    """Calls one subscriber's handler."""

    def __init__(
        self,
        spec: Spec,
        reader: LogReader,
        publisher: Publisher,
        may_go_on: Callable[[Place], bool],
        moved_on: Callable[[Place], None],
    ) -> None:
        self._spec = spec
        self._reader = reader
        self._publisher = publisher
        self._may_go_on = may_go_on
        self._moved_on = moved_on
        self._slots = anyio.Semaphore(spec.concurrency, fast_acquire=True)
        self._decoding = anyio.Lock(fast_acquire=True)

    async def deliver(self, place: Place) -> None:
        """Deliver a removal's notice, or some of the events after a place, and move it on."""
        if place.saved.removal:
            await self._notify(place)
            return
        events, end, head = await self._read(place)
        if not self._may_go_on(place):
            return
        place.saved = place.saved._replace(head=head)
        wanted = [event for event in events if wants(self._spec.types, event)]
        together = self._spec.batch and place.at.seq >= place.singly_until
        calls = [wanted] if wanted and together else [[event] for event in wanted]
        stop_at, read_at = time.monotonic() + _SLICE, place.read_at
        for call in calls:
            if time.monotonic() > stop_at or place.read_at is not read_at:
                return
            self._move(place, Position(end.log_id, call[0].seq - 1))
            if not await self._call(place, call):
                return
            place.failures = 0
            self._move(place, Position(end.log_id, call[-1].seq))
        if events:
            place.failures = 0
            self._move(place, end)

    def _move(self, place: Place, to: Position) -> None:
        if to.seq > place.at.seq:
            self._moved_on(place)
        if to.seq > place.at.seq or to.commit is not None:
            place.at = to

    async def _read(self, place: Place) -> Read:
        session_id, limit = place.session_id, PAGE
        place.read_at = time.monotonic(), self._reader.rewrites
        while True:
            try:
                read = await self._reader.read(session_id, place.at, limit, self._decoding)
                break
            except LostWritesError:
                raise
            except (CorruptLogError, NewerFormatError) as error:
                if limit == 1:
                    place.failed_as_batch = False
                    raise Failure(error, None) from None
                limit //= 2  # Deliver the sound records that come before the bad one.
        if names_its_copies(place.at.log_id):
            return read
        # Release 1.0 said what a fork had inherited only in its metadata.
        last, mark = fork_point(await self._reader.store.describe(session_id)), place.at.log_id
        events = [e.replace(log_id=CopiedLogId(mark)) if e.seq <= last else e for e in read.events]
        return read._replace(events=events)

    def _may_be_erased(self, place: Place) -> bool:
        """A page can wait long for a slow handler. An erasure is a write, and so leaves a hint."""
        at, rewrites = place.read_at
        is_doubtful = rewrites != self._reader.rewrites or time.monotonic() > at + _FRESH
        return place.hinted and is_doubtful

    async def _notify(self, place: Place) -> None:
        row, missed = place.saved, place.saved.head - place.at.seq
        notice = SessionRemoved._now(row.session_id, row.log_id, row.head, row.removed, missed)
        if wants(self._spec.types, notice):
            if not await self._call(place, [notice]):
                return
        elif missed:
            logger.warning(
                "session %r was %s before subscriber %r had heard its last %d events",
                *(row.session_id, row.removed, self._spec.name, missed),
            )
        place.done = True
        self._moved_on(place)

    async def _call(self, place: Place, events: Sequence[Event]) -> bool:
        """Return False if the place is no longer this worker's to move."""
        spec = self._spec
        async with self._slots:
            if not place.saved.removal and self._may_be_erased(place):
                fresh = {event.seq: event for event in (await self._read(place)).events}
                if events[-1].seq not in fresh:
                    return False
                events = [fresh[event.seq] for event in events]
            if not self._may_go_on(place):
                return False
            cause = Cause(Call(self._publisher.outstanding.generation, events), 1, spec.handler)
            CAUSE.set(cause)
            BINDINGS.set((Binding(self._reader, place.session_id, place.at.log_id),))
            place.called_at = time.monotonic()
            try:
                await spec.handler(list(events) if spec.batch else events[0])
            except BaseException as error:
                await pass_on_cancellation(error)
                place.failed_as_batch = len(events) > 1
                if place.failed_as_batch:
                    place.singly_until = events[-1].seq
                raise Failure(error, events[0]) from None
            finally:
                cause.active, place.called_at = False, None
        return True
