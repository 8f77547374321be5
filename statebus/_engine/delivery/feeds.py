"""Reading one session's events as they are stored, by any process."""

import copy
from contextlib import ExitStack

from statebus._engine.delivery.heads import HeadWatcher
from statebus._engine.runtime.lifetime import Lifetime
from statebus._engine.runtime.retry import retry_while_unavailable
from statebus._engine.storage.reader import LogReader, Position, Read
from statebus.events import Event


class Follower:
    """A position in a log. It moves on through the tail's recent events, or else the store's.

    The log is known to reach ``head``. A tail that is behind that may not have heard of an erasure.
    """

    def __init__(
        self,
        session_id: str,
        at: Position,
        head: int,
        reader: LogReader,
        heads: HeadWatcher,
        lifetime: Lifetime,
    ) -> None:
        self._session_id = session_id
        self._at = at
        self._head = head
        self._reader = reader
        self._heads = heads
        self._lifetime = lifetime
        self._stack = ExitStack()
        self._tail = self._stack.enter_context(heads.hold(session_id, at))
        self._erasures = self._tail.erasures
        self._closed = self._waiting = False

    def notice_erasure(self) -> bool:
        """Say, once, whether there has been an erasure since the last events were read."""
        known, self._erasures = self._erasures, self._tail.erasures
        return known != self._erasures

    def go_back(self, event: Event) -> None:
        """Have the next events start with one that has been returned already."""
        self._head = max(self._head, self._at.seq)
        self._at = Position(event.log_id, event.seq - 1)

    def close(self) -> None:
        self._closed = True
        self._stack.close()
        if self._waiting:
            self._tail.wake()  # Another task still waits for the next events.

    async def next_events(self) -> list[Event]:
        """Wait for more events. Returns none once this is closed, or the bus is closing."""
        lifetime, tail = self._lifetime, self._tail
        while lifetime.open and not self._closed:
            lifetime.check()
            wakings, self._erasures = tail.wakings, tail.erasures
            if tail.lost is not None:
                raise copy.copy(tail.lost)
            if events := tail.after(self._at) if tail.head.seq >= self._head else []:
                self._at = tail.position_after(events[-1])
            elif self._at.seq < self._head or not tail.has_nothing_after(self._at):
                events, self._at, _ = await retry_while_unavailable(self._read)
            if events:
                return events
            if lifetime.closing or self._closed:
                break
            if tail.wakings != wakings:
                continue
            self._waiting = True
            try:
                await self._heads.next_move(tail)
            finally:
                self._waiting = False
        return []

    async def _read(self) -> Read:
        if not self._lifetime.open:
            return Read([], self._at, self._at.seq)
        return await self._reader.read(self._session_id, self._at)
