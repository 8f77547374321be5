"""Signed thinking is bound to everything before it, so it must go when any of that has changed."""

from collections.abc import Sequence

from statebus._model.message import Message
from statebus._state.base import Reader
from statebus._state.window.steps import Step, is_signed


def without_stale_thinking(state: Reader, steps: Sequence[Step], whole: bool) -> list[Message]:
    """Return the steps' messages. ``whole`` says that no earlier message was left out.

    The thinking of an unfinished tool loop stays regardless, since a provider demands it.
    """
    touched = state._root.edits.touched
    loop_start = start_of_unfinished_loop(steps)
    stale, settled = not whole, 0
    messages: list[Message] = []
    for index, step in enumerate(steps):
        first, entry = step.messages[0], step.entry
        if step.is_signed:
            edited = touched is not None and touched[0] <= entry.seq and entry.began <= touched[1]
            # A result that came after this reply began was a stand-in when it was written.
            stale = stale or edited or settled >= entry.began
            if stale and index < loop_start:
                first = without_signed(first)
        messages += [first, *step.messages[1:]] if first.content else []
        stale, settled = stale or step.altered, max(settled, step.settled)
    return messages


def without_signed(message: Message) -> Message:
    blocks = [block for block in message.content if not is_signed(block)]
    return message if len(blocks) == len(message.content) else message.replace(content=blocks)


def start_of_unfinished_loop(steps: Sequence[Step]) -> int:
    """A loop is unfinished if the model's last message made calls, whatever was said since."""
    start = len(steps)
    while start and steps[start - 1].entry.message.role != "assistant":
        start -= 1
    if not (start and steps[start - 1].has_calls):
        return len(steps)
    while start and not steps[start - 1].opens:
        start -= 1
    return start
