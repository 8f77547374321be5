"""What each bucket's rules are written against.

A bucket's module has three parts. Reducers, marked `applies`, fold an event into the root, using
only what the event recorded. A `Reader` mixin shows the bucket. A `Writer` mixin holds commands,
which check everything first, then `_emit` their events, then `_settle`.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from statebus._model.message import Message
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_count
from statebus._state.buckets import Root
from statebus.events import Event

Reducer = Callable[[Root, Any], None]
R = TypeVar("R", bound=Reducer)
REDUCERS: dict[type[Event], Reducer] = {}


def applies(event_type: type[Event]) -> Callable[[R], R]:
    def register(reducer: R) -> R:
        REDUCERS[event_type] = reducer
        return reducer

    return register


def fold(root: Root, event: Event) -> None:
    reducer = REDUCERS.get(type(event))
    if reducer is not None:
        reducer(root, event)
    root.seq = event.seq


class Reader:
    __slots__ = ("_count", "_root")
    _root: Root
    _count: CountTokens

    @property
    def session_id(self) -> str:
        return self._root.session_id

    @property
    def seq(self) -> int:
        """The number of the last event applied."""
        return self._root.seq

    @property
    def cursor(self) -> str:
        """The cursor of the last event applied."""
        return f"{self._root.log_id}.{self._root.seq}"

    def _tokens(self, message: Message) -> int:
        if self._count is estimate_tokens:
            return estimate_tokens(message)
        return check_count(self._count(message), "the result of count_tokens")


class Writer(Reader):
    __slots__ = ()
    _events: list[Event]
    #: One of bare, draft, turn (a draft that a turn is writing) and closed.
    _stage: str

    def _emit(self, event_type: Callable[..., Event], *fields: Any) -> None:
        root, now = self._root, datetime.now(UTC)
        session_id, seq = root.session_id, root.seq + 1
        self._log(event_type(*fields, session_id=session_id, seq=seq, at=now, log_id=root.log_id))

    def _log(self, event: Event) -> None:
        """Apply the next event, and keep it for whoever is to store or hear it."""
        raise NotImplementedError

    def _settle(self) -> None:
        """Tell subscribers of the events of a command that is now complete."""
        raise NotImplementedError
