"""The status that a write leaves its session in, at a cost that does not grow with the session."""

from statebus._engine.write.write import Write
from statebus._state import tools
from statebus._state.turns import Status, status_of
from statebus.events import ToolStatusChanged


def status_after(write: Write) -> Status:
    session, root = write.session, write.state._root
    if not root.tools.open.rows.size:
        session.awaited = None
        return status_of(root, ())
    # A log can hold thousands of calls that nobody answers, and only one event makes a call wait,
    # unless the transcript is revised.
    is_revised = root.edits.revision != write.base.edits.revision
    if session.awaited is not None and session.awaited[0] is write.base.tools and not is_revised:
        changed = (e.call.key for e in write.state._events if isinstance(e, ToolStatusChanged))
        keys = tools.awaited(root, {*session.awaited[1], *changed})
    else:
        keys = tools.awaited(root)
    session.awaited = root.tools, keys
    return status_of(root, keys)
