"""Writing checkpoints in the background."""

from statebus._engine.runtime.tasks import Tasks
from statebus._engine.storage.cache import CachedSession
from statebus._engine.storage.reader import SHORT_LOG, LogReader, Position
from statebus._model.records import seal
from statebus._state import rules
from statebus._state.buckets import Root
from statebus._state.checkpoint import CheckpointIndex, needed_records, skippable_records
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StateBusError
from statebus.events import Event


class Checkpointer:
    """Writes a session's checkpoint when one is due, and only one at a time for each session."""

    def __init__(self, reader: LogReader, tasks: Tasks) -> None:
        self._reader = reader
        self._tasks = tasks
        self._busy: set[str] = set()

    def consider(self, session: CachedSession, root: Root) -> None:
        if session.id in self._busy or self._tasks.stopped:
            return
        # Write a checkpoint once the newly skippable records outnumber the needed ones, so that
        # the total work stays linear in the log.
        skippable = skippable_records(root)
        if skippable - session.skipped >= max(SHORT_LOG, needed_records(root)):
            session.skipped = skippable
            self._busy.add(session.id)
            self._tasks.start(self._write, root)

    async def _write(self, root: Root) -> None:
        reader, session_id, index = self._reader, root.session_id, CheckpointIndex()

        def add(events: list[Event]) -> None:
            for event in events:
                rules.index(index, event)

        try:
            old = await reader.checkpoint(session_id, Position(root.log_id, root.seq))
            await reader.scan_kept(session_id, old, add)
            await reader.scan(session_id, Position(root.log_id, old.seq), root.seq, add)
            data = seal([root.log_id, root.seq, skippable_records(root), index.runs()], 0)
            await reader.store.write_checkpoint(session_id, root.log_id, data)
        except SessionDeleted:
            pass
        except StateBusError as error:
            logger.warning("session %r got no checkpoint: %s", session_id, error)
        finally:
            self._busy.discard(session_id)
