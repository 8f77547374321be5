"""A subscriber that remembers."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import anyio

from statebus.errors import NotFoundError
from statebus.events import Event

E = TypeVar("E", bound=Event)


class EventRecorder:
    """A plain subscriber that keeps what it hears in ``events``: ``bus.subscribe(recorder)``."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._arrival: anyio.Event | None = None

    def __call__(self, event: Event) -> None:
        self.events.append(event)
        if self._arrival is not None:
            self._arrival.set()
            self._arrival = None

    def __repr__(self) -> str:
        return f"<EventRecorder with {len(self.events)} events>"

    def of(self, kind: type[E], *, session_id: str | None = None) -> list[E]:
        """Return the recorded events of one class, in order."""
        return [
            e for e in self.events if isinstance(e, kind) and session_id in (None, e.session_id)
        ]

    async def wait_for(
        self, kind: type[E], where: Callable[[E], object] | None = None, *, timeout: float = 5
    ) -> E:
        """Return the first event of that class for which ``where`` is true, waiting if need be.

        One that is already recorded counts. Raises `NotFoundError` after ``timeout`` seconds.
        """
        deadline = anyio.current_time() + timeout
        while True:
            for event in self.of(kind):
                if where is None or where(event):
                    return event
            if anyio.current_time() >= deadline:
                heard = dict(Counter(event.type for event in self.events)) or "nothing"
                raise NotFoundError(
                    f"No matching {kind.__name__} within {timeout:g} seconds. Recorded: {heard}. "
                    "Subscribe the recorder before the write."
                )
            self._arrival = self._arrival or anyio.Event()
            with anyio.CancelScope(deadline=deadline):
                await self._arrival.wait()
