"""The memory store's attachments."""

import time
from collections.abc import Collection, Iterable

from statebus.stores._content import ContentStore


class MemoryFiles(ContentStore):
    def __init__(self) -> None:
        super().__init__()
        self._chunks: dict[str, dict[int, bytes]] = {}
        self._linked: dict[str, set[str]] = {}
        #: For each session, when each of its links became loose, or None once it is settled.
        self._links: dict[str, dict[str, float | None]] = {}

    @property
    def keeps_files(self) -> bool:
        return True

    async def write_chunk(self, session_id: str, file_id: str, index: int, data: bytes) -> None:
        self._chunks.setdefault(file_id, {}).setdefault(index, bytes(data))
        self._link(session_id, file_id)

    async def read_chunk(self, session_id: str, file_id: str, index: int) -> bytes | None:
        is_linked = file_id in self._links.get(session_id, ())
        return self._chunks[file_id].get(index) if is_linked else None

    async def link_files(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        whole = {file_id for file_id in file_ids if 0 in self._chunks.get(file_id, ())}
        for file_id in whole:
            self._link(session_id, file_id)
        return whole

    async def loose_links(self, age: float, limit: int) -> list[tuple[str, str]]:
        found = [
            (since, session_id, file_id)
            for session_id, links in self._links.items()
            for file_id, since in links.items()
            if _is_old(since, age)
        ]
        return [link[1:] for link in sorted(found)[:limit]]

    async def settle_links(
        self, session_id: str, kept: Collection[str], dropped: Collection[str], age: float
    ) -> None:
        links = self._links.get(session_id, {})
        links.update(dict.fromkeys(links.keys() & kept))
        self._unlink(session_id, [id for id in dropped if _is_old(links.get(id), age)])

    def _link(self, session_id: str, file_id: str) -> None:
        links = self._links.setdefault(session_id, {})
        if links.get(file_id, 0) is not None:
            links[file_id] = time.monotonic()
        self._linked.setdefault(file_id, set()).add(session_id)

    def _unlink(self, session_id: str, file_ids: Iterable[str]) -> None:
        links = self._links.get(session_id, {})
        for file_id in links.keys() & file_ids:
            del links[file_id]
            self._linked[file_id].remove(session_id)
            if not self._linked[file_id]:
                del self._linked[file_id], self._chunks[file_id]
        if not links:
            self._links.pop(session_id, None)


def _is_old(since: float | None, age: float) -> bool:
    return since is not None and since <= time.monotonic() - age
