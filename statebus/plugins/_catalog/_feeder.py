"""Giving the writer each log's next events: those that were heard, or else those of the log."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress

import anyio

from statebus import SessionInfo, StateBus
from statebus.errors import NotFoundError, SessionDeleted, StoreUnavailableError
from statebus.events import BranchSwitched, ContentErased, Event, MetadataChanged, SessionRemoved
from statebus.plugins._catalog._branches import branch_of
from statebus.plugins._catalog._erasure import Scrubber, erased_forms
from statebus.plugins._catalog._fold import Branch, Log
from statebus.plugins._catalog._sql import Row, Sql
from statebus.plugins._catalog._writer import (
    LOGS_AT_ONCE,
    Delivery,
    EmptiedError,
    Key,
    Writer,
    parts,
)

_PAGE = 500
_LIVE = """
SELECT session_id, log_id, seq FROM {t}sessions
WHERE removed IS NULL AND (session_id, log_id) > (?, ?) ORDER BY session_id, log_id LIMIT 5000
"""


class Feeder:
    """Fills the tables from a bus's store. ``keep`` names the metadata that outlives a session."""

    def __init__(self, sql: Sql, bus: StateBus, keep: Sequence[str] = ()) -> None:
        self._sql = sql
        self._bus = bus
        self._scrubber = Scrubber(sql)
        # Pages that arrive together are decoded with no turn for other tasks between them.
        self._reading = anyio.Semaphore(4)
        # PostgreSQL can index one transaction's rows while the next is folded. On SQLite that would
        # leave the store's own writers no gap.
        count = 2 if sql.is_postgres else 1
        self._writers = [Writer(sql, keep, LOGS_AT_ONCE // count) for _ in range(count)]

    async def take(self, events: Sequence[Event]) -> None:
        """Store what a subscriber has heard: events of one log, or its notice."""
        key = events[0].session_id, str(events[0].log_id)
        if isinstance(events[0], SessionRemoved):
            await self._store(Delivery(key, events))
            await self._read_log(key, 0)  # It may have been restored since.
            if events[0].missed:  # An erasure may be among them.
                await self._scrubber.scrub()
            return
        log = await self._offer(key, events)
        if log.seq < events[-1].seq and not await self._read_log(key, log.seq, log.version):
            await self._offer(key, events, despite_gap=True)
        # A crash before this ends has the notice delivered again.
        if any(isinstance(event, ContentErased) and event.message_ids for event in events):
            await self._scrubber.scrub()

    async def catch_up(self) -> None:
        """Store all that the tables lack, straight from the logs, and drop what has gone."""
        behind, gone = await self.differences()
        await self.bring_up_to_date(behind, gone)

    async def bring_up_to_date(self, behind: Mapping[Key, int], gone: Sequence[Key]) -> None:
        """Do as `catch_up` for some of what `differences` gave."""
        work = iter([*((key, None) for key in gone), *behind.items()])
        failures: list[Exception] = []

        async def serve() -> None:
            for key, seq in work:
                try:
                    if seq is None or not await self._read_log(key, seq):
                        await self._forget(key)
                except Exception as error:
                    failures.append(error)
                    if isinstance(error, StoreUnavailableError | EmptiedError):
                        tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for _ in range(LOGS_AT_ONCE):
                tasks.start_soon(serve)
        if failures:
            raise failures[0]

    async def drop_missing(self) -> None:
        """Take out the logs that went while no subscriber was there to be told."""
        async for positions in self._live_logs():
            await self.bring_up_to_date({}, await self._missing(positions))

    async def differences(self) -> tuple[dict[Key, int], list[Key]]:
        """Return the logs in which the tables are behind, with their seq, and those that went."""
        positions: dict[Key, int] = {}
        async for page in self._live_logs():
            positions |= page
        heads = await _heads(self._bus)
        behind = {
            key: positions.get(key, 0) for key, seq in heads.items() if positions.get(key, 0) < seq
        }
        return behind, await self._missing(positions.keys() - heads.keys())

    async def _live_logs(self) -> AsyncIterator[dict[Key, int]]:
        after: Row = "", ""
        while rows := await self._sql.read(_LIVE, *after):
            yield {(session_id, log_id): seq for session_id, log_id, seq in rows}
            after = rows[-1][:2]

    async def _missing(self, keys: Iterable[Key]) -> list[Key]:
        asked = list(keys)
        heads = await self._bus.store.heads({id for id, _ in asked}) if asked else {}
        return [(id, log) for id, log in asked if id not in heads or heads[id].log_id != log]

    async def _forget(self, key: Key) -> None:
        await self.take([SessionRemoved("deleted", session_id=key[0], log_id=key[1])])

    async def _read_log(self, key: Key, seq: int, version: int | None = None) -> bool:
        """Store a log's events after ``seq``, and say whether it is still there.

        ``version`` is one that its row had before this call. A late repeat of an event must not
        bring back a deleted session's text, so only what was read after a removal can undo it.
        """
        session = self._bus.session(key[0])
        info = await session.info()
        if info is None or _key_of(info) != key:
            return False
        with suppress(SessionDeleted, NotFoundError):
            inherited = await self._inherited(info)
            while seq < info.seq:
                async with self._reading:
                    page = await session.history(f"{key[1]}.{seq}", _PAGE)
                if not page:
                    break
                log = await self._offer(key, page, inherited=inherited, revives=version)
                seq, version = log.seq, log.version
            return True
        return False

    async def _inherited(self, info: SessionInfo) -> int:
        """A fork that release 1.0 made says how many events it copied only in its metadata."""
        origin = info.metadata.get("forked_from")
        seq = origin.get("seq") if isinstance(origin, Mapping) else None
        if type(seq) is not int or not 0 < seq < info.seq:
            return 0
        # An app may have copied that key from another session. A fork sets it after its copies.
        async with self._reading:
            later = await self._bus.session(info.id).history(seq, _PAGE)
        first = next((event for event in later if isinstance(event, MetadataChanged)), None)
        return seq if first and first.metadata.get("forked_from") == origin else 0

    async def _offer(
        self,
        key: Key,
        events: Sequence[Event],
        *,
        inherited: int = 0,
        despite_gap: bool = False,
        revives: int | None = None,
    ) -> Log:
        for part, weight in parts(events):
            erased = {}
            for notice in (event for event in part if isinstance(event, ContentErased)):
                async with self._reading:
                    erased[notice.seq] = await erased_forms(self._bus.session(key[0]), notice)
            branches = {e.seq: await self._branch(e) for e in part if isinstance(e, BranchSwitched)}
            delivery = Delivery(
                key, part, weight, inherited, despite_gap, revives, erased, branches
            )
            log = await self._store(delivery)
            if log.seq < part[-1].seq:
                break
        return log

    async def _branch(self, switch: BranchSwitched) -> Branch | None:
        session = self._bus.session(switch.session_id)
        if (info := await session.info()) is None:
            return None
        inherited = await self._inherited(info)
        async with self._reading:
            return await branch_of(session, switch, inherited)

    async def _store(self, delivery: Delivery) -> Log:
        return await self._writers[hash(delivery.key) % len(self._writers)].store(delivery)


def _key_of(info: SessionInfo) -> Key:
    return info.id, info.cursor.rpartition(".")[0]


async def _heads(bus: StateBus) -> dict[Key, int]:
    """List every log. One that is written to meanwhile moves to the front, so look there again."""
    heads = {_key_of(info): info.seq async for info in bus.sessions(_PAGE)}
    async for info in bus.sessions(_PAGE):
        if heads.get(_key_of(info)) == info.seq:
            break
        heads[_key_of(info)] = info.seq
    return heads
