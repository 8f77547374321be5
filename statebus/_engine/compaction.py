"""Summarising the old part of a conversation, with no lock held while the summariser runs."""

from collections.abc import Awaitable, Callable

import anyio

from statebus._engine.calling import call_user
from statebus._model.message import Message, Source
from statebus._model.usage import Usage
from statebus._state.state import AppState, ImmutableState
from statebus._state.window.backlog import Backlog
from statebus.errors import CompactionError
from statebus.events import Compacted

Summarize = Callable[[list[Message]], str | Message | Awaitable[str | Message]]


async def summarise(
    state: ImmutableState, backlog: Backlog, summarize: Summarize, limit: int, timeout: float | None
) -> Message | None:
    """Fold the backlog into the state's summary, a portion at a time."""
    summary, spent = state.summary, None
    while portion := backlog.next_portion(summary, limit):
        with anyio.move_on_after(timeout) as deadline:
            answer = await call_user(summarize, portion)
        if deadline.cancelled_caught:
            raise CompactionError(f"the summariser took over {timeout} seconds; nothing changed")
        text = answer.text if isinstance(answer, Message) else answer
        if not isinstance(text, str) or not text.strip():
            raise CompactionError(f"the summariser returned {answer!r:.80}, not a summary")
        if isinstance(answer, Message) and answer.usage is not None:
            spent = (spent or Usage()) + answer.usage
        summary = Message.user(text, source=Source("summary"), usage=spent)
    return None if summary is state.summary else summary


def store_summary(
    state: AppState, basis: ImmutableState, summary: Message, through: str, files: tuple[str, ...]
) -> Message | None:
    """Record the summary, unless the past that it describes has changed since ``basis``."""
    now, then = state._root, basis._root
    if (now.log_id, now.edits.revision) != (then.log_id, then.edits.revision):
        return None
    state._emit(Compacted, summary, state._tokens(summary), through, files)
    return summary
