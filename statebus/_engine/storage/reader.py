"""Reading a session's log, and folding it into a state."""

import bisect
import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio
import anyio.lowlevel

from statebus._engine.storage.cache import CachedSession
from statebus._engine.storage.replay import Replay, events_of, fold_all, seqs_of
from statebus._model.data import BAD_SHAPE
from statebus._model.records import damaged, unseal
from statebus._state.buckets import Root
from statebus._state.subscribers import logger
from statebus.errors import CorruptLogError, SessionDeleted, StoreUnavailableError
from statebus.events import Event
from statebus.stores import Page, Store

#: Records a read. Small enough that folding one page does not stall the event loop.
PAGE = 500
#: A log of up to this many records has no checkpoint, and is opened with one read.
SHORT_LOG = 1000
#: A page of this many records is not worth a wait for its turn.
_QUICK_TO_DECODE = 8
Sink = Callable[[list[Event]], None]


class Position(NamedTuple):
    """A place in a log: just after record ``seq``, which the append ``commit`` stored.

    A store that loses its last writes hands out their seqs again, so only the commit id, where it
    is known, tells the old record from the new. With an empty ``log_id`` any log will do.
    """

    log_id: str
    seq: int
    commit: int | None = None


ABSENT = Position("", 0)


class Read(NamedTuple):
    """Some events, the position after them, and the seq of the log's last record."""

    events: list[Event]
    end: Position
    head: int


class Checkpoint(NamedTuple):
    """The ``runs`` of records, up to ``seq``, that the state needs."""

    log_id: str
    seq: int
    skipped: int
    runs: Sequence[Sequence[int]]


class LostWritesError(CorruptLogError):
    """The log no longer has records that this process has seen."""


def position_of(session: CachedSession, root: Root) -> Position:
    return Position(root.log_id, root.seq, session.commit if session.root is root else None)


def deleted(session_id: str, consequence: str = "") -> SessionDeleted:
    return SessionDeleted(f"session {session_id!r} has been deleted{consequence}")


