"""Editing, regenerating and switching, as a client asks for them."""

from collections.abc import Sequence, Set
from typing import Literal, NamedTuple

from starlette.exceptions import HTTPException

from statebus import AppState, ImmutableState, Message
from statebus.errors import InvalidValueError, NotFoundError, SessionBusyError
from statebus.web._show import Show, hides

Kind = Literal["edit", "regenerate", "switch"]


def stale() -> HTTPException:
    return HTTPException(409, "the conversation has changed since this page saw it; load it again")


class Cut(NamedTuple):
    """A change of branch, which must not cut off what a user said unknown to the client.

    A client that holds the transcript without gaps names its newest message as ``last_seen``. One
    that may have missed a turn and then sent its own names all that it has shown, as ``seen``.
    """

    kind: Kind
    message_id: str | None
    last_seen: str | None = None
    seen: Set[str] | None = None

    def check(self, state: ImmutableState, show: Show) -> None:
        if self.kind == "switch" and has_message(state, self.message_id):
            return  # It cuts nothing.
        if self.last_seen is not None and _is_stale(state, self.last_seen, show):
            raise stale()
        if (id := self.message_id) is None or _is_draft(state, id):
            if self.kind != "regenerate":
                raise InvalidValueError(f"name a stored message to {self.kind}")
        elif is_queued(state, id):
            raise SessionBusyError(f"message {id!r} is still queued; withdraw it instead")
        elif not has_message(state, id):
            state.alternatives(id)  # This raises unless the message has been cut off.
            if self.kind != "switch":
                raise stale()
        elif self.kind == "edit" and not _is_editable(state.messages[state.index_of(id)], show):
            raise InvalidValueError(f"message {id!r} is not a user's, so it cannot be edited")
        if self.seen is not None:
            for message in self._affected(state, show):
                if is_users(message, show) and message.id not in self.seen:
                    raise stale()

    def _affected(self, state: ImmutableState, show: Show) -> Sequence[Message]:
        """Return the messages that this would cut off, or have answered again."""
        id, messages = self.message_id, state.messages
        if id is not None and self.kind == "switch":
            switched = state.evolve(lambda copy: copy.switch_to(id))
            return [message for message in messages if not has_message(switched, message.id)]
        if id is not None and has_message(state, id):
            return messages[state.index_of(id) :]
        return [message for message in messages if is_users(message, show)][-1:]

    def apply(self, state: AppState, show: Show) -> Message | None:
        """Return the user's message if that is to be answered again."""
        self.check(state.snapshot(), show)
        if self.kind == "regenerate":
            return state.regenerate(self.message_id)
        assert self.message_id is not None
        if self.kind == "edit":
            state.rewind(self.message_id, drop=True)
        else:
            state.switch_to(self.message_id)
        return None


def has_message(state: ImmutableState, message_id: str | None) -> bool:
    try:
        return message_id is not None and state.index_of(message_id) >= 0
    except NotFoundError:
        return False


def is_busy(state: ImmutableState) -> bool:
    return state.turn_id is not None or state.run_id is not None


def is_queued(state: ImmutableState, message_id: str | None) -> bool:
    return any(message.id == message_id for message in state.inbox)


def is_users(message: Message, show: Show) -> bool:
    """Whether a client shows this as a user's message. Tools' results and hidden ones are not."""
    is_results = bool(message.content) and len(message.tool_results) == len(message.content)
    return message.role == "user" and not is_results and not hides(message, show)


def _is_editable(message: Message, show: Show) -> bool:
    """The app's own words may have the user's role. To show them is not to let them be edited."""
    return is_users(message, show) and not hides(message, Show())


def _is_draft(state: ImmutableState, message_id: str) -> bool:
    return (draft := state.draft) is not None and draft.id == message_id


def _is_stale(state: ImmutableState, last_seen: str, show: Show) -> bool:
    if not has_message(state, last_seen):
        return not (is_queued(state, last_seen) or _is_draft(state, last_seen))
    later = state.messages[state.index_of(last_seen) + 1 :]
    return any(is_users(message, show) for message in later)
