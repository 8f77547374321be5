"""Token totals, which the state keeps, and a budget on them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress

import attrs

from statebus import Plugin, Usage
from statebus.errors import InvalidValueError, NotFoundError, SessionDeleted
from statebus.events import (
    BranchSwitched,
    Event,
    MessageAdded,
    MessageRemoved,
    MessageReplaced,
    Rewound,
    StateReset,
)
from statebus.plugins._support import EVERY_SESSION, Recent, whole_number

_EDITS = (MessageReplaced, MessageRemoved, Rewound, BranchSwitched, StateReset)


@attrs.frozen
class TokenTotals:
    """``total`` and ``by_role`` size the transcript. ``usage`` is what providers reported."""

    total: int
    by_role: Mapping[str, int]
    usage: Usage


class TokenCounter(Plugin):
    """Gives each session's token totals, and says when a transcript outgrows ``budget``.

    ``on_budget(session_id, total)``, plain or async, is called once for each write that takes the
    total from within the budget to over it, in the process that made the write. What a fork
    or a restore copies is no such write.
    """

    def __init__(
        self, budget: int | None = None, on_budget: Callable[[str, int], object] | None = None
    ) -> None:
        if (budget is None) != (on_budget is None) or not (budget is None or callable(on_budget)):
            raise InvalidValueError(
                "give both budget= and on_budget=, a function of (session_id, total), or neither"
            )
        self._budget = 0 if budget is None else whole_number(budget, "budget", 0)
        self._on_budget = on_budget
        # The total at the last event handled, which saves asking the store at the next one.
        self._marks: Recent[tuple[str, str, int], int] = Recent()

    async def totals(self, session_id: str) -> TokenTotals:
        """Return the totals as they are now, whichever process wrote last."""
        state = await self.bus.session(session_id).snapshot()
        return TokenTotals(state.token_count, state.tokens_by_role, state.usage)

    async def start(self) -> None:
        if self._on_budget is not None:
            self.bus.subscribe(self._check_budget, concurrency=EVERY_SESSION)

    async def _check_budget(self, event: Event) -> None:
        if event.copied:
            return
        before = self._marks.take((event.session_id, event.log_id, event.seq - 1))
        after = None if isinstance(event, _EDITS) else before
        # A session that has been deleted meanwhile is over no budget.
        with suppress(SessionDeleted, NotFoundError):
            if isinstance(event, MessageAdded):
                after = await self._total_after(event) if before is None else before + event.tokens
                before = after - event.tokens
            elif isinstance(event, MessageReplaced | BranchSwitched):
                if before is None:
                    before = await self._total_at(event.session_id, event.seq - 1)
                after = await self._total_after(event)
        if before is None or after is None:
            return
        self._marks.put((event.session_id, event.log_id, event.seq), after)
        if self._on_budget is not None and before <= self._budget < after:
            result = self._on_budget(event.session_id, after)
            if inspect.isawaitable(result):
                await result

    async def _total_after(self, event: Event) -> int:
        """Count back from the present if possible, since folding the past reads the whole log."""
        session = self.bus.session(event.session_id)
        state = await session.snapshot()
        if state.cursor == event.cursor:
            return state.token_count
        later = await session.history(event.cursor, limit=max(state.seq - event.seq, 1))
        if any(isinstance(other, _EDITS) for other in later):
            return await self._total_at(event.session_id, event.seq)
        return state.token_count - sum(e.tokens for e in later if isinstance(e, MessageAdded))

    async def _total_at(self, session_id: str, seq: int) -> int:
        return (await self.bus.session(session_id).snapshot(seq)).token_count
