"""One clock for storing the pieces of every reply on a bus.

The replies that have something to store are flushed in rounds, so that they share commits. A round
costs about the same for each reply, however many pieces it has gathered. So a long round is taken
in slices with pauses between them. Under load the rounds then come less often, each token costs
less, and most of the event loop's time stays free for other work.
"""

import math
import time
from collections import deque
from collections.abc import Callable

from statebus._engine.runtime.tasks import Tasks
from statebus.stores._latch import Latch

#: The most seconds that a slice takes.
_SLICE = 0.008
#: A slice and its pause take this many times as long as the slice. It only starts writes, and
#: their commit, their publishing and their followers cost about as much again.
_SPACING = 4


class Flusher:
    """``due`` is the `time.monotonic` of the next slice."""

    def __init__(self, tasks: Tasks, interval: float) -> None:
        self._tasks = tasks
        self._interval = interval
        self._round: deque[Callable[[], None]] = deque()
        self._next_round: deque[Callable[[], None]] = deque()
        self._work: Latch | None = None
        self._began = self.due = -math.inf

    def add(self, flush: Callable[[], None]) -> None:
        """Have the next round call this once. After a quiet interval, that round is at once."""
        self._next_round.append(flush)
        if len(self._next_round) == 1 and not self._round:
            self.due = max(self.due, time.monotonic())
            self._wake()

    def note_flush(self) -> None:
        """A reply has not waited for a round, so its next piece should."""
        if not self._round and not self._next_round:
            self.due = max(self.due, time.monotonic() + self._interval)

    def run_slice(self) -> None:
        start = now = time.monotonic()
        if not self._round:
            self._round, self._next_round, self._began = self._next_round, self._round, start
        while self._round and now < start + _SLICE:
            self._round.popleft()()
            now = time.monotonic()
        self.due = now + (_SPACING - 1) * min(now - start, _SLICE)
        if not self._round:
            self.due = max(self.due, self._began + self._interval)

    def _wake(self) -> None:
        if self._work is not None:
            self._work.set()
        elif not self._tasks.stopped:
            self._work = self._tasks.latch()
            self._tasks.start(self._run)

    async def _run(self) -> None:
        try:
            while True:
                pause = self.due - time.monotonic() if self._round or self._next_round else None
                self._work = self._tasks.latch()
                if pause is None or pause > 0:
                    await self._work.wait(pause)
                else:
                    self.run_slice()
        finally:
            # A program that exits cancels every task, this one too, before it closes the bus.
            self._work = None
            if self._round or self._next_round:
                self._wake()
