"""Reading a session's log, and folding it into a state."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from statebus._engine.live import Live
from statebus._model.data import BAD_SHAPE
from statebus._model.records import damaged, decode, unseal
from statebus._state.base import fold
from statebus._state.buckets import Root
from statebus._state.conversation import add_plain_run, is_plain_addition
from statebus._state.subscribers import logger
from statebus.errors import CorruptLogError, SessionDeleted, StateBusError
from statebus.events import Event
from statebus.stores import Head, Page, Store

#: Records a read. Small enough that folding one page does not stall the event loop.
PAGE = 500
ABSENT = Head("", 0)
Sink = Callable[[list[Event]], None]


class Checkpoint(NamedTuple):
    log_id: str
    seq: int
    chaff: int
    runs: Sequence[Sequence[int]]


def deleted(session_id: str) -> SessionDeleted:
    return SessionDeleted(f"session {session_id!r} has been deleted")


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def read(self, session_id: str, at: Head, limit: int = PAGE) -> tuple[Head, list[Event]]:
        """Return the head and the events after ``at``, a position that the log is known to reach.

        With an empty ``log_id`` any log will do. Otherwise another raises `SessionDeleted`.
        """
        page = await self._page(session_id, at, limit)
        return Head(page.log_id, page.seq), _events(session_id, page)

    async def scan(self, session_id: str, at: Head, until: int, sink: Sink) -> None:
        """Pass on the events after ``at`` up to seq ``until``, which exists, a page at a time."""
        while at.seq < until:
            head, events = await self.read(session_id, at, min(PAGE, until - at.seq))
            if not events:
                raise _shortened(session_id, head.seq, until)
            sink(events)
            at = Head(head.log_id, events[-1].seq)

    async def current(self, live: Live) -> Root:
        """Return a state that holds every commit made before this call."""
        if live.root is None:
            await live.opening.acquire()
            try:
                if live.root is None:
                    return await self._catch_up(live)
            finally:
                live.opening.leave()
        return await self._catch_up(live)

    async def past(self, session_id: str, at: Head) -> Root:
        """Return the state as it was at a position that the log reaches."""
        root = Root(session_id, at.log_id)
        if at.seq > PAGE:
            checkpoint = await self.checkpoint(session_id, at)
            await self.scan_kept(session_id, checkpoint, lambda events: _fold(root, events))
            root.seq = checkpoint.seq
        start = Head(at.log_id, root.seq)
        await self.scan(session_id, start, at.seq, lambda events: _fold(root, events))
        return root

    async def _catch_up(self, live: Live) -> Root:
        base = live.root
        start = base or Root(live.session_id)
        while True:
            try:
                root = await self._advance(live, start)
            except SessionDeleted:
                start, live.sieved = Root(live.session_id), 0
            else:
                live.install(root, base)
                return root

    async def _advance(self, live: Live, base: Root) -> Root:
        session_id = base.session_id
        page = await self._page(session_id, Head(base.log_id, base.seq), PAGE)
        if page.seq == base.seq:
            return base
        root = base.copy()
        root.log_id = page.log_id
        if not base.seq and page.seq > PAGE:
            checkpoint = await self.checkpoint(session_id, Head(page.log_id, page.seq))
            await self.scan_kept(session_id, checkpoint, lambda events: _fold(root, events))
            root.seq, live.sieved = checkpoint.seq, checkpoint.chaff
        if root.seq == base.seq:
            _fold(root, _events(session_id, page))
        start = Head(page.log_id, root.seq)
        await self.scan(session_id, start, page.seq, lambda events: _fold(root, events))
        return root

    async def _page(self, session_id: str, at: Head, limit: int) -> Page:
        page = await self.store.read(session_id, at.seq, limit) or Page("", 0, ())
        if at.log_id and page.log_id != at.log_id:
            raise deleted(session_id)
        if at.log_id and page.seq < at.seq:
            raise _shortened(session_id, page.seq, at.seq)
        due = range(at.seq + 1, min(at.seq + limit, page.seq) + 1)
        found = [seq for seq, _ in page.records]
        if found != list(due):
            missing = min({*due} - {*found}, default=None)
            if missing is not None:
                raise damaged(session_id, missing, "is missing")
            raise damaged(session_id, page.seq + 1, "lies past the end of the log")
        return page

    async def checkpoint(self, session_id: str, head: Head) -> Checkpoint:
        """Return the stored checkpoint if it is sound and no later than ``head``, or a blank."""
        data = await self.store.read_checkpoint(session_id)
        try:
            checkpoint = Checkpoint(*unseal(data, 0)) if data else None
        except BAD_SHAPE:
            logger.warning("session %r has a damaged checkpoint; reading its whole log", session_id)
            checkpoint = None
        if checkpoint and checkpoint.log_id == head.log_id and checkpoint.seq <= head.seq:
            return checkpoint
        return Checkpoint(head.log_id, 0, 0, ())

    async def scan_kept(self, session_id: str, checkpoint: Checkpoint, sink: Sink) -> None:
        seqs = [seq for first, last in checkpoint.runs for seq in range(first, last + 1)]
        start = 0
        while start < len(seqs):
            after = seqs[start] - 1
            stop = bisect.bisect_right(seqs, after + PAGE, start)
            limit = seqs[stop - 1] - after
            page = await self._page(session_id, Head(checkpoint.log_id, after), limit)
            if len(page.records) < limit:
                raise _shortened(session_id, page.seq, checkpoint.seq)
            records = [page.records[seq - after - 1] for seq in seqs[start:stop]]
            sink(_events(session_id, page._replace(records=records)))
            start = stop


def _events(session_id: str, page: Page) -> list[Event]:
    records: Sequence[tuple[int, Any]] = page.records
    if {type(record) for _, record in records} <= {bytes}:
        return decode(records, session_id, page.log_id)
    # A bus hands the memory store its events as they are.
    return [
        record if isinstance(record, Event) else decode([(seq, record)], session_id, page.log_id)[0]
        for seq, record in records
    ]


def _fold(root: Root, events: list[Event]) -> None:
    for plain, run in itertools.groupby(events, is_plain_addition):
        if plain and root.draft is None:
            add_plain_run(root, list(run))
            continue
        for event in run:
            try:
                fold(root, event)
            except (StateBusError, *BAD_SHAPE) as error:
                problem = f"does not fit the log ({error})"
                raise damaged(root.session_id, event.seq, problem) from None


def _shortened(session_id: str, length: int, known: int) -> CorruptLogError:
    return CorruptLogError(
        f"session {session_id!r}: the log ends at record {length}, but it had reached {known}; the "
        "store has lost writes. Restore it, or restart this process to go on from what is left",
        session_id,
        length + 1,
    )
