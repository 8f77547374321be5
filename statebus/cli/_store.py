"""Opening a store that exists, and finding and reading its sessions."""

from collections.abc import AsyncIterator, Iterable, Sequence

from statebus import Session, StateBus
from statebus.errors import NotFoundError
from statebus.events import Event
from statebus.stores import store_for

#: How many events are read at once.
PAGE = 500
#: How many sessions a command that passes over many keeps in memory.
IDLE_SESSIONS = 64


def existing_bus(store: str) -> StateBus:
    """Return a bus that refuses to open, rather than create a database."""
    return StateBus(store_for(store, create=False), max_idle_sessions=IDLE_SESSIONS)


async def existing_session(bus: StateBus, session_id: str) -> Session:
    session = bus.session(session_id)
    await _length(bus, session)
    return session


async def chosen_sessions(bus: StateBus, only: Sequence[str]) -> dict[str, int]:
    """Return the length of each of these logs, or with none named of every log, by session id."""
    if only:
        return {session_id: await _length(bus, bus.session(session_id)) for session_id in only}
    # The store is asked, because the bus would read the logs that have no status yet.
    lengths: dict[str, int] = {}
    page = await bus.store.sessions(PAGE)
    while page:
        lengths |= {listing.session_id: listing.seq for listing in page}
        page = await bus.store.sessions(PAGE, page[-1].position)
    return lengths


async def _length(bus: StateBus, session: Session) -> int:
    listing = await bus.store.describe(session.id)
    if listing is None:
        raise NotFoundError(f"there is no session {session.id!r}; `statebus ls` lists them")
    return listing.seq


async def with_descendants(bus: StateBus, session_ids: Iterable[str]) -> list[str]:
    """Return these ids, and then those of the sessions that their tools started, at any depth."""
    found = list(dict.fromkeys(session_ids))
    seen = set(found)
    for parent in found:
        async for info in bus.sessions(PAGE, where={"parent_session": parent}):
            # A fork of a child has its metadata, but is no child.
            if info.id not in seen and "forked_from" not in info.metadata:
                seen.add(info.id)
                found.append(info.id)
    return found


async def pages(session: Session, after: int | str = 0) -> AsyncIterator[list[Event]]:
    """Read a log to its end, a page at a time."""
    while page := await session.history(after, PAGE):
        yield page
        if len(page) < PAGE:
            return
        after = page[-1].cursor
