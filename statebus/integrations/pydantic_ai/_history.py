"""A session's history as Pydantic AI's messages: reading it, and storing how a run changes it."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_ai import messages as ai

from statebus import AppState, ImmutableState, Session
from statebus.integrations.kit import arrange_for_model
from statebus.integrations.pydantic_ai import _records as records
from statebus.integrations.pydantic_ai._files import from_transcript
from statebus.integrations.pydantic_ai._records import Entry, View
from statebus.integrations.pydantic_ai._views import Piece, message_of, pieces_of


class Slot(NamedTuple):
    """A message of the history as it is stored. One that was converted from a view has no entry."""

    dumped: bytes
    view_keys: Sequence[str]
    entry: Entry | None


class History:
    """``messages`` is the history when it was read, and ``views`` the transcript at that time."""

    def __init__(self, views: Mapping[str, View]) -> None:
        self.views = views
        self.messages: list[ai.ModelMessage] = []
        self._slots: list[Slot] = []
        self._has_lost_system_prompts = False
        # Each piece is held, so that no other object can get its id.
        self._by_identity: dict[int, tuple[Piece, View | None]] = {}
        self._by_time: dict[Hashable, View | None] = {}

    @classmethod
    async def read(cls, session: Session) -> "History":
        state = await session.snapshot()
        keys = state.record_keys(records.PREFIX)
        values = await session.read_records(keys)
        history = cls(await _views_in(session, state))
        found = [
            Entry.decode(k, values[k])
            for k in keys
            if k.startswith(records.ENTRIES) and k in values
        ]
        history._fill(*records.current(found, history.views), values)
        prompts = [entry.counts(history.views) for entry in found if entry.has_system_prompt]
        history._has_lost_system_prompts = bool(prompts) and not any(prompts)
        return history

    @property
    def needs_system_prompts(self) -> bool:
        """Whether it starts with no record, or the message that they came with was removed."""
        return bool(self._slots) and (self._slots[0].entry is None or self._has_lost_system_prompts)

    def lacks(self, message: ai.ModelMessage) -> bool:
        """Whether a message has a view that the stored history does not."""
        keys = {view.key for view in map(self.view_of, pieces_of(message)) if view}
        return bool(keys.difference(*(slot.view_keys for slot in self._slots)))

    def link(self, piece: Piece, view: View | None) -> None:
        self._by_identity[id(piece)] = piece, view
        self._by_time[_time_of(piece)] = view

    def knows(self, piece: Piece) -> bool:
        """Whether it was read, shown or stored. A copy of such a response is known too."""
        is_copy = isinstance(piece, ai.ModelResponse) and _time_of(piece) in self._by_time
        return is_copy or id(piece) in self._by_identity

    def view_of(self, piece: Piece) -> View | None:
        """A piece that a processor has copied, perhaps with changes, is known by its time."""
        known = self._by_identity.get(id(piece))
        return known[1] if known else self._by_time.get(_time_of(piece))

    def piece_of(self, view_key: str) -> tuple[Piece, View] | None:
        known = reversed(self._by_identity.values())
        return next(((piece, view) for piece, view in known if view and view.key == view_key), None)

    def changes(self, messages: Sequence[ai.ModelMessage]) -> Callable[[AppState], None] | None:
        """Take these as the history, and return the write that stores them, if one is needed."""
        dumps = [records.dump(message) for message in messages]
        views = [[self.view_of(piece) for piece in pieces_of(message)] for message in messages]
        for message, its_views in zip(messages, views, strict=True):
            for piece, view in zip(pieces_of(message), its_views, strict=True):
                self.link(piece, view)
        kept, gone = _match(self._slots, dumps)
        replaced = {key for slot in gone for key in slot.view_keys}
        writes: list[tuple[Entry, list[str] | None, bool]] = []
        shared: dict[str, bytes] = {}
        for place, rank in _ranks(kept):
            data, texts = records.skeleton(dumps[place], views[place])
            entry = Entry(
                _new_key(),
                views=[view and (view.key, view.digest) for view in views[place]],
                rank=rank,
                data=data,
            )
            is_first = bool(entry.view_keys) and replaced.isdisjoint(entry.view_keys)
            writes.append((entry, records.about(messages[place], views[place]), is_first))
            kept[place] = Slot(dumps[place], entry.view_keys, entry)
            shared |= texts
        self._slots = [slot for slot in kept if slot]
        drops = replaced.difference(*(slot.view_keys for slot in self._slots))
        drops |= {slot.entry.key for slot in gone if slot.entry and not slot.view_keys}
        if drops:
            writes.insert(0, (Entry(_new_key(), drops=sorted(drops)), None, False))

        def write(state: AppState) -> None:
            at = state.messages[-1].id if state.messages else None
            for key, text in shared.items():
                if state.record_seq(key) is None:
                    state.set_record(key, text)
            for entry, about, is_first in writes:
                value = (entry if is_first else entry._replace(at=at)).encode()
                state.set_record(entry.key, value, about=about)

        return write if writes else None

    def _fill(self, entries: list[Entry], claimed: set[str], values: Mapping[str, bytes]) -> None:
        places = {key: place for place, key in enumerate(self.views)}
        rows: list[tuple[int, ai.ModelMessage, Sequence[View | None], Entry | None]] = []
        for entry in entries:
            views = [self.views[view[0]] if view else None for view in entry.views]
            try:
                message = records.restore(entry, views, values)
            except ValidationError:  # An edit gave a typed part content that it cannot hold.
                claimed.difference_update(entry.view_keys)
                continue
            place = min(
                map(places.__getitem__, entry.view_keys or filter(None, [entry.at])), default=-1
            )
            rows.append((place, message, views, entry))
        names: dict[str, str] = {}
        for place, view in enumerate(self.views.values()):
            names |= {call.id: call.name for call in view.message.tool_calls}
            if view.key not in claimed and view.message.content:
                name = "".join(names.get(r.tool_use_id, "") for r in view.message.tool_results)
                after = next((n for n in reversed(range(len(rows))) if rows[n][0] < place), -1)
                rows.insert(after + 1, (place, message_of(view.message, name), [view], None))
        for _, message, its_views, its_entry in rows:
            for piece, its_view in zip(pieces_of(message), its_views, strict=True):
                self.link(piece, its_view)
            keys = [view.key for view in its_views if view]
            self.messages.append(message)
            self._slots.append(Slot(records.dump(message), keys, its_entry))


def last_response(messages: Sequence[ai.ModelMessage]) -> int:
    """Return its index, or -1."""
    places = reversed(range(len(messages)))
    return next((n for n in places if isinstance(messages[n], ai.ModelResponse)), -1)


def trailing_parts(messages: Sequence[ai.ModelMessage]) -> list[Piece]:
    """Return the parts of the requests after the last response."""
    return [part for tail in messages[last_response(messages) + 1 :] for part in pieces_of(tail)]


def unanswered(messages: Sequence[ai.ModelMessage]) -> list[str]:
    """Return the ids of the last response's calls that have no result."""
    if (place := last_response(messages)) < 0:
        return []
    done = {p.tool_call_id for p in trailing_parts(messages) if isinstance(p, ai.ToolReturnPart)}
    calls = (p.tool_call_id for p in messages[place].parts if isinstance(p, ai.ToolCallPart))
    return [call_id for call_id in calls if call_id not in done]


