"""Letting reads that wait for a connection share one round trip."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from statebus.errors import StateBusError, StoreUnavailableError
from statebus.stores._pool import Answer, L, Pool

#: A session id, and the first and last seq that are wanted.
Range = tuple[str, int, int]
W = TypeVar("W")

_MOST_READS = 32


class Reads(Generic[L, W]):
    """A read joins only a request that has not been sent, so its answer is never out of date.

    To bound the size of a reply, ``fetch`` may answer only the first few reads, though never none.
    The others then join a later request.
    """

    def __init__(
        self, pool: Pool[L], fetch: Callable[[L, Sequence[W]], Awaitable[list[Any]]]
    ) -> None:
        self._pool = pool
        self._fetch = fetch
        self._unsent: tuple[list[W], Answer[list[Any]]] | None = None

    async def read(self, wanted: W) -> Any:
        """Return what ``fetch`` gave for this read."""
        while True:
            if not self._unsent or len(self._unsent[0]) == _MOST_READS or self._unsent[1].done():
                self._begin()
            assert self._unsent is not None
            reads, answer = self._unsent
            place = len(reads)
            reads.append(wanted)
            try:
                found = await self._pool.outcome(answer)
            except StateBusError as error:
                if len(reads) == 1 or isinstance(error, StoreUnavailableError):
                    raise
                break
            if place < len(found):
                return found[place]
        # The fault may lie with another session.
        return (await self._pool.run(lambda link: self._fetch(link, [wanted])))[0]

    def _begin(self) -> None:
        reads: list[W] = []

        def seal(_: object = None) -> None:
            if self._unsent and self._unsent[0] is reads:
                self._unsent = None

        def send(link: L) -> Awaitable[list[Any]]:
            seal()
            return self._fetch(link, reads)

        answer = self._pool.start(send)
        answer.add_done_callback(seal)
        self._unsent = reads, answer
