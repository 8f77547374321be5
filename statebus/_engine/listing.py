"""Sessions as a store lists them, without their logs."""

from collections.abc import Generator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import attrs

from statebus._model.data import BAD_SHAPE
from statebus._model.json import dump_json, load_tagged
from statebus._model.tags import tag, untag
from statebus._model.values import EMPTY, check_count, freeze_mapping, optional_text, wrong_type
from statebus._state.subscribers import logger
from statebus.stores import Listing

if TYPE_CHECKING:
    from statebus._engine.core import Core


@attrs.frozen
class SessionInfo:
    """``position`` continues a listing after this session: ``bus.sessions(after=position)``."""

    id: str
    seq: int
    cursor: str
    created_at: datetime
    updated_at: datetime
    metadata: Mapping[str, Any]
    position: str = attrs.field(repr=False)


def info_of(listing: Listing) -> SessionInfo:
    try:
        metadata = untag(load_tagged(listing.metadata)) if listing.metadata else EMPTY
    except BAD_SHAPE:
        # It is only a copy of what the log holds, and must not hide the other sessions.
        logger.warning("the listed metadata of session %r is damaged", listing.session_id)
        metadata = EMPTY
    return SessionInfo(
        listing.session_id,
        listing.seq,
        f"{listing.log_id}.{listing.seq}",
        datetime.fromtimestamp(listing.created_at, UTC),
        datetime.fromtimestamp(listing.updated_at, UTC),
        metadata,
        listing.position,
    )


def stored_metadata(metadata: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    """Return metadata as a store keeps it, and a label for each key that has a scalar."""
    scalars = {key: value for key, value in metadata.items() if not isinstance(value, dict | list)}
    return dump_json(tag(metadata)).encode(), _labels(scalars)


def _labels(scalars: Mapping[str, Any]) -> list[str]:
    import hashlib

    pairs = (dump_json([key, tag(value)]).encode() for key, value in scalars.items())
    return [hashlib.sha256(pair).hexdigest()[:32] for pair in pairs]


class SessionPages:
    """Await it for one page, or use ``async for`` to go through every page."""

    def __init__(
        self, core: "Core", limit: int, after: str | None, where: Mapping[str, Any] | None
    ) -> None:
        where = freeze_mapping(where, "where")
        for key, value in where.items():
            if value is None or isinstance(value, dict | list):
                raise wrong_type(f"where[{key!r}]", "a string, a number or another scalar", value)
        self._core = core
        self._limit = check_count(limit, "limit", 1)
        self._after = optional_text(after, "after")
        self._labels = _labels(where)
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
        self._core.check()
        listings = await self._core.store.sessions(self._limit, self._after, self._labels)
        return [info_of(listing) for listing in listings]
