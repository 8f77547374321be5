"""Choosing the steps that fit."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from statebus._model.data import Data, checked, fields_of, value_class
from statebus._model.message import Message
from statebus._model.values import check_count, wrong_type
from statebus._state.base import Reader
from statebus._state.conversation import entry_of, place_of
from statebus._state.editing import summary_of
from statebus._state.hosted import is_compaction, user_speaks
from statebus._state.state import State
from statebus._state.window.files import Allowance, byte_allowance, is_image
from statebus._state.window.pairs import drop_unpaired, other_halves, waiting_calls
from statebus._state.window.steps import (
    ERASED_MARK,
    NO_TIME,
    Step,
    joined,
    lone_step,
    newest_first,
    not_blank,
    stand_in_opener,
    step_at,
)
from statebus._state.window.thinking import (
    end_erased_loop,
    start_of_unfinished_loop,
    without_stale_thinking,
)
from statebus.errors import InvalidValueError, WindowTooSmallError

_LONGEST_SEARCH = 20_000


def _limit(value: object, path: str) -> int | None:
    return None if value is None else check_count(value, path, 1)


def _allowance(value: object, path: str) -> int | None:
    return None if value is None else check_count(value, path)


def _bytes(value: object, path: str) -> object:
    return value if value == "auto" else _allowance(value, path)


def _fraction(value: Any, path: str) -> float | None:
    if value is not None and not (isinstance(value, float) and 0 < value < 1):
        raise InvalidValueError(f"{path}: expected a fraction between 0 and 1, got {value!r:.60}")
    return value


@value_class
class MessageWindow(Data):
    """Chooses what a model is sent. Any limit may be None.

    A message of tool results is cut to ``max_result_tokens``, by default a quarter of
    ``max_tokens``. Only the newest ``max_images`` images are sent, and those of the latest user
    message. Files and images may add up to ``max_bytes`` before base64, and those that do not fit
    become marks. Its default, "auto", is 14 MB and leaves each `ImageBlock` uncounted. With
    ``trim_by=0.5``, old messages go about half a window at a time, so that the start stays the
    same over many turns and prompt caches keep hitting.
    """

    max_messages: int | None = checked(_limit, default=50)
    max_tokens: int | None = checked(_limit, default=100_000)
    max_result_tokens: int | None = checked(_limit, default=None, kw_only=True)
    max_images: int | None = checked(_allowance, default=8, kw_only=True)
    trim_by: float | None = checked(_fraction, default=None, kw_only=True)
    max_bytes: int | Literal["auto"] | None = checked(_bytes, default="auto", kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields_of(MessageWindow)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from release 1.0 lacks the newer fields."""
        for field in fields_of(MessageWindow):
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    def select(self, state: State, system: str | Message | None = None) -> list[Message]:
        """Return the system prompt, the summary, pinned messages and the newest that fit.

        Raises `WindowTooSmallError` if the summary, the pins, the turn's user message and its
        newest step cannot all fit.
        """
        if not isinstance(state, State):
            raise wrong_type("state", "a state, as from `await session.snapshot()`", state)
        opening = opening_prompt(state)
        prompt_id = opening[-1].id if opening else None
        selection, steps = _choose(self, state, prompt_id, [])
        added = state._root.edits.erased and end_erased_loop(state, steps)
        if added and not selection.fits(steps):
            selection, steps = _choose(self, state, prompt_id, [added])
            end_erased_loop(state, steps)
        drop_unpaired(steps)
        messages = without_stale_thinking(state, steps, selection.whole)
        return _prompt(system, opening) + joined(messages)


def _choose(
    window: MessageWindow, state: Reader, prompt_id: str | None, spare: list[Step]
) -> tuple["_Selection", list[Step]]:
    selection = _Selection(window, state, prompt_id, spare)
    selection.keep_compaction()
    try:
        return selection, selection.choose()
    except WindowTooSmallError:
        if selection.compaction is None:
            raise
    # A provider's summary cannot be shortened, and the newest messages matter more.
    selection = _Selection(window, state, prompt_id, spare)
    return selection, selection.choose()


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
    opening = [m.replace(content=ERASED_MARK, extra=None) if m.erased else m for m in opening]
    blocks = not_blank([block for message in opening for block in message.content])
    if not blocks:
        return []
    first = opening[0]
    return [first if tuple(blocks) == first.content else first.replace(content=blocks)]


