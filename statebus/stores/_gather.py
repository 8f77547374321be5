"""Letting calls that wait for a connection share one round trip."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from statebus.errors import StateBusError, StoreUnavailableError
from statebus.stores._pool import Answer, L, Pool

#: A session id, and the first and last seq that are wanted.
Range = tuple[str, int, int]
#: A session id, an owner, and how long it wants the lease, or None to release it.
Claim = tuple[str, str, float | None]
W = TypeVar("W")

_MOST_CALLS = 32


class Gathered(Generic[L, W]):
    """A call joins only a request that has not been sent, so its answer is never out of date.

    To bound the size of a reply, ``fetch`` may answer only the first few calls, though never none.
    The others then join a later request. It must be safe to repeat a call.
    """

    def __init__(
        self, pool: Pool[L], fetch: Callable[[L, Sequence[W]], Awaitable[list[Any]]]
    ) -> None:
        self._pool = pool
        self._fetch = fetch
        self._unsent: tuple[list[W], Answer[list[Any]]] | None = None

    async def ask(self, wanted: W) -> Any:
        """Return what ``fetch`` gave for this call."""
        while True:
            if not self._unsent or len(self._unsent[0]) == _MOST_CALLS or self._unsent[1].done():
                self._begin()
            assert self._unsent is not None
            calls, answer = self._unsent
            place = len(calls)
            calls.append(wanted)
            try:
                found = await self._pool.outcome(answer)
            except StateBusError as error:
                if len(calls) == 1 or isinstance(error, StoreUnavailableError):
                    raise
                break  # The fault may lie with another session.
            if place < len(found):
                return found[place]
        return (await self._pool.run(lambda link: self._fetch(link, [wanted])))[0]

    def _begin(self) -> None:
        calls: list[W] = []

        def seal(_: object = None) -> None:
            if self._unsent and self._unsent[0] is calls:
                self._unsent = None

        def send(link: L) -> Awaitable[list[Any]]:
            seal()
            return self._fetch(link, calls)

        answer = self._pool.start(send)
        answer.add_done_callback(seal)
        self._unsent = calls, answer
