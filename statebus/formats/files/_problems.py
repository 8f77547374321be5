"""Gathering what was left out of a file, so that each kind is reported once, with a count."""

import logging
from collections.abc import Callable

import attrs

from statebus.errors import FormatError
from statebus.formats.files._types import Node, Problem

#: Problems are handed over early once this many are waiting, so that memory stays bounded.
_MAX_WAITING = 1000

OnProblem = Callable[[Problem], object]


def log_problem(problem: Problem) -> None:
    level = logging.INFO if problem.bookkeeping else logging.WARNING
    logging.getLogger("statebus").log(level, "%s", problem)


class Problems:
    """A broken line is reported by itself, since somebody may mend it. All else is counted.

    Each kind is reported with the place and the text of its first problem.
    """

    def __init__(self, path: str, on_problem: OnProblem, *, strict: bool = False) -> None:
        self._path = path
        self._on_problem = on_problem
        self._strict = strict
        self._broken_lines: list[Problem] = []
        self._firsts: dict[str, Problem] = {}
        self._counts: dict[str, int] = {}
        #: The first problem that is more than bookkeeping.
        self.first: Problem | None = None
        #: The text of the problem that was added last.
        self.latest = ""

    def broken_line(self, line: int, text: str) -> None:
        self._broken_lines.append(Problem(self._path, line, text))
        self.first, self.latest = self.first or self._broken_lines[-1], text

    def count(self, node: Node, kind: str, text: str, bookkeeping: bool) -> None:
        if kind not in self._firsts:
            where = f"{node.place}: " if node.path else ""
            problem = self._firsts[kind] = Problem(self._path, node.line, where + text, bookkeeping)
            self.first = self.first or (None if bookkeeping else problem)
        self._counts[kind] = self._counts.get(kind, 0) + 1
        self.latest = text

    def hand_over(self, *, finished: bool) -> None:
        """Report the problems in the file's order, if the reading has ``finished``."""
        if self._strict and self.first:
            raise FormatError(f"{self.first} (refused, as the import is strict)")
        if finished or len(self._broken_lines) + len(self._firsts) > _MAX_WAITING:
            counted = [_counted(first, self._counts[kind]) for kind, first in self._firsts.items()]
            due = sorted(self._broken_lines + counted, key=lambda problem: problem.line)
            self._broken_lines, self._firsts, self._counts = [], {}, {}
            for problem in due:
                self._on_problem(problem)


def _counted(first: Problem, count: int) -> Problem:
    return first if count == 1 else attrs.evolve(first, text=f"{first.text} ({count:,} times)")
