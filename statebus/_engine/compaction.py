"""Summarising the old part of a conversation, with no lock held while the summariser runs."""

from collections.abc import Awaitable, Callable

import anyio

from statebus._engine.runtime.calling import call_user
from statebus._model.message import Message, Source
from statebus._model.usage import Usage
from statebus._state.state import AppState, ImmutableState
from statebus._state.window.backlog import Backlog
from statebus.errors import CompactionError, RefusedError
from statebus.events import Compacted

Summarize = Callable[[list[Message]], str | Message | Awaitable[str | Message]]


class Compaction:
    """One summary of ``basis``. ``spent`` is the usage that the summariser reported."""

    def __init__(self, basis: ImmutableState, keep: int, keep_files: tuple[str, ...]) -> None:
        self._basis = basis
        self._backlog = Backlog(basis, keep)
        self._keep_files = keep_files
        self._summary_id = ""
        self.spent: Usage | None = None

    async def summarise(
        self, summarize: Summarize, limit: int, timeout: float | None
    ) -> Message | None:
        """Fold the backlog into the state's summary, a portion at a time."""
        summary, source = self._basis.summary, Source("summary")
        while portion := self._backlog.next_portion(summary, limit):
            with anyio.move_on_after(timeout) as deadline:
                answer = await call_user(summarize, portion)
            if deadline.cancelled_caught:
                raise CompactionError(
                    f"the summariser took over {timeout} seconds; nothing changed"
                )
            if isinstance(answer, Message) and answer.usage is not None:
                self.spent = (self.spent or Usage()) + answer.usage
                # Usage can be priced only if its model is known.
                source = source.replace(provider=answer.source.provider, model=answer.source.model)
            text = answer.text if isinstance(answer, Message) else answer
            if not isinstance(text, str) or not text.strip():
                raise CompactionError(f"the summariser returned {answer!r:.80}, not a summary")
            summary = Message.user(text, source=source, usage=self.spent)
            await anyio.lowlevel.checkpoint()  # An async summariser need never wait.
        return None if summary is self._basis.summary else summary

    def store(self, state: AppState, summary: Message) -> Message | None:
        """Record the summary, unless the past that it describes has changed meanwhile."""
        now, then = state._root, self._basis._root
        if (now.log_id, now.edits.revision) != (then.log_id, then.edits.revision):
            return None
        summary = state._guarded(summary)
        if not summary.text.strip():
            raise RefusedError("a guard left the summary with no text")
        through, self._summary_id = self._backlog.through, summary.id
        state._emit(Compacted, summary, state._tokens(summary), through, self._keep_files)
        return summary

    def store_usage(self, state: AppState) -> None:
        """Count what a summary cost although it is not kept."""
        root = state._root
        if self.spent is None or root.log_id != self._basis._root.log_id:
            return
        # A write that was cancelled, or whose answer was lost, may have stored the summary.
        if all(summary.message.id != self._summary_id for summary in root.edits.summaries):
            state.record_usage(self.spent)
