"""What a compaction summarises, in portions that a summariser can take."""

from collections import deque

from statebus._model.message import Message
from statebus._state import tools
from statebus._state.conversation import place_of
from statebus._state.editing import summary_of
from statebus._state.hosted import holds_results, user_speaks
from statebus._state.state import State
from statebus._state.window.files import MAX_BYTES, Allowance, weight, without_attachment
from statebus._state.window.pairs import drop_unpaired
from statebus._state.window.select import opening_prompt
from statebus._state.window.steps import Step, joined, lone_step, stand_in_opener, step_at
from statebus._state.window.thinking import saw_erased, unsigned, without_signed


class Backlog:
    """The messages that no summary covers yet, but for at least the newest ``keep``.

    ``through`` is the id of the last of them, or None if there are none.
    """

    def __init__(self, state: State, keep: int) -> None:
        self._state = state
        start = _first_uncovered(state)
        stop = _cut(state, start, keep)
        self._places = deque(range(start, stop))
        self.through = state.messages[stop - 1].id if start < stop else None

    def __bool__(self) -> bool:
        return bool(self._places)

    def next_portion(self, summary: Message | None, max_tokens: int) -> list[Message]:
        """Return the summary so far and the next steps that fit with it, as a valid window.

        It can be sent as it is, so each attachment is a mark.
        """
        state = self._state
        steps: list[Step] = []
        if summary is not None:
            steps.append(lone_step(summary, state._tokens(summary)))
            steps[0].squeeze(state, max_tokens // 2, text=True)
        room, progress = max_tokens - sum(step.tokens for step in steps), False
        allowance = Allowance(MAX_BYTES, weight)
        while self._places:
            if step := step_at(state, self._places[0]):
                if not steps and not step.opens:
                    steps.append(stand_in_opener(state))
                    room -= steps[0].tokens
                step.change(state, without_attachment)
                is_heavy = step.may_hold_files and sum(map(weight, step.parts())) > allowance.left
                if (step.tokens > room or is_heavy) and progress:
                    break
                allowance.left -= step.fixed_weight
                step.change(state, allowance)
                step.squeeze(state, room, text=True)
                steps.append(step)
                room, progress = room - step.tokens, True
            self._places.popleft()
        drop_unpaired(steps, waiting=False)
        for step in steps:
            if saw_erased(state, step):
                step.messages[0] = unsigned(step.messages[0])
        messages = (without_signed(message) for step in steps for message in step.messages)
        return joined([message for message in messages if message.content]) if progress else []


def _first_uncovered(state: State) -> int:
    root, prompt = state._root, len(opening_prompt(state))
    summary, rows = summary_of(root), root.conversation.entries.rows
    if summary is None:
        return prompt
    place = rows.size
    while place > prompt and rows.at(place - 1).seq > summary.through:
        place -= 1
    return place


def _cut(state: State, start: int, keep: int) -> int:
    """Return the index of the first message to keep: one that opens a turn, if there is one."""
    root, messages = state._root, state.messages
    size = len(messages)
    stop = max(size - keep, 0)
    # This turn's calls stay while a result may yet come, or has not been read by the model.
    for record in tools.open_calls(root):
        place = place_of(root, record.message_id)
        if place > root.conversation.opener:
            stop = min(stop, place)
    if size and holds_results(messages[-1]):
        stop = min(stop, size - 1)
    if stop == size:
        return stop
    for place in range(stop, start, -1):
        if user_speaks(messages[place]) and not holds_results(messages[place]):
            # Going back to the start of a very long turn would leave nearly all of it.
            if stop - place <= max(keep, 4):
                return place
            break
    while stop > start and holds_results(messages[stop]):
        stop -= 1
    return stop
