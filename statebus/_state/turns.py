"""Which turn holds the session, and what is tidied up when it ends."""

from collections.abc import Sequence
from typing import Literal

from statebus._model.blocks import ToolUseBlock
from statebus._model.message import Message
from statebus._state import tools
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Activity, Root, Run, ToolCall, Turns
from statebus._state.conversation import add_message
from statebus._state.guards import guard_result
from statebus._state.hosted import holds_results
from statebus._state.reply import close_reply
from statebus.errors import DuplicateTurnError
from statebus.events import (
    CancelRequested,
    RunEnded,
    ToolStatusChanged,
    TurnEnded,
    TurnStarted,
    VariableChanged,
)

Status = Literal["idle", "running", "waiting", "error"]

#: What the model is told about a call that statebus closed itself, by error type.
EXPLANATIONS = {
    "interrupted": "The tool was interrupted before it finished. It may have had some effect.",
    "outcome_unknown": "The process that ran the tool stopped. Whether it took effect is unknown.",
    "not_run": "The tool was not run.",
    "denied": "Permission to run the tool was denied.",
}


def apply_started(root: Root, event: TurnStarted) -> None:
    root.turns = Turns(event.turn_id, event.seq, used=root.turns.used.put((event.turn_id, None)))


def apply_cancel(root: Root, event: CancelRequested) -> None:
    root.turns = root.turns._replace(cancelling=True)


def apply_ended(root: Root, event: TurnEnded) -> None:
    root.turns = Turns(outcome=event.outcome, error=event.error, used=root.turns.used)
    if root.activity.retry_safe or root.activity.progress:
        root.activity = Activity(children=root.activity.children)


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
    """Stop the running turn, or else a run that is between turns.

    A run goes on under new turn ids, so any that it has had will do, and so will its own.
    """
    turns, run = state._root.turns, state._root.inbox.run
    if turn_id not in (None, turns.active) and not (run and _is_of(run, turns, turn_id)):
        return False
    if turns.active is None:
        return end_run(state, "cancelled")
    if not turns.cancelling:
        state._emit(CancelRequested, turns.active)
    return True


def _is_of(run: Run, turns: Turns, turn_id: object) -> bool:
    is_its_turn = isinstance(turn_id, str) and turns.used.place(turn_id) >= run.first_turn
    return is_its_turn or turn_id == run.message_id


def end_turn(state: Writer, outcome: str, error: str | None = None) -> None:
    """Keep the draft, close the running calls, drop the turn's variables and end it."""
    root = state._root
    is_stopped = root.turns.cancelling or outcome == "cancelled"
    if root.draft is not None:
        close_reply(state, cut_short=True)
    for record in tools.open_calls(root, ("running",)):
        if is_stopped or not put_back(state, record.call):
            why = "outcome_unknown" if outcome == "abandoned" else "interrupted"
            close_call(state, record.call, why)
    for key in sorted(root.turn_variables):
        state._emit(VariableChanged, key, None, True)
    state._emit(TurnEnded, root.turns.active, outcome, error)
    if is_stopped:
        end_run(state, "cancelled")


def end_run(state: Writer, outcome: str, error: str | None = None) -> bool:
    """End the unfinished run, and return whether there was one."""
    run = state._root.inbox.run
    if run is not None:
        state._emit(RunEnded, run.message_id, outcome, error)
    return run is not None


def put_back(state: Writer, call: ToolUseBlock) -> bool:
    """Let a running call start again if its tool is safe to retry, and return whether it is."""
    root = state._root
    if root.turns.cancelling or not tools.is_retry_safe(root, call):
        return False
    if (record := tools.find(root, call)).status == "running":
        state._emit(ToolStatusChanged, record.call, "allowed")
    return True


def close_call(state: Writer, call: ToolUseBlock, error_type: str, text: str | None = None) -> None:
    text = text or EXPLANATIONS[error_type]
    result = Message.tool_result(call, text, is_error=True, error_type=error_type)
    result = guard_result(state._policy.guards, state.session_id, result)
    add_message(state, result, must_keep=True)


def give_up(state: Writer, record: ToolCall) -> None:
    close_call(state, record.call, "interrupted" if record.started_at else "not_run")


def add_in_turn(state: Writer, message: Message, must_keep: bool = False) -> None:
    """Add a message. One in which the user moves on first closes the calls that never started."""
    root = state._root
    moves_on = type(message) is Message and message.role == "user" and not holds_results(message)
    if moves_on and not root.conversation.entries.get(message.id):
        for record in tools.open_calls(root, tools.NOT_STARTED):
            give_up(state, record)
    add_message(state, message, must_keep)


def status_of(root: Root, awaited: Sequence[str] | None = None) -> Status:
    """``awaited`` is what `tools.awaited` gives, if the caller has that already."""
    turns = root.turns
    if turns.outcome == "error" and root.inbox.run is None:  # A run is tried again.
        return "error"
    if turns.outcome != "cancelled" and (tools.awaited(root) if awaited is None else awaited):
        return "waiting"
    return "idle" if turns.active is None else "running"


class TurnReader(Reader):
    __slots__ = ()

    @property
    def status(self) -> Status:
        """Waiting means on a person or an outside executor; error, that the last turn raised."""
        return status_of(self._root)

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
