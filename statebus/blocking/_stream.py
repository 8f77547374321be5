"""A feed or a watch, for a thread."""

from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, Self, TypeVar

from statebus.blocking._bridge import Block, Call, Ended, Zone
from statebus.blocking._delivery import Courier, Couriers, Subscription, Via
from statebus.errors import MisuseError

T = TypeVar("T")
_QUEUE = 1024


class Stream(Generic[T]):
    """Iterate over it inside ``with``, or have `subscribe` push its items to a handler.

    Iteration ends when the bus closes, or when another thread calls `close`.
    """

    def __init__(
        self, zone: Zone, couriers: Couriers, source: AbstractAsyncContextManager[AsyncIterator[T]]
    ) -> None:
        self._zone = zone
        self._couriers = couriers
        self._source = source
        self._block = Block(zone, lambda: source)
        self._items: AsyncIterator[T] | None = None

    def subscribe(self, handler: Callable[[T], object], *, via: Via | None = None) -> Subscription:
        """Call ``handler`` with each item in order, as ``bus.subscribe`` does with events.

        ``drain()`` does not wait for it. Deleting the session ends it, and goes to ``on_error``.
        """
        courier = Courier(self._couriers, handler, via, _QUEUE)
        entered: Future[None] = Future()

        async def push() -> None:
            async with self._source as items:
                entered.set_result(None)
                try:
                    async for item in items:
                        await courier.offer(item)
                except Exception as error:
                    self._couriers.report(error, None)

        call = Call(self._zone, push)
        call.reach(entered)
        return Subscription(courier, call.cancel)

    def close(self) -> None:
        with suppress(Ended):
            self._block.exit(None)

    def __enter__(self) -> Self:
        self._items = self._block.enter()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._items is None:
            raise MisuseError("enter the stream first: `with session.follow() as feed`")
        try:
            return self._block.zone.call(self._items.__anext__)
        except (StopAsyncIteration, Ended):
            raise StopIteration from None
