"""A session's past: its state at any seq, how its tokens grew, and what it cost.

Each log is folded once. Immutable states share their structure, so keeping one for every page of
events costs little, and the state at any seq is then at most one page away. An erasure makes
those states stale, so the log is then folded again.
"""

import bisect
import functools
from collections import OrderedDict
from typing import NamedTuple

import anyio
import anyio.to_thread

from statebus import ImmutableState, Session
from statebus.errors import (
    CorruptLogError,
    InvalidValueError,
    NewerFormatError,
    NotFoundError,
    StateBusError,
)
from statebus.events import ContentErased, Event, StateReset
from statebus.plugins._catalog import Meter, load_prices

_STRIDE = 250
_CHART_POINTS = 400
_SESSIONS_KEPT = 4

#: A seq, and the user, assistant and system tokens of the transcript from there on.
Point = tuple[int, ...]


class Cost(NamedTuple):
    """The model calls up to a seq. ``dollars`` is the cost of those that are not ``unpriced``."""

    seq: int = 0
    calls: int = 0
    unpriced: int = 0
    dollars: float = 0.0


class History:
    """One log. If a record is damaged, this holds all that comes before it, and ``damage``."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = anyio.Lock()
        self.damage: StateBusError | None = None
        self._start()

    def _start(self) -> None:
        self._latest = ImmutableState(self._session.id)
        self._marks = [self._latest]
        self._points: list[Point] = [(0, 0, 0, 0)]
        self._meter = Meter()
        self._costs = [Cost()]

    @property
    def seq(self) -> int:
        return self._latest.seq

    @property
    def latest(self) -> ImmutableState:
        return self._latest

    async def catch_up(self, head: int) -> None:
        async with self._lock:
            self.damage = None
            try:
                await self._fold_to(head)
            except CorruptLogError as error:
                self.damage = error
                await self._fold_to(error.seq - 1)
            except (InvalidValueError, NewerFormatError) as error:
                self.damage = error

    async def state_at(self, seq: int) -> ImmutableState:
        async with self._lock:
            if seq > self.seq:
                raise self.damage or NotFoundError(f"the log ends at seq {self.seq}, not {seq}")
            mark = self._marks[seq // _STRIDE]
        events = await self._session.history(mark.cursor, seq - mark.seq)
        return functools.reduce(ImmutableState.apply, events, mark)

    def chart(self) -> list[Point]:
        """Return the points at which the tokens changed, thinned to what a chart can show."""
        step = -(-len(self._points) // _CHART_POINTS)
        return [*self._points[:-1:step], self._points[-1]]

    def cost_at(self, seq: int) -> Cost:
        return self._costs[bisect.bisect_right(self._costs, seq, key=lambda cost: cost.seq) - 1]

    async def _fold_to(self, head: int) -> None:
        is_fresh = not self.seq
        while self.seq < head:
            limit = min(_STRIDE, head - self.seq)
            events = await self._session.history(self._latest.cursor, limit)
            if not events:
                return
            if not is_fresh and any(isinstance(event, ContentErased) for event in events):
                self._start()
                is_fresh = True
                continue
            for event in events:
                self._note(self._latest.apply(event))
                await self._price(event)

    async def _price(self, event: Event) -> None:
        """Count what the state's own usage counts: a fork's copies too, and afresh at a reset."""
        if call := self._meter.take(event):
            _, calls, unpriced, dollars = self._costs[-1]
            if not calls:
                await anyio.to_thread.run_sync(load_prices)
            price = call.dollars()
            unpriced, dollars = unpriced + (price is None), dollars + (price or 0)
            self._costs.append(Cost(event.seq, calls + 1, unpriced, dollars))
        elif isinstance(event, StateReset):
            self._costs.append(Cost(event.seq))

    def _note(self, state: ImmutableState) -> None:
        self._latest = state
        if state.seq % _STRIDE == 0:
            self._marks.append(state)
        tokens = tuple(state.tokens_by_role[role] for role in ("user", "assistant", "system"))
        if tokens != self._points[-1][1:]:
            self._points.append((state.seq, *tokens))


class Histories:
    """The histories of the few sessions that were looked at last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[object, History] = OrderedDict()

    async def of(self, session: Session) -> History:
        info = await session.info()
        if info is None:
            return History(session)
        # The creation time tells a session from an earlier one that had its id.
        key = (session.id, info.created_at)
        history = self._kept.setdefault(key, History(session))
        self._kept.move_to_end(key)
        if len(self._kept) > _SESSIONS_KEPT:
            self._kept.popitem(last=False)
        await history.catch_up(info.seq)
        return history
