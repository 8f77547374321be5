"""Which turn holds the session, and what is tidied up when it ends."""

from typing import Literal

from statebus._model.blocks import ToolUseBlock
from statebus._model.message import Message
from statebus._state import tools
from statebus._state.base import Reader, Writer, applies
from statebus._state.buckets import Root, Turns
from statebus._state.conversation import add_message
from statebus._state.reply import close_reply
from statebus.errors import DuplicateTurnError
from statebus.events import CancelRequested, TurnEnded, TurnStarted, VariableChanged

#: What the model is told about a call that statebus closed itself, by error type.
EXPLANATIONS = {
    "interrupted": "The tool was interrupted before it finished. It may have had some effect.",
    "outcome_unknown": "The process that ran the tool stopped. Whether it took effect is unknown.",
    "not_run": "The tool was not run.",
    "denied": "Permission to run the tool was denied.",
}


@applies(TurnStarted)
def _started(root: Root, event: TurnStarted) -> None:
    root.turns = Turns(event.turn_id, event.seq, used=root.turns.used.put((event.turn_id, None)))


@applies(CancelRequested)
def _cancelling(root: Root, event: CancelRequested) -> None:
    root.turns = root.turns._replace(cancelling=True)


@applies(TurnEnded)
def _ended(root: Root, event: TurnEnded) -> None:
    root.turns = Turns(outcome=event.outcome, error=event.error, used=root.turns.used)


def check_unused(root: Root, turn_id: str) -> None:
    if root.turns.used.get(turn_id):
        raise DuplicateTurnError(
            f"session {root.session_id!r} has already had turn {turn_id!r}; use a new id"
        )


def start_turn(state: Writer, turn_id: str) -> None:
    """Start a turn. The caller holds the lease, so a turn that the log still names is dead."""
    check_unused(state._root, turn_id)
    recover(state)
    state._emit(TurnStarted, turn_id)


def recover(state: Writer) -> bool:
    if state._root.turns.active is None:
        return False
    end_turn(state, "abandoned")
    return True


def request_cancel(state: Writer, turn_id: str | None) -> bool:
    turns = state._root.turns
    if turns.active is None or turn_id not in (None, turns.active):
        return False
    if not turns.cancelling:
        state._emit(CancelRequested, turns.active)
    return True


def end_turn(state: Writer, outcome: str, error: str | None = None) -> None:
    """Keep the draft, close the running calls, drop the turn's variables and end it."""
    root = state._root
    if root.draft is not None:
        close_reply(state, cut_short=True)
    for record in tools.open_calls(root, ("running",)):
        close_call(
            state, record.call, "outcome_unknown" if outcome == "abandoned" else "interrupted"
        )
    for key in sorted(root.turn_variables):
        state._emit(VariableChanged, key, None, True)
    state._emit(TurnEnded, root.turns.active, outcome, error)


def close_call(state: Writer, call: ToolUseBlock, error_type: str, text: str | None = None) -> None:
    text = text or EXPLANATIONS[error_type]
    add_message(state, Message.tool_result(call, text, is_error=True, error_type=error_type))


def add_in_turn(state: Writer, message: Message) -> None:
    """Add a message. One in which the user moves on first closes the calls that never started."""
    root = state._root
    moves_on = type(message) is Message and message.role == "user" and not message.tool_results
    if moves_on and not root.conversation.entries.get(message.id):
        for record in tools.open_calls(root, tools.NOT_STARTED):
            close_call(state, record.call, "not_run")
    add_message(state, message)


class TurnReader(Reader):
    __slots__ = ()

    @property
    def status(self) -> Literal["idle", "running", "waiting", "error"]:
        """Waiting means on a person or an outside executor; error, that the last turn raised."""
        turns = self._root.turns
        if turns.outcome == "error":
            return "error"
        if turns.outcome != "cancelled" and tools.open_calls(self._root, tools.AWAITING):
            return "waiting"
        return "idle" if turns.active is None else "running"

    @property
    def turn_id(self) -> str | None:
        """The id of the turn that holds the session."""
        return self._root.turns.active

    @property
    def iteration(self) -> int:
        """How many replies the running turn has begun."""
        return self._root.turns.iteration

    @property
    def error(self) -> str | None:
        """What the last turn raised, until the next one starts."""
        return self._root.turns.error
