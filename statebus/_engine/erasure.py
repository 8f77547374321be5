"""Erasing messages from a session, and from the forks and children that hold their text.

Each log is rewritten by itself, between two of its turns. Erasing again finds the same messages,
so a call that was cut short is completed by repeating it.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial

from statebus._cursors import names_its_copies
from statebus._engine.core import Core
from statebus._engine.rewriting import Rewriter, check_can_rewrite
from statebus._engine.storage.labels import ancestors_of, fork_label, metadata_of
from statebus._engine.storage.statuses import all_listings
from statebus._engine.turn.children import child_id, children_of
from statebus._engine.turn.turn import between_turns
from statebus._state import erasing
from statebus._state.erasing import Eraser, Select
from statebus.errors import NotFoundError, SessionDeleted
from statebus.events import ContentErased, Event


async def erase_message(core: Core, session_id: str, message_id: str) -> int:
    count = await _erase_tree(core, session_id, lambda id, event: id == message_id)
    if count is None:
        raise NotFoundError(f"session {session_id!r} has never had a message {message_id!r:.300}")
    return count


async def erase_before(core: Core, session_id: str, before: datetime) -> int:
    def is_older(message_id: str, event: Event) -> bool:
        message = getattr(event, "message", None)  # One that was imported is older than its event.
        return event.at < before or (message is not None and message.timestamp < before)

    count = await _erase_tree(core, session_id, is_older)
    for child in await children_of(core, session_id):
        await erase_before(core, child, before)
    return count or 0


def as_in(notices: Sequence[ContentErased], limit: int) -> Select:
    """Select what logged erasures did, in a copy that shares the log up to seq ``limit``."""
    last = {id: min(notice.last_seq, limit) for notice in notices for id in notice.message_ids}
    return lambda id, event: event.seq <= last.get(id, 0)


async def erase_log(
    core: Core,
    session_id: str,
    select: Select,
    *,
    quiet: bool = False,
    always: bool = False,
    purge: bool = False,
    patience: float | None = None,
) -> Eraser:
    """Rewrite one log, if that changes it or ``always``. ``patience`` is the wait for a turn."""
    check_can_rewrite(core.store)
    rewriter = Rewriter(core, session_id, select, purge)
    await rewriter.catch_up(await core.current(session_id))
    # A reply that has only begun has nothing to erase yet, but will have.
    is_coming = rewriter.root.turns.active is not None and rewriter.eraser.selected
    if not (rewriter.eraser.changed or is_coming or always):
        return rewriter.eraser
    async with between_turns(core, session_id, patience):
        while True:
            await rewriter.catch_up(await core.current(session_id))
            conclude = partial(erasing.conclude, eraser=rewriter.eraser)
            if not (rewriter.eraser.changed or always):
                return rewriter.eraser
            if await rewriter.commit(conclude, quiet=quiet):
                return rewriter.eraser


async def _erase_tree(core: Core, session_id: str, select: Select) -> int | None:
    """Return how much the session itself lost, or None if nothing was selected anywhere."""
    eraser = await _erase_with_children(core, session_id, select)
    firsts = {(seq, event.at) for seq, event in eraser.selected.items()}
    if not firsts and await core.store.heads([session_id]):
        return None

    def is_inherited(message_id: str, event: Event) -> bool:
        if firsts:
            return (event.seq, event.at) in firsts
        return event.copied and select(message_id, event)  # The session has been deleted.

    is_old = any(not names_its_copies(event.log_id) for event in eraser.selected.values())
    is_found, done = bool(firsts), {session_id}
    # A fork may be forked while this waits for its turn.
    while forks := [id for id in await _forks_of(core, session_id, is_old) if id not in done]:
        done.update(forks)
        for fork in forks:
            is_found |= bool((await _erase_with_children(core, fork, is_inherited)).selected)
    return len(eraser.erased) if is_found else None


async def _erase_with_children(core: Core, session_id: str, select: Select) -> Eraser:
    try:
        eraser = await erase_log(core, session_id, select)
    except SessionDeleted:
        return Eraser(select)
    for key, child in eraser.children.items():
        if child == child_id(session_id, key):  # A fork's calls name its parent's children.
            await _erase_tree(core, child, lambda *_: True)
    return eraser


async def _forks_of(core: Core, session_id: str, is_from_release_1: bool) -> list[str]:
    """Return the sessions that may be forks of this one, at any depth.

    Those that release 1.0 made have no label, and name only their parent. So any of them whose
    parent has been deleted may be one.
    """
    if not is_from_release_1:
        return [one.session_id for one in await all_listings(core.store, [fork_label(session_id)])]
    listings = await all_listings(core.store, ())
    ids = {listing.session_id for listing in listings}
    forks: dict[str, list[str]] = {}
    for listing in listings:
        if b"forked_from" in (listing.metadata or b""):
            for ancestor in ancestors_of(metadata_of(listing)):
                forks.setdefault(ancestor if ancestor in ids else session_id, []).append(
                    listing.session_id
                )
    return _reachable(forks, session_id)


def _reachable(edges: Mapping[str, list[str]], start: str) -> list[str]:
    found, seen = [start], {start}
    for node in found:
        found += (
            new := [other for other in dict.fromkeys(edges.get(node, ())) if other not in seen]
        )
        seen.update(new)
    return found[1:]
