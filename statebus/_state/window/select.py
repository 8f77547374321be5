"""Choosing the steps that fit."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from statebus._model.data import Data, checked, value_class
from statebus._model.message import Message
from statebus._model.values import check_count, wrong_type
from statebus._state.base import Reader
from statebus._state.conversation import entry_of, opens_turn, place_of
from statebus._state.editing import summary_of
from statebus._state.state import State
from statebus._state.window.shorten import limit_images
from statebus._state.window.steps import (
    NO_TIME,
    Step,
    joined,
    lone_step,
    newest_first,
    not_blank,
    stand_in_opener,
    step_at,
)
from statebus._state.window.thinking import start_of_unfinished_loop, without_stale_thinking
from statebus.errors import InvalidValueError, WindowTooSmallError

_LONGEST_SEARCH = 2000


def _limit(value: object, path: str) -> int | None:
    return None if value is None else check_count(value, path, 1)


def _images(value: object, path: str) -> int | None:
    return None if value is None else check_count(value, path)


def _fraction(value: Any, path: str) -> float | None:
    if value is not None and not (isinstance(value, float) and 0 < value < 1):
        raise InvalidValueError(f"{path}: expected a fraction between 0 and 1, got {value!r:.60}")
    return value


@value_class
class MessageWindow(Data):
    """Chooses what a model is sent. Any limit may be None.

    A message of tool results is cut to ``max_result_tokens``, by default a quarter of
    ``max_tokens``. Only the newest ``max_images`` images are sent, and those of the latest user
    message. With ``trim_by=0.5``, old messages go about half a window at a time, so that the start
    stays the same over many turns and prompt caches keep hitting.
    """

    max_messages: int | None = checked(_limit, default=50)
    max_tokens: int | None = checked(_limit, default=100_000)
    max_result_tokens: int | None = checked(_limit, default=None, kw_only=True)
    max_images: int | None = checked(_images, default=8, kw_only=True)
    trim_by: float | None = checked(_fraction, default=None, kw_only=True)

    def select(self, state: State, system: str | Message | None = None) -> list[Message]:
        """Return the system prompt, the summary, pinned messages and the newest that fit.

        Raises `WindowTooSmallError` if the summary, the pins, the turn's user message and its
        newest step cannot all fit.
        """
        if not isinstance(state, State):
            raise wrong_type("state", "a state, as from `await session.snapshot()`", state)
        opening = opening_prompt(state)
        selection = _Selection(self, state, opening[-1].id if opening else None)
        steps = selection.choose()
        messages = without_stale_thinking(state, steps, selection.whole)
        return _prompt(system, opening) + joined(messages)


def opening_prompt(state: Reader) -> list[Message]:
    messages = (entry.message for entry in state._root.conversation.entries)
    return list(itertools.takewhile(lambda message: message.role == "system", messages))


def _prompt(system: object, opening: list[Message]) -> list[Message]:
    if isinstance(system, str):
        opening = [Message.system(system, id="window~system", timestamp=NO_TIME)]
    elif isinstance(system, Message) and system.role == "system":
        opening = [system]
    elif system is not None:
        raise wrong_type("system", "a string or a system message", system)
    blocks = not_blank([block for message in opening for block in message.content])
    if not blocks:
        return []
    first = opening[0]
    return [first if tuple(blocks) == first.content else first.replace(content=blocks)]


class _Selection:
    """One run of `select`. It looks only at the steps that it takes, and one more."""

    def __init__(self, window: MessageWindow, state: Reader, prompt_id: str | None) -> None:
        self.window = window
        self.state = state
        self.root = state._root
        self.max_messages = window.max_messages or math.inf
        self.max_tokens = window.max_tokens or math.inf
        self.images = window.max_images
        self.prompt_seq = entry_of(self.root, prompt_id).seq if prompt_id else 0
        summary = summary_of(self.root)
        self.floor = max(self.prompt_seq, summary.through if summary else 0)
        self.summarised_at = summary.seq if summary else 0
        self.head = [lone_step(summary.message, summary.tokens)] if summary else []
        self.whole = summary is None

    def choose(self) -> list[Step]:
        older = map(self.tidy, newest_first(self.state, self.floor, self.summarised_at))
        newest = next(older, None)
        needed = {step.place: step for step in self.needed(newest)}
        self.make_minimum_fit(needed, newest)
        taken, complete = self.take(itertools.chain([newest] if newest else [], older), needed)
        if not complete:
            taken, self.whole = self.in_large_steps(taken), False
        # The summary can open the window, but only if nothing is missing between them.
        if not (complete and self.head):
            opener = next((index for index, step in enumerate(taken) if step.opens), 0)
            if not complete and (steps := self.with_cut_turn(needed, taken, opener)):
                return steps
            taken, self.whole = taken[opener:], self.whole and not opener
        # Only a stand-in opener that the minimum did not need can make this too large.
        while not self.fits(steps := self.arrange([*needed.values(), *taken])) and taken:
            taken, self.whole = taken[1:], False
        return steps

    def with_cut_turn(self, needed: dict[int, Step], taken: list[Step], end: int) -> list[Step]:
        """Keep the end of a long earlier turn, and its user message, if it is most of the window.

        Otherwise a "yes" after a long run of tools would be sent with nothing before it.
        """
        cut = [step for step in taken[:end] if step.place not in needed]
        if not cut or (_count(cut) * 2 <= _count(taken) and _tokens(cut) * 2 <= self.max_tokens):
            return []
        anchors = list(self.anchors(cut[-1], start_of_unfinished_loop(taken) < end))
        for first in range(end):
            if self.fits(steps := self.arrange([*needed.values(), *anchors, *taken[first:]])):
                return steps
        return []

    def tidy(self, step: Step) -> Step:
        if self.images is not None:
            for index, message in reversed(list(enumerate(step.messages))):
                blocks, self.images = limit_images(message.content, self.images)
                is_latest = step.place == self.root.conversation.opener
                if not is_latest and tuple(blocks) != message.content:
                    step.messages[index] = message.replace(content=blocks)
                    step.sizes[index] = self.state._tokens(step.messages[index])
                    step.altered = True
        return self.clip(step)

    def clip(self, step: Step) -> Step:
        window = self.window
        limit = window.max_result_tokens or (window.max_tokens and window.max_tokens // 4)
        if limit is not None:
            step.shorten(self.state, limit)
        return step

    def needed(self, newest: Step | None) -> Iterator[Step]:
        """The pins, the turn's user message and the newest step."""
        root = self.root
        places = {place_of(root, id) for id in root.edits.pins}
        for id in root.edits.pins:
            rows = filter(None, map(root.tools.calls.get, entry_of(root, id).answers))
            places |= {place_of(root, record.message_id) for _, record in rows}
        for place in places:
            step = step_at(self.state, place)
            if step and step.entry.seq > self.prompt_seq:
                yield self.clip(step)
        if newest is None:
            return
        if not newest.opens:
            yield from self.anchors(newest, newest.has_calls)
        yield newest

    def anchors(self, last: Step, unfinished: bool) -> Iterator[Step]:
        """What a turn that is cut short keeps beside its newest steps, which end with ``last``.

        That is its user message and, as an unfinished tool loop must begin with its thinking, the
        first step if only that has any.
        """
        conversation = self.root.conversation
        start = conversation.opener if conversation.opener < last.place else last.place - 1
        for place in range(start, max(start - _LONGEST_SEARCH, -1), -1):
            entry = conversation.entries.rows.at(place)
            if opens_turn(entry.message) and (opener := step_at(self.state, place)):
                if entry.seq > self.floor:
                    yield opener
                first = unfinished and not last.is_signed and step_at(self.state, place + 1)
                if first and first.has_calls and first.is_signed and first.place != last.place:
                    yield self.clip(first)
                return

    def make_minimum_fit(self, needed: dict[int, Step], newest: Step | None) -> None:
        steps = self.arrange(needed.values())
        if _count(steps) > self.max_messages:
            for step in steps:
                step.merge_results(self.state)
        for step in sorted(steps, key=lambda step: step is newest):
            if (excess := _tokens(steps) - self.max_tokens) > 0:
                step.squeeze(self.state, step.tokens - int(excess))
        if self.head and (excess := _tokens(steps) - self.max_tokens) > 0:
            self.head[0].squeeze(self.state, self.head[0].tokens - int(excess), text=True)
        for size, limit, unit in (
            (_count(steps), self.max_messages, "messages"),
            (_tokens(steps), self.max_tokens, "tokens"),
        ):
            if size > limit:
                raise WindowTooSmallError(
                    f"session {self.root.session_id!r}: the smallest valid window has {size} "
                    f"{unit}, {size - limit} more than max_{unit}={limit}; raise the limit, unpin "
                    "messages or shorten the latest ones",
                    int(size - limit),
                )

    def take(self, steps: Iterable[Step], needed: dict[int, Step]) -> tuple[list[Step], bool]:
        """Return the newest steps that fit, oldest first, and whether that was all of them."""
        minimum = self.arrange(needed.values())
        messages, tokens = self.max_messages - _count(minimum), self.max_tokens - _tokens(minimum)
        taken: list[Step] = []
        for step in steps:
            if step.place not in needed:
                messages, tokens = messages - len(step.messages), tokens - step.tokens
                if messages < 0 or tokens < 0:
                    return taken[::-1], False
            taken.append(step)
        return taken[::-1], True

    def in_large_steps(self, taken: list[Step]) -> list[Step]:
        """Start at the next of some fixed marks along the transcript."""
        spacing = self.window.trim_by
        if spacing is None or not taken:
            return taken
        where = [step.offset / self.max_tokens + step.place / self.max_messages for step in taken]
        mark = math.ceil(where[0] / spacing) * spacing
        last = max((i for i, step in enumerate(taken) if step.opens), default=len(taken) - 1)
        return taken[next((i for i in range(last) if where[i] >= mark), last) :]

    def arrange(self, steps: Iterable[Step]) -> list[Step]:
        """Put steps in order behind the summary. Of two for one entry, the first is used."""
        unique = {step.place: step for step in reversed(list(steps))}
        ordered = self.head + sorted(unique.values(), key=lambda s: (s.entry.began, -s.entry.seq))
        if ordered and not ordered[0].opens:
            ordered.insert(0, stand_in_opener(self.state))
        return ordered

    def fits(self, steps: list[Step]) -> bool:
        return _count(steps) <= self.max_messages and _tokens(steps) <= self.max_tokens


def _count(steps: Iterable[Step]) -> int:
    return sum(len(step.messages) for step in steps)


def _tokens(steps: Iterable[Step]) -> int:
    return sum(step.tokens for step in steps)