async def _views_in(session: Session, state: ImmutableState) -> dict[str, View]:
    views, counts = {}, Counter[str]()
    for message in arrange_for_model(state.messages):
        key = f"{message.id}#{counts[message.id]}" if counts[message.id] else message.id
        counts[message.id] += 1
        views[key] = View(key, await from_transcript(session, message))
    return views


def _time_of(piece: Piece) -> Hashable:
    kind = piece.kind if isinstance(piece, ai.ModelResponse) else piece.part_kind
    return kind, getattr(piece, "timestamp", None), getattr(piece, "tool_call_id", None)


def _new_key() -> str:
    return records.ENTRIES + uuid.uuid4().hex[:16]


def _match(slots: Sequence[Slot], dumps: Sequence[bytes]) -> tuple[list[Slot | None], list[Slot]]:
    """Return the slot of each message that is stored already, and the slots that are left over."""
    places = defaultdict(list)
    for place, slot in enumerate(slots):
        places[slot.dumped].append(place)
    kept: list[Slot | None] = []
    gone: list[Slot] = []
    start = 0
    for dumped in dumps:
        found = next((place for place in places[dumped] if place >= start), None)
        kept.append(None if found is None else slots[found])
        if found is not None:
            gone += slots[start:found]
            start = found + 1
    return kept, [*gone, *slots[start:]]


def _ranks(slots: Sequence[Slot | None]) -> Iterator[tuple[int, float]]:
    """Give each gap its index, and a rank between those of the entries around it."""
    low: float | None = None
    gaps: list[int] = []
    for place, slot in enumerate(slots):
        if slot is None:
            gaps.append(place)
        elif slot.entry:
            high = slot.entry.rank
            step = 1 if low is None else (high - low) / (len(gaps) + 1)
            yield from ((gap, high - step * (len(gaps) - n)) for n, gap in enumerate(gaps))
            low, gaps = high, []
    yield from ((gap, (low or 0) + n) for n, gap in enumerate(gaps, 1))
