"""A way for a plugin to keep tables of its own in a store's SQL database."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

#: Some SQL and its parameters, which it marks as its driver does: ``?`` or ``%s``.
Statement = tuple[str, Sequence[object]]


class Database(ABC):
    """Connections of its own to a store's database, as ``store.sql_database()`` gives them.

    They keep the store's rules for locks, forks, timeouts and passwords, and raise its errors. The
    store need not be open, and none of its tables are made.
    """

    #: The PostgreSQL schema that the store's tables are in, or None for SQLite.
    schema: str | None = None

    @abstractmethod
    async def open(self) -> None:
        """Get ready for calls."""

    @abstractmethod
    async def close(self) -> None:
        """Release every connection and thread. Closing twice is harmless."""

    @abstractmethod
    async def read(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        """Return the rows of one statement that changes nothing."""

    @abstractmethod
    async def write(self, statements: Sequence[Statement]) -> None:
        """Run the statements in one durable transaction. It may commit although it is cancelled."""

    async def wipe(self) -> bool:
        """Clear SQLite's WAL of what has been deleted. Returns False if a reader prevents that."""
        return True

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