class _Selection:
    """One run of `select`. It looks only at the steps that it takes, and one more.

    It leaves room for the ``spare`` steps.
    """

    def __init__(
        self, window: MessageWindow, state: Reader, prompt_id: str | None, spare: list[Step]
    ) -> None:
        self.window = window
        self.state = state
        self.root = state._root
        self.spare = spare
        self.max_messages = (window.max_messages or math.inf) - _count(spare)
        self.max_tokens = (window.max_tokens or math.inf) - _tokens(spare)
        self.images = Allowance(_or_any(window.max_images), is_image)
        self.bytes = byte_allowance(window.max_bytes)
        self.prompt_seq = entry_of(self.root, prompt_id).seq if prompt_id else 0
        summary = summary_of(self.root)
        self.floor = max(self.prompt_seq, summary.through if summary else 0)
        self.summarised_at = summary.seq if summary else 0
        self.head = [lone_step(summary.message, summary.tokens)] if summary else []
        self.whole = summary is None
        self.compaction: Step | None = None

    def keep_compaction(self) -> None:
        """Keep the latest summary that a provider wrote. A signed one replaces all before it."""
        places = map(self.root.conversation.entries.place, reversed(self.root.edits.compactions))
        place = next((place for place in places if place >= 0), None)
        step = None if place is None else step_at(self.state, place)
        if step is None or step.entry.seq <= self.floor:
            return
        self.compaction = self.clip(step)
        if any(is_compaction(b) and b.extra.get("signature") for b in step.messages[0].content):
            self.head = [stand_in_opener(self.state), step]
            self.floor, self.summarised_at = step.entry.began - 1, step.entry.seq
            self.whole = not self.root.edits.pins

    def choose(self) -> list[Step]:
        older = map(self.tidy, newest_first(self.state, self.floor, self.summarised_at))
        newest = next(older, None)
        needed = {step.place: step for step in self.needed(newest)}
        self.weigh(needed.values())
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
        anchors = [step for step in anchors if step.place not in needed]
        for step in anchors:
            step.fit_attachments(self.state, self.max_tokens / 4)
        if not self.weigh(anchors):
            return []
        for first in range(end):
            if self.fits(steps := self.arrange([*needed.values(), *anchors, *taken[first:]])):
                return steps
        return []

    def tidy(self, step: Step) -> Step:
        if step.may_hold_files:
            if step.place == self.root.conversation.opener:
                self.images.left -= sum(map(is_image, step.parts()))
            else:
                step.change(self.state, self.images)
        return self.clip(step)

    def weigh(self, steps: Iterable[Step]) -> bool:
        """Give steps their bytes, the newest first. Returns whether what has no mark fits too."""
        heavy = sorted((s for s in steps if s.may_hold_files), key=lambda step: -step.place)
        fixed = sum(step.fixed_weight for step in heavy)
        self.bytes.left -= fixed
        for step in heavy:
            step.change(self.state, self.bytes)
        return not fixed or self.bytes.left >= 0

    def clip(self, step: Step) -> Step:
        window = self.window
        if step.may_hold_files:  # A file that can never be sent must take no tokens from others.
            step.change(self.state, lambda block: byte_allowance(window.max_bytes)(block))
        limit = window.max_result_tokens or (window.max_tokens and window.max_tokens // 4)
        if limit is not None:
            step.shorten(self.state, limit)
        if step.may_hold_files and step.tokens > self.max_tokens:
            # Under half leaves room for the conversation, and cuts the same in every later window.
            step.fit_attachments(self.state, self.max_tokens, for_text=self.max_tokens * 0.45)
        return step

    def needed(self, newest: Step | None) -> Iterator[Step]:
        """The pins, a provider's summary, the turn's user message and the newest step."""
        root = self.root
        places = {place_of(root, id) for id in root.edits.pins}
        for id in root.edits.pins:
            rows = filter(None, map(root.tools.calls.get, entry_of(root, id).answers))
            places |= {place_of(root, record.message_id) for _, record in rows}
        pinned = list(self.steps_at(places))
        for step in filter(None, [*pinned, newest]):
            yield from self.steps_at(other_halves(root, step))
        yield from pinned
        yield from filter(None, [self.compaction])
        if newest is None:
            return
        if not newest.opens:
            yield from self.anchors(newest, newest.has_calls or newest.answers)
        yield newest

    def steps_at(self, places: Iterable[int]) -> Iterator[Step]:
        for place in places:
            step = step_at(self.state, place)
            if step and step.entry.seq > self.prompt_seq:
                yield self.clip(step)

    def anchors(self, last: Step, unfinished: bool) -> Iterator[Step]:
        """What a turn that is cut short keeps beside its newest steps, which end with ``last``.

        That is its user message, the calls that the provider is still running and, as an unfinished
        tool loop must begin with its thinking, the first step if only that has any.
        """
        yield from self.steps_at(waiting_calls(self.root, last))
        conversation = self.root.conversation
        start = conversation.opener if conversation.opener < last.place else last.place - 1
        for place in range(start, max(start - _LONGEST_SEARCH, -1), -1):
            entry = conversation.entries.rows.at(place)
            if user_speaks(entry.message) and (opener := step_at(self.state, place)):
                if entry.seq > self.floor:
                    yield self.clip(opener)
                elif self.compaction in self.head:
                    return
                first = unfinished and not last.is_signed and step_at(self.state, place + 1)
                if first and first.has_calls and first.is_signed and first.place != last.place:
                    yield self.clip(first)
                return

    def make_minimum_fit(self, needed: dict[int, Step], newest: Step | None) -> None:
        steps = self.arrange(needed.values())
        if _count(steps) > self.max_messages:
            for step in steps:
                step.merge_results(self.state)
        if _tokens(steps) > self.max_tokens:
            self.squeeze(sorted(steps, key=lambda step: step is newest))
        if self.head and (excess := _tokens(steps) - self.max_tokens) > 0:
            self.head[0].squeeze(self.state, self.head[0].tokens - int(excess), text=True)
        for size, limit, unit in (
            (_count(steps + self.spare), self.window.max_messages, "messages"),
            (_tokens(steps + self.spare), self.window.max_tokens, "tokens"),
        ):
            if limit is not None and size > limit:
                raise WindowTooSmallError(
                    f"session {self.root.session_id!r}: the smallest valid window has {size} "
                    f"{unit}, {size - limit} more than max_{unit}={limit}; raise the limit, unpin "
                    "messages or shorten the latest ones",
                    int(size - limit),
                )

    def squeeze(self, steps: list[Step]) -> None:
        """Take the excess from large attachments, then from results, then from any attachment."""

        def room(step: Step) -> int:
            return step.tokens - int(max(_tokens(steps) - self.max_tokens, 0))

        for step in steps:
            step.fit_attachments(self.state, max(room(step), self.max_tokens / 2))
        for step in steps:
            if room(step) < step.tokens:
                step.squeeze(self.state, room(step))
        for step in steps:
            step.fit_attachments(self.state, room(step))

    def take(self, steps: Iterable[Step], needed: dict[int, Step]) -> tuple[list[Step], bool]:
        """Return the newest steps that fit, oldest first, and whether that was all of them."""
        minimum = self.arrange(needed.values())
        messages, tokens = self.max_messages - _count(minimum), self.max_tokens - _tokens(minimum)
        taken: list[Step] = []
        for step in steps:
            if step.place not in needed:
                if step.may_hold_files and not self.admit(step, tokens):
                    return taken[::-1], False
                messages, tokens = messages - len(step.messages), tokens - step.tokens
                if messages < 0 or tokens < 0:
                    return taken[::-1], False
            taken.append(step)
        return taken[::-1], True

    def admit(self, step: Step, tokens: float) -> bool:
        """Bring an older step's files within the bytes and the ``tokens`` that are left."""
        for room in self.max_tokens / 2, 0:
            if step.tokens > tokens:
                step.fit_attachments(self.state, room)
        return self.weigh([step])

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
        for step in self.head:
            unique.pop(step.place, None)
        ordered = self.head + sorted(unique.values(), key=lambda s: (s.entry.began, -s.entry.seq))
        if ordered and not ordered[0].opens:
            ordered.insert(0, stand_in_opener(self.state))
        return ordered

    def fits(self, steps: list[Step]) -> bool:
        return _count(steps) <= self.max_messages and _tokens(steps) <= self.max_tokens


def _or_any(limit: int | None) -> float:
    return math.inf if limit is None else limit


def _count(steps: Iterable[Step]) -> int:
    return sum(len(step.messages) for step in steps)


def _tokens(steps: Iterable[Step]) -> int:
    return sum(step.tokens for step in steps)