class LogReader:
    """Reads a store a page at a time, and checks that what it returns is a sound log."""

    def __init__(self, store: Store) -> None:
        self.store = store
        #: How many logs this bus has rewritten. What was read before one may be out of date.
        self.rewrites = 0
        #: Called with a session's id and the error, when its cached state proves to be lost.
        self.on_lost_writes: Callable[[str, LostWritesError], None] = lambda *_: None

    async def read(
        self, session_id: str, at: Position, limit: int = PAGE, turns: anyio.Lock | None = None
    ) -> Read:
        """Return some of the events after ``at``, a position that the log is known to reach.

        Raises `SessionDeleted` if the session has another log by now, or none. Reads that share
        ``turns`` let other tasks run between their pages, although those arrive together.
        """
        page = await self._page(session_id, at, limit)
        if turns is not None and len(page.records) > _QUICK_TO_DECODE:
            async with turns:
                await anyio.lowlevel.checkpoint()
        return Read(events_of(session_id, page.log_id, page.records), _end_of(page, at), page.seq)

    async def scan(self, session_id: str, at: Position, until: int, sink: Sink) -> Position:
        """Pass on the events after ``at`` up to seq ``until``, which exists, a page at a time."""
        while at.seq < until:
            events, at, head = await self.read(session_id, at, min(PAGE, until - at.seq))
            if not events:
                raise shortened(session_id, head, until)
            sink(events)
        return at

    async def current(self, session: CachedSession) -> Root:
        """Return a state that holds every commit made before this call.

        If the store has lost writes that the cached state holds, this raises once and drops it.
        """
        if session.root is not None:
            return await self._catch_up(session)
        lock, waited = session.opening, session.opening.held
        await lock.acquire()
        try:
            if waited and lock.failure is not None:
                raise copy.copy(lock.failure)
            lock.failure = None
            if session.root is None:
                return await self._catch_up(session)
        except StoreUnavailableError as error:
            lock.failure = error
            raise
        finally:
            lock.leave()
        return await self._catch_up(session)

    async def past(self, session_id: str, at: Position) -> Root:
        """Return the state as it was at a position that the log reaches."""
        root = Root(session_id, at.log_id)
        if at.seq > SHORT_LOG:
            await self._fold_checkpoint(root, at.seq)
        await self._replay(root, at.seq)
        return root

    async def _replay(
        self, root: Root, until: int, page: Page | None = None
    ) -> tuple[int | None, int]:
        """Bring a state up to seq ``until``, which exists. Its next ``page`` may have been read.

        Returns the commit that the state then ends with, and how many records were not decoded.
        """
        replay, at, limit = Replay(root), Position(root.log_id, root.seq), PAGE
        while page or at.seq < until:
            page = page or await self._page(root.session_id, at, min(limit, until - at.seq))
            if at.seq < until and not page.records:
                raise shortened(root.session_id, page.seq, until)
            decoded = replay.add(page.records)
            limit = 3 * PAGE if 3 * decoded < len(page.records) else PAGE  # Skipping is quick.
            at, page = _end_of(page, at), None
        replay.finish()
        return at.commit, replay.skipped

    async def _catch_up(self, session: CachedSession) -> Root:
        base = session.root
        start, commit = base or Root(session.id), session.commit
        while True:
            try:
                return session.install(*await self._advance(session, start, commit), base)
            except SessionDeleted:
                start, commit = Root(session.id), None
                if base is not None and session.root is base:
                    session.deleted()
                    base = session.root
            except LostWritesError as error:
                if commit is not None and await self._still_leads_to(start):
                    commit = None  # The same log was deleted and restored, under new commit ids.
                    continue
                if base is not None and session.root is base:
                    logger.warning("%s", error)
                    session.lost_writes()
                    self.on_lost_writes(session.id, error)
                raise

    async def _still_leads_to(self, root: Root) -> bool:
        with suppress(CorruptLogError, SessionDeleted):
            return await self.past(root.session_id, Position(root.log_id, root.seq)) == root
        return False

    async def _advance(
        self, session: CachedSession, base: Root, commit: int | None
    ) -> tuple[Root, int | None]:
        at = Position(base.log_id, base.seq, commit)
        page = await self._page(session.id, at, PAGE if base.seq else SHORT_LOG)
        if page.seq == base.seq:
            return base, page.commit_before
        root, head = base.copy(), page.seq
        root.log_id = page.log_id
        skipped = session.skipped if base.seq else 0
        if not base.seq and head > SHORT_LOG:
            skipped = await self._fold_checkpoint(root, head)
        if root.seq != base.seq:
            page = await self._page(session.id, Position(root.log_id, root.seq), PAGE)
        commit, more = await self._replay(root, head, page)
        session.skipped = skipped + more
        if root.edits.erased > (base.seq or head):  # What was folded before that has changed.
            return await self._advance(session, Root(session.id, root.log_id), None)
        return root, commit

    async def _fold_checkpoint(self, root: Root, head: int) -> int:
        """Bring an empty state up to the log's checkpoint. Returns how many records that skips."""
        checkpoint = await self.checkpoint(root.session_id, Position(root.log_id, head))
        await self.scan_kept(root.session_id, checkpoint, partial(fold_all, root))
        root.seq = checkpoint.seq
        return checkpoint.skipped

    async def _page(self, session_id: str, at: Position, limit: int) -> Page:
        page = await self.store.read(session_id, at.seq, limit) or Page("", 0, ())
        if at.log_id and page.log_id != at.log_id:
            raise deleted(session_id)
        if at.log_id and page.seq < at.seq:
            raise shortened(session_id, page.seq, at.seq)
        if at.commit is not None and page.commit_before not in (None, at.commit):
            raise _lost(session_id, at.seq, f"record {at.seq} is not the one that it was")
        due = range(at.seq + 1, min(at.seq + limit, page.seq) + 1)
        found = seqs_of(page.records)
        if found != list(due[: len(found) or None]):  # A large page may end early.
            missing = min({*due} - {*found}, default=None)
            if missing is not None:
                raise damaged(session_id, missing, "is missing")
            raise damaged(session_id, page.seq + 1, "lies past the end of the log")
        return page

    async def checkpoint(self, session_id: str, head: Position) -> Checkpoint:
        """Return the stored checkpoint if it is sound and no later than ``head``, or a blank."""
        data = await self.store.read_checkpoint(session_id)
        try:
            checkpoint = _checked(Checkpoint(*unseal(data, 0))) if data else None
        except BAD_SHAPE:
            logger.warning("session %r has a damaged checkpoint; reading its whole log", session_id)
            checkpoint = None
        if checkpoint and checkpoint.log_id == head.log_id and checkpoint.seq <= head.seq:
            return checkpoint
        return Checkpoint(head.log_id, 0, 0, ())

    async def scan_kept(self, session_id: str, checkpoint: Checkpoint, sink: Sink) -> None:
        """Pass on the events that a checkpoint names."""
        seqs = [seq for first, last in checkpoint.runs for seq in range(first, last + 1)]
        start = 0
        while start < len(seqs):
            after = seqs[start] - 1
            limit = seqs[bisect.bisect_right(seqs, after + PAGE, start) - 1] - after
            page = await self._page(session_id, Position(checkpoint.log_id, after), limit)
            if page.seq < after + limit:
                raise shortened(session_id, page.seq, checkpoint.seq)
            stop = bisect.bisect_right(seqs, after + len(page.records), start)
            records = [page.records[seq - after - 1] for seq in seqs[start:stop]]
            sink(events_of(session_id, page.log_id, records))
            start = stop


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    """Raise `ValueError` unless its runs are in order, and end by its seq."""
    bounds = [0, *(n for first, last in checkpoint.runs for n in (first - 1, last)), checkpoint.seq]
    if {type(n) for n in (*bounds, checkpoint.skipped)} != {int} or bounds != sorted(bounds):
        raise ValueError("its runs are out of order")
    return checkpoint


def _end_of(page: Page, at: Position) -> Position:
    if page.records:
        return Position(page.log_id, page.records[-1][0], page.commit_last)
    return Position(page.log_id, at.seq, page.commit_before)


def shortened(session_id: str, length: int, known: int) -> LostWritesError:
    problem = f"the log ends at record {length}, but it had reached {known}"
    return _lost(session_id, length + 1, problem)


def _lost(session_id: str, seq: int, problem: str) -> LostWritesError:
    return LostWritesError(
        f"session {session_id!r}: {problem}; the store has lost writes, by a failover or a "
        "restore. Read the session again to go on from what is left",
        session_id,
        seq,
    )
