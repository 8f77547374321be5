"""Finding what a `BranchSwitched` brought back, which the event does not hold.

The state says which messages those are, and how far on their calls were. The log says when each was
added. An id can be used again after a rewind, so a message is known by its time too, and by the
rule that seqs rise along a transcript.
"""

from statebus import Message, Session
from statebus.errors import NotFoundError, SessionDeleted
from statebus.events import BranchSwitched, MessageAdded, MessageReplaced, ToolExecuted
from statebus.plugins._catalog._fold import Branch

_PAGE = 500


async def branch_of(session: Session, switch: BranchSwitched, inherited: int) -> Branch | None:
    """Return None if the log is gone. The events up to ``inherited`` are a fork's copies."""
    try:
        state = await session.snapshot(switch.seq)
        if state.cursor != switch.cursor:
            return None
        start = 0 if switch.after is None else state.index_of(switch.after) + 1
        branch = await _trace(session, switch, list(state.messages[start:]), inherited)
    except (SessionDeleted, NotFoundError):
        return None
    for added, _ in branch.added:
        keys = [*added.answers, *(call.key for call in added.message.tool_calls)]
        branch.calls += [state.tool_calls[key] for key in keys if key in state.tool_calls]
    return branch


async def _trace(
    session: Session, switch: BranchSwitched, left: list[Message], inherited: int
) -> Branch:
    branch, tokens = Branch(), dict[str, int]()
    times = {message.id: message.timestamp for message in left}
    end = switch.seq
    while left and end:
        start = max(end - _PAGE, 0)
        for event in reversed(await session.history(f"{switch.log_id}.{start}", end - start)):
            if left and isinstance(event, ToolExecuted):
                branch.durations.setdefault(event.call.key, event.duration)
            if not left or not isinstance(event, MessageAdded | MessageReplaced):
                continue
            id = event.message.id
            if times.get(id) == event.message.timestamp:
                tokens.setdefault(id, event.tokens)
            if isinstance(event, MessageAdded) and id == left[-1].id and id in tokens:
                added = event.replace(message=left.pop(), tokens=tokens[id])
                branch.added.append((added, event.seq <= inherited or event.copied))
        end = start
    branch.added.reverse()
    return branch
