"""Durable subscribers' places in Redis."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from statebus.stores._common import HIGHEST
from statebus.stores._damage import checked_progress, reading_subscriber
from statebus.stores._remote import SESSIONS_AT_ONCE, RemoteStore, dump_parked, load_parked
from statebus.stores._subscribers import Progress, Roster
from statebus.stores.redis import _subscriber_scripts as scripts
from statebus.stores.redis._link import Argument, RedisLink
from statebus.stores.redis._lua import Script


class RedisSubscribers(RemoteStore[RedisLink]):
    """The part of `RedisStore` that keeps subscribers."""

    @abstractmethod
    async def _run(self, script: Script, *args: Argument, commits: bool = False) -> Any: ...

    async def _call(self, method: str, script: Script, *args: Argument) -> Any:
        self._check_subscribers(method)
        return await self._run(script, *args)

    async def add_subscriber(self, name: str, skip_past: bool) -> None:
        args = name, int(skip_past), SESSIONS_AT_ONCE
        while not await self._call("add_subscriber", scripts.ADD, *args):
            pass

    async def remove_subscriber(self, name: str) -> bool:
        self._check_subscribers("remove_subscriber")
        return bool(await self._run(scripts.REMOVE, name, commits=True))

    async def subscribers(self) -> dict[str, Roster]:
        rows = await self._call("subscribers", scripts.ROSTERS)
        return {row[0].decode(): _roster(row) for row in rows}

    async def attend(self, name: str, worker: str, seconds: float) -> Roster | None:
        row = await self._call("attend", scripts.ATTEND, name, worker, seconds)
        return _roster(row) if row else None

    async def progress(self, name: str, session_ids: Collection[str]) -> list[Progress]:
        rows = _rows(await self._call("progress", scripts.PROGRESS, name, *set(session_ids)))
        return sorted(rows, key=lambda row: row.removal or HIGHEST)

    async def backlog(
        self, name: str, after: str | None, limit: int
    ) -> tuple[list[Progress], str | None]:
        args = name, after or 0, min(limit, SESSIONS_AT_ONCE)
        rows, tick = await self._call("backlog", scripts.BACKLOG, *args)
        return _rows(rows), tick.decode() if tick else None

    async def removals(self, name: str, after: int, limit: int) -> list[Progress]:
        return _rows(
            await self._call("removals", scripts.REMOVALS, name, after, min(limit, HIGHEST))
        )

    async def advance(
        self, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool = False
    ) -> list[bool]:
        args: list[Argument] = [name, int(revise)]
        for old, new in changes:
            args += old.session_id, old.removal, _place(old.log_id, old), _place(old.log_id, new)
        return [flag == ord("1") for flag in await self._call("advance", scripts.ADVANCE, *args)]


@reading_subscriber()
def _roster(row: list[Any]) -> Roster:
    _, workers, idle, revision = row
    return Roster(sorted(one.decode() for one in workers), max(0.0, float(idle)), int(revision))


def _place(log_id: str, row: Progress | None) -> str:
    return f"{log_id}\n{row.seq}\n{dump_parked(row.parked) or ''}" if row else ""


@reading_subscriber()
def _rows(packed: bytes) -> list[Progress]:
    return [_progress(row) for row in packed.decode().split("\0") if row]


def _progress(row: str) -> Progress:
    log_id, seq, parked, head, reason, number, id = row.split("\n", 6)
    if str(int(seq)) != seq:  # The server compares places as text, so this one could never move.
        raise ValueError(f"its place in session {id!r} is not a seq")
    place = int(seq), int(head), load_parked(parked or None)
    return checked_progress(Progress(id, log_id, *place, reason, int(number)))
