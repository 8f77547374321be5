"""The sessions of sub-agents, and how Stop reaches them.

A child names its parent in its metadata, so a listing finds it without reading either log. Its id
follows from its parent's and from its call's key. That makes a retried call find the same child,
and tells a real child from a fork or a copy of one.
"""

from collections.abc import Container, Mapping
from typing import Any

from statebus._engine.core import Core
from statebus._engine.runtime.retry import retry_briefly
from statebus._engine.storage.bindings import bind
from statebus._engine.storage.labels import labels_of, metadata_of
from statebus._engine.storage.statuses import all_listings
from statebus._engine.turn.lease import recover_if_dead
from statebus._engine.turn.writer import TurnWriter
from statebus._model.blocks import ToolUseBlock
from statebus._state import inbox, turns
from statebus._state.activity import link_child
from statebus._state.permissions import hashed
from statebus._state.state import AppState, ImmutableState
from statebus.errors import TurnLostError

PARENT, CALL = "parent_session", "parent_call"
#: How much of a parent's id its child's begins with.
STEM = 200


def child_id(parent_id: str, key: object) -> str:
    return f"{parent_id[:STEM]}~{labels_of({parent_id: key})[0][:16]}"


async def open_child(writer: TurnWriter, call: ToolUseBlock, metadata: Mapping[str, Any]) -> str:
    """Create a call's child unless it exists, tie the caller to its log, and return its id."""
    core, session_id = writer.core, child_id(writer.session_id, call.key)

    def read_parent(state: AppState) -> ImmutableState:
        state._policy.need_format_2("child_session()")
        return state.snapshot()

    def create(state: AppState) -> str:
        inherited = (
            {} if state.seq else {**parent.metadata, "forked_from": None, "fork_ancestors": None}
        )
        state.set_metadata({**inherited, **metadata, PARENT: writer.session_id, CALL: call.key})
        if inherited:  # A sub-agent must not be a way round its parent's rules.
            context = parent.tool_context
            rules = map(hashed, parent.permissions.rules)  # They may quote what is later erased.
            state.set_permissions(rules, mode=parent.permissions.mode)
            state.set_tool_context(cwd=context.cwd, env=context.env, groups=context.groups)
        return state._root.log_id

    parent = await writer.write(read_parent)
    writer.children[call.key] = session_id
    log_id = await core.pipeline.write(session_id, create)
    try:
        await writer.write(link_child, call, session_id)
    except TurnLostError:
        if not await core.store.heads([writer.session_id]):  # Its deletion may have missed this.
            await core.tasks.finish(core.remover.delete, session_id)
        raise
    bind(core.reader, session_id, log_id)
    return session_id


async def children_of(core: Core, session_id: str) -> list[str]:
    found = await retry_briefly(all_listings, core.store, labels_of({PARENT: session_id}))
    calls = {listing.session_id: metadata_of(listing).get(CALL) for listing in found}
    return [id for id, key in calls.items() if id == child_id(session_id, key)]


def is_descendant(session_id: str, stems: Container[str]) -> bool:
    """Whether the id looks like that of a descendant of a session with one of these stems."""
    while session_id := session_id.rpartition("~")[0]:
        if session_id in stems:
            return True
    return False


async def stop_children(core: Core, session_id: str) -> None:
    """Stop every descendant, and withdraw what it was sent."""
    for child in await children_of(core, session_id):
        await _stop_with_children(core, child)


async def stop_if_orphaned(writer: TurnWriter, key: str) -> None:
    """Stop the child of a tool that was given up, unless its call is to be tried again."""
    if (child := writer.children.get(key)) is not None:
        root = await writer.core.reader.current(writer.session)
        if root.seq and not root.tools.open.get(key):
            await _stop_with_children(writer.core, child)


async def _stop_with_children(core: Core, session_id: str) -> None:
    if await core.pipeline.write(session_id, _stop):
        await recover_if_dead(core, session_id)
    await stop_children(core, session_id)


def _stop(state: AppState) -> bool:
    inbox.withdraw_all(state)
    return turns.request_cancel(state, None)
