"""What an import must know of a session's erasures, so as not to undo them."""

from collections.abc import Sequence

from statebus import AppState, Message, Session
from statebus.events import Compacted, ContentErased
from statebus.formats.files._merging import Differs, Summary

_PAGE = 500


class UnknownError(Exception):
    """The step cannot be judged before `Erasures.read`."""


class Erasures:
    """The ids that one session has erased. Its log is read only if that may matter."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._summaries: set[str] = set()
        self._is_known = False

    async def read(self, session: Session) -> None:
        after: int | str = 0
        while page := await session.history(after, _PAGE):
            for event in page:
                if isinstance(event, Compacted):
                    self._summaries.add(event.summary.id)
                elif isinstance(event, ContentErased):
                    self.ids.update(event.message_ids)
            after = page[-1].cursor
        self._is_known = True

    def check(self, state: AppState, lacking: Sequence[Message], summary: Summary | None) -> None:
        """Raise `Differs` if a message that seems new may be one that was removed and erased."""
        self._is_known |= not state.seq
        if not self._is_known and (lacking or summary or any(m.erased for m in state.messages)):
            raise UnknownError
        if lacking and self.ids and self.ids - self._summaries - {m.id for m in state.messages}:
            raise Differs(state.session_id, len(state.messages), lacking[0])
