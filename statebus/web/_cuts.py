"""Editing, regenerating and switching, as a client asks for them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from starlette.exceptions import HTTPException

from statebus import AppState, ImmutableState, Message
from statebus.errors import InvalidValueError, NotFoundError, SessionBusyError
from statebus.web._show import Show, hides


def stale() -> HTTPException:
    return HTTPException(409, "the conversation has changed since this page saw it; load it again")


class Cut(NamedTuple):
    """``last_seen`` is the newest message that the client shows. No later turn may be cut."""

    kind: Literal["edit", "regenerate", "switch"]
    message_id: str | None
    last_seen: str | None = None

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
        elif self.kind == "edit" and not is_users(state.messages[state.index_of(id)], show):
            raise InvalidValueError(f"message {id!r} is not a user's, so it cannot be edited")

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
    """Whether this is what a user said, and not tools' results or the app's own words."""
    is_results = bool(message.content) and len(message.tool_results) == len(message.content)
    return message.role == "user" and not is_results and not hides(message, show)


def asked_after(state: ImmutableState, message_id: str, show: Show) -> Iterator[str]:
    """Give the ids of what users have said since a stored message."""
    later = state.messages[state.index_of(message_id) + 1 :]
    return (message.id for message in later if is_users(message, show))


def _is_draft(state: ImmutableState, message_id: str) -> bool:
    return (draft := state.draft) is not None and draft.id == message_id


def _is_stale(state: ImmutableState, last_seen: str, show: Show) -> bool:
    if not has_message(state, last_seen):
        return not (is_queued(state, last_seen) or _is_draft(state, last_seen))
    return next(asked_after(state, last_seen, show), None) is not None
