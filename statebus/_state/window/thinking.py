"""Signed thinking is bound to everything before it, so it must go when any of that has changed."""

from collections.abc import Sequence

from statebus._media import OWN
from statebus._model.blocks import OpaqueBlock
from statebus._model.message import Message, Source
from statebus._state.base import Reader
from statebus._state.hosted import RESPONSES, child
from statebus._state.window.steps import NO_TIME, Step, is_signed, lone_step

_GO_ON = "[Part of this conversation was erased. Continue.]"


def without_stale_thinking(state: Reader, steps: Sequence[Step], whole: bool) -> list[Message]:
    """Return the steps' messages. ``whole`` says that no earlier message was left out.

    Providers demand two kinds regardless: the thinking of an unfinished tool loop, and the
    reasoning that led to a call of one of OpenAI's built-in tools. Not even those stay if they
    were signed over text that has been erased.
    """
    touched, has_erased = state._root.edits.touched, state._root.edits.erased
    loop_start = start_of_unfinished_loop(steps)
    blocks = (block for step in steps for block in step.messages[0].content)
    needed = [child(b.extra, RESPONSES).get("needs") for b in blocks if type(b) is OpaqueBlock]
    stale, settled = not whole, 0
    messages: list[Message] = []
    for index, step in enumerate(steps):
        first, entry = step.messages[0], step.entry
        if has_erased and saw_erased(state, step):
            first = unsigned(first)
        elif step.is_signed:
            edited = touched is not None and touched[0] <= entry.seq and entry.began <= touched[1]
            # A result that came after this reply began was a stand-in when it was written.
            stale = stale or edited or settled >= entry.began
            if stale and index < loop_start:
                first = without_signed(first, needed)
        messages += [first, *step.messages[1:]] if first.content else []
        stale, settled = stale or step.altered, max(settled, step.settled)
    return messages


def saw_erased(state: Reader, step: Step) -> bool:
    """Tell whether a step is a reply that was written with text that has been erased since."""
    edits, entry = state._root.edits, step.entry
    is_after = edits.touched is not None and edits.touched[0] <= entry.seq
    return is_after and entry.began <= edits.erased and entry.message.role == "assistant"


def unsigned(message: Message) -> Message:
    """Drop signed thinking, and have the formats drop the signatures that other parts carry."""
    message = without_signed(message)
    if message.extra or any(block.extra for block in message.content):
        return message.replace(extra={**message.extra, OWN: {"unsigned": True}})
    return message


def end_erased_loop(state: Reader, steps: list[Step]) -> Step | None:
    """Insert and return a user message, if a tool loop has lost its thinking to an erasure.

    The model then starts a new loop. The message stays in later windows, since later thinking is
    signed over it.
    """
    last = max((n for n, step in enumerate(steps) if saw_erased(state, step)), default=None)
    if last is None:
        return None
    end = last + 1
    while end < len(steps) and steps[end].entry.message.role != "assistant":
        end += 1
    loop = steps[start_of_unfinished_loop(steps[:end]) : end]
    replies = (step.entry.message for step in loop if saw_erased(state, step))
    if any(step.opens for step in steps[last:end]) or not any(
        reply.erased or unsigned(reply) is not reply for reply in replies
    ):
        return None
    message = Message.user(_GO_ON, id="window~erased", source=Source("system"), timestamp=NO_TIME)
    steps.insert(end, lone_step(message, state._tokens(message)))
    return steps[end]


def without_signed(message: Message, needed: Sequence[object] = ()) -> Message:
    """``needed`` holds the ids of the reasoning items to keep."""
    blocks = [
        block
        for block in message.content
        if not is_signed(block) or child(block.extra, RESPONSES, "item").get("id", "") in needed
    ]
    return message if len(blocks) == len(message.content) else message.replace(content=blocks)


def start_of_unfinished_loop(steps: Sequence[Step]) -> int:
    """A loop is unfinished if the model's last message made calls, whatever was said since."""
    start = len(steps)
    while start and steps[start - 1].entry.message.role != "assistant":
        start -= 1
    if not (start and (steps[start - 1].has_calls or any(s.answers for s in steps[start:]))):
        return len(steps)
    while start and not steps[start - 1].opens:
        start -= 1
    return start
