"""One clock for storing the pieces of every reply on a bus.

The replies that have something to store are flushed in rounds, so that they share commits. A round
costs about the same for each reply, however many pieces it has gathered. So a long round is taken
in slices with pauses between them. Under load the rounds then come less often, each token costs
less, and most of the event loop's time stays free for other work.

Waking a task for each token can fill the loop even so. That shows as a slice that is overdue, and
replies then pause until their place in the round comes. Their tokens wait in their sockets, where
they cost nothing, and each reply takes its own in one go just before it is flushed.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sized

from statebus._engine.runtime.tasks import Tasks
from statebus.stores._latch import Latch

#: The most seconds that a slice takes.
_SLICE = 0.008
#: A slice and its pause take this many times as long as the slice. It only starts writes, and
#: their commit, their publishing and their followers cost about as much again.
_SPACING = 4
#: A slice resumes this many replies at most, and more open turns than this are a crowd.
_FEW = 64
#: Seconds past its time after which a slice is overdue, for a few replies and for a crowd.
_SLACK, _CROWD_SLACK = 0.005, 0.01
#: The longest interval between rounds while a reply is paused.
_HURRIED = 0.05

#: Flushes one reply. It returns True if it has only resumed it, and is to be called again.
Flush = Callable[[], bool]


class Flusher:
    """After the `time.monotonic` in ``overdue``, replies are keeping the next slice waiting."""

    def __init__(self, tasks: Tasks, interval: float, turns: Sized) -> None:
        self._turns = turns
        self._tasks = tasks
        self._interval = interval
        self._round: deque[Flush] = deque()
        self._next_round: deque[Flush] = deque()
        self._work: Latch | None = None
        #: Whether a reply has paused since this round began.
        self.has_pause = False
        self._began = self._due = self.overdue = -math.inf

    @property
    def is_crowded(self) -> bool:
        return len(self._turns) > _FEW

    def add(self, flush: Flush) -> None:
        """Have the next round call this once. After a quiet interval, that round is at once."""
        self._next_round.append(flush)
        if len(self._next_round) == 1 and not self._round:
            self._not_before(time.monotonic())
            self._wake()

    def note_flush(self) -> None:
        """A reply has not waited for a round, so its next piece should."""
        if not self._round and not self._next_round:
            self._not_before(time.monotonic() + self._interval)

    def run_slice(self) -> None:
        start = now = time.monotonic()
        if not self._round:
            self._round, self._next_round, self._began = self._next_round, self._round, start
            self.has_pause = False
        resumed: list[Flush] = []
        while self._round and now < start + _SLICE and len(resumed) < _FEW:
            if (flush := self._round.popleft())():
                resumed.append(flush)
            now = time.monotonic()
        self._round.extendleft(resumed)
        self._due = now + (_SPACING - 1) * min(now - start, _SLICE)
        interval = min(self._interval, _HURRIED) if self.has_pause else self._interval
        self._not_before(now if self._round else self._began + interval)

    def _not_before(self, moment: float) -> None:
        self._due = max(self._due, moment)
        self.overdue = self._due + (_CROWD_SLACK if self.is_crowded else _SLACK)

    def _wake(self) -> None:
        if self._work is not None:
            self._work.set()
        elif not self._tasks.stopped:
            self._work = self._tasks.latch()
            self._tasks.start(self._run)

    async def _run(self) -> None:
        try:
            while True:
                pause = self._due - time.monotonic() if self._round or self._next_round else None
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
