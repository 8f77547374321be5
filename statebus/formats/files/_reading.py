"""Sorting a file's records into conversations."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import PurePath
from typing import Any

from statebus.errors import FormatError
from statebus.formats.files._envelope import SESSION_KEYS, history_key
from statebus.formats.files._frameworks import is_message, is_response
from statebus.formats.files._layout import by_chat, find, why_not
from statebus.formats.files._logs import Logs, is_ours
from statebus.formats.files._messages import read_messages
from statebus.formats.files._problems import OnProblem, Problems, log_problem
from statebus.formats.files._readers import DATABASE_READERS, LOG_READERS
from statebus.formats.files._records import UNREADABLE, Records
from statebus.formats.files._source import Source
from statebus.formats.files._types import Conversation, Found, Node, as_name, first_of

#: After this many bad lines with no good one, the file is not what it was taken for.
MAX_BAD_IN_A_ROW = 1000
_ADVICE = 'Messages saved as JSON, like [{"role": "user", "content": "Hi"}], can be imported'


def read_file(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    strict: bool = False,
    on_problem: OnProblem | None = None,
) -> Generator[Conversation, None, None]:
    """Read a file's conversations one at a time, detecting the format.

    What is skipped or repaired goes to ``on_problem``, by default to `logging`, once for each kind
    and when the reading ends. With ``strict``, all but skipped bookkeeping raises `FormatError`, as
    does a file with nothing readable or one past a limit. With no ``encoding``, UTF-8, UTF-16 and
    UTF-32 are told apart.
    """
    with closing(Source(path, encoding)) as source:
        source.prepare()
        yield from Reading(source, on_problem or log_problem, strict=strict).conversations()


class Reading:
    """One pass over a file."""

    def __init__(self, source: Source, on_problem: OnProblem, *, strict: bool = False) -> None:
        self._source = source
        self._problems = Problems(source.name, on_problem, strict=strict)
        self._bad_in_a_row = 0
        self._first_bad = ""
        self._records = Records(source, self._problems)
        path = PurePath(source.name)
        self._stem = as_name(path.stem) or "import"
        self._is_lines = path.suffix.lower() in (".jsonl", ".ndjson")
        #: Conversations that are written one message a record, by the session that those name.
        self._loose: dict[str, Found] = {}
        self._last_records: dict[str, int] | None = None

    @property
    def position(self) -> int:
        """Roughly how many bytes have been read."""
        return self._source.database.position if self._source.database else self._records.position

    def conversations(self) -> Generator[Conversation, None, None]:
        """Problems wait for a conversation, so that a file of junk gives just one error."""
        found = False
        try:
            for conversation in self._all():
                found = True
                self._problems.hand_over(finished=False)
                yield conversation
        except RecursionError:  # The parser takes more depth than comparing or printing does.
            raise FormatError(f"{self._source.name} is nested past the limit of 100") from None
        finally:
            if found:
                self._problems.hand_over(finished=True)
        if not found:
            raise self._nothing_readable()

    def _all(self) -> Iterator[Conversation]:
        database = self._source.database
        if database is None:
            yield from self._in_text()
            return
        reader = next((reader for reader in DATABASE_READERS if reader.recognises(database)), None)
        if reader is None:
            raise database.refusal()
        yield from _read(reader.read(database, self._problems.count), reader.format)

    def _in_text(self) -> Iterator[Conversation]:
        ours = Logs(self._source.temporary)
        logs = {reader.format: reader.start(self._stem) for reader in LOG_READERS}
        # The conversations of the latest record wait, as the next may be a provider's response.
        held: list[Found] = []
        held_at = 0
        for index, (number, node, session) in enumerate(_with_sessions(self._records)):
            value = node.value
            if value is UNREADABLE:
                self._check_not_junk(node)
                continue
            if is_ours(value):
                yield from ours.add(node)
            elif type(value) is dict and any(log.take(node) for log in logs.values()):
                pass
            elif _is_loose(value):
                if len(held) == 1 and index == held_at + 1 and is_response(value):
                    held[0].messages.append(node)
                else:
                    self._add_loose(session, node)
            elif found := find(node, self._name(number)):
                yield from _read(held)
                held, held_at = found, index
            elif self._loose and isinstance(value, dict) and "type" in value:
                self._add_loose(session, node)
            else:
                node.report(f"skipped: {why_not(value)}")
                self._check_not_junk(node)
                continue
            self._bad_in_a_row = 0
            if self._last_records and self._last_records.get(session) == index:
                yield from _read([self._loose.pop(session)] if session in self._loose else [])
        yield from _read([*held, *self._loose.values()])
        for format, log in logs.items():
            yield from _read(log.conversations(), format)
        yield from ours.finish()

    def _name(self, number: int) -> str:
        # It never depends on what follows, so a conversation keeps its name as the file grows.
        return self._stem if number == 1 and not self._is_lines else f"{self._stem}-{number}"

    def _add_loose(self, session: str, node: Node) -> None:
        if session not in self._loose:
            self._loose[session] = Found(session or self._stem, node, [])
        self._loose[session].messages.append(node)
        if len(self._loose) > 1 and self._last_records is None:
            # Sessions may interleave. Knowing where each ends, none is held longer than that.
            self._last_records = {}
            unheard = Problems(self._source.name, lambda problem: None)
            for index, (_, _, named) in enumerate(_with_sessions(Records(self._source, unheard))):
                self._last_records[named] = index
                unheard.hand_over(finished=False)

    def _check_not_junk(self, node: Node) -> None:
        self._bad_in_a_row += 1
        if self._bad_in_a_row == 1:
            self._first_bad = f"{self._source.name}, line {node.line}: {self._problems.latest}"
        elif self._bad_in_a_row > MAX_BAD_IN_A_ROW:
            raise FormatError(
                f"{self._first_bad}; stopped after {MAX_BAD_IN_A_ROW:,} bad lines in a row. "
                + _ADVICE
            )

    def _nothing_readable(self) -> FormatError:
        name, first = self._source.name, self._problems.first
        if first is None:
            return FormatError(f"{name} holds no conversation")
        reason = first.text.replace("skipped: ", "", 1)
        return FormatError(
            f"{name} holds no conversation that can be read; line {first.line}: {reason}. {_ADVICE}"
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
    if type(value) is not dict:
        return False
    if "role" not in value and any(reader.recognises(value) for reader in LOG_READERS):
        return True
    return is_ours(value) or bool(_session_of(value) and _is_loose(value))


def _session_of(value: Any) -> str:
    return as_name(first_of(value, SESSION_KEYS)) if isinstance(value, dict) else ""


def _is_loose(value: Any) -> bool:
    return history_key(value) is None and is_message(value)


def _read(found: Iterable[Found], app: str | None = None) -> Iterator[Conversation]:
    for one in itertools.chain.from_iterable(map(by_chat, found)):
        format, messages = read_messages(one)
        if messages:
            yield Conversation(
                one.id, app or format, one.node.line, messages, (), one.metadata or {}
            )
        else:
            one.node.skip_bookkeeping("a conversation with no messages")
