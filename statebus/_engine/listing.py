"""Sessions as a store lists them, without their logs."""

from collections.abc import Generator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self, cast, get_args

import attrs

from statebus._engine.core import Core
from statebus._engine.storage.labels import labels_of, metadata_of
from statebus._model.values import check_count, freeze_mapping, optional_text, wrong_type
from statebus._state.turns import Status
from statebus.errors import InvalidValueError
from statebus.stores import Listing


@attrs.frozen
class SessionInfo:
    """``position`` continues a listing after this session: ``bus.sessions(after=position)``.

    ``status`` is that of the state at ``cursor``. It is None if the store does not keep statuses,
    or if it had to be worked out from a log that cannot be read. ``abandoned`` marks a session
    that is listed as running, though the lease of its turn had run out.
    """

    id: str
    seq: int
    cursor: str
    created_at: datetime
    updated_at: datetime
    metadata: Mapping[str, Any]
    position: str = attrs.field(repr=False)
    status: Status | None = attrs.field(default=None, eq=False)
    abandoned: bool = attrs.field(default=False, eq=False)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        SessionInfo.__init__(self, **state)  # Release 1.0 pickled fewer fields.


class Query(NamedTuple):
    """Which sessions are wanted, and how many."""

    limit: int
    labels: frozenset[str]
    status: str | None


def query_of(limit: int, where: Mapping[str, Any] | None, status: str | None) -> Query:
    where = freeze_mapping(where, "where")
    for key, value in where.items():
        if value is None or isinstance(value, dict | list):
            raise wrong_type(f"where[{key!r}]", "a string, a number or another scalar", value)
    if status is not None and status not in get_args(Status):
        raise InvalidValueError(
            f"status: expected one of {', '.join(get_args(Status))}, got {status!r:.80}", "status"
        )
    return Query(check_count(limit, "limit", 1), frozenset(labels_of(where)), status)


async def read_page(core: Core, query: Query, after: str | None = None) -> list[SessionInfo]:
    listings = await core.lister.page(query.status, query.limit, after, sorted(query.labels))
    return await infos_of(core, listings)


async def infos_of(core: Core, listings: Sequence[Listing]) -> list[SessionInfo]:
    running = {one.session_id: one for one in listings if one.status == "running"}
    heads = {}
    if unleased := running and running.keys() - await core.store.leased(running):
        heads = await core.store.heads(unleased)  # A turn that has just ended has no lease either.
    return [_info_of(one, heads.get(one.session_id) == (one.log_id, one.seq)) for one in listings]


def _info_of(listing: Listing, abandoned: bool) -> SessionInfo:
    return SessionInfo(
        listing.session_id,
        listing.seq,
        f"{listing.log_id}.{listing.seq}",
        datetime.fromtimestamp(listing.created_at, UTC),
        datetime.fromtimestamp(listing.updated_at, UTC),
        metadata_of(listing),
        listing.position,
        cast("Status | None", listing.status),
        abandoned,
    )


class SessionPages:
    """Await it for one page, or use ``async for`` to go through every page."""

    def __init__(self, core: Core, query: Query, after: str | None) -> None:
        self._core = core
        self._query = query
        self._after = optional_text(after, "after")
        self._unread: list[SessionInfo] = []

    def __await__(self) -> Generator[Any, None, list[SessionInfo]]:
        return self._page().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionInfo:
        if not self._unread:
            self._unread = (await self._page())[::-1]
            if not self._unread:
                raise StopAsyncIteration
            self._after = self._unread[0].position
        return self._unread.pop()

    async def _page(self) -> list[SessionInfo]:
        self._core.lifetime.check()
        return await read_page(self._core, self._query, self._after)
