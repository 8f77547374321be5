"""Packing and rewriting, as the PostgreSQL and Redis stores share them.

A server cannot compress, so the store reads records, makes packs of them with no lock held, and
sends those back. The server takes them only if the log still has the ``version`` that the work
began with. Appending leaves that as it is, and packing, rewriting and deleting change it. So a pack
can never bring back what was erased while it was being made.
"""

import bisect
import random
import secrets
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from anyio.to_thread import run_sync

from statebus.errors import CorruptLogError, NewerFormatError, SetupError, StateBusError
from statebus.stores import _packs
from statebus.stores._base import PAGE_BYTES, Append, Page
from statebus.stores._content import Rewrite
from statebus.stores._packs import RUN_RECORDS, DamagedPackError, Entry, Pack
from statebus.stores._pool import L
from statebus.stores._remote import RemoteStore

#: What a server says of an append. With "packed", only a pack can tell a repeat from a conflict.
#: With "stale", a rewrite's packs were made from an older version.
Outcome = bool | None | Literal["packed", "stale"]


class Run(NamedTuple):
    """What a server knows of a pack. ``size`` is that of its records, and Redis needs a name."""

    first: int
    last: int
    size: int
    commit_last: int
    name: int = 0


class NewPack(NamedTuple):
    run: Run
    data: bytes


class Layout(NamedTuple):
    """How a log is stored: in ``runs`` up to record ``packed``, and loose from there to ``seq``."""

    session_id: str
    log_id: str
    seq: int
    packed: int
    version: str
    runs: Sequence[Run]


class _Unreadable(Exception):
    """A record is not where the layout has it. The log has changed since, or is damaged."""

    def __init__(self, seq: int) -> None:
        self.seq = seq


