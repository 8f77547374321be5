"""Durable subscribers' places in PostgreSQL."""

from abc import abstractmethod
from collections.abc import Collection, Sequence

from statebus.stores._common import HIGHEST
from statebus.stores._damage import checked_progress, reading_subscriber
from statebus.stores._remote import RemoteStore, dump_parked, load_parked
from statebus.stores._rows import as_json
from statebus.stores._subscribers import Progress, Roster
from statebus.stores.postgres import _subscriber_sql as sql
from statebus.stores.postgres._link import PostgresLink, Row


class PostgresSubscribers(RemoteStore[PostgresLink]):
    """The part of `PostgresStore` that keeps subscribers."""

    @abstractmethod
    async def _fetch(self, template: str, *params: object, commits: bool = False) -> list[Row]: ...

    async def _call(self, method: str, template: str, *params: object) -> list[Row]:
        self._check_subscribers(method)
        return await self._fetch(template, *params)

    async def add_subscriber(self, name: str, skip_past: bool) -> None:
        await self._call("add_subscriber", sql.ADD, name, bool(skip_past))

    async def remove_subscriber(self, name: str) -> bool:
        self._check_subscribers("remove_subscriber")
        [(existed,)] = await self._fetch(sql.REMOVE, name, commits=True)
        return bool(existed)

    async def subscribers(self) -> dict[str, Roster]:
        return {name: Roster(*rest) for name, *rest in await self._call("subscribers", sql.ROSTERS)}

    async def attend(self, name: str, worker: str, seconds: float) -> Roster | None:
        rows = await self._call("attend", sql.ATTEND, name, worker, float(seconds))
        return Roster(*rows[0][1:]) if rows else None

    async def progress(self, name: str, session_ids: Collection[str]) -> list[Progress]:
        rows = await self._call("progress", sql.PROGRESS, name, as_json(list(set(session_ids))))
        return sorted(map(_progress, rows), key=lambda row: row.removal or HIGHEST)

    async def backlog(
        self, name: str, after: str | None, limit: int
    ) -> tuple[list[Progress], str | None]:
        rows = await self._call("backlog", sql.BACKLOG, name, int(after or 0), min(limit, HIGHEST))
        behind = [_progress(row[1:]) for row in rows if row[1] is not None]
        return behind, next((str(row[0]) for row in rows if row[1] is None), None)

    async def removals(self, name: str, after: int, limit: int) -> list[Progress]:
        rows = await self._call("removals", sql.REMOVALS, name, after, min(limit, HIGHEST))
        return [_progress(row) for row in rows]

    async def advance(
        self, name: str, changes: Sequence[tuple[Progress, Progress | None]], revise: bool = False
    ) -> list[bool]:
        batch = as_json([_change(n, old, new) for n, (old, new) in enumerate(changes)])
        [(made,)] = await self._call("advance", sql.ADVANCE, name, batch, bool(revise))
        places = set(made)
        return [n in places for n in range(len(changes))]


@reading_subscriber()
def _progress(row: Row) -> Progress:
    session_id, log_id, seq, head, parked, *removal = row
    return checked_progress(Progress(session_id, log_id, seq, head, load_parked(parked), *removal))


def _change(n: int, old: Progress, new: Progress | None) -> dict[str, object]:
    if new is None and not old.removal:
        new = old  # Only a removal can be ended.
    return {
        "n": n,
        "id": old.session_id,
        "log_id": old.log_id,
        "removal": old.removal,
        "seq": old.seq,
        "parked": dump_parked(old.parked),
        "new_seq": new and new.seq,
        "new_parked": new and dump_parked(new.parked),
    }
