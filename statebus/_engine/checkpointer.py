"""Writing checkpoints in the background, one at a time for each session."""

from statebus._engine.live import Live
from statebus._engine.log import Log
from statebus._engine.tasks import Tasks
from statebus._model.records import seal
from statebus._state.buckets import Root
from statebus._state.sieve import Sieve, chaff, grain
from statebus._state.subscribers import logger
from statebus.errors import SessionDeleted, StateBusError
from statebus.events import Event
from statebus.stores import Head

_LEAST_CHAFF = 1000


class Checkpointer:
    def __init__(self, log: Log, tasks: Tasks) -> None:
        self._log = log
        self._tasks = tasks
        self._busy: set[str] = set()

    def consider(self, live: Live, root: Root) -> None:
        if root.session_id in self._busy or self._tasks.stopped:
            return
        # Waiting for as much new chaff as there is grain keeps the total work linear in the log.
        if chaff(root) - live.sieved >= max(_LEAST_CHAFF, grain(root)):
            live.sieved = chaff(root)
            self._busy.add(root.session_id)
            self._tasks.start(self._write, root)

    async def _write(self, root: Root) -> None:
        log, session_id, sieve = self._log, root.session_id, Sieve()

        def sift(events: list[Event]) -> None:
            for event in events:
                sieve.add(event)

        try:
            old = await log.checkpoint(session_id, Head(root.log_id, root.seq))
            await log.scan_kept(session_id, old, sift)
            await log.scan(session_id, Head(root.log_id, old.seq), root.seq, sift)
            data = seal([root.log_id, root.seq, chaff(root), sieve.runs()], 0)
            await log.store.write_checkpoint(session_id, root.log_id, data)
        except SessionDeleted:
            pass
        except StateBusError as error:
            logger.warning("session %r got no checkpoint: %s", session_id, error)
        finally:
            self._busy.discard(session_id)
