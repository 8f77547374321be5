"""Filling a log with another one's events: forking and restoring.

The events and the state that they lead to are made ready first, while other tasks run. The write
then only adopts them.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

import attrs

from statebus._cursors import new_log_id
from statebus._engine import attachments
from statebus._engine.core import Core
from statebus._engine.erasure import as_in, erase_log
from statebus._engine.rewriting import Rewriter, check_can_rewrite
from statebus._engine.runtime.tasks import for_each
from statebus._engine.storage.labels import ancestors_of
from statebus._engine.storage.reader import Position
from statebus._engine.write.write import Restored
from statebus._model.agent import listed
from statebus._model.values import new_id, wrong_type
from statebus._state import inbox, turns
from statebus._state.buckets import Root
from statebus._state.erasing import are_same_but_for_erasure, drop_erased_work
from statebus._state.files import files_of
from statebus._state.rules import fold_next
from statebus._state.state import AppState
from statebus.errors import ConflictError, InvalidValueError, SessionDeleted
from statebus.events import ContentErased, Event, RecordStored, ToolStatusChanged


async def fork(core: Core, parent: Root, session_id: str, now: Root) -> None:
    """``now`` is the parent's latest state from before ``parent`` was read."""
    # Ending the parent's turn makes a message of its draft, whose usage is the parent's too.
    inherited = core.frozen(parent).evolve(turns.recover).seq
    root = attrs.evolve(parent, session_id=session_id, log_id=new_log_id(new_id(), inherited))
    copies: list[Event] = []
    taken = ConflictError(f"session {session_id!r} exists; fork to a new id")

    def copy(events: list[Event]) -> None:
        copies.extend(event.replace(session_id=session_id, log_id=root.log_id) for event in events)

    def start(state: AppState) -> None:
        if state.seq:
            raise taken
        state._root, state._events = root.copy(), list(copies)
        turns.recover(state)
        # What was sent is the parent's to answer.
        inbox.withdraw_all(state)
        turns.end_run(state, "cancelled")
        drop_erased_work(state)  # The parent did that after the point of this fork.
        for record in state.open_calls:
            if record.status == "allowed":  # The approval was for the parent's call.
                state._emit(ToolStatusChanged, record.call, "asking")
        origin = {"session_id": parent.session_id, "seq": parent.seq}
        state.set_metadata(forked_from=origin, fork_ancestors=ancestors_of(now.metadata) or None)

    await core.reader.scan(parent.session_id, Position(parent.log_id, 0), parent.seq, copy)
    if await core.store.heads([session_id]):  # Linking would let it read the parent's files.
        raise taken
    files = await _link_files(core, session_id, copies)
    try:
        await core.pipeline.write(session_id, start)
    except ConflictError:
        if files:
            unused = files - (await attachments.in_log(core, session_id)).keys()
            await core.store.settle_links(session_id, (), unused, 0)
        raise
    await core.tasks.finish(_erase_as_parent_did, core, session_id, now, parent.seq)
    await for_each(range(len(copies)), lambda _: copies.pop())  # Freeing them takes time too.


async def _erase_as_parent_did(core: Core, session_id: str, parent: Root, shared: int) -> None:
    """An erasure that came while the log was being copied may not have found this fork."""
    notices: list[ContentErased] = []

    def note(events: list[Event]) -> None:
        notices.extend(event for event in events if type(event) is ContentErased)

    with suppress(SessionDeleted):
        head = (await core.current(parent.session_id)).seq
        await core.reader.scan(parent.session_id, Position(parent.log_id, parent.seq), head, note)
    for notice in notices:
        await erase_log(core, session_id, as_in([notice], shared), always=True)


async def _link_files(core: Core, session_id: str, events: Sequence[Event]) -> set[str]:
    """Return the ids that were linked. A log is copied even if some of its files are gone."""
    ids: set[str] = set()
    await for_each(events, lambda event: ids.update(block.id for block in files_of(event)))
    return ids - await core.pipeline.link(session_id, ids) if core.store.keeps_files else set()


async def restore(core: Core, session_id: str, events: Iterable[Event], is_partial: bool) -> int:
    checked: list[Event] = []

    def check(event: object) -> None:
        if not isinstance(event, Event):
            raise wrong_type("events", "events, as from Event.from_dict()", event)
        if isinstance(event, RecordStored) and event.value is None:
            raise InvalidValueError(
                "a feed leaves out the values of records; restore from history()"
            )
        checked.append(Event.from_dict(event.to_dict() | {"session_id": session_id}))

    await for_each(listed(events, "events"), check)
    while True:
        base = await core.current(session_id)
        await _check_same_log(core, base, checked)
        root, new = await _continued(base, checked, is_partial)
        await _link_files(core, session_id, new)
        if rewriter := await _erasing_earlier(core, base, new):
            root, new = await _continued(rewriter.root, checked, is_partial)
            is_stored = await rewriter.commit(partial(_adopt, base=base, root=root, events=new))
        else:
            is_stored = await core.pipeline.write(session_id, _adopt, (base, root, new))
        if is_stored:
            return len(new)


async def _erasing_earlier(core: Core, base: Root, new: Sequence[Event]) -> Rewriter | None:
    """An erasure that arrives in a copy also applies to the events that arrived before it."""
    notices = [e for e in new if type(e) is ContentErased and e.first_seq <= base.seq]
    if not notices:
        return None
    rewriter = Rewriter(core, base.session_id, as_in(notices, base.seq))
    await rewriter.catch_up(base)
    if not rewriter.eraser.changed:
        return None
    check_can_rewrite(core.store)
    return rewriter


async def _check_same_log(core: Core, base: Root, events: Sequence[Event]) -> None:
    """Refuse a copy that has gone its own way since it was made."""
    for event in [event for event in events if event.seq <= base.seq][-1:]:
        read = await core.reader.read(base.session_id, Position("", event.seq - 1), 1)
        if not (read.events and are_same_but_for_erasure(read.events[0], event)):
            raise ConflictError(f"session {base.session_id!r} has another event at seq {event.seq}")


async def _continued(
    base: Root, events: Sequence[Event], is_partial: bool
) -> tuple[Root, Restored]:
    """Return the state after these events, and those of them that ``base`` lacks."""
    root, new = base.copy(), Restored()
    new.is_partial = is_partial

    def add(event: Event) -> None:
        if root.seq and event.log_id != root.log_id:
            raise ConflictError(
                f"session {root.session_id!r} has a log of its own; restore to a new id"
            )
        if not event.log_id:
            raise InvalidValueError("events of a bare AppState have no log to be restored to")
        if event.seq > root.seq:
            fold_next(root, event)
            new.append(event)

    await for_each(events, add)
    return root, new


def _adopt(state: AppState, base: Root, root: Root, events: Restored) -> bool:
    """Take the prepared state, unless the session has moved on from ``base`` meanwhile."""
    if state.seq != base.seq or (base.seq and state._root.log_id != base.log_id):
        return False
    state._root, state._events = root.copy(), events
    return True
