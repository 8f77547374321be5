"""The life cycle that the PostgreSQL and Redis stores share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic

from statebus.errors import MisuseError
from statebus.stores._base import Store
from statebus.stores._common import not_open, span
from statebus.stores._gather import Range, Reads
from statebus.stores._pool import L, Pool, Server

#: Commits have connections of their own, so that a crowd of readers cannot hold them up.
_COMMIT_CONNECTIONS = 2


class RemoteStore(Store, Generic[L]):
    """A store on a server."""

    def __init__(self, server: Server[L], pool_size: int | None, create: bool) -> None:
        self._server = server
        self._pool_size = max(1, int(server.url.take_number("pool_size", pool_size, 4)))
        self._create = create
        self._pools: tuple[Pool[L], Pool[L]] | None = None

    @abstractmethod
    async def _prepare(self) -> None:
        """Check the stored format, and create the store if it is missing."""

    @abstractmethod
    async def _fetch_ranges(self, link: L, ranges: Sequence[Range]) -> list[Any]:
        """Read several ranges in one round trip, and return something for each."""

    async def _read_range(self, session_id: str, after: int, limit: int) -> Any:
        if self._pools is None:
            raise not_open(self)
        return await self._reads.read((session_id, *span(after, limit)))

    async def open(self) -> None:
        if self._pools is not None:
            raise MisuseError(f"{self!r} is already open. Give each bus a store of its own.")
        self._pools = Pool(self._server, self._pool_size), Pool(self._server, _COMMIT_CONNECTIONS)
        self._reads = Reads(self._pool(), self._fetch_ranges)
        try:
            await self._prepare()
        except BaseException:
            await self._close(grace=0)
            raise

    async def close(self) -> None:
        await self._close(grace=1)

    async def _close(self, grace: float) -> None:
        if self._pools is not None:
            (general, commits), self._pools = self._pools, None
            try:
                await commits.close(grace)
            finally:
                await general.close(grace)

    def _pool(self, commits: bool = False) -> Pool[L]:
        if self._pools is None:
            raise not_open(self)
        return self._pools[commits]
