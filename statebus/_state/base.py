"""What each bucket's rules are written against.

A bucket's module has three parts. Reducers fold an event into the root, using only what the event
recorded, and `rules.py` lists them. A `Reader` mixin shows the bucket. A `Writer` mixin holds
commands, which check everything first, then `_emit` their events, then `_settle`.
"""

import logging
from datetime import UTC, datetime
from typing import Any

from statebus._model.building import builder
from statebus._model.message import Message
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_count
from statebus._state.buckets import Root
from statebus._state.files import files_of
from statebus._state.guards import run_guards
from statebus._state.policy import Policy
from statebus.events import Event

_now = datetime.now


class Reader:
    """The base of the mixins that show a bucket."""

    __slots__ = ("_root",)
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
        """Count a message that cannot be refused: one that is accepted already, or is our own."""
        if self._count is estimate_tokens:
            return estimate_tokens(message)
        try:
            return self._checked_tokens(message)
        except Exception as error:
            logging.getLogger("statebus").warning(
                "count_tokens failed in session %r, so the size of a message is an estimate: %r",
                self.session_id,
                error,
            )
            return estimate_tokens(message)

    def _checked_tokens(self, message: Message) -> int:
        return check_count(self._count(message), "the result of count_tokens")


class Writer(Reader):
    """The base of the mixins that hold a bucket's commands."""

    __slots__ = ("_files", "_policy")
    _events: list[Event]
    #: One of bare (no bus), working (a write is changing it), turn (a turn's write is) and closed.
    _stage: str
    _policy: Policy
    #: The ids of the attachments that a working copy's events refer to.
    _files: tuple[str, ...]

    @property
    def _count(self) -> CountTokens:
        return self._policy.count

    @_count.setter
    def _count(self, count: CountTokens) -> None:
        """A state that release 1.0 pickled sets this as it loads."""
        self._policy = Policy(count)

    def _guarded(self, message: Message) -> Message:
        """Return what the guards make of a message, or raise `RefusedError`."""
        return run_guards(self._policy.guards, self._root.session_id, message)

    def _emit(self, kind: type[Event], *fields: Any) -> None:
        root = self._root
        event = builder(kind)(root.session_id, root.seq + 1, _now(UTC), root.log_id, *fields)
        self._log(event)
        self._note_files(event)

    def _note_files(self, event: Event) -> None:
        if self._stage != "bare" and (files := files_of(event)):
            self._files += tuple(block.id for block in files)

    def _log(self, event: Event) -> None:
        """Apply the next event, and keep it for whoever is to store or hear it."""
        raise NotImplementedError

    def _settle(self) -> None:
        """Tell subscribers of the events of a command that is now complete."""
        raise NotImplementedError
