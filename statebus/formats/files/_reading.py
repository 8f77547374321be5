"""Sorting a file's records into conversations."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import PurePath
from typing import Any

from statebus.errors import FormatError
from statebus.formats.files._claude_code import Transcript, is_record
from statebus.formats.files._frameworks import is_message, is_response
from statebus.formats.files._layout import SESSION_KEYS, Found, find, history_key, why_not
from statebus.formats.files._logs import Logs, is_event
from statebus.formats.files._messages import read_messages
from statebus.formats.files._records import UNREADABLE, Records
from statebus.formats.files._source import Source
from statebus.formats.files._types import Conversation, Node, Problem, as_name, first_of

#: After this many bad lines with no good one, the file is not what it was taken for.
MAX_BAD_IN_A_ROW = 1000

OnProblem = Callable[[Problem], object]


def read_file(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    strict: bool = False,
    on_problem: OnProblem | None = None,
) -> Generator[Conversation, None, None]:
    """Read a file's conversations one at a time, detecting the format.

    What is skipped or repaired goes to ``on_problem``, by default to `logging`; with ``strict`` it
    raises `FormatError`, as does a file with nothing readable or one past a limit. With no
    ``encoding``, UTF-8, UTF-16 and UTF-32 are told apart.
    """
    with closing(Source(path, encoding)) as source:
        source.prepare()
        yield from Reading(source, reporter(strict, on_problem)).conversations()


def reporter(strict: bool, on_problem: OnProblem | None) -> OnProblem:
    def refuse(problem: Problem) -> None:
        raise FormatError(f"{problem} (refused, as the import is strict)")

    return refuse if strict else on_problem or _log


def _log(problem: Problem) -> None:
    logging.getLogger("statebus").warning("%s", problem)


class Reading:
    """One pass over a file."""

    def __init__(self, source: Source, on_problem: OnProblem) -> None:
        self._source = source
        self._on_problem = on_problem
        self._problems: list[Problem] = []
        self._bad_from = 0
        self.records = Records(source, self._report)
        path = PurePath(source.name)
        self._stem = as_name(path.stem) or "import"
        self._is_lines = path.suffix.lower() in (".jsonl", ".ndjson")
        #: Conversations that are written one message a record, by the session that those name.
        self._loose: dict[str, Found] = {}
        self._last_records: dict[str, int] | None = None

    def conversations(self) -> Generator[Conversation, None, None]:
        """Problems wait for the next conversation, so that a file of junk gives just one error."""
        found = False
        try:
            for conversation in self._all():
                found = True
                self._hand_over_problems()
                yield conversation
        except RecursionError:  # The parser takes more depth than comparing or printing does.
            raise FormatError(f"{self._source.name} is nested past the limit of 100") from None
        if not found:
            raise self._nothing_readable()
        self._hand_over_problems()

    def _all(self) -> Iterator[Conversation]:
        logs, transcript = Logs(), Transcript(self._stem)
        # The conversations of the latest record wait, as the next may be a provider's response.
        held: list[Found] = []
        held_at = 0
        for index, (number, node, session) in enumerate(_with_sessions(self.records)):
            value = node.value
            if value is UNREADABLE:
                self._check_not_junk()
                continue
            if is_event(value):
                yield from logs.add(node)
            elif is_record(value):
                transcript.add(node)
            elif _is_loose(value):
                if len(held) == 1 and index == held_at + 1 and is_response(value):
                    held[0].entries.append(node)
                else:
                    self._add_loose(session, node)
            elif found := find(node, self._name(number)):
                yield from _read(held)
                held, held_at = found, index
            elif self._loose and isinstance(value, dict) and "type" in value:
                self._add_loose(session, node)
            else:
                node.report(f"skipped: {why_not(value)}")
                self._check_not_junk()
                continue
            self._bad_from = len(self._problems)
            if self._last_records and self._last_records.get(session) == index:
                yield from _read([self._loose.pop(session)] if session in self._loose else [])
        yield from _read([*held, *self._loose.values()])
        yield from _read(transcript.conversations(), "claude_code")
        yield from logs.flush()

    def _name(self, number: int) -> str:
        # It never depends on what follows, so a conversation keeps its name as the file grows.
        return self._stem if number == 1 and not self._is_lines else f"{self._stem}-{number}"

    def _add_loose(self, session: str, node: Node) -> None:
        if session not in self._loose:
            self._loose[session] = Found(session or self._stem, node, [])
        self._loose[session].entries.append(node)
        if len(self._loose) > 1 and self._last_records is None:
            # Sessions may interleave. Knowing where each ends, none is held longer than that.
            ahead = _with_sessions(Records(self._source, lambda line, text: None))
            self._last_records = {session: index for index, (_, _, session) in enumerate(ahead)}

    def _report(self, line: int, text: str) -> None:
        self._problems.append(Problem(self._source.name, line, text))

    def _check_not_junk(self) -> None:
        if len(self._problems) - self._bad_from > MAX_BAD_IN_A_ROW:
            first = self._problems[self._bad_from]
            raise FormatError(f"{first}; stopped after {MAX_BAD_IN_A_ROW:,} bad lines in a row")

    def _hand_over_problems(self) -> None:
        problems, self._problems, self._bad_from = self._problems, [], 0
        for problem in sorted(problems, key=lambda problem: problem.line):
            self._on_problem(problem)

    def _nothing_readable(self) -> FormatError:
        name = self._source.name
        if not self._problems:
            return FormatError(f"{name} holds no conversation")
        first = self._problems[0]
        reason = first.text.replace("skipped: ", "", 1)
        return FormatError(
            f"{name} holds no conversation that can be read; line {first.line}: {reason}"
        )


def _with_sessions(records: Records) -> Iterator[tuple[int, Node, str]]:
    """Add the session that each record names, or else the last one named."""
    session = ""
    for number, record in records:
        is_table = isinstance(record.value, list) and any(map(_stands_alone, record.value))
        for node in record.children() if is_table else [record]:
            session = _session_of(node.value) or session
            yield number, node, session


def _stands_alone(value: Any) -> bool:
    """Whether an item of a list says for itself where it belongs, as a line would."""
    return is_event(value) or is_record(value) or bool(_session_of(value) and _is_loose(value))


def _session_of(value: Any) -> str:
    return as_name(first_of(value, SESSION_KEYS)) if isinstance(value, dict) else ""


def _is_loose(value: Any) -> bool:
    return history_key(value) is None and is_message(value)


def _read(found: Iterable[Found], format: str | None = None) -> Iterator[Conversation]:
    for one in found:
        main, messages = read_messages(one.entries, one.hint)
        if messages:
            yield Conversation(
                one.id, format or main, one.node.line, messages, (), one.metadata or {}
            )
