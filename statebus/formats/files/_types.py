"""What reading a file gives, and where in the file each thing was."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from statebus import Message
from statebus.events import Event

Step = str | int


@attrs.frozen
class Problem:
    """Something that was skipped or repaired."""

    path: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.text}"


@attrs.frozen
class Conversation:
    """One conversation, which starts at ``line``. ``id`` is its own, or made from the file's name.

    ``format`` is anthropic, openai_chat, openai_responses, claude_code or statebus. A statebus log
    gives ``events`` and no ``messages``, and a long one comes in several parts.
    """

    id: str
    format: str
    line: int
    messages: Sequence[Message] = attrs.field(default=(), repr=False)
    events: Sequence[Event] = attrs.field(default=(), repr=False)
    metadata: Mapping[str, Any] = attrs.field(factory=dict)


class Origin(NamedTuple):
    """Where a top-level value came from. ``locate`` gives the line of something inside it."""

    locate: Callable[[tuple[Step, ...]], int]
    report: Callable[[int, str], None]


class Node(NamedTuple):
    """A JSON value that knows its place."""

    value: Any
    origin: Origin
    path: tuple[Step, ...] = ()

    @property
    def line(self) -> int:
        return self.origin.locate(self.path)

    def child(self, step: Step) -> "Node":
        return Node(self.value[step], self.origin, (*self.path, step))

    def children(self) -> list["Node"]:
        steps = self.value if isinstance(self.value, dict) else range(len(self.value))
        return [self.child(step) for step in steps]

    def holding(self, value: Any) -> "Node":
        return Node(value, self.origin, self.path)

    def report(self, text: str) -> None:
        where = "".join(f"[{s}]" if isinstance(s, int) else f".{s:.40}" for s in self.path)
        self.origin.report(self.line, f"{where.lstrip('.')}: {text}" if where else text)


class Prompt(dict[str, Any]):
    """A system message that stood beside the history, as ``system`` or ``instructions``."""


def first_of(data: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the first of these fields that is there and is not null."""
    for key in keys:
        if (value := data.get(key)) is not None:
            return value
    return None


def keyword(value: object) -> str:
    """Return a role or a type as it is compared: without case, width or what surrounds it."""
    return (
        unicodedata.normalize("NFKC", value[:80]).strip(" \t\n.:").lower()
        if type(value) is str
        else ""
    )


def as_name(value: object) -> str:
    """Return a string or a number as text that can be an id, with room for a suffix, or ""."""
    if type(value) is int:
        value = str(value) if abs(value) < 10**100 else ""
    if not isinstance(value, str):
        return ""
    return value.replace("\0", "").encode(errors="replace").decode()[:200].strip()
