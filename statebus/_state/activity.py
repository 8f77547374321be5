"""What tools have reported while they ran: their progress, and the sessions of their sub-agents."""

from collections.abc import Mapping

from statebus._model.blocks import ToolUseBlock
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Root
from statebus._state.views import Lookup
from statebus.events import ChildStarted, ToolProgressed

MAX_PROGRESS = 10_000


def apply_progressed(root: Root, event: ToolProgressed) -> None:
    progress = root.activity.progress.put((event.call_key, event.text))
    root.activity = root.activity._replace(progress=progress)


def apply_child_started(root: Root, event: ChildStarted) -> None:
    children = root.activity.children.put((event.call_key, event.child_id))
    root.activity = root.activity._replace(children=children)


def report_progress(state: Writer, call: ToolUseBlock, text: str) -> None:
    if _is_running(state._root, call.key):
        state._emit(ToolProgressed, call.key, text)


def link_child(state: Writer, call: ToolUseBlock, child_id: str) -> None:
    if state._root.activity.children.get(call.key) != (call.key, child_id):
        state._emit(ChildStarted, call.key, child_id)


def _is_running(root: Root, key: str) -> bool:
    row = root.tools.calls.get(key)
    return row is not None and row[1].status == "running"


class ActivityReader(Reader):
    __slots__ = ()

    @property
    def tool_progress(self) -> Mapping[str, str]:
        """The latest progress of each running tool that has reported any, by its call's key."""
        root = self._root
        return {key: text for key, text in root.activity.progress if _is_running(root, key)}

    @property
    def children(self) -> Mapping[str, str]:
        """The id of each child session, by the key of the call that started it."""
        return Lookup(self._root.activity.children)
