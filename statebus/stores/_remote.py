"""The life cycle that the PostgreSQL and Redis stores share."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic

from statebus.errors import MisuseError, StoreError, StoreUnavailableError
from statebus.stores._base import FORMAT_VERSION, Head
from statebus.stores._common import check_format, no_store, not_open, span
from statebus.stores._durable import DurableStore
from statebus.stores._gather import Claim, Gathered, Range
from statebus.stores._pool import L, Pool, Server

#: Commits have connections of their own, so that a crowd of readers cannot hold them up.
_COMMIT_CONNECTIONS = 2
#: Both servers hang up on a request of 1 GiB, and the writer could not tell that from an outage.
_MOST_REQUEST_BYTES = 10**9
#: More than either protocol adds to each record.
_RECORD_OVERHEAD = 64
#: Other tasks get a turn each time that this many records have been encoded or decoded.
RECORDS_AT_ONCE = 10_000
#: A request that goes through the whole store looks at no more sessions than this.
SESSIONS_AT_ONCE = 500


class RemoteStore(DurableStore, Generic[L]):
    """A store on a server. ``place`` names its schema or prefix, for errors."""

    parallel_appends = True

    def __init_subclass__(cls) -> None:
        # A user's own append() may count on having one batch at a time.
        if "append" in vars(cls) and not cls.__module__.startswith("statebus.stores."):
            cls.parallel_appends = vars(cls).get("parallel_appends", False)
        super().__init_subclass__()

    def __init__(self, server: Server[L], place: str, pool_size: int | None, create: bool) -> None:
        self._server = server
        self._where = f"{server.url} ({place})"
        self._pool_size = max(1, int(server.url.take_number("pool_size", pool_size, 4)))
        self._create = create
        self._pools: tuple[Pool[L], Pool[L]] | None = None
        #: The format that the store had once it was open. Only ``create=False`` leaves it old.
        self._format: int = FORMAT_VERSION

    @property
    def _is_upgraded(self) -> bool:
        return self._format > 1

    def _check_open(self) -> None:
        self._pool()

    @abstractmethod
    async def _stored_format(self) -> str | None:
        """Return the format version as it is stored, or None if there is no store."""

    @abstractmethod
    async def _upgrade(self) -> None:
        """Atomically create the store, or bring it to this format, unless another worker has."""

    @abstractmethod
    async def _fetch_ranges(self, link: L, ranges: Sequence[Range]) -> list[Any]:
        """Read ranges in one round trip. Answer each in turn, until the reply is a full page."""

    @abstractmethod
    async def _fetch_heads(self, link: L, session_ids: list[str]) -> dict[str, Sequence[Any]]:
        """Return the log id and last seq of each session that exists, in one round trip."""

    @abstractmethod
    async def _fetch_claims(self, link: L, claims: Sequence[Claim]) -> list[Any]:
        """Take, renew and release leases in one round trip, and say which were granted."""

    async def _checked_format(self) -> int | None:
        found = await self._stored_format()
        if found is None:
            return None
        return check_format(found, self._where)

    async def _prepare(self) -> None:
        found = await self._checked_format()
        if self._create and found != FORMAT_VERSION:
            try:
                await self._upgrade()
            except StoreError as error:
                if found is None:
                    raise
                raise type(error)(
                    f"{self._where} is in format {found}, and could not be upgraded. {error} Stop "
                    "the workers of older releases, and run `statebus upgrade` as a user who may "
                    "change the store."
                ) from None
            found = await self._checked_format()
        if found is None:
            raise no_store(self._where)
        self._format = found

    def _check_size(self, *groups: Sequence[bytes]) -> None:
        size = sum(sum(map(len, blobs)) + _RECORD_OVERHEAD * len(blobs) for blobs in groups)
        if size > _MOST_REQUEST_BYTES:
            raise StoreError(
                f"A commit of {size:,} bytes is more than {self._server.url} takes at once "
                f"({_MOST_REQUEST_BYTES:,}). Nothing was stored. Write it in smaller parts."
            )

    async def _read_range(self, session_id: str, after: int, limit: int) -> Any:
        self._check_open()
        return await self._reads.ask((session_id, *span(after, limit)))

    async def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        # Each feed that resumes asks, and a crowd of them must not keep leases from the pool.
        self._check_open()
        found = await self._heads.ask(ids := list(session_ids))
        pairs = ((id, found[id]) for id in ids if id in found)
        return {id: Head(log_id, int(seq)) for id, (log_id, seq) in pairs}

    async def _fetch_heads_for_all(self, link: L, wanted: Sequence[list[str]]) -> list[Any]:
        found = await self._fetch_heads(link, list({id for ids in wanted for id in ids}))
        return [found] * len(wanted)

    async def lease(self, session_id: str, owner: str, seconds: float) -> bool:
        claim = partial(self._claim, (session_id, owner, self._lease_length(seconds)))
        return bool(await self._pool().in_order((session_id, owner), claim))

    async def release(self, session_id: str, owner: str) -> None:
        claim = partial(self._claim, (session_id, owner, None))
        await self._pool().in_order((session_id, owner), claim)

    def _lease_length(self, seconds: float) -> float:
        """Convert to the server's unit before a request is shared, so a bad number fails alone."""
        return float(seconds)

    async def _claim(self, claim: Claim) -> Any:
        return await self._claims.ask(claim)

    @asynccontextmanager
    async def _bulk(self) -> AsyncIterator[None]:
        """Keep files, packs and rewrites to half of the pool, so that reads and leases go on."""
        self._check_open()
        slots = self._bulk_slots
        try:
            async with asyncio.timeout(self._server.timeout):
                await slots.acquire()
        except TimeoutError:
            raise StoreUnavailableError(
                f"No connection to {self._server.url} came free in time "
                f"(timeout={self._server.timeout:g}). Check the server, or raise pool_size."
            ) from None
        try:
            yield
        finally:
            slots.release()

    async def open(self) -> None:
        if self._pools is not None:
            raise MisuseError(f"{self!r} is already open. Give each bus a store of its own.")
        self._pools = Pool(self._server, self._pool_size), Pool(self._server, _COMMIT_CONNECTIONS)
        self._reads = Gathered(self._pool(), self._fetch_ranges)
        self._heads = Gathered(self._pool(), self._fetch_heads_for_all)
        self._claims = Gathered(self._pool(), self._fetch_claims)
        self._bulk_slots = asyncio.Semaphore(max(1, self._pool_size // 2))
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


def dump_parked(error: str | None) -> str | None:
    """Return an error's text as one line of ASCII, even if it holds a NUL or half a character."""
    return None if error is None else json.dumps(error)


def load_parked(stored: str | None) -> str | None:
    """Raise `ValueError` unless `dump_parked` gives this text, since a server compares the two."""
    if stored is None:
        return None
    error = json.loads(stored)
    if not isinstance(error, str) or dump_parked(error) != stored:
        raise ValueError("the error that parked a session is garbled")
    return error
