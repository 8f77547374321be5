"""Windows in which a model is asked to go on with a reply that was cut off."""

from collections.abc import Sequence

from statebus._model.message import Message, Source
from statebus._state.runs import is_paused
from statebus._state.state import State
from statebus._state.window.pairs import drop_unpaired
from statebus._state.window.select import MessageWindow
from statebus._state.window.steps import NO_TIME, derived_id, lone_step

_GO_ON = "[Your reply was cut off. Continue from exactly where it stopped, and repeat nothing.]"


def select_for_step(
    window: MessageWindow, state: State, system: str | Message | None
) -> list[Message]:
    """Select a window, with a request to continue after each cut reply that no user answered.

    A request is in no transcript, but it stays in later windows: thinking is signed with all that
    came before it.
    """
    selected = window.select(state, system)
    messages = _with_requests(selected)
    if added := len(messages) - len(selected):
        size = added * state._tokens(_request(selected[-1]))
        smaller = window.replace(
            max_messages=window.max_messages and max(window.max_messages - added, 1),
            max_tokens=window.max_tokens and max(window.max_tokens - size, 1),
        )
        messages = _with_requests(smaller.select(state, system))
    return messages


def _with_requests(selected: Sequence[Message]) -> list[Message]:
    messages: list[Message] = []
    next_role = None
    for message in reversed(selected):
        is_last = next_role is None and not is_paused(message)
        is_cut = message.interrupted and next_role == "assistant"
        if message.role == "assistant" and (is_last or is_cut):
            messages.append(_request(message))
        messages.append(message)
        next_role = next_role if message.role == "system" else message.role
    return messages[::-1] if len(messages) == len(selected) else _paired(messages[::-1])


def _paired(messages: list[Message]) -> list[Message]:
    """Drop the calls that a provider was running in a cut reply, which a user message ends."""
    steps = [lone_step(message, 0) for message in messages]
    drop_unpaired([step for step in steps if not step.messages[0].tool_results])
    return [step.messages[0] for step in steps if step.messages[0].content]


def _request(cut: Message) -> Message:
    id = derived_id(cut.id, "continue")
    return Message.user(_GO_ON, id=id, source=Source("system"), timestamp=NO_TIME)
