"""Delivery to one async subscriber.

Events wait in lanes: one for everything, or with concurrency one for each session. When the buffer
is full, a lane gets a `Gap` in place of further events, which are read back from the log in turn.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import anyio

from statebus._engine.causes import CAUSE, Cause
from statebus._engine.log import PAGE
from statebus._engine.tasks import Bell, Job, patiently
from statebus._state.subscribers import FREE_DEPTH, Cascade
from statebus.errors import StateBusError
from statebus.events import Event
from statebus.stores import Head

if TYPE_CHECKING:
    from statebus._engine.core import Core

_EVENTS_BETWEEN_YIELDS = 128


class Gap:
    """Runs of seqs that this bus committed to one log. Others' commits lie between the runs.

    ``owed`` counts the events in it that the subscriber wants and has not had.
    """

    __slots__ = ("cascade", "depth", "first", "owed", "runs")

    def __init__(self, first: Event, cascade: Cascade, depth: int) -> None:
        self.first = first
        self.runs = [[first.seq, first.seq]]
        self.owed = 1
        self.cascade = cascade
        self.depth = depth

    def suits(self, cascade: Cascade, depth: int) -> bool:
        """Whether an event can join without hiding from a drain, or sharing a deep one's blame."""
        if max(depth, self.depth) < FREE_DEPTH:
            return cascade.generation >= self.cascade.generation
        return cascade is self.cascade and min(depth, self.depth) >= FREE_DEPTH

    def extend(self, seq: int) -> None:
        if self.runs[-1][1] == seq - 1:
            self.runs[-1][1] = seq
        else:
            self.runs.append([seq, seq])

    def next_cascade(self) -> Cascade:
        """The events of a shallow gap came from unrelated writes, so each begins its own."""
        return self.cascade if self.depth >= FREE_DEPTH else Cascade(self.cascade.generation)


Lane = deque[tuple[Event | Gap, Cascade, int]]


class Mailbox:
    def __init__(
        self,
        handler: Callable[[Any], Awaitable[object]],
        types: tuple[type[Event], ...],
        size: int,
        concurrency: int,
    ) -> None:
        self.core: Core
        self.handler = handler
        self.size = size
        self.buffered = self.lag = 0
        self.handling: dict[object, Event] = {}
        self.workers: set[Job] = set()
        self._types = types
        self._concurrency = concurrency
        self._lanes: dict[str, Lane] = {}
        self._ready: deque[str] = deque()
        self._gaps: dict[str, Gap] = {}
        self._work = Bell()
        self._running = 0
        self._resting = self._closed = False

    def offer(self, event: Event) -> None:
        """Take an event from the writer, at a cost that does not depend on the handler."""
        wanted = isinstance(event, self._types)
        gap = self._gaps.get(event.session_id)
        if self._closed or not (wanted or gap):
            return
        cascade, depth = self.core.origin()
        self.lag += wanted
        if gap and gap.first.log_id == event.log_id and (not wanted or gap.suits(cascade, depth)):
            gap.extend(event.seq)
            if wanted:
                gap.owed, gap.depth = gap.owed + 1, max(gap.depth, depth)
        elif wanted and self.buffered < self.size:
            self.buffered += 1
            self._gaps.pop(event.session_id, None)
            self._enqueue(event.session_id, event, cascade, depth)
        elif wanted:
            gap = self._gaps[event.session_id] = Gap(event, cascade, depth)
            self._enqueue(event.session_id, gap, cascade, depth)

    def close(self) -> None:
        """Drop what is waiting. An event that is being handled runs to its end."""
        self._closed = True
        for lane in self._lanes.values():
            while lane:
                self.core.outstanding.remove(lane.pop()[1].generation)
        self._gaps.clear()
        self.buffered = self.lag = 0
        self._work.ring()

    def _enqueue(self, session_id: str, item: Event | Gap, cascade: Cascade, depth: int) -> None:
        self.core.outstanding.add(cascade.generation)
        name = session_id if self._concurrency > 1 else ""
        if name in self._lanes:
            self._lanes[name].append((item, cascade, depth))
            return
        self._lanes[name] = deque([(item, cascade, depth)])
        self._ready.append(name)
        if self._resting:
            self._resting = False
            self._work.ring()
        elif self._running < self._concurrency:
            self._running += 1
            self.workers = {job for job in self.workers if not job.done.is_set()}
            self.workers.add(self.core.tasks.start(self._run))

    async def _run(self) -> None:
        handled = 0
        try:
            while not self._closed:
                if self._ready:
                    await self._serve(self._ready.popleft())
                    handled += 1
                    if not handled % _EVENTS_BETWEEN_YIELDS:
                        await anyio.lowlevel.checkpoint()
                elif self._resting:
                    return  # One idle worker is enough.
                else:
                    self._resting = True
                    CAUSE.set(None)
                    await self._work.next().wait()
        finally:
            self._running -= 1

    async def _serve(self, name: str) -> None:
        lane = self._lanes[name]
        item, cascade, depth = lane.popleft()
        try:
            if isinstance(item, Gap):
                await self._fill(item)
            else:
                self.buffered -= 1
                await self._handle(item, cascade, depth)
        finally:
            if lane:
                self._ready.append(name)
            else:
                del self._lanes[name]
            self.core.outstanding.remove(cascade.generation)

    async def _fill(self, gap: Gap) -> None:
        session_id, log_id = gap.first.session_id, gap.first.log_id
        if self._gaps.get(session_id) is gap:
            del self._gaps[session_id]
        try:
            for first, last in gap.runs:
                for after in range(first - 1, last, PAGE):
                    at, limit = Head(log_id, after), min(PAGE, last - after)
                    _, events = await patiently(self.core.log.read, session_id, at, limit)
                    for event in events:
                        if self._closed:
                            return
                        if isinstance(event, self._types):
                            gap.owed -= 1
                            await self._handle(event, gap.next_cascade(), gap.depth)
        except StateBusError as error:
            self.core.subscribers.report(error, gap.first, self.handler)
        finally:
            self.lag = max(self.lag - gap.owed, 0)

    async def _handle(self, event: Event, cascade: Cascade, depth: int) -> None:
        cause = Cause(cascade, depth, self.handler)
        CAUSE.set(cause)
        self.handling[cause] = event
        try:
            await self.handler(event)
        except BaseException as error:
            await pass_on_cancellation(error)
            self.core.subscribers.report(error, event, self.handler)
        finally:
            cause.active = False
            del self.handling[cause]
            self.lag = max(self.lag - 1, 0)


async def pass_on_cancellation(error: BaseException) -> None:
    """Raise if this task is being cancelled or interrupted, rather than the user's code failing.

    That code may raise `SystemExit`, or a `CancelledError` from awaiting some other task.
    """
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        raise error
    if not isinstance(error, Exception):
        await anyio.lowlevel.checkpoint_if_cancelled()
