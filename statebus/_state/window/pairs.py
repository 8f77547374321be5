"""Calls and results that lie in different steps: a window has both halves, or neither.

An ordinary result is part of its call's step. Two kinds of result stay where the transcript has
them: that of a provider's own tool, and one that follows a result which said "still running".
"""

from collections.abc import Iterable, Iterator, Sequence

from statebus._model.blocks import Block, OpaqueBlock, ToolResultBlock
from statebus._state import tools
from statebus._state.buckets import Root
from statebus._state.conversation import place_of
from statebus._state.hosted import Half, half_of, user_speaks
from statebus._state.window.steps import Step

#: How many messages are searched for the other half of a pair.
_REACH = 2000


def drop_unpaired(steps: Sequence[Step], *, waiting: bool = True) -> None:
    """Take each half that lacks the other out of its step.

    With ``waiting``, a call stays if its provider is still at work on it. That work ends at a user
    or system message, and at an erased reply, which may have held the result.
    """
    calls: list[tuple[Step, Block, Half]] = []
    running: set[str] = set()
    lone: list[tuple[Step, Block]] = []
    for step in steps:
        for block in step.messages[0].content:
            if isinstance(block, ToolResultBlock):
                if block.tool_use_id not in running:
                    lone.append((step, block))
                elif not tools.says_running(block):
                    running.remove(block.tool_use_id)
            elif type(block) is OpaqueBlock and (half := half_of(block)):
                if not half.is_result:
                    calls.append((step, block, half))
                elif found := [n for n, call in enumerate(calls) if call[2].id == half.id]:
                    del calls[found[-1]]
                else:
                    lone.append((step, block))
        for message in step.messages[1:]:
            for result in message.tool_results:
                if tools.says_running(result):
                    running.add(result.tool_use_id)
                else:
                    running.discard(result.tool_use_id)
        if calls and _ends_waiting(step):
            lone += [(holder, block) for holder, block, half in calls if half.may_wait]
            calls = [call for call in calls if not call[2].may_wait]
    lone += [(step, block) for step, block, half in calls if not (waiting and half.may_wait)]
    for step, block in lone:
        step.leave_out(block)


def _ends_waiting(step: Step) -> bool:
    role = step.messages[0].role
    return step.opens or role == "system" or (role == "assistant" and step.entry.message.erased)


def other_halves(root: Root, step: Step) -> Iterator[int]:
    """Yield the places of the entries that complete the pairs of which a step holds one half."""
    for key in step.entry.answers if step.messages[0].tool_results else ():
        if row := root.tools.calls.get(key):
            yield place_of(root, row[1].message_id)
    halves = list(filter(None, map(half_of, step.messages[0].content)))
    size = root.conversation.entries.rows.size
    for half in halves:
        if any(other.id == half.id and other.is_result != half.is_result for other in halves):
            continue
        earlier = range(step.place - 1, max(step.place - _REACH, -1), -1)
        later = range(step.place + 1, min(step.place + _REACH, size))
        for place, block in _opaque_blocks(root, earlier if half.is_result else later):
            if (other := half_of(block)) and other.id == half.id:
                yield from [place] if other.is_result != half.is_result else []
                break


def waiting_calls(root: Root, last: Step) -> Iterator[int]:
    """Yield the places of the calls that a provider was still running at ``last``, in its turn."""
    rows, answered = root.conversation.entries.rows, set()
    for place in range(last.place - 1, max(last.place - _REACH, -1), -1):
        entry = rows.at(place)
        message = entry.message
        if entry.answers and len(entry.answers) == len(message.content):
            continue  # It holds only ordinary results, as every other message of a tool loop does.
        if message.role == "user" and user_speaks(message):
            return
        for block in message.content[::-1]:
            if type(block) is not OpaqueBlock or (half := half_of(block)) is None:
                continue
            if half.is_result:
                answered.add(half.id)
            elif half.may_wait and half.id not in answered and not message.interrupted:
                yield place


def _opaque_blocks(root: Root, places: Iterable[int]) -> Iterator[tuple[int, OpaqueBlock]]:
    at = root.conversation.entries.rows.at
    for place in places:
        for block in at(place).message.content:
            if type(block) is OpaqueBlock:
                yield place, block
