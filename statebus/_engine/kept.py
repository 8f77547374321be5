"""Reading records from the log, where the state says that they lie."""

from collections.abc import Iterable
from contextlib import suppress

from statebus._engine.core import Core
from statebus._engine.storage.reader import Checkpoint
from statebus._model.records import damaged
from statebus._state.buckets import Root
from statebus._state.kept import check_keys
from statebus.errors import SessionDeleted
from statebus.events import Event, RecordStored


async def read_records(core: Core, session_id: str, keys: Iterable[str]) -> dict[str, bytes]:
    wanted, root = check_keys(keys), await core.current(session_id)
    while True:
        seqs = dict(filter(None, map(root.records.get, wanted)))
        found = await _read(core, root, sorted(seqs.values()))
        if not (missing := seqs.keys() - found.keys()):
            return {key: found[key] for key in seqs}
        # The log has been rewritten or deleted since that state.
        old, root = root, await core.current(session_id)
        if (old.log_id, old.seq) == (root.log_id, root.seq):
            raise damaged(session_id, seqs[min(missing)], f"does not hold {min(missing)!r}")


async def _read(core: Core, root: Root, seqs: list[int]) -> dict[str, bytes]:
    found: dict[str, bytes] = {}

    def take(events: list[Event]) -> None:
        for event in events:
            if type(event) is RecordStored and event.value is not None:
                found[event.key] = event.value

    with suppress(SessionDeleted):
        places = Checkpoint(root.log_id, root.seq, 0, [(seq, seq) for seq in seqs])
        await core.reader.scan_kept(root.session_id, places, take)
    return found