class RemotePacks(RemoteStore[L]):
    """The part of a store on a server that works on packs."""

    #: Whether the server can replace a loose record. If not, a rewrite packs the whole log.
    _rewrites_loose = True

    @abstractmethod
    async def _read(
        self, session_id: str, after: int, limit: int
    ) -> tuple[Page | None, Sequence[Pack]]:
        """Return a page with its loose records only, and the packs that hold those before them."""

    @abstractmethod
    async def _append(self, appends: Sequence[Append], judged: bool = False) -> list[Outcome]:
        """Send appends. Those that are ``judged`` are known to repeat no packed one."""

    @abstractmethod
    async def _rewrite(
        self, append: Append, changes: Rewrite, layout: Layout, packs: Sequence[NewPack]
    ) -> Outcome:
        """Commit a rewrite. The packs hold the changes to the records that they cover."""

    @abstractmethod
    async def _due(self, idle: float, after: int) -> tuple[list[str], int | None]:
        """Look at some sessions. Return those that are due, and where to go on, if anywhere."""

    @abstractmethod
    async def _layout(self, session_id: str) -> Layout | None: ...

    @abstractmethod
    async def _read_loose(self, session_id: str, first: int, last: int) -> list[tuple[int, Entry]]:
        """Return loose records by seq, up to a page of bytes."""

    @abstractmethod
    async def _store_packs(self, layout: Layout, packs: Sequence[NewPack], done_at: int) -> bool:
        """Store the log's next packs, unless its version has changed or it is locked.

        If its last record is ``done_at``, the search for sessions that are due then passes it over.
        """

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        page, packs = await self._read(session_id, after, limit)
        if page is None or not packs:
            return page
        return await run_sync(_with_packed, page, packs, after, limit)

    async def append(self, appends: Sequence[Append]) -> list[bool | None]:
        self._check_size(*(one.records for one in appends))
        outcomes = zip(appends, await self._append(appends), strict=True)
        return [await self._judge(one) if isinstance(it, str) else it for one, it in outcomes]

    async def _judge(self, append: Append) -> bool | None:
        """Say whether an append that expects a packed record to come next repeats that one's."""
        # The rest of its batch is stored, so a failure here may only have this append repeated.
        with suppress(StateBusError):
            page, packs = await self._read(append.session_id, append.expected, 1)
            if page is None or page.log_id != append.log_id:
                return False
            own = append.writer, append.commit_id
            if packs and await run_sync(_packs.commit_of, packs[0], append.expected + 1) == own:
                return True
            if not append.reserve:
                return False
            [outcome] = await self._append([append], judged=True)
            return None if isinstance(outcome, str) else outcome
        return None

    async def rewrite(self, append: Append, changes: Rewrite) -> bool | None:
        self._check_content("Erasure", "rewrite")
        while layout := await self._layout(append.session_id):
            is_new = (layout.log_id, layout.seq) == (append.log_id, append.expected)
            try:
                packs = await self._rewritten(layout, dict(changes.records)) if is_new else []
            except _Unreadable as error:
                if await self._layout(append.session_id) != layout:
                    continue
                raise CorruptLogError(
                    f"Session {append.session_id!r} in {self._where} is damaged: record "
                    f"{error.seq} cannot be read. Restore a backup, or delete the session.",
                    append.session_id,
                    error.seq,
                ) from None
            basis = layout if is_new else layout._replace(version="", packed=append.expected)
            outcome = await self._rewrite(append, changes, basis, packs)
            if outcome != "stale":
                return await self._judge(append) if isinstance(outcome, str) else outcome
        return False

    async def _rewritten(self, layout: Layout, new: Mapping[int, bytes]) -> list[NewPack]:
        """Return the packs that a rewrite of these records stores."""
        made, seqs = list[NewPack](), sorted(new)
        for run in layout.runs:
            if bisect.bisect_left(seqs, run.first) < bisect.bisect_right(seqs, run.last):
                pack = await self._read_pack(layout, run)
                try:
                    made += await run_sync(_make, run.first, pack, [], new)
                except DamagedPackError:
                    raise _Unreadable(run.first) from None
        done = layout.packed
        while new and not self._rewrites_loose and done < layout.seq:
            tail = None
            if made and made[-1].run.last == done:
                tail = Pack(made[-1].run.first, done, made[-1].data)
            more = await self._pack_loose(layout, tail, done, layout.seq, new)
            if tail and more[0].run.first == tail.first:
                made.pop()
            made += more
            done = made[-1].run.last
        return made

    async def pack(self, idle: float, limit: int) -> int:
        self._check_can_pack()
        count = 0
        after: int | None = 0
        while after is not None and count < limit:
            due, after = await self._due(idle, after)
            random.shuffle(due)  # Other workers have found the same ones.
            while due and count < limit:
                with suppress(CorruptLogError):  # It must not keep the others from being packed.
                    count += await self._pack_session(due.pop())
        return count

    async def _pack_session(self, session_id: str) -> bool:
        """Pack the records that a session has now, a few packs to a commit. Say if any were."""
        until, has_packed = None, False
        while layout := await self._layout(session_id):
            until = layout.seq if until is None else min(until, layout.seq)
            packs: list[NewPack] = []
            # A damaged log is left as it is. One that has changed meanwhile refuses the next call.
            with suppress(_Unreadable):
                if layout.packed < until:
                    packs = await self._next_packs(layout, until)
            is_last = not packs or packs[-1].run.last == until
            is_stored = await self._store_packs(layout, packs, until if is_last else -1)
            has_packed |= is_stored and bool(packs)
            if is_last or not is_stored:
                break
        return has_packed

    async def _next_packs(self, layout: Layout, until: int) -> list[NewPack]:
        """Pack the first loose records, into the log's last pack if it has room and can be read."""
        for run in layout.runs[-1:]:
            if run.last == layout.packed and run.last - run.first + 1 < RUN_RECORDS:
                with suppress(_Unreadable, DamagedPackError, NewerFormatError, SetupError):
                    tail = await self._read_pack(layout, run)
                    return await self._pack_loose(layout, tail, layout.packed, until, {})
        return await self._pack_loose(layout, None, layout.packed, until, {})

    async def _pack_loose(
        self, layout: Layout, tail: Pack | None, after: int, until: int, new: Mapping[int, bytes]
    ) -> list[NewPack]:
        """Pack some of the loose records after a seq, with those of ``tail`` if it has room."""
        if tail and not _packs.has_room(tail):
            tail = None
        first = tail.first if tail else after + 1
        last = min(until, first + 2 * RUN_RECORDS - 1)
        rows = await self._read_loose(layout.session_id, after + 1, last)
        # A row that a pack could not give back as it is, is left out, and so ends the run.
        rows = [row for row in rows if _packs.are_ids(row[1][:2])]
        entries = [entry for due, (seq, entry) in enumerate(rows, after + 1) if seq == due]
        if not entries:
            raise _Unreadable(after + 1)
        return await run_sync(_make, first, tail, entries, new)

    async def _read_pack(self, layout: Layout, run: Run) -> Pack:
        with suppress(CorruptLogError):
            async with self._bulk():
                _, packs = await self._read(layout.session_id, run.first - 1, 1)
            if packs and packs[0][:2] == run[:2]:
                return packs[0]
        raise _Unreadable(run.first)


def _make(
    first: int, old: Pack | None, more: list[Entry], new: Mapping[int, bytes]
) -> list[NewPack]:
    """Pack the entries of an old pack and some more, with new records in place of some."""
    numbered = enumerate((_packs.entries(old) if old else []) + more, first)
    entries = [(writer, commit, new.get(seq, record)) for seq, (writer, commit, record) in numbered]
    made = []
    for pack in _packs.make(first, entries):
        own = entries[pack.first - first : pack.last - first + 1]
        size = sum(len(record) for _, _, record in own)
        run = Run(pack.first, pack.last, size, own[-1][1], secrets.randbits(48))
        made.append(NewPack(run, pack.data))
    return made


def _with_packed(loose: Page, packs: Sequence[Pack], after: int, limit: int) -> Page:
    """Return the page that a read would have given before these packs were made."""
    page, room = loose._replace(records=[]), PAGE_BYTES
    for pack in packs:
        if pack.first <= after <= pack.last:
            page.commit_before = (_packs.commit_of(pack, after) or (None, None))[1]
        if after < pack.last:
            page, room = _packs.extended(page, pack, after + 1, after + limit, room)
            if room <= 0:
                return page
    if not loose.records or loose.records[0][0] != packs[-1].last + 1:
        return page
    # Only the last loose record's commit is known, so the page takes all of them or none.
    if sum(len(record) for _, record in loose.records[:-1]) < room:
        page = page._replace(records=[*page.records, *loose.records])
        page.commit_last = loose.commit_last
    return page
