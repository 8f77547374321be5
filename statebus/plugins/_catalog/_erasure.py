"""Following an erasure: in the rows, in SQLite's index, and in a search that comes before either.

A log's position never goes back for an erasure. The rows change in the transaction that passes the
notice, so a late repeat of an earlier event is passed over like any other.
"""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence

import anyio

from statebus import Session, StateBus
from statebus.errors import CorruptLogError, NotFoundError, SessionDeleted
from statebus.events import BranchSwitched, ContentErased, Event, MessageAdded, MessageReplaced
from statebus.plugins._catalog import _schema
from statebus.plugins._catalog._sql import Sql, database_of
from statebus.stores import Store

_PAGE = 500
#: An index of up to this many pages is written again in one transaction, and a larger one is
#: merged this many pages at a time.
_INDEX_PAGES = 500
#: Before SQLite 3.42, each full merge adds levels to the index, which is corrupt past 2,000.
_MOST_LEVELS = 1500
_REBUILD = "INSERT INTO {t}words (statebus_catalog_words) VALUES ('rebuild')"
_SHAPE = "SELECT block FROM {t}words_data WHERE id = 10"
_logger = logging.getLogger("statebus")


async def erased_forms(session: Session, notice: ContentErased) -> list[MessageReplaced] | None:
    """Return each version that the notice's messages now have, or None if the log is gone."""
    ids = set(notice.message_ids)
    try:
        return [
            MessageReplaced(event.message, event.tokens)
            async for event in _between(session, notice.log_id, notice.first_seq - 1, notice.seq)
            if isinstance(event, MessageAdded | MessageReplaced) and event.message.id in ids
        ]
    except (SessionDeleted, NotFoundError):
        return None


async def rewritten_since(
    bus: StateBus, positions: Mapping[tuple[str, str], int]
) -> dict[tuple[str, str], Mapping[str, int]]:
    """Return the seq at which each id last got other text, or none, after its log's position.

    A log that is gone is left out.
    """
    heads = await bus.store.heads({id for id, _ in positions}) if positions else {}
    found: dict[tuple[str, str], Mapping[str, int]] = {}
    for (session_id, log_id), seq in positions.items():
        if session_id not in heads or heads[session_id].log_id != log_id:
            continue
        session, head = bus.session(session_id), heads[session_id].seq
        try:
            found[session_id, log_id] = await _rewritten(session, log_id, seq, head)
        except (SessionDeleted, NotFoundError):
            continue
        except CorruptLogError as error:
            _logger.warning("a search left out a session: %s", error)
    return found


async def _rewritten(session: Session, log_id: str, after: int, last: int) -> dict[str, int]:
    seqs, has_switched = {}, False
    async for event in _between(session, log_id, after, last):
        if isinstance(event, MessageAdded | MessageReplaced):  # An id can be used again.
            seqs[event.message.id] = event.seq
        elif isinstance(event, ContentErased):
            seqs |= dict.fromkeys(event.message_ids, event.seq)
        has_switched |= isinstance(event, BranchSwitched)
    if has_switched:  # Another branch may have the same ids.
        now = {message.id: message for message in (await session.snapshot(last)).messages}
        seqs |= {m.id: last for m in (await session.snapshot(after)).messages if now.get(m.id) != m}
    return seqs


async def _between(session: Session, log_id: str, after: int, last: int) -> AsyncIterator[Event]:
    while after < last:
        page: Sequence[Event] = await session.history(f"{log_id}.{after}", min(last - after, _PAGE))
        if not page:
            raise SessionDeleted(f"session {session.id!r} has been deleted")
        for event in page:
            yield event
        after = page[-1].seq


class Scrubber:
    """Takes deleted words out of SQLite's file. FTS5 only marks them, until its segments merge.

    A pass writes the whole index, so all who are waiting when one begins share it.
    """

    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        self._lock = anyio.Lock()
        self._asked = self._served = 0

    async def scrub(self) -> None:
        if self._sql.is_postgres:
            return
        self._asked = mine = self._asked + 1
        async with self._lock:
            if self._served < mine:
                await anyio.sleep(0.05)
                asked = self._asked
                await self._rewrite_index()
                await self._wipe()
                self._served = asked

    async def _wipe(self) -> None:
        for _ in range(20):
            if await self._sql.database.wipe():
                return
            await anyio.sleep(0.05)
        _logger.warning("a long read keeps erased text in the WAL of %r", self._sql.database)

    async def _rewrite_index(self) -> None:
        sql = self._sql
        [(pages,)] = await sql.read("SELECT count(*) FROM {t}words_data")
        [(shape,)] = await sql.read(_SHAPE)
        # A merge keeps the marks if all segments are on one level, as a small index's may be.
        if pages <= _INDEX_PAGES or _levels(shape) > _MOST_LEVELS:
            await sql.write(_REBUILD)
            return
        # A negative amount begins a merge of every segment, and a positive one goes on with it.
        for amount in [-_INDEX_PAGES] + [_INDEX_PAGES] * (2 * pages // _INDEX_PAGES):
            await sql.write(
                f"INSERT INTO {{t}}words (statebus_catalog_words, rank) VALUES ('merge', {amount})"
            )
            before, [(shape,)] = shape, await sql.read(_SHAPE)
            if shape == before:
                return
            await anyio.sleep(0.05)  # The store's own writers need the lock too.


async def drop_deleted_words(store: Store) -> None:
    """Rebuild the index of a catalog in a SQLite store, which keeps deleted sessions' words."""
    if (database := database_of(store)) is not None and database.schema is None:
        async with database:
            if await _schema.exists(sql := Sql(database)):
                await sql.write(_REBUILD)


def _levels(shape: bytes) -> int:
    """Read the varint after the cookie, in what FTS5's manual calls the structure record."""
    return shape[4] if shape[4] < 128 else (shape[4] - 128) * 128 + shape[5]
