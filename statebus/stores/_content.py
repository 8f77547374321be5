"""The optional parts of the store interface for packing, erasure and attachments."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from statebus.errors import SetupError

if TYPE_CHECKING:
    from statebus.stores._base import Append


class Rewrite(NamedTuple):
    """What an erasure changes beside its append.

    ``records`` are ``(seq, record)`` pairs in order, and the session's links to ``files`` go. If
    it is ``quiet``, the session keeps its ``updated_at`` and its place in the listing.
    """

    records: Sequence[tuple[int, bytes]]
    files: Collection[str] = ()
    quiet: bool = False


class ContentStore:
    """Three groups of methods. Each is there if its property is true.

    A file is a set of numbered chunks, of about a mebibyte at most, under a short alphanumeric id.
    Sessions link to files, and need not exist to do so. A file goes in the same commit as its last
    link. ``delete`` and ``expire`` remove a session's links. A link is loose until it is settled.
    """

    @property
    def can_pack(self) -> bool:
        return False

    async def pack(self, idle: float, limit: int) -> int:
        """Compress the loose records of up to ``limit`` sessions, and say of how many.

        A session is due once it has been idle for that many seconds, or has many loose records.
        The result is 0 only if none is left that this call could pack. No other method may show
        any difference, however this is raced or cut short.
        """
        raise self._needs("Packing", "pack")

    async def reclaim(self) -> None:
        """Give back the space that packing and deleting have freed. This may block writers."""
        raise self._needs("Packing", "reclaim")

    @property
    def can_rewrite(self) -> bool:
        return False

    async def rewrite(self, append: "Append", changes: Rewrite) -> bool | None:
        """Do as ``append([append])`` does, and if that stores anything, make the changes with it.

        It is one commit. A replaced record keeps its writer and commit id, and the checkpoint and
        the subscribers' places stay.
        """
        raise self._needs("Erasure", "rewrite")

    @property
    def keeps_files(self) -> bool:
        return False

    async def write_chunk(self, session_id: str, file_id: str, index: int, data: bytes) -> None:
        """Store a chunk unless the file has that one, and link the session as `link_files` does."""
        raise self._needs("Attaching a file", "write_chunk")

    async def read_chunk(self, session_id: str, file_id: str, index: int) -> bytes | None:
        """Return a chunk, or None if there is none or the session has no link to the file."""
        raise self._needs("Reading an attachment", "read_chunk")

    async def link_files(self, session_id: str, file_ids: Collection[str]) -> set[str]:
        """Link the session to those of the files that have a chunk 0, and return them.

        A new link is loose. The age of a loose one starts again, and a settled one stays so.
        """
        raise self._needs("Attaching a file", "link_files")

    async def loose_links(self, age: float, limit: int) -> list[tuple[str, str]]:
        """Return up to ``limit`` of the ``(session_id, file_id)`` links loose for that long.

        The oldest come first. A store that was opened with ``create=False`` returns none.
        """
        raise self._needs("Attaching a file", "loose_links")

    async def settle_links(
        self, session_id: str, kept: Collection[str], dropped: Collection[str], age: float
    ) -> None:
        """Settle the ``kept`` links, and remove those ``dropped`` that are loose for that long."""
        raise self._needs("Attaching a file", "settle_links")

    def _needs(self, feature: str, method: str) -> SetupError:
        return SetupError(
            f"{feature} needs the store method {method}(), which {self!r} lacks. If it is a "
            "built-in store in format 1, run `statebus upgrade`."
        )
