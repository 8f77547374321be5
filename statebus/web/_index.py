"""What a session's past holds that its state does not: erased messages, and who has each file.

A log is read once, and after that only what was added. Only ids are kept, and no text.
"""

from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterable

import anyio

from statebus import FileBlock, ImmutableState, Message, Session, events
from statebus._cursors import parse_cursor
from statebus.events import Event
from statebus.web._show import Show, hides

_PAGE = 500
_SESSIONS_KEPT = 1024


class LogIndex:
    """``files`` says of each file in the log whether a message that is shown has ever had it."""

    def __init__(self, session: Session, log_id: str, show: Show) -> None:
        self.erased: set[str] = set()
        self.files: dict[str, bool] = {}
        self._session = session
        self._log_id = log_id
        self._show = show
        self._seq = 0
        self._lock = anyio.Lock()

    async def catch_up(self, head: int) -> None:
        async with self._lock:
            # An erasure may take a file from events that were read before it.
            if not await self._read(self._seq, head, self.files):
                files: dict[str, bool] = {}
                await self._read(0, head, files)
                self.files = files
            self._seq = max(self._seq, head)

    async def _read(self, after: int, head: int, files: dict[str, bool]) -> bool:
        """Return False at an erasure, unless this began at the start of the log."""
        for seq in range(after, head, _PAGE):
            page = await self._session.history(f"{self._log_id}.{seq}", min(_PAGE, head - seq))
            for event in page:
                if isinstance(event, events.ContentErased):
                    if after:
                        return False
                    self.erased.update(event.message_ids)
                attachments, is_shown = self._attachments(event)
                for file in attachments:
                    files[file.id] = is_shown or files.get(file.id, False)
        return True

    def _attachments(self, event: Event) -> tuple[Iterable[FileBlock], bool]:
        """Return the files in an event, and whether a message that is shown has them."""
        message: Message
        match event:
            case events.MessageAdded() | events.MessageQueued() | events.MessageReplaced():
                message = event.message
            case events.Compacted():
                return event.summary.attachments, self._show.summaries
            case events.ReplyDelta(block=FileBlock() as file):
                return [file], False
            case events.LateToolResult():
                return Message.user([event.result]).attachments, False
            case _:
                return (), False
        return message.attachments, not hides(message, self._show)


class LogIndexes:
    """The indexes of the sessions that were asked about last."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._kept: OrderedDict[tuple[str, str], LogIndex] = OrderedDict()

    async def of(self, session: Session, state: ImmutableState) -> LogIndex:
        """Return an index that reaches at least as far as the state."""
        key = session.id, parse_cursor(state.cursor)[0]
        index = self._kept.setdefault(key, LogIndex(session, key[1], self._show))
        self._kept.move_to_end(key)
        if len(self._kept) > _SESSIONS_KEPT:
            self._kept.popitem(last=False)
        await index.catch_up(state.seq)
        return index


async def newest_first(session: Session, state: ImmutableState) -> AsyncGenerator[Event, None]:
    for end in range(state.seq, 0, -_PAGE):
        for event in reversed(await session.history(max(end - _PAGE, 0), min(end, _PAGE))):
            yield event
