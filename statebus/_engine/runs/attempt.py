"""One turn of a run: whether it may start, and what its end means for the run."""

from collections.abc import Callable
from typing import NamedTuple

from statebus._engine.storage.labels import scalar_labels
from statebus._engine.turn.turn import TurnRun
from statebus._engine.turn.writer import TurnWriter
from statebus._state import runs, turns
from statebus._state.buckets import Root, Run
from statebus._state.state import AppState

#: After this many crashes without progress, a run is suspected of causing them.
_SUSPECT = 2
#: A run ends once this many of its turns have raised, even if each made progress first.
_MOST_ERRORS = 100
_LONGEST_PAUSE = 30.0


class Terms(NamedTuple):
    """A worker's settings. Sessions must have its ``labels``."""

    labels: frozenset[str]
    retries: int
    backoff: float


class Declined(Exception):
    """The session needs nothing from this worker now."""


class Attempt(TurnRun):
    """A turn that starts only if its session is ready, and that never waits for it.

    ``admit_suspect()`` says whether the worker can take a run that may crash the process. Once
    started, the turn is to ``pause`` that long first. ``is_final`` is set if its error would only
    come again.
    """

    def __init__(self, writer: TurnWriter, terms: Terms, admit_suspect: Callable[[], bool]) -> None:
        super().__init__(writer, "reject", id_was_given=False)
        writer.is_worker = True
        self._terms = terms
        self._admit_suspect = admit_suspect
        self._allowed: set[str] = set()
        self.pause = 0.0
        self.is_final = False

    async def _start(self) -> None:
        writer = self._writer
        if not await self._lease.try_take():
            raise Declined
        if not await self._core.pipeline.write(writer.session_id, self._begin_if_ready):
            raise Declined

    def _begin_if_ready(self, state: AppState) -> bool:
        root, terms = state._root, self._terms
        run = root.inbox.run
        failed = run is not None and run.errors and root.turns.outcome == "error"
        if self._writer.is_leaving or runs.need_of(root) != "ready":
            return False
        if terms.labels and not terms.labels <= {*scalar_labels(root.metadata)}:
            return False
        if run is not None and self._is_exhausted(run):
            why = f"The run failed {run.failures} times without progress, at last by a crash."
            turns.end_run(state, "error", root.turns.error or why)
            return False
        if run and run.crashes >= min(_SUSPECT, terms.retries or 1) and not self._admit_suspect():
            return False
        self._begin(state)
        if run is None:
            runs.take_next(state)
        doublings = min(max(run.failures - 1, 0), 30) if run else 0
        longest = max(_LONGEST_PAUSE, terms.backoff)
        self.pause = min(terms.backoff * 2**doublings, longest) if failed else 0.0
        self._allowed = _allowed(root)
        return True

    def _conclude(self, outcome: str, error: str | None, state: AppState) -> None:
        root, suspended = state._root, self._writer.suspended
        if not self._writer.is_named(root):
            return
        super()._conclude(suspended if suspended and not error else outcome, error, state)
        if (run := root.inbox.run) is None:
            return
        if error is not None and (self.is_final or self._is_exhausted(run)):
            turns.end_run(state, "error", error)
        elif outcome == "completed" and not suspended and not self._left_waiting(root):
            turns.end_run(state, "completed")

    def _is_exhausted(self, run: Run) -> bool:
        return run.failures > self._terms.retries or run.errors >= _MOST_ERRORS

    def _left_waiting(self, root: Root) -> bool:
        """Whether an agent that returned did so to wait for a call, and would go on after it."""
        if runs.awaits_answer(root):
            return True
        if self._allowed & _allowed(root):
            return False  # It was woken for that call, and would only be woken for it again.
        return self._writer.has_submitted and runs.is_model_due(root)


def _allowed(root: Root) -> set[str]:
    return set(runs.answered_calls(root))
