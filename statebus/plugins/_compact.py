"""Compacting a session when it reaches a threshold."""

import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from statebus import AppState, ImmutableState, Message, Plugin, Session, on
from statebus.errors import InvalidValueError, RefusedError, SessionDeleted
from statebus.events import Event, MessageAdded, MessageReplaced, UsageReported
from statebus.plugins._excerpts import excerpts
from statebus.plugins._support import EVERY_SESSION, whole_number

Summarize = Callable[[list[Message]], str | Message | Awaitable[str | Message]]


class AutoCompact(Plugin):
    """Calls ``session.compact`` once a session's context has reached ``threshold`` tokens.

    With no ``summarize``, or when it fails, the summary is made of excerpts and needs no model.
    The other arguments are those of ``session.compact``.
    """

    def __init__(
        self,
        summarize: Summarize | None = None,
        *,
        threshold: int = 80_000,
        keep: int = 10,
        max_tokens: int = 50_000,
        timeout: float | None = 300,
    ) -> None:
        if summarize is not None and not callable(summarize):
            raise InvalidValueError(f"summarize: expected a function, got {summarize!r:.60}")
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e12):
            raise InvalidValueError(f"timeout: expected seconds above zero, got {timeout!r:.60}")
        self._summarize = summarize
        self._threshold = whole_number(threshold, "threshold", 1)
        self._keep = whole_number(keep, "keep", 0)
        self._max_tokens = whole_number(max_tokens, "max_tokens", 1)
        self._timeout = timeout

    @on(MessageAdded, MessageReplaced, UsageReported, concurrency=EVERY_SESSION)
    async def _consider(self, event: Event) -> None:
        session = self.bus.session(event.session_id)
        with suppress(SessionDeleted):
            if self._is_due(await session.snapshot()):
                await self._compact(session, event.cursor)

    async def _compact(self, session: Session, cursor: str) -> None:
        if self._summarize is not None:
            try:
                await session.compact(
                    self._summarize, self._keep, max_tokens=self._max_tokens, timeout=self._timeout
                )
                return
            except Exception:
                await session.history(cursor, 1)  # Raises SessionDeleted, if that is the cause.
                logging.getLogger("statebus").warning(
                    "the summariser failed on %r; using excerpts", session.id, exc_info=True
                )
        # At about four bytes a token, that is an eighth of the threshold.
        size = min(max(self._threshold // 2, 200), 8000)
        try:
            await session.compact(functools.partial(excerpts, size=size), self._keep)
        except RefusedError:
            # The refused summary's usage is an event too, which would start all this again.
            await session.update(lambda s: s.set_variable(self.key("refused"), s.token_count))
            raise

    def _is_due(self, state: ImmutableState) -> bool:
        """Whether the context is too large, and compacting would take enough out of it.

        This reads only the state, so that processes agree and a restart changes nothing.
        """
        if max(state.uncompacted_tokens, state.context_size or 0) < self._threshold:
            return False
        refused_at = state.variables.get(self.key("refused"))
        if refused_at is not None and abs(state.token_count - refused_at) < self._threshold / 10:
            return False
        if state.summary is None:
            return True
        stays = _size(state, state.summary) + _size_of_newest(state, self._keep)
        goes = state.uncompacted_tokens - stays
        return goes >= max(stays / 2, self._threshold / 10)


# Both sizes come from a scratch copy of the state, which counts with the bus's own tokenizer.
def _size(state: ImmutableState, message: Message) -> int:
    def hold_only(draft: AppState) -> None:
        draft.reset()
        draft.add_message(message)

    return state.evolve(hold_only).token_count


def _size_of_newest(state: ImmutableState, count: int) -> int:
    if not count or not state.messages:
        return 0
    first = state.messages[max(len(state.messages) - count, 0)]
    older = state.evolve(lambda draft: draft.rewind(first.id, drop=True))
    return state.token_count - older.token_count
