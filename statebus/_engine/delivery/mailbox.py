"""Delivery to one async subscriber.

Events wait in lanes: one for everything, or with concurrency one for each session. When the buffer
is full, a lane gets a `Gap` in place of further events, which are read back from the log in turn.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from statebus._cursors import CopiedLogId
from statebus._engine.delivery.causes import CAUSE, Cause, Origin, Outstanding
from statebus._engine.runtime.calling import pass_on_cancellation
from statebus._engine.runtime.retry import retry_while_unavailable
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Job, Tasks
from statebus._engine.storage.bindings import BINDINGS, Binding
from statebus._engine.storage.reader import PAGE, LogReader, Position, shortened
from statebus._model.event import Notice
from statebus._state.subscribers import FREE_DEPTH, Cascade, wants
from statebus.errors import StateBusError
from statebus.events import ContentErased, Event

_EVENTS_BETWEEN_YIELDS = 128


class Gap:
    """Runs of seqs that this bus committed to one log. Others' commits lie between the runs.

    ``owed`` counts the events in it that the subscriber wants and has not had.
    """

    __slots__ = ("cascade", "depth", "first", "owed", "restored", "runs")

    def __init__(self, first: Event, cascade: Cascade, depth: int) -> None:
        self.first = first
        self.runs = [[first.seq, first.seq]]
        self.owed = 1
        #: The last of its events that was published as a copy, which the log cannot tell.
        self.restored = first.seq if type(first.log_id) is CopiedLogId else 0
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
    """The events that one handler has yet to hear, and the tasks that call it."""

    def __init__(
        self,
        handler: Callable[[Any], Awaitable[object]],
        types: tuple[type[Event], ...],
        size: int,
        concurrency: int,
        reader: LogReader,
        tasks: Tasks,
        outstanding: Outstanding,
        report: Callable[[BaseException, Event | None, object], None],
    ) -> None:
        self._reader = reader
        self._tasks = tasks
        self._outstanding = outstanding
        self._report = report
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
        self._work = Notifier()
        self._running = 0
        self._resting = self._closed = False

    def offer(self, event: Event, origin: Origin) -> None:
        """Take an event from the writer, at a cost that does not depend on the handler."""
        if isinstance(event, Notice):
            self._offer_notice(event, origin)
            return
        wanted = isinstance(event, self._types)
        gap = self._gaps.get(event.session_id)
        if self._closed or not (wanted or gap):
            return
        cascade, depth = origin.answers(self._outstanding)
        self.lag += wanted
        if gap and gap.first.log_id == event.log_id and (not wanted or gap.suits(cascade, depth)):
            gap.extend(event.seq)
            if type(event.log_id) is CopiedLogId:
                gap.restored = event.seq
            if wanted:
                gap.owed, gap.depth = gap.owed + 1, max(gap.depth, depth)
        elif wanted and self.buffered < self.size:
            self.buffered += 1
            self._gaps.pop(event.session_id, None)
            self._enqueue(event.session_id, event, cascade, depth)
        elif wanted:
            gap = self._gaps[event.session_id] = Gap(event, cascade, depth)
            self._enqueue(event.session_id, gap, cascade, depth)

    def _offer_notice(self, notice: Notice, origin: Origin) -> None:
        """A notice goes in even if the buffer is full, since not each can be read from the log."""
        if isinstance(notice, ContentErased):
            self._forget_content(notice)
        if wants(self._types, notice) and not self._closed:
            self.lag, self.buffered = self.lag + 1, self.buffered + 1
            self._gaps.pop(notice.session_id, None)
            self._enqueue(notice.session_id, notice, *origin.answers(self._outstanding))

    def _forget_content(self, notice: ContentErased) -> None:
        """Have the waiting events that an erasure may have changed read again."""
        lane = self._lanes.get(notice.session_id if self._concurrency > 1 else "", deque())
        for _ in range(len(lane)):
            item, cascade, depth = lane.popleft()
            if isinstance(item, Event) and _may_have_changed(item, notice):
                self.buffered -= 1
                header = Event(session_id=item.session_id, seq=item.seq, log_id=item.log_id)
                item = Gap(header, cascade, depth)
            lane.append((item, cascade, depth))

    def close(self) -> None:
        """Drop what is waiting. An event that is being handled runs to its end."""
        self._closed = True
        for lane in self._lanes.values():
            while lane:
                self._outstanding.remove(lane.pop()[1].generation)
        self._gaps.clear()
        self.buffered = self.lag = 0
        self._work.notify()

    def _enqueue(self, session_id: str, item: Event | Gap, cascade: Cascade, depth: int) -> None:
        self._outstanding.add(cascade.generation)
        name = session_id if self._concurrency > 1 else ""
        if name in self._lanes:
            self._lanes[name].append((item, cascade, depth))
            return
        self._lanes[name] = deque([(item, cascade, depth)])
        self._ready.append(name)
        self._wake_a_worker()

    def _wake_a_worker(self) -> None:
        if self._resting:
            self._resting = False
            self._work.notify()
        elif self._running < self._concurrency and not self._tasks.stopped:
            self._running += 1
            self.workers = {job for job in self.workers if not job.done.is_set()}
            self.workers.add(self._tasks.start(self._run))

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
                    await self._rest()
        finally:
            self._running -= 1
            # A program that exits cancels every task before it closes the bus.
            if self._ready and not self._closed:
                self._wake_a_worker()

    async def _rest(self) -> None:
        self._resting, woken = True, self._work.next()
        CAUSE.set(None)
        try:
            await woken.wait()
        finally:
            self._resting &= woken.is_set()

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
            self._outstanding.remove(cascade.generation)

    async def _fill(self, gap: Gap) -> None:
        session_id, log_id = gap.first.session_id, str(gap.first.log_id)
        if self._gaps.get(session_id) is gap:
            del self._gaps[session_id]
        try:
            for first, last in gap.runs:
                at = Position(log_id, first - 1)
                while at.seq < last:
                    read = partial(self._reader.read, session_id, at, min(PAGE, last - at.seq))
                    events, at, _ = await retry_while_unavailable(read)
                    if not events:
                        raise shortened(session_id, at.seq, last)
                    for event in events:
                        if self._closed:
                            return
                        if isinstance(event, self._types):
                            gap.owed -= 1
                            if event.seq <= gap.restored:
                                event = event.replace(log_id=CopiedLogId(log_id))
                            await self._handle(event, gap.next_cascade(), gap.depth)
        except StateBusError as error:
            self._report(error, gap.first, self.handler)
        finally:
            self.lag = max(self.lag - gap.owed, 0)

    async def _handle(self, event: Event, cascade: Cascade, depth: int) -> None:
        cause = Cause(cascade, depth, self.handler)
        CAUSE.set(cause)
        BINDINGS.set((Binding(self._reader, event.session_id, event.log_id),))
        self.handling[cause] = event
        try:
            await self.handler(event)
        except BaseException as error:
            await pass_on_cancellation(error)
            self._report(error, event, self.handler)
        finally:
            cause.active = False
            del self.handling[cause]
            self.lag = max(self.lag - 1, 0)


def _may_have_changed(event: Event, notice: ContentErased) -> bool:
    is_of_log = (event.session_id, event.log_id) == (notice.session_id, notice.log_id)
    return is_of_log and event.seq >= notice.first_seq and not isinstance(event, Notice)
