"""What several plugins need."""

from collections import OrderedDict
from typing import Generic, TypeVar

from statebus.errors import InvalidValueError

K = TypeVar("K")
V = TypeVar("V")

#: A concurrency so high that a session whose callback hangs keeps no other waiting.
EVERY_SESSION = 10_000


class Recent(Generic[K, V]):
    """A cache of the entries that were put last, so that memory does not grow with use."""

    def __init__(self, size: int = 512) -> None:
        self._size = size
        self._entries: OrderedDict[K, V] = OrderedDict()

    def take(self, key: K) -> V | None:
        return self._entries.pop(key, None)

    def put(self, key: K, value: V) -> None:
        self._entries[key] = value
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)


def whole_number(value: object, name: str, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise InvalidValueError(
            f"{name}: expected a whole number, {minimum} or more, got {value!r:.60}", name
        )
    return value
