"""What tasks wait with."""

from collections import deque
from typing import Any

import anyio


class Notifier:
    """Wakes whoever is waiting now, and costs nothing when nobody is."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def next(self) -> anyio.Event:
        """Return an event that the next `notify` sets."""
        if self._event is None:
            self._event = anyio.Event()
        return self._event

    def notify(self) -> None:
        if self._event is not None:
            event, self._event = self._event, None
            event.set()


class FifoLock:
    """A first come, first served lock that any task may release.

    Taking it when it is free needs no await. A holder may put itself in ``owner``, and may leave
    the ``failure`` that it met for those who waited behind it.
    """

    __slots__ = ("_waiting", "failure", "held", "owner")

    def __init__(self) -> None:
        self.held = False
        self.owner: Any = None
        self.failure: Exception | None = None
        self._waiting: deque[anyio.Event] | None = None

    def join(self) -> anyio.Event | None:
        """Take the lock and return None, or return a ticket that is set once it is yours."""
        if not self.held:
            self.held = True
            return None
        if self._waiting is None:
            self._waiting = deque()
        self._waiting.append(anyio.Event())
        return self._waiting[-1]

    def leave(self, ticket: anyio.Event | None = None) -> None:
        """Release the lock, or give up waiting for it."""
        if not self._waiting:
            self.held, self._waiting = False, None
        elif ticket is not None and not ticket.is_set():
            self._waiting.remove(ticket)
        else:
            self._waiting.popleft().set()

    async def acquire(self) -> None:
        if (ticket := self.join()) is not None:
            try:
                await ticket.wait()
            except BaseException:
                self.leave(ticket)
                raise
