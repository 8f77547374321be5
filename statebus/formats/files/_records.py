"""The top-level JSON values of a file: one a line, which are streamed, or a whole document's."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from statebus.errors import FormatError, InvalidValueError
from statebus.formats.files._limits import (
    MAX_CHARACTERS,
    SIZE_LIMIT,
    VALUE_LIMIT,
    has_too_many_values,
)
from statebus.formats.files._problems import Problems
from statebus.formats.files._source import NAME_THE_ENCODING, Source, mended
from statebus.formats.files._types import Node, Origin, Step
from statebus.values import load_json

#: The value of a line that is not JSON, and has been reported.
UNREADABLE = object()

_PADDING = " \t\n\0\x1a\x1e\xa0\ufeff"
_BETWEEN_VALUES = re.compile(f"[,{_PADDING}]*")
_PUNCTUATION = re.compile(r"[\s,:]*")
_PLAIN = json.JSONDecoder()


class Records:
    """Iterate once for ``(number, node)``. Broken lines are counted, so mending one moves none."""

    def __init__(self, source: Source, problems: Problems) -> None:
        self._source = source
        self._problems = problems
        self._number = 0
        #: Roughly how many bytes have been read.
        self.position = 0

    def __iter__(self) -> Iterator[tuple[int, Node]]:
        with self._source.text() as file:
            for number, line in self._lines(file):
                if line[0] not in "[{":
                    yield self._skipped(number, f"{line[:40]!r} is not a JSON object or list")
                elif not self._number and self._opens_document(line, number):
                    yield from self._document(file, line, number)
                else:
                    yield from self._line(line, number)

    def _lines(self, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
        width = _width(file)
        for number, raw in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            self._check_size(len(raw), number)
            self.position += len(raw) * width
            if line := raw.strip(_PADDING):
                yield number, line

    def _line(self, line: str, number: int) -> Iterator[tuple[int, Node]]:
        self._number += 1
        repair = mended(line)
        line = self._checked(repair[0] if repair else line, number)
        try:
            values = self._values(line, number)
        except ValueError as error:
            yield self._skipped(number, _complaint(error, is_repaired=bool(repair)))
            return
        if repair:
            self._report(number, repair[2])
        origin = self._at(number)
        self._number -= 1
        for value in values:
            self._number += 1
            yield self._number, Node(value, origin)

    def _skipped(self, number: int, reason: str) -> tuple[int, Node]:
        self._problems.broken_line(number, f"skipped: {reason}")
        return self._number, Node(UNREADABLE, self._at(number))

    def _at(self, number: int) -> Origin:
        return Origin(lambda path: number, self._problems.count)

    def _report(self, number: int, text: str) -> None:
        Node(None, self._at(number)).report(text)

    def _values(self, line: str, number: int) -> list[Any]:
        try:
            return [load_json(line)]
        except InvalidValueError:
            return [value for _, value in self._scan(_Text(line, number))]

    def _opens_document(self, line: str, number: int) -> bool:
        """Tell the start of a document from a line that is whole, or torn before a whole one."""
        if not _is_unfinished(self._checked(line, number)):
            return False
        if line[0] == "[" or line[-1] == "[":
            return True
        with self._source.text() as file:
            lines = Records(self._source, self._problems)._lines(file)
            later = (text for at, text in lines if at > number)
            return not _is_whole_object(self._checked(next(later, ""), number))

    def _document(
        self, file: io.TextIOWrapper, first: str, number: int
    ) -> Iterator[tuple[int, Node]]:
        self._check_size(self._source.size // _width(file), number)
        whole = self._checked(f"{first}\n{file.read(MAX_CHARACTERS)}", number)
        self._check_size(len(whole), number)
        self.position = self._source.size
        if repair := mended(whole):
            self._report(number + whole.count("\n", 0, repair[1]), repair[2])
        text = _Text(repair[0] if repair else whole, number)
        for start, value in self._whole_values(text, is_repaired=bool(repair)):
            self._number += 1
            origin = Origin(functools.partial(text.locate, start), self._problems.count)
            yield self._number, Node(value, origin)

    def _whole_values(self, text: "_Text", *, is_repaired: bool) -> list[tuple[int, Any]]:
        found: list[tuple[int, Any]] = []
        try:
            for item in self._scan(text):
                found.append(item)
        except ValueError as error:
            line = text.line_at(getattr(error, "pos", text.reached))
            if not found or "\n" in text.text[text.reached :].strip(_PADDING):
                raise self._refusal(line, _complaint(error, is_repaired=is_repaired)) from None
            self._report(text.line_at(text.reached), f"skipped: {_complaint(error)}")
        return found

    def _scan(self, text: "_Text") -> Iterator[tuple[int, Any]]:
        """Read values that follow one another, with the offset of each."""
        constants: list[str] = []
        decoder = json.JSONDecoder(parse_constant=constants.append)
        end = 0
        while (start := _skip(_BETWEEN_VALUES, text.text, end)) < len(text.text):
            text.reached = start
            try:
                value, end = decoder.raw_decode(text.text, start)
            except RecursionError:
                raise ValueError("it is nested far deeper than the limit of 100") from None
            if constants:
                self._report(text.line_at(start), f"{constants[0]} is not JSON; it became null")
                constants.clear()
            yield start, value

    def _checked(self, text: str, number: int) -> str:
        if has_too_many_values(text):
            raise self._too_large(number, VALUE_LIMIT)
        return text

    def _check_size(self, characters: int, number: int) -> None:
        if characters > MAX_CHARACTERS:
            raise self._too_large(number, SIZE_LIMIT)

    def _too_large(self, number: int, limit: str) -> FormatError:
        advice = "save it with one conversation a line, as `jq -c '.[]'` does for a list"
        return self._refusal(number, f"over the limit of {limit} for one JSON text; {advice}")

    def _refusal(self, number: int, text: str) -> FormatError:
        return FormatError(f"{self._source.name}, line {number}: {text}")


class _Text:
    """JSON text, in which the line of a value is looked for only when somebody asks."""

    def __init__(self, text: str, first_line: int) -> None:
        self.text = text
        self.reached = 0
        self._known = 0, first_line
        self._members: dict[int, dict[Step, int]] = {}

    def locate(self, offset: int, path: tuple[Step, ...]) -> int:
        for step in path:
            if offset not in self._members:
                self._members[offset] = self._members_at(offset)
            if step not in self._members[offset]:
                break
            offset = self._members[offset][step]
        return self.line_at(offset)

    def line_at(self, offset: int) -> int:
        known, line = self._known
        line += self.text.count("\n", known, offset) - self.text.count("\n", offset, known)
        self._known = offset, line
        return line

    def _members_at(self, start: int) -> dict[Step, int]:
        text, end = self.text, start + 1
        members: dict[Step, int] = {}
        while text[at := _skip(_PUNCTUATION, text, end)] not in "]}":
            step: Step = len(members)
            if text[start] == "{":
                step, end = _PLAIN.raw_decode(text, at)
                at = _skip(_PUNCTUATION, text, end)
            members[step] = at
            try:
                end = _PLAIN.raw_decode(text, at)[1]
            except RecursionError:  # It parsed before, with less on the stack.
                break
        return members


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _is_unfinished(line: str) -> bool:
    """Whether this is sound JSON as far as it goes, so that the next line may continue it."""
    try:
        _PLAIN.raw_decode(line)
    except json.JSONDecodeError as error:
        return error.pos >= len(line)
    except (RecursionError, ValueError):
        pass
    return False


def _is_whole_object(line: str) -> bool:
    try:
        return isinstance(load_json(line), dict)
    except InvalidValueError:
        return False


def _width(file: io.TextIOWrapper) -> int:
    return {"utf-16": 2, "utf-32": 4}.get(file.encoding[:6], 1)


def _complaint(error: ValueError, *, is_repaired: bool = False) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return "the JSON is cut short"
    # In Shift JIS, GBK and Big5, the second byte of a character may be a backslash.
    advice = f", and not UTF-8; {NAME_THE_ENCODING}" if is_repaired else ""
    return f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')}){advice}"
