"""Replacing the records of one log with their erased forms, in one commit."""

from collections.abc import Callable

from statebus._engine.core import Core
from statebus._engine.runtime.tasks import for_each
from statebus._engine.storage.reader import Position, deleted
from statebus._model.records import encode
from statebus._state.buckets import Root
from statebus._state.erasing import Eraser, Select
from statebus._state.files import files_of
from statebus._state.kept import RecordSweeper
from statebus._state.rules import fold
from statebus._state.state import AppState
from statebus.errors import SetupError
from statebus.events import ContentErased, Event
from statebus.stores import Rewrite, Store


def check_can_rewrite(store: Store) -> None:
    if not store.can_rewrite:
        raise store._needs("Erasure", "rewrite")
    for cls in type(store).__mro__:
        if "rewrite" in vars(cls):
            return
        if "read" in vars(cls):
            raise SetupError(
                f"{cls.__name__} overrides read(), so erasure needs it to override rewrite() too, "
                "and to treat the records there as its append() does"
            )


class Rewriter:
    """Reads a log once, and then only what is added. ``root`` is the state of the new log.

    Deleted and overwritten records go with any message, or with ``purge`` even if none does.
    """

    def __init__(self, core: Core, session_id: str, select: Select, purge: bool = False) -> None:
        self._purge = purge
        self._core = core
        self._select = select
        self._start(session_id, "")

    def _start(self, session_id: str, log_id: str) -> None:
        self.eraser = Eraser(self._select)
        self.root = Root(session_id, log_id)
        self._lost_files: set[str] = set()
        self._kept_files: set[str] = set()
        self._erased_at = 0
        self._records = RecordSweeper()

    async def catch_up(self, head: Root) -> None:
        """Read up to the end of that state."""
        session_id = head.session_id
        if self.root.seq and head.log_id != self.root.log_id:
            raise deleted(session_id)
        while True:
            began, self.root.log_id = self.root.seq, head.log_id
            at = Position(head.log_id, began)
            await self._core.reader.scan(session_id, at, head.seq, self._take)
            if not 0 < began < self._erased_at:
                break
            self._start(session_id, head.log_id)  # Another erasure has changed what was read.
        if self._purge or self.eraser.erased:
            emptied = self._records.sweep(self.root, self.eraser.erased)
            self.eraser.changed.update((event.seq, event) for event in emptied)

    def _take(self, events: list[Event]) -> None:
        for old in events:
            new = self.eraser.take(old)
            fold(self.root, new)
            self._records.take(new)
            self._kept_files.update(block.id for block in files_of(new))
            if new is not old:
                self._lost_files.update(block.id for block in files_of(old))
            elif type(old) is ContentErased:
                self._erased_at = old.seq

    async def commit(self, change: Callable[[AppState], object], *, quiet: bool = False) -> bool:
        """Store the new log with the events of ``change``. Returns False if the log has moved."""
        changed, records = self.eraser.changed, list[tuple[int, bytes]]()
        await for_each(sorted(changed), lambda seq: records.append((seq, encode(changed[seq]))))
        rewrite = Rewrite(records, self._lost_files - self._kept_files, quiet)
        return await self._core.pipeline.rewrite(self.root, change, rewrite)
