"""Tracing handlers' work back to the write that set it off.

That lets `drain` wait for the answers to earlier writes without waiting for later ones, and lets a
handler that feeds itself be stopped.
"""

from contextvars import ContextVar

from statebus._engine.runtime.sync import Notifier
from statebus._state.state import AppState
from statebus._state.subscribers import Cascade


class Cause:
    """One handler's handling of one event, ``depth`` handlers away from the first write."""

    __slots__ = ("active", "cascade", "counted", "depth", "handler")

    def __init__(self, cascade: Cascade, depth: int, handler: object) -> None:
        self.cascade = cascade
        self.depth = depth
        self.handler = handler
        self.counted = False
        self.active = True

    def count(self) -> None:
        if not self.counted:
            self.cascade.count(self.depth, self.handler)
            self.counted = True


CAUSE: ContextVar[Cause | None] = ContextVar("statebus cause", default=None)


class Outstanding:
    """Counts unfinished handler work by generation. Each `wait` begins a new generation."""

    def __init__(self) -> None:
        self.generation = 0
        self._counts: dict[int, int] = {}
        self._cleared = Notifier()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, generation: int) -> None:
        self._counts[generation] = self._counts.get(generation, 0) + 1

    def remove(self, generation: int) -> None:
        self._counts[generation] -= 1
        if not self._counts[generation]:
            del self._counts[generation]
            self._cleared.notify()

    async def wait(self) -> None:
        self.generation += 1
        generation = self.generation
        while min(self._counts, default=generation) < generation:
            await self._cleared.next().wait()


class Origin:
    """A write as its subscribers see it.

    ``state`` is its working copy, and ``cause`` the handling that it was part of, if any.
    """

    __slots__ = ("_answers", "cause", "state")

    state: AppState
    cause: Cause | None
    _answers: tuple[Cascade, int]

    def answers(self, outstanding: Outstanding) -> tuple[Cascade, int]:
        """Return the cascade and the depth of those who handle this write's events."""
        if self.cause is not None:
            return self.cause.cascade, self.cause.depth + 1
        if not hasattr(self, "_answers"):
            self._answers = Cascade(outstanding.generation), 1
        return self._answers
