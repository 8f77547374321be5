"""Printing. Stored text may hold control characters, so all of it goes through `safe`."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from statebus.values import dump_json

# C0 and C1 controls, line separators, lone surrogates and the marks that reorder a line.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_BLOCK = re.compile(f"[{_CONTROLS}]")
_IN_LINE = re.compile(rf"[\t\n{_CONTROLS}]")
# A URL can reach a message as a misplaced argument, which no store has had the chance to clean.
_PASSWORD = re.compile(r"(:/{1,2}[^/:@\s]*:)\S+(?=@)|(password=)[^&\s]+", re.IGNORECASE)


@contextmanager
def logging_to(logger: logging.Logger, path: Path) -> Iterator[None]:
    """Send what an `EventLogger` logs to a file, for the length of the block."""
    with closing(logging.FileHandler(path, encoding="utf-8")) as handler:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def safe(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, as in ``\\x1b``. With ``lines``, newlines and tabs stay."""
    if lines:
        return _IN_BLOCK.sub(_spelled, text.replace("\r\n", "\n"))
    return _IN_LINE.sub(_spelled, text)


def _spelled(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def say(text: str, *, lines: bool = False) -> None:
    """Print to standard output, safely and at once."""
    print(safe(text, lines=lines), flush=True)


def warn(problem: object) -> None:
    """Print one safe line, with no password, to standard error."""
    text = _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", str(problem))
    print(f"statebus: {safe(text)}", file=sys.stderr, flush=True)


def json_line(value: Any) -> bytes:
    """Return UTF-8 JSON and a newline, with the controls that JSON allows raw escaped too."""
    text = _IN_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", dump_json(value))
    return text.encode() + b"\n"


def say_json(value: Any) -> None:
    sys.stdout.buffer.write(json_line(value))
    sys.stdout.buffer.flush()


def console(*, stderr: bool = False) -> Console:
    """Return a rich console that reads no markup in users' text. Pass that through `safe`."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
