"""Tying work to the log that it was started for, so that it cannot bring a deleted session back.

A handler is bound to its event's log, and a turn to its own. The tasks that they start inherit the
binding through their context. Any other write to a deleted session starts a new log, as it should.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from statebus._engine.storage.reader import LogReader, deleted
from statebus._state.state import AppState

T = TypeVar("T")


class Binding:
    """Ties the work at hand to one log, on the bus that has this ``reader``.

    It is void once that work itself deletes the session.
    """

    __slots__ = ("log_id", "reader", "session_id", "void")

    def __init__(self, reader: LogReader, session_id: str, log_id: str) -> None:
        self.reader = reader
        self.session_id = session_id
        self.log_id = log_id
        self.void = False

    def check(self, state: AppState) -> None:
        """Refuse the events of a working copy that is not of this log."""
        if state._events and state._root.log_id != self.log_id and not self.void:
            raise deleted(self.session_id, ", so work that belonged to it may not write to it")

    def around(self, change: Callable[..., T]) -> Callable[..., T]:
        def checked(state: AppState, *args: Any) -> T:
            result = change(state, *args)
            self.check(state)
            return result

        return checked


BINDINGS: ContextVar[tuple[Binding, ...]] = ContextVar("statebus bindings", default=())


def bind(reader: LogReader, session_id: str, log_id: str) -> None:
    """Bind the current context to a log, unless it is bound to that session already."""
    if binding_of(reader, session_id) is None:
        kept = [binding for binding in BINDINGS.get() if not binding.void]
        BINDINGS.set((*kept, Binding(reader, session_id, log_id)))


def binding_of(reader: LogReader, session_id: str) -> Binding | None:
    for binding in BINDINGS.get():
        if binding.session_id == session_id and binding.reader is reader and not binding.void:
            return binding
    return None
