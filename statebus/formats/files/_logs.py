"""Our own JSON Lines: one event a line, and after a log the attachments that it names."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from statebus.errors import InvalidValueError, NewerFormatError
from statebus.events import Event
from statebus.formats.files._attachments import Attachments, is_piece
from statebus.formats.files._entries import OURS
from statebus.formats.files._types import Conversation, Node

_EVENTS_AT_ONCE = 1000


def is_ours(value: Any) -> bool:
    is_event = isinstance(value, dict) and "cursor" in value and "seq" in value and "type" in value
    return is_event or is_piece(value)


class Logs:
    """Gathers events into runs, each of which continues its log with no gap."""

    def __init__(self, temporary: Callable[[], Path]) -> None:
        self._attachments = Attachments(temporary)
        #: The last seq of each log, or None once it has broken off.
        self._reached: dict[tuple[str, str], int | None] = {}
        self._runs: dict[tuple[str, str], tuple[int, list[Event]]] = {}
        self._held = 0

    def add(self, node: Node) -> Iterator[Conversation]:
        if is_piece(node.value):
            yield from self._flush()
            yield from self._attachments.add(node)
            return
        try:
            event = Event.from_dict(node.value)
        except (InvalidValueError, NewerFormatError) as error:
            node.report(f"skipped: {error!s:.300}")
            return
        log = event.session_id, event.log_id
        reached = self._reached.get(log, event.seq - 1)
        if reached is None:
            return
        if event.seq <= reached:
            node.report(f"skipped: event {event.seq} of {event.session_id!r} came before", "event")
        elif event.seq > reached + 1:
            self._reached[log] = None
            node.report(
                f"skipped the rest of {event.session_id!r}, as its event {reached + 1} is missing"
            )
        else:
            self._reached[log] = event.seq
            if log not in self._runs:
                self._runs[log] = node.line, []
            self._runs[log][1].append(event)
            self._attachments.expect(event, node)
            self._held += 1
            if self._held >= _EVENTS_AT_ONCE:
                yield from self._flush()

    def finish(self) -> Iterator[Conversation]:
        self._attachments.finish()
        yield from self._flush()

    def _flush(self) -> Iterator[Conversation]:
        runs, self._runs, self._held = self._runs, {}, 0
        for (session_id, _), (line, events) in runs.items():
            yield Conversation(session_id, OURS, line, events=events)
