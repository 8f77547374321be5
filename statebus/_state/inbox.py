"""Messages that were sent and wait for their turn."""

from collections.abc import Sequence
from typing import Literal, get_args

from statebus._model.message import Message
from statebus._model.values import check_choice, check_name, wrong_type
from statebus._state import turns
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Queued, Root
from statebus._state.conversation import is_repeat, known_message
from statebus._state.hosted import holds_results
from statebus._state.runs import answer_of, blocks_to_read
from statebus.errors import DuplicateMessageError, InvalidValueError, SessionBusyError
from statebus.events import MessageQueued, MessageWithdrawn

Mode = Literal["queue", "steer", "interrupt"]
MAX_INBOX = 100


def apply_queued(root: Root, event: MessageQueued) -> None:
    inbox, message = root.inbox, event.message
    queued = sorted((*inbox.queued, Queued(message, event.mode)), key=_can_wait)
    root.inbox = inbox._replace(queued=tuple(queued), sent=inbox.sent.put((message.id, None)))


def _can_wait(item: Queued) -> bool:
    return item.mode != "interrupt"


def check_queued(root: Root, event: MessageQueued) -> None:
    if not event.message.erased:
        _check_sendable(event.message, event.mode)
    if _is_used(root, event.message.id):
        raise ValueError(f"message {event.message.id!r} is there already")


def apply_withdrawn(root: Root, event: MessageWithdrawn) -> None:
    root.inbox = root.inbox.without(event.message_id)


def send(state: Writer, message: Message, mode: Mode) -> bool:
    """Queue a message, and return whether its id was new."""
    _check_sendable(message, mode)
    state._policy.need_format_2("send()")
    root = state._root
    if _is_used(root, message.id):
        known = known_message(root, message.id)
        if known and not (
            known.erased or is_repeat(known, message) or is_repeat(known, state._guarded(message))
        ):
            raise DuplicateMessageError(
                f"session {root.session_id!r} has message {message.id!r} with other content; "
                "use a new id"
            )
        return False
    if len(root.inbox.queued) >= MAX_INBOX:
        raise SessionBusyError(
            f"session {root.session_id!r} has the limit of {MAX_INBOX} messages in its inbox; "
            "wait for an answer, or withdraw() one"
        )
    message = state._guarded(message)
    _check_sendable(message, mode)
    state._emit(MessageQueued, message, mode)
    if mode == "interrupt":
        turns.request_cancel(state, None)
    return True


def withdraw(state: Writer, message_id: str) -> bool:
    if state._root.inbox.get(check_name(message_id, "message_id")) is None:
        return False
    state._emit(MessageWithdrawn, message_id)
    return True


def withdraw_all(state: Writer) -> None:
    for item in state._root.inbox.queued:
        state._emit(MessageWithdrawn, item.message.id)


def steering(root: Root) -> list[Message]:
    return [item.message for item in root.inbox.queued if item.mode == "steer"]


def _is_used(root: Root, message_id: str) -> bool:
    if root.draft is not None and root.draft.id == message_id:
        raise DuplicateMessageError(f"{message_id!r} is the id of the reply that is streaming")
    return bool(root.inbox.sent.get(message_id) or root.conversation.entries.get(message_id))


def _check_sendable(message: Message, mode: str) -> None:
    if type(message) is not Message:
        raise wrong_type("message", "a Message, such as Message.user(text)", message)
    check_choice(mode, "mode", get_args(Mode))
    if message.role != "user" or holds_results(message):
        raise InvalidValueError(
            "message: only what a user says can be sent; use add_message() or finish_tool()",
            "message",
        )
    if not blocks_to_read(message):
        raise InvalidValueError("message: it is empty, so no model could answer it", "message")


class InboxReader(Reader):
    __slots__ = ()

    @property
    def inbox(self) -> Sequence[Message]:
        """The messages that were sent and have not been taken up, the next one first."""
        return [item.message for item in self._root.inbox.queued]

    @property
    def run_id(self) -> str | None:
        """The id of the user's message that is being answered, until its run ends."""
        run = self._root.inbox.run
        return None if run is None else run.message_id

    @property
    def answer(self) -> str | None:
        """The text of the finished answer that ends the transcript, or None if there is none.

        An answer that was cut off and continued is several messages, and this joins them.
        """
        return answer_of(self._root)


class InboxWriter(Writer):
    __slots__ = ()

    def send(self, message: Message, mode: Mode = "queue") -> bool:
        """Do as `Session.send`, as one write with other changes, such as a rewind."""
        is_new = send(self, message, mode)
        self._settle()
        return is_new
