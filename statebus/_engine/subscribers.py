"""Durable subscribers as an operator sees them: their lag, and what can be done about it."""

from typing import NamedTuple

from statebus._engine.core import Core
from statebus._engine.durable.backlog import lag_of, visit_backlog
from statebus._engine.durable.spec import MAX_NAME
from statebus._model.values import check_count, check_name
from statebus.errors import ConflictError, InvalidValueError, NotFoundError
from statebus.stores import Progress, Roster

_PAGE = 500


class ParkedEvent(NamedTuple):
    """The event at which a session stopped. ``seq`` is None for the notice of its removal."""

    session_id: str
    seq: int | None
    error: str


class SubscriberInfo(NamedTuple):
    """``lag`` counts the events and notices not heard yet, those behind a parked one too.

    ``idle`` is the seconds since a worker last showed that it was alive.
    """

    name: str
    workers: int
    idle: float
    lag: int
    parked: tuple[ParkedEvent, ...]


async def list_subscribers(core: Core) -> list[SubscriberInfo]:
    core.lifetime.check()
    await core.durables.names_added()
    rosters = await core.store.subscribers() if core.store.keeps_subscribers else {}
    return [await _info(core, name, roster) for name, roster in sorted(rosters.items())]


async def _info(core: Core, name: str, roster: Roster) -> SubscriberInfo:
    lag, parked = 0, {}

    async def count(rows: list[Progress]) -> None:
        nonlocal lag
        for row in rows:
            lag += lag_of(row)
            if row.parked is not None:
                seq = None if row.removal else row.seq + 1
                parked[row.session_id] = ParkedEvent(row.session_id, seq, row.parked)

    await visit_backlog(core.store, name, count)
    in_order = tuple(parked[session_id] for session_id in sorted(parked))
    return SubscriberInfo(name, len(roster.workers), roster.idle, lag, in_order)


class Subscriber:
    """A handle on one durable subscriber's name. Its workers, wherever they run, follow suit."""

    def __init__(self, core: Core, name: str) -> None:
        self._core = core
        self.name = check_name(name, "name", MAX_NAME)

    async def info(self) -> SubscriberInfo:
        """Count its lag and list its parked events. This looks at every session."""
        return await _info(self._core, self.name, await self._roster())

    async def retry(self, session_id: str | None = None) -> int:
        """Try a session's parked event again, or every parked event. Returns how many."""
        await self._roster()
        if session_id is not None:
            row = await self._parked(session_id)
            return await self._change([(row, row._replace(parked=None))], strict=True)
        count = 0

        async def retry(rows: list[Progress]) -> None:
            nonlocal count
            parked = [row for row in rows if row.parked is not None]
            count += await self._change([(row, row._replace(parked=None)) for row in parked])

        await visit_backlog(self._core.store, self.name, retry)
        return count

    async def skip(self, session_id: str, through: int | None = None) -> None:
        """Pass over a session's parked event for good, or all its events ``through`` that seq."""
        await self._roster()
        if through is None:
            row = await self._parked(session_id)
            after = None if row.removal else row._replace(seq=row.seq + 1, parked=None)
        else:
            row = await self._present(session_id)
            if not row.seq < check_count(through, "through") <= row.head:
                raise InvalidValueError(
                    f"through: {self.name!r} has heard {row.seq} of the {row.head} events of "
                    f"{session_id!r}, so it cannot skip to {through}"
                )
            after = row._replace(seq=through, parked=None)
        await self._change([(row, after)], strict=True)

    async def rewind(self, session_id: str | None = None) -> int:
        """Deliver a session again from its first event, or every session. Returns how many."""
        await self._roster()
        store = self._core.store
        if session_id is not None:
            await self._present(session_id)
            return await self._rewind([session_id])
        # Going by recency would miss a session that is written meanwhile, so that is done last.
        done: set[str] = set()
        for _ in range(2):
            after = None
            while page := await store.sessions(_PAGE, after):
                ids = [one.session_id for one in page if one.session_id not in done]
                await self._rewind(ids)
                done.update(ids)
                after = page[-1].position
        return len(done)

    async def remove(self) -> None:
        """Forget the name and all its places. A worker that still runs it says so and stops."""
        await self._roster()
        await self._core.store.remove_subscriber(self.name)

    async def _roster(self) -> Roster:
        self._core.lifetime.check()
        await self._core.durables.names_added()
        rosters = await self._core.store.subscribers()
        if self.name not in rosters:
            known = ", ".join(map(repr, sorted(rosters))) or "none"
            raise NotFoundError(f"there is no subscriber {self.name!r}; the store has: {known}")
        return rosters[self.name]

    async def _present(self, session_id: str) -> Progress:
        rows = await self._core.store.progress(self.name, [check_name(session_id, "session_id")])
        for row in rows:
            if not row.removal:
                return row
        raise NotFoundError(f"there is no session {session_id!r}")

    async def _parked(self, session_id: str) -> Progress:
        rows = await self._core.store.progress(self.name, [check_name(session_id, "session_id")])
        for row in rows:
            if row.parked is not None:
                return row
        raise NotFoundError(f"subscriber {self.name!r} has parked no event of {session_id!r}")

    async def _rewind(self, session_ids: list[str]) -> int:
        """Try until it holds, since a worker may be moving the same places."""
        left = session_ids
        while left:
            rows = [
                row for row in await self._core.store.progress(self.name, left) if not row.removal
            ]
            changes = [(row, row._replace(seq=0, parked=None)) for row in rows]
            held = await self._core.store.advance(self.name, changes, True)
            left = [row.session_id for row, done in zip(rows, held, strict=True) if not done]
        self._core.durables.revised(self.name)
        return len(session_ids)

    async def _change(
        self, changes: list[tuple[Progress, Progress | None]], strict: bool = False
    ) -> int:
        held = await self._core.store.advance(self.name, changes, True) if changes else []
        if strict and not all(held):
            raise ConflictError(f"the place of {self.name!r} has just changed; look again")
        self._core.durables.revised(self.name)
        return sum(held)

    def __repr__(self) -> str:
        return f"<Subscriber {self.name!r}>"
