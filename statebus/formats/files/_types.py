"""What reading a file gives, and where in the file each thing was."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from statebus import FileBlock, Message
from statebus.events import Event
from statebus.formats._wire import Json

#: Builds a named tuple in a third of the time that calling its class takes.
_make = tuple.__new__

Step = str | int
#: Takes the place of a problem, its kind, its text, and whether it is only skipped bookkeeping.
Report = Callable[["Node", str, str, bool], None]


@attrs.frozen
class Problem:
    """Something that was skipped or repaired. ``line`` is where it first happened.

    With ``bookkeeping``, what was skipped is an app's own record and no part of the conversation.
    """

    path: str
    line: int
    text: str
    bookkeeping: bool = False

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.text}"

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Problem.__init__(self, **state)  # A pickle from release 1.0 has no `bookkeeping`.


@attrs.frozen
class Conversation:
    """One conversation, which starts at ``line``. ``id`` is its own, or made from the file's name.

    ``format`` names the provider's format or the app. A statebus log gives ``events`` and no
    ``messages``, and a long one comes in several parts. Each of its ``attachments`` comes in a
    later part, with a temporary file that lasts until the reading ends. Where an app compacted the
    conversation, its summary is a message whose ``source.kind`` is "summary".
    """

    id: str
    format: str
    line: int
    messages: Sequence[Message] = attrs.field(default=(), repr=False)
    events: Sequence[Event] = attrs.field(default=(), repr=False)
    metadata: Mapping[str, Any] = attrs.field(factory=dict)
    attachments: Sequence[tuple[FileBlock, Path]] = attrs.field(default=(), repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Conversation.__init__(self, **state)  # A pickle from release 1.0 has no `attachments`.


class Origin(NamedTuple):
    """Where a top-level value came from. ``locate`` gives the line of something inside it."""

    locate: Callable[[tuple[Step, ...]], int]
    report: Report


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
        value, origin, path = self
        return [_make(Node, (value[step], origin, (*path, step))) for step in steps]

    def holding(self, value: Any) -> "Node":
        return Node(value, self.origin, self.path)

    @property
    def place(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step:.40}" for step in self.path)
        return "".join(steps).lstrip(".")

    def report(self, text: str, kind: str = "") -> None:
        """Report a skip or a repair. Those with the same ``kind``, or else text, are counted."""
        self.origin.report(self, kind or text, text, False)

    def skip_bookkeeping(self, what: str) -> None:
        self.origin.report(self, what, f"skipped bookkeeping: {what}", True)


class Entry(NamedTuple):
    """A message as a format's `from_request` reads it, or as any does if ``format`` is None.

    ``options`` are for `Message`.
    """

    wire: Json
    format: str | None
    node: Node
    options: Json


class Found(NamedTuple):
    """One conversation, whose ``messages`` are still JSON.

    ``hint`` is the provider's format to assume. ``read`` reads the messages, if it is known whose
    they are, and ``format`` is then that app's name.
    """

    id: str
    node: Node
    messages: list[Node]
    hint: str | None = None
    metadata: Json | None = None
    read: "ReadMessage | None" = None
    format: str | None = None


class Calls:
    """Gives an id to each call of one conversation that has none."""

    def __init__(self) -> None:
        self._minted = 0

    def new_id(self) -> str:
        self._minted += 1
        return f"call_imported_{self._minted}"


ReadMessage = Callable[[Node, Calls], list[Entry]]


class Inserted(dict[str, Any]):
    """A user message that the app wrote, and not its user. ``kind`` is for its `Source`."""

    def __init__(self, message: Json, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


class Prompt(dict[str, Any]):
    """A system message that stood beside the history, as ``system`` or ``instructions``."""


def first_of(data: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the first of these fields that is there and is not null."""
    for key in keys:
        if (value := data.get(key)) is not None:
            return value
    return None


def take(rest: Json, keys: Sequence[str], default: object = None) -> Any:
    """Remove and return the first of these fields that holds something, or that is there."""
    present = [key for key in keys if key in rest]
    if not present:
        return default
    return rest.pop(next((key for key in present if rest[key]), present[0]))


def keyword(value: object) -> str:
    """Return a role or a type as it is compared: without case, width or what surrounds it."""
    if type(value) is not str:
        return ""
    plain = value if value.isascii() else unicodedata.normalize("NFKC", value[:80])
    return plain[:80].strip(" \t\n.:").lower()


def as_name(value: object) -> str:
    """Return a string or a number as text that can be an id, with room for a suffix, or ""."""
    if type(value) is int:
        value = str(value) if abs(value) < 10**100 else ""
    if not isinstance(value, str):
        return ""
    if not value.isascii():
        value = value.encode(errors="replace").decode()
    return value.replace("\0", "")[:200].strip()
