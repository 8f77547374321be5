"""Measuring how long the event loop is held up."""

import asyncio
import gc
from typing import Self

from benchmarks._measure import now

_TICK = 0.001


class StallWatch:
    """Notes how late a 1 ms timer runs at worst, and the longest pause of the collector."""

    stall = collection = own = _collected = _began = 0.0

    def __enter__(self) -> Self:
        gc.callbacks.append(self._collecting)
        self._due = now()
        self._tick()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stall = max(self.stall, now() - self._due)
        self._timer.cancel()
        gc.callbacks.remove(self._collecting)

    def _tick(self) -> None:
        if self._began:  # Another thread collected, and lost the GIL before it could say so.
            self._collecting("stop", None)
        late = now() - self._due
        self.stall, self.own = max(self.stall, late), max(self.own, late - self._collected)
        self._due, self._collected = now() + _TICK, 0.0
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _collecting(self, phase: str, info: object) -> None:
        if phase == "start":
            self._began = now()
        elif self._began:
            self.collection = max(self.collection, now() - self._began)
            self._collected += now() - self._began
            self._began = 0.0
